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


def three_random_walks(key: jax.Array, x: jax.Array, target: pa.Target) -> jax.Array:
    """Make one Metropolis update at each of three scales."""
    step_key, accept_key = jax.random.split(key)
    steps = jnp.array([[0.05], [0.15], [0.5]]) * jax.random.normal(step_key, (3, *x.shape))
    for step, slack in zip(steps, jax.random.exponential(accept_key, (3,)), strict=True):
        x = jnp.where(target(x + step) + slack > target(x), x + step, x)
    return x


def experiment(key: jax.Array, num_runs: int) -> dict[str, Any]:
    """Return the estimate of log Z, its error, the weights' variance and a posterior mean."""
    path = pa.geometric_path(
        lambda x: norm.logpdf(x).sum(), lambda x: -jnp.sum((x - 1) ** 2) / 0.02
    )
    kernel = pa.ais(path=path, move=pa.custom_move(three_random_walks), num_mcmc_steps=10)
    draw_key, key = jax.random.split(key)
    state = kernel.init(key, jax.random.normal(draw_key, (num_runs, 6)))
    result = pa.run(key, kernel, state, None, len(SCHEDULE), args=(SCHEDULE,))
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
