"""Mixtures of Gaussians with diagonal covariances, which stay such under noise."""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp

from probjax_ais.population.fusion import materialise
from probjax_ais.population.noise import Noise

_UNROLLED_COORDINATES = 16


class GaussianMixture(NamedTuple):
    """k components in d coordinates. Points are the columns of a (d, n) matrix.

    Attributes:
        log_shares: Normalised, shape (k,).
        means: Shape (d, k).
        scales: Standard deviations, shape (d, k).
    """

    log_shares: jax.Array
    means: jax.Array
    scales: jax.Array

    @property
    def log_heights(self) -> jax.Array:
        """The log of each component's share times its highest density, shape (k,)."""
        return self.log_shares - jnp.sum(jnp.log(math.sqrt(2 * math.pi) * self.scales), axis=0)

    def moments(self) -> tuple[jax.Array, jax.Array]:
        """Return the mean and standard deviation of each coordinate, each of shape (d, 1)."""
        shares = jnp.exp(self.log_shares)
        mean = jnp.sum(shares * self.means, axis=1, keepdims=True)
        squares = self.scales**2 + (self.means - mean) ** 2
        return mean, jnp.sqrt(jnp.sum(shares * squares, axis=1, keepdims=True))

    def blurred(self, blur: jax.Array) -> "GaussianMixture":
        """Return the law of a draw plus normal noise, with deviations `blur` of shape (d, 1)."""
        return self._replace(scales=jnp.hypot(self.scales, blur))

    def log_joint(self, points: jax.Array) -> jax.Array:
        """Return the log of each component's share times its density, shape (k, n)."""
        size, inverses = len(points), materialise(1 / self.scales)

        def add(total: jax.Array, row: tuple[jax.Array, ...]) -> tuple[jax.Array, None]:
            x, means, inverse = row
            return total + ((x - means[:, None]) * inverse[:, None]) ** 2, None

        # A matrix product would cancel badly for components that are narrow and far apart.
        zeros = jnp.zeros((len(self.log_shares), points.shape[1]), points.dtype)
        rows = points, self.means, inverses
        squares, _ = jax.lax.scan(add, zeros, rows, unroll=min(size, _UNROLLED_COORDINATES))
        return materialise(self.log_heights[:, None] - squares / 2)

    def logdensity(self, points: jax.Array) -> jax.Array:
        """Return the log density, shape (n,)."""
        rows = list(self.log_joint(points))  # Written out, the sum is one pass through memory.
        peak = materialise(functools.reduce(jnp.maximum, rows))
        return peak + jnp.log(sum(jnp.exp(row - peak) for row in rows))

    def draw(self, noise: Noise) -> jax.Array:
        """Return a point for each column of `noise`."""
        chosen = noise.choose(jnp.exp(self.log_shares)[:, None])[0]
        draws = noise.skip(1).normal(len(self.means), self.means.dtype)
        return self.means[:, chosen] + self.scales[:, chosen] * draws
