"""The straight line between two temperatures."""

from typing import NamedTuple

import jax

from probjax_ais._jax.arrays import xp


class Segment(NamedTuple):
    """From `start` to `end`: scalars, or vectors with an entry for each observation."""

    start: jax.Array
    end: jax.Array

    def at(self, fraction: jax.Array) -> jax.Array:
        """Return the temperature `fraction` of the way along; at 1, exactly the end."""
        return xp.where(fraction >= 1, self.end, self.start + fraction * (self.end - self.start))

    def relative_start(self) -> jax.Array:
        """Return the fraction that would double the fastest-changing entry of the start."""
        distance = xp.abs(self.end - self.start)
        return xp.min(xp.where(distance > 0, xp.abs(self.start) / distance, xp.inf))

    def smallest_fraction(self) -> jax.Array:
        """Return a fraction just large enough that rounding does not undo it."""
        limits = xp.finfo(self.start.dtype)
        underflow = 4 * limits.tiny / xp.minimum(xp.max(xp.abs(self.end - self.start)), 1)
        return xp.minimum(xp.maximum(2 * limits.eps * self.relative_start(), underflow), 1)
