"""Control flow that is Python's on the host, and `jax.lax`'s otherwise."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.typing import ArrayLike

from probjax_ais._jax.arrays import is_host, xp
from probjax_ais._jax.vmap_axis import anywhere_in_batch, for_this_member


def select[T](condition: ArrayLike, if_true: T, if_false: T) -> T:
    """Choose leaf by leaf; `condition` broadcasts against each leaf's trailing axes."""
    if is_host() and not np.ndim(condition):
        return if_true if condition else if_false
    return jax.tree.map(lambda a, b: a if a is b else xp.where(condition, a, b), if_true, if_false)


def cond[T](flag: Any, if_true: Callable[..., T], if_false: Callable[..., T], *args: Any) -> T:
    """Call one of two functions. Under `vmap` both run, unless the flag is shared."""
    if is_host() or isinstance(flag, bool):
        return if_true(*args) if flag else if_false(*args)
    return jax.lax.cond(flag, if_true, if_false, *args)


def switch[T](index: Any, branches: Sequence[Callable[[], T]]) -> T:
    """Call one of several functions."""
    return branches[index]() if is_host() else jax.lax.switch(index, branches)


def when[T](flag: Any, change: Callable[[T], T], value: T) -> T:
    """Apply `change` if `flag`. Under `vmap`, skip it if no member wants it."""
    if is_host() or isinstance(flag, bool):
        return change(value) if flag else value
    return jax.lax.cond(
        anywhere_in_batch(flag),
        lambda: select(for_this_member(flag), change(value), value),
        lambda: value,
    )


def while_loop[T](is_open: Callable[[T], Any], step: Callable[[T], T], value: T) -> T:
    """Apply `step` for as long as `is_open`."""
    if not is_host():
        return jax.lax.while_loop(is_open, step, value)
    while is_open(value):
        value = step(value)
    return value


def fori_loop[T](start: Any, stop: Any, step: Callable[[Any, T], T], value: T) -> T:
    """Apply `step(index, value)` for each index in turn."""
    if not is_host():
        return jax.lax.fori_loop(start, stop, step, value)
    for index in np.arange(start, stop, dtype=np.int32):
        value = step(index, value)
    return value


def stack_map(function: Callable[[Any], Any], count: int) -> Any:
    """Call `function` for each index below `count` in turn, and stack the results."""
    indices = np.arange(count, dtype=np.int32)
    if not is_host():
        return jax.lax.map(function, indices)
    return jax.tree.map(lambda *rows: np.stack(rows), *map(function, indices))


def keeping_dtypes[T](change: Callable[[T], T]) -> Callable[[T], T]:
    """Undo NumPy's promotions to 64 bits, which JAX would not have made."""

    def narrow(new: Any, old: Any) -> Any:
        return new if new is old else xp.asarray(new, old.dtype)

    def call(old: T) -> T:
        new = change(old)
        structure: Any = jax.tree.structure(new)
        if structure == jax.tree.structure(old):
            return jax.tree.map(narrow, new, old)
        known = dict(jax.tree.leaves_with_path(old))  # Only the host can change a structure.
        return jax.tree.map_with_path(lambda path, x: narrow(x, known.get(path, x)), new)

    return call if is_host() else change
