"""The Metropolis-Hastings step, on any number of chains at once."""

import abc
import dataclasses
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp

from probjax_ais.core.pytrees import select
from probjax_ais.moves.batch import Columns, Evaluation
from probjax_ais.moves.density import Density
from probjax_ais.moves.params import Metric
from probjax_ais.population.fusion import materialise
from probjax_ais.population.layout import Layout
from probjax_ais.population.noise import Noise


class Points(NamedTuple):
    """Positions as the columns of a (d, n) matrix, with the density's terms there."""

    columns: jax.Array
    evaluation: Evaluation


class MoveInfo(NamedTuple):
    """What one step of a built-in move did. Each field has shape ().

    Attributes:
        acceptance_rate: The probability with which the proposal was accepted.
        nan_rate: 1 if the proposal was rejected for a density of NaN or +inf, else 0.
    """

    acceptance_rate: jax.Array
    nan_rate: jax.Array


@dataclasses.dataclass(frozen=True)
class Landscape:
    """A density as a proposal sees it: a function of (d, n) matrices."""

    density: Density
    layout: Layout
    with_gradients: bool
    batch_size: int | None

    def visit(self, columns: jax.Array) -> Points:
        """Evaluate the density. Compilation drops whatever a caller does not use."""
        batch = Columns(columns, self.layout, self.with_gradients, self.batch_size)
        return Points(columns, self.density.evaluate(batch))

    def force(self, points: Points) -> jax.Array:
        """Return the gradient, with zero in place of entries that are not finite.

        Leapfrog is reversible and keeps volume under any force that depends on position
        alone, so the move stays exact and can still leave such points.
        """
        gradients = points.evaluation.gradients
        return self.density.combine(tuple(jnp.where(jnp.isfinite(g), g, 0) for g in gradients))


class Proposal(abc.ABC):
    """The part in which Metropolis moves differ."""

    spare_rows: ClassVar[int] = 1

    def prepare(self, params: Any, layout: Layout) -> Any:
        """Return what `propose` needs of the params, once for all the moves that use them."""
        return Metric.of(params, layout)

    def report(self, probability: jax.Array, change: jax.Array) -> Any:
        """Return the info, given the chance of accepting and the change in log density."""
        return MoveInfo(probability, (~(change < jnp.inf)).astype(float))

    @abc.abstractmethod
    def propose(
        self, noise: Noise, current: Points, prepared: Any, landscape: Landscape
    ) -> tuple[Points, jax.Array | float]:
        """Return proposals, and the log ratio of reverse to forward proposal density.

        A proposal may use `d + spare_rows` rows of `noise`.
        """


def metropolis_step(
    proposal: Proposal,
    noise: Noise,
    index: int | jax.Array,
    current: Points,
    prepared: Any,
    landscape: Landscape,
    live: jax.Array | bool = True,
) -> tuple[Points, MoveInfo]:
    """Take step number `index` of each live chain. The info has shape (n,)."""
    num_rows = 1 + landscape.layout.size + proposal.spare_rows
    noise = noise.skip(jnp.asarray(index, jnp.uint32) * num_rows)._replace(turn=index)
    proposed, log_correction = proposal.propose(noise.skip(1), current, prepared, landscape)

    # Term by term, so that a large constant in one cancels before it can round another.
    changes = map(jnp.subtract, proposed.evaluation.values, current.evaluation.values)
    change = landscape.density.combine(tuple(changes))
    log_ratio = change + log_correction
    probability = jnp.where(live & (log_ratio < jnp.inf), jnp.exp(jnp.minimum(log_ratio, 0)), 0)
    accepted = materialise(noise.uniform(probability.dtype) <= probability)
    return select(accepted, proposed, current), proposal.report(probability, change)
