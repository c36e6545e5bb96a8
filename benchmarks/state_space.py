"""Filters and `ssm.infer` beside a JAX bootstrap filter, cuthbert, particles and NUTS.

particles and cuthbert take part if installed. They need Numba, which needs an older NumPy.
"""

import argparse
import importlib.util
import time
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import probjax_ais as pa
from benchmarks import state_space_peers as peers
from benchmarks.state_space_models import REAL, SIMULATED, Case, exchange_rates, returns, volatility
from benchmarks.state_space_peers import Estimator
from benchmarks.timing import geometric_mean, ratio, seconds
from probjax_ais import ssm


def has(package: str) -> bool:
    return importlib.util.find_spec(package) is not None


def ours(case: Case, size: int) -> Estimator:
    """The data are arguments, so that the twist is fitted in every call."""
    options = {"num_particles": size, "moments": False}
    run = jax.jit(lambda seed, y: ssm.filter(jax.random.key(seed), case.model, None, y, **options))
    return lambda seed: run(seed, jnp.asarray(case.observations)).state.log_evidence


def cost(label: str, estimate: Estimator, exact: float | None, num_seeds: int) -> float:
    """Print and return the mean squared error times the warm seconds."""
    seconds(estimate, num_seeds)
    times, logs = np.array([seconds(estimate, seed) for seed in range(num_seeds)], float).T
    error = np.var(logs, ddof=1) if exact is None else np.mean((logs - exact) ** 2)
    print(f"    {label}: error {error**0.5:.2g} in {np.median(times) * 1e3:.3g} ms", flush=True)
    return error * np.median(times)


def accuracy(num_seeds: int) -> None:
    gains = []
    for name, make in (REAL | SIMULATED).items():
        case = make()
        print(name)
        measure = partial(cost, exact=case.log_likelihood, num_seeds=num_seeds)
        own = measure("filter, 1,024", ours(case, 1024))
        gains.append(measure("bootstrap, 4,096", peers.plain(case, 4096)) / own)
        print(f"    {gains[-1]:,.1f} times sooner than the bootstrap filter")
        if name in REAL and has("particles"):
            kinds = ["Bootstrap SQMC"] + ["GuidedPF", "GuidedPF SQMC"] * (name != "thalamus")
            costs = [
                measure(x, peers.particles(name, case, 1024, x), num_seeds=num_seeds // 4)
                for x in kinds
            ]
            print(f"    {min(costs) / own:,.1f} times sooner than the best of particles")
    print(f"On real data, {geometric_mean(gains[: len(REAL)]):,.0f} times in geometric mean.")


def same_work() -> None:
    """Print the peer's seconds, ours, and their ratio."""
    for name, make in REAL.items():
        case = make()
        kernel, data = ssm.particle_filter(case.model), case.observations
        for size in (1024, 16384):

            @jax.jit
            def bootstrap(
                seed: int, kernel: Any = kernel, data: Any = data, size: int = size
            ) -> Any:
                key = jax.random.key(seed)
                return pa.run(
                    key, kernel, kernel.init(key, None, size), None, len(data), args=(data,)
                )

            for peer in [peers.plain] + [peers.cuthbert] * has("cuthbert"):
                row = ratio(partial(peer(case, size), 0), partial(bootstrap, 0), budget=1)
                print(f"| {name} | {size} | {peer.__name__} | {row} |", flush=True)


def length() -> None:
    model, rng = exchange_rates().model, np.random.default_rng(0)
    for count in (1000, 10_000, 100_000):
        call = partial(ssm.filter, jax.random.key(0), model, None, rng.normal(0, 0.6, count))
        jax.clear_caches()
        cold, warm = seconds(call)[0], seconds(call)[0]
        print(f"| {count:,} | {cold - warm:.1f} | {warm:.3g} |", flush=True)


def _priors() -> dict[str, Any]:
    from numpyro.distributions import Beta, Gamma, Normal

    return {"mean": Normal(0, 2), "rho": Beta(9, 1), "scale": Gamma(2, 2)}


def infer() -> None:
    """Time a first call, and then estimate what the PMMH of particles would take."""
    from numpyro.diagnostics import effective_sample_size

    model, key = volatility(lambda p: (p["mean"], p["rho"], p["scale"])), jax.random.key(0)
    logprior, sample_prior = pa.prior(_priors())
    call = partial(ssm.infer, key, model, logprior, sample_prior, returns(), num_draws=2000)
    elapsed, result = seconds(call)
    print(f"ssm.infer: {elapsed:.1f} s\n{result.summary()}", flush=True)
    if not has("particles"):
        return
    # It is granted the mixing of our own chain, with a twisted filter and the posterior's metric.
    chain = ssm.pmmh(model, logprior, returns(), num_particles=32, move=pa.random_walk(dense=True))
    state = chain.init(key, jax.tree.map(jnp.median, result.particles))
    metric = np.cov(jax.tree.leaves(result.particles))
    params = chain.init_params(state, inverse_mass_matrix=metric, step_size=1.0)
    trace = pa.run(key, chain, state, params, 4000, collect=("position",)).trace["position"]
    steps = 4000 / min(effective_sample_size(np.asarray(x)[None]) for x in trace.values())
    one = peers.particles("exchange rates", exchange_rates(), 100, "Bootstrap")
    each = min(seconds(one, seed)[0] for seed in range(5))
    print(f"particles: {steps:.0f} steps of {each:.3f} s a draw, so {1000 * steps * each:,.0f} s")


def nuts() -> None:
    """Time NumPyro on the non-centred path, with enough steps for about 1,000 effective draws."""
    import numpyro
    from numpyro.distributions import Normal
    from numpyro.infer import MCMC, NUTS

    def model(y: np.ndarray) -> None:
        mean, rho, scale = (numpyro.sample(name, law) for name, law in _priors().items())
        z = scale * numpyro.sample("z", Normal().expand(y.shape))
        z = z.at[0].divide(jnp.sqrt(1 - rho**2))
        path = jax.lax.scan(lambda x, kick: (rho * x + kick,) * 2, 0.0, z)[1]
        numpyro.sample("y", Normal(0, jnp.exp((mean + path) / 2)), obs=y)

    start = time.perf_counter()
    sampler = MCMC(NUTS(model), num_warmup=1000, num_samples=12_000, progress_bar=False)
    sampler.run(jax.random.key(0), returns())
    draws = jax.device_get(sampler.get_samples(group_by_chain=True))
    elapsed = time.perf_counter() - start
    worth = min(numpyro.diagnostics.effective_sample_size(draws[name]) for name in _priors())
    means = {name: round(float(draws[name].mean()), 3) for name in _priors()}
    print(f"NUTS: {elapsed:.1f} s for {worth:.0f} effective draws, with means {means}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["accuracy", "same_work", "length", "infer", "nuts"])
    parser.add_argument("--seeds", type=int, default=40)
    options = parser.parse_args()
    accuracy(options.seeds) if options.part == "accuracy" else globals()[options.part]()
