"""Steering how XLA fuses array operations. Nothing here changes a result beyond rounding."""

import functools
import itertools

import jax
from jax.experimental.layout import Layout, with_layout_constraint

from probjax_ais._jax.arrays import (
    is_host,
)
from probjax_ais.core import placement
from probjax_ais.population import exchange

# Longer sums gain little, and each term is another copy of its code to compile.
MAX_UNROLLED_TERMS = 16
_MIN_SHARED_LENGTH = 256


def materialise(array: jax.Array) -> jax.Array:
    """Compute `array` once, where XLA on a CPU would compute it afresh inside each of its uses."""
    if is_host():
        return array
    place = exchange.shared_by(array.shape[-1]) if array.ndim else None
    if place is not None and array.shape[-1] >= min(place.size, _MIN_SHARED_LENGTH):
        spec = place.along(-1, array.ndim)  # Or XLA may gather the array to constrain it.
        return placement.on_each_device(materialise, spec, spec)(array)
    return _pin_on_cpu(array)


@functools.partial(jax.jit, inline=True)
def _pin_on_cpu(array: jax.Array) -> jax.Array:
    layout = Layout(tuple(range(array.ndim)))
    return jax.lax.platform_dependent(
        array, cpu=lambda x: with_layout_constraint(x, layout), default=lambda x: x
    )


def sum_rows(array: jax.Array) -> jax.Array:
    """Sum a (d, n) matrix over its first axis."""
    if not is_host() and 0 < len(array) <= MAX_UNROLLED_TERMS:
        return unrolled_sum(array, (0,))
    return materialise(array).sum(axis=0)


@functools.partial(jax.jit, static_argnums=1)
def unrolled_sum(array: jax.Array, axes: tuple[int, ...]) -> jax.Array:
    """Sum over `axes` by one addition for each term."""
    terms = [array]
    for axis in axes:
        pairs = itertools.product(terms, range(array.shape[axis]))
        terms = [jax.lax.index_in_dim(term, index, axis) for term, index in pairs]
    return materialise(jax.lax.squeeze(functools.reduce(jax.lax.add, terms), axes))
