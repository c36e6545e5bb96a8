"""Independent coordinates, each a mixture of a few Gaussians, or of many.

It serves what no small mixture in all coordinates can: many that are each skewed, bounded,
heavy-tailed or bimodal.
"""

import math
from typing import Any, NamedTuple

import jax
import numpy as np

from probjax_ais._jax import control
from probjax_ais._jax.arrays import (
    as_float,
    xp,
)
from probjax_ais.population import moments
from probjax_ais.population.fusion import materialise, sum_rows
from probjax_ais.population.noise import Noise
from probjax_ais.references.pool import Pool

FEW_PARTS, MANY_PARTS = 4, 16
# The last part stays this many standard deviations of the pool wide, to cover the tails.
_WIDE_SCALE, _WIDE_SHARE = 3.0, 0.01
# Tails are heavy if all the points span this many times what the middle 90% do.
_HEAVY_EXTENT = 4.0
_NUM_STEPS = 12
_MAX_POINTS = 1536
# Smaller shares change no sum, and NumPy is slow on subnormal numbers.
_LEAST_LOG_SHARE = -50.0
# What a mixture must gain over one Gaussian, in nats, to be more than the pool's noise.
_MIN_GAIN = 0.03
# With longer tails than this, one Gaussian would give weights of infinite variance.
_MAX_KURTOSIS = 3.7


class Marginals(NamedTuple):
    """Each coordinate is `centre + width * sinh(y)`, with y from `gaussians`.

    A narrow width gives tails as heavy as a power law's, and a wide one changes nothing.
    Both have shape (d, 1).
    """

    centres: jax.Array
    widths: jax.Array
    gaussians: "Gaussians"

    @classmethod
    def blank(cls, size: int, num_parts: int) -> "Marginals":
        """Return marginals to be overwritten."""
        ones = xp.ones((num_parts, size, 1), float)
        return cls(ones[0], ones[0], Gaussians(ones, ones, 0 * ones))

    @property
    def is_fitted(self) -> jax.Array:
        """False for a blank."""
        return xp.any(self.gaussians.shares > 0)

    def evaluate(self, columns: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Return the log density (n,) and its gradient (d, n)."""
        y, slopes, log_slope_gradients = _tame(columns, self.centres, self.widths)
        values, memberships = self.gaussians.weigh(y)
        scores = sum(memberships * (self.gaussians.means - y) / self.gaussians.scales**2)
        return sum_rows(values + xp.log(slopes)), scores * slopes + log_slope_gradients

    def draw(self, noise: Noise) -> jax.Array:
        """Return independent draws, shape (d, n)."""
        return self.centres + self.widths * xp.sinh(self.gaussians.draw(noise))


class Gaussians(NamedTuple):
    """Each field has shape (k, d, 1): parts, then coordinates."""

    means: jax.Array
    scales: jax.Array
    shares: jax.Array

    def weigh(self, columns: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Return each coordinate's log density (d, n), and each part's share in it (k, d, n)."""
        peaks = materialise(xp.log(self.shares / self.scales) - math.log(2 * math.pi) / 2)
        logs = peaks - ((columns - self.means) / self.scales) ** 2 / 2
        largest = materialise(xp.max(logs, axis=0))
        relative = materialise(xp.exp(xp.maximum(logs - largest, _LEAST_LOG_SHARE)))
        total = sum(relative)
        return largest + xp.log(total), relative / total

    def draw(self, noise: Noise) -> jax.Array:
        """Return independent draws, shape (d, n)."""
        size, dtype = self.means.shape[1], self.means.dtype
        labels = noise.choose(self.shares[..., 0])
        candidates = self.means + self.scales * materialise(noise.skip(size).normal(size, dtype))
        first, *rest = (xp.where(labels == part, rows, 0) for part, rows in enumerate(candidates))
        return sum(rest, first)


def fit_marginals(pool: Pool, num_parts: int, needs_tails: jax.Array) -> Marginals:
    """Tame each coordinate whose tails are heavy, and fit Gaussians to them all.

    One that `needs_tails`, shape (d, 1), gets the wide part however Gaussian it looks.
    """
    stride = math.ceil(len(pool.logdensities) / _MAX_POINTS)
    columns, scores = pool.columns[:, ::stride], pool.scores[:, ::stride]
    quantiles = xp.quantile(columns, as_float(np.linspace(0.05, 0.95, 4)), axis=1, keepdims=True)
    gaps, bulk = xp.diff(quantiles, axis=0), quantiles[-1] - quantiles[0]
    densest = xp.argmin(gaps, axis=0, keepdims=True)
    start, gap = (xp.take_along_axis(x, densest, axis=0)[0] for x in (quantiles, gaps))
    extent = xp.ptp(columns, axis=1, keepdims=True)
    is_heavy = (extent > _HEAVY_EXTENT * bulk) & (gap > 0)
    centres = xp.where(is_heavy, start + gap / 2, 0)
    # Relative to the points' own size, so that taming neither bends nor rounds them.
    widths = xp.where(is_heavy, gap, 1e4 * xp.max(xp.abs(columns), axis=1, keepdims=True))
    y, slopes, log_slope_gradients = _tame(columns, centres, widths)
    gaussians = _fit_gaussians(y, (scores - log_slope_gradients) / slopes, num_parts, needs_tails)
    return Marginals(centres, widths, gaussians)


def _tame(columns: jax.Array, centres: jax.Array, widths: jax.Array) -> tuple[jax.Array, ...]:
    """Return y, its derivative, and the derivative of the log of that."""
    ratios = (columns - centres) / widths
    secants = materialise(1 / xp.hypot(1, ratios))
    slopes = secants / widths
    return materialise(xp.arcsinh(ratios)), slopes, -(ratios * secants) * slopes


def _fit_gaussians(
    columns: jax.Array, scores: jax.Array, num_parts: int, needs_tails: jax.Array
) -> Gaussians:
    """Fit each coordinate by one Gaussian from its scores, or else by a mixture."""
    ones = xp.ones_like(columns[0])
    centre = moments.mean(columns, ones)[:, None]
    spread = xp.sqrt(moments.variances(columns, ones, xp.ones(())))[:, None]
    points = materialise((columns - centre) / spread)

    def parts(values: Any) -> jax.Array:
        return xp.asarray(values, points.dtype)[:, None, None] * xp.ones_like(centre)

    num_free = num_parts - 1
    levels = as_float(np.append((np.arange(num_free) + 0.5) / num_free, 0.5))
    is_wide = parts(np.arange(num_parts) == num_free) > 0
    # A few parts at quantiles would all start in the heaviest well.
    starts = (
        parts((-1, 0, 1, 0))
        if num_parts == FEW_PARTS
        else xp.quantile(points, levels, axis=1, keepdims=True)
    )
    first = Gaussians(
        xp.where(is_wide, 0, starts),
        parts([1.5 / num_free] * num_free + [_WIDE_SCALE]),
        parts([(1 - _WIDE_SHARE) / num_free] * num_free + [_WIDE_SHARE]),
    )

    def improve(_: int, carry: tuple[Gaussians, jax.Array]) -> tuple[Gaussians, jax.Array]:
        values, memberships = carry[0].weigh(points)
        # One imagined point keeps a part from collapsing onto a few real ones.
        counts = memberships.sum(axis=2, keepdims=True) + 1
        means = ((memberships * points).sum(axis=2, keepdims=True) + carry[0].means) / counts
        squares = (memberships * (points - means) ** 2).sum(axis=2, keepdims=True) + 0.1 * (
            3 / num_free
        ) ** 3
        shares = counts / counts.sum(axis=0) + _WIDE_SHARE * num_free / 3 * is_wide
        new = Gaussians(
            xp.where(is_wide, first.means, means),
            xp.where(is_wide, first.scales, xp.sqrt(squares / counts)),
            shares / shares.sum(axis=0),
        )
        return new, values.mean(axis=1, keepdims=True)

    mixed, height = control.fori_loop(0, _NUM_STEPS, improve, (first, xp.zeros_like(centre)))
    variance = 1 / xp.std(scores * spread, axis=1, keepdims=True)
    mean = variance * xp.mean(scores * spread, axis=1, keepdims=True)
    single_height = -(xp.log(2 * math.pi * variance) + (1 + mean**2) / variance) / 2
    single = Gaussians(mean, xp.sqrt(variance), parts(np.arange(num_parts) == 0))
    kurtosis = xp.mean((points * points) ** 2, axis=1, keepdims=True)
    needs_tails = needs_tails | (kurtosis > _MAX_KURTOSIS)
    is_single = (single_height > height - _MIN_GAIN) & ~needs_tails
    means, scales, shares = control.select(is_single, single, mixed)
    return Gaussians(centre + spread * means, spread * scales, shares)
