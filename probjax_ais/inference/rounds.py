"""The loop of rounds: pilots that learn a route, trials that size it, and a fresh final round."""

from functools import partial

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from probjax_ais.core.lanes import when
from probjax_ais.core.pytrees import select
from probjax_ais.inference import fitting, pilots
from probjax_ais.inference.bridge import Origin
from probjax_ais.inference.measure import measure
from probjax_ais.inference.problem import Problem
from probjax_ais.inference.progress import Goal, Phase, Progress
from probjax_ais.inference.strategy import decide

# Of the budget that is left, for a survey and the runs that first try its schedule.
_SHARE_OF_PILOT = 0.8


def solve(
    key: jax.Array, problem: Problem, goal: Goal, first: Progress, pauses: ArrayLike
) -> Progress:
    """Play rounds until the goal is met, the budget is spent or something fails.

    If `pauses`, stop also before the first pilot.
    """

    def is_open(progress: Progress) -> jax.Array:
        is_paused = pauses & (progress.phase == Phase.EXPLORE)
        return (progress.phase != Phase.DONE) & ~is_paused

    def play(progress: Progress) -> Progress:
        keys = jax.random.split(jax.random.fold_in(key, progress.num_rounds), 3)
        # Under vmap, a lane that has stopped must give the others no work to wait for.
        phase = jnp.where(is_open(progress), progress.phase, jnp.int32(Phase.DONE))
        progress = progress._replace(phase=phase)

        surveys = (phase == Phase.EXPLORE) | (phase == Phase.REFINE) | (phase == Phase.REPAIR)
        budget = jnp.where(surveys, _SHARE_OF_PILOT * (goal.budget - progress.spent), 0)
        progress = when(
            surveys, partial(pilots.send_pilot, keys[0], problem, goal, budget), progress
        )
        if problem.allows_references:
            fits = (progress.phase == Phase.FIT) | (progress.phase == Phase.REFINE)
            fits |= progress.phase == Phase.REPAIR
            progress = when(fits, partial(fitting.learn_reference, problem), progress)
        progress = send(keys[1], problem, goal, progress)
        if problem.allows_references:
            progress = when(
                progress.phase == Phase.EXPLORE, partial(pilots.debrief_scouts, keys[2]), progress
            )
        return decide(progress, problem, goal)._replace(num_rounds=progress.num_rounds + 1)

    return jax.lax.while_loop(is_open, play, first)


def send(key: jax.Array, problem: Problem, goal: Goal, progress: Progress) -> Progress:
    """Send as many of the round's batches as the budget allows."""
    route, findings, is_over = progress.route, progress.findings, progress.phase == Phase.DONE
    cost = route.cost(problem)
    count = jnp.minimum(progress.num_batches, (goal.budget - progress.spent) // cost)
    count = jnp.where(is_over, 0, count).astype(jnp.int32)
    tally = measure(key, problem, route, count, len(progress.tally.draws[1]))
    spent = progress.spent + cost * tally.moments.num_batches
    tally, count = select(is_over, (progress.tally, progress.num_batches), (tally, count))
    from_prior = route.source.origin == Origin.PRIOR
    nan_share = jnp.where(from_prior, tally.health.nan_share, progress.nan_share)
    progress = progress._replace(tally=tally, num_batches=count, spent=spent, nan_share=nan_share)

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
