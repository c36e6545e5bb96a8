"""Importance sampling of the clean points behind each of n noisy ones."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from probjax_ais.diffusion.mixture import GaussianMixture
from probjax_ais.population.fusion import materialise
from probjax_ais.population.noise import Noise


class Belief(NamedTuple):
    """A mixture's law of the clean point, given each noisy one.

    Attributes:
        mixture: The law before anything is seen.
        noisy: The clean points plus noise, shape (d, n).
        blur: The deviations of that noise, shape (d, 1).
        shares: Those of the components, shape (k, n).
        log_marginal: The log density of `noisy`, shape (n,).
    """

    mixture: GaussianMixture
    noisy: jax.Array
    blur: jax.Array
    shares: jax.Array
    log_marginal: jax.Array

    @classmethod
    def of(cls, mixture: GaussianMixture, noisy: jax.Array, blur: jax.Array) -> "Belief":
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
        """Turn uniforms (n,) and normals (d, n) into clean points, given the cumulative shares."""
        chosen = materialise(sum((uniforms > edge for edge in edges[:-1]), jnp.int32(0)))
        tables = self.mixture.means, self._pulls
        centres, pulls = (jnp.take(table, chosen, axis=1, mode="clip") for table in tables)
        spreads = jnp.sqrt(pulls) * self.blur
        return materialise(centres + pulls * (self.noisy - centres) + spreads * normals)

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
    """Weigh `num_inner` draws from each belief, one at a time."""
    (size, count), dtype = mean.shape, mean.dtype
    edges, offsets = jnp.cumsum(belief.shares, axis=0), noise.uniform(dtype)

    def add_draw(index: jax.Array, sums: Sums) -> Sums:
        own = noise.skip(1).for_turn(index, size + 1)
        # Evenly spaced uniforms give each component its due number of draws.
        points = belief.draw((index + offsets) / num_inner, own.skip(1).normal(size, dtype), edges)
        log_ratio = materialise(log_target(points) - belief.mixture.logdensity(points))
        is_valid = log_ratio < jnp.inf
        valid_ratio = jnp.where(is_valid, log_ratio, -jnp.inf)
        peak = jnp.maximum(sums.peak, valid_ratio)
        decay, ratio = (materialise(jnp.exp(x - peak)) for x in (sums.peak, valid_ratio))
        total = decay * sums.total + ratio
        is_picked = ((own.uniform(dtype) * total <= ratio) | ~is_valid) & (sums.fault == 0)
        return Sums(
            peak=peak,
            total=total,
            squares=decay**2 * sums.squares + ratio**2,
            weighted_gaps=decay * sums.weighted_gaps + ratio * (points - mean),
            gaps=sums.gaps + (points - mean),
            pick=jnp.where(materialise(is_picked), points, sums.pick),
            fault=sums.fault + jnp.where(is_valid, 0, log_ratio),
        )

    zeros, origin = jnp.zeros(count, dtype), jnp.zeros_like(mean)
    first = Sums(zeros + jnp.finfo(dtype).min, zeros, zeros, origin, origin, mean, zeros)
    return jax.lax.fori_loop(0, num_inner, add_draw, first)
