"""Flags and means across the axes of any enclosing `vmap`.

Given a batched condition, JAX's own `cond` runs both branches, and its while loop copies the whole
carry in every iteration. These flags keep a condition unbatched.
"""

import jax
import jax.numpy as jnp
from jax.custom_batching import custom_vmap


@custom_vmap
def anywhere_in_batch(flag: jax.Array) -> jax.Array:
    """Whether `flag` holds for any member of any enclosing `vmap`."""
    return flag


@anywhere_in_batch.def_vmap
def _reduce(size: int, batched: list[bool], flag: jax.Array) -> tuple[jax.Array, bool]:
    return anywhere_in_batch(jnp.any(flag)), False


@custom_vmap
def for_this_member(flag: jax.Array) -> jax.Array:
    """`flag`, given that it holds for some member: outside `vmap`, a constant that folds away."""
    return jnp.array(True)


@for_this_member.def_vmap
def _keep(size: int, batched: list[bool], flag: jax.Array) -> tuple[jax.Array, bool]:
    return flag, batched[0]


@custom_vmap
def mean_over_batch(value: jax.Array) -> jax.Array:
    """The mean of a number over all enclosing `vmap`s, NaN left out, as a float."""
    return value.astype(float)


@mean_over_batch.def_vmap
def _average(size: int, batched: list[bool], value: jax.Array) -> tuple[jax.Array, bool]:
    return mean_over_batch(jnp.nanmean(value.astype(float))), False
