"""Positions at which to evaluate a log density, in any of three arrangements."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from probjax_ais._jax.arrays import (
    xp,
)
from probjax_ais.core.pytrees import PyTree, pytree_dataclass, static
from probjax_ais.population import particles as population
from probjax_ais.population.block import Block
from probjax_ais.population.layout import Layout
from probjax_ais.population.rewriting import map_model

type Term = Callable[..., jax.Array]
type Differentiate = Callable[[Term], Callable[[PyTree], tuple[jax.Array, PyTree]]]


class Evaluation(NamedTuple):
    """Each term of a density at n positions: values (n,), and gradients (d, n) or none."""

    values: tuple[jax.Array, ...]
    gradients: tuple[jax.Array, ...] = ()

    def join(self, other: "Evaluation") -> "Evaluation":
        """Return the terms of both evaluations."""
        return Evaluation(self.values + other.values, self.gradients + other.gradients)

    def total(self) -> "Evaluation":
        """Return the sum of the terms as one term."""
        return Evaluation(*((sum(x[1:], x[0]),) if x else () for x in self))

    def first(self) -> "Evaluation":
        """Return the first term alone."""
        return Evaluation(self.values[:1], self.gradients[:1])


@dataclasses.dataclass(frozen=True)
class Rows:
    """Particles of any dtype, with the particle axis first. They give values only."""

    particles: PyTree
    batch_size: int | None

    def evaluate(
        self,
        term: Term,
        differentiate: Differentiate = jax.value_and_grad,
        given: tuple[PyTree, ...] = (),
    ) -> Evaluation:
        """Evaluate one term at every particle, followed by its rows of the populations `given`."""
        return Evaluation((_map(term, (self.particles, *given), self.batch_size, axis=0),))

    def as_columns(self) -> "Columns":
        """Return real particles as one matrix."""
        layout = Layout.of(self.particles)
        return Columns(layout.to_columns(self.particles), layout, False, self.batch_size)

    def where(self, keep: jax.Array, substitute: PyTree) -> "Rows":
        """Put `substitute` in place of each particle not marked in `keep`."""
        return Rows(population.where(keep, self.particles, substitute), self.batch_size)

    def without_overflow(self, substitute: PyTree) -> "Rows":
        """Return the particles as they are: only a gradient's trajectory overflows."""
        return self


@pytree_dataclass
class Columns:
    """Particles as a (d, n) matrix. Real ones give gradients too, if `with_gradients`."""

    matrix: jax.Array
    layout: Layout = static()
    with_gradients: bool = static()
    batch_size: int | None = static()

    def evaluate(
        self,
        term: Term,
        differentiate: Differentiate = jax.value_and_grad,
        given: tuple[PyTree, ...] = (),
    ) -> Evaluation:
        """See `Rows.evaluate`. Compilation drops what goes unused."""
        given = jax.tree.map(lambda leaf: xp.moveaxis(leaf, 0, -1), given)
        inputs = self.layout.unstack(self.matrix), *given
        if not self.with_gradients:
            return Evaluation((_map(term, inputs, self.batch_size, axis=-1),))

        def value_and_gradient(position: PyTree, *rest: PyTree) -> tuple[jax.Array, PyTree]:
            return differentiate(lambda x: term(x, *rest))(position)

        values, gradients = _map(
            value_and_gradient, inputs, self.batch_size, axis=-1, is_gradient=True
        )
        return Evaluation((values,), (self.layout.stack(gradients),))

    @property
    def particles(self) -> PyTree:
        """The positions, with the particle axis first."""
        return self.layout.from_columns(self.matrix)

    def at(self, matrix: jax.Array) -> "Columns":
        """Return other positions, to be evaluated in the same way."""
        return dataclasses.replace(self, matrix=matrix)

    def where(self, keep: jax.Array, substitute: PyTree) -> "Columns":
        """See `Rows.where`."""
        return self.at(xp.where(keep[None], self.matrix, self.layout.to_column(substitute)))

    def without_overflow(self, substitute: PyTree) -> "Columns":
        """Put the coordinates of `substitute` where a trajectory has diverged to inf or NaN."""
        if not self.with_gradients:
            return self
        finite = xp.isfinite(self.matrix)
        return self.at(xp.where(finite, self.matrix, self.layout.to_column(substitute)))


@dataclasses.dataclass(frozen=True)
class Embedded:
    """Positions of one block, each in its own particle of `wholes`. Gradients are the block's."""

    inner: "Batch"
    block: Block
    wholes: PyTree

    def evaluate(
        self,
        term: Term,
        differentiate: Differentiate = jax.value_and_grad,
        given: tuple[PyTree, ...] = (),
    ) -> Evaluation:
        """See `Rows.evaluate`."""

        def of_block(part: PyTree, whole: PyTree, *rest: PyTree) -> jax.Array:
            return term(self.block.put(whole, part), *rest)

        return self.inner.evaluate(of_block, differentiate, (self.wholes, *given))

    def where(self, keep: jax.Array, substitute: PyTree) -> "Embedded":
        """See `Rows.where`."""
        inner = self.inner.where(keep, self.block.pick(substitute))
        return Embedded(inner, self.block, population.where(keep, self.wholes, substitute))

    def without_overflow(self, substitute: PyTree) -> "Embedded":
        """See `Columns.without_overflow`."""
        inner = self.inner.without_overflow(self.block.pick(substitute))
        return Embedded(inner, self.block, self.wholes)


type Batch = Rows | Columns | Embedded


def _map(
    fn: Callable[..., PyTree], inputs: PyTree, batch_size: int | None, **options: Any
) -> PyTree:
    return map_model(lambda row: fn(*row), inputs, batch_size, **options)
