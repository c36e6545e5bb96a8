"""Approximate draws of a target, to which references are fitted."""

from typing import NamedTuple

import jax

from probjax_ais._jax.arrays import (
    as_float,
    finite_or_zero,
    xp,
)
from probjax_ais.population.particles import take
from probjax_ais.population.resampling import systematic
from probjax_ais.population.weights import is_live, log_sum


class Pool(NamedTuple):
    """Equally weighted points, with the particle axis last.

    Attributes:
        columns: Shape (d, n).
        logdensities: The target's, up to a constant, shape (n,).
        scores: Its gradients, shape (d, n); zero if there are none.
    """

    columns: jax.Array
    logdensities: jax.Array
    scores: jax.Array

    @classmethod
    def blank(cls, size: int, count: int) -> "Pool":
        """Return a pool to be overwritten."""
        zeros = xp.zeros((size, count), float)
        return cls(zeros, zeros[0], zeros)

    @classmethod
    def of(
        cls, columns: jax.Array, logdensities: jax.Array, gradients: tuple[jax.Array, ...]
    ) -> "Pool":
        """Return a pool in the default float dtype, given the gradient of each term, if any."""
        scores = sum(gradients, xp.zeros(columns.shape, float))
        return cls(as_float(columns), logdensities, finite_or_zero(scores))

    def loss(self, logdensities: jax.Array, weights: jax.Array) -> jax.Array:
        """Judge a normalised density by its values at the points, shape (..., n).

        Lower is better. Cross-entropy alone rewards a fit to the pool's own noise. The variance of
        the log ratio to the target grows with that, and with any mode that is left out.
        """
        return self.misfit(logdensities, weights) - _average(logdensities, weights)

    def misfit(self, logdensities: jax.Array, weights: jax.Array) -> jax.Array:
        """Return the variance of the log ratio of the target to a density; inf for NaN."""
        ratios = self.logdensities - logdensities
        variance = _average((ratios - _average(ratios, weights)[..., None]) ** 2, weights)
        return xp.where(xp.isnan(variance), xp.inf, variance)

    def log_mass(self, logdensities: jax.Array, log_weights: jax.Array) -> jax.Array:
        """Estimate the log of the target's integral, from a normalised density that is near it."""
        inverses = xp.where(
            is_live(log_weights), log_weights + logdensities - self.logdensities, -xp.inf
        )
        return (log_sum(log_weights) - log_sum(inverses))[0]

    def blend(
        self, key: jax.Array, other: "Pool", log_weights: jax.Array, share: jax.Array
    ) -> "Pool":
        """Give `share` of the places to points of `other`, drawn by `log_weights`."""
        size = len(self.logdensities)
        theirs = xp.where(share > 0, xp.log(share) + (log_weights - log_sum(log_weights)), -xp.inf)
        ours = xp.full(size, xp.log((1 - share) / size))
        both = jax.tree.map(lambda a, b: xp.concatenate([a, b], axis=-1), self, other)
        return take(both, systematic(key, xp.concatenate([ours, theirs]), size), axis=-1)


def _average(values: jax.Array, weights: jax.Array) -> jax.Array:
    return xp.sum(weights * xp.where(weights > 0, values, 0), axis=-1) / xp.sum(weights)
