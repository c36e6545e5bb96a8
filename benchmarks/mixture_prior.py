"""A diffusion model with exact answers: each coordinate is a mixture of three Gaussians."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.stats import norm

import probjax_ais as pa

SHARES, MEANS, SCALE = np.array([0.5, 0.3, 0.2]), np.array([-1.2, 0.3, 1.6]), 0.3
READING = 1.0


def clean_given(schedule: Any, x: Any, t: Any) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Return the log shares, means and variance of the clean point's components, given `x`."""
    signal, noise = schedule.scales(t)
    variance = (signal * SCALE) ** 2 + noise**2
    centres = jnp.array(MEANS.tolist())  # JAX 0.12 keeps an array's dtype across enable_x64.
    gaps = x[..., None] - signal * centres
    log_shares = jax.nn.log_softmax(np.log(SHARES) - gaps**2 / (2 * variance))
    return (
        log_shares,
        centres + signal * SCALE**2 * gaps / variance,
        (SCALE * noise) ** 2 / variance,
    )


def denoise(schedule: Any, params: None, x: Any, t: Any) -> jax.Array:
    """Return the exact mean of the clean point."""
    log_shares, means, _ = clean_given(schedule, x, t)
    return jnp.sum(jnp.exp(log_shares) * means, axis=-1)


def model(schedule: Any, size: int, **options: Any) -> pa.neural.DiffusionModel:
    network = jax.tree_util.Partial(denoise, schedule)
    return pa.neural.DiffusionModel(network, schedule, (size,), predicts="denoised", **options)


def loglikelihood(error: Any, x: Any) -> jax.Array:
    """Each coordinate is read as `READING`, with this standard error."""
    return norm.logpdf(READING, x, error).sum()


def guides(schedule: Any, size: int, error: float) -> dict[str, pa.Guide]:
    """Return guides to one posterior, with twists from exact to deliberately bad."""
    potential, prior = jax.tree_util.Partial(loglikelihood, error), model(schedule, size)

    def twisted(twist: Callable[[Any, Any], Any]) -> pa.Guide:
        def predict(key: Any, params: None, x: Any, t: Any) -> tuple[Any, Any]:
            return denoise(schedule, params, x, t), twist(x, t)

        return pa.Guide(predict, potential, schedule, (size,))

    def exact(x: Any, t: Any) -> jax.Array:
        log_shares, means, variance = clean_given(schedule, x, t)
        log_joint = log_shares + norm.logpdf(READING, means, jnp.sqrt(variance + error**2))
        return jax.nn.logsumexp(log_joint, axis=-1).sum()

    return {
        "exact": twisted(exact),
        "default": pa.neural.diffusion_guide(prior, potential),
        "no gradient": pa.neural.diffusion_guide(prior, potential, use_gradient=False),
        "plug-in": pa.neural.diffusion_guide(prior, potential, soften=False),
        "absent": twisted(lambda x, t: 0.0),
        "bad": twisted(lambda x, t: jnp.sum(jnp.sin(3 * x + 20 * t) / 4 - jnp.tanh(x) / 2)),
    }


def answer(points: np.ndarray, masses: np.ndarray, likelihood: Any) -> tuple[float, float]:
    """Return one coordinate's log Z and posterior mean, under a prior of point masses."""
    joint = masses * likelihood(points)
    return np.log(joint.sum()), joint @ points / joint.sum()


def reading(error: float) -> Callable[[np.ndarray], np.ndarray]:
    """Return the likelihood of one coordinate, for `answer`."""
    return lambda x: _normal(x, READING, error)


def true_law() -> tuple[np.ndarray, np.ndarray]:
    """Return the mixture itself as point masses."""
    points = np.linspace(-8, 8, 16_000)
    masses = _normal(points[:, None], MEANS, SCALE) @ SHARES
    return points, masses / masses.sum()


def sampled_law(
    schedule: Any, times: Any, variance: str = "posterior", multistep: bool = True
) -> tuple[np.ndarray, np.ndarray]:
    """Return the law of the sampler's last point, by quadrature in NumPy.

    The denoised estimate before counts by its mean and variance given each point.
    """
    signals, noises = np.array(schedule.scales(jnp.asarray(times)), float)
    decays = signals[:-1] / signals[1:]
    added = noises[:-1] ** 2 - (decays * noises[1:]) ** 2
    spreads = np.sqrt(added) * (noises[1:] / noises[:-1] if variance == "posterior" else 1)
    widths = np.hypot(signals, noises)
    points = np.linspace(-7, 7, 4000) * widths[0]
    masses = _normal(points, 0, widths[0]) * (points[1] - points[0])
    kept = (decays * noises[1:] / noises[:-1]) ** 2
    pulls = signals[1:] * 3 / 8 * (1 - kept ** (4 / 3)) * (multistep and variance == "posterior")
    pulls[0], before, doubt = 0, 0, np.zeros_like(points)
    for i, pull in enumerate(pulls):
        variance_now = (signals[i] * SCALE) ** 2 + noises[i] ** 2
        gaps = points[:, None] - signals[i] * MEANS
        shares = SHARES * np.exp(
            -(gaps**2 - np.min(gaps**2, 1, keepdims=True)) / (2 * variance_now)
        )
        score = -np.sum(shares * gaps, axis=1) / (shares.sum(axis=1) * variance_now)
        denoised = (points + noises[i] ** 2 * score) / signals[i]
        centres = (points + added[i] * score) / decays[i] + pull * (denoised - before)
        spread = np.sqrt(spreads[i] ** 2 + pull**2 * doubt)[:, None]
        spacing = min(spreads[i : i + 2].min() / 2, 0.005 * widths[i + 1])
        reach, half = int(6 * spread.max() / spacing) + 1, int(8 * widths[i + 1] / spacing)
        cells = np.round(centres / spacing).astype(int)[:, None] + np.arange(-reach, reach + 1)
        flows = masses[:, None] * _normal(cells * spacing, centres[:, None], spread) * spacing
        cells = cells.clip(-half, half).ravel() + half
        masses, first, second = (
            np.bincount(cells, (flows * denoised[:, None] ** power).ravel(), 2 * half + 1)
            for power in range(3)
        )
        before = first / np.maximum(masses, 1e-300)
        doubt = np.maximum(second / np.maximum(masses, 1e-300) - before**2, 0)
        points = spacing * np.arange(-half, half + 1)
    return points, masses


def _normal(x: np.ndarray, mean: Any, scale: Any) -> np.ndarray:
    return np.exp(-(((x - mean) / scale) ** 2) / 2) / (scale * np.sqrt(2 * np.pi))
