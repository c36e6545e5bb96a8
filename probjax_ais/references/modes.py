"""Giving each peak that a sampler's source lacks, and that has mass, a t law of its own."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.typing import ArrayLike

from probjax_ais._jax import control
from probjax_ais._jax.arrays import as_float, product, xp
from probjax_ais._jax.control import select
from probjax_ais.population import moments, weights
from probjax_ais.population.fusion import sum_rows
from probjax_ais.population.noise import Noise, fork
from probjax_ais.population.particles import take
from probjax_ais.references.mixture import Mixture
from probjax_ais.references.pool import Pool
from probjax_ais.references.student import Gaussian, Student, match_scores

# Maps positions (d, n) to the target there, and to whether the sampler never goes there, (n,).
type Survey = Callable[[jax.Array], tuple[Pool, jax.Array]]

_MIN_ROUNDS, _NUM_ROUNDS, _MAX_FRUITLESS = 3, 5, 3
# In nats: a peak whose first matched draws fall this short of the known mass gets no more.
_HOPELESS = 25.0
# A mode with less of the known mass than this is left out.
_LEAST_MASS = 0.002
# One that finds no room spoils the estimate only if it has more than this.
_LEAST_CROWDING_MASS = 0.02
_ORDINARY_LOG_WEIGHT = 4.0
_LEAST_SHARE, _LARGEST_SHARE = 0.05, 0.8
# The logs of the least and the largest width of a mode, beside that of the known ones.
_LOG_WIDTHS = -14.0, 1.0


class Cover(NamedTuple):
    """The modes that were added, whether others found no room, and the batches evaluated."""

    modes: Mixture
    is_crowded: jax.Array
    num_batches: jax.Array


class Candidates(NamedTuple):
    """Points that may lie in a missed mode, with rough logs of its mass, shape (n,).

    Those that are no peaks are tried last, so that they cannot use up the patience for the others.
    """

    points: Pool
    promises: jax.Array
    is_peak: jax.Array


class _Attempts(NamedTuple):
    cover: Cover
    promises: jax.Array  # -inf once a peak has been seen to.
    log_mass: jax.Array
    num_fruitless: jax.Array


def no_modes(size: int) -> Mixture:
    """Return room for modes. Their shares sum to less than 1, and the rest is the source's."""
    blank = Mixture.blank(size, max(2, min(16, 512 // size)))
    return blank._replace(log_shares=blank.log_shares - xp.inf)


def cover(
    key: jax.Array,
    survey: Survey,
    candidates: Candidates,
    known: Gaussian,
    log_mass: jax.Array,
    width: int,
    max_batches: ArrayLike,
) -> Cover:
    """Weigh the candidates in the order of their promise, by batches of `width`.

    The `known` part of the target has `log_mass`.
    """
    peaks, promises, is_peak = candidates
    size, count = peaks.columns.shape
    modes = no_modes(size)

    def is_open(state: _Attempts) -> jax.Array:
        is_hopeful = xp.max(state.promises) > -xp.inf
        is_affordable = state.cover.num_batches + _NUM_ROUNDS <= max_batches
        return is_hopeful & is_affordable & ~state.cover.is_crowded

    def attempt(state: _Attempts) -> _Attempts:
        is_due = is_peak == xp.any(is_peak & (state.promises > -xp.inf))
        (modes, _, num_batches), chosen = (
            state.cover,
            xp.argmax(xp.where(is_due, state.promises, -xp.inf)),
        )
        start = known._replace(mean=take(peaks.columns, chosen, axis=-1))

        def survey_rest(columns: jax.Array) -> tuple[Pool, jax.Array]:
            points, is_missed = survey(columns)
            return points, is_missed & ~_covers(modes, state.log_mass, columns, points.logdensities)

        floor = state.log_mass - _HOPELESS - size / 4
        local, log_mass, spent = _weigh_mode(
            fork(key, num_batches), survey_rest, start, width, floor
        )
        matters = log_mass > state.log_mass + math.log(_LEAST_MASS)
        is_heavy = log_mass > state.log_mass + math.log(_LEAST_CROWDING_MASS)
        has_room = modes.num_parts < len(modes.log_shares)
        total = xp.where(matters, xp.logaddexp(state.log_mass, log_mass), state.log_mass)
        share = xp.clip(xp.exp(log_mass - total), _LEAST_SHARE, _LARGEST_SHARE)
        more = select(matters, modes.with_part(Student.like(local, size + 3), share), modes)
        is_same = sum_rows(local.whiten(peaks.columns) ** 2) < size + 9
        is_same |= _covers(more, total, peaks.columns, peaks.logdensities)
        num_fruitless = state.num_fruitless + ~(matters & has_room)
        is_same |= is_due & (num_fruitless == _MAX_FRUITLESS)
        return _Attempts(
            Cover(more, is_heavy & ~has_room, num_batches + spent),
            xp.where(is_same | (xp.arange(count) == chosen), -xp.inf, state.promises),
            total,
            num_fruitless % _MAX_FRUITLESS,
        )

    zero = xp.int32(0)
    first = _Attempts(Cover(modes, xp.array(False), zero), promises, as_float(log_mass), zero)
    return control.while_loop(is_open, attempt, first).cover


def _covers(
    modes: Mixture, log_mass: jax.Array, columns: jax.Array, logdensities: jax.Array
) -> jax.Array:
    """Mark the points where draws of the modes would get ordinary weights."""
    return logdensities - modes.evaluate(columns)[0] < log_mass + _ORDINARY_LOG_WEIGHT


class _Guess(NamedTuple):
    """A Gaussian, with the mass that its draws found where the sampler never goes."""

    gaussian: Gaussian
    log_mass: jax.Array
    ess: jax.Array


def _weigh_mode(
    key: jax.Array, survey: Survey, start: Gaussian, width: int, floor: jax.Array
) -> tuple[Gaussian, jax.Array, jax.Array]:
    """Find the width of the peak at the mean of `start`, then its shape from scores.

    Returns a Gaussian, its log mass and the batches spent. It gives up on a mass below `floor`.
    """
    size, log_widths = len(start.mean), as_float(np.linspace(*_LOG_WIDTHS, width))

    def is_open(carry: tuple[jax.Array, Gaussian, _Guess, jax.Array]) -> jax.Array:
        return (carry[0] < _NUM_ROUNDS) & ((carry[0] < _MIN_ROUNDS) | (carry[3] > floor))

    def refine(carry: tuple[jax.Array, Gaussian, _Guess, jax.Array]) -> Any:
        index, old, best, _ = carry
        normals = Noise.of(fork(key, index), width).normal(size, old.mean.dtype)
        offsets = normals * xp.where(index == 0, xp.exp(log_widths), 1)
        points, is_missed = survey(old.place(offsets))
        is_missed &= xp.isfinite(points.logdensities)

        is_within = points.logdensities > points.logdensities[0] - sum_rows(normals**2) / 2
        scaled = old.scaled(take(log_widths, xp.minimum(xp.sum(is_within), width - 1)))
        shares = as_float(is_missed)
        centre = moments.mean(offsets, shares)
        inner = match_scores(offsets - centre[:, None], product(old.root.T, points.scores), shares)
        matched = old.around(inner._replace(mean=inner.mean + centre))

        # From the normals themselves, since a narrow law may not survive the way there and back.
        squares = sum_rows(offsets**2) + size * math.log(2 * math.pi)
        log_weights = points.logdensities + squares / 2 + old.log_volume
        log_weights = xp.where(is_missed, log_weights, -xp.inf)
        log_mass = weights.log_sum(log_weights)[0] - math.log(width)
        guess = _Guess(old, log_mass, xp.where(index == 0, 0, weights.ess(log_weights)))
        best = select(guess.ess > best.ess, guess, best)
        return index + 1, select(index == 0, scaled, matched), best, as_float(log_mass)

    nothing = _Guess(start, as_float(-xp.inf), as_float(0))
    count, _, best, _ = control.while_loop(
        is_open, refine, (xp.int32(0), start, nothing, nothing[1])
    )
    return best.gaussian, best.log_mass, count
