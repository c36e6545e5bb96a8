"""Do all twists lead to one answer, and how far is that from the truth on a grid of times?"""

from typing import Any

import jax
import numpy as np
from jax.scipy.stats import norm
from jax.tree_util import Partial

import probjax_ais as pa
from benchmarks import mixture_prior as prior

SCHEDULE, SIZE, NUM_STEPS, NUM_SEEDS = pa.VPNoiseSchedule(), 2, 50, 30
POPULATIONS = 256, 4096, 65_536
STEPS = {"default": {}, "multistep=False": {"multistep": False}, "forward": {"variance": "forward"}}


def convergence(error: float) -> None:
    """Print the root mean squared errors of log Z and of the posterior mean."""
    times = SCHEDULE.times(NUM_STEPS)
    log_evidence, mean = prior.answer(*prior.sampled_law(SCHEDULE, times), prior.reading(error))
    print(
        f"\n| Twist, for a reading error of {error} | " + " | ".join(map(str, POPULATIONS)) + " |"
    )
    for name, guide in prior.guides(SCHEDULE, SIZE, error).items():
        sampler, cells = pa.diffusion_smc(guide, times), []
        for size in POPULATIONS:
            errors = []
            for key in map(jax.random.key, range(NUM_SEEDS)):
                start = sampler.init(key, size)
                state = pa.run(key, sampler, start, None, NUM_STEPS, throw=False).state
                estimate = pa.expectation(state, lambda x: x[0])
                errors.append([state.log_evidence - SIZE * log_evidence, estimate - mean])
            cells.append("{:.3f}, {:.4f}".format(*np.sqrt(np.mean(np.square(errors), axis=0))))
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


def grid_error(error: float) -> None:
    """Print the exact errors in one coordinate's log Z and posterior mean."""
    counts, likelihood = (20, 50, 200, 1000), prior.reading(error)
    truth = np.array(prior.answer(*prior.true_law(), likelihood))
    grids = {"schedule.times": SCHEDULE.times, "linspace": lambda n: np.linspace(1, 1e-3, n + 1)}
    print("\n| Grid | Step | " + " | ".join(f"{count} steps" for count in counts) + " |")
    for name, grid in grids.items():
        for step, options in STEPS.items():
            laws = (prior.sampled_law(SCHEDULE, grid(count), **options) for count in counts)
            gaps = (prior.answer(*law, likelihood) - truth for law in laws)
            cells = " | ".join("{:+.4f}, {:+.4f}".format(*gap) for gap in gaps)
            print(f"| {name} | {step} | {cells} |", flush=True)


def tail_error() -> None:
    """Print the error of log Z for normal data, read 3 sd out to within 0.1 sd."""
    schedules = {"VP": SCHEDULE, "VE": pa.VENoiseSchedule()}
    schedules |= {name: getattr(pa.DiscreteNoiseSchedule, name)() for name in ("linear", "cosine")}
    scales, key = np.array([0.3, 1.0, 3.0]), jax.random.key(0)
    print("\n| Schedule | " + " | ".join(STEPS) + " |")
    for name, schedule in schedules.items():

        def denoise(scale: Any, x: jax.Array, t: Any, schedule: Any = schedule) -> jax.Array:
            signal, noise = schedule.scales(t)
            return signal * scale**2 * x / ((signal * scale) ** 2 + noise**2)

        cells = []
        for options in STEPS.values():
            model = pa.neural.DiffusionModel(denoise, schedule, (), "denoised", **options)
            errors = []
            for scale in scales:
                reading = Partial(lambda s, x: norm.logpdf(3.0, x / s, 0.1), scale)
                guide = pa.neural.diffusion_guide(model, reading)
                sampler = pa.diffusion_smc(guide, schedule.times(NUM_STEPS))
                result = pa.run(key, sampler, sampler.init(key, 2**17), scale, NUM_STEPS)
                errors.append(result.log_evidence - norm.logpdf(3.0, 0, 1.01**0.5))
            cells.append(", ".join(f"{error:+.2f}" for error in errors))
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    tail_error()
    grid_error(0.5)
    for reading_error in (1.0, 0.5, 0.05):
        convergence(reading_error)
