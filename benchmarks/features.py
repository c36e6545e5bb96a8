"""Every public feature, cold and warm, beside a peer or the bare cost of its evaluations.

The model is a robust regression, to which nothing was tuned.
"""

import argparse
import dataclasses
import io
import re
import tempfile
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import blackjax
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax.scipy.stats import norm
from jax.tree_util import Partial
from matplotlib import pyplot
from scipy import stats

import probjax_ais as pa
from benchmarks.series_features import SeriesBench
from benchmarks.timing import Job, interleave, seconds

KEY = jax.random.key(0)
NUM_STEPS = 10


def logprior(w: jax.Array) -> jax.Array:
    return norm.logpdf(w).sum()


def loglikelihood(data: Any, w: jax.Array) -> jax.Array:
    return jnp.sum(-2.5 * jnp.log1p((data[1] - data[0] @ w) ** 2 / 4) + np.log(3 / 8))


def joint(data: Any, w: jax.Array) -> jax.Array:
    return logprior(w) + loglikelihood(data, w)


def in_numpyro(x: Any, y: Any) -> None:
    w = numpyro.sample("w", dist.Normal().expand([x.shape[1]]))
    numpyro.sample("y", dist.StudentT(4, x @ w), obs=y)


def flat(w: jax.Array) -> float:
    return 0.0


def energy(data: Any, w: jax.Array, sign: jax.Array) -> jax.Array:
    return -loglikelihood(data, sign * w.astype(float)) / len(data[1]) * 10


def walk(key: jax.Array, w: jax.Array, target: Any) -> jax.Array:
    first, second = jax.random.split(key)
    proposal = w + 0.02 * jax.random.normal(first, w.shape)
    return jnp.where(-jax.random.exponential(second) < target(proposal) - target(w), proposal, w)


@partial(jax.jit, static_argnums=3)
def evaluate(data: Any, draws: jax.Array, num_rounds: int, with_gradient: bool) -> Any:
    def once(_: int, carry: Any) -> Any:
        fn = partial(loglikelihood, data)
        both = jax.value_and_grad(fn) if with_gradient else lambda w: (fn(w), w)
        values, slopes = jax.vmap(both)(carry[0])
        return carry[0] + 1e-9 * slopes, carry[1] + values

    return jax.lax.fori_loop(0, num_rounds, once, (draws, 0 * draws[:, 0]))


class Bench:
    """The jobs for data of one size. Each method that has no underscore returns a `Job`."""

    def __init__(self, num_rows: int, size: int, num_particles: int) -> None:
        rng = np.random.default_rng(0)
        x = rng.normal(size=(num_rows, size)).astype("f4")
        y = (x @ rng.normal(size=size) + rng.standard_t(4, num_rows)).astype("f4")
        self._data, self._size, self._count = jax.device_put((x, y)), size, num_particles
        self._draws = jnp.asarray(rng.normal(size=(num_particles, size)), float)
        self._draw = partial(jax.random.normal, shape=(size,))
        self._likelihood = Partial(loglikelihood, self._data)
        self._schedule = np.geomspace(0.1 / num_rows, 1, NUM_STEPS)
        self._annealer = pa.ais(logprior, self._likelihood, move=pa.mala())
        self._params = pa.MoveParams(jnp.array(num_rows**-0.5, float), jnp.ones(size))

    def _bare(self, call: Any, count: Any, with_gradient: bool = True, width: int = 512) -> Job:
        def floor(output: Any) -> Callable[[], Any]:
            rounds = round(float(count(output) if callable(count) else count) / width)
            return partial(evaluate, self._data, self._draws[:width], rounds, with_gradient)

        return Job(call, "bare gradients" if with_gradient else "bare values", floor)

    def _smc(self, move: Any, draws: Any = None, prior: Any = logprior, **options: Any) -> Any:
        kernel = pa.smc(prior, self._likelihood, move=move, num_mcmc_steps=2)
        state = kernel.init(KEY, self._draws if draws is None else draws)
        options |= {"args": (self._schedule,), "adaptor": kernel.default_adaptation()}
        return pa.run(KEY, kernel, state, kernel.init_params(state), NUM_STEPS, **options)

    def _move(self, move: Any, each: int, with_gradient: bool = False, *model: Any) -> Job:
        count = self._count * (1 + 2 * NUM_STEPS * each)
        return self._bare(partial(self._smc, move, *model, throw=False), count, with_gradient)

    @cached_property
    def _fitted(self) -> pa.Inference:
        return pa.infer(KEY, logprior, self._likelihood, self._draw)

    @cached_property
    def _ran(self) -> pa.Result:
        kernel = pa.smc(logprior, self._likelihood, move=pa.hmc(4), target_ess=0.5)
        state, options = kernel.init(KEY, self._draws), {"collect": ("temperature", "ess")}
        params, adaptor = kernel.init_params(state), kernel.default_adaptation()
        return pa.run(KEY, kernel, state, params, 100, adaptor=adaptor, **options)

    def hmc(self) -> Job:
        return self._move(pa.hmc(4), 4, True)

    def mala(self) -> Job:
        return self._move(pa.mala(), 1, True)

    def random_walk(self) -> Job:
        return self._move(pa.random_walk(), 1)

    def pcn(self) -> Job:
        return self._move(pa.pcn(), 1)

    def slice_sampler(self) -> Job:
        return self._move(pa.slice_sampler(), 6)

    def custom_move(self) -> Job:
        return self._move(pa.custom_move(walk), 2)

    def cycle(self) -> Job:
        return self._move(pa.cycle(pa.mala(), pa.hmc(2)), 3, True)

    def discrete_gibbs(self) -> Job:
        return self._move(pa.discrete_gibbs(2), self._size, False, self._draws > 0, flat)

    def discrete_metropolis(self) -> Job:
        return self._move(pa.discrete_metropolis(2), self._size, False, self._draws > 0, flat)

    def locally_balanced(self) -> Job:
        return self._move(pa.locally_balanced(2), self._size, False, self._draws > 0, flat)

    def from_blackjax(self) -> Job:
        return self._move(pa.interop.from_blackjax(blackjax.hmc, num_integration_steps=4), 4, True)

    def infer(self) -> Job:
        call = partial(pa.infer, KEY, logprior, self._likelihood, self._draw)
        return self._bare(call, lambda result: result.num_evaluations)

    def from_numpyro(self) -> Job:
        def call() -> pa.Inference:
            return pa.infer(KEY, *pa.interop.from_numpyro(in_numpyro, *self._data))

        return self._bare(call, lambda result: result.num_evaluations)

    def from_numpy(self) -> Job:
        x, y = (np.asarray(column, float) for column in self._data)
        model = pa.interop.from_numpy(
            lambda w: -2.5 * np.log1p((y - x @ w) ** 2 / 4).sum(), [stats.norm()] * self._size
        )
        call = partial(pa.infer, KEY, *model)
        return self._bare(call, lambda result: result.num_evaluations, False, 32)

    def noisy(self) -> Job:
        def estimate(key: jax.Array, w: jax.Array) -> jax.Array:
            return self._likelihood(w) + jax.random.normal(key) / 2 - 1 / 8

        call = partial(pa.infer, KEY, logprior, pa.noisy(estimate), self._draw)
        return self._bare(call, lambda result: result.num_evaluations, False, 32)

    def prior(self) -> Job:
        def call() -> pa.Result:
            logprior, _ = pa.prior(dist.Normal(jnp.zeros(self._size)))
            return self._smc(pa.hmc(4), None, logprior, throw=False)

        return self._bare(call, self._count * (1 + 8 * NUM_STEPS))

    def update(self) -> Job:
        revised = Partial(loglikelihood, (self._data[0], self._data[1].at[:5].add(2)))
        call = partial(pa.update, KEY, self._fitted, logprior, self._likelihood, revised)
        return self._bare(call, lambda new: new.num_evaluations - self._fitted.num_evaluations)

    def map_problems(self) -> Job:
        datasets = jax.tree.map(lambda x: jnp.stack([x] * 4), self._data)
        call = partial(pa.map_problems, KEY, logprior, loglikelihood, self._draw, datasets)
        return self._bare(call, lambda results: results.num_evaluations.sum())

    def optimize_schedule(self) -> Job:
        call = partial(pa.optimize_schedule, KEY, self._annealer, self._draw, self._params, 100)
        return self._bare(call, 256 * 100, width=256)

    def bidirectional_bounds(self) -> Job:
        ends = self._draws, self._ran.state.particles
        call = partial(pa.bidirectional_bounds, KEY, self._annealer, *ends, self._params)
        return self._bare(partial(call, self._schedule), 2 * self._count * (1 + NUM_STEPS))

    def terminal_chains(self) -> Job:
        state = self._annealer.init(KEY, self._ran.state.particles, 1.0)
        call = partial(pa.terminal_chains, KEY, self._annealer, state, self._params, 20, jnp.sin)
        return self._bare(call, 21 * self._count)

    def evidence_gradient(self) -> Job:
        model = lambda _, w: logprior(w), loglikelihood, lambda _, key: self._draw(key)
        call = partial(pa.evidence_gradient, KEY, self._ran, *model, self._data)
        return self._bare(call, self._count)

    def annealed_draws(self) -> Job:
        start = pa.Annealing.start(self._draws[0], num_steps=8)
        return self._bare(partial(pa.annealed_draws, KEY, Partial(joint, self._data), start), 9216)

    def tune_annealing(self) -> Job:
        start, target = pa.Annealing.start(self._draws[0], num_steps=8), Partial(joint, self._data)
        call = partial(pa.tune_annealing, KEY, target, start, num_iterations=100)
        return self._bare(call, 100 * 32 * 9, width=32)

    def certified_rerank(self) -> Job:
        def base(key: jax.Array, sign: jax.Array) -> jax.Array:
            return jax.random.bernoulli(key, 0.5, (self._size,))

        model = Partial(energy, self._data), jnp.array([1.0, -1.0]), base
        call = partial(
            pa.certified_rerank, KEY, *model, log_cardinality=0.0, move=pa.discrete_gibbs(2)
        )
        return self._bare(call, lambda found: 512 * self._size * found.num_temperatures, False)

    def score_guide(self) -> Job:
        schedule = pa.VPNoiseSchedule()

        def call() -> pa.Result:
            guide = pa.score_guide(Partial(joint, self._data), schedule, (self._size,))
            sampler = pa.diffusion_smc(guide, schedule.times(NUM_STEPS))
            return pa.run(KEY, sampler, sampler.init(KEY, 512), None, NUM_STEPS, throw=False)

        return Job(call)

    def check_invariance(self) -> Job:
        return Job(partial(pa.testing.check_invariance, KEY, pa.mala(), logprior, self._draw))

    def resampling(self) -> Job:
        logs = jnp.tile(self._draws[:, 0], self._size**2 // 4)
        peer = jax.jit(
            lambda logs: blackjax.smc.resampling.systematic(KEY, jax.nn.softmax(logs), len(logs))
        )
        call = partial(pa.resampling.systematic, KEY, logs, len(logs))
        return Job(call, "BlackJAX", lambda _: partial(peer, logs))

    def diagnostics(self) -> Job:
        state, logs = self._ran.state, self._draws[:, 0]
        return Job(
            lambda: (
                pa.population_diagnostics(state.particles, logs),
                pa.tail_diagnostics(logs),
                pa.expectation(state, jnp.square),
                pa.summarize_replicates(logs),
            )
        )

    def save_and_load(self) -> Job:
        result = self._ran

        def call() -> pa.Result:
            with tempfile.TemporaryDirectory() as folder:
                pa.save(folder, result)
                return pa.load(folder)

        return Job(call)

    def to_arviz(self) -> Job:
        model = pa.interop.from_numpyro(in_numpyro, *self._data)
        groups = dict.fromkeys(("log_likelihood", "prior", "posterior_predictive"), True)
        return Job(partial(pa.interop.to_arviz, pa.infer(KEY, *model), model, key=KEY, **groups))

    def plot(self) -> Job:
        def call(result: pa.Result = self._ran) -> None:
            pa.plot.stages(result).savefig(io.BytesIO())
            pyplot.close("all")

        return Job(call)

    def corner(self) -> Job:
        shown = dataclasses.replace(self._fitted, particles=self._fitted.particles[:, :10])

        def call(result: pa.Inference = shown) -> None:
            pa.plot.corner(result).savefig(io.BytesIO())
            pyplot.close("all")

        return Job(call)


def measure(job: Job) -> str:
    cold, output = seconds(job.call)
    calls = [job.call] if job.floor is None else [job.call, job.floor(output)]
    jax.block_until_ready(calls[-1]() if job.floor else None)
    times = np.median(interleave([lambda _, call=call: call() for call in calls], 1.0, 1)[0], 0)
    return f"{cold:.1f} | {times[0]:.2g} | " + (f"{times[0] / times[1]:.1f}" if job.floor else "")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("pattern", nargs="?", default="", help="selects features by name")
    pattern = parser.parse_args().pattern
    pairs = (Bench(50, 5, 512), Bench(2000, 30, 4096)), (SeriesBench(50), SeriesBench(1000))
    print(
        "| Feature | Beside | Small: cold, s | Warm, s | Ratio | Large: cold, s | Warm, s | Ratio |"
    )
    for name, benches in ((name, pair) for pair in pairs for name in vars(type(pair[0]))):
        if not name.startswith("_") and re.search(pattern, name):
            jobs = [getattr(bench, name)() for bench in benches]
            print(f"| `{name}` | {jobs[0].beside} | {' | '.join(map(measure, jobs))} |", flush=True)


if __name__ == "__main__":
    main()
