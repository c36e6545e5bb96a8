"""Maps between one array of parameters and the whole real line."""

from typing import Literal

import jax
import numpy as np
from jax.typing import ArrayLike

from probjax_ais._jax.arrays import (
    xp,
)
from probjax_ais.core.checks import check_values, is_traced
from probjax_ais.core.pytrees import pytree_dataclass, static


@pytree_dataclass
class Support:
    """Where an array of parameters lives. The bounds broadcast to its shape."""

    low: ArrayLike
    high: ArrayLike
    kind: Literal["interval", "log", "periodic"] = static()

    def constrain(self, free: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Map real numbers into the support; also return each one's log derivative."""
        free = xp.asarray(free)
        low, high = self._ends(free.dtype)
        if self.kind == "periodic":
            return low + (free - low) % (high - low), xp.zeros_like(free)
        value, log_slope = _squeeze(free, low, high)
        return (xp.exp(value), log_slope + value) if self.kind == "log" else (value, log_slope)

    def contains(self, value: jax.Array) -> jax.Array:
        """Which values lie within the bounds, or on one."""
        value = xp.asarray(value)
        low, high = (xp.asarray(end, value.dtype) for end in (self.low, self.high))
        return (low <= value) & (value <= high)

    def unconstrain(self, value: jax.Array) -> jax.Array:
        """Invert `constrain`. A value on an edge goes just inside, and one outside to NaN."""
        value = xp.asarray(value)
        inside = self.contains(value)
        if self.kind != "periodic":
            value = _stretch(
                xp.log(value) if self.kind == "log" else value, *self._ends(value.dtype)
            )
        return xp.where(inside, value, xp.nan)

    def is_on_edge(self, value: jax.Array, margin: float = 1.0) -> jax.Array:
        """Which values lie too near a bound for floating point to resolve the gap."""
        ends = [xp.asarray(end, value.dtype) for end in (self.low, self.high)]
        low, high = (xp.abs(value - end) < margin * _smallest_gap(end) for end in ends)
        return (self.kind != "periodic") & (
            (low & xp.isfinite(ends[0])) | (high & xp.isfinite(ends[1]))
        )

    def _ends(self, dtype: np.dtype) -> tuple[jax.Array, jax.Array]:
        low, high = xp.asarray(self.low, dtype), xp.asarray(self.high, dtype)
        return (xp.log(low), xp.log(high)) if self.kind == "log" else (low, high)


def interval(low: ArrayLike, high: ArrayLike) -> Support:
    """Values between two bounds, which may be infinite or differ from entry to entry.

    Example:
        >>> value, _ = interval(2.0, 4.0).constrain(np.zeros(()))
        >>> float(value)
        3.0
    """
    return _bounded(low, high, "interval")


def positive() -> Support:
    """Values above zero."""
    return log_scaled(0.0, np.inf)


def log_scaled(low: ArrayLike, high: ArrayLike) -> Support:
    """Like `interval`, for positive values that span orders of magnitude."""
    check_values("low", low, lambda v: v >= 0, "at least 0")
    return _bounded(low, high, "log")


def periodic(low: ArrayLike = 0.0, high: ArrayLike = 2 * np.pi) -> Support:
    """Values on a circle, such as a phase: `high` is the same point as `low`."""
    check_values("low", low, np.isfinite, "finite")
    check_values("high", high, np.isfinite, "finite")
    return _bounded(low, high, "periodic")


def _bounded(
    low: ArrayLike, high: ArrayLike, kind: Literal["interval", "log", "periodic"]
) -> Support:
    low, high = (xp.asarray(x) if is_traced(x) else np.asarray(x, float) for x in (low, high))
    if not is_traced(low):
        check_values("high", high, lambda v: v > low, f"above low={low}")
    return Support(low, high, kind)


def _squeeze(free: jax.Array, low: jax.Array, high: jax.Array) -> tuple[jax.Array, jax.Array]:
    has_low, has_high = xp.isfinite(low), xp.isfinite(high)
    has_both, has_one = has_low & has_high, has_low ^ has_high
    width = xp.where(has_both, high - low, 1)
    # From the nearer end, where floating point resolves the gap.
    near = -xp.abs(free)
    exponential = xp.exp(xp.where(has_one, free, near))
    gap = xp.where(has_both, width * exponential / (1 + exponential), exponential)
    from_low = xp.where(has_both, free < 0, has_low)
    # A density may have a pole on the bound itself.
    end = xp.where(has_low | has_high, xp.where(from_low, low, high), 0)
    gap = xp.maximum(gap, _smallest_gap(end))
    value = xp.where(has_low | has_high, xp.where(from_low, end + gap, end - gap), free)
    # Near the middle, which may be 0, the gap is too coarse.
    middle, half = xp.where(has_both, (low + high) / 2, 0), width / 2
    value = xp.where(has_both & (near > -1), middle + half * xp.tanh(free / 2), value)
    between = xp.log(width) + near - 2 * xp.log1p(xp.where(has_both, exponential, 0))
    return value, xp.where(has_both, between, xp.where(has_one, free, 0))


def _stretch(value: jax.Array, low: jax.Array, high: jax.Array) -> jax.Array:
    limits = xp.finfo(value.dtype)
    value = xp.maximum(value, xp.where(xp.isneginf(value), np.log(limits.tiny) + 1, value))

    def log_gap(end: jax.Array) -> jax.Array:
        return xp.log(xp.maximum(xp.abs(value - end), _smallest_gap(end)))

    has_low, has_high = xp.isfinite(low), xp.isfinite(high)
    one_sided = xp.where(has_low, log_gap(low), xp.where(has_high, log_gap(high), value))
    return xp.where(has_low & has_high, log_gap(low) - log_gap(high), one_sided)


def _smallest_gap(end: jax.Array) -> jax.Array:
    limits = xp.finfo(end.dtype)
    return xp.maximum(2 * limits.eps * xp.abs(end), limits.tiny / limits.eps)
