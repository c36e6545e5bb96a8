"""Scales that depend on another coordinate, as in hierarchical models."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from probjax_ais.population import moments
from probjax_ais.population.fusion import materialise
from probjax_ais.references.pool import Pool

# Beyond this many standard deviations of its driver, a scale stops changing.
_REACH = 10.0
# Between a driver and a log scale; weaker may be noise.
_MIN_CORRELATION = 0.15
_NUM_STEPS = 4


class Coupling(NamedTuple):
    """Scales each coordinate about its centre by `exp(slope * standardised driver)`.

    No driver is itself scaled, so the map inverts in one pass. Fields have shape (d, 1),
    apart from `drivers`, (d,).
    """

    drivers: jax.Array
    slopes: jax.Array
    centres: jax.Array
    driver_means: jax.Array
    driver_scales: jax.Array

    @classmethod
    def identity(cls, size: int) -> "Coupling":
        """Return the coupling that changes nothing."""
        zeros = jnp.zeros((size, 1), float)
        return cls(jnp.zeros(size, jnp.int32), zeros, zeros, zeros, zeros + 1)

    @property
    def is_active(self) -> jax.Array:
        """Whether any coordinate is scaled."""
        return jnp.any(self.slopes != 0)

    def apply(self, inner: jax.Array) -> jax.Array:
        """Map (d, n) positions with fixed scales to those of the target."""
        return self.centres + (inner - self.centres) * jnp.exp(self._log_scales(inner))

    def undo(self, columns: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Invert `apply`; also return the log of the factor (n,) by which volume shrinks."""
        logs = materialise(self._log_scales(columns))
        return self.centres + (columns - self.centres) * jnp.exp(-logs), logs.sum(axis=0)

    def straighten(self, pool: Pool) -> Pool:
        """Return the pool as it looks before `apply`."""
        inner, log_volume = self.undo(pool.columns)
        _, pull_back = jax.vjp(lambda x: (self.apply(x), self._log_scales(x).sum()), inner)
        (scores,) = pull_back((pool.scores, jnp.ones((), inner.dtype)))
        return Pool(inner, pool.logdensities + log_volume, scores)

    def _log_scales(self, columns: jax.Array) -> jax.Array:
        standard = (columns[self.drivers] - self.driver_means) / self.driver_scales
        return self.slopes * jnp.clip(standard, -_REACH, _REACH)


def fit_coupling(pool: Pool) -> Coupling:
    """Give each coordinate the driver that best predicts its local scale.

    A point's distance from the centre measures that scale, and so does the inverse of its
    score. For a Gaussian, their geometric mean is exact.
    """
    size, count = pool.columns.shape
    ones = jnp.ones_like(pool.logdensities)
    means = moments.mean(pool.columns, ones)[:, None]
    scales = jnp.sqrt(moments.variances(pool.columns, ones, jnp.ones(())))[:, None]
    points, scores = materialise((pool.columns - means) / scales), pool.scores * scales
    has_scores = jnp.all(scores != 0, axis=1, keepdims=True)
    index = jnp.arange(size)

    def improve(_: int, carry: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        gaps = jnp.abs(points - carry[0]) + jnp.finfo(points.dtype).eps
        logs = jnp.log(gaps * jnp.where(has_scores, 1 / jnp.abs(scores), gaps)) / 2
        logs = materialise(logs - logs.mean(axis=1, keepdims=True))
        slopes = jnp.where(index == index[:, None], 0, moments.product(logs, points.T) / count)
        drivers = jnp.argmax(jnp.abs(slopes), axis=1).astype(jnp.int32)
        slopes = slopes[index, drivers, None]
        # The points in the neck of a funnel say most about its centre.
        precisions = jax.nn.softmax(-2 * slopes * jnp.clip(points[drivers], -4, 4), axis=1)
        centres = _intercepts(points, scores / precisions, precisions)
        return centres, slopes, drivers, jnp.abs(slopes[:, 0]) / jnp.sqrt(jnp.mean(logs**2, axis=1))

    first = jnp.zeros_like(means), jnp.zeros_like(means), jnp.zeros(size, jnp.int32), means[:, 0]
    centres, slopes, drivers, strengths = jax.lax.fori_loop(0, _NUM_STEPS, improve, first)

    # A coordinate either drives or is driven, whichever explains more.
    gains = jnp.where(strengths > _MIN_CORRELATION, strengths**2, 0)
    is_driven = gains > jnp.zeros_like(gains).at[drivers].add(gains)
    is_driven = (is_driven & ~is_driven[drivers])[:, None]
    slopes, centres = (jnp.where(is_driven, x, 0) for x in (slopes, means + scales * centres))
    return Coupling(drivers, slopes, centres, means[drivers], scales[drivers])


def _intercepts(values: jax.Array, predictors: jax.Array, shares: jax.Array) -> jax.Array:
    """Return, row by row, the weighted least-squares value where the predictor is zero."""

    def mean(rows: jax.Array) -> jax.Array:
        return jnp.sum(shares * rows, axis=1, keepdims=True)

    centred = predictors - mean(predictors)
    correction = mean(predictors) * mean(centred * values) / mean(centred**2)
    return mean(values) - jnp.where(jnp.isfinite(correction), correction, 0)
