"""The search for modes that no particle has visited: screen many draws, and climb from a few.

A narrow mode shows in the gradient long before it shows in the weights. Wherever it outweighs
the known modes, the density is steeper than theirs, or rises away from them.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
from jax.typing import ArrayLike

from probjax_ais._jax import control
from probjax_ais._jax.arrays import as_float, product, xp
from probjax_ais._jax.control import select
from probjax_ais.population.fusion import sum_rows
from probjax_ais.population.noise import fork
from probjax_ais.population.particles import take
from probjax_ais.references.ascent import Evaluate, climb
from probjax_ais.references.mixture import Mixture
from probjax_ais.references.modes import Candidates, cover
from probjax_ais.references.pool import Pool
from probjax_ais.references.student import Gaussian

# Beyond this many coordinates a batch of points cannot show the shape of a mode.
MAX_SEARCH_SIZE = 256
# A model of this many operations or fewer gets all the draws, and a dearer one as much work.
_MAX_DRAWS, CHEAP_OPERATIONS = 102_400, 2000
_MIN_BATCHES, _MIN_STEPS, _MAX_STEPS = 2, 10, 40
# Each call of NumPy has a fixed cost, which this many batches at once share.
_LARGEST_GROUP = 8
# In nats: how much worse the source must cover a point than any that the sampler has visited.
_MARGIN = 1.0
# A region is missed once in 20 searches if this many draws are expected in it.
_EXPECTED_DRAWS = 3.0


class Target(NamedTuple):
    """A density, for (d, `width`) matrices of points.

    Attributes:
        evaluate: Gives its log and its scores.
        compare: Also gives its log ratio to the density that the sampler starts from.
        draw: Maps a key and a count to points among which to search.
        group: How many batches to draw and evaluate at once.
        num_climbs: If fewer than `width`, which must be a multiple of it, they climb for longer.
    """

    evaluate: Evaluate
    compare: Callable[[jax.Array], tuple[Pool, jax.Array]]
    draw: Callable[[jax.Array, int], jax.Array]
    width: int
    group: int
    num_climbs: int | None = None


class Known(NamedTuple):
    """The part of a target that a sampler has visited.

    Attributes:
        shape: A Gaussian that is as wide.
        height: The highest log density there.
        log_mass: The log of its integral.
        reach: The highest log ratio there; see `Target.compare`.
        shoulders: The log densities between which a broad region could hold mass, if no sampler
            has come down through them. Climbs would pass over it to a peak.
    """

    shape: Gaussian
    height: jax.Array
    log_mass: jax.Array
    reach: jax.Array
    shoulders: tuple[jax.Array, jax.Array] | None = None


class Found(NamedTuple):
    """The fields of a `Cover`, for the whole search, and the log density where each climb ended."""

    modes: Mixture
    is_crowded: jax.Array
    num_batches: jax.Array
    heights: jax.Array


def effort_for(num_operations: int, width: int) -> tuple[int, int]:
    """Return how many batches of `width` to screen for a model of this cost, and their `group`."""
    num_draws = _MAX_DRAWS * min(CHEAP_OPERATIONS / max(num_operations, 1), 1)
    group = _LARGEST_GROUP if num_draws >= _LARGEST_GROUP * 4 * width else 1
    return max(group * math.ceil(num_draws / width / group), _MIN_BATCHES), group


def reach_of(num_draws: ArrayLike) -> jax.Array:
    """Return the share of the draws' law that a mode must dominate, to be found 19 times in 20."""
    return xp.minimum(_EXPECTED_DRAWS / as_float(num_draws), 1)


def find_modes(
    key: jax.Array,
    target: Target,
    known: Known,
    num_batches: jax.Array,
    max_batches: ArrayLike = np.inf,
) -> Found:
    """Screen `num_batches` of draws, climb, and weigh the peaks that lie beyond what is `known`."""
    shape, size = known.shape, len(known.shape.mean)

    def evaluate(whitened: jax.Array) -> Pool:
        return _whitened(shape, target.evaluate(shape.place(whitened)))

    def survey(columns: jax.Array) -> tuple[Pool, jax.Array]:
        points, log_ratios = target.compare(columns)
        return points, log_ratios > known.reach + _MARGIN

    count = target.num_climbs or target.width
    starts, share = _screen(fork(key, 0), target, known, num_batches, count), count / target.width
    max_steps = xp.minimum(xp.clip(num_batches, _MIN_STEPS, _MAX_STEPS) / share, 3 * _MAX_STEPS)
    ceilings = _ceilings(known, starts)
    ends = climb(evaluate, starts, known.height, max_steps, ceilings=ceilings)
    peaks, is_missed = survey(shape.place(ends.points.columns))
    promises = peaks.logdensities + size / 2 * xp.log(ends.variances)
    promises = xp.where(is_missed & ~xp.isnan(promises), promises, -xp.inf)
    spent = num_batches + share * as_float(ends.num_steps + 1)
    candidates = Candidates(peaks, promises, ceilings == xp.inf)
    width = min(max(count, 64 * (2 + size // 24)), target.width)  # Enough to show a mode's shape.
    allowance = (max_batches - spent) * (target.width / width)
    arguments = candidates, shape, known.log_mass, width, allowance
    modes, is_crowded, more = cover(fork(key, 1), survey, *arguments)
    return Found(
        modes, is_crowded, spent + as_float(more) * (width / target.width), peaks.logdensities
    )


def _ceilings(known: Known, starts: Pool) -> jax.Array:
    """Stop one climb in five on a shoulder, at depths that grow geometrically."""
    places = np.arange(len(starts.logdensities))
    if known.shoulders is None:
        return xp.full(len(places), xp.inf, float)
    low, high = known.shoulders
    ceilings = high + 1 - xp.maximum(high + 1 - low, 1) ** as_float(places / len(places))
    return xp.where((places % 5 == 4) & (starts.logdensities < ceilings), ceilings, xp.inf)


def _screen(
    key: jax.Array, target: Target, known: Known, num_batches: jax.Array, count: int
) -> Pool:
    """Return `count` of the most suspicious draws, whitened."""
    # Each place has one criterion, and shares its draws with neighbours that have the others.
    places, size = np.arange(count), target.group * target.width
    starts = np.add.outer(np.arange(0, size, count), np.arange(4)).reshape(-1, 1)
    rivals = (starts + places) % size

    def add_group(index: jax.Array, best: tuple[jax.Array, Pool]) -> tuple[jax.Array, Pool]:
        columns = target.draw(fork(key, index), size)
        points = _whitened(known.shape, target.evaluate(columns))
        merits = _suspicions(points, known.height)[places % 4, rivals]
        winners = xp.take_along_axis(xp.asarray(rivals), xp.argmax(merits, 0, keepdims=True), 0)[0]
        new = xp.max(merits, axis=0), take(points, winners, axis=-1)
        return select(new[0] > best[0], new, best)

    lowest = xp.full(count, -xp.inf, float)
    nothing = Pool.blank(len(known.shape.mean), count)._replace(logdensities=lowest)
    return control.fori_loop(0, num_batches // target.group, add_group, (lowest, nothing))[1]


def _whitened(shape: Gaussian, points: Pool) -> Pool:
    scores = product(shape.root.T, points.scores)
    return Pool(shape.whiten(points.columns), points.logdensities, scores)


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
