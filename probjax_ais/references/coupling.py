"""Coordinates whose scale or centre depends on another, as in funnels and curved ridges."""

import dataclasses

import jax

from probjax_ais._jax import control
from probjax_ais._jax.arrays import (
    add_at,
    finite_or_zero,
    product,
    xp,
)
from probjax_ais._jax.control import select
from probjax_ais.core.pytrees import pytree_dataclass
from probjax_ais.population import moments
from probjax_ais.population.fusion import materialise
from probjax_ais.population.weights import log_sum
from probjax_ais.references.pool import Pool
from probjax_ais.references.warp import Driven, Placing

# Beyond this many standard deviations of its driver, a coordinate stops following.
_REACH = 10.0
# A weaker correlation with a driver may be the pool's noise.
_MIN_SCALE_CORRELATION, _MIN_BEND_CORRELATION = 0.15, 0.5
_NUM_STEPS = 4


@pytree_dataclass
class Coupling(Driven):
    """With z the standardised driver of a coordinate, maps `centre + u` to
    `centre + tilt * z + bend * z**2 + exp(slope * z) * u`.

    Fields have shape (d, 1).
    """

    drivers: jax.Array
    driver_means: jax.Array
    driver_scales: jax.Array
    centres: jax.Array
    slopes: jax.Array
    tilts: jax.Array
    bends: jax.Array

    @classmethod
    def identity(cls, size: int) -> "Coupling":
        """Return the coupling that changes nothing."""
        zeros = xp.zeros((size, 1), float)
        return cls(zeros.astype(xp.int32), zeros, zeros + 1, zeros, zeros, zeros, zeros)

    @property
    def is_active(self) -> jax.Array:
        return xp.any((self.slopes != 0) | (self.bends != 0))

    @property
    def pivots(self) -> jax.Array:
        return self.centres

    def placing(self, driving: jax.Array) -> tuple[Placing, Placing]:
        z = materialise(
            xp.clip((driving - self.driver_means) / self.driver_scales, -_REACH, _REACH)
        )
        rates = xp.where(xp.abs(z) < _REACH, 1 / self.driver_scales, 0)
        return (
            Placing(self.centres + z * (self.tilts + self.bends * z), self.slopes * z),
            Placing(rates * (self.tilts + 2 * self.bends * z), rates * self.slopes),
        )


def fit_coupling(pool: Pool) -> Coupling:
    """Give each coordinate the driver that best predicts its local scale, or its curve."""
    ones = xp.ones_like(pool.logdensities)
    means = moments.mean(pool.columns, ones)[:, None]
    scales = xp.sqrt(moments.variances(pool.columns, ones, xp.ones(())))[:, None]
    points = materialise((pool.columns - means) / scales)
    scaled, bent = _fit_scales(points, pool.scores * scales), _fit_bends(points)
    gains, found = select(bent[0] > scaled[0], bent, scaled)

    # A coordinate either drives or is driven, whichever explains more.
    drivers = found.drivers[:, 0]
    is_driven = gains > add_at(xp.zeros_like(gains), drivers, gains)
    coupling = Coupling(
        found.drivers,
        means[drivers],
        scales[drivers],
        means + scales * found.centres,
        found.slopes,
        scales * found.tilts,
        scales * found.bends,
    )
    return select(is_driven & ~is_driven[drivers], coupling, Coupling.identity(len(points)))


def _fit_scales(points: jax.Array, scores: jax.Array) -> tuple[jax.Array, Coupling]:
    """Return the share of variance that each coordinate's driver explains, and the coupling.

    A point's distance from the centre measures the local scale, and so does the inverse of
    its score. For a Gaussian, their geometric mean is exact.
    """
    has_scores = xp.all(scores != 0, axis=1, keepdims=True)

    def improve(_: int, fit: tuple[jax.Array, Coupling]) -> tuple[jax.Array, Coupling]:
        gaps = xp.abs(points - fit[1].centres) + xp.finfo(points.dtype).eps
        logs = xp.log(gaps * xp.where(has_scores, 1 / xp.abs(scores), gaps)) / 2
        logs = materialise(logs - _mean(logs))
        drivers, slopes = best_predictors(logs, points)
        # The points in the neck of a funnel say most about its centre.
        log_precisions = -2 * slopes * xp.clip(points[drivers[:, 0]], -4, 4)
        precisions = xp.exp(log_precisions - log_sum(log_precisions, axis=1))
        centres = _intercepts(points, scores / precisions, precisions)
        return slopes**2 / _mean(logs**2), dataclasses.replace(
            fit[1], drivers=drivers, centres=centres, slopes=slopes
        )

    blank = Coupling.identity(len(points))
    shares, coupling = control.fori_loop(0, _NUM_STEPS, improve, (blank.slopes, blank))
    return xp.where(shares > _MIN_SCALE_CORRELATION**2, shares, 0), coupling


def _fit_bends(points: jax.Array) -> tuple[jax.Array, Coupling]:
    """Like `_fit_scales`, for a parabola in the driver."""
    skews = _mean(points**3)
    curves = materialise(points**2 - skews * points - 1)  # Uncorrelated with the points.
    sizes = xp.sqrt(_mean(curves**2))
    drivers, correlations = best_predictors(points, curves / sizes)
    rows = drivers[:, 0]
    bends, linear = correlations / sizes[rows], _mean(points * points[rows])
    coupling = dataclasses.replace(
        Coupling.identity(len(points)),
        drivers=drivers,
        tilts=linear - bends * skews[rows],
        bends=bends,
    )
    shares = correlations**2 / (1 - linear**2)
    return xp.where(shares > _MIN_BEND_CORRELATION**2, shares, 0), coupling


def best_predictors(responses: jax.Array, predictors: jax.Array) -> tuple[jax.Array, jax.Array]:
    """For each row, pick the other standardised row with the steepest slope; both are (d, 1)."""
    size, count = responses.shape
    slopes = xp.where(xp.eye(size, dtype=bool), 0, product(responses, predictors.T) / count)
    best = xp.argmax(xp.nan_to_num(xp.abs(slopes)), axis=1, keepdims=True).astype(xp.int32)
    return best, xp.take_along_axis(slopes, best, axis=1)


def _intercepts(values: jax.Array, predictors: jax.Array, shares: jax.Array) -> jax.Array:
    """Return, row by row, the weighted least-squares value where the predictor is zero."""

    def mean(rows: jax.Array) -> jax.Array:
        return xp.sum(shares * rows, axis=1, keepdims=True)

    centred = predictors - mean(predictors)
    correction = mean(predictors) * mean(centred * values) / mean(centred**2)
    return mean(values) - finite_or_zero(correction)


def _mean(rows: jax.Array) -> jax.Array:
    return xp.mean(rows, axis=1, keepdims=True)
