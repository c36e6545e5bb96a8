"""Arithmetic on log weights of shape (n,), in which -inf is a weight of zero."""

import math

import jax

from probjax_ais._jax.arrays import (
    finite_or_zero,
    xp,
)
from probjax_ais.core.pytrees import PyTree
from probjax_ais.population.particles import take, where


def uniform(num_particles: int) -> jax.Array:
    """Return equal normalised log weights."""
    return xp.full(num_particles, -math.log(num_particles), float)


def is_live(log_weights: jax.Array) -> jax.Array:
    """Which particles have weight."""
    return log_weights > -xp.inf


def peak(log_weights: jax.Array) -> jax.Array:
    """Return the largest log weight, or 0 if all weights are zero."""
    largest = xp.max(log_weights)
    return xp.where(largest == -xp.inf, 0, largest)


def relative(log_weights: jax.Array) -> jax.Array:
    """Return the weights, scaled so that the largest is 1."""
    return xp.exp(log_weights - peak(log_weights))


def ess(log_weights: jax.Array) -> jax.Array:
    """Return the effective sample size as a fraction of n; 0 if all weights are zero."""
    weights = relative(log_weights)
    return ess_from_sums(xp.sum(weights), xp.sum(weights**2), len(weights))


def ess_from_sums(total: jax.Array, squares: jax.Array, size: int) -> jax.Array:
    """Return `ess`, given the sum of the `relative` weights and that of their squares."""
    return total**2 / (size * xp.maximum(squares, 1))


def is_negligible(marked: jax.Array, log_weights: jax.Array) -> jax.Array:
    """Whether the marked particles' share is at most 0.1%, or a tenth of the sampling error."""
    limit = max(1e-3, 0.1 / math.sqrt(len(log_weights)))
    return xp.sum(xp.exp(log_weights), where=marked) <= limit


def log_sum(logs: jax.Array, axis: int = 0) -> jax.Array:
    """Return the log of the sum of weights along `axis`, which is kept."""
    largest = xp.max(logs, axis=axis, keepdims=True)
    largest = finite_or_zero(largest)
    return largest + xp.log(xp.sum(xp.exp(logs - largest), axis=axis, keepdims=True))


def log_mean_stderr(log_weights: jax.Array) -> jax.Array:
    """Return the standard error of the log of the mean of independent weights."""
    weights = relative(log_weights)
    return xp.std(weights, ddof=1) / (xp.mean(weights) * math.sqrt(len(weights)))


def without_zeros(particles: PyTree, log_weights: jax.Array) -> PyTree:
    """Put the heaviest particle in place of each that has no weight, where a model may fail."""
    return where(relative(log_weights) > 0, particles, take(particles, xp.argmax(log_weights)))


def average(values: PyTree, weights: jax.Array) -> PyTree:
    """Average over the leading axis. Values with zero weight are ignored, even NaN."""

    def average_leaf(leaf: jax.Array) -> jax.Array:
        column = weights.reshape(-1, *(1,) * (leaf.ndim - 1))
        return xp.sum(column * xp.where(column > 0, leaf, 0), axis=0) / xp.sum(weights)

    return jax.tree.map(average_leaf, values)


def add_exactly(
    total: jax.Array, remainder: jax.Array, term: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Add with Kahan's compensation, as a sum of many small, similar terms needs."""
    term = term + remainder
    new_total = total + term
    return new_total, xp.where(xp.isfinite(new_total), term - (new_total - total), 0)
