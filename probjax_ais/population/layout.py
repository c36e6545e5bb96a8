"""Real-valued particles as the columns of one matrix."""

import dataclasses
import itertools
import math
from typing import Any

import jax
import jax.numpy as jnp

from probjax_ais.core.pytrees import PyTree


@dataclasses.dataclass(frozen=True)
class Layout:
    """Converts a particle to and from a vector, in the order of `jax.tree.leaves`.

    Populations become (size, n) matrices: with the particle axis last, arithmetic
    vectorises however few coordinates a particle has.
    """

    structure: Any
    leaves: tuple[jax.ShapeDtypeStruct, ...]

    @classmethod
    def of(cls, particles: PyTree) -> "Layout":
        """Return the layout of each particle of a population."""
        for path, leaf in jax.tree.leaves_with_path(particles):
            if not jnp.issubdtype(leaf.dtype, jnp.floating):
                raise TypeError(
                    f"particles{jax.tree_util.keystr(path)} has dtype {leaf.dtype}, but this "
                    "move or adaptor needs real floating-point values. Convert them, or move "
                    "discrete values with custom_move."
                )
        leaves, structure = jax.tree.flatten(particles)
        return cls(structure, tuple(jax.ShapeDtypeStruct(x.shape[1:], x.dtype) for x in leaves))

    @property
    def size(self) -> int:
        """The number of coordinates."""
        return sum(math.prod(leaf.shape) for leaf in self.leaves)

    @property
    def dtype(self) -> Any:
        """The dtype of vectors: the widest of the leaves', and at least float32."""
        return jnp.result_type(jnp.float32, *(leaf.dtype for leaf in self.leaves))

    def to_vector(self, particle: PyTree) -> jax.Array:
        """Return one particle as a vector of shape (size,)."""
        return jnp.concatenate([x.ravel().astype(self.dtype) for x in jax.tree.leaves(particle)])

    def from_vector(self, vector: jax.Array) -> PyTree:
        """Undo `to_vector`."""
        ends = itertools.accumulate(math.prod(leaf.shape) for leaf in self.leaves[:-1])
        pieces = zip(jnp.split(vector, list(ends)), self.leaves, strict=True)
        leaves = [piece.reshape(leaf.shape).astype(leaf.dtype) for piece, leaf in pieces]
        return jax.tree.unflatten(self.structure, leaves)

    def to_columns(self, particles: PyTree) -> jax.Array:
        """Return a population as a matrix of shape (size, n)."""
        return jax.vmap(self.to_vector, out_axes=1)(particles)

    def from_columns(self, columns: jax.Array) -> PyTree:
        """Undo `to_columns`."""
        return jax.vmap(self.from_vector, in_axes=1)(columns)
