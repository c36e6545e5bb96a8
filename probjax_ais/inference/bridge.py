"""One path to the posterior from any source, which is chosen while the program runs."""

import enum
from typing import NamedTuple

import jax
import jax.numpy as jnp

from probjax_ais.core.pytrees import PyTree, pytree_dataclass
from probjax_ais.inference.model import Law, wrap
from probjax_ais.moves.batch import Batch, Columns, Evaluation, Rows
from probjax_ais.moves.density import scalar
from probjax_ais.population.layout import Layout
from probjax_ais.references.fitted import FittedReference
from probjax_ais.tempering.paths import Path, Target
from probjax_ais.tempering.posterior import PosteriorPath, PowerTarget


class Origin(enum.IntEnum):
    """What `infer` anneals from: the prior, a reference that it fitted, or the user's."""

    PRIOR = 0
    FITTED = 1
    OWN = 2


class Source(NamedTuple):
    """An `Origin`, with the last fitted reference.

    Attributes:
        origin: Shape ().
        fitted: None if the move allows only the prior.
        middles: Shape (d,). The fitted reference cuts each circle open opposite its middle.
    """

    origin: jax.Array
    fitted: FittedReference | None
    middles: jax.Array | None


@pytree_dataclass
class Bridge(Path):
    """`source(x) + temperature * (logprior(x) + loglikelihood(x) - source(x))`.

    Without `has_likelihood` it ends at the prior, and so measures the prior's mass.
    """

    posterior: PosteriorPath
    source: Source
    own: Law | None
    circles: tuple[jax.Array, jax.Array] | None
    anchor: PyTree
    has_likelihood: jax.Array

    def at(self, temperature: jax.Array, anchor: PyTree) -> Target:
        return _BridgeTarget(temperature, self.posterior, self.anchor, self)

    def evaluate_source(self, batch: Columns) -> Evaluation:
        """Evaluate the source, which must not be the prior."""

        def fitted() -> Evaluation:
            assert self.source.fitted is not None
            values, gradients = self.source.fitted.evaluate(batch.matrix.astype(float))
            gradients = gradients.astype(batch.matrix.dtype)
            return Evaluation((values,), (gradients,) if batch.with_gradients else ())

        def own() -> Evaluation:
            assert self.own is not None
            return batch.evaluate(scalar("reference.logdensity", self.own))

        if self.own is None:
            return fitted()
        return jax.lax.cond(self.source.origin == Origin.OWN, own, fitted)

    def onto_turn(self, columns: jax.Array) -> jax.Array:
        """Wrap periodic coordinates into the one turn of their circle that the source uses."""
        if self.circles is None:
            return columns
        assert self.source.middles is not None
        middles, periods = self.circles
        middles = jnp.where(self.source.origin == Origin.FITTED, self.source.middles, middles)
        return wrap(columns, middles, periods)


@pytree_dataclass
class _BridgeTarget(PowerTarget):
    """Its terms are the source and the log ratio. The log-likelihood rides along, last."""

    bridge: Bridge

    @property
    def needs_one_matrix(self) -> bool:
        return True

    def __call__(self, position: PyTree) -> jax.Array:
        @jax.custom_jvp  # The reference knows its gradient, and has loops of unknown length.
        def logdensity(column: jax.Array) -> jax.Array:
            return self.combine(self.evaluate(Columns(column, layout, False, None)).values)[0]

        @logdensity.defjvp
        def _(primals: tuple[jax.Array], tangents: tuple[jax.Array]) -> tuple[jax.Array, jax.Array]:
            values, gradients = self.evaluate(Columns(primals[0], layout, True, None))
            slope = jnp.sum(self.combine(gradients) * tangents[0])
            return self.combine(values)[0], slope.astype(float)

        layout = Layout.of_one(position)
        return logdensity(layout.to_column(position))

    def evaluate(self, batch: Batch) -> Evaluation:
        if isinstance(batch, Rows):
            layout = Layout.of(batch.particles)
            batch = Columns(layout.to_columns(batch.particles), layout, False, batch.batch_size)
        assert isinstance(batch, Columns)
        model = super().evaluate(batch)
        logprior, loglikelihood = model.values

        def from_reference() -> Evaluation:
            (source,), source_gradients = self.bridge.evaluate_source(batch)
            # A logprior that was never meant for such points may be NaN there.
            is_inside = jnp.isfinite(logprior) & jnp.isfinite(source)
            ratio = jnp.where(is_inside, loglikelihood + (logprior - source), -jnp.inf)
            ratio_gradients = (sum(model.gradients) - g for g in source_gradients)
            return Evaluation((source, ratio), (*source_gradients, *ratio_gradients))

        is_prior = self.bridge.source.origin == Origin.PRIOR
        (source, ratio), gradients = jax.lax.cond(is_prior, lambda: model, from_reference)
        if self.bridge.circles is not None:
            is_past_seam = jnp.any(self.bridge.onto_turn(batch.matrix) != batch.matrix, axis=0)
            ratio = jnp.where(is_past_seam, -jnp.inf, ratio)
        return Evaluation((source, ratio, loglikelihood), gradients)

    def _evaluate_likelihood(self, batch: Batch) -> Evaluation:
        def nothing() -> Evaluation:
            assert isinstance(batch, Columns)
            gradients = (jnp.zeros_like(batch.matrix),) if batch.with_gradients else ()
            return Evaluation((jnp.zeros_like(batch.matrix[0], float),), gradients)

        def evaluate() -> Evaluation:
            values, gradients = batch.evaluate(self.terms[1])
            return Evaluation(values, tuple(jnp.where(jnp.isfinite(g), g, 0) for g in gradients))

        return jax.lax.cond(self.bridge.has_likelihood, evaluate, nothing)
