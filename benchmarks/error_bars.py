"""Do the error bars of `smc`, `ais` and `diffusion_smc` cover, and do bad runs get a status?"""

import argparse
import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.stats import norm
from scipy import special, stats

import probjax_ais as pa
from benchmarks import mixture_prior, models
from benchmarks.models import Model

# Maps a key to the result of a run, and the exact log Z.
type Trial = Callable[[jax.Array], tuple[pa.Result, Any]]
VP = pa.VPNoiseSchedule()


def narrow(size: int, scale: float) -> Model:
    """From N(0, 1) to N(1, scale) in each coordinate."""

    def ratio(x: jax.Array) -> jax.Array:
        return jnp.sum(norm.logpdf(x, 1.0, scale) - norm.logpdf(x))

    return models.with_normal_prior(np.ones(size), ratio, scale, 0.0)


def two_modes(size: int = 4) -> Model:
    def ratio(x: jax.Array) -> jax.Array:
        parts = norm.logpdf(x, -3.0, 0.4).sum(), norm.logpdf(x, 3.0, 0.6).sum()
        return jnp.logaddexp(*parts) - np.log(2) - norm.logpdf(x, 0.0, 3.0).sum()

    return models.with_normal_prior(np.full(size, 3.0), ratio, 0.3, 0.0)


def poisson_rates(size: int = 3) -> Model:
    """Exp(1) priors, and a term for each of 12 rows of counts."""
    counts = np.random.default_rng(0).poisson(np.geomspace(0.2, 4, size), (12, size))
    totals = counts.sum(axis=0) + 1
    exact = np.sum(special.gammaln(totals) - totals * np.log(13))
    return Model(
        lambda x: jnp.where(x > 0, -x, -jnp.inf).sum(),
        lambda x: jnp.sum(counts * jnp.log(x) - x, axis=1),
        lambda key, n: jax.random.exponential(key, (n, size)),
        0.2,
        exact,
    )


def spins(size: int = 32, coupling: float = 1.0) -> Model:
    """An open Ising chain."""
    return Model(
        lambda x: 0.0,
        lambda x: coupling * jnp.sum(jnp.where(x[1:] == x[:-1], 1.0, -1.0)),
        lambda key, n: jax.random.randint(key, (n, size), 0, 2),
        1.0,
        (size - 1) * np.log(np.cosh(coupling)),
    )


def tempered(
    model: Model, size: int, move: Any, schedule: Any = None, sampler: Any = pa.smc, **options: Any
) -> Trial:
    """Adaptive at ESS 0.5 unless there is a schedule, with the default adaptation."""
    if schedule is None:
        options.setdefault("target_ess", 0.5)
    kernel = sampler(*model[:2], move=move, **options)
    args, start = ((), 0.0) if schedule is None else ((schedule,), 0 * schedule[0])

    def trial(key: jax.Array) -> tuple[pa.Result, Any]:
        draw_key, key = jax.random.split(key)
        state = kernel.init(key, model.sample_prior(draw_key, size), start)
        overrides = {"step_size": model.step_size} if sampler is pa.ais else {}
        params, adaptor = kernel.init_params(state, **overrides), kernel.default_adaptation()
        num_steps = 1000 if schedule is None else len(schedule)
        result = pa.run(key, kernel, state, params, num_steps, args=args, adaptor=adaptor)
        return result, model.log_evidence

    return trial


def diffused(guide: Any, size: int, exact: float, num_steps: int = 50) -> Trial:
    kernel = pa.diffusion_smc(guide, VP.times(num_steps))
    return lambda key: (pa.run(key, kernel, kernel.init(key, size), None, num_steps), exact)


def mixture(twist: str, dimension: int, error: float, size: int) -> Trial:
    law = mixture_prior.sampled_law(VP, VP.times(50))
    exact, _ = mixture_prior.answer(*law, mixture_prior.reading(error))
    return diffused(mixture_prior.guides(VP, dimension, error)[twist], size, dimension * exact)


def far_reading(dimension: int, size: int) -> Trial:
    model = pa.neural.DiffusionModel(lambda _, x, t: VP.scales(t)[1] * x, VP, (dimension,))
    guide = pa.neural.diffusion_guide(model, lambda x: norm.logpdf(3.0, x, 0.1).sum())
    return diffused(guide, size, dimension * stats.norm.logpdf(3, 0, 1.01**0.5))


def laplace() -> Trial:
    guide = pa.score_guide(lambda x: -jnp.abs(x).sum(), VP, (2,), num_inner=8, num_warmup_rounds=10)
    return diffused(guide, 256, np.log(4), 20)


def even(count: int) -> np.ndarray:
    return np.linspace(0, 1, count + 1)[1:]


def cases() -> Iterator[tuple[str, Callable[[], Trial]]]:
    """From the second in 50 dimensions on, they are starved of particles, steps or moves."""
    hmc, walk, schemes = pa.hmc(4), pa.random_walk(), pa.resampling
    gaussian, rates, schools = narrow(10, 0.2), poisson_rates(), models.eight_schools()
    case = partial(partial, tempered)
    yield "Gaussian 10, HMC, 512", case(gaussian, 512, hmc)
    yield "Gaussian 10, HMC, 128", case(gaussian, 128, hmc)
    yield (
        "Gaussian 10, walk, multinomial",
        case(gaussian, 512, walk, resampling=schemes.multinomial),
    )
    yield "Gaussian 10, 10 walks, 1,024", case(gaussian, 1024, walk, num_mcmc_steps=10)
    yield "Gaussian 10, waste-free 32", case(gaussian, 4096, pa.mala(), waste_free=32)
    yield "Eight schools, residual", case(schools, 512, hmc, resampling=schemes.residual)
    yield "Two modes, stratified", case(two_modes(), 512, hmc, resampling=schemes.stratified)
    yield "Rates, threshold 0.5", case(rates, 256, walk, even(30) ** 2, resampling_threshold=0.5)
    yield "Rates, data tempering", case(rates, 512, walk, np.tril(np.ones((12, 12))))
    yield "Rates, waste-free 4", case(rates, 1024, walk, waste_free=4)
    yield "Ising chain, Gibbs", case(spins(), 128, pa.discrete_gibbs(2))
    yield "AIS, rates", case(rates, 256, pa.mala(), even(100) ** 2, pa.ais)
    yield "AIS, Gaussian 10, 100 steps", case(gaussian, 512, hmc, even(100) ** 2, pa.ais)
    yield "Diffusion, mixture 2", partial(mixture, "default", 2, 0.5, 256)
    yield "Diffusion, sharp mixture 2", partial(mixture, "default", 2, 0.05, 1024)
    yield "Diffusion, 3 sd out in 2", partial(far_reading, 2, 1024)
    yield "Diffusion, 3 sd out in 20", partial(far_reading, 20, 1024)
    yield "Diffusion, score_guide", laplace
    yield "Gaussian 50, walk, 1,024", case(narrow(50, 0.2), 1024, walk)
    yield "Gaussian 50, 10 walks", case(narrow(50, 0.2), 1024, walk, num_mcmc_steps=10)
    yield "Gaussian 20, 10 walks", case(narrow(20, 0.2), 512, walk, num_mcmc_steps=10)
    yield "Gaussian 10, 2 walks", case(gaussian, 512, walk, num_mcmc_steps=2)
    yield "Gaussian 20, waste-free 16", case(narrow(20, 0.2), 2048, walk, waste_free=16)
    yield "Gaussian 20 of sd 0.01, 10 steps", case(narrow(20, 0.01), 1024, hmc, even(10))
    yield "AIS, Gaussian 10, 8 steps", case(gaussian, 512, hmc, even(8) ** 2, pa.ais)
    yield "AIS, Gaussian 10, 4 steps", case(gaussian, 512, hmc, even(4) ** 2, pa.ais)
    yield "Diffusion, unsoftened", partial(mixture, "plug-in", 2, 0.05, 256)
    yield "Diffusion, no twist", partial(mixture, "absent", 2, 0.05, 1024)


def report(name: str, trial: Trial, seeds: range) -> None:
    """Print one line of the table."""

    @jax.jit
    def measure(seed: int) -> Any:
        result, exact = trial(jax.random.key(seed))
        state = result.state
        return state.log_evidence - exact, state.log_evidence_stderr, result.status

    errors, stderrs, statuses = np.array([measure(seed) for seed in seeds]).T
    is_ok = statuses == pa.Status.OK
    covered = f"{np.mean((abs(errors) < 2 * stderrs)[is_ok]):.0%}" if is_ok.any() else ""
    is_wrong = is_ok & (abs(errors) > np.maximum(1, 3 * stderrs))
    print(
        f"| {name} | {len(seeds)} | {np.sqrt(np.mean(errors**2)):.3f} | {np.median(stderrs):.3f} "
        f"| {covered} | {np.sum(~is_ok)} | {is_wrong.sum()} |",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="run only cases that match")
    parser.add_argument("--seeds", type=int, default=200)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    options = parser.parse_args()
    print("| Case | Runs | Error | Error bar | Coverage | With a status | Wrong and OK |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    for name, make_trial in cases():
        if re.search(options.pattern, name):
            report(name, make_trial(), range(options.first, options.first + options.seeds))


if __name__ == "__main__":
    main()
