"""One path to the posterior from any source, which is chosen while the program runs."""

import enum
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from probjax_ais._jax import control
from probjax_ais._jax.arrays import as_float, xp
from probjax_ais.core.pytrees import PyTree, pytree_dataclass
from probjax_ais.densities.batch import Batch, Columns, Evaluation, Rows
from probjax_ais.densities.paths import Path, Target
from probjax_ais.densities.posterior import PowerTarget
from probjax_ais.densities.unconstrained import wrap
from probjax_ais.inference.model import Model
from probjax_ais.inference.penalty import above
from probjax_ais.population.layout import Layout
from probjax_ais.references.fitted import FittedReference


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
class ReferencePath(Path):
    """`source(x) + temperature * (logprior(x) + loglikelihood(x) - source(x))`.

    Without `has_likelihood` it ends at the prior, and so measures the prior's mass.
    """

    model: Model
    source: Source
    own: Model | None
    circles: tuple[jax.Array, jax.Array] | None
    anchor: PyTree
    has_likelihood: ArrayLike
    floor: ArrayLike

    def at(self, temperature: jax.Array, anchor: PyTree) -> Target:
        return _ReferenceTarget(temperature, self.model.path, self.anchor, self)

    def evaluate(self, batch: Columns) -> Evaluation:
        """Evaluate the source and the posterior's log ratio to it. The log-likelihood is last."""
        model = self.model.evaluate(batch, self.anchor, self.has_likelihood)
        logprior, loglikelihood = model.values[0], above(self.floor, model.values[1])
        model = model._replace(values=(logprior, loglikelihood))

        def from_reference() -> Evaluation:
            (source,), source_gradients = self.evaluate_source(batch)
            # A logprior that was never meant for such points may be NaN there.
            is_inside = xp.isfinite(logprior) & xp.isfinite(source)
            ratio = xp.where(is_inside, loglikelihood + (logprior - source), -xp.inf)
            ratio_gradients = (xp.add(*model.gradients) - g for g in source_gradients)
            return Evaluation((source, ratio), (*source_gradients, *ratio_gradients))

        is_prior = self.source.origin == Origin.PRIOR
        (source, ratio), gradients = control.cond(is_prior, lambda: model, from_reference)
        if self.circles is not None:
            is_past_seam = xp.any(self.onto_turn(batch.matrix) != batch.matrix, axis=0)
            ratio = xp.where(is_past_seam, -xp.inf, ratio)
        return Evaluation((source, ratio, loglikelihood), gradients)

    def evaluate_source(self, batch: Columns) -> Evaluation:
        """Evaluate the source, which must not be the prior."""

        def fitted() -> Evaluation:
            assert self.source.fitted is not None
            values, gradients = self.source.fitted.evaluate(as_float(batch.matrix))
            gradients = xp.asarray(gradients, batch.matrix.dtype)
            return Evaluation((values,), (gradients,) if batch.with_gradients else ())

        def own() -> Evaluation:
            assert self.own is not None
            return self.own.evaluate(batch, self.anchor, False).first()

        if self.own is None:
            return fitted()
        return control.cond(self.source.origin == Origin.OWN, own, fitted)

    def onto_turn(self, columns: jax.Array) -> jax.Array:
        """Wrap periodic coordinates into the one turn of their circle that the source uses."""
        if self.circles is None:
            return columns
        assert self.source.middles is not None
        middles, periods = self.circles
        middles = xp.where(self.source.origin == Origin.FITTED, self.source.middles, middles)
        return wrap(columns, middles, periods)


@pytree_dataclass
class _ReferenceTarget(PowerTarget):
    whole: ReferencePath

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
        batch = batch.as_columns() if isinstance(batch, Rows) else batch
        assert isinstance(batch, Columns)
        return self.whole.evaluate(batch)
