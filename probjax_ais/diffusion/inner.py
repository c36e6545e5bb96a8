"""Importance sampling of the clean points behind each of n noisy ones."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from probjax_ais.diffusion.mixture import Mixture
from probjax_ais.population.fusion import materialise
from probjax_ais.population.noise import Noise

# Each pass draws about this many numbers, so that its arrays stay in the cache.
_NUMBERS_PER_PASS = 2**15


class Belief(NamedTuple):
    """A mixture's law of the clean point, given each noisy one.

    Attributes:
        mixture: The law before anything is seen.
        noisy: The clean points plus noise, shape (d, n).
        blur: The deviations of that noise, shape (d, 1).
        shares: Those of the components, shape (k, n).
        log_marginal: The log density of `noisy`, shape (n,).
    """

    mixture: Mixture
    noisy: jax.Array
    blur: jax.Array
    shares: jax.Array
    log_marginal: jax.Array

    @classmethod
    def of(cls, mixture: Mixture, noisy: jax.Array, blur: jax.Array) -> "Belief":
        """Condition `mixture` on the points `noisy`."""
        log_joint = mixture.blurred(blur).log_joint(noisy)
        log_marginal = jax.nn.logsumexp(log_joint, axis=0)
        return cls(mixture, noisy, blur, jnp.exp(log_joint - log_marginal), log_marginal)

    def moments(self) -> tuple[jax.Array, jax.Array]:
        """Return the mean and variance of the clean points, each of shape (d, n)."""

        def add(sums: tuple[jax.Array, ...], component: tuple[jax.Array, ...]) -> tuple:
            total, mean, squares = sums
            share, centre, pull = component
            gap = centre[:, None] + pull[:, None] * (self.noisy - centre[:, None]) - mean
            step = share / jnp.maximum(total + share, jnp.finfo(share.dtype).tiny)
            spread = share * pull[:, None] * self.blur**2 + total * step * gap**2
            return (total + share, mean + step * gap, squares + spread), None

        zeros = jnp.zeros_like(self.noisy)
        components = self.shares, self.mixture.means.T, self._pulls.T
        (_, mean, variance), _ = jax.lax.scan(add, (zeros[0], zeros, zeros), components)
        return mean, variance

    def draw(self, uniforms: jax.Array, normals: jax.Array, edges: jax.Array) -> jax.Array:
        """Turn uniforms (m, n) and normals (d, m, n) into clean points, given cumulative shares."""
        chosen = materialise(sum((uniforms > edge for edge in edges[:-1]), jnp.int32(0)))
        centres, pulls = (
            jnp.take(table, chosen, axis=1, mode="clip")
            for table in (self.mixture.means, self._pulls)
        )
        spreads = jnp.sqrt(pulls) * self.blur[..., None]
        return materialise(centres + pulls * (self.noisy[:, None] - centres) + spreads * normals)

    @property
    def _pulls(self) -> jax.Array:
        """How far each component's mean moves towards the noisy point, shape (d, k)."""
        return materialise(1 / (1 + (self.blur / self.mixture.scales) ** 2))


class Sums(NamedTuple):
    """Sums over inner draws, whose weights are target over mixture, in units of `exp(peak)`."""

    peak: jax.Array
    total: jax.Array
    squares: jax.Array
    weighted_gaps: jax.Array  # Of the draws from the belief's mean, shape (d, n).
    gaps: jax.Array
    pick: jax.Array  # One draw, chosen by weight; or one where the target is invalid.
    fault: jax.Array  # 0, or the NaN or +inf of the target at `pick`.


def sample_inner(
    noise: Noise,
    log_target: Callable[[jax.Array], jax.Array],
    belief: Belief,
    mean: jax.Array,
    num_inner: int,
) -> Sums:
    """Weigh `num_inner` draws from each belief, a few at a time."""
    (size, count), dtype = mean.shape, mean.dtype
    most = max(1, _NUMBERS_PER_PASS // mean.size)
    width = max(m for m in range(1, min(most, num_inner) + 1) if num_inner % m == 0)
    edges, offsets = jnp.cumsum(belief.shares, axis=0), noise.uniform(dtype)

    def add_draws(index: jax.Array, sums: Sums) -> Sums:
        own = noise.skip(1).for_turn(index, width * size + 1)
        # Evenly spaced uniforms give each component its due number of draws.
        uniforms = (index * width + jnp.arange(width)[:, None] + offsets) / num_inner
        normals = own.skip(1).normal(width * size, dtype).reshape(size, width, count)
        points = belief.draw(uniforms, normals, edges)
        columns = points.reshape(size, -1)
        log_ratios = log_target(columns) - belief.mixture.logdensity(columns)
        return _add(sums, points, mean, log_ratios.reshape(width, count), own.uniform(dtype))

    zeros, origin = jnp.zeros(count, dtype), jnp.zeros_like(mean)
    first = Sums(zeros + jnp.finfo(dtype).min, zeros, zeros, origin, origin, mean, zeros)
    return jax.lax.fori_loop(0, num_inner // width, add_draws, first)


def _add(
    sums: Sums, points: jax.Array, mean: jax.Array, log_ratios: jax.Array, uniform: jax.Array
) -> Sums:
    is_valid = log_ratios < jnp.inf
    valid_ratios = jnp.where(is_valid, log_ratios, -jnp.inf)
    peak = jnp.maximum(sums.peak, jnp.max(valid_ratios, axis=0))
    decay, ratios = jnp.exp(sums.peak - peak), materialise(jnp.exp(valid_ratios - peak))
    running = jnp.cumsum(ratios, axis=0)
    total = decay * sums.total + running[-1]

    faults = jnp.sum(jnp.where(is_valid, 0, log_ratios), axis=0)
    lucky = jnp.sum(running < uniform * total, axis=0)
    chosen = jnp.where(faults == 0, lucky, jnp.argmin(is_valid, axis=0))
    replaces = (chosen < len(ratios)) & (sums.fault == 0)
    pick = jnp.take_along_axis(points, chosen[None, None], axis=1, mode="clip")[:, 0]
    gaps = points - mean[:, None]
    return Sums(
        peak=peak,
        total=total,
        squares=decay**2 * sums.squares + jnp.sum(ratios**2, axis=0),
        weighted_gaps=decay * sums.weighted_gaps + jnp.sum(ratios * gaps, axis=1),
        gaps=sums.gaps + jnp.sum(gaps, axis=1),
        pick=jnp.where(replaces, pick, sums.pick),
        fault=sums.fault + faults,
    )
