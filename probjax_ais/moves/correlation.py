"""How much chains still remember of where they started."""

import jax

from probjax_ais._jax.arrays import (
    xp,
)
from probjax_ais.core.pytrees import PyTree
from probjax_ais.population.layout import as_real_columns
from probjax_ais.population.particles import take


def imprint(particles: PyTree, live: jax.Array) -> jax.Array:
    """Return each coordinate, and its distance from the mean, as centred rows: (2d, n).

    The distances matter because a move can turn x into -x and forget nothing.
    """

    count = xp.sum(live, dtype=float)

    def centred(rows: jax.Array) -> jax.Array:
        shifted = xp.where(live, rows - take(rows, xp.argmax(live), axis=1)[:, None], 0)
        return xp.where(live, shifted - shifted.sum(axis=1, keepdims=True) / count, 0)

    rows = centred(as_real_columns(particles))
    return xp.concatenate([rows, centred(xp.abs(rows))])


def largest_correlation(first: jax.Array, second: jax.Array) -> jax.Array:
    """Return the largest correlation between rows of two imprints; constant rows have none."""
    sizes = xp.linalg.norm(first, axis=1) * xp.linalg.norm(second, axis=1)
    return xp.max(xp.sum(first * second, axis=1) / sizes, where=sizes > 0, initial=0)
