"""The accuracy of `score_guide`, alone and beside tempering at the same cost."""

import argparse
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.stats import norm

import probjax_ais as pa
from benchmarks import suite
from benchmarks.calibration import selected
from benchmarks.models import Model
from benchmarks.timing import seconds

SCHEDULE, BASE_SCALE = pa.VPNoiseSchedule(), 3.0


class Target(NamedTuple):
    """A density, its log Z, and its mass where the first coordinate is negative."""

    logdensity: Callable[[jax.Array], jax.Array]
    size: int
    log_evidence: float
    negative_mass: float


def mixture(shares: Any, means: np.ndarray, scales: Any) -> Target:
    shares, scales = (np.broadcast_to(values, len(means)) for values in (shares, scales))

    def logdensity(x: jax.Array) -> jax.Array:
        return jax.nn.logsumexp(np.log(shares) + norm.logpdf(x, means, scales[:, None]).sum(1))

    return Target(logdensity, means.shape[1], 0.0, float(shares @ norm.cdf(0, means[:, 0], scales)))


def two_modes(size: int, scales: Any = 0.5) -> Target:
    return mixture([0.1, 0.9], np.outer([-2.0, 2.0], np.ones(size)), scales)


def from_model(model: Model, negative_mass: float = np.nan) -> Target:
    size = len(model.sample_one(jax.random.key(0)))
    logdensity = lambda x: model.logprior(x) + model.loglikelihood(x)  # noqa: E731
    return Target(logdensity, size, model.log_evidence, negative_mass)


def bananas(x: jax.Array) -> jax.Array:
    return norm.logpdf(x[::2]).sum() + norm.logpdf(x[1::2], x[::2] ** 2, 0.3).sum()


def exponentials(x: jax.Array) -> jax.Array:
    return jnp.where(x.min() > 0, -x.sum(), -jnp.inf)


def cube(x: jax.Array) -> jax.Array:
    return jnp.where(jnp.all((x > -0.5) & (x < 1.5)), 0.0, -jnp.inf)


TARGETS: dict[str, Callable[[], Any]] = {
    "two modes, d = 2": partial(two_modes, 2),
    "two modes, d = 10": partial(two_modes, 10),
    "a narrow and a wide mode, d = 10": partial(two_modes, 10, [0.2, 1.0]),
    "eight modes, d = 20": lambda: mixture(
        1 / 8, np.random.default_rng(1).uniform(-5, 5, (8, 20)), 0.7
    ),
    "Neal's mixture": lambda: from_model(suite.neal_mixture(), 2 / 3),
    "cube, d = 10": lambda: Target(cube, 10, 10 * np.log(2), 0.25),
    "exponentials, d = 20": lambda: Target(exponentials, 20, 0.0, np.nan),
    "funnel": lambda: from_model(suite.funnel(), 0.5),
    "bananas, d = 6": lambda: Target(bananas, 6, 0.0, 0.5),
    "ionosphere": lambda: from_model(suite.ionosphere()),
    "many-well": lambda: from_model(suite.many_well()),
}


def diffuse(target: Target, size: int, num_steps: int, num_inner: int, key: jax.Array) -> pa.Result:
    guide = pa.score_guide(target.logdensity, SCHEDULE, (target.size,), num_inner=num_inner)
    sampler = pa.diffusion_smc(guide, jnp.linspace(1.0, 1e-3, num_steps + 1))
    return pa.run(key, sampler, sampler.init(key, size), None, num_steps, throw=False)


def temper(target: Target, size: int, key: jax.Array) -> pa.Result:
    def base(x: jax.Array) -> jax.Array:
        return norm.logpdf(x, 0, BASE_SCALE).sum()

    path = pa.geometric_path(base, target.logdensity)
    kernel = pa.smc(path=path, move=pa.hmc(4), num_mcmc_steps=5, target_ess=0.8)
    draw_key, key = jax.random.split(key)
    state = kernel.init(key, BASE_SCALE * jax.random.normal(draw_key, (size, target.size)))
    params, adaptor = kernel.init_params(state), kernel.default_adaptation()
    return pa.run(key, kernel, state, params, 500, adaptor=adaptor, throw=False)


def measure(sample: Any, target: Target, num_seeds: int) -> tuple[np.ndarray, ...]:
    """Return, for each seed: the errors in log Z and in the negative mass, steps and seconds."""
    program, rows = jax.jit(sample).lower(jax.random.key(0)).compile(), []
    for seed in range(num_seeds):
        elapsed, result = seconds(program, jax.random.key(seed))
        mass = pa.expectation(result.state, lambda x: x[0] < 0)
        # The raw estimate, since leaving out the runs with few particles would bias their mean.
        is_weak = result.status in (pa.Status.WEIGHTS_COLLAPSED, pa.Status.POOR_MIXING)
        error = float((result.state if is_weak else result).log_evidence) - target.log_evidence
        rows.append([error, mass - target.negative_mass, result.num_steps_taken, elapsed])
    return tuple(np.array(rows, float).T)


def goals(pattern: str, num_seeds: int) -> None:
    for name, target in selected(TARGETS, pattern or "^two|funnel"):
        size, num_steps, num_inner = (4096, 100, 255) if name == "funnel" else (4096, 50, 32)
        sample = partial(diffuse, target, size, num_steps, num_inner)
        errors, masses, _, elapsed = measure(sample, target, num_seeds)
        print(
            f"{name}: bias of log Z {errors.mean():+.3f} +- {errors.std() / num_seeds**0.5:.3f}, "
            f"error of a mass {_rms(masses):.4f} and at most {abs(masses).max():.4f}, "
            f"{elapsed.mean():.1f} s",
            flush=True,
        )
    target = Target(cube, 3, 3 * np.log(2), 0.25)
    ratios = np.exp(measure(partial(diffuse, target, 16, 10, 1), target, 200 * num_seeds)[0])
    stderr = ratios.std() / len(ratios) ** 0.5
    print(f"cube, d = 3, num_inner = 1: estimate over Z {ratios.mean():.4f} +- {stderr:.4f}")


def versus_tempering(pattern: str, num_seeds: int) -> None:
    print("| Target | Not OK | log Z | Mass | Seconds | Not OK | log Z | Mass | Seconds |")
    for name, target in selected(TARGETS, pattern):
        budget = 1024 * 50 * 32 + 60 * 16 * 21 * min(max(target.size, 8), 64)
        stages = measure(partial(temper, target, 4096), target, 2)[2].mean()
        size = int(budget / (20 * max(stages, 1)))  # A gradient counts as one evaluation.
        cells = []
        for sample in (partial(diffuse, target, 1024, 50, 32), partial(temper, target, size)):
            errors, masses, _, elapsed = measure(sample, target, num_seeds)
            is_ok = np.isfinite(errors)
            cells += [
                f"{np.sum(~is_ok)}",
                f"{_rms(errors[is_ok]):.3f}",
                f"{_rms(masses[is_ok]):.3f}",
            ]
            cells.append(f"{elapsed.mean():.2f}")
        print(f"| {name} | {' | '.join(cells).replace('nan', '')} |", flush=True)


def _rms(values: np.ndarray) -> float:
    return np.sqrt(np.mean(values**2)) if len(values) else np.nan


def main() -> None:
    studies = {"goals": goals, "tempering": versus_tempering}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", choices=studies)
    parser.add_argument("pattern", nargs="?", default="", help="selects targets")
    parser.add_argument("--seeds", type=int, default=20)
    options = parser.parse_args()
    studies[options.study](options.pattern, options.seeds)


if __name__ == "__main__":
    main()
