"""A density as built-in moves see it: a function of (d, n) matrices."""

import dataclasses
from typing import NamedTuple

import jax

from probjax_ais._jax.arrays import (
    finite_or_zero,
    xp,
)
from probjax_ais.densities.batch import Columns, Evaluation
from probjax_ais.densities.density import Density
from probjax_ais.population.layout import Layout


class Points(NamedTuple):
    """Positions as the columns of a (d, n) matrix, with the density's terms there."""

    columns: jax.Array
    evaluation: Evaluation


@dataclasses.dataclass(frozen=True)
class BatchedDensity:
    """A density, and how to evaluate it."""

    density: Density
    layout: Layout
    with_gradients: bool
    batch_size: int | None

    def visit(self, columns: jax.Array) -> Points:
        """Evaluate the density. Compilation drops whatever a caller does not use."""
        batch = Columns(columns, self.layout, self.with_gradients, self.batch_size)
        return Points(columns, self.density.evaluate(batch))

    def resume(self, columns: jax.Array, known: Evaluation | None) -> Points:
        """Like `visit`, unless `known` has all that is needed."""
        if known is None or (self.with_gradients and not known.gradients):
            return self.visit(columns)
        return Points(columns, known)

    def rise(self, old: Evaluation, new: Evaluation) -> jax.Array:
        """Return the change in log density, shape (n,)."""
        # Term by term, so that a large constant in one cancels before it can round another.
        return self.density.combine(tuple(map(xp.subtract, new.values, old.values)))

    def force(self, points: Points) -> jax.Array:
        """Return the gradient, with zero in place of entries that are not finite.

        Leapfrog is reversible and keeps volume under any force that depends on position
        alone, so the move stays exact and can still leave such points.
        """
        gradients = points.evaluation.gradients
        return self.density.combine(tuple(finite_or_zero(g) for g in gradients))
