"""The rounds that estimate one integral, in the order of the table in docs/infer-method.md."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
from jax.typing import ArrayLike

from probjax_ais._jax import control
from probjax_ais._jax.arrays import xp
from probjax_ais._jax.control import keeping_dtypes
from probjax_ais.core.compilation import compiled
from probjax_ais.inference.policy import Goal, Stage
from probjax_ais.inference.problem import Problem
from probjax_ais.inference.stages import ascent, fit, pilot, review, runs, search
from probjax_ais.inference.state import Estimation
from probjax_ais.population.noise import fork
from probjax_ais.references.fitted import MAX_DENSE_SIZE, completed, pruned

_compiled_pilot, _compiled_fit = compiled(pilot.run_pilot), compiled(fit.learn_reference)


def solve(
    key: jax.Array,
    problem: Problem,
    goal: Goal,
    first: Estimation,
    allowance: ArrayLike,
    pauses: ArrayLike,
) -> Estimation:
    """Play rounds until they `has_stopped`, or have made about `allowance` more evaluations."""
    limit = first.num_evaluations(problem) + allowance
    # XLA fits so many marginals sooner than NumPy, compilation included.
    fit_reference = fit.learn_reference if problem.layout.size <= MAX_DENSE_SIZE else _compiled_fit

    def is_open(state: Estimation) -> jax.Array:
        return ~has_stopped(state, pauses) & (state.num_evaluations(problem) <= limit)

    def play(state: Estimation) -> Estimation:
        pilot_key, runs_key, review_key = (
            fork(fork(key, state.history.num_rounds), index) for index in range(3)
        )
        # Under vmap, a member that has stopped must give the others no work to wait for.
        state = state._replace(stage=xp.where(is_open(state), state.stage, xp.int32(Stage.DONE)))

        # 1. Optimisation finds a reference, or pilot SMC learns a schedule and a pool of points.
        ascends = ascent.is_due_in(problem, goal, state)
        state = _when(ascends, partial(ascent.ascend, pilot_key, problem, goal), state)
        state = _when(pilot.is_due_in(state), partial(_run_pilot, pilot_key, problem, goal), state)
        # 2. A reference is fitted to the pool.
        if problem.allows_references:
            fits = state.is_at(Stage.FIT, Stage.REFINE, Stage.REPAIR) & ~state.is_sending
            state = _when(fits, partial(fit_reference, problem), state)
        # 3. Independent AIS runs estimate the integral.
        state = _when(True, lambda state: runs.send(runs_key, problem, goal, state, limit), state)
        return _when(~state.is_sending, partial(finish, review_key), state)

    def finish(key: jax.Array, state: Estimation) -> Estimation:
        has_penalty = review.has_new_penalty(problem, state)
        return review.heed_penalty(has_penalty, _when(~has_penalty, partial(judge, key), state))

    def judge(key: jax.Array, state: Estimation) -> Estimation:
        # 4. The estimate is checked against the earlier rounds, and for rounding.
        state = review.note_findings(problem, goal, state)
        may_be_last = state.runs.weights.is_trusted & ~state.is_at(Stage.DONE)
        is_wanted = state.is_at(Stage.EXPLORE, Stage.FINAL) | may_be_last
        state = review.measure_rounding(problem, is_wanted, state)
        if problem.allows_references:
            state = _when(state.is_at(Stage.EXPLORE), partial(review.pool_prior_runs, key), state)
        # 5. Once, a search looks for modes that no run has visited.
        if problem.allows_search:
            look = partial(search.look_for_modes, key, problem, goal)
            state = _when(search.is_due_in(problem, goal, state), look, state)
        # 6. The policy stops, or orders another round.
        return review.order_next_round(problem, goal, state)

    return control.while_loop(is_open, play, first)


def replay(
    key: jax.Array,
    problem: Problem,
    goal: Goal,
    state: Estimation,
    allowance: ArrayLike,
    pauses: ArrayLike,
) -> Estimation:
    """Like `solve`, for one frozen round."""

    def finish(state: Estimation) -> Estimation:
        state = review.measure_rounding(problem, ~state.is_at(Stage.DONE), state)
        return review.note_findings(problem, goal, state)._replace(stage=xp.int32(Stage.DONE))

    limit = state.num_evaluations(problem) + allowance
    state = _when(True, lambda state: runs.send(key, problem, goal, state, limit), state)
    return _when(~state.is_sending, finish, state)


def has_stopped(state: Estimation, pauses: ArrayLike) -> jax.Array:
    """Whether the goal is met, the budget spent or a failure found; if `pauses`, a pilot due."""
    return state.is_at(Stage.DONE) | (state.is_at(Stage.EXPLORE) & pauses)


def _run_pilot(key: jax.Array, problem: Problem, goal: Goal, state: Estimation) -> Estimation:
    problem = problem.with_metric_of(state.route.source)
    work = state.spent * ~state.is_at(Stage.REPAIR)  # A repair is short.
    if problem.is_light(work, state.route.source):
        return pilot.run_pilot(key, problem, goal, state)
    return completed(_compiled_pilot(key, problem, goal, pruned(state)))


def _when(flag: Any, stage: Callable[[Estimation], Estimation], state: Estimation) -> Estimation:
    return control.when(flag, keeping_dtypes(stage), state)
