"""One step of EM for a mixture, in which every component learns from its own weighted draws.

A component far from the others climbs to the nearest mode. Those that overlap push each other
apart, and so tile a mode that is not Gaussian.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from probjax_ais.diffusion.frame import Frame, straighten
from probjax_ais.diffusion.mixture import GaussianMixture
from probjax_ais.population import weights
from probjax_ais.population.noise import Noise

_KEPT_ESS = 0.25
# A component's old fit counts as much as this many effective draws.
_INERTIA = 8.0
# This much of the mixture is shared equally, so that no component falls out of use.
_EVEN_SHARE = 0.05
_NEGLIGIBLE_SHARE, _HUGE = 1e-4, 1e8
# Earlier components explain more than this share of the draws of one that is spare,
_SPARE_OVERLAP = 0.2
# and less than this share for one that has a mode of its own.
_LONE_OVERLAP = 1e-4


class Warmup(NamedTuple):
    """A mixture that is close to the target in some frame, a rough log Z, and a count of modes."""

    frame: Frame
    mixture: GaussianMixture
    log_mass: jax.Array
    num_modes: jax.Array


def refit(
    noise: Noise, log_target: Callable[[jax.Array], jax.Array], fit: Warmup, alone: jax.Array
) -> tuple[Warmup, jax.Array, jax.Array]:
    """Return the next fit; and for each component, whether it saw no mass and how spare it is.

    If `alone`, the components ignore each other.
    """
    old = fit.mixture
    size, count = old.means.shape
    draws = noise.normal(size, old.means.dtype).reshape(size, count, -1)
    points = (old.means[..., None] + old.scales[..., None] * draws).reshape(size, -1)
    log_joint = old.log_joint(points)
    values = log_target(fit.frame.to_outer(points)).reshape(count, -1)
    # A huge constant stands for -inf: it shows no way to the support.
    is_plateau = (jnp.ptp(values, axis=1) == 0) & (values[:, 0] < -_HUGE)
    values = jnp.where(is_plateau[:, None], -jnp.inf, values)
    log_ratios = values - jax.nn.logsumexp(log_joint, axis=0).reshape(count, -1)
    own_ratios = values + jnp.sum(draws**2, axis=0) / 2

    log_masses = old.log_shares + jax.nn.logsumexp(log_ratios, axis=1) - math.log(draws.shape[2])
    is_lost = jnp.isneginf(log_masses)
    masses = jnp.where(jnp.all(is_lost), 1 / count, jax.nn.softmax(log_masses))
    log_shares = jnp.log((1 - _EVEN_SHARE) * masses + _EVEN_SHARE / count)

    shares = jnp.where(
        is_lost[:, None], 0, jax.vmap(_flatten)(jnp.where(alone, own_ratios, log_ratios))
    )
    rates = 1 / (1 + _INERTIA * jnp.sum(shares**2, axis=1)) * ~is_lost
    shifts = jnp.sum(shares * draws, axis=2)
    # The spread is about the old mean, so that a component widens as long as it travels.
    stretches = jnp.sqrt(1 + rates * (jnp.sum(shares * draws**2, axis=2) - 1))
    new = GaussianMixture(
        log_shares, old.means + old.scales * rates * shifts, old.scales * stretches
    )
    residuals = (draws - shifts[..., None]).reshape(size, -1)
    frame, new = straighten(fit.frame, new, residuals, shares.ravel() / jnp.sum(shares))

    overlap = _overlap((log_joint - old.log_shares[:, None]).reshape(count, count, -1))
    matters = (masses > _NEGLIGIBLE_SHARE) & ~is_lost
    has_settled = jax.vmap(weights.ess)(log_ratios) > _KEPT_ESS
    num_modes = jnp.sum(matters & (overlap < _LONE_OVERLAP), dtype=jnp.int32)
    spareness = jnp.where(has_settled & ~matters, 1, overlap - _SPARE_OVERLAP)
    return Warmup(frame, new, jax.nn.logsumexp(log_masses), num_modes), is_lost, spareness


def _flatten(log_ratios: jax.Array) -> jax.Array:
    """Return normalised weights, raised to the highest power up to 1 that keeps enough ESS."""
    gaps = log_ratios - weights.peak(log_ratios)
    wanted = _KEPT_ESS * jnp.mean(weights.is_live(gaps))

    def bisect(index: jax.Array, log_power: jax.Array) -> jax.Array:
        bolder = log_power + 32 * 0.5**index
        return jnp.where(weights.ess(jnp.exp(bolder) * gaps) >= wanted, bolder, log_power)

    log_power = jax.lax.fori_loop(0, 10, bisect, jnp.asarray(-63.0, gaps.dtype))
    return jax.nn.softmax(jnp.exp(jnp.minimum(log_power, 0)) * gaps)


def _overlap(logdensities: jax.Array) -> jax.Array:
    """From component i's log density at draws of j, (i, j, n): the share of j's that i < j take."""
    order = jnp.arange(len(logdensities))
    total = jax.nn.logsumexp(logdensities, axis=0, where=(order[:, None] <= order)[..., None])
    return 1 - jnp.mean(jnp.exp(logdensities[order, order] - total), axis=1)
