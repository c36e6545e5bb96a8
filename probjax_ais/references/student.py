"""A multivariate Student t law, fitted to positions and scores."""

import math
from typing import NamedTuple

import jax
import numpy as np

from probjax_ais._jax import control
from probjax_ais._jax.arrays import invert_lower, product, xp
from probjax_ais.population import moments
from probjax_ais.population.fusion import materialise, sum_rows
from probjax_ais.references.pool import Pool

# A fixed grid, so that normalising constants come from float64. The last is nearly Gaussian.
_DEGREES = 2, 4, 8, 16, 32, 64, 256, 1024, 16384
# Only a Gaussian that fits this well may go without heavier tails than the pool shows.
EXACT_MISFIT = 1e-3
_RIDGE = 1e-5


class Gaussian(NamedTuple):
    """The law of `mean + root @ z` for standard normal z. `log_volume` is that of the root."""

    mean: jax.Array
    root: jax.Array
    inverse_root: jax.Array
    log_volume: jax.Array

    @classmethod
    def standard(cls, size: int) -> "Gaussian":
        """Return the law of z."""
        identity = xp.eye(size, dtype=float)
        return cls(xp.zeros(size, float), identity, identity, xp.zeros((), float))

    @classmethod
    def of(cls, columns: jax.Array, weights: jax.Array, fallback: jax.Array) -> "Gaussian":
        """Return the law with the moments of weighted points; see `moments.covariance`."""
        covariance = moments.covariance(columns, weights, fallback)
        return cls.with_moments(moments.mean(columns, weights), covariance)

    @classmethod
    def with_moments(cls, mean: jax.Array, covariance: jax.Array) -> "Gaussian":
        """Return the law that has these, with a lower triangular root."""
        return cls(mean, *_factor(covariance))

    def place(self, whitened: jax.Array) -> jax.Array:
        """Map (d, n) values of z to positions."""
        return self.mean[:, None] + product(self.root, whitened)

    def whiten(self, columns: jax.Array) -> jax.Array:
        """Invert `place`."""
        return product(self.inverse_root, columns - self.mean[:, None])

    def logdensities(self, columns: jax.Array) -> jax.Array:
        """Return the log density at (d, n) positions."""
        squares = sum_rows(self.whiten(columns) ** 2) + len(columns) * math.log(2 * math.pi)
        return -squares / 2 - self.log_volume

    def around(self, inner: "Gaussian") -> "Gaussian":
        """Return the law of the positions, if z follows `inner`."""
        return Gaussian(
            self.mean + product(self.root, inner.mean),
            product(self.root, inner.root),
            product(inner.inverse_root, self.inverse_root),
            self.log_volume + inner.log_volume,
        )

    def scaled(self, log_factor: jax.Array) -> "Gaussian":
        """Return the law with every width multiplied by a factor."""
        factor, log_volume = xp.exp(log_factor), self.log_volume + len(self.mean) * log_factor
        return Gaussian(self.mean, self.root * factor, self.inverse_root / factor, log_volume)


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

    @classmethod
    def like(cls, gaussian: Gaussian, degrees: float) -> "Student":
        """Return the t law that has the Gaussian's mean and root."""
        log_peak = log_t_constant(degrees, len(gaussian.mean)) - gaussian.log_volume
        return cls(*gaussian[:3], xp.asarray(degrees, log_peak.dtype), log_peak)

    def evaluate(self, columns: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Return the log density (n,) and its gradient (d, n)."""
        whitened = product(self.inverse_root, columns - self.mean[:, None])
        spread = materialise(sum_rows(whitened**2) / self.degrees)
        power = len(columns) + self.degrees
        slope = materialise(-power / self.degrees / (1 + spread))
        gradients = slope * product(self.inverse_root.T, whitened)
        return self.log_peak - power / 2 * xp.log1p(spread), gradients


def fit_student(
    pool: Pool, weights: jax.Array, fallback_variances: jax.Array
) -> tuple[Student, jax.Array]:
    """Fit to the weighted pool; return the law and its log density at the pool's points."""
    plain = Gaussian.of(pool.columns, weights, fallback_variances)
    # Whitened once, the moments that follow are well conditioned even in float32.
    whitened = plain.whiten(pool.columns)
    inner = match_scores(whitened, product(plain.root.T, pool.scores), weights)
    matched = plain.around(inner)

    # Scores mislead at the edge of a support, so the positions' own fit competes.
    squares = xp.stack([sum_rows(whitened**2), sum_rows(inner.whiten(whitened) ** 2)])
    volumes = xp.stack([plain.log_volume, matched.log_volume])
    choice, scale, degrees, log_peak, logdensities = _fit_tails(pool, weights, squares, volumes)
    frame = control.select(choice == 1, matched, plain)
    student = Student(frame.mean, frame.root * scale, frame.inverse_root / scale, degrees, log_peak)
    return student, logdensities


def _factor(covariance: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    root = xp.linalg.cholesky(covariance)
    return root, invert_lower(root), xp.sum(xp.log(xp.diag(root)))


def match_scores(columns: jax.Array, scores: jax.Array, weights: jax.Array) -> Gaussian:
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
    return Gaussian(mean, root, inverse, log_volume + xp.sum(xp.log(stretch)))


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
    is_exact = is_gaussian & (pool.misfit(logdensities, weights) < EXACT_MISFIT)
    best = xp.argmin(xp.where(((is_safe > 0) | is_exact) & ~xp.isnan(losses), losses, xp.inf))
    frame, row = xp.divmod(best, len(degrees))
    scale = xp.exp(log_variances[frame, row] / 2)
    return frame, scale, degrees[row], peaks[frame, row], logdensities[frame, row]


def log_t_constant(degrees: float, size: int) -> float:
    """Return the log density of a standard t law at its centre."""
    log_gammas = math.lgamma((degrees + size) / 2) - math.lgamma(degrees / 2)
    return log_gammas - size / 2 * math.log(degrees * math.pi)


def _tables(size: int) -> np.ndarray:
    """For each of the degrees: itself, its log constant, its scale's offset, and if it is safe."""

    def digamma(x: float) -> float:
        return (math.lgamma(1.0001 * x) - math.lgamma(0.9999 * x)) / (2e-4 * x)

    def row(v: float) -> tuple[float, ...]:
        is_safe = size > 256 if v == _DEGREES[-1] else v <= 4 * size + 16
        offset = digamma(v / 2) - digamma(size / 2) - math.log(v)
        return v, log_t_constant(v, size), offset, is_safe

    return np.array(list(map(row, _DEGREES))).T
