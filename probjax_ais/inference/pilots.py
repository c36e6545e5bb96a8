"""What pilots do: learn a schedule, and gather a pool of posterior points."""

import jax
import jax.numpy as jnp

from probjax_ais._jax.control import select
from probjax_ais.core.status import Status
from probjax_ais.inference.bridge import Origin
from probjax_ais.inference.measure import Route
from probjax_ais.inference.problem import Problem
from probjax_ais.inference.progress import MAX_REFINEMENTS, MAX_REPAIRS, Goal, Phase, Progress
from probjax_ais.inference.survey import Outset, Survey, survey
from probjax_ais.population import moments, weights
from probjax_ais.population.particles import take, where
from probjax_ais.population.resampling import systematic

_EXTRA_SCOUT_STEPS = 20
_SHARE_OF_SCOUTS, _SHARE_OF_OLD_POOL = 0.25, 0.1
_PLACES_PER_LEAD = 3


def send_pilot(
    key: jax.Array, problem: Problem, goal: Goal, budget: jax.Array, progress: Progress
) -> Progress:
    """Survey from the draws that the last round weighed, or in a repair from those it chose."""
    source, tally, repairs = progress.route.source, progress.tally, progress.phase == Phase.REPAIR
    outset = Outset(tally.kept.particles, weights.is_live(tally.kept.log_weights), jnp.zeros(()))
    if problem.allows_references:
        outset = select(repairs, _outset_of_repair(key, problem, progress), outset)
    effort = jnp.where(progress.phase == Phase.EXPLORE, 2 ** (progress.findings.effort / 3), 1)
    found = survey(key, problem, source, outset, effort, budget)
    surveyed = _learn_schedule(key, problem, goal, budget, progress, found, effort)
    progress = select(found.status == Status.OK, surveyed, _halt(problem, progress, found))
    return progress._replace(spent=progress.spent + found.num_evaluations)


def _outset_of_repair(key: jax.Array, problem: Problem, progress: Progress) -> Outset:
    """Start from the last round's draws, which favour its heaviest runs, and from any leads."""
    witnesses, draws = progress.findings.witnesses, progress.tally.draws
    assert witnesses.pool is not None
    places, leads = jnp.arange(problem.num_particles), witnesses.leads(progress.tally)
    columns = witnesses.pool.columns[:, systematic(key, jnp.where(leads, 0, -jnp.inf), len(places))]
    columns = problem.path(progress.route.source).onto_turn(columns)
    follows = jnp.any(leads) & (places % _PLACES_PER_LEAD == 0)
    drawn = take(draws[0], places % len(draws[1]))
    particles = where(follows, problem.layout.from_columns(columns), drawn)
    return Outset(particles, jnp.ones_like(leads), jnp.ones(()))


def _learn_schedule(
    key: jax.Array,
    problem: Problem,
    goal: Goal,
    budget: jax.Array,
    progress: Progress,
    found: Survey,
    effort: jax.Array,
) -> Progress:
    source, findings, tally = progress.route.source, progress.findings, progress.tally
    explores, repairs = progress.phase == Phase.EXPLORE, progress.phase == Phase.REPAIR
    schedule, pool = found.schedule, found.pool
    log_evidence = found.population.log_evidence + goal.log_offsets[source.origin]
    log_evidence += jnp.log(tally.num_live / tally.moments.num_runs)
    if pool is not None and findings.pool is not None:
        # The old pool may hold a mode that this survey lost, unless it fell short itself.
        lead = findings.pool_log_evidence - log_evidence
        share = jnp.minimum(_SHARE_OF_OLD_POOL * jnp.exp(lead / 2), 0.5)
        was_repaired = ~explores & (findings.repairs_left < MAX_REPAIRS)
        share = jnp.where(repairs | was_repaired, 0.5, share)
        pool = pool.blend(key, findings.pool, jnp.zeros_like(pool.logdensities), share)

    num_batches = jnp.ceil(effort**2).astype(jnp.int32)
    for_scouts, for_weights = (
        found.num_moves + effort * _EXTRA_SCOUT_STEPS,
        jnp.maximum(2 * schedule.length**2 + 2, findings.min_steps),
    )
    step_cost = problem.num_particles * schedule.cost(jnp.int32(100), problem.move_cost) / 100
    affordable = (budget - found.num_evaluations) / (num_batches * step_cost)
    num_steps = jnp.clip(
        jnp.where(explores, for_scouts, for_weights), 1, jnp.maximum(affordable, 1)
    )
    findings = findings._replace(
        effort=findings.effort + explores,
        prior_length=jnp.where(explores, schedule.length, findings.prior_length),
        # A survey adapts to its own particles, which biases it the more the longer it is.
        log_floor=jnp.maximum(findings.log_floor, log_evidence - 2 - schedule.length / 2),
        is_hurried=affordable < for_scouts,
        pool=pool,
        pool_log_evidence=jnp.maximum(log_evidence, findings.pool_log_evidence),
        refinements_left=jnp.where(explores, MAX_REFINEMENTS, findings.refinements_left - 1),
        repairs_left=jnp.where(explores, MAX_REPAIRS, findings.repairs_left),
    )
    surveyed = progress._replace(
        route=Route(source, schedule, num_steps.astype(jnp.int32)),
        num_batches=num_batches,
        findings=findings,
        last_cost=jnp.full((), jnp.inf, float),
    )
    repaired = progress._replace(findings=progress.findings._replace(pool=pool))
    return select(repairs, repaired, surveyed)


def _halt(problem: Problem, progress: Progress, failed: Survey) -> Progress:
    """Stop after a failed survey, unless some route may still serve."""
    is_short, route = failed.status == Status.STEP_CAP, progress.route
    is_lost = jnp.isin(
        failed.status, jnp.array([Status.STUCK, Status.STALLED, Status.ZERO_WEIGHTS])
    )
    retries = is_lost & (progress.phase != Phase.EXPLORE)
    turns_to_own = (
        (is_lost | is_short) & (progress.phase == Phase.EXPLORE) & (problem.own is not None)
    )
    cases = [turns_to_own, is_short, retries]
    phase = jnp.select(cases, [Phase.PROBE, Phase.FINAL, Phase.TRIAL], Phase.DONE)
    num_batches = jnp.select(cases, [2, 2**30, 4 * progress.num_batches], progress.num_batches)
    origin = jnp.where(turns_to_own, jnp.int32(Origin.OWN), route.source.origin)
    health = progress.tally.health._replace(offender=failed.population.ledger.offender)
    findings = progress.findings._replace(
        first_misfit=jnp.full((), -jnp.inf, float),
        refinements_left=jnp.int32(0),
        repairs_left=progress.findings.repairs_left - (progress.phase == Phase.REPAIR),
    )
    return progress._replace(
        findings=findings,
        phase=phase.astype(jnp.int32),
        route=route._replace(source=route.source._replace(origin=origin)),
        num_batches=num_batches.astype(jnp.int32),
        status=jnp.where(phase == Phase.DONE, failed.status, jnp.int32(Status.OK)),
        tally=progress.tally._replace(health=health),
    )


def debrief_scouts(key: jax.Array, progress: Progress) -> Progress:
    """Add the scouts to the pool. Resampling may have cost the survey a mode that they reach."""
    scouts, findings = progress.tally.kept, progress.findings
    assert findings.pool is not None and scouts.pool is not None
    ours, theirs = findings.pool.logdensities, scouts.pool.logdensities
    # So short a schedule gives weights that are mostly noise, and leaves many runs stranded.
    log_weights = (scouts.log_weights - weights.peak(scouts.log_weights)) / 4
    log_weights = jnp.where(theirs > jnp.max(ours), 1, log_weights)
    has_arrived = theirs > jnp.mean(ours) - 3 * jnp.std(ours) - 2
    log_weights = jnp.where(
        has_arrived & weights.is_live(scouts.log_weights), log_weights, -jnp.inf
    )
    worth = jnp.nan_to_num(moments.num_effective(weights.relative(log_weights)))
    share = jnp.minimum(4 * worth / len(ours), _SHARE_OF_SCOUTS)
    pool = findings.pool.blend(key, scouts.pool, log_weights, share)
    return progress._replace(findings=findings._replace(pool=pool))
