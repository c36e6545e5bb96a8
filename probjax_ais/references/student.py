"""A multivariate Student t law, fitted to positions and scores."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import solve_triangular
from jax.scipy.special import digamma

from probjax_ais.population import moments
from probjax_ais.population.fusion import materialise, sum_rows
from probjax_ais.population.moments import product
from probjax_ais.references.pool import Pool

# A fixed grid, so that normalising constants come from float64. The last is nearly Gaussian.
_DEGREES = np.array([2.0, 4, 8, 16, 32, 64, 256, 1024, 16384])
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
        return self.log_peak - power / 2 * jnp.log1p(spread), gradients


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
    squares = jnp.stack([sum_rows(whitened**2), sum_rows(rewhitened**2)])
    volumes = jnp.stack([plain.log_volume, matched.log_volume])
    choices = jax.vmap(_fit_tails, (None, None, 0, 0))(pool, weights, squares, volumes)
    use_scores = choices[0][1] < choices[0][0]
    _, scale, degrees, log_peak, logdensities = (x[use_scores.astype(int)] for x in choices)
    frame = jax.tree.map(lambda a, b: jnp.where(use_scores, a, b), matched, plain)
    student = Student(frame.mean, frame.root * scale, frame.inverse_root / scale, degrees, log_peak)
    return student, logdensities


def _factor(covariance: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    root = jnp.linalg.cholesky(covariance)
    inverse = solve_triangular(root, jnp.eye(len(root), dtype=root.dtype), lower=True)
    return root, inverse, jnp.sum(jnp.log(jnp.diag(root)))


def _match_scores(columns: jax.Array, scores: jax.Array, weights: jax.Array) -> _Frame:
    """Solve `S G S = C`, for the covariances C of centred positions and G of scores.

    For a Gaussian target, d + 1 points from anywhere make it exact.
    """
    ridge = _RIDGE * jnp.eye(len(columns), dtype=columns.dtype)
    root, inverse, log_volume = _factor(moments.raw_covariance(columns, weights) + ridge)
    curvature = product(product(root.T, moments.raw_covariance(scores, weights) + ridge), root)
    values, vectors = jnp.linalg.eigh(curvature)
    stretch = values ** (-1 / 4)
    root = product(root, vectors * stretch)
    mean = product(root, product(root.T, moments.mean(scores, weights)))
    inverse = product((vectors / stretch).T, inverse)
    return _Frame(mean, root, inverse, log_volume + jnp.sum(jnp.log(stretch)))


def _fit_tails(
    pool: Pool, weights: jax.Array, squares: jax.Array, log_volume: jax.Array
) -> tuple[jax.Array, ...]:
    """Return the best loss, with its scale, degrees of freedom, log peak and log densities."""
    size = len(pool.columns)
    degrees = jnp.asarray(_DEGREES.tolist(), squares.dtype)
    constants = [
        math.lgamma((v + size) / 2) - math.lgamma(v / 2) - size / 2 * math.log(v * math.pi)
        for v in _DEGREES
    ]
    # Each t law gets the scale at which the mean log of the squared distance is the pool's.
    logs = jnp.log(squares + jnp.finfo(squares.dtype).eps)
    mean_log = jnp.sum(weights * logs, where=weights > 0) / jnp.sum(weights)
    log_variances = mean_log - jnp.log(degrees) - digamma(size / 2) + digamma(degrees / 2)
    log_variances = log_variances.at[-1].set(0)
    peaks = jnp.asarray(constants, squares.dtype) - log_volume - size / 2 * log_variances
    spreads = squares / (degrees * jnp.exp(log_variances))[:, None]
    logdensities = materialise(peaks[:, None] - (size + degrees[:, None]) / 2 * jnp.log1p(spreads))

    losses = jax.vmap(pool.loss, (0, None))(logdensities, weights)
    is_exact = pool.misfit(logdensities[-1], weights) < _EXACT_MISFIT
    is_safe = (degrees <= min(4 * size + 16, _DEGREES[-2])).at[-1].set(is_exact | (size > 256))
    best = jnp.argmin(jnp.where(is_safe & ~jnp.isnan(losses), losses, jnp.inf))
    scale = jnp.exp(log_variances[best] / 2)
    return losses[best], scale, degrees[best], peaks[best], logdensities[best]
