"""Telling one problem from another, by its settings, its data and its densities."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import keystr

from probjax_ais.core.packing import Code
from probjax_ais.core.pytrees import PyTree, fields_of, is_key

# Another machine, or number of devices, may round this many times differently.
_ROUNDINGS = 32
# Fields of the package's own classes that change no result beyond rounding.
_IGNORED = {"batch_size", "placement"}
# These are computed, so another machine may round them differently. All else must match exactly.
_COMPUTED = "state", "params"


def describe(settings: PyTree) -> dict[str, Any]:
    """Return a JSON entry for each option and array in `settings`, by its path."""
    entries = dict(_walk("", settings))
    arrays = {name: x for name, x in entries.items() if not isinstance(x, str)}
    digests = jax.device_get(_digest_all(arrays))
    return entries | {
        name: [str(jnp.shape(arrays[name])), *np.asarray(digest).tolist()]
        for name, digest in digests.items()
    }


def differences(stored: dict[str, Any], given: dict[str, Any]) -> list[str]:
    """Return the paths at which two descriptions differ."""

    def agree(first: Any, second: Any) -> bool:
        if not (isinstance(first, list) and isinstance(second, list)):
            return first == second
        slack = max(first[1], second[1])
        return first[0] == second[0] and bool(
            np.all(np.abs(np.subtract(first[2:], second[2:], dtype=float)) <= slack)
        )

    return [name for name in stored | given if not agree(stored.get(name), given.get(name))]


def are_close(stored: Any, found: Any) -> bool:
    """Whether two evaluations of a density agree to within rounding."""
    found = np.asarray(found, float)
    slack = _ROUNDINGS * np.finfo(np.float32).eps
    return np.shape(stored) == found.shape and np.allclose(found, stored, slack, slack, True)


def _walk(path: str, node: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(node, Code):
        yield from _walk(path, node.unpack())
    elif isinstance(node, jax.Array | np.ndarray | np.generic | float | complex):
        yield path, node
    elif node is None or isinstance(node, str | int):
        yield path, repr(node)
    else:
        # The user's own functions and classes are known by their values, and may be renamed.
        named = node if hasattr(node, "__qualname__") else type(node)
        is_ours = str(named.__module__).startswith("probjax_ais.")
        if is_ours:
            yield f"{path} (its kind)", named.__qualname__
        if is_ours and dataclasses.is_dataclass(node):
            children = [(f".{name}", x) for name, x in fields_of(node).items()]
        else:
            found = jax.tree.leaves_with_path(node, lambda other: other is not node)
            children = [("." + keystr(keys, simple=True), x) for keys, x in found if keys]
        for name, child in children:
            if not (is_ours and name[1:] in _IGNORED):
                yield from _walk((path + name).lstrip("."), child)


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
    slack = _ROUNDINGS * jnp.finfo(values.dtype).eps * jnp.sqrt(jnp.sum(values**2))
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
    """Part of the stored format, so it stays apart from the hash behind the moves."""
    words = (words ^ (words >> 15)) * np.uint32(0x9E3779B9)
    return (words ^ (words >> 13)) * np.uint32(0x85EBCA6B)


@jax.jit
def _digest_all(arrays: dict[str, Any]) -> dict[str, jax.Array]:
    return {name: _digest(x, not name.startswith(_COMPUTED)) for name, x in arrays.items()}
