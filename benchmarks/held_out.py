"""Calibration of `infer` on kinds of model that it was not tuned on. All have exact answers."""

import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.stats import norm
from scipy import integrate, special, stats

import probjax_ais as pa
from benchmarks import calibration
from benchmarks.models import Model, with_normal_prior


def _over_log_scale(logdensity: Callable[[float], float], centre: float) -> float:
    """Integrate over a log scale whose prior is normal, with this mean and unit variance."""
    grid = np.linspace(centre - 7, centre + 5, 1201)
    logs = np.array([logdensity(np.exp(x)) for x in grid]) + stats.norm.logpdf(grid, centre)
    return special.logsumexp(logs) + np.log(grid[1] - grid[0])


def label_switching() -> Model:
    """Three unknown cluster means, so six equal modes. The sum runs over all assignments."""
    data = np.array([-4.2, -3.9, -4.4, 0.3, -0.2, 0.1, 0.9, 3.8, 4.4, 4.1])
    members = np.array(list(itertools.product(range(3), repeat=10)))[..., None] == np.arange(3)
    precision, pull = 1 / 25 + members.sum(axis=1) / 0.25, data @ members / 0.25
    logs = (pull**2 / precision - np.log(25 * precision)).sum(axis=1) / 2
    exact = special.logsumexp(logs) + stats.norm.logpdf(data, 0, 0.5).sum() - 10 * np.log(3)

    def loglikelihood(means: jax.Array) -> jax.Array:
        return jax.nn.logmeanexp(norm.logpdf(data[:, None], means, 0.5), axis=1).sum()

    return with_normal_prior(np.full(3, 5.0), loglikelihood, 0.1, exact)


def simplex() -> Model:
    """Twelve shares with a flat prior, and counts of which several are zero."""
    counts = np.array([40, 0, 3, 0, 17, 1, 0, 0, 95, 6, 0, 2])
    exact = (
        special.gammaln(12) + special.gammaln(counts + 1).sum() - special.gammaln(counts.sum() + 12)
    )

    def shares(x: jax.Array) -> jax.Array:
        return jnp.append(x, 1 - x.sum())

    def sample_prior(key: jax.Array, n: int) -> jax.Array:
        gaps = jax.random.exponential(key, (n, 12))
        return gaps[:, :-1] / gaps.sum(axis=1, keepdims=True)

    return Model(
        lambda x: jnp.where(jnp.all(shares(x) > 0), 0.0, -jnp.inf),
        lambda x: jnp.sum(counts * jnp.log(shares(x))),
        sample_prior,
        0.1,
        exact,
    )


def shells() -> Model:
    """Two thin spherical shells in a box of five dimensions."""
    radial = integrate.quad(lambda r: r**4 * stats.norm.pdf(r, 2, 0.1), 1, 3)[0]
    centres = np.outer([-3.5, 3.5], np.eye(5)[0])
    return Model(
        lambda x: jnp.where(jnp.all(jnp.abs(x) <= 6), 0.0, -jnp.inf),
        lambda x: jax.nn.logsumexp(norm.logpdf(jnp.linalg.norm(x - centres, axis=1), 2, 0.1)),
        lambda key, n: jax.random.uniform(key, (n, 5), minval=-6, maxval=6),
        0.1,
        np.log(2 * 8 * np.pi**2 / 3 * radial / 12**5),
    )


def change_point() -> Model:
    """Poisson counts whose rate jumps. The likelihood is a staircase in the time of the jump."""
    counts = np.random.default_rng(0).poisson(np.where(np.arange(80) < 30, 3.0, 1.2))
    before, lengths = np.cumsum(counts), np.arange(1, 81)
    sides = [(before, lengths), (counts.sum() - before, 80 - lengths)]
    logs = sum(special.gammaln(total + 1) - (total + 1) * np.log(n + 1) for total, n in sides)

    def logprior(x: dict[str, jax.Array]) -> jax.Array:
        is_inside = (x["time"] >= 0) & (x["time"] <= 80) & jnp.all(x["rates"] >= 0)
        return jnp.where(is_inside, -x["rates"].sum(), -jnp.inf)

    def loglikelihood(x: dict[str, jax.Array]) -> jax.Array:
        rates = jnp.where(np.arange(80) <= x["time"], *x["rates"])
        return counts * jnp.log(rates) - rates

    def sample_prior(key: jax.Array, n: int) -> dict[str, jax.Array]:
        u = jax.random.uniform(key, (n, 3))
        return {"time": 80 * u[:, 0], "rates": -jnp.log1p(-u[:, 1:])}

    return Model(logprior, loglikelihood, sample_prior, 0.1, special.logsumexp(logs) - np.log(80))


def local_level() -> Model:
    """A random walk of 30 states and unknown scale, seen through noise; centred."""
    rng = np.random.default_rng(0)
    data = np.cumsum(0.5 * rng.normal(size=30)) + 0.5 * rng.normal(size=30)
    walk = np.minimum.outer(np.arange(30), np.arange(30)) + 1.0

    def marginal(scale: float) -> float:
        return stats.multivariate_normal.logpdf(data, cov=scale**2 * walk + 0.25 * np.eye(30))

    def logprior(x: jax.Array) -> jax.Array:
        return (
            norm.logpdf(x[0], -1) + norm.logpdf(jnp.diff(x[1:], prepend=0), 0, jnp.exp(x[0])).sum()
        )

    def sample_prior(key: jax.Array, n: int) -> jax.Array:
        z = jax.random.normal(key, (n, 31))
        return jnp.hstack([z[:, :1] - 1, jnp.exp(z[:, :1] - 1) * jnp.cumsum(z[:, 1:], axis=1)])

    def loglikelihood(x: jax.Array) -> jax.Array:
        return norm.logpdf(data, x[1:], 0.5)

    return Model(logprior, loglikelihood, sample_prior, 0.1, _over_log_scale(marginal, -1))


def bananas() -> Model:
    """Four pairs, each seen only as `b - a**2`, so that the posterior lies along parabolas."""
    spread = np.hypot(2, 0.1)
    pair = integrate.quad(
        lambda a: stats.norm.pdf(a, 0, 2) * stats.norm.pdf(a**2 - 1, 0, spread), -9, 9
    )

    def loglikelihood(x: jax.Array) -> jax.Array:
        return norm.logpdf(x[1::2] - x[::2] ** 2, -1, 0.1)

    return with_normal_prior(np.full(8, 2.0), loglikelihood, 0.1, 4 * np.log(pair[0]))


def serial_numbers() -> Model:
    """Six upper ends of uniform data, with Pareto priors: every mode is on a cliff."""
    largest = np.array([1.5, 3.0, 8.0, 20.0, 55.0, 300.0])

    def loglikelihood(ends: jax.Array) -> jax.Array:
        return jnp.where(ends >= largest, -10 * jnp.log(ends), -jnp.inf)

    def logprior(ends: jax.Array) -> Any:
        return jnp.where(ends >= 1, -1.2 * jnp.log(ends), -jnp.inf).sum()

    return Model(
        logprior,
        loglikelihood,
        lambda key, n: jnp.exp(jax.random.exponential(key, (n, 6)) / 0.2),
        0.1,
        np.sum(np.log(0.2 / 10.2) - 10.2 * np.log(largest)),
    )


TARGETS = {
    make.__name__.replace("_", " "): make
    for make in (
        label_switching,
        simplex,
        shells,
        change_point,
        local_level,
        bananas,
        serial_numbers,
    )
}
TARGETS["serial numbers, declared"] = lambda: serial_numbers()._replace(
    support=pa.support.log_scaled(1, np.inf)
)

if __name__ == "__main__":
    calibration.main(TARGETS)
