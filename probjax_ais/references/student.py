"""A multivariate Student t law, fitted to positions and scores."""

import math
from typing import NamedTuple

import jax
import numpy as np

from probjax_ais._jax import control
from probjax_ais._jax.arrays import (
    product,
    solve_lower,
    xp,
)
from probjax_ais.population import moments
from probjax_ais.population.fusion import materialise, sum_rows
from probjax_ais.references.pool import Pool

# A fixed grid, so that normalising constants come from float64. The last is nearly Gaussian.
_DEGREES = 2, 4, 8, 16, 32, 64, 256, 1024, 16384
# Only a Gaussian that fits this well may go without heavier tails than the pool shows.
_EXACT_MISFIT = 1e-3
_RIDGE = 1e-5


class Student(NamedTuple):
    """The law of `mean + root @ t`, for a standard multivariate t.

    Attributes:
        mean: Shape (d,).
        root: Shape (d, d).
        inverse_root: Shape (d, d).
        degrees: Of freedom, shape ().
        log_peak: The log density at the mean, shape ().
    """

    mean: jax.Array
    root: jax.Array
    inverse_root: jax.Array
    degrees: jax.Array
    log_peak: jax.Array

    def evaluate(self, columns: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Return the log density (n,) and its gradient (d, n)."""
        whitened = product(self.inverse_root, columns - self.mean[:, None])
        spread = materialise(sum_rows(whitened**2) / self.degrees)
        power = len(columns) + self.degrees
        slope = materialise(-power / self.degrees / (1 + spread))
        gradients = slope * product(self.inverse_root.T, whitened)
        return self.log_peak - power / 2 * xp.log1p(spread), gradients


class _Frame(NamedTuple):
    """A Gaussian, as `Student` stores it."""

    mean: jax.Array
    root: jax.Array
    inverse_root: jax.Array
    log_volume: jax.Array


def fit_student(
    pool: Pool, weights: jax.Array, fallback_variances: jax.Array
) -> tuple[Student, jax.Array]:
    """Fit to the weighted pool; return the law and its log density at the pool's points."""
    covariance = moments.covariance(pool.columns, weights, fallback_variances)
    plain = _Frame(moments.mean(pool.columns, weights), *_factor(covariance))
    # Whitened once, the moments that follow are well conditioned even in float32.
    whitened = product(plain.inverse_root, pool.columns - plain.mean[:, None])
    inner = _match_scores(whitened, product(plain.root.T, pool.scores), weights)
    matched = _Frame(
        plain.mean + product(plain.root, inner.mean),
        product(plain.root, inner.root),
        product(inner.inverse_root, plain.inverse_root),
        plain.log_volume + inner.log_volume,
    )

    # Scores mislead at the edge of a support, so the positions' own fit competes.
    rewhitened = product(inner.inverse_root, whitened - inner.mean[:, None])
    squares = xp.stack([sum_rows(whitened**2), sum_rows(rewhitened**2)])
    volumes = xp.stack([plain.log_volume, matched.log_volume])
    choice, scale, degrees, log_peak, logdensities = _fit_tails(pool, weights, squares, volumes)
    frame = control.select(choice == 1, matched, plain)
    student = Student(frame.mean, frame.root * scale, frame.inverse_root / scale, degrees, log_peak)
    return student, logdensities


def _factor(covariance: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    root = xp.linalg.cholesky(covariance)
    inverse = solve_lower(root, xp.eye(len(root), dtype=root.dtype))
    return root, inverse, xp.sum(xp.log(xp.diag(root)))


def _match_scores(columns: jax.Array, scores: jax.Array, weights: jax.Array) -> _Frame:
    """Solve `S G S = C`, for the covariances C of centred positions and G of scores.

    For a Gaussian target, d + 1 points from anywhere make it exact.
    """
    ridge = _RIDGE * xp.eye(len(columns), dtype=columns.dtype)
    root, inverse, log_volume = _factor(moments.raw_covariance(columns, weights) + ridge)
    curvature = product(product(root.T, moments.raw_covariance(scores, weights) + ridge), root)
    values, vectors = xp.linalg.eigh(curvature)
    stretch = values ** (-1 / 4)
    root = product(root, vectors * stretch)
    mean = product(root, product(root.T, moments.mean(scores, weights)))
    inverse = product((vectors / stretch).T, inverse)
    return _Frame(mean, root, inverse, log_volume + xp.sum(xp.log(stretch)))


def _fit_tails(
    pool: Pool, weights: jax.Array, squares: jax.Array, log_volumes: jax.Array
) -> tuple[jax.Array, ...]:
    """Choose a frame, by its squared distances (2, n), and the degrees of freedom.

    Returns the frame's index, and the scale, degrees, log peak and log densities of its t law.
    """
    size = len(pool.columns)
    degrees, constants, offsets, is_safe = (xp.asarray(x, squares.dtype) for x in _tables(size))
    # Each t law gets the scale at which the mean log of the squared distance is the pool's.
    logs = xp.log(squares + xp.finfo(squares.dtype).eps)
    mean_logs = xp.sum(weights * logs, axis=1, where=weights > 0) / xp.sum(weights)
    is_gaussian = degrees == _DEGREES[-1]
    log_variances = xp.where(is_gaussian, 0, mean_logs[:, None] + offsets)
    peaks = constants - log_volumes[:, None] - size / 2 * log_variances
    spreads = squares[:, None] / (degrees * xp.exp(log_variances))[..., None]
    logdensities = materialise(peaks[..., None] - (size + degrees[:, None]) / 2 * xp.log1p(spreads))

    losses = pool.loss(logdensities, weights)
    is_exact = is_gaussian & (pool.misfit(logdensities, weights) < _EXACT_MISFIT)
    best = xp.argmin(xp.where(((is_safe > 0) | is_exact) & ~xp.isnan(losses), losses, xp.inf))
    frame, row = xp.divmod(best, len(degrees))
    scale = xp.exp(log_variances[frame, row] / 2)
    return frame, scale, degrees[row], peaks[frame, row], logdensities[frame, row]


def _tables(size: int) -> np.ndarray:
    """For each of the degrees: itself, its log constant, its scale's offset, and if it is safe."""

    def digamma(x: float) -> float:
        return (math.lgamma(1.0001 * x) - math.lgamma(0.9999 * x)) / (2e-4 * x)

    def row(v: float) -> tuple[float, ...]:
        log_gammas = math.lgamma((v + size) / 2) - math.lgamma(v / 2)
        is_safe = size > 256 if v == _DEGREES[-1] else v <= 4 * size + 16
        offset = digamma(v / 2) - digamma(size / 2) - math.log(v)
        return v, log_gammas - size / 2 * math.log(v * math.pi), offset, is_safe

    return np.array(list(map(row, _DEGREES))).T
