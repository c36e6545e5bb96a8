"""Checks of arguments that run before, or while, a program is traced."""

from collections.abc import Callable
from numbers import Integral
from typing import Any

import jax
import numpy as np


def is_traced(tree: Any) -> bool:
    """Whether any value in `tree` is unknown because JAX is tracing it."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def check_key(key: Any) -> None:
    """Refuse a seed, or anything else that is not an array, in place of a random key."""
    if not isinstance(key, jax.Array | np.ndarray):
        raise TypeError(f"key must be a random key, such as jax.random.key(0), but got {key!r}.")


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
