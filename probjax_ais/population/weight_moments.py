"""Summing up batches of independent, weighted runs in constant memory."""

from typing import NamedTuple

import jax

from probjax_ais._jax.arrays import (
    as_float,
    xp,
)
from probjax_ais.population import weights

# The error bar's own relative error is about 0.5 / sqrt(support).
_MIN_SUPPORT = 8.0


class WeightMoments(NamedTuple):
    """Sums over the weights of some runs, each weight divided by `exp(peak)`."""

    num_batches: jax.Array  # All of one size. A float that counted runs would drift.
    num_runs: jax.Array
    peak: jax.Array
    total: jax.Array
    remainder: jax.Array  # What rounding has dropped from the total.
    scatter: jax.Array  # Of squared distances from the mean.
    fourth: jax.Array

    @classmethod
    def empty(cls) -> "WeightMoments":
        """Return the sums over no runs."""
        zero = xp.zeros((), float)
        return cls(xp.int32(0), zero, zero - xp.inf, zero, zero, zero, zero)

    def add(self, log_weights: jax.Array) -> tuple["WeightMoments", jax.Array]:
        """Count more runs; also return their share of all the weight so far."""
        peak = xp.maximum(self.peak, xp.max(log_weights))
        origin = xp.where(peak == -xp.inf, 0, peak)
        shrink, new = xp.exp(self.peak - origin), xp.exp(log_weights - origin)
        size, added = len(new), xp.sum(new)
        count = as_float(self.num_batches + 1) * size
        gap = added / size - shrink * self.total / xp.maximum(self.num_runs, 1)
        scatter = xp.sum((new - added / size) ** 2) + gap**2 * (size * self.num_runs / count)
        total, remainder = weights.add_exactly(shrink * self.total, shrink * self.remainder, added)
        fourth = shrink**4 * self.fourth + xp.sum(new**4)
        moments = WeightMoments(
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
        return self.peak + xp.log(self.total / xp.maximum(self.num_runs, 1))

    @property
    def variance(self) -> jax.Array:
        """The variance of one weight over the squared mean; inf if all are zero."""
        return xp.where(self.total > 0, self.scatter * self.num_runs / self.total**2, xp.inf)

    @property
    def stderr(self) -> jax.Array:
        """The standard error of `log_mean`, widened by twice its own.

        Runs that miss the large weights give too low a mean and too small a spread together.
        """
        plain = xp.sqrt(self.variance / xp.maximum(self.num_runs - 1, 1))
        return plain * (1 + 1 / xp.sqrt(self.support))

    @property
    def num_effective(self) -> jax.Array:
        """The number of equal weights that these are worth."""
        return self.num_runs / (1 + self.variance)

    @property
    def support(self) -> jax.Array:
        """How many runs the sum of squares rests on: near 1 if the variance is infinite."""
        squares = self.scatter + self.total**2 / xp.maximum(self.num_runs, 1)
        return squares**2 / xp.maximum(self.fourth, 1)

    @property
    def min_support(self) -> jax.Array:
        """The support that an error bar needs. The more weights vary, the more may be unseen."""
        return _MIN_SUPPORT * xp.minimum(1 + self.variance, 8)

    @property
    def is_informative(self) -> jax.Array:
        """Whether `variance` rests on enough runs to plan by."""
        return self.support >= _MIN_SUPPORT

    @property
    def is_trusted(self) -> jax.Array:
        """Whether `stderr` rests on enough runs to be reported."""
        return self.support >= self.min_support
