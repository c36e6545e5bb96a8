"""Populations as pytrees whose leaves have the particle axis first."""

from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from probjax_ais._jax.arrays import (
    xp,
)
from probjax_ais.core.pytrees import PyTree
from probjax_ais.population import exchange
from probjax_ais.population.noise import split


def count(particles: PyTree, name: str = "particles") -> int:
    """Return the number of particles, on which all leaves of the argument `name` must agree."""
    shapes = [np.shape(leaf) for leaf in jax.tree.leaves(particles)]
    sizes = {shape[0] if shape else 0 for shape in shapes}
    if len(sizes) != 1 or 0 in sizes:
        raise ValueError(
            f"{name} must be arrays that share a leading axis of at least one row, but got "
            f"shapes {shapes}."
        )
    return sizes.pop()


def is_real(particles: PyTree) -> bool:
    """Whether every leaf has a real floating-point dtype."""
    return all(jnp.issubdtype(leaf.dtype, jnp.floating) for leaf in jax.tree.leaves(particles))


def draw_many(sample: Callable[[jax.Array], PyTree], key: jax.Array, count: int) -> PyTree:
    """Call a user's sampler of one particle `count` times."""
    draws = jax.vmap(sample)(split(key, count))
    return jax.tree.map(lambda leaf: xp.asarray(leaf, leaf.dtype), draws)  # Not weak.


def lift(position: PyTree) -> PyTree:
    """Return one particle as a population of one."""
    return jax.tree.map(lambda leaf: xp.asarray(leaf)[None], position)


def lower(population: PyTree) -> PyTree:
    """Undo `lift`."""
    return jax.tree.map(lambda leaf: leaf[0], population)


def num_coordinates(particle: PyTree) -> int:
    """Return the number of entries in one particle."""
    return sum(leaf.size for leaf in jax.tree.leaves(particle))


def take(tree: PyTree, indices: ArrayLike, axis: int = 0) -> PyTree:
    """Return the particles at `indices`, or the single one at a scalar index."""
    return jax.tree.map(lambda leaf: exchange.gather(xp.asarray(leaf), indices, axis), tree)


def where(mask: jax.Array, if_true: PyTree, if_false: PyTree) -> PyTree:
    """Choose particle by particle. `if_false` may be one particle, to stand in for all."""

    def choose(a: jax.Array, b: jax.Array) -> jax.Array:
        return xp.where(mask.reshape(-1, *(1,) * (a.ndim - 1)), a, xp.broadcast_to(b, a.shape))

    return jax.tree.map(choose, if_true, if_false)


def has_moved(new: PyTree, old: PyTree) -> jax.Array:
    """Whether two positions of one particle differ in any entry."""
    changes = jax.tree.map(lambda a, b: xp.any(a != b), new, old)
    return xp.any(xp.stack(jax.tree.leaves(changes)))


def map_particles(
    fn: Callable[[PyTree], Any], particles: PyTree, batch_size: int | None, axis: int = 0
) -> Any:
    """Apply `fn` along `axis` of input and output, to at most `batch_size` a device at once."""

    def map_block(block: PyTree) -> Any:
        if batch_size is None:
            return jax.vmap(fn, axis, axis)(block)
        rows = jax.tree.map(lambda leaf: xp.moveaxis(leaf, axis, 0), block)
        results = jax.lax.map(fn, rows, batch_size=batch_size)
        return jax.tree.map(lambda leaf: xp.moveaxis(leaf, 0, axis), results)

    return exchange.map_blocks(map_block, particles, axis)


def probe_densities(functions: Iterable[Callable[[PyTree], Any]], particles: PyTree) -> jax.Array:
    """Return the sum of each function's outputs at a few particles, by which to know a model."""
    few = take(particles, np.linspace(0, count(particles) - 1, 7).astype(np.int32))
    return xp.concatenate(
        [jax.lax.map(lambda x, fn=fn: xp.sum(fn(x), dtype=float), few) for fn in functions]
    )
