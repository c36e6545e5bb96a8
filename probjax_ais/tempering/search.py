"""Choosing the next temperature by the effective sample size that it keeps."""

from typing import NamedTuple

import jax
from jax.typing import ArrayLike

from probjax_ais._jax import control
from probjax_ais._jax.arrays import (
    xp,
)
from probjax_ais.densities.paths import Increments
from probjax_ais.densities.segment import Segment
from probjax_ais.population import weights

_LOSS_TOLERANCE = 2e-4
_LOG_FRACTION_TOLERANCE = 5e-5
_MAX_SECANT_STEPS = 10


class _Search(NamedTuple):
    """Positions are logs of fractions of the segment, which makes every tolerance relative."""

    low: jax.Array  # Keeps enough.
    high: jax.Array  # Loses too much.
    trial: jax.Array
    last_trial: jax.Array
    last_error: jax.Array
    num_trials: jax.Array
    found: jax.Array


def largest_fraction(
    increments: Increments, segment: Segment, log_weights: jax.Array, target_ess: ArrayLike
) -> tuple[jax.Array, jax.Array]:
    """Return how far along `segment` a step keeps `target_ess`, and whether no step does.

    The measure is the conditional ESS, `(sum W g)**2 / sum(W g**2)` for weights W and
    increments g, which is the plain ESS when the weights start equal. Its negative log, the
    loss, is close to a power of the fraction, so secant steps on logs need few trials.
    """
    shares = xp.exp(log_weights)

    def usable(fraction: jax.Array) -> jax.Array:
        gains = increments(fraction)  # The caller reports NaN and +inf.
        return xp.where((shares > 0) & (gains < xp.inf), gains, -xp.inf)

    smallest = segment.smallest_fraction()
    floor = xp.log(smallest)
    # Particles of zero likelihood are lost in a step of any size. If that alone misses the
    # target, the target applies to the survivors.
    total = xp.sum(shares)
    surviving = xp.sum(shares, where=weights.is_live(usable(smallest)))
    unavoidable = -xp.log(surviving / total)
    allowed = -xp.log(xp.asarray(target_ess, shares.dtype))
    allowed = xp.where(
        unavoidable < allowed * (1 - _LOSS_TOLERANCE), allowed - unavoidable, allowed
    )

    def error_at(log_fraction: jax.Array) -> jax.Array:
        gains = weights.relative(usable(xp.exp(log_fraction)))
        kept = xp.sum(shares * gains) ** 2 / (xp.sum(shares * gains**2) * total)
        loss = xp.where(kept > 0, -xp.log(kept) - unavoidable, xp.inf)
        return xp.log(xp.maximum(loss, 0) / allowed)

    def is_open(search: _Search) -> jax.Array:
        return ~search.found & (search.high - search.low > _LOG_FRACTION_TOLERANCE)

    def narrow(search: _Search) -> _Search:
        trial, error = search.trial, error_at(search.trial)
        found = (xp.abs(error) < _LOSS_TOLERANCE) | ((trial == 0) & (error < 0))
        keeps_enough = found | (error < 0)
        low = xp.where(keeps_enough, trial, search.low)
        high = xp.where(keeps_enough, search.high, trial)
        power = (error - search.last_error) / (trial - search.last_trial)
        secant = xp.minimum(trial - error / xp.where(xp.isfinite(power), power, 1.5), 0)
        trusted = (low < secant) & (secant < high) & (search.num_trials < _MAX_SECANT_STEPS)
        following = xp.where(trusted, secant, xp.where(high > 0, 0, (low + high) / 2))
        return _Search(low, high, following, trial, error, search.num_trials + 1, found)

    # Temperatures tend to grow geometrically. The end, at 0, is yet to be tried.
    doubling = segment.relative_start()
    guess = xp.where(doubling > 0, xp.minimum(xp.log(doubling), 0), 0)
    one, nan = xp.ones_like(floor), xp.full_like(floor, xp.nan)
    nobody_survives = xp.isinf(unavoidable)
    first = _Search(floor, one, guess, nan, nan, xp.int32(0), nobody_survives)
    last = control.while_loop(is_open, narrow, first)
    return xp.exp(last.low), ~last.found & (last.low == floor)
