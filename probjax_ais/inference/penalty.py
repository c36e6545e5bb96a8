"""Recognising a huge finite log-likelihood that stands for zero.

Many draws of the prior share such a value. Counting it as -inf changes nothing once any draw lies
far above it, and makes the rounds look for one that does.
"""

from typing import NamedTuple

import jax
from jax.typing import ArrayLike

from probjax_ais._jax.arrays import as_float, xp

_MILDEST, _MIN_TIES, _TIE_TOLERANCE = -1e3, 8, 1e-6
# A log-likelihood that is exactly this low everywhere is no mere constant.
_LOWEST_CONSTANT = -1e9


class Penalty(NamedTuple):
    """Log-likelihoods up to `floor` count as -inf.

    Attributes:
        is_tentative: Whether to lift the floor if no draw lies above it.
    """

    floor: jax.Array
    is_tentative: jax.Array

    @classmethod
    def none(cls) -> "Penalty":
        """Return the floor that changes nothing."""
        return cls(as_float(-xp.inf), xp.array(False))

    @classmethod
    def of(cls, loglikelihoods: jax.Array) -> "Penalty":
        """Put the floor above the highest low value that several draws of the prior share."""
        ordered = xp.sort(loglikelihoods)
        lower, upper = ordered[: 1 - _MIN_TIES], ordered[_MIN_TIES - 1 :]
        is_tied = (upper - lower <= -_TIE_TOLERANCE * upper) & (upper < _MILDEST)
        level = xp.max(xp.where(is_tied, upper, -xp.inf))
        is_sure = (level < _LOWEST_CONSTANT) & (xp.sum(ordered == level) > len(ordered) / 2)
        return cls(0.75 * level, (level > -xp.inf) & ~is_sure)


def above(floor: ArrayLike, loglikelihoods: jax.Array) -> jax.Array:
    """Put -inf in place of the values up to `floor`."""
    return xp.where(loglikelihoods <= floor, -xp.inf, loglikelihoods)
