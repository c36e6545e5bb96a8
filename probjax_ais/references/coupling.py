"""Coordinates whose scale or centre depends on another, as in funnels and curved ridges."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from probjax_ais.core.pytrees import select
from probjax_ais.population import moments
from probjax_ais.population.fusion import materialise
from probjax_ais.references.pool import Pool

# Beyond this many standard deviations of its driver, a coordinate stops following.
_REACH = 10.0
# A weaker correlation with a driver may be the pool's noise.
_MIN_SCALE_CORRELATION, _MIN_BEND_CORRELATION = 0.15, 0.5
_NUM_STEPS = 4


class Coupling(NamedTuple):
    """With z the standardised driver of a coordinate, maps `centre + u` to
    `centre + tilt * z + bend * z**2 + exp(slope * z) * u`.

    No driver is itself driven, so the map inverts in one pass. Fields have shape (d, 1).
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
        zeros = jnp.zeros((size, 1), float)
        return cls(zeros.astype(jnp.int32), zeros, zeros + 1, zeros, zeros, zeros, zeros)

    @property
    def is_active(self) -> jax.Array:
        """Whether any coordinate is driven."""
        return jnp.any((self.slopes != 0) | (self.bends != 0))

    def apply(self, inner: jax.Array) -> jax.Array:
        """Map (d, n) positions without the dependence to those of the target."""
        shifted, logs = self._frame(inner)
        return shifted + (inner - self.centres) * jnp.exp(logs)

    def undo(self, columns: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Invert `apply`; also return the log of the factor (n,) by which volume shrinks."""
        shifted, logs = self._frame(columns)
        return self.centres + (columns - shifted) * jnp.exp(-logs), logs.sum(axis=0)

    def straighten(self, pool: Pool) -> Pool:
        """Return the pool as it looks before `apply`."""
        inner, log_volume = self.undo(pool.columns)
        _, pull_back = jax.vjp(lambda x: (self.apply(x), self._frame(x)[1].sum()), inner)
        (scores,) = pull_back((pool.scores, jnp.ones((), inner.dtype)))
        return Pool(inner, pool.logdensities + log_volume, scores)

    def _frame(self, columns: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Return each coordinate's centre and log scale."""
        z = (columns[self.drivers[:, 0]] - self.driver_means) / self.driver_scales
        z = materialise(jnp.clip(z, -_REACH, _REACH))
        return self.centres + z * (self.tilts + self.bends * z), self.slopes * z


def fit_coupling(pool: Pool) -> Coupling:
    """Give each coordinate the driver that best predicts its local scale, or its curve."""
    ones = jnp.ones_like(pool.logdensities)
    means = moments.mean(pool.columns, ones)[:, None]
    scales = jnp.sqrt(moments.variances(pool.columns, ones, jnp.ones(())))[:, None]
    points = materialise((pool.columns - means) / scales)
    scaled, bent = _fit_scales(points, pool.scores * scales), _fit_bends(points)
    gains, found = select(bent[0] > scaled[0], bent, scaled)

    # A coordinate either drives or is driven, whichever explains more.
    drivers = found.drivers[:, 0]
    is_driven = gains > jnp.zeros_like(gains).at[drivers].add(gains)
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
    has_scores = jnp.all(scores != 0, axis=1, keepdims=True)

    def improve(_: int, fit: tuple[jax.Array, Coupling]) -> tuple[jax.Array, Coupling]:
        gaps = jnp.abs(points - fit[1].centres) + jnp.finfo(points.dtype).eps
        logs = jnp.log(gaps * jnp.where(has_scores, 1 / jnp.abs(scores), gaps)) / 2
        logs = materialise(logs - _mean(logs))
        drivers, slopes = _best_predictors(logs, points)
        # The points in the neck of a funnel say most about its centre.
        precisions = jax.nn.softmax(-2 * slopes * jnp.clip(points[drivers[:, 0]], -4, 4), axis=1)
        centres = _intercepts(points, scores / precisions, precisions)
        return slopes**2 / _mean(logs**2), fit[1]._replace(
            drivers=drivers, centres=centres, slopes=slopes
        )

    blank = Coupling.identity(len(points))
    shares, coupling = jax.lax.fori_loop(0, _NUM_STEPS, improve, (blank.slopes, blank))
    return jnp.where(shares > _MIN_SCALE_CORRELATION**2, shares, 0), coupling


def _fit_bends(points: jax.Array) -> tuple[jax.Array, Coupling]:
    """Like `_fit_scales`, for a parabola in the driver."""
    skews = _mean(points**3)
    curves = materialise(points**2 - skews * points - 1)  # Uncorrelated with the points.
    sizes = jnp.sqrt(_mean(curves**2))
    drivers, correlations = _best_predictors(points, curves / sizes)
    rows = drivers[:, 0]
    bends, linear = correlations / sizes[rows], _mean(points * points[rows])
    coupling = Coupling.identity(len(points))._replace(
        drivers=drivers, tilts=linear - bends * skews[rows], bends=bends
    )
    shares = correlations**2 / (1 - linear**2)
    return jnp.where(shares > _MIN_BEND_CORRELATION**2, shares, 0), coupling


def _best_predictors(responses: jax.Array, predictors: jax.Array) -> tuple[jax.Array, jax.Array]:
    """For each row, pick the other standardised row with the steepest slope; both are (d, 1)."""
    size, count = responses.shape
    slopes = jnp.where(
        jnp.eye(size, dtype=bool), 0, moments.product(responses, predictors.T) / count
    )
    best = jnp.argmax(jnp.nan_to_num(jnp.abs(slopes)), axis=1, keepdims=True).astype(jnp.int32)
    return best, jnp.take_along_axis(slopes, best, axis=1)


def _intercepts(values: jax.Array, predictors: jax.Array, shares: jax.Array) -> jax.Array:
    """Return, row by row, the weighted least-squares value where the predictor is zero."""

    def mean(rows: jax.Array) -> jax.Array:
        return jnp.sum(shares * rows, axis=1, keepdims=True)

    centred = predictors - mean(predictors)
    correction = mean(predictors) * mean(centred * values) / mean(centred**2)
    return mean(values) - jnp.where(jnp.isfinite(correction), correction, 0)


def _mean(rows: jax.Array) -> jax.Array:
    return jnp.mean(rows, axis=1, keepdims=True)
