"""Independent coordinates, each a mixture of a few Gaussians.

It serves what no small mixture in all coordinates can: many that are each skewed, bounded,
heavy-tailed or bimodal.
"""

import math
from typing import NamedTuple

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

# In standard deviations of the pool. The last part stays wide, to cover the tails.
_FIRST_MEANS, _FIRST_SCALES = (-1.0, 0.0, 1.0, 0.0), (0.5, 0.5, 0.5, 3.0)
_WIDE_SHARE = 0.01
# Tails are heavy if all the points span this many times what the middle 90% do.
_HEAVY_EXTENT = 4.0
_NUM_STEPS = 12
_MAX_POINTS = 1536
# Smaller shares change no sum, and NumPy is slow on subnormal numbers.
_LEAST_LOG_SHARE = -50.0
# What a mixture must gain over one Gaussian, in nats, to be more than the pool's noise.
_MIN_GAIN = 0.03


class Marginals(NamedTuple):
    """Each coordinate is `centre + width * sinh(y)`, with y from `gaussians`.

    A narrow width gives tails as heavy as a power law's, and a wide one changes nothing.
    Both have shape (d, 1).
    """

    centres: jax.Array
    widths: jax.Array
    gaussians: "Gaussians"

    @classmethod
    def blank(cls, size: int) -> "Marginals":
        """Return marginals to be overwritten."""
        ones = xp.ones((len(_FIRST_MEANS), size, 1), float)
        return cls(ones[0], ones[0], Gaussians(ones, ones, ones))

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
    """Each field has shape (4, d, 1): parts, then coordinates."""

    means: jax.Array
    scales: jax.Array
    shares: jax.Array

    def weigh(self, columns: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Return each coordinate's log density (d, n), and each part's share in it (4, d, n)."""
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


def fit_marginals(pool: Pool) -> Marginals:
    """Tame each coordinate whose tails are heavy, and fit Gaussians to them all."""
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
    return Marginals(centres, widths, _fit_gaussians(y, (scores - log_slope_gradients) / slopes))


def _tame(columns: jax.Array, centres: jax.Array, widths: jax.Array) -> tuple[jax.Array, ...]:
    """Return y, its derivative, and the derivative of the log of that."""
    ratios = (columns - centres) / widths
    secants = materialise(1 / xp.hypot(1, ratios))
    slopes = secants / widths
    return materialise(xp.arcsinh(ratios)), slopes, -(ratios * secants) * slopes


def _fit_gaussians(columns: jax.Array, scores: jax.Array) -> Gaussians:
    """Fit each coordinate by one Gaussian from its scores, or else by a mixture."""
    ones = xp.ones_like(columns[0])
    centre = moments.mean(columns, ones)[:, None]
    spread = xp.sqrt(moments.variances(columns, ones, xp.ones(())))[:, None]
    points = materialise((columns - centre) / spread)

    def parts(values: tuple[float, ...]) -> jax.Array:
        return xp.asarray(values, points.dtype)[:, None, None] * xp.ones_like(centre)

    first = Gaussians(parts(_FIRST_MEANS), parts(_FIRST_SCALES), parts((0.33, 0.33, 0.33, 0.01)))
    is_wide = parts((0, 0, 0, 1)) > 0

    def improve(_: int, carry: tuple[Gaussians, jax.Array]) -> tuple[Gaussians, jax.Array]:
        values, memberships = carry[0].weigh(points)
        # One imagined point keeps a part from collapsing onto a few real ones.
        counts = memberships.sum(axis=2, keepdims=True) + 1
        means = (memberships * points).sum(axis=2, keepdims=True) / counts
        squares = (memberships * (points - means) ** 2).sum(axis=2, keepdims=True) + 0.1
        shares = counts / counts.sum(axis=0) + _WIDE_SHARE * is_wide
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
    single = Gaussians(mean, xp.sqrt(variance), parts((1, 0, 0, 0)))
    means, scales, shares = jax.tree.map(
        lambda a, b: xp.where(single_height > height - _MIN_GAIN, a, b), single, mixed
    )
    return Gaussians(centre + spread * means, spread * scales, shares)
