"""The calls whose files are kept here, in public names alone, so that every release can make them.

To store them in a new format, from the root of the release that writes it:

    PYTHONPATH=. python tests/stored/calls.py tests/stored/format_N
"""

import shutil
import sys
import tempfile
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.stats import norm
from jax.tree_util import Partial

import probjax_ais as pa
from probjax_ais.core import pacing
from tests.helpers import KEY, interrupted

DRAWS = np.random.default_rng(0).normal(size=(64, 2)).astype("f4")
READINGS = np.array([0.5, -1.0, 1.5], "f4")
SCHEDULE = np.linspace(0, 1, 9, dtype="f4")[1:]
# Of `infer`, whose two parameters are independent: a normal mean, and a rate with 30 events in 10.
LOG_Z = -np.log(2 * np.pi * 1.01) / 2 - 1 / 2.02 + np.log(np.arange(1, 31)).sum() - 31 * np.log(11)
SMALL_BUDGET = 3000
# Written out, since another version of JAX rounds `schedule.times(4)` otherwise.
TIMES = np.array([1.0, 0.7223325, 0.3046315, 0.03168643, 0.001], "f4")


def logprior(p):
    return norm.logpdf(p["mean"]) - p["rate"]


def loglikelihood(reading, p):
    return norm.logpdf(reading, p["mean"], 0.1) + 30 * jnp.log(p["rate"]) - 10 * p["rate"]


def sample_prior(key):
    first, second = jax.random.split(key)
    mean, rate = jax.random.normal(first), jax.random.exponential(second)
    return {"mean": mean, "none": jnp.zeros(0), "rate": rate}


def infer(reading=1.0, **options):
    sizes = {"num_particles": 64, "num_draws": 100, "tolerance": 0.01}
    options = {"support": {"rate": pa.support.positive()}, **sizes, **options}
    return pa.infer(KEY, logprior, Partial(loglikelihood, reading), sample_prior, **options)


def walk(scale):
    def move(key, x, target):
        first, second = jax.random.split(key)
        proposal = x + scale * jax.random.normal(first, x.shape)
        accepts = jnp.log(jax.random.uniform(second)) < target(proposal) - target(x)
        return jnp.where(accepts, proposal, x)

    return pa.custom_move(move)


WALK = walk(1.0)


def observe(reading, x):
    return norm.logpdf(reading, x)


def infer_narrow(**options):
    """Neither the prior nor `NEARBY` is normalised."""
    model = lambda x: norm.logpdf(x) + 1, lambda x: norm.logpdf(2.0, x, 0.02), jax.random.normal
    return pa.infer(KEY, *model, num_particles=64, **options)


NEARBY = pa.Reference(
    lambda x: norm.logpdf(x, 2.0, 0.05) + 3, lambda key: 2 + 0.05 * jax.random.normal(key)
)
OWN_PARTS = {"move": {"move": WALK}, "reference": {"move": pa.random_walk(), "reference": NEARBY}}


def store_own_parts(folder):
    for name, options in OWN_PARTS.items():
        result = infer_narrow(checkpoint=folder / f"own_{name}_finished", **options)
        pa.save(folder / f"own_{name}_result", result)


def map_problems(readings=READINGS, move=WALK, **options):
    options = {"num_particles": 64, "num_draws": 20, "chunk_size": 1, "move": move, **options}
    return pa.map_problems(KEY, norm.logpdf, observe, jax.random.normal, readings, **options)


def regression(readings):
    import numpyro
    import numpyro.distributions as dist

    mean = numpyro.sample("a", dist.Normal()) + numpyro.sample("b", dist.Normal())
    numpyro.sample("readings", dist.Normal(mean), obs=readings)


def run_blocks(readings=READINGS, schedule=SCHEDULE[:4], move=WALK, **options):
    """A NumPyro model, with a move of the user's beside the package's, on a fixed schedule."""
    model = pa.interop.from_numpyro(regression, readings)
    move = pa.blocks({"a": move, "b": pa.cycle(pa.random_walk(), pa.pcn())})
    kernel = pa.smc(model.logprior, model.loglikelihood, move=move, num_mcmc_steps=1)
    state = kernel.init(KEY, {"a": DRAWS[:, 0], "b": DRAWS[:, 1]})
    options = {"adaptor": kernel.default_adaptation(), "collect": ("move", "ess"), **options}
    params = kernel.init_params(state)
    return pa.run(KEY, kernel, state, params, len(schedule), args=(schedule,), **options)


def standard(x):
    return jnp.sum(norm.logpdf(x))


def run_diffusion(t_max=1.0, **options):
    schedule = pa.VPNoiseSchedule(t_max=t_max)
    guide = pa.score_guide(standard, schedule, (2,), num_components=4, num_warmup_rounds=2)
    kernel = pa.diffusion_smc(guide, TIMES)
    return pa.run(KEY, kernel, kernel.init(KEY, 32), None, 4, throw=False, **options)


def other_results():
    """What each of the other public functions returns."""
    kernel = pa.ais(standard, standard, move=pa.mala(dense=True))
    state = kernel.init(KEY, DRAWS)
    params = kernel.init_params(state, step_size=0.5)
    chain = pa.cycle(pa.mala(), WALK)(standard)
    start = chain.init(KEY, DRAWS[0])
    annealing = pa.Annealing.start(0.0, 2)
    ran = pa.run(KEY, kernel, state, params, 8, args=(SCHEDULE,))
    return {
        "step": kernel.step(KEY, kernel.refresh(state), params, 0.5),
        "chain": chain.step(KEY, start, chain.init_params(start)),
        "custom": WALK(standard).init(KEY, DRAWS[0]),
        "blocks": run_blocks(),
        "diffusion": run_diffusion(),
        "diffusion_info": pa.DiffusionInfo(*DRAWS[:3]),
        "bounds": pa.bidirectional_bounds(KEY, kernel, DRAWS, DRAWS / 2**0.5, params, SCHEDULE),
        "schedule": pa.OptimizedSchedule(SCHEDULE, DRAWS[0, 0], np.int32(0)),
        "terminal": pa.terminal_chains(KEY, kernel, ran.state, params, 2, jnp.sum),
        "population": pa.population_diagnostics(DRAWS),
        "replicates": pa.summarize_replicates(DRAWS[:, 0]),
        "tails": pa.tail_diagnostics(DRAWS[:, 0]),
        "draws": pa.annealed_draws(KEY, standard, annealing, num_particles=8),
        "tuned": pa.tune_annealing(KEY, standard, annealing, num_iterations=2),
        "comparison": pa.compare({"first": ran, "second": ran}),
        "reranking": pa.Reranking(*DRAWS[:11]),
        "invariance": pa.testing.InvarianceReport(0.5, 4.0, 0.9, 64),
        "settings": [pa.hmc(3), pa.slice_sampler(), pa.discrete_gibbs(2), pa.VENoiseSchedule()],
        "support": pa.support.periodic(),
        "big_endian": np.arange(3, dtype=">f4"),
    }


def store_all(folder):
    pa.save(folder / "other_results", other_results())
    store_own_parts(folder)
    with tempfile.TemporaryDirectory(suffix="[1]") as brackets:
        pa.save(brackets, {"draws": DRAWS})
        shutil.copytree(brackets, folder / "from_brackets")
    pa.save(folder / "infer_result", infer(checkpoint=folder / "infer_finished"))
    infer(checkpoint=folder / "infer_budget_spent", max_evaluations=SMALL_BUDGET, throw=False)
    with mock.patch.object(pacing, "_SECONDS_PER_STRETCH", 0):
        interrupted(run_blocks, 2, checkpoint=folder / "run_blocks")
        interrupted(run_diffusion, 2, checkpoint=folder / "run_diffusion")
        interrupted(map_problems, 2, checkpoint=folder / "map_problems")
        with tempfile.TemporaryDirectory() as whole:
            infer(checkpoint=whole, checkpoint_seconds=0)
            (last,) = Path(whole).glob("probjax_ais_*")
        num_saves = int(last.name.rpartition("_")[2])
        interrupted(infer, num_saves - 3, checkpoint=folder / "infer_from_reference")
    for path in folder.rglob("commit_success.txt"):  # Orbax notes this machine's paths there.
        path.write_text("")
    for path in folder.rglob("*.lock"):
        path.unlink()


if __name__ == "__main__":
    store_all(Path(sys.argv[1]))
