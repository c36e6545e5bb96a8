"""The compiled programs behind `infer`: a beginning, stretches of rounds, and an end."""

import dataclasses
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from probjax_ais.core import placement
from probjax_ais.core.compilation import compiled
from probjax_ais.core.lanes import when
from probjax_ais.core.pacing import Report
from probjax_ais.core.placement import Placement
from probjax_ais.core.pytrees import pytree_dataclass, select
from probjax_ais.core.status import Status, or_else
from probjax_ais.inference import masses, rounds
from probjax_ais.inference.bridge import Origin
from probjax_ais.inference.conclusion import given_masses, sum_up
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
# Go as far as the prior's own draws serve; if a pilot is due, measure the prior's mass; go on.
_FIRST_LOOK, _PRIOR_MASS, _POSTERIOR, _END = range(4)


@pytree_dataclass
class Brief:
    """All that stays the same in a call of `infer`."""

    own_key: jax.Array
    key: jax.Array
    setup: Setup
    goal: Goal
    plan: Plan | None
    place: Placement | None


class Journey(NamedTuple):
    """All that changes in a call of `infer`.

    Attributes:
        own: The measurement of the mass of the user's reference, which comes first.
        job: Which job `current` belongs to.
        current: The posterior's progress or the prior mass's. They swap places after each job,
            so that the rounds are compiled once.
        waiting: The other, if references are allowed.
    """

    own: Progress | None
    job: jax.Array
    current: Progress
    waiting: Progress | None


@compiled
def begin(
    key: jax.Array,
    request: Request,
    tolerance: ArrayLike,
    budget: ArrayLike,
    plan: Plan | None,
    place: Placement | None,
) -> tuple[Brief, Journey]:
    """Check the model at draws of its prior, and prepare the first round."""
    return placement.call_at(place, _begin, key, request, tolerance, budget, plan, place)


@compiled
def advance(brief: Brief, journey: Journey, allowance: ArrayLike) -> tuple[Journey, Report]:
    """Learn a plan and carry it out, or replay one, for about `allowance` evaluations."""
    return placement.call_at(brief.place, _advance, brief, journey, allowance)


@compiled
def conclude(brief: Brief, journey: Journey) -> Inference:
    """Return the result of a journey that has ended."""
    return placement.call_at(brief.place, _conclude, brief, journey)


def _begin(
    key: jax.Array,
    request: Request,
    tolerance: ArrayLike,
    budget: ArrayLike,
    plan: Plan | None,
    place: Placement | None,
) -> tuple[Brief, Journey]:
    setup_key, own_key, key = jax.random.split(key, 3)
    setup = set_up(setup_key, request)
    problem = setup.problem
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

    status, own = setup.prior.status, None
    if setup.own is not None:
        status = or_else(status, setup.own.status)
        if plan is None:
            task = masses.of_own_reference(problem, setup.own.draws)
            own = _unless(status, masses.begin_with_draws(task, setup.own.draws, first))
        else:
            own = _unless(status, _at(first, plan.reference_mass))
    first = _unless(status, first._replace(spent=jnp.asarray(setup.num_evaluations, float)))
    posterior = first if plan is None else _at(first, plan.posterior)
    if not problem.allows_references:
        journey = Journey(own, jnp.int32(_POSTERIOR), posterior, None)
    elif plan is None:
        idle = first._replace(phase=jnp.int32(Phase.DONE))
        journey = Journey(own, jnp.int32(_FIRST_LOOK), posterior, idle)
    else:
        journey = Journey(own, jnp.int32(_PRIOR_MASS), _at(first, plan.prior_mass), posterior)
    return Brief(own_key, key, setup, goal, plan, place), journey


def _advance(brief: Brief, journey: Journey, allowance: ArrayLike) -> tuple[Journey, Report]:
    setup, goal = brief.setup, brief.goal
    problem, mass_goal = setup.problem, masses.goal_for_mass(goal)
    play = rounds.solve if brief.plan is None else rounds.replay

    is_ready: Any = True
    if journey.own is not None:
        assert setup.own is not None
        task = masses.of_own_reference(problem, setup.own.draws)
        own = play(brief.own_key, task, mass_goal, journey.own, allowance, False)
        journey, is_ready = journey._replace(own=own), own.phase == Phase.DONE
        if brief.plan is None:
            status = jnp.where(is_ready, Mass.of(own, mass_goal).status, Status.OK)
            journey = journey._replace(
                current=_unless(status, journey.current), waiting=_unless(status, journey.waiting)
            )

    def work(job: jax.Array, journey: Journey) -> Journey:
        own, _, current, waiting = journey
        assert waiting is not None
        is_mass, mass = job == _PRIOR_MASS, Mass.of(waiting, mass_goal)
        if brief.plan is None:
            is_due = is_mass & (waiting.phase == Phase.EXPLORE) & (current.phase == Phase.DONE)
            begin_mass = partial(masses.begin_with_draws, problem, setup.prior.draws)
            current = when(is_due, begin_mass, current)
        # Without its mass, the prior is the only source that gives the evidence.
        current = current._replace(may_fit=is_mass | (mass.status == Status.OK))
        aim = select(is_mass, mass_goal, given_masses(goal, mass, own and Mass.of(own, mass_goal)))
        task = dataclasses.replace(problem, has_likelihood=~is_mass)
        key, pauses = jax.random.fold_in(brief.key, job), job == _FIRST_LOOK
        current = play(key, task, aim, current, allowance, pauses)
        stays = Journey(own, job, current, waiting)
        return when(rounds.has_stopped(current, pauses), _next_job, stays)

    def work_if_due(job: jax.Array, journey: Journey) -> Journey:
        return when(is_ready & (journey.job == job), partial(work, job), journey)

    if problem.allows_references:
        journey = jax.lax.fori_loop(jnp.int32(0), jnp.int32(_END), work_if_due, journey)
    else:
        current = play(brief.key, problem, goal, journey.current, allowance, False)
        job = jnp.where(current.phase == Phase.DONE, jnp.int32(_END), journey.job)
        journey = journey._replace(job=job, current=current)
    return journey, _report(problem, journey)


def _next_job(journey: Journey) -> Journey:
    own, job, current, waiting = journey
    assert waiting is not None
    return Journey(own, job + 1, waiting, current)


def _report(problem: Problem, journey: Journey) -> Report:
    own, job, current, waiting = journey
    position = sum(p.position(problem) for p in (own, current, waiting) if p is not None)
    shown = current if waiting is None else select(job == _END, waiting, current)
    tally = shown.tally
    readings = {
        "temperatures": shown.route.num_steps,
        "ess": 1 / (1 + tally.moments.variance),
        "acceptance_rate": tally.health.acceptance_rate,
        "error": tally.moments.stderr,
    }
    return Report(jnp.asarray(position), job < _END, readings)


def _conclude(brief: Brief, journey: Journey) -> Inference:
    goal, (own, _, current, waiting) = brief.goal, journey
    last, prior = (current, None) if waiting is None else (waiting, current)
    prior_mass, own_mass = (p and Mass.of(p, masses.goal_for_mass(goal)) for p in (prior, own))
    return sum_up(brief.setup, last, goal, prior_mass, own_mass, brief.plan is not None)


def _unless(status: jax.Array, progress: Any) -> Progress:
    """End the progress with `status`, if that is a failure."""
    phase, status = select(
        status == Status.OK, (progress.phase, progress.status), (jnp.int32(Phase.DONE), status)
    )
    return progress._replace(phase=phase, status=status)


def _at(progress: Progress, frozen: Round | None) -> Progress:
    assert frozen is not None
    return progress._replace(**frozen._asdict())


def _check_plan(plan: Plan, first: Progress, problem: Problem) -> None:
    ours, theirs = jax.tree.map(lambda x: (x.shape, x.dtype), (first.route, plan.posterior.route))
    has_own = plan.reference_mass is not None
    if ours != theirs or has_own != (problem.own is not None):
        raise ValueError(
            "plan does not fit this call. Pass the plan of one result, with particles of the "
            "same shapes and dtypes and the same move, support and reference that made it."
        )
