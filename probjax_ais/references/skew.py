"""Skewing a standard draw z into `z + skew * bend(z)`, for a skew between -1 and 1."""

import jax

from probjax_ais._jax.arrays import xp

# In standard deviations: beyond this a skew gives way to straight tails.
_REACH = 3.0


def bend(z: jax.Array) -> jax.Array:
    """Return about `z**2 / 6` near 0."""
    return xp.sqrt(z * z + _REACH**2) - _REACH


def undo(skewed: jax.Array, skews: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Return z, and the first and second derivatives of `bend` there."""
    shifted, rest = skewed + _REACH * skews, 1 - skews**2
    z = (shifted - skews * xp.sqrt(shifted * shifted + _REACH**2 * rest)) / rest
    radii = xp.sqrt(z * z + _REACH**2)
    return z, z / radii, _REACH**2 / (radii * radii * radii)
