"""The targets on which `infer` is compared and calibrated, each with its log Z."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.stats import gamma, norm

from benchmarks import models
from benchmarks.models import Model, logistic_likelihood, read_table, with_normal_prior


def ionosphere_data() -> tuple[np.ndarray, np.ndarray]:
    """Return 351 rows of standardised radar returns, and their labels."""
    table = read_table("ionosphere.csv", "the UCI Machine Learning Repository")
    inputs = table[:, :-1].astype(float)
    spread = np.where(inputs.std(0) > 0, inputs.std(0), 1)
    return (inputs - inputs.mean(0)) / spread, table[:, -1] == "g"


def ionosphere() -> Model:
    """Logistic regression with 35 weights."""
    return with_normal_prior(np.ones(35), logistic_likelihood(*ionosphere_data()), 0.1, -111.6102)


def pima(with_age: bool) -> Model:
    """Logistic regression for diabetes: 532 rows, 5 or 6 weights."""
    table = read_table("pima532.csv", "the R package MASS, as Pima.tr and Pima.te")
    names = ["npreg", "glu", "bmi", "ped", *["age"] * with_age]
    inputs = table[1:, [list(table[0]).index(name) for name in names]].astype(float)
    inputs = (inputs - inputs.mean(0)) / inputs.std(0, ddof=1)
    likelihood = logistic_likelihood(inputs, table[1:, -1] == "1")
    return with_normal_prior(
        np.full(len(names) + 1, 10.0), likelihood, 0.1, -259.858 if with_age else -257.233
    )


def radiata(column: int) -> Model:
    """The strength of pine against its density (1) or resin-adjusted density (2)."""
    table = read_table("radiata_pine.csv", "Williams (1959), Regression Analysis")[1:].astype(float)
    strength, density = table[:, 0], table[:, column] - table[:, column].mean()
    means, precisions = np.array([3000.0, 185.0]), np.array([0.06, 6.0])

    def logprior(x: jax.Array) -> jax.Array:
        weights = norm.logpdf(x[:2], means, (precisions * x[2]) ** -0.5).sum()
        return jnp.where(x[2] > 0, weights + gamma.logpdf(x[2], 3, scale=1 / 180_000), -jnp.inf)

    def sample_prior(key: jax.Array, n: int) -> jax.Array:
        first, second = jax.random.split(key)
        precision = jax.random.exponential(first, (n, 3)).sum(axis=1, keepdims=True) / 180_000
        weights = means + jax.random.normal(second, (n, 2)) / jnp.sqrt(precisions * precision)
        return jnp.concatenate([weights, precision], axis=1)

    def loglikelihood(x: jax.Array) -> jax.Array:
        return norm.logpdf(strength, x[0] + x[1] * density, x[2] ** -0.5).sum()

    return Model(
        logprior, loglikelihood, sample_prior, 0.5, {1: -310.128286, 2: -301.704602}[column]
    )


def _over_normal_base(size: int, scale: float, logdensity: Any, log_evidence: float) -> Model:
    def loglikelihood(x: jax.Array) -> jax.Array:
        return logdensity(x) - norm.logpdf(x, 0, scale).sum()

    return with_normal_prior(np.full(size, scale), loglikelihood, 0.1, log_evidence)


def neal_mixture() -> Model:
    """Two modes in six dimensions. The narrow one, at -1, holds two thirds of the mass."""

    def logdensity(x: jax.Array) -> jax.Array:
        return jnp.logaddexp(
            -jnp.sum((x - 1) ** 2) / 0.02, np.log(128) - jnp.sum((x + 1) ** 2) / 0.005
        )

    return _over_normal_base(6, 1.0, logdensity, -7.203267)


def funnel() -> Model:
    """Neal's funnel in ten dimensions."""

    def logdensity(x: jax.Array) -> jax.Array:
        return norm.logpdf(x[0], 0, 3) + norm.logpdf(x[1:], 0, jnp.exp(x[0] / 2)).sum()

    return _over_normal_base(10, 1.0, logdensity, 0.0)


def many_well() -> Model:
    """Sixteen double wells, so 65,536 modes."""

    def logdensity(x: jax.Array) -> jax.Array:
        a, b = x[::2], x[1::2]
        return jnp.sum(-(a**4) + 6 * a**2 + a / 2 - b**2 / 2)

    return _over_normal_base(32, 2.0, logdensity, 164.695675)


def pines_data() -> tuple[np.ndarray, float, np.ndarray]:
    """Return the counts of 126 saplings on a 40 by 40 grid, and the prior's mean and covariance."""
    points = read_table("finpines_unit_square.csv", "the R package spatstat.data")[1:, 1:].astype(
        float
    )
    counts = np.histogram2d(*points.T, bins=40, range=[(0, 1), (0, 1)])[0].ravel()
    cells = np.indices((40, 40)).reshape(2, -1).T
    covariance = 1.91 * np.exp(-33 * np.linalg.norm(cells[:, None] - cells, axis=-1) / 40)
    return counts, np.log(126) - 0.955, covariance


def pines() -> Model:
    """A log-Gaussian Cox process."""
    counts, mean, covariance = pines_data()
    root = np.linalg.cholesky(covariance)
    log_peak = -np.log(np.diag(root)).sum() - 800 * np.log(2 * np.pi)
    root, whitener = jnp.asarray(root), jnp.asarray(np.linalg.inv(root))
    return Model(
        lambda f: log_peak - jnp.sum((whitener @ (f - mean)) ** 2) / 2,
        lambda f: jnp.sum(counts * f - jnp.exp(f) / 1600),
        lambda key, n: mean + jax.random.normal(key, (n, 1600)) @ root.T,
        0.1,
        501.766,
    )


REGRESSIONS: dict[str, Callable[[], Model]] = {
    "sonar": models.sonar,
    "ionosphere": ionosphere,
    "pima 1": lambda: pima(with_age=False),
    "pima 2": lambda: pima(with_age=True),
    "radiata 1": lambda: radiata(1),
    "radiata 2": lambda: radiata(2),
}
TARGETS: dict[str, Callable[[], Model]] = {
    **REGRESSIONS,
    "eight schools": models.eight_schools,
    "Neal's mixture": neal_mixture,
    "funnel": funnel,
    "many-well": many_well,
    "pines": pines,
}
