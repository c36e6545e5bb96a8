"""The one compiled program behind `infer`."""

import dataclasses
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from probjax_ais.core.lanes import when
from probjax_ais.core.pytrees import select
from probjax_ais.core.status import Status, or_else
from probjax_ais.inference import masses, rounds
from probjax_ais.inference.bridge import Origin
from probjax_ais.inference.masses import Mass
from probjax_ais.inference.measure import Route
from probjax_ais.inference.plan import Plan, Round
from probjax_ais.inference.problem import Problem
from probjax_ais.inference.progress import Goal, Phase, Progress
from probjax_ais.inference.result import Inference
from probjax_ais.inference.schedule import Schedule
from probjax_ais.inference.setup import Request, Setup, set_up
from probjax_ais.inference.survey import first_params

# At this tolerance or below, the weights are worth at least `num_draws` equal ones.
_TOLERANCE_FOR_ALL_DRAWS = 0.05
_NO_LIMIT = 1e30


@jax.jit
def conduct(
    key: jax.Array, request: Request, tolerance: ArrayLike, budget: ArrayLike, plan: Plan | None
) -> Inference:
    """Learn a plan and carry it out, or replay the one that is given."""
    setup_key, own_key, key = jax.random.split(key, 3)
    setup = set_up(setup_key, request)
    problem, spent = setup.problem, jnp.asarray(setup.num_evaluations, float)
    schedule = Schedule.empty(first_params(problem, setup.prior.draws))
    first = Progress.first(
        problem, Route(problem.prior_source(), schedule, jnp.int32(0)), request.num_draws
    )
    if plan is not None:
        _check_plan(plan, first, problem)
    share = jnp.minimum(_TOLERANCE_FOR_ALL_DRAWS / tolerance, 1) ** 2
    budget = jnp.minimum(budget, _NO_LIMIT) if plan is None else _NO_LIMIT
    numbers = tolerance, share * request.num_draws, budget, jnp.zeros(len(Origin))
    goal = Goal(*(jnp.asarray(x, float) for x in numbers))

    status, own_mass = setup.prior.status, None
    if setup.own is not None:
        status = or_else(status, setup.own.status)
        own_mass = _measure_own(own_key, setup, _unless(status, first), goal, plan)
        if plan is None:
            status = or_else(status, own_mass.status)
    first = _unless(status, first._replace(spent=spent))
    if problem.allows_references:
        last, prior_mass = _solve_with_mass(key, setup, first, goal, own_mass, plan)
    else:
        first = first if plan is None else _at(first, plan.posterior)
        last, prior_mass = _play(key, problem, goal, first, plan), None
    return _conclude(setup, last, goal, prior_mass, own_mass, is_replay=plan is not None)


def _unless(status: jax.Array, progress: Progress) -> Progress:
    phase = jnp.where(status == Status.OK, progress.phase, jnp.int32(Phase.DONE))
    return progress._replace(phase=phase, status=status)


def _at(progress: Progress, frozen: Round | None) -> Progress:
    assert frozen is not None
    return progress._replace(**frozen._asdict())


def _play(
    key: jax.Array,
    problem: Problem,
    goal: Goal,
    first: Progress,
    plan: Plan | None,
    pauses: Any = False,
) -> Progress:
    if plan is None:
        return rounds.solve(key, problem, goal, first, pauses)
    return rounds.send(key, problem, goal, first)


def _measure_own(
    key: jax.Array, setup: Setup, first: Progress, goal: Goal, plan: Plan | None
) -> Mass:
    assert setup.own is not None
    problem = masses.of_own_reference(setup.problem, setup.own.draws)
    goal = masses.goal_for_mass(goal)
    if plan is None:
        first = _unless(first.status, masses.begin_with_draws(problem, setup.own.draws, first))
    else:
        first = _at(first, plan.reference_mass)
    return Mass.of(_play(key, problem, goal, first, plan), goal)


def _solve_with_mass(
    key: jax.Array, setup: Setup, first: Progress, goal: Goal, own: Mass | None, plan: Plan | None
) -> tuple[Progress, Mass]:
    """Go as far as the prior's own draws serve; if a pilot is due, measure the prior's mass first.

    The three jobs are turns of one loop, so that the rounds are compiled once. The posterior's
    progress and the mass's swap places after each.
    """
    problem, mass_goal = setup.problem, masses.goal_for_mass(goal)

    def work(job: jax.Array, pair: tuple[Progress, Progress]) -> tuple[Progress, Progress]:
        (current, waiting), is_mass = pair, job == 1
        mass = Mass.of(waiting, mass_goal)
        if plan is None:
            is_due = is_mass & (waiting.phase == Phase.EXPLORE)
            current = when(
                is_due, partial(masses.begin_with_draws, problem, setup.prior.draws), current
            )
        # Without its mass, the prior is the only source that gives the evidence.
        current = current._replace(may_fit=is_mass | (mass.status == Status.OK))
        aim = select(is_mass, mass_goal, _given_masses(goal, mass, own))
        task = dataclasses.replace(problem, has_likelihood=~is_mass)
        return waiting, _play(jax.random.fold_in(key, job), task, aim, current, plan, job == 0)

    if plan is None:
        first_job, pair = 0, (first, first._replace(phase=jnp.int32(Phase.DONE)))
    else:
        first_job, pair = 1, (_at(first, plan.prior_mass), _at(first, plan.posterior))
    mass, last = jax.lax.fori_loop(first_job, 3, work, pair)
    return last, Mass.of(mass, mass_goal)


def _given_masses(goal: Goal, prior: Mass | None, own: Mass | None) -> Goal:
    """Correct each source for the masses, and leave room in the tolerance for their errors."""
    if prior is None:
        return goal
    # The inverse of an unbiased estimate is too high by its variance.
    fitted = -(prior.log + prior.stderr**2)
    own_log, own_stderr = (0, 0) if own is None else own[:2]
    variance = goal.tolerance**2 - prior.stderr**2 - own_stderr**2
    return goal._replace(
        tolerance=jnp.sqrt(jnp.maximum(variance, goal.tolerance**2 / 2)),
        log_offsets=jnp.stack([jnp.zeros_like(fitted), fitted, fitted + own_log]),
    )


def _conclude(
    setup: Setup, last: Progress, goal: Goal, prior: Mass | None, own: Mass | None, is_replay: bool
) -> Inference:
    problem, tally, origin = setup.problem, last.tally, last.route.source.origin
    sums = tally.moments
    status = last.verdict(_given_masses(goal, prior, own))
    variance = sums.stderr**2
    if own is not None:
        status = or_else(status, own.status)
        variance += jnp.where(origin == Origin.OWN, own.stderr**2, 0)
    if prior is not None:
        needs_mass = (origin != Origin.PRIOR) | (own is not None)
        status = or_else(status, jnp.where(needs_mass, prior.status, Status.OK))
        if not is_replay:  # Many replays would show even so small a bias.
            prior = prior.rounded(within=jnp.minimum(jnp.sqrt(variance), goal.tolerance / 2))
        variance += jnp.where(origin == Origin.PRIOR, 0, prior.stderr**2)
    log_evidence = last.log_evidence(_given_masses(goal, prior, own))
    rounding = jnp.finfo(log_evidence.dtype).eps * log_evidence

    particles, loglikelihoods = tally.draws
    offender = problem.prior.constrain(tally.health.offender)[0]
    for sample in filter(None, (setup.own, setup.prior)):
        offender = select(sample.status == Status.OK, offender, sample.offender)
    is_ok = status == Status.OK
    return Inference(
        particles=jax.vmap(lambda free: problem.prior.constrain(free)[0])(particles),
        loglikelihoods=loglikelihoods,
        log_evidence=jnp.where(is_ok | (status == Status.ZERO_WEIGHTS), log_evidence, jnp.nan),
        log_evidence_stderr=jnp.where(is_ok, jnp.sqrt(variance + rounding**2), jnp.nan),
        unchecked_log_evidence=log_evidence,
        status=status,
        plan=Plan(
            Round(last.route, last.num_batches),
            prior and prior.round,
            own and own.round,
            setup.lacks_gradient,
            problem.num_particles,
        ),
        num_evaluations=last.spent,
        num_effective_draws=1 / (1 / sums.num_effective + 1 / len(loglikelihoods)),
        nan_share=last.nan_share,
        offender=offender,
    )


def _check_plan(plan: Plan, first: Progress, problem: Problem) -> None:
    ours, theirs = jax.eval_shape(lambda: (first.route, plan.posterior.route))
    has_own = plan.reference_mass is not None
    if ours != theirs or has_own != (problem.own is not None):
        raise ValueError(
            "plan does not fit this call. Pass the plan of one result, with particles of the "
            "same shapes and dtypes and the same move, support and reference that made it."
        )
