"""Sending a mixture's spare components after modes that it lacks.

Anywhere in the basin of such a mode the target is far above the mixture. So one evaluation
tells what a climb from that point would, and thousands of starts can be tried.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from probjax_ais.diffusion.mixture import GaussianMixture
from probjax_ais.diffusion.refitting import Warmup
from probjax_ais.population.noise import Noise

# A probe has news if the mixture lies this many times as far below the peak as the target does.
_MIN_SURPRISE = 1.5
# Probes spread from half to four times as far as the region that they search.
_LOG2_SPREADS = -1.0, 2.0


def scatter(noise: Noise, centres: jax.Array, scales: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Return points (d, n) about `centres` on many scales, and the deviations that each had."""
    low, high = _LOG2_SPREADS
    deviations = scales * jnp.exp2(low + (high - low) * noise.uniform(scales.dtype))
    return centres + deviations * noise.skip(1).normal(len(scales), scales.dtype), deviations


def relocate(
    fit: Warmup,
    log_target: Callable[[jax.Array], jax.Array],
    probes: jax.Array,
    spareness: jax.Array,
) -> GaussianMixture:
    """Move the sparest components, each to the best probe of its own group, if that has news.

    Args:
        fit: With k components.
        log_target: Maps points of shape (d, n) to values below +inf.
        probes: Points in the fit's frame, shape (d, groups, n).
        spareness: Shape (k,); positive for components that can be done without.
    """
    frame, mixture, log_mass, _ = fit
    size, num_groups, _ = probes.shape
    points = probes.reshape(size, -1)
    actual, log_joint = log_target(frame.to_outer(points)), log_mass + mixture.log_joint(points)
    expected = jax.nn.logsumexp(log_joint, axis=0)
    peak = jnp.maximum(jnp.max(actual), log_mass + jnp.max(mixture.log_heights))
    surprise = ((peak - expected + size) / (peak - actual + size)).reshape(num_groups, -1)
    best = jnp.argmax(surprise, axis=1) + surprise.shape[1] * jnp.arange(num_groups)

    nearest = jnp.argmax(log_joint[:, best], axis=0)
    means, scales = points[:, best], mixture.scales[:, nearest]
    distance = jnp.sqrt(jnp.mean(((means - mixture.means[:, nearest]) / scales) ** 2, axis=0))
    scales *= jnp.maximum(1, distance / 4)
    merit, movers = jax.lax.top_k(spareness, num_groups)
    goes = (merit > 0) & (surprise.ravel()[best] > _MIN_SURPRISE)
    movers = jnp.where(goes, movers, len(spareness))
    return mixture._replace(
        means=mixture.means.at[:, movers].set(means, mode="drop"),
        scales=mixture.scales.at[:, movers].set(scales, mode="drop"),
    )
