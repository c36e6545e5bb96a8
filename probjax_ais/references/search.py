"""The search for modes that no particle has visited: screen many draws, and climb from a few.

A narrow mode shows in the gradient long before it shows in the weights. Wherever it outweighs
the known modes, the density is steeper than theirs, or rises away from them.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
from jax.typing import ArrayLike

from probjax_ais._jax import control
from probjax_ais._jax.arrays import as_float, product, xp
from probjax_ais._jax.control import select
from probjax_ais.population.fusion import sum_rows
from probjax_ais.population.particles import take
from probjax_ais.references.ascent import Evaluate, climb
from probjax_ais.references.pool import Pool
from probjax_ais.references.student import Gaussian

# Beyond this many coordinates a batch of points cannot show the shape of a mode.
MAX_SEARCH_SIZE = 256
# A model of this many operations or fewer gets all the draws, and a dearer one as much work.
_MAX_DRAWS, _CHEAP_OPERATIONS = 102_400, 2000
_MIN_BATCHES, _MIN_STEPS, _MAX_STEPS = 2, 10, 40
# A region is missed once in 20 searches if this many draws are expected in it.
_EXPECTED_DRAWS = 3.0


class Peaks(NamedTuple):
    """Where n climbs ended, and a rough log of the mass about each, up to a constant."""

    columns: jax.Array
    log_masses: jax.Array


def batches_for(num_operations: int, width: int) -> int:
    """Return how many batches of `width` draws to screen, for a model of this cost."""
    num_draws = _MAX_DRAWS * min(_CHEAP_OPERATIONS / max(num_operations, 1), 1)
    return max(int(np.ceil(num_draws / width)), _MIN_BATCHES)


def reach_of(num_draws: ArrayLike) -> jax.Array:
    """Return the share of the draws' law that a mode must dominate, to be found 19 times in 20."""
    return xp.minimum(_EXPECTED_DRAWS / as_float(num_draws), 1)


def find_peaks(
    evaluate: Evaluate,
    draw: Callable[[jax.Array], jax.Array],
    known: Gaussian,
    height: jax.Array,
    width: int,
    num_batches: ArrayLike,
) -> tuple[Peaks, jax.Array]:
    """Return the peaks, and how many batches were evaluated in all.

    Args:
        evaluate: The target.
        draw: Maps the number of a batch to its points, shape (d, width).
        known: A Gaussian as wide as the known part of the target.
        height: The highest log density in that part.
        width: The number of points in a batch, and of climbs.
        num_batches: How many to screen.
    """

    def whiten(points: Pool) -> Pool:
        scores = product(known.root.T, points.scores)
        return Pool(known.whiten(points.columns), points.logdensities, scores)

    # Each climb has one criterion, and shares its draws with neighbours that have the others.
    lanes, size = np.arange(width), len(known.mean)
    criteria, rivals = lanes % 4, (lanes + np.arange(4)[:, None]) % width

    def screen(index: jax.Array, best: tuple[jax.Array, Pool]) -> tuple[jax.Array, Pool]:
        points = whiten(evaluate(draw(index)))
        merits = _suspicions(points, height)[criteria, rivals]
        winners = (lanes + xp.argmax(merits, axis=0)) % width
        new = xp.max(merits, axis=0), take(points, winners, axis=-1)
        return select(new[0] > best[0], new, best)

    lowest = xp.full(width, -xp.inf, float)
    nothing = Pool.blank(size, width)._replace(logdensities=lowest)
    _, starts = control.fori_loop(0, num_batches, screen, (lowest, nothing))
    max_steps = xp.where(num_batches > 0, xp.clip(num_batches, _MIN_STEPS, _MAX_STEPS), 0)
    ends = climb(lambda z: whiten(evaluate(known.place(z))), starts, height, max_steps)
    log_masses = ends.points.logdensities + size / 2 * xp.log(ends.variances)
    return Peaks(known.place(ends.points.columns), log_masses), num_batches + ends.num_steps


def _suspicions(points: Pool, height: jax.Array) -> jax.Array:
    """Return four signs that a whitened point is on the slope of another mode, shape (4, n)."""
    depths = xp.maximum(height - points.logdensities, 0) + len(points.columns)
    slopes = xp.sqrt(sum_rows(points.scores**2))
    outward = sum_rows(points.scores * points.columns) / xp.sqrt(sum_rows(points.columns**2))
    # Its height; its curvature; how near a peak would be; whether it rises away from the centre.
    signs = xp.stack(
        [points.logdensities, slopes / xp.sqrt(depths), slopes / depths, outward / slopes]
    )
    return xp.where(xp.isfinite(points.logdensities) & xp.isfinite(signs), signs, -xp.inf)
