"""`xp`: one array namespace, which is `jax.numpy`, or NumPy inside `on_host()`.

Even an eager JAX operation compiles, once for each shape. Code that is written against `xp` and
`control` can be traced, and can also start at once on small arrays.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

# A larger triangular system is solved sooner by halves.
_MAX_GENERAL_SOLVE = 64


class _Mode(threading.local):
    is_host = False
    namespace: Any = jnp


_mode = _Mode()

if TYPE_CHECKING:
    import jax.numpy as xp
else:

    class _Namespace:
        def __getattribute__(self, name):  # noqa: ANN001, ANN204
            return getattr(_mode.namespace, name)

    xp = _Namespace()

__all__ = ["xp"]


def is_host() -> bool:
    """Whether `xp` is NumPy."""
    return _mode.is_host


@contextlib.contextmanager
def on_host(enabled: bool = True) -> Iterator[None]:
    """Make `xp` NumPy, as silent as JAX about NaN and overflow; or else make it JAX again."""
    before = _mode.is_host, _mode.namespace
    _mode.is_host = enabled
    _mode.namespace = _numpy(jax.config.values["jax_enable_x64"]) if enabled else jnp
    try:
        with np.errstate(all="ignore") if enabled else contextlib.nullcontext():
            yield
    finally:
        _mode.is_host, _mode.namespace = before


def unless_on_host[Function: Callable[..., Any]](
    transform: Callable[[Function], Any],
) -> Callable[[Function], Function]:
    """Return a decorator that applies `transform`, such as `jax.jit`, only for JAX's arrays."""

    def decorate(function: Function) -> Any:
        transformed = transform(function)

        @functools.wraps(function)
        def call(*args: Any) -> Any:
            return function(*args) if _mode.is_host else transformed(*args)

        return call

    return decorate


def finite_or_zero(array: jax.Array) -> jax.Array:
    """Put zero in place of each entry that is not finite."""
    is_finite = xp.isfinite(array)
    return array if _mode.is_host and is_finite.all() else xp.where(is_finite, array, 0)


def as_float(array: Any) -> jax.Array:
    """Return `array` in JAX's default float dtype."""
    return xp.asarray(array, float)


def set_at(array: jax.Array, index: Any, value: Any) -> jax.Array:
    """Return a copy with `array[index] = value`."""
    if not _mode.is_host:
        return array.at[index].set(value)
    copy: Any = np.array(array)
    copy[index] = value
    return copy


def add_at(array: jax.Array, index: Any, value: Any) -> jax.Array:
    """Return a copy with `value` added at each of the indices, which may repeat."""
    if not _mode.is_host:
        return array.at[index].add(value)
    copy: Any = np.array(array)
    np.add.at(copy, index, value)
    return copy


def set_columns(array: jax.Array, start: Any, columns: jax.Array) -> jax.Array:
    """Return a copy with `columns` along the last axis, from `start` on."""
    if _mode.is_host:
        return set_at(array, (..., slice(start, start + columns.shape[-1])), columns)
    return jax.lax.dynamic_update_slice_in_dim(array, columns, start, -1)


def product(left: jax.Array, right: jax.Array) -> jax.Array:
    """Multiply matrices in full precision, which is not the default on accelerators."""
    return left @ right if _mode.is_host else jnp.matmul(left, right, precision="highest")


def solve_lower(root: jax.Array, right: jax.Array) -> jax.Array:
    """Solve `root @ x = right`, for a lower triangular `root`."""
    if not _mode.is_host:
        return jax.lax.linalg.triangular_solve(root, right, left_side=True, lower=True)
    # SciPy has a triangular solver, but takes longer to import than a small model to fit.
    if root.shape[-1] <= _MAX_GENERAL_SOLVE:
        scales = np.abs(np.diagonal(root, 0, -2, -1))[..., None]
        return xp.linalg.solve(root / scales, right / scales)
    half = root.shape[-1] // 2
    top = solve_lower(root[..., :half, :half], right[..., :half, :])
    rest = right[..., half:, :] - root[..., half:, :half] @ top
    return xp.concatenate([top, solve_lower(root[..., half:, half:], rest)], axis=-2)


def invert_lower(root: jax.Array) -> jax.Array:
    """Invert lower triangular matrices, shape (..., d, d)."""
    identity = xp.eye(root.shape[-1], dtype=root.dtype)
    return solve_lower(root, xp.broadcast_to(identity, root.shape))


@functools.cache
def _numpy(is_wide: bool) -> SimpleNamespace:
    """NumPy with JAX's default dtypes, and with NaN where it would raise or warn."""
    real = np.dtype(np.float64 if is_wide else np.float32)

    def resolve(dtype: Any) -> Any:
        return real if dtype is float else dtype

    def filler(fill: Any) -> Any:
        return lambda shape, dtype=float: fill(shape, resolve(dtype))

    def total(x: Any, axis: Any = None, dtype: Any = None, **options: Any) -> Any:
        return np.add.reduce(x, axis, resolve(dtype), **options)

    def mean(x: Any, axis: Any = None, where: Any = None, keepdims: bool = False) -> Any:
        if where is None:
            sums = total(x, axis, np.result_type(x, np.float32), keepdims=keepdims)
            return sums / (np.size(x) // max(sums.size, 1))
        counts = total(np.broadcast_to(where, x.shape), axis, x.dtype, keepdims=keepdims)
        return total(x, axis, where=where, keepdims=keepdims) / counts

    def nan_if_singular(factorise: Any, failure: Any) -> Any:
        def call(*matrices: Any) -> Any:
            try:
                return factorise(*matrices)
            except np.linalg.LinAlgError:
                return failure(np.full_like(matrices[-1], np.nan))

        return call

    linalg = SimpleNamespace(
        cholesky=nan_if_singular(np.linalg.cholesky, lambda nan: nan),
        eigh=nan_if_singular(np.linalg.eigh, lambda nan: (nan[0], nan)),
        solve=nan_if_singular(np.linalg.solve, lambda nan: nan),
        norm=np.linalg.norm,
    )
    changes = {
        "asarray": lambda x, dtype=None: np.asarray(x, resolve(dtype)),
        "clip": lambda x, low, high: np.minimum(np.maximum(x, low), high),
        "eye": lambda size, dtype=float: np.eye(size, dtype=resolve(dtype)),
        "full": lambda shape, value, dtype=None: np.full(shape, value, resolve(dtype)),
        "linalg": linalg,
        "mean": mean,
        "ones": filler(np.ones),
        "result_type": jnp.result_type,
        "sum": total,
        "zeros": filler(np.zeros),
    }
    return SimpleNamespace(**(vars(np) | changes))
