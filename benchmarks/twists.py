"""Do all twists lead to one answer, and how far is that from the truth on a grid of times?"""

import jax
import numpy as np

import probjax_ais as pa
from benchmarks import mixture_prior as prior

SCHEDULE, SIZE, NUM_STEPS, NUM_SEEDS = pa.VPNoiseSchedule(), 2, 50, 30
POPULATIONS = 256, 4096, 65_536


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
                result = pa.run(key, sampler, sampler.init(key, size), None, NUM_STEPS)
                estimate = pa.expectation(result.state, lambda x: x[0])
                errors.append([result.log_evidence - SIZE * log_evidence, estimate - mean])
            cells.append("{:.3f}, {:.4f}".format(*np.sqrt(np.mean(np.square(errors), axis=0))))
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


def grid_error(error: float) -> None:
    """Print the exact errors in one coordinate's log Z and posterior mean."""
    counts, likelihood = (20, 50, 200, 1000), prior.reading(error)
    truth = np.array(prior.answer(*prior.true_law(), likelihood))
    grids = {"schedule.times": SCHEDULE.times, "linspace": lambda n: np.linspace(1, 1e-3, n + 1)}
    print("\n| Grid | Variance | " + " | ".join(f"{count} steps" for count in counts) + " |")
    for name, grid in grids.items():
        for variance in ("posterior", "forward"):
            laws = (prior.sampled_law(SCHEDULE, grid(count), variance) for count in counts)
            gaps = (prior.answer(*law, likelihood) - truth for law in laws)
            cells = " | ".join("{:+.4f}, {:+.4f}".format(*gap) for gap in gaps)
            print(f"| {name} | {variance} | {cells} |", flush=True)


if __name__ == "__main__":
    grid_error(0.5)
    for reading_error in (1.0, 0.5, 0.05):
        convergence(reading_error)
