"""Loop control under `vmap`.

Given a batched condition, JAX's own while loop copies its whole carry in every iteration,
trace buffers included. These two flags keep the condition and the step index unbatched.
"""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax.custom_batching import custom_vmap

from probjax_ais.core.pytrees import select

T = TypeVar("T")


@custom_vmap
def in_any_lane(flag: jax.Array) -> jax.Array:
    """Whether `flag` holds in any lane of any enclosing `vmap`."""
    return flag


@in_any_lane.def_vmap
def _reduce_lanes(size: int, batched: list[bool], flag: jax.Array) -> tuple[jax.Array, bool]:
    return in_any_lane(jnp.any(flag)), False


@custom_vmap
def in_this_lane(flag: jax.Array) -> jax.Array:
    """`flag`, given that it holds in some lane: outside `vmap`, a constant that folds away."""
    return jnp.array(True)


@in_this_lane.def_vmap
def _keep_lanes(size: int, batched: list[bool], flag: jax.Array) -> tuple[jax.Array, bool]:
    return flag, batched[0]


@custom_vmap
def mean_of_lanes(value: jax.Array) -> jax.Array:
    """The mean of a number over all enclosing `vmap`s, NaN left out, as a float."""
    return value.astype(float)


@mean_of_lanes.def_vmap
def _average_lanes(size: int, batched: list[bool], value: jax.Array) -> tuple[jax.Array, bool]:
    return mean_of_lanes(jnp.nanmean(value.astype(float))), False


def when(flag: jax.Array, change: Callable[[T], T], value: T) -> T:
    """Apply `change` if `flag`. Unlike `cond` under `vmap`, skip it if no lane wants it."""
    return jax.lax.cond(
        in_any_lane(flag), lambda: select(in_this_lane(flag), change(value), value), lambda: value
    )
