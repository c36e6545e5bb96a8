"""Steering how XLA fuses array operations. Nothing here changes a result beyond rounding."""

import functools
import itertools

import jax
from jax.experimental.layout import Layout, with_layout_constraint

# Longer sums gain little, and each term is another copy of its code to compile.
MAX_UNROLLED_TERMS = 16


def materialise(array: jax.Array) -> jax.Array:
    """Compute `array` once, where XLA would compute it afresh inside each of its uses."""
    # On a CPU, JAX 0.10 drops an optimization_barrier before it fuses. A layout survives.
    return with_layout_constraint(array, Layout(tuple(range(array.ndim))))


def sum_rows(array: jax.Array) -> jax.Array:
    """Sum a (d, n) matrix over its first axis."""
    if 0 < len(array) <= MAX_UNROLLED_TERMS:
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
