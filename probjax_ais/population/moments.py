"""Weighted means and covariances of a (d, n) matrix with a column for each particle."""

import jax
from jax.typing import ArrayLike

from probjax_ais._jax.arrays import (
    product,
    xp,
)
from probjax_ais.population.particles import take


def mean(columns: jax.Array, weights: jax.Array) -> jax.Array:
    """Return the mean, shape (d,). Columns of zero weight are ignored, even NaN."""
    origin, shifted = _from_one_particle(columns, weights)
    return origin + xp.sum(weights / xp.sum(weights) * shifted, axis=1)


def variances(columns: jax.Array, weights: jax.Array, fallback: jax.Array) -> jax.Array:
    """Return the variances, shape (d,), with `fallback` where a coordinate does not vary."""
    return usable(xp.sum(_deviations(columns, weights) ** 2, axis=1), fallback)


def covariance(columns: jax.Array, weights: jax.Array, fallback: jax.Array) -> jax.Array:
    """Return a covariance that is positive definite however few the particles."""
    shrinkage = (len(columns) / num_effective(weights)) ** 2
    return make_definite(raw_covariance(columns, weights), shrinkage, fallback)


def make_definite(matrix: jax.Array, shrinkage: ArrayLike, fallback: jax.Array) -> jax.Array:
    """Shrink a covariance's correlations by `shrinkage`, or enough to outweigh rounding."""
    # Unlike adding jitter, this does not depend on the coordinates' units.
    size = len(matrix)
    shrinkage = xp.clip(shrinkage, 4 * size * xp.finfo(matrix.dtype).eps, 1)
    shrunk = xp.nan_to_num((1 - shrinkage) * matrix, posinf=0, neginf=0)
    return xp.where(xp.eye(size, dtype=bool), usable(xp.diag(matrix), fallback), shrunk)


def raw_covariance(columns: jax.Array, weights: jax.Array) -> jax.Array:
    """Return the covariance as it is, shape (d, d)."""
    deviations = _deviations(columns, weights)
    return product(deviations, deviations.T)


def num_effective(weights: jax.Array) -> jax.Array:
    """Return the number of equal weights that these are worth."""
    return xp.sum(weights) ** 2 / xp.sum(weights**2)


def usable(scales: jax.Array, fallback: jax.Array) -> jax.Array:
    """Replace entries that are not positive and finite."""
    return xp.where(xp.isfinite(scales) & (scales > 0), scales, fallback)


def _from_one_particle(columns: jax.Array, weights: jax.Array) -> tuple[jax.Array, jax.Array]:
    # Measured so, a constant coordinate is exactly zero.
    origin = take(columns, xp.argmax(weights), axis=1)
    return origin, xp.where(weights > 0, columns - origin[:, None], 0)


def _deviations(columns: jax.Array, weights: jax.Array) -> jax.Array:
    """Return a (d, n) matrix whose product with its transpose is the covariance."""
    shares = weights / xp.sum(weights)
    _, shifted = _from_one_particle(columns, weights)
    return (shifted - xp.sum(shares * shifted, axis=1, keepdims=True)) * xp.sqrt(shares)
