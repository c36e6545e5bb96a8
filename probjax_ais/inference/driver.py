"""The three phases of `infer`: a beginning, stretches of rounds, and an end.

Outside a trace and off a mesh they run on the host, and only what is reached gets compiled.
Otherwise each phase is one compiled program.
"""

import dataclasses
import enum
import functools
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.typing import ArrayLike
from threadpoolctl import ThreadpoolController

from probjax_ais._jax import control
from probjax_ais._jax.arrays import as_float, is_host, on_host, xp
from probjax_ais._jax.control import select, when
from probjax_ais.core import placement
from probjax_ais.core.bar import Style
from probjax_ais.core.checks import is_tracing
from probjax_ais.core.compilation import compiled
from probjax_ais.core.pacing import Report, Saving, pace
from probjax_ais.core.placement import Placement
from probjax_ais.core.pytrees import Static, pytree_dataclass
from probjax_ais.core.status import Status, has_failed, or_else
from probjax_ais.inference import rounds
from probjax_ais.inference.paths import Origin
from probjax_ais.inference.plan import Plan, Round
from probjax_ais.inference.policy import Goal, Stage
from probjax_ais.inference.problem import Problem
from probjax_ais.inference.request import Request, as_problem
from probjax_ais.inference.result import Inference
from probjax_ais.inference.route import Route
from probjax_ais.inference.stages import conclusion, masses, pilot, setup, walls
from probjax_ais.inference.stages.masses import Mass
from probjax_ais.inference.stages.setup import Sample
from probjax_ais.inference.state import Estimation
from probjax_ais.population.noise import fork
from probjax_ais.references.fitted import completed, conditional_of, with_conditional
from probjax_ais.tempering.schedule import Schedule

# At this tolerance or below, the weights are worth at least `num_draws` equal ones.
_TOLERANCE_FOR_ALL_DRAWS = 0.05
_NO_LIMIT = 1e30
# With more coordinates, matrix products gain more by threads than the model loses.
_MAX_SERIAL_SIZE = 512


class Task(enum.IntEnum):
    """What the rounds work on, in turn."""

    FIRST_LOOK = 0  # The evidence, for as long as draws of the prior may be enough.
    PRIOR_MASS = 1  # The integral of the prior, which a reference needs.
    EVIDENCE = 2
    END = 3


class Wishes(NamedTuple):
    """What the user asked for, and any `bounds` to take in place of those that would be found."""

    tolerance: ArrayLike
    max_evaluations: ArrayLike
    plan: Plan | None
    num_draws: Static
    bounds: jax.Array | None = None


@pytree_dataclass
class Config:
    """All that stays the same in a call of `infer`.

    Attributes:
        own: The sample of a user's reference.
        bounds: Those that were found, shape (2, d), if any were looked for.
    """

    key: jax.Array
    problem: Problem
    prior: Sample
    own: Sample | None
    goal: Goal
    plan: Plan | None
    place: Placement | None
    bounds: jax.Array | None


class State(NamedTuple):
    """All that changes in a call of `infer`.

    Attributes:
        own_mass: The estimation of the mass of the user's reference, which comes first.
        task: The `Task` that `current` belongs to.
        current: The estimation of the evidence or of the prior's mass. They swap places after
            each task, so that a trace holds the rounds once.
        waiting: The other, if references are allowed.
    """

    own_mass: Estimation | None
    task: jax.Array
    current: Estimation
    waiting: Estimation | None

    @property
    def evidence(self) -> Estimation:
        """The estimation of the evidence."""
        if self.waiting is None:
            return self.current
        is_waiting = (self.task == Task.PRIOR_MASS) | (self.task == Task.END)
        return select(is_waiting, self.waiting, self.current)


def execute[T](place: Placement | None, phase: Callable[..., T], *args: Any, size: int = 0) -> T:
    """Call a module-level function: on the host if possible, and otherwise compiled.

    Its matrices have about `size` rows.
    """
    if place is not None:
        return placement.compile_at(place, phase, *args)
    if is_tracing():
        return _compile_in_turn(None, phase, *args)
    # BLAS threads spin while they wait, which can make the model's own several times slower.
    threads = 1 if size <= _MAX_SERIAL_SIZE else None
    with on_host(), thread_pools().limit(limits=threads, user_api="blas"):
        return phase(*args)


# A batched program takes far longer to compile, and its members wait for each other.
_compile_in_turn = compiled(placement.call_at, static_argnums=1, in_turn=True)


@functools.cache
def thread_pools() -> ThreadpoolController:
    """Return the controller of BLAS's threads."""
    return ThreadpoolController()


def begin(key: jax.Array, request: Request, shapes: Static, wishes: Wishes) -> tuple[Config, State]:
    """Check the model at draws of its prior, and prepare the first round."""
    key, problem, plan = xp.asarray(key), as_problem(request, shapes.value), wishes.plan
    is_light = problem.suits_host or problem.prefers_ascent
    if is_host() and is_light:
        problem.model.compile_ahead(problem.anchor)
    found = None
    if shapes.value.may_have_bounds:
        found = _bounds(fork(key, 3), problem, wishes)
        problem = problem.within(found)
    sample_prior = setup.sample_prior if is_light else _compiled_setup
    prior, own = sample_prior(fork(key, 0), problem), None
    problem = problem.anchored(prior.anchor)
    first = (_first if is_light else _compiled_first)(problem, prior, wishes.num_draws)
    if plan is not None:
        plan = _checked(plan, first, problem)

    status, own_mass = prior.status, None
    if problem.own is not None:
        own = sample_prior(fork(key, 1), masses.of_own_reference(problem))
        status = or_else(status, own.status)
        own_mass = masses.begin(own, first) if plan is None else _at(first, plan.reference_mass)
        own_mass = own_mass.unless(status)
    evidence = first = first.unless(status)
    if plan is not None:
        findings = first.findings._replace(has_gradient=~plan.lacks_gradient)
        evidence = _at(first, plan.posterior)._replace(findings=findings)

    if not problem.allows_references:
        state = State(own_mass, xp.int32(Task.EVIDENCE), evidence, None)
    elif plan is None:
        unmeasured = first._replace(stage=xp.int32(Stage.DONE))
        state = State(own_mass, xp.int32(Task.FIRST_LOOK), evidence, unmeasured)
    else:
        state = State(own_mass, xp.int32(Task.PRIOR_MASS), _at(first, plan.prior_mass), evidence)
    goal = _goal(wishes, problem)
    return Config(fork(key, 2), problem, prior, own, goal, plan, placement.current(), found), state


def advance(config: Config, state: State, allowance: ArrayLike) -> tuple[State, Report]:
    """Learn a plan and carry it out, or replay one, for about `allowance` evaluations."""
    problem, goal, mass_goal = config.problem, config.goal, masses.goal_for_mass(config.goal)
    play = rounds.solve if config.plan is None else rounds.replay

    is_ready: Any = True
    if state.own_mass is not None:
        key, task = fork(config.key, Task.END), masses.of_own_reference(problem)
        own_mass = play(key, task, mass_goal, state.own_mass, allowance, False)
        state, is_ready = state._replace(own_mass=own_mass), own_mass.is_at(Stage.DONE)
        if config.plan is None:
            status = xp.where(is_ready, Mass.of(own_mass, goal).status, xp.int32(Status.OK))
            state = state._replace(current=state.current.unless(status))

    def work(state: State) -> State:
        own_mass, task, current, waiting = state
        aim, is_mass, pauses = goal, task == Task.PRIOR_MASS, task == Task.FIRST_LOOK
        if waiting is not None:
            own = own_mass and Mass.of(own_mass, goal)
            aim = select(is_mass, mass_goal, masses.goal_given(goal, Mass.of(waiting, goal), own))
            is_due = is_mass & waiting.is_at(Stage.EXPLORE) & current.is_at(Stage.DONE)
            is_due &= not problem.is_normalised
            current = select(is_due, masses.begin(config.prior, current), current)
        target = dataclasses.replace(problem, has_likelihood=~is_mass)
        current = play(fork(config.key, task), target, aim, current, allowance, pauses)
        swapped = (current, None) if waiting is None else (waiting, current)
        return select(
            rounds.has_stopped(current, pauses),
            State(own_mass, task + 1, *swapped),
            State(own_mass, task, current, waiting),
        )

    def work_on(task: jax.Array, state: State) -> State:
        return when(is_ready & (state.task == task), work, state)

    state = control.fori_loop(xp.int32(0), xp.int32(Task.END), work_on, state)
    return state, _report(problem, state)


def finish(
    config: Config, state: State, style: Style | None, saving: Saving | None
) -> tuple[Inference, State]:
    """Advance to the end, and return the result with the last state."""
    if not has_failed(config.prior.status):  # Else the rounds need not even be compiled.
        stretch = partial(execute, config.place, advance, size=config.problem.layout.size)
        state = pace(stretch, config, state, style, saving)
    return execute(config.place, conclude, config, state), state


def conclude(config: Config, state: State) -> Inference:
    """Return the result of a state that has reached its end."""
    prior_mass = None if state.waiting is None else Mass.of(state.current, config.goal)
    own_mass = state.own_mass and Mass.of(state.own_mass, config.goal)
    last, is_replay = state.waiting or state.current, config.plan is not None
    free = conclusion.sum_up(config.problem, config.goal, last, prior_mass, own_mass, is_replay)
    return in_users_terms(config, free)


def in_users_terms(config: Config, free: Inference) -> Inference:
    """See `conclusion.in_users_terms`."""
    assert free.plan is not None
    free = dataclasses.replace(free, plan=dataclasses.replace(free.plan, bounds=config.bounds))
    return conclusion.in_users_terms(config.problem, config.prior, config.own, free)


def _bounds(key: jax.Array, problem: Problem, wishes: Wishes) -> jax.Array:
    given: Any = wishes.bounds if wishes.plan is None else wishes.plan.bounds
    if given is None and wishes.plan is None:
        return walls.find_bounds(key, problem)
    nothing = walls.unbounded(problem)
    return xp.asarray(given, nothing.dtype) if np.shape(given) == nothing.shape else nothing


def _first(problem: Problem, prior: Sample, num_draws: Static) -> Estimation:
    schedule = Schedule.empty(pilot.first_params(problem, prior.draws))
    route = Route(problem.prior_source(), schedule, xp.int32(0))
    return Estimation.first(problem, route, num_draws.value)


_compiled_setup, _compiled_first = compiled(setup.sample_prior), compiled(_first)


def min_effective(module: Any, num_draws: int, tolerance: Any) -> Any:
    """Return how many equal weights the final ones must be worth, in NumPy or JAX."""
    return num_draws * module.minimum(_TOLERANCE_FOR_ALL_DRAWS / tolerance, 1) ** 2


def _goal(wishes: Wishes, problem: Problem) -> Goal:
    tolerance = as_float(wishes.tolerance)
    budget = _NO_LIMIT if wishes.plan else xp.minimum(wishes.max_evaluations, _NO_LIMIT)
    budget -= problem.num_particles  # For the last test of rounding.
    offsets, may_fit = xp.zeros(len(Origin), float), xp.array(problem.allows_references)
    return Goal(
        tolerance,
        min_effective(xp, wishes.num_draws.value, tolerance),
        as_float(budget),
        offsets,
        may_fit,
    )


def _report(problem: Problem, state: State) -> Report:
    estimations = filter(None, (state.own_mass, state.current, state.waiting))
    spent = sum(estimation.num_evaluations(problem) for estimation in estimations)
    shown = state.evidence
    readings = {
        "temperatures": shown.route.num_steps,
        "ess": 1 / (1 + shown.runs.weights.variance),
        "acceptance_rate": shown.runs.health.acceptance_rate,
        "error": shown.runs.weights.stderr,
    }
    return Report(xp.asarray(spent), state.task < Task.END, readings)


def _at(state: Estimation, frozen: Round | None) -> Estimation:
    assert frozen is not None
    return state._replace(**frozen._asdict())


def _checked(plan: Plan, first: Estimation, problem: Problem) -> Plan:
    plan = completed(plan)
    routes = first.route, with_conditional(plan.posterior.route, None)
    ours, theirs = jax.tree.map(lambda x: (x.shape, x.dtype), routes)
    if ours != theirs or (plan.reference_mass is None) != (problem.own is None):
        raise ValueError(
            "plan does not fit this call. Pass the plan of one result, with particles of the "
            "same shapes and dtypes and the same move, support and reference that made it."
        )
    if not is_host():
        plan = with_conditional(plan, conditional_of(plan.posterior.route.source.fitted))
    return jax.tree.map(xp.asarray, plan)
