"""Positions at which to evaluate a log density, in either of two arrangements."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp

from probjax_ais.core.pytrees import PyTree
from probjax_ais.population import particles as population
from probjax_ais.population.fusion import call_with_unrolled_sums
from probjax_ais.population.layout import Layout

Term: TypeAlias = Callable[[PyTree], jax.Array]
Differentiate: TypeAlias = Callable[[Term], Callable[[PyTree], tuple[jax.Array, PyTree]]]


class Evaluation(NamedTuple):
    """Each term of a density at n positions: values (n,), and gradients (d, n) or none."""

    values: tuple[jax.Array, ...]
    gradients: tuple[jax.Array, ...] = ()

    def join(self, other: "Evaluation") -> "Evaluation":
        """Return the terms of both evaluations."""
        return Evaluation(self.values + other.values, self.gradients + other.gradients)


@dataclasses.dataclass(frozen=True)
class Rows:
    """Particles of any dtype, with the particle axis first. They give values only."""

    particles: PyTree
    batch_size: int | None

    def evaluate(self, term: Term, differentiate: Differentiate = jax.value_and_grad) -> Evaluation:
        """Evaluate one term at every particle."""
        return Evaluation((_map(term, self.particles, self.batch_size, axis=0),))

    def where(self, keep: jax.Array, substitute: PyTree) -> "Rows":
        """Put `substitute` in place of each particle not marked in `keep`."""
        return Rows(population.where(keep, self.particles, substitute), self.batch_size)

    def without_overflow(self, substitute: PyTree) -> "Rows":
        """Return the particles as they are: only a gradient's trajectory overflows."""
        return self


@dataclasses.dataclass(frozen=True)
class Columns:
    """Real particles as a (d, n) matrix. They give gradients too, if `with_gradients`."""

    matrix: jax.Array
    layout: Layout
    with_gradients: bool
    batch_size: int | None

    def evaluate(self, term: Term, differentiate: Differentiate = jax.value_and_grad) -> Evaluation:
        """Evaluate one term at every particle. Compilation drops what goes unused."""
        positions = self.layout.unstack(self.matrix)
        if not self.with_gradients:
            return Evaluation((_map(term, positions, self.batch_size, axis=-1),))
        values, gradients = _map(differentiate(term), positions, self.batch_size, axis=-1)
        return Evaluation((values,), (self.layout.stack(gradients),))

    def at(self, matrix: jax.Array) -> "Columns":
        """Return other positions, to be evaluated in the same way."""
        return dataclasses.replace(self, matrix=matrix)

    def where(self, keep: jax.Array, substitute: PyTree) -> "Columns":
        """See `Rows.where`."""
        return self.at(jnp.where(keep[None], self.matrix, self.layout.to_column(substitute)))

    def without_overflow(self, substitute: PyTree) -> "Columns":
        """Put the coordinates of `substitute` where a trajectory has diverged to inf or NaN."""
        if not self.with_gradients:
            return self
        finite = jnp.isfinite(self.matrix)
        return self.at(jnp.where(finite, self.matrix, self.layout.to_column(substitute)))


Batch: TypeAlias = Rows | Columns


def _map(fn: Callable[[PyTree], PyTree], tree: PyTree, batch_size: int | None, axis: int) -> PyTree:
    return call_with_unrolled_sums(
        lambda x: population.map_particles(fn, x, batch_size, axis), tree
    )
