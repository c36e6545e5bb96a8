"""The loop of rounds: pilots that learn a route, trials that size it, and a fresh final round."""

from functools import partial

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from probjax_ais._jax.control import select, when
from probjax_ais.core.status import Status
from probjax_ais.inference import fitting, pilots
from probjax_ais.inference.bridge import Origin
from probjax_ais.inference.measure import Tally, measure
from probjax_ais.inference.problem import Problem
from probjax_ais.inference.progress import Goal, Phase, Progress
from probjax_ais.inference.strategy import decide

# Of the budget that is left, for a survey and the runs that first try its schedule.
_SHARE_OF_PILOT = 0.8


def solve(
    key: jax.Array,
    problem: Problem,
    goal: Goal,
    first: Progress,
    allowance: ArrayLike,
    pauses: ArrayLike,
) -> Progress:
    """Play rounds until they `has_stopped`, or have made about `allowance` more evaluations."""
    limit = first.position(problem) + allowance

    def is_open(progress: Progress) -> jax.Array:
        return ~has_stopped(progress, pauses) & (progress.position(problem) <= limit)

    def play(progress: Progress) -> Progress:
        keys = jax.random.split(jax.random.fold_in(key, progress.num_rounds), 3)
        # Under vmap, a lane that has stopped must give the others no work to wait for.
        phase = jnp.where(is_open(progress), progress.phase, jnp.int32(Phase.DONE))
        progress, is_new = progress._replace(phase=phase), ~progress.is_sending

        surveys = (phase == Phase.EXPLORE) | (phase == Phase.REFINE) | (phase == Phase.REPAIR)
        surveys &= is_new
        budget = jnp.where(surveys, _SHARE_OF_PILOT * (goal.budget - progress.spent), 0)
        progress = when(
            surveys, partial(pilots.send_pilot, keys[0], problem, goal, budget), progress
        )
        if problem.allows_references:
            fits = (progress.phase == Phase.FIT) | (progress.phase == Phase.REFINE)
            fits |= progress.phase == Phase.REPAIR
            progress = when(fits & is_new, partial(fitting.learn_reference, problem), progress)
        progress = _send(keys[1], problem, goal, progress, limit)
        return when(~progress.is_sending, partial(finish, keys[2]), progress)

    def finish(key: jax.Array, progress: Progress) -> Progress:
        progress = _settle(problem, goal, progress)
        if problem.allows_references:
            is_due = progress.phase == Phase.EXPLORE
            progress = when(is_due, partial(pilots.debrief_scouts, key), progress)
        return decide(progress, problem, goal)._replace(num_rounds=progress.num_rounds + 1)

    return jax.lax.while_loop(is_open, play, first)


def replay(
    key: jax.Array,
    problem: Problem,
    goal: Goal,
    progress: Progress,
    allowance: ArrayLike,
    pauses: ArrayLike,
) -> Progress:
    """Like `solve`, for one frozen round."""

    def finish(progress: Progress) -> Progress:
        return _settle(problem, goal, progress)._replace(phase=jnp.int32(Phase.DONE))

    progress = _send(key, problem, goal, progress, progress.position(problem) + allowance)
    return when(~progress.is_sending, finish, progress)


def has_stopped(progress: Progress, pauses: ArrayLike) -> jax.Array:
    """Whether the goal is met, the budget spent or a failure found; if `pauses`, a pilot due."""
    return (progress.phase == Phase.DONE) | (pauses & (progress.phase == Phase.EXPLORE))


def _send(
    key: jax.Array, problem: Problem, goal: Goal, progress: Progress, limit: jax.Array
) -> Progress:
    """Send the batches that the budget allows, but pause once past `limit` evaluations."""
    route, old, is_over = progress.route, progress.tally, progress.phase == Phase.DONE
    cost = route.cost(problem)
    count = jnp.minimum(progress.num_batches, (goal.budget - progress.spent) // cost)
    tally = select(progress.is_sending | is_over, old, Tally.empty(problem, len(old.draws[1])))
    for_now = jnp.maximum((limit - progress.spent) // cost, tally.moments.num_batches) + 1
    count, for_now = (
        jnp.where(is_over, 0, x).astype(jnp.int32) for x in (count, jnp.fmin(count, for_now))
    )
    tally = measure(key, problem, route, for_now, tally)
    is_sending = (tally.moments.num_batches < count) & (tally.health.status == Status.OK)
    return progress._replace(
        tally=tally,
        is_sending=is_sending,
        num_batches=jnp.where(is_over, progress.num_batches, count),
        spent=progress.spent + jnp.where(is_over | is_sending, 0, cost * tally.moments.num_batches),
    )


def _settle(problem: Problem, goal: Goal, progress: Progress) -> Progress:
    """Note what the round's batches have shown."""
    route, findings, tally = progress.route, progress.findings, progress.tally
    is_over = progress.phase == Phase.DONE
    from_prior = route.source.origin == Origin.PRIOR
    nan_share = jnp.where(from_prior, tally.health.nan_share, progress.nan_share)
    progress = progress._replace(nan_share=nan_share)

    # However heavy its tails, an unbiased estimate is 1e4 times too high at most once in 1e4.
    shortfall = jnp.maximum(1 - 5 * tally.moments.stderr - goal.tolerance, 1e-4)
    log_floor = jnp.fmax(findings.log_floor, progress.log_evidence(goal) + jnp.log(shortfall))
    # Hurried scouts reach only the modes that are easy to enter.
    counts = from_prior & ~((progress.phase == Phase.EXPLORE) & findings.is_hurried)
    witnesses = findings.witnesses.admit(tally.kept, counts)
    if problem.allows_references:
        is_due = progress.needs_witnesses & ~is_over
        witnesses = when(is_due, lambda old: old.facing(problem, route.source), witnesses)
    return progress._replace(findings=findings._replace(log_floor=log_floor, witnesses=witnesses))
