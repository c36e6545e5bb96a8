"""Deciding, from the rounds so far, what the next one does and how large it is."""

import enum
from typing import NamedTuple

import jax
import jax.numpy as jnp

from probjax_ais.core.status import Status, first_failure, or_else
from probjax_ais.inference.bridge import Origin
from probjax_ais.inference.measure import Route, Tally
from probjax_ais.inference.problem import Problem
from probjax_ais.inference.tally import MIN_SUPPORT
from probjax_ais.references.pool import Pool


class Phase(enum.IntEnum):
    """What a round does. Each ends by sending batches along the route."""

    PROBE = 0  # Weigh draws of the prior or of the user's reference, to be surveyed next.
    EXPLORE = 1  # Survey from the prior, then send scouts: runs that are never resampled.
    FIT = 2  # Fit a reference to the pool.
    REFINE = 3  # Survey from the reference, and fit again.
    TRIAL = 4
    FINAL = 5
    DONE = 6


class Goal(NamedTuple):
    """What the rounds must achieve, and what they may use.

    Attributes:
        log_offsets: By `Origin`, what turns the log of a mean weight into log Z.
    """

    tolerance: jax.Array
    min_effective: jax.Array
    budget: jax.Array
    log_offsets: jax.Array


class Exploration(NamedTuple):
    """What the routes from the prior have found, against which a reference is checked.

    Attributes:
        effort: 0 before the first exploration, and one more after each.
        length: Of the schedule from the prior.
        log_floor: A log Z that is too low to be believed.
        arrivals: Shape (n,). The highest log-likelihoods at which scouts have ended.
    """

    effort: jax.Array
    length: jax.Array
    log_floor: jax.Array
    arrivals: jax.Array


class Progress(NamedTuple):
    """The state between rounds. `tally` is from the last round, which used `route`."""

    index: jax.Array
    phase: jax.Array
    route: Route
    num_batches: jax.Array
    tally: Tally
    spent: jax.Array
    status: jax.Array
    nan_share: jax.Array
    exploration: Exploration
    pool: Pool | None
    pool_log_evidence: jax.Array
    may_fit: jax.Array
    is_rough: jax.Array  # Whether the reference is a poor fit to a pool from the prior alone.
    refinements_left: jax.Array
    last_cost: jax.Array  # Of reaching the goal, as of the trial before with fewer steps.


# In batches of plain importance sampling: what a pilot must save to be worth its own cost.
_COST_OF_EXPLORING, _COST_OF_REFINING = 250, 100
# Variances of one weight, beyond which more runs are a worse buy than more steps.
_MAX_PLAIN_VARIANCE, _MAX_ANNEALED_VARIANCE = 12.0, 1.5
_MAX_PLAIN_TRIAL = 16
# A survey needs this many draws with weight, and may look through this many batches for them.
_MIN_LIVE, _MAX_SEARCH = 32, 256
# So many independent runs reached the posterior that a like mode would hardly have gone unseen.
_MIN_ARRIVALS = 8
_MAX_EFFORT = 10
_MAX_GROWTH = 24


def verdict(progress: Progress, goal: Goal) -> jax.Array:
    """Return the status that the last round's estimate deserves."""
    tally, origin = progress.tally, progress.route.source.origin
    moments, exploration = tally.moments, progress.exploration
    log_evidence = moments.log_mean + goal.log_offsets[origin]
    loglikelihoods = tally.draws[1]
    typical = jnp.mean(loglikelihoods) - 2 * jnp.std(loglikelihoods) - 1
    is_fitted = (origin == Origin.FITTED) & (exploration.effort > 0)
    failure = first_failure(
        {
            Status.ZERO_WEIGHTS: moments.total == 0,
            Status.HEAVY_TAILS: ~moments.is_trusted,
            Status.PRECISION_LOST: tally.health.is_imprecise,
            Status.ROUTES_DISAGREE: log_evidence + 4 * moments.stderr < exploration.log_floor,
            Status.UNEXPLORED: is_fitted
            & (jnp.sum(exploration.arrivals >= typical) < _MIN_ARRIVALS),
        }
    )
    return or_else(or_else(progress.status, tally.health.status), failure)


def batches_needed(progress: Progress, problem: Problem, goal: Goal) -> jax.Array:
    """Return the size of a final round that will meet the goal nearly every time."""
    moments = progress.tally.moments
    margin = 1.15 + 1.5 / jnp.sqrt(moments.support)
    for_evidence = margin * moments.variance / goal.tolerance**2
    for_draws = goal.min_effective * (1 + moments.variance)
    for_trust = moments.count * jnp.minimum(4 * MIN_SUPPORT / moments.support, 4)
    runs = jnp.maximum(jnp.maximum(for_evidence, for_draws), for_trust)
    return jnp.ceil(runs / problem.num_particles)


def decide(progress: Progress, problem: Problem, goal: Goal) -> Progress:
    """Set the phase, route and size of the next round."""
    phase, route, moments = progress.phase, progress.route, progress.tally.moments
    origin, effort = route.source.origin, progress.exploration.effort
    status, size = verdict(progress, goal), progress.num_batches.astype(float)
    needed, left = batches_needed(progress, problem, goal), goal.budget - progress.spent
    is_plain, is_trusted, from_prior = (
        route.num_steps == 0,
        moments.is_trusted,
        origin == Origin.PRIOR,
    )
    cost = needed * route.cost(problem)

    has_failed = (progress.status != Status.OK) | (progress.tally.health.status != Status.OK)
    is_hopeless = (status == Status.PRECISION_LOST) | (
        (status == Status.ZERO_WEIGHTS) & is_plain & (size >= _MAX_SEARCH)
    )
    has_succeeded = (
        (phase == Phase.FINAL) & (status == Status.OK) & (moments.stderr <= goal.tolerance)
    )
    lacks_starts = is_plain & (progress.tally.num_live < _MIN_LIVE) & (size < _MAX_SEARCH)
    is_doubted = (status == Status.ROUTES_DISAGREE) | (status == Status.UNEXPLORED)
    pilot = jnp.where(from_prior, Phase.EXPLORE, Phase.REFINE)
    pilot_cost = problem.num_particles * jnp.where(
        from_prior, _COST_OF_EXPLORING, _COST_OF_REFINING
    )
    pilot_pays = (jnp.minimum(cost, left) > pilot_cost) & (
        from_prior | (progress.refinements_left > 0)
    )
    may_grow = (moments.variance < _MAX_PLAIN_VARIANCE) & (size < _MAX_PLAIN_TRIAL)
    has_own = problem.own is not None and problem.has_likelihood
    awaits_survey = (phase == Phase.PROBE) & ((effort > 0) | has_own)
    awaits_survey |= progress.is_rough & ~from_prior & (left > pilot_cost)
    needs_pilot = is_plain & (awaits_survey | jnp.where(is_trusted, pilot_pays, ~may_grow))
    steps_pay = (moments.variance > _MAX_ANNEALED_VARIANCE) & (cost < 0.8 * progress.last_cost)
    needs_steps = ~is_plain & jnp.where(is_trusted, steps_pay, (moments.variance > 1) | (size >= 8))
    # More steps lower log(1 + variance) in proportion, but a poor trial understates it.
    stretch = jnp.where(is_trusted, 1.5, jnp.clip(jnp.log1p(moments.variance), 1.5, 4))
    longer = jnp.ceil(stretch * route.num_steps)

    steps, stop = route.num_steps, (Phase.DONE, origin, route.num_steps, size)
    after_exploring = (Phase.FIT, origin, 0, 2)
    if problem.own is not None:
        after_exploring = (Phase.PROBE, Origin.OWN, 0, 2)
    # The first rule that applies gives the phase, origin, steps and batches.
    rules = [
        (has_failed | is_hopeless | has_succeeded | (phase == Phase.DONE), stop),
        (lacks_starts, (jnp.where(phase == Phase.PROBE, phase, Phase.TRIAL), origin, 0, 4 * size)),
        ((phase == Phase.EXPLORE) & progress.may_fit, after_exploring),
        (needs_pilot, (pilot, origin, 0, 2)),
        (is_doubted & (effort >= _MAX_EFFORT), stop),
        (is_doubted, (Phase.PROBE, Origin.PRIOR, 0, 1)),
        (
            needs_steps,
            (
                Phase.TRIAL,
                origin,
                longer,
                jnp.where(moments.variance > 30, size, jnp.minimum(2 * size, 8)),
            ),
        ),
        (~is_trusted, (Phase.TRIAL, origin, steps, jnp.where(is_plain, 3, 2) * size)),
        (
            needed > _MAX_GROWTH * size * jnp.maximum(moments.support / 100, 1),
            (Phase.TRIAL, origin, steps, needed / 8),
        ),
        (jnp.array(True), (Phase.FINAL, origin, steps, needed)),
    ]
    first = jnp.argmax(jnp.stack([applies for applies, _ in rules]))
    order = jnp.array([[jnp.asarray(x, float) for x in order] for _, order in rules])[first]
    new_phase, origin, steps, batches = jnp.minimum(order, 2**30).astype(jnp.int32)
    new = progress._replace(
        phase=new_phase,
        route=route._replace(source=route.source._replace(origin=origin), num_steps=steps),
        num_batches=batches,
        last_cost=jnp.where(is_trusted & needs_steps, cost, progress.last_cost),
    )
    return _within_budget(new, progress, problem, left)


def _within_budget(new: Progress, old: Progress, problem: Problem, left: jax.Array) -> Progress:
    """Spend what is left on a final round, if the round that was wanted would use most of it."""
    is_sized = (new.phase == Phase.TRIAL) | (new.phase == Phase.FINAL)
    wanted = new.num_batches * new.route.cost(problem)
    is_last = jnp.where(
        is_sized,
        wanted > left / jnp.where(new.phase == Phase.TRIAL, 3, 1),
        left < 8 * problem.num_particles,
    )
    is_last &= new.phase != Phase.DONE
    # The longer route is worth the risk only if the one before was of no use.
    keeps_route = ~is_sized | old.tally.moments.is_trusted | (new.route.cost(problem) > left)
    origin, steps = (
        jnp.where(is_last & keeps_route, before, after)
        for before, after in [
            (old.route.source.origin, new.route.source.origin),
            (old.route.num_steps, new.route.num_steps),
        ]
    )
    route = new.route._replace(source=new.route.source._replace(origin=origin), num_steps=steps)
    affordable = jnp.floor(left / route.cost(problem)).astype(jnp.int32)
    # A smaller round than the last would only replace its estimate by a worse one.
    is_futile = keeps_route & (affordable <= old.num_batches)
    phase = jnp.where(is_last, jnp.where(is_futile, Phase.DONE, Phase.FINAL), new.phase)
    batches = jnp.where(is_last, jnp.where(is_futile, old.num_batches, affordable), new.num_batches)
    return new._replace(phase=phase.astype(jnp.int32), route=route, num_batches=batches)
