"""Particles as the columns of one matrix."""

import dataclasses
import functools
import itertools
import math
from typing import Any

import jax
import jax.numpy as jnp

from probjax_ais._jax.arrays import (
    xp,
)
from probjax_ais.core.pytrees import PyTree
from probjax_ais.population.particles import is_real


@dataclasses.dataclass(frozen=True)
class Layout:
    """Converts populations to and from (size, n) matrices, in the order of `jax.tree.leaves`.

    With the particle axis last, arithmetic vectorises however few the coordinates.
    """

    structure: Any
    leaves: tuple[jax.ShapeDtypeStruct, ...]

    @classmethod
    def of(cls, particles: PyTree) -> "Layout":
        """Return the layout of each particle of a real population."""
        for path, leaf in () if is_real(particles) else jax.tree.leaves_with_path(particles):
            if not is_real(leaf):
                raise TypeError(
                    f"particles{jax.tree_util.keystr(path)} has dtype {leaf.dtype}, but this "
                    "move or adaptor needs real floating-point values. Convert those of a "
                    "continuous parameter, and give discrete ones a move such as discrete_gibbs, "
                    "with blocks if they are mixed."
                )
        return cls.of_any(particles)

    @classmethod
    def of_one(cls, particle: PyTree) -> "Layout":
        """Return the layout of one real particle."""
        types = jax.tree.map(jax.typeof, particle)
        return cls.of(jax.tree.map(lambda x: jax.ShapeDtypeStruct((1, *x.shape), x.dtype), types))

    @classmethod
    def of_any(cls, particles: PyTree) -> "Layout":
        """Like `of`, for leaves that are all real or all discrete."""
        leaves, structure = jax.tree.flatten(particles)
        return _layout(structure, *((x.shape[1:], x.dtype) for x in leaves))

    @functools.cached_property
    def size(self) -> int:
        """The number of coordinates."""
        return sum(math.prod(leaf.shape) for leaf in self.leaves)

    @functools.cached_property
    def dtype(self) -> Any:
        """The dtype of the matrix: the widest of the leaves', and at least 32 bits wide."""
        least = xp.float32 if is_real(self.leaves) else xp.int32
        return jnp.result_type(least, *(leaf.dtype for leaf in self.leaves))

    def as_real(self) -> "Layout":
        """Return the layout with the default float dtype in every leaf."""
        dtype = xp.result_type(float)
        return _layout(self.structure, *((leaf.shape, dtype) for leaf in self.leaves))

    def stack(self, tree: PyTree) -> jax.Array:
        """Return a population whose leaves have the particle axis last as a (size, n) matrix."""
        leaves = jax.tree.leaves(tree)
        return xp.concatenate([x.reshape(-1, x.shape[-1]).astype(self.dtype) for x in leaves])

    def unstack(self, columns: jax.Array) -> PyTree:
        """Undo `stack`."""
        ends = itertools.accumulate(math.prod(leaf.shape) for leaf in self.leaves[:-1])
        pieces = zip(xp.split(columns, list(ends)), self.leaves, strict=True)
        size = columns.shape[1]
        leaves = [piece.reshape(*leaf.shape, size).astype(leaf.dtype) for piece, leaf in pieces]
        return jax.tree.unflatten(self.structure, leaves)

    def to_columns(self, particles: PyTree) -> jax.Array:
        """Return a population as a matrix of shape (size, n)."""
        return self.stack(jax.tree.map(_first_axis_last, particles))

    def from_columns(self, columns: jax.Array) -> PyTree:
        """Undo `to_columns`."""
        return jax.tree.map(_last_axis_first, self.unstack(columns))

    def to_column(self, particle: PyTree) -> jax.Array:
        """Return one particle as a matrix of shape (size, 1)."""
        return self.stack(jax.tree.map(lambda leaf: leaf[..., None], particle))


def as_real_columns(particles: PyTree) -> jax.Array:
    """Return a population of any dtypes as a matrix of floats, shape (size, n)."""
    return Layout.of_any(particles).as_real().to_columns(particles)


@functools.lru_cache(maxsize=256)
def _layout(structure: Any, *leaves: tuple[tuple[int, ...], Any]) -> Layout:
    return Layout(structure, tuple(jax.ShapeDtypeStruct(*leaf) for leaf in leaves))


def _first_axis_last(leaf: jax.Array) -> jax.Array:
    return xp.transpose(leaf, (*range(1, leaf.ndim), 0))


def _last_axis_first(leaf: jax.Array) -> jax.Array:
    return xp.transpose(leaf, (leaf.ndim - 1, *range(leaf.ndim - 1)))
