"""The models that benchmarks share. Every library gets the same functions."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.stats import cauchy, norm

DATA = Path(os.environ.get("PROBJAX_AIS_DATA", Path(__file__).parents[2] / "shared" / "data"))
# By rows and weights, from `reference_values`.
LOGISTIC_LOG_EVIDENCES = {(768, 9): -351.6348, (2048, 32): -886.6601}


class MissingData(FileNotFoundError):
    """A public data set is not on this machine."""


class Model(NamedTuple):
    """A prior and likelihood, with a step size at which moves work at every temperature."""

    logprior: Callable[[Any], jax.Array]
    loglikelihood: Callable[[Any], jax.Array]
    sample_prior: Callable[[jax.Array, int], Any]
    step_size: float
    log_evidence: float | None = None
    support: Any = None

    def sample_one(self, key: jax.Array) -> Any:
        """Draw one particle, as `infer` wants."""
        return jax.tree.map(lambda leaf: leaf[0], self.sample_prior(key, 1))


def data_file(name: str, publisher: str) -> Path:
    """Return where a public data set is."""
    if not (DATA / name).exists():
        raise MissingData(
            f"{name} is published by {publisher}. Set PROBJAX_AIS_DATA to the folder that holds it."
        )
    return DATA / name


def read_table(name: str, publisher: str) -> np.ndarray:
    """Return the cells of a public data set, as text."""
    return np.loadtxt(data_file(name, publisher), delimiter=",", dtype=str)


def with_normal_prior(
    scales: np.ndarray, loglikelihood: Any, step_size: float, log_evidence: float | None = None
) -> Model:
    return Model(
        lambda x: norm.logpdf(x, 0.0, scales).sum(),
        loglikelihood,
        lambda key, n: scales * jax.random.normal(key, (n, len(scales))),
        step_size,
        log_evidence,
    )


def gaussian(size: int, correlation: float = 0.0) -> Model:
    """A standard normal prior; ones observed with noise of sd 0.7 and this correlation."""
    noise = 0.49 * ((1 - correlation) * np.eye(size) + correlation)
    marginal = np.eye(size) + noise
    exact = -(np.linalg.slogdet(2 * np.pi * marginal)[1] + np.linalg.inv(marginal).sum()) / 2
    precision, log_scale = np.linalg.inv(noise), np.linalg.slogdet(2 * np.pi * noise)[1] / 2

    def loglikelihood(x: jax.Array) -> jax.Array:
        if correlation == 0:
            return norm.logpdf(x, 1.0, 0.7).sum()
        return -(x - 1) @ precision @ (x - 1) / 2 - log_scale

    return with_normal_prior(np.ones(size), loglikelihood, 0.4 * size**-0.25, exact)


def eight_schools() -> Model:
    """Rubin's hierarchical model, non-centred, with dict particles and a bounded scale."""
    effects = np.array([28.0, 8, -3, 7, -1, 1, 18, 12])
    errors = np.array([15.0, 10, 16, 11, 9, 11, 10, 18])

    def logprior(x: dict[str, jax.Array]) -> jax.Array:
        tau = jnp.where(x["tau"] >= 0, jnp.log(2) + cauchy.logpdf(x["tau"], 0, 5), -jnp.inf)
        return norm.logpdf(x["mu"], 0, 5) + tau + norm.logpdf(x["z"]).sum()

    def sample_prior(key: jax.Array, n: int) -> dict[str, jax.Array]:
        keys = jax.random.split(key, 3)
        return {
            "mu": 5 * jax.random.normal(keys[0], (n,)),
            "tau": 5 * jnp.abs(jax.random.cauchy(keys[1], (n,))),
            "z": jax.random.normal(keys[2], (n, 8)),
        }

    def loglikelihood(x: dict[str, jax.Array]) -> jax.Array:
        return norm.logpdf(effects, x["mu"] + x["tau"] * x["z"], errors).sum()

    return Model(logprior, loglikelihood, sample_prior, 0.4, -31.311347)


def logistic_likelihood(inputs: np.ndarray, labels: np.ndarray) -> Callable[[Any], jax.Array]:
    design = np.column_stack([np.ones(len(inputs)), inputs])
    signed = jnp.asarray(np.where(labels[:, None], design, -design))
    return lambda x: jax.nn.log_sigmoid(signed @ x).sum()


def logistic_data(num_rows: int, size: int) -> tuple[np.ndarray, np.ndarray]:
    """Return simulated inputs, without the intercept, and their labels."""
    rng = np.random.default_rng(0)
    inputs = rng.normal(size=(num_rows, size - 1))
    return inputs, inputs @ rng.normal(size=size - 1) / 2 > rng.logistic(size=num_rows)


def logistic(num_rows: int = 768, size: int = 9) -> Model:
    """Logistic regression on simulated data, with a standard normal prior."""
    likelihood = logistic_likelihood(*logistic_data(num_rows, size))
    log_evidence = LOGISTIC_LOG_EVIDENCES.get((num_rows, size))
    return with_normal_prior(np.ones(size), likelihood, 1.4 / num_rows**0.5, log_evidence)


def sharp_regression() -> Model:
    """10,000 rows, 20 inputs and noise of 0.01, which products of 10 bits get wrong by nats."""
    rng = np.random.default_rng(0)
    inputs = rng.normal(size=(10_000, 20)).astype("f4")
    outputs = (inputs @ rng.normal(size=20) + 0.01 * rng.normal(size=10_000)).astype("f4")
    x, y = inputs.astype(float), outputs.astype(float)
    curvature = np.eye(20) + x.T @ x / 1e-4
    mean = np.linalg.solve(curvature, x.T @ y / 1e-4)
    misfit = np.sum((y - x @ mean) ** 2) / 1e-4 + len(y) * np.log(2 * np.pi * 1e-4)
    exact = -(misfit + mean @ mean + np.linalg.slogdet(curvature)[1]) / 2
    return with_normal_prior(
        np.ones(20), lambda w: norm.logpdf(outputs, inputs @ w, 0.01).sum(), 5e-5, exact
    )


def sonar() -> Model:
    """Logistic regression on Gorman and Sejnowski's sonar returns: 208 rows, 61 weights."""
    table = read_table("sonar.csv", "the UCI Machine Learning Repository")
    inputs = table[:, :-1].astype(float)
    inputs = 0.5 * (inputs - inputs.mean(0)) / inputs.std(0)
    likelihood = logistic_likelihood(inputs, table[:, -1] == "M")
    return with_normal_prior(np.array([20.0] + [5.0] * 60), likelihood, 0.1, -125.447)
