"""The six-dimensional Gaussian experiment of Neal's "Annealed importance sampling"."""

import argparse
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.stats import norm

import probjax_ais as pa

LOG_EVIDENCE = 3 * np.log(2 * np.pi * 0.01)
SCHEDULE = np.concatenate([0.00025 * np.arange(1, 40), 0.01 * 100 ** (np.arange(161) / 160)])


def annealer(num_cycles: int) -> tuple[Any, Any]:
    """Return the kernel and its params: cycles of one Metropolis update at each of three scales."""
    path = pa.geometric_path(
        lambda x: norm.logpdf(x).sum(), lambda x: -jnp.sum((x - 1) ** 2) / 0.02
    )
    kernel = pa.ais(path=path, move=pa.cycle(*[pa.random_walk()] * 3), num_mcmc_steps=num_cycles)
    state = kernel.init(jax.random.key(0), jnp.zeros((1, 6)))
    return kernel, kernel.init_params(state, parts=[{"step_size": s} for s in (0.05, 0.15, 0.5)])


def experiment(key: jax.Array, num_runs: int) -> dict[str, Any]:
    """Return the estimate of log Z, its error, the weights' variance and a posterior mean."""
    kernel, params = annealer(10)
    draw_key, key = jax.random.split(key)
    state = kernel.init(key, jax.random.normal(draw_key, (num_runs, 6)))
    result = pa.run(key, kernel, state, params, len(SCHEDULE), args=(SCHEDULE,))
    return {
        "log Z": result.log_evidence,
        "standard error": result.log_evidence_stderr,
        "weight variance": jnp.var(num_runs * jnp.exp(result.state.log_weights)),
        "mean": pa.expectation(result.state, lambda x: x[0]),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=20_000)
    for name, value in experiment(jax.random.key(0), parser.parse_args().runs).items():
        print(f"{name}: {value:.4f}")
    print(f"exact log Z: {LOG_EVIDENCE:.4f}")


if __name__ == "__main__":
    main()
