"""State-space models with their data and exact log-likelihoods."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy import special, stats

from benchmarks.models import data_file
from probjax_ais.ssm import Gaussian, Model


class Case(NamedTuple):
    """A model without parameters, its observations and their log-likelihood, if that is known."""

    model: Model
    observations: Any
    log_likelihood: float | None


class Counts(NamedTuple):
    """A binomial law of 50 trials. An observation is a count and the log of its coefficient."""

    logit: jax.Array

    def log_prob(self, y: jax.Array) -> jax.Array:
        return y[1] + y[0] * self.logit - 50 * jax.nn.softplus(self.logit)


def read(name: str) -> np.ndarray:
    """Return one of the series that the package particles comes with."""
    return np.loadtxt(data_file(f"{name}.csv", "the Python package particles"))


def grid_filter(
    first: Any, transition: Any, likelihoods: Any
) -> tuple[float, np.ndarray, np.ndarray]:
    """Return the log-likelihood, and the filtering and smoothing laws (T, k), on k states."""
    total, predicted, filtered = 0.0, first, []
    for likelihood in likelihoods:
        total += np.log(predicted @ likelihood)
        filtered.append(predicted * likelihood / (predicted @ likelihood))
        predicted = filtered[-1] @ transition
    smoothed = [filtered[-1]]
    for law in filtered[-2::-1]:
        smoothed.append(law * (transition @ (smoothed[-1] / np.maximum(law @ transition, 1e-300))))
    return total, np.array(filtered), np.array(smoothed[::-1])


def thalamus() -> Case:
    model = Model(
        lambda _: Gaussian(0.0, 1.0),
        lambda _, x, u: Gaussian(0.99 * x, 0.11**0.5),
        lambda _, x, u: Counts(x),
    )
    counts = read("thalamus")
    return Case(model, np.column_stack([counts, np.log(special.comb(50, counts))]), -3103.92404)


def returns() -> np.ndarray:
    """Return the daily changes of the pound against the dollar, in percent."""
    return 100 * np.diff(np.log(read("gbp_usd")))


def volatility(parameters: Callable[[Any], tuple[Any, Any, Any]]) -> Model:
    """Return the model whose mean, persistence and scale are `parameters(theta)`."""

    def initial(theta: Any) -> Gaussian:
        mean, rho, scale = parameters(theta)
        return Gaussian(mean, scale / jnp.sqrt(1 - rho**2))

    def transition(theta: Any, x: jax.Array, u: None) -> Gaussian:
        mean, rho, scale = parameters(theta)
        return Gaussian(mean + rho * (x - mean), scale)

    return Model(initial, transition, lambda _, x, u: Gaussian(0.0, jnp.exp(x / 2)))


def exchange_rates() -> Case:
    return Case(volatility(lambda _: (-1.02, 0.9702, 0.178)), returns(), -492.45424)


def nutria() -> Case:
    model = Model(
        lambda _: Gaussian(0.0, 1.0),
        lambda _, x, u: Gaussian(x + 0.15 - 0.12 * jnp.exp(0.1 * x), 0.47),
        lambda _, x, u: Gaussian(x, 0.39),
    )
    return Case(model, read("nutria"), -78.31536)


def six_volatilities(length: int = 300) -> Case:
    """Six coordinates with correlated noise. The exact value is unknown."""
    rng, x, observations = np.random.default_rng(0), np.zeros(6), []
    root = 0.25 * np.linalg.cholesky(0.5 + 0.5 * np.eye(6))
    for _ in range(length):
        x = 0.95 * x + root @ rng.standard_normal(6)
        observations.append(rng.normal(0, np.exp(x / 2)))
    model = Model(
        lambda _: Gaussian(np.zeros(6), root),
        lambda _, x, u: Gaussian(0.95 * x, root),
        lambda _, x, u: Gaussian(0.0, jnp.exp(x / 2)),
    )
    return Case(model, np.array(observations), None)


def squared(length: int = 100) -> Case:
    """Only the square of the state is seen, so the filter has two modes."""
    rng, states = np.random.default_rng(0), [3.0]
    for _ in range(length - 1):
        states.append(0.95 * states[-1] + rng.standard_normal())
    observations, grid = rng.normal(np.square(states) / 4, 1), np.linspace(-16, 16, 801)
    first, transition = (
        0.04 * stats.norm.pdf(grid, *x) for x in ((0.5, 3), (0.95 * grid[:, None], 1))
    )
    exact = grid_filter(first, transition, stats.norm.pdf(observations[:, None], grid**2 / 4))[0]
    model = Model(
        lambda _: Gaussian(0.5, 3.0),
        lambda _, x, u: Gaussian(0.95 * x, 1.0),
        lambda _, x, u: Gaussian(x**2 / 4, 1.0),
    )
    return Case(model, observations, exact)


REAL = {"thalamus": thalamus, "exchange rates": exchange_rates, "nutria": nutria}
SIMULATED = {"six volatilities": six_volatilities, "squared": squared}
