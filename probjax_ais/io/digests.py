"""A few numbers that stand for an array. How they are computed is part of the stored format."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from probjax_ais.core.pytrees import is_key
from probjax_ais.core.trials import ROUNDINGS


def digests(arrays: Sequence[Any], are_exact: Sequence[bool]) -> list[list[Any]]:
    """Return `[shape, slack, sum, sum]` for each array. An exact one has no slack."""
    native = [x.astype(x.dtype.newbyteorder("=")) if _is_swapped(x) else x for x in arrays]
    found = jax.device_get(_digest_all(native, tuple(are_exact)))
    return [[str(jnp.shape(x)), *sums.tolist()] for x, sums in zip(native, found, strict=True)]


def _is_swapped(array: Any) -> bool:
    return isinstance(array, np.ndarray) and not array.dtype.isnative


def _digest(array: jax.Array, is_exact: bool) -> jax.Array:
    """Return how far rounding may move two sums with scrambled factors, and those sums."""
    array = jax.random.key_data(array) if is_key(array) else jnp.asarray(array)
    first: Any = jnp.uint32(0x6A09E667)
    for axis, size in enumerate(array.shape):
        index = jnp.arange(size, dtype=jnp.uint32).reshape(-1, *(1,) * (array.ndim - axis - 1))
        first = _scramble(first + index)
    factors = first, _scramble(first)
    if is_exact or not jnp.issubdtype(array.dtype, jnp.inexact):
        words = _words(array)
        sums = (jnp.sum(_scramble(words + x), dtype=jnp.uint32) for x in factors)
        return jnp.stack([jnp.uint32(0), *sums])
    values = jnp.nan_to_num(array.real + array.imag, nan=0.5, posinf=0.25, neginf=-0.25)
    values = jnp.arcsinh(values.astype(jnp.result_type(values, jnp.float32)))  # Tames huge ones.
    slack = ROUNDINGS * jnp.finfo(values.dtype).eps * jnp.sqrt(jnp.sum(values**2))
    sums = (jnp.sum(values * (x.astype(values.dtype) / 2.0**31 - 1)) for x in factors)
    return jnp.stack([slack, *sums])


def _words(array: jax.Array) -> jax.Array:
    """Return a uint32 for each entry, which all its bits affect."""
    if jnp.iscomplexobj(array):
        return _scramble(_words(array.real)) + _words(array.imag)
    bits = array if array.dtype == bool else array.view(f"uint{8 * array.dtype.itemsize}")
    if bits.dtype.itemsize == 8:
        return _scramble((bits >> 32).astype(jnp.uint32)) + bits.astype(jnp.uint32)
    return bits.astype(jnp.uint32)


def _scramble(words: jax.Array) -> jax.Array:
    """It stays apart from the hash behind the moves."""
    words = (words ^ (words >> 15)) * np.uint32(0x9E3779B9)
    return (words ^ (words >> 13)) * np.uint32(0x85EBCA6B)


@partial(jax.jit, static_argnums=1)
def _digest_all(arrays: list[Any], are_exact: tuple[bool, ...]) -> list[jax.Array]:
    return list(map(_digest, arrays, are_exact))
