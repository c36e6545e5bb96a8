"""Compiling a module-level function whose arguments hold a user's callables."""

from collections.abc import Callable
from typing import Any

import jax


def compiled(fn: Callable[..., Any], **options: Any) -> Any:
    """Like `jax.jit`, for arguments that are arrays, pytrees of them, and packed functions."""
    return jax.jit(fn, **options)
