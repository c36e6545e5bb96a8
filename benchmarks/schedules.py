"""Optimised schedules against linear ones, and bidirectional bounds as a schedule grows."""

from typing import Any

import jax
import numpy as np

import probjax_ais as pa
from benchmarks import models, neal
from benchmarks.calibration import selected
from benchmarks.timing import seconds

NUM_RUNS = 1024


def compare(name: str, kernel: Any, params: Any, draw: Any, num_steps: int) -> None:
    """Print the variance of log w on each schedule, with the same moves."""
    pilot_key, draw_key, key = jax.random.split(jax.random.key(0), 3)
    arguments = pilot_key, kernel, draw, params, num_steps
    cold = seconds(pa.optimize_schedule, *arguments)[0]
    warm, found = seconds(pa.optimize_schedule, *arguments)
    state = kernel.init(key, jax.vmap(draw)(jax.random.split(draw_key, NUM_RUNS)))
    linear, optimised = (
        pa.run(
            key, kernel, state, params, num_steps, args=(schedule,), throw=False
        ).state.log_weights.var()
        for schedule in (np.linspace(0, 1, num_steps + 1)[1:], found.temperatures)
    )
    print(
        f"| {name} | {num_steps} | {linear:.2f} | {optimised:.2f} | {linear / optimised:.1f} "
        f"| {cold:.1f} | {warm:.2f} |",
        flush=True,
    )


def sandwich() -> None:
    """Bound Neal's Gaussian from both sides."""
    kernel, params = neal.annealer(10)
    draw_key, pilot_key, key = jax.random.split(jax.random.key(1), 3)
    first, second = jax.random.normal(draw_key, (2, NUM_RUNS, 6))
    print(f"\n| Steps | Lower | Upper (exact: {neal.LOG_EVIDENCE:.3f}) |\n|--:|--:|--:|")
    for num_steps in (20, 200, 2000):
        found = pa.optimize_schedule(pilot_key, kernel, draw_six, params, num_steps)
        b = pa.bidirectional_bounds(key, kernel, first, 1 + second / 10, params, found.temperatures)
        print(
            f"| {num_steps} | {b.lower:.3f} ± {b.lower_stderr:.3f} "
            f"| {b.upper:.3f} ± {b.upper_stderr:.3f} |"
        )


def draw_six(key: jax.Array) -> jax.Array:
    return jax.random.normal(key, (6,))


def main() -> None:
    print("| Model | Steps | Linear | Optimised | Ratio | Cold, s | Warm, s |\n|---|" + "--:|" * 6)
    for num_steps in (50, 200, 1000):
        compare("Neal's Gaussian", *neal.annealer(10), draw_six, num_steps)
    for name, model in selected({"sonar": models.sonar}, ""):
        kernel = pa.ais(model.logprior, model.loglikelihood, move=pa.hmc(8))
        state = kernel.init(jax.random.key(0), model.sample_prior(jax.random.key(0), 1))
        params = kernel.init_params(state, step_size=2 * model.step_size)
        for num_steps in (200, 1000):
            compare(name, kernel, params, model.sample_one, num_steps)
    sandwich()


if __name__ == "__main__":
    main()
