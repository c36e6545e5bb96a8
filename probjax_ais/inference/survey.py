"""The pilot: adaptive SMC that records a schedule, and then fills a pool."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp

from probjax_ais.core.pytrees import PyTree, pytree_dataclass
from probjax_ais.core.run import run
from probjax_ais.core.status import Status, first_failure, or_else
from probjax_ais.inference.autopilot import MAX_MOVES, Autopilot, AutopilotInfo
from probjax_ais.inference.bridge import Source
from probjax_ais.inference.problem import Problem
from probjax_ais.inference.schedule import Schedule
from probjax_ais.moves.sweep import Patience
from probjax_ais.references.pool import Pool
from probjax_ais.tempering.kernel import Sampler
from probjax_ais.tempering.samplers import smc
from probjax_ais.tempering.state import SamplerState

# The negative log of the ESS that each stage keeps, at the least effort.
_STAGE_LOSS = 0.45
_TARGET_CORRELATION = 0.75
_MAX_STAGES = 100_000


class Survey(NamedTuple):
    """A pilot under way, or finished. Its status is STEP_CAP if the budget ran out."""

    population: SamplerState
    params: PyTree
    adaptor_state: PyTree
    schedule: Schedule
    pool: Pool | None
    num_pooled: jax.Array
    num_moves: jax.Array
    num_evaluations: jax.Array
    status: jax.Array


class Outset(NamedTuple):
    """Where a pilot starts: draws of the path at `temperature`, of which only the `live` count."""

    particles: PyTree
    live: jax.Array
    temperature: jax.Array


def survey(
    key: jax.Array,
    problem: Problem,
    source: Source,
    outset: Outset,
    effort: jax.Array,
    budget: jax.Array,
) -> Survey:
    """Anneal to the posterior on the path from `source`, in `effort` times as many stages."""
    kernel = _Surveyor(problem, _sampler(problem, source, effort), budget)
    return run(key, kernel, kernel.init(key, outset), None, _MAX_STAGES).state


def first_params(problem: Problem, draws: PyTree) -> PyTree:
    """Return the move's params before any tuning."""
    sampler = _sampler(problem, problem.prior_source(), jnp.ones(()))
    return sampler.init_params(sampler.init(jax.random.key(0), draws))


def _sampler(problem: Problem, source: Source, effort: jax.Array) -> Sampler:
    sampler = problem.sampler(
        smc,
        source,
        target_ess=jnp.exp(-_STAGE_LOSS / effort**2),
        target_correlation=_TARGET_CORRELATION,
        num_mcmc_steps=MAX_MOVES,
    )
    return _Endless(**vars(sampler))


@pytree_dataclass
class _Endless(Sampler):
    """Goes on moving the particles once it is at the final temperature."""

    def is_done(self, state: SamplerState) -> None:
        return None


@pytree_dataclass
class _Surveyor:
    problem: Problem
    sampler: Sampler
    budget: jax.Array

    def init(self, key: jax.Array, outset: Outset) -> Survey:
        draws, live, temperature = outset
        population = self.sampler.refresh(self.sampler.init(key, draws, temperature))
        log_weights = jnp.where(live, -jnp.log(jnp.sum(live, dtype=float)), -jnp.inf)
        population = population._replace(log_weights=log_weights)
        params, adaptor = self.sampler.init_params(population), self.sampler.default_adaptation()
        adaptor_state = adaptor.init(population, params)
        if isinstance(self.problem.move, Autopilot):
            no_info = AutopilotInfo(*jnp.full(2, jnp.nan))
            _, params = adaptor.update(adaptor_state, population, params, no_info)
        pool = self.problem.blank_pool()
        spent, zero = jnp.asarray(self.problem.num_particles, float), jnp.zeros((), float)
        schedule, status = Schedule.empty(params), self._status(population, params, spent)
        return Survey(
            population, params, adaptor_state, schedule, pool, jnp.int32(0), zero, spent, status
        )

    def step(self, key: jax.Array, state: Survey, _: None) -> tuple[Survey, None]:
        patience = Patience(_TARGET_CORRELATION, self._max_moves(state.params))
        mutation = dataclasses.replace(self.sampler.mutation, patience=patience)
        sampler = dataclasses.replace(self.sampler, mutation=mutation)
        population, info = sampler.step(key, state.population, state.params)
        adaptor_state, params = self.sampler.default_adaptation().update(
            state.adaptor_state, population, state.params, info
        )
        length = jnp.sqrt(jnp.maximum(-jnp.log(info.ess), 0) * info.num_moves)
        pool = jax.tree.map(
            lambda rows, new: jax.lax.dynamic_update_slice_in_dim(rows, new, state.num_pooled, -1),
            state.pool,
            self.problem.pool_of(population),
        )
        size = self.problem.num_particles
        spent = state.num_evaluations + size * info.num_moves * self.problem.move_cost(state.params)
        return Survey(
            population,
            params,
            adaptor_state,
            state.schedule.extend(population.temperature, length, params),
            pool,
            state.num_pooled + jnp.int32(size) * (population.temperature == 1),
            state.num_moves + info.num_moves,
            spent,
            self._status(population, params, spent),
        ), None

    def status(self, state: Survey) -> jax.Array:
        return state.status

    def is_done(self, state: Survey) -> jax.Array:
        return state.num_pooled >= (1 if state.pool is None else self.problem.pool_size)

    def finalize(self, state: Survey) -> Survey:
        finished = or_else(state.population.status, self.sampler.finalize(state.population).status)
        unfinished = or_else(state.status, Status.STEP_CAP)
        return state._replace(status=jnp.where(self.is_done(state), finished, unfinished))

    def _max_moves(self, params: PyTree) -> int | jax.Array:
        move = self.problem.move
        return move.patience(params) if isinstance(move, Autopilot) else MAX_MOVES // 2

    def _status(self, population: SamplerState, params: PyTree, spent: jax.Array) -> jax.Array:
        most = self.problem.num_particles * self._max_moves(params)
        may_overspend = spent + most * self.problem.move_cost(params) > self.budget
        return or_else(population.status, first_failure({Status.STEP_CAP: may_overspend}))
