"""How time and memory grow with the cap, replicates, steps, particles, leaves and data."""

import argparse
import re
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.stats import norm
from jax.tree_util import Partial

import probjax_ais as pa
from benchmarks import models
from benchmarks.timing import compile_cold, interleave

Job = Callable[[jax.Array], Any]
MODEL = models.gaussian(2)


def solve(kernel: Any, draw: Job, num_steps: int, start: Any = 0.0, **options: Any) -> Job:
    """Return a job that draws particles and runs the kernel with its default adaptation."""

    def job(key: jax.Array) -> Any:
        draw_key, key = jax.random.split(key)
        state = kernel.init(key, draw(draw_key), start)
        params, adaptor = kernel.init_params(state), kernel.default_adaptation()
        return pa.run(key, kernel, state, params, num_steps, adaptor=adaptor, **options)

    return job


def replicated(job: Job, count: int = 32) -> Job:
    """Return `count` copies of a job, under `vmap`."""
    return lambda key: jax.vmap(job)(jax.random.split(key, count))


def adaptive(num_particles: int = 4096, cap: int = 10) -> Job:
    """Adaptive SMC on the two-dimensional Gaussian."""
    kernel = pa.smc(*MODEL[:2], move=pa.hmc(4), num_mcmc_steps=10, target_ess=0.7)
    return solve(kernel, lambda key: MODEL.sample_prior(key, num_particles), cap, collect="ess")


def annealed(num_steps: int) -> Job:
    """AIS with 256 runs and a trace."""
    schedule = np.linspace(0, 1, num_steps + 1)[1:]
    kernel = pa.ais(*MODEL[:2], move=pa.mala())
    draw = partial(MODEL.sample_prior, n=256)
    return solve(kernel, draw, num_steps, args=(schedule,), collect="ess")


def many_leaves(count: int) -> Job:
    """Adaptive SMC on a dict of scalars."""

    def logdensity(mean: float, x: dict[str, jax.Array]) -> jax.Array:
        return sum(norm.logpdf(value, mean) for value in x.values())

    model = partial(logdensity, 0.0), partial(logdensity, 1.0)
    kernel = pa.smc(*model, move=pa.hmc(4), num_mcmc_steps=10, target_ess=0.5)
    return solve(kernel, lambda key: dict(enumerate(jax.random.normal(key, (count, 2048)))), 100)


def large_data(size: int, by_observation: bool) -> Job:
    """As many observations as particles, in batches of 256: one step of one move."""
    data = np.random.default_rng(0).normal(size=size)
    likelihood = Partial(lambda y, x: norm.logpdf(y, x, size**0.5), data)
    kernel = pa.smc(
        norm.logpdf, likelihood, move=pa.mala(), num_mcmc_steps=1, target_ess=0.5, batch_size=256
    )
    start = jnp.zeros(size) if by_observation else 0.0
    return solve(kernel, lambda key: jax.random.normal(key, (size,)), 10, start)


JOBS = {
    "cap 10": adaptive,
    "cap 100,000": partial(adaptive, cap=100_000),
    "cap 10, 32 replicates": lambda: replicated(adaptive()),
    "cap 100,000, 32 replicates": lambda: replicated(adaptive(cap=100_000)),
    "1,000 AIS steps, 32 replicates": lambda: replicated(annealed(1000)),
    "10,000 AIS steps, 32 replicates": lambda: replicated(annealed(10_000)),
    "1e5 particles": partial(adaptive, 100_000),
    "1e6 particles": partial(adaptive, 1_000_000),
    "1e7 particles": partial(adaptive, 10_000_000),
    "3 leaves": partial(many_leaves, 3),
    "30 leaves": partial(many_leaves, 30),
    "1e5 particles and observations": partial(large_data, 100_000, False),
    "2e4 particles and observations, data tempering": partial(large_data, 20_000, True),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="run only jobs that match")
    pattern, key = parser.parse_args().pattern, jax.random.key(0)
    print("| Job | Steps | Compile, s | Run, s | Memory, MB |\n|---|--:|--:|--:|--:|")
    for name in filter(partial(re.search, pattern), JOBS):
        program, compile_seconds, num_bytes = compile_cold(JOBS[name](), key)
        times, outputs = interleave([lambda _, p=program: p(key)], budget=1.0, min_rounds=1)
        result = outputs[0][0]
        if np.any(result.status != pa.Status.OK):
            raise RuntimeError(f"{name} ended with status {result.status}.")
        print(
            f"| {name} | {np.max(result.num_steps_taken)} | {compile_seconds:.1f} "
            f"| {np.median(times):.3g} | {num_bytes / 1e6:.3g} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
