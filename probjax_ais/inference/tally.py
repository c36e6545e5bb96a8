"""Summing up batches of independent, weighted runs in constant memory."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from probjax_ais.core.pytrees import PyTree
from probjax_ais.population import particles as population
from probjax_ais.population import weights
from probjax_ais.population.noise import Noise
from probjax_ais.population.resampling import systematic

# The error bar's own relative error is about 0.5 / sqrt(support).
_MIN_SUPPORT = 8.0


class Moments(NamedTuple):
    """Sums over the weights of some runs, each weight divided by `exp(peak)`."""

    num_batches: jax.Array  # All of one size. A float that counted runs would drift.
    num_runs: jax.Array
    peak: jax.Array
    total: jax.Array
    remainder: jax.Array  # What rounding has dropped from the total.
    scatter: jax.Array  # Of squared distances from the mean.
    fourth: jax.Array

    @classmethod
    def empty(cls) -> "Moments":
        """Return the sums over no runs."""
        zero = jnp.zeros((), float)
        return cls(jnp.int32(0), zero, zero - jnp.inf, zero, zero, zero, zero)

    def add(self, log_weights: jax.Array) -> tuple["Moments", jax.Array]:
        """Count more runs; also return their share of all the weight so far."""
        peak = jnp.maximum(self.peak, jnp.max(log_weights))
        origin = jnp.where(jnp.isneginf(peak), 0, peak)
        shrink, new = jnp.exp(self.peak - origin), jnp.exp(log_weights - origin)
        size, added = len(new), jnp.sum(new)
        count = (self.num_batches + 1).astype(float) * size
        gap = added / size - shrink * self.total / jnp.maximum(self.num_runs, 1)
        scatter = jnp.sum((new - added / size) ** 2) + gap**2 * (size * self.num_runs / count)
        total, remainder = weights.add_exactly(shrink * self.total, shrink * self.remainder, added)
        fourth = shrink**4 * self.fourth + jnp.sum(new**4)
        moments = Moments(
            self.num_batches + 1,
            count,
            peak,
            total,
            remainder,
            shrink**2 * self.scatter + scatter,
            fourth,
        )
        return moments, added / total

    @property
    def log_mean(self) -> jax.Array:
        """The log of the mean weight."""
        return self.peak + jnp.log(self.total / jnp.maximum(self.num_runs, 1))

    @property
    def variance(self) -> jax.Array:
        """The variance of one weight over the squared mean; inf if all are zero."""
        return jnp.where(self.total > 0, self.scatter * self.num_runs / self.total**2, jnp.inf)

    @property
    def stderr(self) -> jax.Array:
        """The standard error of `log_mean`, widened by twice its own.

        Runs that miss the large weights give too low a mean and too small a spread together.
        """
        plain = jnp.sqrt(self.variance / jnp.maximum(self.num_runs - 1, 1))
        return plain * (1 + 1 / jnp.sqrt(self.support))

    @property
    def num_effective(self) -> jax.Array:
        """The number of equal weights that these are worth."""
        return self.num_runs / (1 + self.variance)

    @property
    def support(self) -> jax.Array:
        """How many runs the sum of squares rests on: near 1 if the variance is infinite."""
        squares = self.scatter + self.total**2 / jnp.maximum(self.num_runs, 1)
        return squares**2 / jnp.maximum(self.fourth, 1)

    @property
    def min_support(self) -> jax.Array:
        """The support that an error bar needs. The more weights vary, the more may be unseen."""
        return _MIN_SUPPORT * jnp.minimum(1 + self.variance, 8)

    @property
    def is_informative(self) -> jax.Array:
        """Whether `variance` rests on enough runs to plan by."""
        return self.support >= _MIN_SUPPORT

    @property
    def is_trusted(self) -> jax.Array:
        """Whether `stderr` rests on enough runs to be reported."""
        return self.support >= self.min_support


def update_draws(
    key: jax.Array, draws: PyTree, new: PyTree, log_weights: jax.Array, share: jax.Array
) -> PyTree:
    """Replace each of the equally weighted `draws`, with chance `share`, by one of `new`."""
    count = population.count(draws)
    uniforms = Noise.of(key, count + 1).uniform(share.dtype)
    # Rotated, every place is as likely as any other to get a given particle.
    chosen = jnp.roll(systematic(key, log_weights, count), (count * uniforms[0]).astype(int))
    return population.where(uniforms[1:] <= share, population.take(new, chosen), draws)
