"""Knowing a user's move, kernel or adaptor by what it does with fixed keys.

The keys and the sums are part of the stored format.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from probjax_ais.core.pytrees import PyTree, is_key

NUM_TRIALS = 16
# Another machine, or number of devices, may round this many times differently.
ROUNDINGS = 32
# And a trajectory may magnify that to this share of its length.
_DRIFT = 1e-3


def changes(trial: Callable[[jax.Array, jax.Array], tuple[PyTree, PyTree]]) -> PyTree:
    """Call `trial(key, index) -> (before, after)` for each trial in turn.

    Returns:
        For each leaf, shape (NUM_TRIALS, 3): how far rounding may move two sums over its change,
        and those sums.
    """

    def summarise(index: jax.Array) -> PyTree:
        key = jax.random.fold_in(jax.random.key(0, impl="threefry2x32"), index)
        return jax.tree.map(_sums, *trial(key, index))

    return jax.lax.map(summarise, jnp.arange(NUM_TRIALS, dtype=jnp.int32))


def _sums(before: Any, after: Any) -> jax.Array | None:
    if is_key(after):
        return None
    dtype = jnp.result_type(after)
    eps = float(jnp.finfo(dtype).eps) if jnp.issubdtype(dtype, jnp.inexact) else 0
    before, after = map(_as_finite_vector, (before, after))
    change = after - before
    distance = jnp.sum(jnp.abs(change))
    slack = _DRIFT * distance + ROUNDINGS * eps * jnp.sum(jnp.abs(after))
    return jnp.stack([slack, distance, jnp.sum(change * jnp.cos(jnp.arange(change.size) % 1009))])


def _as_finite_vector(leaf: Any) -> jax.Array:
    array = jnp.ravel(leaf)
    array = array.real + array.imag if jnp.iscomplexobj(array) else array
    return jnp.nan_to_num(array.astype(float), posinf=0, neginf=0)
