"""The pilot: adaptive SMC that records a schedule, and then fills a pool of posterior points."""

from typing import NamedTuple

import jax

from probjax_ais._jax import control
from probjax_ais._jax.arrays import as_float, set_columns, xp
from probjax_ais._jax.control import select
from probjax_ais.core.pytrees import PyTree, pytree_dataclass
from probjax_ais.core.status import Status, first_failure, or_else
from probjax_ais.inference.paths import Origin, Source
from probjax_ais.inference.policy import MAX_REFINEMENTS, MAX_REPAIRS, Goal, Stage
from probjax_ais.inference.problem import Problem
from probjax_ais.inference.route import Route
from probjax_ais.inference.state import Estimation
from probjax_ais.inference.tuned_smc import TunedSmc, has_usable_gradient
from probjax_ais.moves.adaptive_hmc import MAX_MOVES, AdaptiveHmc
from probjax_ais.population import weights
from probjax_ais.population.noise import fork
from probjax_ais.population.particles import take, where
from probjax_ais.population.resampling import systematic
from probjax_ais.references.pool import Pool
from probjax_ais.tempering.kernel import Sampler
from probjax_ais.tempering.samplers import smc
from probjax_ais.tempering.schedule import Schedule
from probjax_ais.tempering.state import SamplerState, initial_state

# The negative log of the ESS that each step keeps, in the first pilot.
_STEP_LOSS = 0.45
_TARGET_CORRELATION = 0.75
_MAX_STEPS = 100_000
# Of the budget that is left, for a pilot and the runs that first try its schedule.
_SHARE_OF_BUDGET = 0.8
_EXTRA_STEPS_FROM_PRIOR = 20
_SHARE_OF_OLD_POOL = 0.1
_PLACES_PER_UNCOVERED_POINT = 3


class _Pilot(NamedTuple):
    """A pilot under way, or finished. Its status is STEP_CAP if the budget ran out."""

    smc: TunedSmc
    schedule: Schedule
    pool: Pool | None
    num_pooled: jax.Array
    status: jax.Array


@pytree_dataclass
class _Endless(Sampler):
    """Goes on moving the particles once it is at the final temperature."""

    def is_done(self, state: SamplerState) -> None:
        return None


def first_params(problem: Problem, draws: PyTree) -> PyTree:
    """Return the move's params before any tuning."""
    return _sampler(problem, problem.prior_source(), 1.0).init_params(initial_state(draws, 0.0))


def run_pilot(key: jax.Array, problem: Problem, goal: Goal, state: Estimation) -> Estimation:
    """Anneal from the draws that the last round weighed, or in a repair move those it chose."""
    problem = state.findings.applied_to(problem)
    source, history, is_due = state.route.source, state.history, is_due_in(state)
    # Under vmap, a member that needs no pilot must give the others nothing to wait for.
    budget = xp.where(is_due, _SHARE_OF_BUDGET * (goal.budget - state.spent), 0)
    effort = xp.where(state.is_at(Stage.EXPLORE), 2 ** (history.num_explorations / 3), 1)
    start = _sampler(problem, source, effort).refresh(_start(fork(key, 0), problem, state))

    is_usable = has_usable_gradient(start) | xp.logical_not(problem.has_likelihood)
    has_gradient = state.findings.has_gradient & is_usable
    state = state._replace(findings=state.findings._replace(has_gradient=has_gradient))
    problem = problem.using_gradient(has_gradient)

    # Such a pilot only tunes the move, since no reference will be fitted to its pool.
    only_tunes = state.lacks_pilot and bool(
        state.is_at(Stage.REFINE) & (history.refinements_left <= 0)
    )
    num_wanted = problem.pool_size if problem.allows_references and not only_tunes else 1
    sampler = _sampler(problem, source, effort)
    pilot = _temper(fork(key, 1), problem, sampler, start, budget, num_wanted)
    pilot = pilot._replace(pool=state.findings.pool) if only_tunes else pilot
    learned = _learn(fork(key, 2), problem, goal, state, pilot, effort, budget)
    state = select(pilot.status == Status.OK, learned, _fall_back(problem, state, pilot))
    return state._replace(spent=state.spent + pilot.smc.num_evaluations)


def is_due_in(state: Estimation) -> jax.Array:
    """Whether the round begins with a pilot, which it has yet to run."""
    return state.is_at(Stage.EXPLORE, Stage.REFINE, Stage.REPAIR) & ~state.is_sending


def _sampler(problem: Problem, source: Source, effort: jax.Array | float) -> Sampler:
    """Return a sampler that takes `effort` times as many steps as the first pilot's."""
    target_ess = xp.exp(as_float(-_STEP_LOSS / effort**2))
    options = {"target_ess": target_ess, "target_correlation": _TARGET_CORRELATION}
    return _Endless(**vars(problem.sampler(smc, source, **options)))


def _start(key: jax.Array, problem: Problem, state: Estimation) -> SamplerState:
    kept, repairs = state.runs.kept, state.is_at(Stage.REPAIR)
    particles, live = kept.particles, weights.is_live(kept.log_weights) | repairs
    if problem.allows_references:
        particles = control.when(repairs, lambda _: _to_repair(key, problem, state), particles)
    log_weights = xp.where(live, -xp.log(xp.sum(live, dtype=float)), -xp.inf)
    return initial_state(particles, repairs)._replace(log_weights=log_weights)


def _to_repair(key: jax.Array, problem: Problem, state: Estimation) -> PyTree:
    """Return the last round's draws, which favour its heaviest runs, and any uncovered points."""
    prior_runs, draws = state.findings.prior_runs, state.runs.draws
    assert prior_runs.pool is not None
    places, uncovered = xp.arange(problem.num_particles), prior_runs.uncovered(state.runs)
    chosen = systematic(key, as_float(xp.where(uncovered, 0, -xp.inf)), len(places))
    columns = problem.path(state.route.source).onto_turn(take(prior_runs.pool.columns, chosen, -1))
    is_theirs = xp.any(uncovered) & (places % _PLACES_PER_UNCOVERED_POINT == 0)
    drawn = take(draws[0], places % len(draws[1]))
    return where(is_theirs, problem.layout.from_columns(columns), drawn)


def _temper(
    key: jax.Array,
    problem: Problem,
    sampler: Sampler,
    start: SamplerState,
    budget: jax.Array,
    num_wanted: int,
) -> _Pilot:
    """Step to temperature 1, and go on there until the pool has `num_wanted` points."""
    move = problem.move

    def max_moves(run: TunedSmc) -> jax.Array | int:
        return move.max_moves(run.params) if isinstance(move, AdaptiveHmc) else MAX_MOVES // 2

    def status_of(run: TunedSmc) -> jax.Array:
        most = run.num_evaluations + as_float(max_moves(run)) * run.cost_of_move(sampler)
        must_stop = (most > budget) | (run.num_steps >= _MAX_STEPS)
        return or_else(run.population.status, first_failure({Status.STEP_CAP: must_stop}))

    def step(old: _Pilot) -> _Pilot:
        run, info = old.smc.step(key, sampler, max_moves(old.smc))
        temperature, points = run.population.temperature, problem.pool_of(run.population)
        length = xp.sqrt(xp.maximum(-xp.log(info.ess), 0) * info.num_moves)
        return _Pilot(
            run,
            old.schedule.extend(temperature, length, run.params),
            jax.tree.map(lambda a, b: set_columns(a, old.num_pooled, b), old.pool, points),
            old.num_pooled + xp.int32(problem.num_particles) * (temperature == 1),
            status_of(run),
        )

    run, pool = TunedSmc.start(sampler, start), problem.blank_pool(problem.pool_size)
    pilot = control.while_loop(
        lambda pilot: (pilot.status == Status.OK) & (pilot.num_pooled < num_wanted),
        step,
        _Pilot(run, Schedule.empty(run.params), pool, xp.int32(0), status_of(run)),
    )
    finished = sampler.finalize(pilot.smc.population).status
    return pilot._replace(status=xp.where(pilot.num_pooled < num_wanted, pilot.status, finished))


def _learn(
    key: jax.Array,
    problem: Problem,
    goal: Goal,
    state: Estimation,
    pilot: _Pilot,
    effort: jax.Array,
    budget: jax.Array,
) -> Estimation:
    """Take the pilot's pool and, unless it was a repair, size runs along its schedule."""
    source, findings, history = state.route.source, state.findings, state.history
    explores, repairs = state.is_at(Stage.EXPLORE), state.is_at(Stage.REPAIR)
    schedule, pool = pilot.schedule, pilot.pool
    log_evidence = pilot.smc.population.log_evidence + goal.log_offsets[source.origin]
    log_evidence += xp.log(state.runs.num_live / state.runs.weights.num_runs)
    if pool is not None and findings.pool is not None:
        # The old pool may hold a mode that this pilot lost, unless it fell short itself.
        lead = findings.pool_log_evidence - log_evidence
        share = xp.minimum(_SHARE_OF_OLD_POOL * xp.exp(lead / 2), 0.5)
        was_repaired = ~explores & (history.repairs_left < MAX_REPAIRS)
        share = xp.where(repairs | was_repaired, 0.5, share)
        pool = pool.blend(key, findings.pool, xp.zeros_like(pool.logdensities), share)

    old_floor = xp.where(explores, -xp.inf, findings.pilot_floor)
    num_batches = xp.ceil(effort**2)
    for_modes = pilot.smc.num_moves + effort * _EXTRA_STEPS_FROM_PRIOR
    for_weights = xp.maximum(2 * schedule.length**2 + 2, history.min_steps)
    if state.lacks_pilot:  # The reference is near, and the policy adds steps if these are too few.
        near = xp.maximum(2 + 2 * xp.log1p(state.runs.weights.variance), history.min_steps)
        for_weights = xp.minimum(for_weights, near)
    step_cost = Route(source, schedule, xp.int32(100)).cost(problem) / 100
    affordable = (budget - pilot.smc.num_evaluations) / (num_batches * step_cost)
    num_steps = xp.clip(xp.where(explores, for_modes, for_weights), 1, xp.maximum(affordable, 1))
    learned = state._replace(
        route=Route(source, schedule, num_steps.astype(xp.int32)),
        num_batches=num_batches.astype(xp.int32),
        findings=findings._replace(
            pool=pool,
            pool_log_evidence=xp.maximum(log_evidence, findings.pool_log_evidence),
            prior_length=xp.where(explores, schedule.length, findings.prior_length),
            is_hurried=affordable < for_modes,
            # A pilot adapts to its own particles, which biases it the more the longer it is.
            pilot_floor=xp.maximum(old_floor, log_evidence - 2 - schedule.length / 2),
        ),
        history=history._replace(
            num_explorations=history.num_explorations + explores,
            refinements_left=xp.where(explores, MAX_REFINEMENTS, history.refinements_left - 1),
            repairs_left=xp.where(explores, MAX_REPAIRS, history.repairs_left),
            last_cost=as_float(xp.inf),
        ),
    )
    return select(repairs, state._replace(findings=findings._replace(pool=pool)), learned)


def _fall_back(problem: Problem, state: Estimation, failed: _Pilot) -> Estimation:
    """Stop after a failed pilot, unless some route may still serve."""
    route, history, explores = state.route, state.history, state.is_at(Stage.EXPLORE)
    is_short = failed.status == Status.STEP_CAP
    is_lost = xp.any(failed.status == xp.array([Status.STUCK, Status.STALLED, Status.ZERO_WEIGHTS]))
    turns_to_own = (is_lost | is_short) & explores & (problem.own is not None)
    # Without a schedule, the rest of the budget can only go to more plain draws.
    stage, num_batches = xp.int32(Stage.DONE), state.num_batches
    for applies, rule in (
        (is_lost & ~explores, (Stage.TRIAL, 4 * state.num_batches)),
        (is_short, (Stage.FINAL, 2**30)),
        (turns_to_own, (Stage.PROBE, 2)),
    ):
        stage, num_batches = select(applies, tuple(map(xp.int32, rule)), (stage, num_batches))
    origin = xp.where(turns_to_own, xp.int32(Origin.OWN), route.source.origin)
    health = state.runs.health._replace(offender=failed.smc.population.bookkeeping.offender)
    return state._replace(
        stage=stage,
        route=route._replace(source=route.source._replace(origin=origin)),
        num_batches=num_batches,
        runs=state.runs._replace(health=health),
        status=xp.where(stage == Stage.DONE, failed.status, xp.int32(Status.OK)),
        history=history._replace(
            first_misfit=as_float(-xp.inf),
            refinements_left=xp.int32(0),
            repairs_left=history.repairs_left - state.is_at(Stage.REPAIR),
        ),
    )
