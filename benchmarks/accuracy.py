"""The error of log Z over many seeds, where the answer is known."""

import argparse
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import probjax_ais as pa
from benchmarks import models


def adaptive_errors(model: models.Model, dense: bool, num_seeds: int) -> np.ndarray:
    """Run adaptive SMC: 2,048 particles, target ESS 0.5, 5 HMC moves of 4 leapfrog steps."""
    kernel = pa.smc(*model[:2], move=pa.hmc(4, dense=dense), num_mcmc_steps=5, target_ess=0.5)

    def estimate(seed: int) -> Any:
        draw_key, key = jax.random.split(jax.random.key(seed))
        state = kernel.init(key, model.sample_prior(draw_key, 2048))
        adaptor = kernel.default_adaptation()
        return pa.run(key, kernel, state, kernel.init_params(state), 500, adaptor=adaptor)

    return np.array([estimate(seed).log_evidence for seed in range(num_seeds)]) - model.log_evidence


def report(name: str, make_model: Callable[[], models.Model], dense: bool, num_seeds: int) -> None:
    """Print one line of the table."""
    try:
        errors = adaptive_errors(make_model(), dense, num_seeds)
    except models.MissingData as error:
        print(f"Skipping {name}: {error}")
        return
    bias, stderr = pa.summarize_replicates(errors)
    print(
        f"| {name} | {'dense' if dense else 'diagonal'} | {num_seeds} "
        f"| {bias:+.3f} ± {stderr:.3f} | {jnp.sqrt(jnp.mean(errors**2)):.3f} |",
        flush=True,
    )


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    print("| Model | Metric | Seeds | Bias of log Z | Root mean squared error |")
    print("|---|---|--:|--:|--:|")
    for dense in (False, True):
        report("Gaussian, d = 32", lambda: models.gaussian(32), dense, 100)
        report("Gaussian, d = 32, correlation 0.9", lambda: models.gaussian(32, 0.9), dense, 100)
        report("Eight schools", models.eight_schools, dense, 100)
        report("Sonar", models.sonar, dense, 20)


if __name__ == "__main__":
    main()
