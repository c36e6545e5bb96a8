"""Models of other kinds, on simulated data."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro import factor, plate, sample
from scipy import special

from benchmarks.everyday.case import Case


def _effects(name: str, count: int) -> Any:
    scale = sample(f"{name}_scale", dist.HalfNormal(1))
    with plate(f"{name}s", count):
        return scale * sample(name, dist.Normal())


def crossed() -> Case:
    """1,500 yes-or-no answers of 60 subjects to 40 items."""

    def model(subject: Any, item: Any, x: Any, y: Any) -> None:
        beta = sample("beta", dist.Normal(0, 2).expand([3]).to_event(1))
        effects = _effects("subject", 60)[subject] + _effects("item", 40)[item]
        sample("y", dist.Bernoulli(logits=jnp.dot(x, beta) + effects), obs=y)

    rng = np.random.default_rng(0)
    subject, item = rng.integers(60, size=1500), rng.integers(40, size=1500)
    x = np.column_stack([np.ones(1500), rng.normal(size=(1500, 2))])
    logits = x @ [0.3, 0.8, -0.5] + rng.normal(0, 0.9, 60)[subject] + rng.normal(0, 0.5, 40)[item]
    return Case(model, (subject, item, x, rng.binomial(1, special.expit(logits))))


def survival() -> Case:
    """Weibull times of 600 patients, a third of them censored."""

    def model(x: Any, times: Any, is_seen: Any) -> None:
        beta = sample("beta", dist.Normal(0, 2).expand([6]).to_event(1))
        shape, scale = sample("shape", dist.Gamma(2, 1)), jnp.exp(jnp.dot(x, beta))
        sample("times", dist.Weibull(scale, shape).mask(is_seen), obs=times)
        factor("censored", jnp.where(is_seen, 0, -((times / scale) ** shape)))

    rng = np.random.default_rng(1)
    x = np.column_stack([np.ones(600), rng.normal(size=(600, 4)), rng.binomial(1, 0.5, 600)])
    times = np.exp(x @ [1, 0.4, -0.3, 0, 0.1, 0.6]) * rng.weibull(1.4, 600)
    ends = rng.exponential(9, 600)
    return Case(model, (x, np.minimum(times, ends), times < ends))


def item_response() -> Case:
    """Two-parameter logistic answers of 150 people to 20 questions."""

    def model(y: Any) -> None:
        with plate("questions", y.shape[1], dim=-1):
            slope = sample("slope", dist.LogNormal(0, 0.5))
            difficulty = sample("difficulty", dist.Normal(0, 1.5))
        with plate("people", y.shape[0], dim=-2):
            ability = sample("ability", dist.Normal())
        sample("y", dist.Bernoulli(logits=slope * (ability - difficulty)), obs=y)

    rng = np.random.default_rng(2)
    logits = rng.lognormal(0, 0.4, 20) * (rng.normal(size=(150, 1)) - rng.normal(size=20))
    return Case(model, (rng.binomial(1, special.expit(logits)),))


def _curve(count: int) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(3)
    x = np.sort(rng.uniform(0, 10, count))
    return x, np.sin(x) + 0.4 * np.cos(2.3 * x) + rng.normal(0, 0.3, count)


def spline() -> Case:
    """A penalised cubic spline with 30 knots, through 300 points."""

    def model(basis: Any, y: Any) -> None:
        level, noise = sample("level", dist.Normal(0, 3)), sample("noise", dist.HalfNormal(1))
        weights = level + jnp.cumsum(_effects("step", basis.shape[1]))
        sample("y", dist.Normal(jnp.dot(basis, weights), noise), obs=y)

    x, y = _curve(300)
    gaps = np.abs(2.7 * x[:, None] - np.arange(-1, 29))
    basis = (np.maximum(2 - gaps, 0) ** 3 - 4 * np.maximum(1 - gaps, 0) ** 3) / 6
    return Case(model, (basis, y))


def gp_regression() -> Case:
    """A Gaussian process through 120 points, with its values integrated out."""

    def model(x: Any, y: Any) -> None:
        length, height = sample("length", dist.LogNormal()), sample("height", dist.LogNormal())
        noise = sample("noise", dist.LogNormal(-1, 1))
        covariance = height**2 * jnp.exp(-(((x[:, None] - x) / length) ** 2) / 2)
        sample("y", dist.MultivariateNormal(0, covariance + noise**2 * jnp.eye(len(x))), obs=y)

    return Case(model, _curve(120))


def volatility() -> Case:
    """Stochastic volatility, with 250 latent states."""

    def model(y: Any) -> None:
        mean, scale = sample("mean", dist.Normal(0, 2)), sample("scale", dist.HalfNormal(0.5))
        memory = 2 * sample("persistence", dist.Beta(20, 1.5)) - 1
        shocks = scale * sample("shocks", dist.Normal().expand([len(y)]).to_event(1))
        shocks = shocks.at[0].divide(jnp.sqrt(1 - memory**2))
        states = jax.lax.scan(lambda h, shock: (memory * h + shock,) * 2, 0.0, shocks)[1]
        sample("y", dist.Normal(0, jnp.exp((mean + states) / 2)), obs=y)

    rng, states = np.random.default_rng(4), np.zeros(251)
    for time in range(250):
        states[time + 1] = 0.95 * states[time] + rng.normal(0, 0.3)
    return Case(model, (rng.normal(0, np.exp((states[1:] - 1) / 2)),))


def pharmacokinetics() -> Case:
    """An oral dose in two compartments with saturable clearance, solved by diffrax."""
    import diffrax

    def rates(time: Any, amounts: Any, theta: Any) -> Any:
        (gut, blood, tissue), (uptake, out, back, most, half) = amounts, theta
        exchange, cleared = out * blood - back * tissue, most * blood / (half + blood)
        return jnp.stack([-uptake * gut, uptake * gut - exchange - cleared, exchange])

    def solve(theta: Any, times: Any, throw: bool) -> Any:
        options = {
            "throw": throw,
            "saveat": diffrax.SaveAt(ts=times),
            "stepsize_controller": diffrax.PIDController(rtol=1e-5, atol=1e-6),
        }
        term, dose = diffrax.ODETerm(rates), jnp.array([10.0, 0, 0])
        return diffrax.diffeqsolve(term, diffrax.Tsit5(), 0, 24, 0.05, dose, theta, **options).ys

    def model(times: Any, y: Any, throw: bool = True) -> None:
        theta = sample("theta", dist.LogNormal(np.log([1, 0.5, 0.3, 2, 4]), 0.7).to_event(1))
        noise = sample("noise", dist.LogNormal(-2, 1))
        sample("y", dist.Normal(solve(theta, times, throw)[:, 1], noise), obs=y)

    times = np.array([0.25, 0.5, 0.75, 1, 1.5, 2, 3, 4, 5, 6, 8, 10, 12, 16, 20, 24])
    # The solution at theta = 1.4, 0.6, 0.25, 1.6, 3, plus noise of 0.1.
    y = np.fromstring(
        "2.54 3.88 4.62 4.86 4.58 3.82 2.56 1.83 1.60 1.46 1.07 0.73 0.61 0.63 0.34 0.04", sep=" "
    )
    return Case(model, (times, y), for_nuts=(False,))


def counts() -> Case:
    """Six Poisson counts in each of 2,000 groups."""

    def model(group: Any, x: Any, y: Any) -> None:
        beta = sample("beta", dist.Normal(0, 2).expand([2]).to_event(1))
        sample(
            "y",
            dist.Poisson(jnp.exp(beta[0] + beta[1] * x + _effects("group", 2000)[group])),
            obs=y,
        )

    rng, group = np.random.default_rng(0), np.repeat(np.arange(2000), 6)
    x = rng.normal(size=len(group))
    return Case(
        model, (group, x, rng.poisson(np.exp(0.5 + 0.3 * x + rng.normal(0, 0.5, 2000)[group])))
    )


def local_level() -> Case:
    """A centred random walk of 1,000 steps, seen through noise. Log Z is by quadrature."""

    def model(y: Any) -> None:
        step, noise = sample("step", dist.HalfNormal(1)), sample("noise", dist.HalfNormal(1))
        sample(
            "y", dist.Normal(sample("level", dist.GaussianRandomWalk(step, len(y))), noise), obs=y
        )

    rng = np.random.default_rng(0)
    return Case(model, (np.cumsum(rng.normal(0, 0.2, 1000)) + rng.normal(0, 0.5, 1000),), -958.2689)


LARGE: dict[str, Callable[[], Case]] = {"counts": counts, "local level": local_level}
CASES: dict[str, Callable[[], Case]] = {
    "crossed effects": crossed,
    "survival": survival,
    "item response": item_response,
    "spline": spline,
    "GP regression": gp_regression,
    "volatility": volatility,
    "pharmacokinetics": pharmacokinetics,
}
