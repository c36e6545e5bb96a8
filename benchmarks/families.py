"""Families of models with exact answers, drawn by a NumPy generator. None declares a support."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy import stats as jstats
from jax.scipy.stats import norm
from scipy import special, stats

from benchmarks.models import Model, with_normal_prior

type Rng = np.random.Generator


class Drawn(NamedTuple):
    """A model, and the least share of its prior on which one of its modes outweighs the rest."""

    model: Model
    rarest_mode: float = 1.0


def _log_uniform(rng: Rng, low: float, high: float, size: Any = None) -> Any:
    return np.exp(rng.uniform(np.log(low), np.log(high), size))


def _integral(logs: np.ndarray, grid: np.ndarray) -> Any:
    """Return the log of the integral over the last axis, on an even grid."""
    return special.logsumexp(logs, axis=-1) + np.log(grid[1] - grid[0])


def regression(rng: Rng) -> Drawn:
    """1 to 40 coefficients on scales from 1e-3 to 1e3, with correlated inputs."""
    size, noise = int(_log_uniform(rng, 1, 41)), _log_uniform(rng, 0.01, 1)
    scales, rows = _log_uniform(rng, 1e-3, 1e3, size), int(_log_uniform(rng, 3, 200))
    inputs = rng.normal(size=(rows, size)) + rng.uniform(0, 3) * rng.normal(size=(rows, 1))
    y = inputs @ rng.normal(size=size) + noise * rng.normal(size=rows)
    exact = stats.multivariate_normal.logpdf(y, cov=inputs @ inputs.T + noise**2 * np.eye(rows))
    design = inputs / scales
    return Drawn(with_normal_prior(scales, lambda x: norm.logpdf(y, design @ x, noise), 0, exact))


def offset(rng: Rng) -> Drawn:
    """Readings of up to 5 numbers that lie up to 1e9 from zero, or counts of up to 1e7."""
    size = rng.integers(1, 6)
    if rng.random() < 0.4:
        rate = _log_uniform(rng, 1e2, 1e7)
        counts, grid = rng.poisson(rate, (size, 20)), np.linspace(-9, 9, 2001) / np.sqrt(20 * rate)
        logs = stats.poisson.logpmf(counts[..., None], rate * np.exp(grid)).sum(axis=1)

        def loglikelihood(x: jax.Array) -> jax.Array:
            return jstats.poisson.logpmf(counts, rate * jnp.exp(x[:, None])).sum()

        exact = _integral(logs + stats.norm.logpdf(grid), grid).sum()
        return Drawn(with_normal_prior(np.ones(size), loglikelihood, 0, exact))
    centre, noise = _log_uniform(rng, 1e2, 1e9, size), _log_uniform(rng, 1e-3, 1)
    y = centre + rng.normal(size=size)
    model = Model(
        lambda x: norm.logpdf(x, centre).sum(),
        lambda x: norm.logpdf(y, x, noise),
        lambda key, n: centre + jax.random.normal(key, (n, size)),
        0,
        stats.norm.logpdf(y, centre, np.hypot(1, noise)).sum(),
    )
    return Drawn(model)


def modes(rng: Rng) -> Drawn:
    """2 to 4 modes in 1 to 10 dimensions, up to 100 times narrower than the first; some t laws."""
    size, count = rng.integers(1, 11), rng.integers(2, 5)
    widths = _log_uniform(rng, 0.2, 0.9) / np.append(1, _log_uniform(rng, 1, 100, count - 1))
    scales = widths[:, None] * _log_uniform(rng, 0.7, 1.4, (count, size))
    centres = rng.normal(size=(count, size)) * rng.choice([0.0, 1, 1, 1.5], (count, 1))
    shares, degrees = rng.dirichlet(np.full(count, 3)), rng.choice([12, 1e3])

    def parts(xp: Any, x: Any) -> Any:
        squares = ((x[..., None, :] - centres) / scales) ** 2
        logs = stats.t.logpdf(0, degrees) - np.log(scales)
        return np.log(shares) + (logs - (degrees + 1) / 2 * xp.log1p(squares / degrees)).sum(-1)

    def loglikelihood(x: jax.Array) -> jax.Array:
        return jax.nn.logsumexp(parts(jnp, x))

    grid = np.linspace(-40, 40, 4001)
    logs = stats.norm.logpdf(centres[..., None] + scales[..., None] * grid)
    masses = np.log(shares) + _integral(logs + stats.t.logpdf(grid, degrees), grid).sum(axis=1)
    exact = special.logsumexp(masses)
    winners = parts(np, rng.normal(size=(400_000, size))).argmax(axis=1)
    dominated = np.bincount(winners, minlength=count) / len(winners)
    model = with_normal_prior(np.ones(size), loglikelihood, 0, exact)
    return Drawn(model, dominated[masses > exact - 4].min())


def tails(rng: Rng) -> Drawn:
    """1 to 10 locations with t priors and t readings, which may conflict."""
    size, (wide, narrow) = rng.integers(1, 11), rng.choice([1.0, 2, 4, 10], 2)
    scale = _log_uniform(rng, 0.1, 100)
    y = scale * (rng.normal(size=(size, 1)) * 2 + rng.standard_t(narrow, (size, 3)) / 3)
    grid = np.linspace(-12, 12, 200_001)
    x = scale * np.sinh(grid)
    logs = stats.t.logpdf(y[..., None], narrow, x, scale / 3).sum(axis=1)
    logs += stats.t.logpdf(x, wide, 0, scale) + np.log(scale * np.cosh(grid))
    model = Model(
        lambda x: jstats.t.logpdf(x, wide, 0, scale).sum(),
        lambda x: jstats.t.logpdf(y, narrow, x[:, None], scale / 3).sum(),
        lambda key, n: scale * jax.random.t(key, wide, (n, size)),
        0,
        _integral(logs, grid).sum(),
    )
    return Drawn(model)


def bounds(rng: Rng) -> Drawn:
    """1 to 8 coordinates in a box: with poles at its walls, log-uniform, or cut by a penalty."""
    size, kind = rng.integers(1, 9), rng.choice(["poles", "decades", "penalty"])
    low = rng.normal(size=size) * rng.choice([0, 1, 10])
    high = low + _log_uniform(rng, 0.1, 100, size)
    if kind == "decades":
        low, high = _log_uniform(rng, 1e-12, 1e-2, size), _log_uniform(rng, 1, 1e12, size)
        centre, width = rng.uniform(np.log(low), np.log(high)), _log_uniform(rng, 0.02, 3, size)
        ends = np.log([low, high])
        masses = np.diff(stats.norm.cdf(ends, centre, width), axis=0) / np.diff(ends, axis=0)
        model = Model(
            lambda x: jnp.where((low <= x) & (x <= high), -jnp.log(x), -jnp.inf).sum(),
            lambda x: norm.logpdf(jnp.log(x), centre, width),
            lambda key, n: jnp.exp(jax.random.uniform(key, (n, size), float, *ends)),
            0,
            np.log(masses).sum(),
        )
        return Drawn(model)
    first, second = _log_uniform(rng, 0.25 if kind == "poles" else 1, 8, (2, size))
    cut, penalty = _log_uniform(rng, 1e-3, 0.5), -(10.0 ** rng.choice([6, 10, 30]))

    def loglikelihood(x: jax.Array) -> jax.Array:
        u = (x - low) / (high - low)
        value = jstats.beta.logpdf(u, first, second).sum()
        return jnp.where((kind != "penalty") | (jnp.abs(u[0] - 0.5) < cut / 2), value, penalty)

    kept = np.diff(stats.beta.cdf([0.5 - cut / 2, 0.5 + cut / 2], first[0], second[0]))[0]
    model = Model(
        lambda x: jstats.uniform.logpdf(x, low, high - low).sum(),
        loglikelihood,
        lambda key, n: jax.random.uniform(key, (n, size), float, low, high),
        0,
        np.log(kept) if kind == "penalty" else 0.0,
    )
    return Drawn(model)


def hierarchy(rng: Rng) -> Drawn:
    """3 to 100 centred effects with a common mean and scale, or up to 10 with a scale each."""
    is_shared, is_cauchy = rng.random() < 0.7, rng.random() < 0.5
    size = int(_log_uniform(rng, 3, 101 if is_shared else 11))
    errors, shape = _log_uniform(rng, 0.5, 2, size), () if is_shared else (size,)
    y = rng.normal(size=size) * np.hypot(errors, _log_uniform(rng, 0.1, 3, shape))
    ours, theirs = (jstats.cauchy, stats.cauchy) if is_cauchy else (norm, stats.norm)
    grid = np.linspace(-16, 8, 2401)
    log_prior = np.log(2) + theirs.logpdf(np.exp(grid)) + grid
    variances = errors[:, None] ** 2 + np.exp(2 * grid)
    logs = stats.norm.logpdf(y[:, None], 0, np.sqrt(variances))
    if is_shared:  # The mean integrates out in closed form.
        precision, pull = 1 + (1 / variances).sum(axis=0), (y[:, None] / variances).sum(axis=0)
        logs = logs.sum(axis=0) + (pull**2 / precision - np.log(precision)) / 2

    def logprior(x: dict[str, jax.Array]) -> jax.Array:
        scales = jnp.where(x["scale"] > 0, ours.logpdf(x["scale"]), -jnp.inf).sum()
        effects = norm.logpdf(x["effects"], is_shared * x["mean"], jnp.abs(x["scale"])).sum()
        return scales + norm.logpdf(x["mean"]) + effects

    def sample_prior(key: jax.Array, n: int) -> dict[str, jax.Array]:
        keys, draw = jax.random.split(key, 3), jax.random.cauchy if is_cauchy else jax.random.normal
        scale, mean = jnp.abs(draw(keys[0], (n, *shape))), jax.random.normal(keys[1], (n,))
        spread = scale.reshape(n, -1) * jax.random.normal(keys[2], (n, size))
        return {"scale": scale, "mean": mean, "effects": is_shared * mean[:, None] + spread}

    exact = _integral(logs + log_prior, grid).sum()
    return Drawn(
        Model(logprior, lambda x: norm.logpdf(y, x["effects"], errors), sample_prior, 0, exact)
    )


FAMILIES: dict[str, Callable[[Rng], Drawn]] = {
    make.__name__: make for make in (regression, offset, modes, tails, bounds, hierarchy)
}
