"""Approximate draws of a target, to which references are fitted."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from probjax_ais.population.particles import take
from probjax_ais.population.resampling import systematic
from probjax_ais.population.weights import average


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
        zeros = jnp.zeros((size, count), float)
        return cls(zeros, zeros[0], zeros)

    @classmethod
    def of(
        cls, columns: jax.Array, logdensities: jax.Array, gradients: tuple[jax.Array, ...]
    ) -> "Pool":
        """Return a pool in the default float dtype, given the gradient of each term, if any."""
        scores = sum(gradients, jnp.zeros(columns.shape, float))
        return cls(columns.astype(float), logdensities, jnp.where(jnp.isfinite(scores), scores, 0))

    def loss(self, logdensities: jax.Array, weights: jax.Array) -> jax.Array:
        """Judge a normalised density by its values at the points. Lower is better.

        Cross-entropy alone rewards a fit to the pool's own noise. The variance of the log
        ratio to the target grows with that, and with any mode that is left out.
        """
        return self.misfit(logdensities, weights) - average(logdensities, weights)

    def misfit(self, logdensities: jax.Array, weights: jax.Array) -> jax.Array:
        """Return the variance of the log ratio of the target to a density; inf for NaN."""
        ratios = self.logdensities - logdensities
        variance = average((ratios - average(ratios, weights)) ** 2, weights)
        return jnp.where(jnp.isnan(variance), jnp.inf, variance)

    def blend(
        self, key: jax.Array, other: "Pool", log_weights: jax.Array, share: jax.Array
    ) -> "Pool":
        """Give `share` of the places to points of `other`, drawn by `log_weights`."""
        size = len(self.logdensities)
        theirs = jnp.where(share > 0, jnp.log(share) + jax.nn.log_softmax(log_weights), -jnp.inf)
        ours = jnp.full(size, jnp.log((1 - share) / size))
        both = jax.tree.map(lambda a, b: jnp.concatenate([a, b], axis=-1), self, other)
        return take(both, systematic(key, jnp.concatenate([ours, theirs]), size), axis=-1)
