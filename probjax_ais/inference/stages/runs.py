"""Independent runs along a frozen route, in batches. Their mean weight is unbiased for Z."""

import dataclasses

import jax
from jax.typing import ArrayLike

from probjax_ais._jax import control
from probjax_ais._jax.arrays import as_float, is_host, xp
from probjax_ais._jax.control import keeping_dtypes, select, when
from probjax_ais.core.compilation import compiled
from probjax_ais.core.pytrees import PyTree
from probjax_ais.core.status import Status, first_failure, or_else, unless_zero
from probjax_ais.inference.paths import Origin
from probjax_ais.inference.policy import Goal, Stage
from probjax_ais.inference.problem import Problem
from probjax_ais.inference.route import Ends, Health, Route, Runs
from probjax_ais.inference.state import Estimation
from probjax_ais.population import particles as population
from probjax_ais.population import weights
from probjax_ais.population.noise import Noise, fork
from probjax_ais.population.resampling import systematic
from probjax_ais.references.fitted import pruned
from probjax_ais.tempering.samplers import ais
from probjax_ais.tempering.scheduled import tolerating_idle_moves
from probjax_ais.tempering.state import SamplerState

# A reference's far tails may overflow a sound likelihood. More NaN than this is the model's.
_MAX_NAN_SHARE_OF_REFERENCE = 0.02
# A model that fails on more of its prior than this is more likely wrong than hard.
_MAX_NAN_SHARE_OF_PRIOR = 0.9


def send(
    key: jax.Array, problem: Problem, goal: Goal, state: Estimation, limit: jax.Array
) -> Estimation:
    """Send the round's batches that the budget allows, but pause once past `limit` evaluations."""
    is_over, left = state.is_at(Stage.DONE), goal.budget - state.spent
    route = select(is_over | state.is_sending, state.route, state.route.within(problem, left))
    cost = route.cost(problem)
    count = xp.minimum(as_float(state.num_batches), left // cost)
    count = xp.where(is_over, 0, xp.maximum(count, 0))
    fresh = Runs.none(problem, len(state.runs.draws[1]))
    runs = select(state.is_sending | is_over, state.runs, fresh)
    affordable = xp.maximum((limit - state.spent) // cost, as_float(runs.weights.num_batches)) + 1
    for_now = xp.fmin(count, affordable).astype(xp.int32)

    if is_host() and route.num_steps > 0:
        problem = problem.with_metric_of(route.source)
    is_light = problem.is_light(state.spent + count * cost, route.source)
    problem = dataclasses.replace(
        state.findings.applied_to(problem), nan_limit=_nan_limit(problem, state)
    )
    runs = (_add_batches if is_light else _add_compiled)(key, problem, pruned(route), for_now, runs)

    is_sending = (runs.weights.num_batches < count) & (runs.health.status == Status.OK)
    sent = cost * as_float(runs.weights.num_batches)
    return state._replace(
        route=route,
        runs=runs,
        is_sending=is_sending,
        num_batches=xp.where(is_over, state.num_batches, count.astype(xp.int32)),
        spent=state.spent + xp.where(is_over | is_sending, 0, sent),
    )


def _nan_limit(problem: Problem, state: Estimation) -> jax.Array:
    """Return the share of a batch's fresh draws that may be NaN."""
    if problem.tolerates_nan:
        # The answer must then come from a reference, which shows what is near.
        of_prior = xp.where(state.is_at(Stage.FINAL), 0, _MAX_NAN_SHARE_OF_PRIOR)
    else:
        of_prior = xp.zeros(())
    of_reference = _MAX_NAN_SHARE_OF_REFERENCE / xp.where(state.findings.nan_share > 0, 2, 1)
    limit = xp.where(state.route.source.origin == Origin.PRIOR, of_prior, of_reference)
    return as_float(xp.where(problem.reject_nan, 1, limit))


def _add_batches(
    key: jax.Array, problem: Problem, route: Route, num_batches: jax.Array, runs: Runs
) -> Runs:
    def is_open(runs: Runs) -> jax.Array:
        return (runs.weights.num_batches < num_batches) & (runs.health.status == Status.OK)

    def add_batch(runs: Runs) -> Runs:
        draw_key, move_key, pick_key = (
            fork(fork(key, runs.weights.num_batches), index) for index in range(3)
        )
        draws, outcome = problem.draw(draw_key, route.source), (runs.kept, runs.health)
        # Under vmap, a member that has finished must not keep the others waiting.
        own = route._replace(num_steps=xp.where(is_open(runs), route.num_steps, 0))
        anneals = own.num_steps > 0
        outcome = when(~anneals, lambda _: _weigh(move_key, problem, own, draws), outcome)
        outcome = when(anneals, lambda _: _anneal(move_key, problem, own, draws), outcome)
        return _add(pick_key, problem, runs, *outcome, anneals)

    return control.while_loop(is_open, keeping_dtypes(add_batch), runs)


_add_compiled = compiled(_add_batches)


def _weigh(
    key: jax.Array, problem: Problem, route: Route, draws: SamplerState
) -> tuple[Ends, Health]:
    sampler = problem.sampler(ais, route.source, num_mcmc_steps=0)
    state = _screen(problem, sampler.refresh(draws))
    return _read(problem, sampler.reweight(state, as_float(1)), xp.nan)


def _anneal(
    key: jax.Array, problem: Problem, route: Route, draws: SamplerState
) -> tuple[Ends, Health]:
    sampler = tolerating_idle_moves(problem.sampler(ais, route.source))

    def is_open(carry: tuple[jax.Array, SamplerState, jax.Array]) -> jax.Array:
        return (carry[0] < route.num_steps) & (carry[1].status == Status.OK)

    def step(carry: tuple[jax.Array, SamplerState, jax.Array]) -> PyTree:
        index, state, _ = carry
        temperature, params = route.schedule.at(route.num_steps, index + 1)
        state, info = sampler.step(fork(key, index), state, params, temperature)
        return index + 1, state, as_float(info.acceptance_rate)

    first = xp.int32(0), _screen(problem, sampler.refresh(draws)), as_float(xp.nan)
    _, state, acceptance_rate = control.while_loop(is_open, step, first)
    return _read(problem, state, acceptance_rate)


def _screen(problem: Problem, state: SamplerState) -> SamplerState:
    """Fail if fresh draws, just evaluated, meet NaN that the user did not allow."""
    assert state.cache is not None
    is_nan = xp.isnan(state.cache.evaluation.values[0] + state.cache.evaluation.values[1])
    fails = xp.mean(is_nan) > problem.nan_limit
    return state._replace(
        status=or_else(state.status, first_failure({Status.INVALID_DENSITY: fails})),
        bookkeeping=state.bookkeeping._replace(
            offender=population.take(state.particles, xp.argmax(is_nan))
        ),
    )


def _read(problem: Problem, state: SamplerState, acceptance_rate: ArrayLike) -> tuple[Ends, Health]:
    assert state.cache is not None
    values, log_weights = state.cache.evaluation.values, state.raw_log_weights
    ends = Ends(state.particles, log_weights, values[1], values[-1], problem.pool_of(state))
    status, offender = unless_zero(state.status), state.bookkeeping.offender
    return ends, Health(status, offender, state.nan_share, as_float(acceptance_rate))


def _add(
    key: jax.Array, problem: Problem, runs: Runs, ends: Ends, health: Health, annealed: jax.Array
) -> Runs:
    moments, share = runs.weights.add(ends.log_weights)
    draws = when(problem.has_likelihood, lambda old: _redraw(key, old, ends, share), runs.draws)
    live = weights.is_live(ends.log_weights)
    replaces = live & (~annealed | (ends.loglikelihoods > runs.kept.loglikelihoods))
    kept = population.where(replaces, ends._replace(pool=None), runs.kept._replace(pool=None))
    kept = kept._replace(pool=select(replaces, ends.pool, runs.kept.pool))
    before = runs.health.nan_share
    nan_share = before + (health.nan_share - before) * len(live) / moments.num_runs
    num_live = runs.num_live + xp.sum(live, dtype=float)
    return Runs(moments, draws, kept, num_live, health._replace(nan_share=nan_share))


def _redraw(key: jax.Array, draws: PyTree, ends: Ends, share: jax.Array) -> PyTree:
    """Replace each of the equally weighted `draws`, with chance `share`, by one of `ends`."""
    count = population.count(draws)
    uniforms = Noise.of(key, count + 1).uniform(share.dtype)
    # Rotated, every place is as likely as any other to get a given particle.
    places = (xp.arange(count) + (count * uniforms[0]).astype(xp.int32)) % count
    chosen = population.take(systematic(key, ends.log_weights, count), places)
    new = population.take((ends.particles, ends.loglikelihoods), chosen)
    return population.where(uniforms[1:] <= share, new, draws)
