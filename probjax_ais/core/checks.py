"""Checks of arguments that run before, or while, a program is traced."""

from collections.abc import Callable
from numbers import Integral
from typing import Any

import jax
import numpy as np
from jax.extend.core import get_opaque_trace_state

_MAX_ROUNDING = 1e-3  # As a share of the range of some data.


def is_traced(tree: Any) -> bool:
    """Whether any value in `tree` is unknown because JAX is tracing it."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def is_tracing() -> bool:
    """Whether the caller is inside `jit`, `vmap` or another of JAX's transformations."""
    inside = get_opaque_trace_state()
    with jax.core.eval_context():
        return inside != get_opaque_trace_state()


def check_key(key: Any) -> jax.Array:
    """Return a key that is safe under `vmap`. Refuse a seed, or anything else but an array."""
    if not isinstance(key, jax.Array | np.ndarray):
        raise TypeError(f"key must be a random key, such as jax.random.key(0), but got {key!r}.")
    is_rbg = key.shape == (4,) if key.dtype == np.uint32 else "rbg" in str(key.dtype)
    return _as_threefry(key) if is_rbg else key  # type: ignore[return-value]


@jax.jit
def _as_threefry(key: jax.Array) -> jax.Array:
    """Under `vmap`, RBG draws from the first key of the batch and ignores the others."""
    words = key if key.dtype == np.uint32 else jax.random.key_data(key)
    first = jax.random.wrap_key_data(words[:2], impl="threefry2x32")
    return jax.random.fold_in(jax.random.fold_in(first, words[2]), words[3])


def check_count(name: str, value: Any, minimum: int = 1) -> int:
    """Return `value` as an int, if it is a Python integer of at least `minimum`."""
    if not isinstance(value, Integral) or isinstance(value, bool):
        raise TypeError(f"{name} must be a Python int, but got {value!r}.")
    if int(value) < minimum:
        raise ValueError(f"{name} must be at least {minimum}, but got {value}.")
    return int(value)


def check_batch_size(value: Any) -> int | None:
    """`check_count` for `batch_size`, which may be None."""
    return None if value is None else check_count("batch_size", value)


def check_values(
    name: str, value: Any, holds: Callable[[np.ndarray], Any], requirement: str
) -> None:
    """Refuse a known `value` unless `holds` everywhere. A traced one cannot be checked."""
    if is_traced(value):
        return
    array = np.asarray(value)
    if array.dtype.kind in "OSU":
        raise TypeError(f"{name} must be numeric, but got {value!r}.")
    if not np.asarray(holds(array)).all():
        raise ValueError(f"{name} must be {requirement}, but got {array}.")


def check_fraction(name: str, value: Any, *, allow_one: bool = False) -> None:
    """Refuse anything but one number between 0 and 1."""
    check_values(
        name,
        value,
        lambda v: v.ndim == 0 and (0 < v < 1 or (allow_one and v == 1)),
        f"one number above 0 and {'at most' if allow_one else 'below'} 1",
    )


def check_narrowing(name: str, tree: Any) -> None:
    """Refuse 64-bit data that must be traced, if JAX's 32 bits would visibly change them."""
    for path, leaf in jax.tree.leaves_with_path(tree):
        if isinstance(leaf, jax.Array) or not np.size(leaf):
            continue
        wide = np.asarray(leaf)
        if wide.dtype.kind not in "iuf":
            continue
        with np.errstate(over="ignore", invalid="ignore"):
            narrow = wide.astype(jax.dtypes.canonicalize_dtype(wide.dtype.newbyteorder("=")))
            is_lost = narrow != wide if wide.dtype.kind != "f" else _loses_spread(wide, narrow)
        if np.any(is_lost):
            raise ValueError(
                f"{name}{jax.tree_util.keystr(path)} is {wide.dtype}, and its values lose their "
                f"meaning as {narrow.dtype}, which JAX uses. Subtract an offset from them first, "
                "or call jax.config.update('jax_enable_x64', True)."
            )


def _loses_spread(wide: np.ndarray, narrow: np.ndarray) -> np.ndarray:
    """Whether rounding matters beside the range of the values along some axis."""
    is_known = np.isfinite(wide)
    errors, is_lost = np.where(is_known, np.abs(narrow - wide), 0), np.zeros((), bool)
    for axis in range(wide.ndim):
        high = np.max(wide, axis, where=is_known, initial=-np.inf)
        spread = high - np.min(wide, axis, where=is_known, initial=np.inf)
        # A few rows may lie close by chance, so most must suffer.
        suffers = (errors.max(axis) > _MAX_ROUNDING * spread)[spread > 0]
        is_lost = is_lost | (2 * suffers.sum() > suffers.size)
    return is_lost | np.isinf(errors).any()
