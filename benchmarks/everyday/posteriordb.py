"""Eight models of posteriordb's data. Log Z is from importance sampling in float64 (+-0.002)."""

import json
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax.experimental.ode import odeint
from numpyro import deterministic, factor, plate, sample
from numpyro.contrib.control_flow import scan

from benchmarks.everyday.case import Case
from benchmarks.models import data_file


def _read(name: str) -> tuple[dict[str, Any], dict[str, tuple[Any, Any]]]:
    """Return the data, and the reference moments with the entries of a vector joined."""
    contents = json.loads(data_file(f"posteriordb/{name}.json", "posteriordb").read_text("utf-8"))
    moments = defaultdict(list)
    for label, entry in contents.get("posterior", {}).items():
        moments[label.split("[")[0]].append((entry["mean"], entry["sd"]))
    data = {field: np.array(values) for field, values in contents["data"].items()}
    return data, {label: tuple(np.array(rows).T) for label, rows in moments.items()}


def arma11() -> Case:
    def model(y: Any) -> None:
        mu, sigma = sample("mu", dist.Normal(0, 10)), sample("sigma", dist.HalfCauchy(2.5))
        phi, theta = sample("phi", dist.Normal(0, 2)), sample("theta", dist.Normal(0, 2))

        def step(last: Any, now: Any) -> Any:
            forecast = mu + phi * last[0] + theta * last[1]
            return (now, now - forecast), forecast

        forecasts = jax.lax.scan(step, (mu, 0.0), y)[1]
        sample("y", dist.Normal(forecasts, sigma), obs=y)

    data, moments = _read("arma11")
    return Case(model, (data["y"],), 57.252, moments)


def earnings() -> Case:
    def model(height: Any, earn: Any) -> None:
        beta = sample("beta", dist.Normal(0, 1e6).expand([2]).to_event(1))
        sigma = sample("sigma", dist.HalfNormal(1e6))
        sample("earn", dist.Normal(beta[0] + beta[1] * height, sigma), obs=earn)

    data, moments = _read("earnings")
    return Case(model, (data["height"], data["earn"]), -13449.233, moments)


def diamonds() -> Case:
    def model(x: Any, y: Any) -> None:
        b = sample("b", dist.Normal(0, 1).expand([x.shape[1]]).to_event(1))
        level = sample("Intercept", dist.StudentT(3, 8, 10))
        sample("y", dist.Normal(level + jnp.dot(x, b), sample("sigma", dist.HalfCauchy(10))), obs=y)

    data, moments = _read("diamonds")
    x = data["X"][:, 1:]
    return Case(model, (x - x.mean(axis=0), data["Y"]), 3190.454, moments)


def gauss_mix(is_discrete: bool) -> Case:
    def model(y: Any) -> None:
        theta = sample("theta", dist.Beta(5, 5))
        with plate("components", 2):
            mu, sigma = sample("mu", dist.Normal(0, 2)), sample("sigma", dist.HalfNormal(2))
        labels = dist.Categorical(jnp.stack([theta, 1 - theta]))
        with plate("data", len(y)):
            if is_discrete:
                z = sample("z", labels, infer={"enumerate": "parallel"})
                sample("y", dist.Normal(mu[z], sigma[z]), obs=y)
            else:
                sample("y", dist.MixtureSameFamily(labels, dist.Normal(mu, sigma)), obs=y)

    def ordered(draws: dict[str, Any]) -> dict[str, Any]:
        order = np.argsort(draws["mu"], axis=1)
        pairs = {name: np.take_along_axis(draws[name], order, 1) for name in ("mu", "sigma")}
        return pairs | {"theta": np.where(order[:, 0], 1 - draws["theta"], draws["theta"])}

    data, moments = _read("gauss_mix")
    return Case(model, (data["y"],), -2114.990, moments, ordered)


def hmm(is_discrete: bool) -> Case:
    def model(y: Any) -> None:
        rows = jnp.stack([sample(f"theta{k}", dist.Dirichlet(np.ones(2))) for k in (1, 2)])
        mu = sample("mu", dist.Normal(np.array([3.0, 10.0]), 1).to_event(1))

        def draw_state(state: Any, row: Any) -> Any:
            is_first, reading = row
            chances = jnp.where(is_first, 0.5, rows[state])
            state = sample("z", dist.Categorical(chances), infer={"enumerate": "parallel"})
            sample("y", dist.Normal(mu[state], 1), obs=reading)
            return state, None

        def forward(logs: Any, reading: Any) -> Any:
            joint = logs + dist.Normal(mu, 1).log_prob(reading)
            return jax.nn.logsumexp(joint[:, None] + jnp.log(rows), axis=0), None

        if is_discrete:
            scan(draw_state, 0, (jnp.arange(len(y)) == 0, jnp.asarray(y)))
        else:
            factor("y", jax.nn.logsumexp(jax.lax.scan(forward, jnp.log(jnp.full(2, 0.5)), y)[0]))

    data, moments = _read("hmm")
    return Case(model, (data["y"],), -173.404, moments)


def gp_poisson() -> Case:
    def model(x: Any, k: Any) -> None:
        rho, alpha = sample("rho", dist.Gamma(25, 4)), sample("alpha", dist.HalfNormal(2))
        z = sample("z", dist.Normal().expand([len(x)]).to_event(1))
        covariance = alpha**2 * jnp.exp(-((x[:, None] - x) ** 2) / (2 * rho**2))
        f = deterministic("f", jnp.linalg.cholesky(covariance + 1e-10 * jnp.eye(len(x))) @ z)
        sample("k", dist.Poisson(jnp.exp(f)), obs=k)

    data, moments = _read("gp_poisson")
    return Case(model, (data["x"], data["k"]), -47.630, moments)


def lynx_hare() -> Case:
    def rates(z: Any, time: Any, theta: Any) -> Any:
        return jnp.stack([theta[0] - theta[1] * z[1], theta[3] * z[0] - theta[2]]) * z

    def model(times: Any, y: Any) -> None:
        means, scales = np.array([1, 0.05, 1, 0.05]), np.array([0.5, 0.05, 0.5, 0.05])
        theta = sample("theta", dist.TruncatedNormal(means, scales, low=0.0))
        start = sample("z_init", dist.LogNormal(np.log(10), 1).expand([2]))
        sigma = sample("sigma", dist.LogNormal(-1, 1).expand([2]))
        path = odeint(rates, start, times, theta, rtol=1e-6, atol=1e-5)
        sample("y", dist.LogNormal(jnp.log(path), sigma), obs=y)

    data, moments = _read("lynx_hare")
    arguments = np.append(0.0, data["ts"]), np.vstack([data["y_init"], data["y"]])
    return Case(model, arguments, -146.685, moments)


def radon() -> Case:
    def model(county: Any, floor: Any, log_radon: Any) -> None:
        mean = sample("mean", dist.Normal(0, 5).expand([2]).to_event(1))
        scales = sample("scales", dist.Exponential(1).expand([2]).to_event(1))
        root, sigma = sample("root", dist.LKJCholesky(2, 2.0)), sample("sigma", dist.Exponential(1))
        with plate("counties", county.max() + 1):
            z = sample("z", dist.Normal().expand([2]).to_event(1))
        a, b = (mean + scales * (z @ root.T))[county].T
        sample("log_radon", dist.Normal(a + b * floor, sigma), obs=log_radon)

    data = _read("radon")[0]
    arguments = data["county_idx"] - 1, data["floor_measure"], data["log_radon"]
    # By quadrature. The sds, which only scale the errors, are from a long run of NUTS.
    moments = {
        "scales": (np.array([0.3328, 0.2512]), np.array([0.047, 0.136])),
        "correlation": (-0.2138, 0.33),
        "sigma": (0.7208, 0.018),
    }
    return Case(
        model, arguments, -1060.758, moments, lambda x: x | {"correlation": x["root"][:, 1, 0]}
    )


CASES: dict[str, Callable[[], Case]] = {
    "arma11": arma11,
    "earnings": earnings,
    "diamonds": diamonds,
    "gauss_mix": partial(gauss_mix, False),
    "hmm": partial(hmm, False),
    "gp_poisson": gp_poisson,
    "lynx_hare": lynx_hare,
    "radon": radon,
}
WITH_DISCRETE_SITES: dict[str, Callable[[], Case]] = {
    "gauss_mix, discrete": partial(gauss_mix, True),
    "hmm, discrete": partial(hmm, True),
}
