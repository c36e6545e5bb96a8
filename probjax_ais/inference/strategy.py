"""Deciding, from the rounds so far, what the next one does and how large it is."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from probjax_ais._jax.control import select
from probjax_ais.core.status import Status
from probjax_ais.inference.bridge import Origin
from probjax_ais.inference.measure import Route
from probjax_ais.inference.problem import Problem
from probjax_ais.inference.progress import Goal, Phase, Progress

# In batches of plain importance sampling: what a pilot must save to be worth its own cost.
_COST_OF_EXPLORING, _COST_OF_REFINING = 250, 100
# The variance of one weight, beyond which more runs are a worse buy than more steps.
_MAX_ANNEALED_VARIANCE = 1.5
# Plain weights that are worth fewer equal ones than this do not earn a larger trial.
_MIN_PLAIN_EFFECTIVE = 32
# A pilot from the prior may fall short of the tails. Beyond this variance, look again.
_ROUGH_VARIANCE = 0.25
_MAX_ANNEALED_TRIAL = 8
# A survey needs this many draws with weight, and may look through this many batches for them.
_MIN_LIVE, _MAX_SEARCH = 32, 128
_MAX_EFFORT, _MAX_ROUNDS = 10, 200
# Annealed weights with more variance than this prompt a plain round of equal cost, if all
# plain rounds so far were cheaper by that factor.
_POOR_VARIANCE, _PLAIN_LAG = 4, 16
# A final round is at most this many times the trial that sized it, if that had little support.
_MAX_GROWTH = 24


class _Order(NamedTuple):
    phase: ArrayLike
    origin: ArrayLike
    num_steps: ArrayLike
    num_batches: ArrayLike

    def route(self, last: Route) -> Route:
        source = last.source._replace(origin=jnp.asarray(self.origin))
        return last._replace(source=source, num_steps=jnp.asarray(self.num_steps))


def decide(progress: Progress, problem: Problem, goal: Goal) -> Progress:
    """Set the phase, route and size of the next round."""
    phase, route, tally, findings = (
        progress.phase,
        progress.route,
        progress.tally,
        progress.findings,
    )
    moments, size = tally.moments, progress.num_batches.astype(float)
    is_plain, left = route.num_steps == 0, goal.budget - progress.spent
    # A trial need only be good enough to size the next round.
    is_sound = jnp.where(phase == Phase.FINAL, moments.is_trusted, moments.is_informative)
    needed = _batches_needed(progress, problem, goal)
    cost = needed * route.cost(problem)

    lacks_starts = is_plain & (tally.num_live < _MIN_LIVE) & (size < _MAX_SEARCH)
    lacks_starts &= problem.own is None
    goes_on_to_fit = (phase == Phase.EXPLORE) & progress.may_fit & ~findings.prefers_prior
    needs_pilot = is_plain & _needs_pilot(progress, problem, is_sound, cost, left)
    is_barren = (moments.total == 0) & (route.source.origin != Origin.PRIOR)
    is_doubted = is_barren | (is_sound & (progress.doubt(goal) != Status.OK))
    # The ends of annealed runs show what the route reaches even when their weights do not.
    has_gap = (is_sound | ~is_plain) & jnp.any(findings.witnesses.leads(tally))
    has_outliers = ~is_plain & ~moments.is_trusted & (moments.variance > _POOR_VARIANCE)
    needs_repair = (has_gap | has_outliers) & progress.needs_witnesses & (findings.repairs_left > 0)
    steps_pay = (moments.variance > _MAX_ANNEALED_VARIANCE) & (cost < 0.8 * progress.last_cost)
    runs_fail = (moments.variance > 1) | (size >= _MAX_ANNEALED_TRIAL)
    needs_steps = ~is_plain & jnp.where(is_sound, steps_pay, runs_fail)
    is_too_small = needed > _MAX_GROWTH * size * jnp.maximum(moments.support / 100, 1)

    # More steps lower log(1 + variance) in proportion, but a poor trial understates it.
    stretch = jnp.where(is_sound, 1.5, jnp.clip(jnp.log1p(moments.variance), 1.5, 4))
    longer = jnp.ceil(stretch * route.num_steps)
    wider = jnp.where(moments.variance > problem.num_particles / 16, size, 2 * size)
    # Where the moves cannot mend a reference, more plain draws or another fit may.
    spent_here = size * route.cost(problem)
    tries_plain = needs_steps & ~is_sound & ~needs_repair & (route.source.origin != Origin.PRIOR)
    tries_plain &= (spent_here > _PLAIN_LAG * findings.plain_cost) & (
        moments.variance > _POOR_VARIANCE
    )
    findings = findings._replace(
        prefers_prior=findings.prefers_prior & ~is_doubted,
        plain_cost=jnp.maximum(findings.plain_cost, is_plain * spent_here),
        min_steps=jnp.where(tries_plain, longer, findings.min_steps),
    )
    stop = _Order(Phase.DONE, route.source.origin, route.num_steps, size)
    trial = stop._replace(phase=Phase.TRIAL)
    pilot = jnp.where(route.source.origin == Origin.PRIOR, Phase.EXPLORE, Phase.REFINE)
    fit = (Phase.FIT, Origin.PRIOR) if problem.own is None else (Phase.PROBE, Origin.OWN)
    order = _first_that_applies(
        (_is_over(progress, goal), stop),
        (lacks_starts & ~is_barren, stop._replace(phase=Phase.PROBE, num_batches=4 * size)),
        (goes_on_to_fit, _Order(*fit, 0, 2)),
        (needs_repair, stop._replace(phase=Phase.REPAIR)),
        (needs_pilot & ~is_barren, stop._replace(phase=pilot)),
        (is_doubted & ((findings.effort >= _MAX_EFFORT) | (left < progress.spent)), stop),
        (is_doubted, _Order(Phase.PROBE, Origin.PRIOR, 0, 1)),
        (tries_plain, trial._replace(num_steps=0, num_batches=spent_here / problem.num_particles)),
        (
            needs_steps,
            trial._replace(num_steps=longer, num_batches=jnp.minimum(wider, _MAX_ANNEALED_TRIAL)),
        ),
        (~is_sound, trial._replace(num_batches=3 * size)),
        (is_too_small, trial._replace(num_batches=needed / 8)),
        (True, stop._replace(phase=Phase.FINAL, num_batches=needed)),
    )
    order = _within_budget(order, progress, problem, left)
    return progress._replace(
        phase=jnp.asarray(order.phase),
        route=order.route(route),
        num_batches=jnp.asarray(order.num_batches),
        findings=findings,
        last_cost=jnp.where(is_sound & needs_steps, cost, progress.last_cost),
    )


def _first_that_applies(*rules: tuple[ArrayLike, _Order]) -> _Order:
    first = jnp.argmax(jnp.array([applies for applies, _ in rules]))
    orders = jnp.array([[jnp.asarray(x, float) for x in order] for _, order in rules])
    return _Order(*jnp.minimum(orders[first], 2**30).astype(jnp.int32))


def _is_over(progress: Progress, goal: Goal) -> jax.Array:
    status, tally = progress.verdict(goal), progress.tally
    is_accurate = (status == Status.OK) & (tally.moments.stderr <= goal.tolerance)
    has_searched = (progress.route.num_steps == 0) & (progress.num_batches >= _MAX_SEARCH)
    return (
        (progress.phase == Phase.DONE)
        | ((progress.phase == Phase.FINAL) & is_accurate)
        | (progress.num_rounds >= _MAX_ROUNDS)
        | (tally.health.status != Status.OK)
        | (status == Status.PRECISION_LOST)
        | ((status == Status.ZERO_WEIGHTS) & has_searched)
    )


def _batches_needed(progress: Progress, problem: Problem, goal: Goal) -> jax.Array:
    """Return the size of a final round that will meet the goal nearly every time."""
    moments = progress.tally.moments
    margin = 1.15 + 1.5 / jnp.sqrt(moments.support)
    for_evidence = margin * moments.variance / goal.tolerance**2
    for_draws = goal.min_effective * (1 + moments.variance)
    for_trust = 3 * moments.num_runs * moments.min_support / moments.support
    runs = jnp.maximum(jnp.maximum(for_evidence, for_draws), for_trust)
    return jnp.ceil(runs / problem.num_particles)


def _needs_pilot(
    progress: Progress, problem: Problem, is_sound: jax.Array, cost: jax.Array, left: jax.Array
) -> jax.Array:
    """Whether to survey from the source whose plain weights the last round has seen."""
    phase, findings, variance = progress.phase, progress.findings, progress.tally.moments.variance
    from_prior = progress.route.source.origin == Origin.PRIOR
    price = problem.num_particles * jnp.where(from_prior, _COST_OF_EXPLORING, _COST_OF_REFINING)
    annealed = progress.route._replace(num_steps=findings.min_steps.astype(jnp.int32))
    was_detour = (findings.min_steps > 0) & (cost > _MAX_ANNEALED_TRIAL * annealed.cost(problem))
    may_gain = from_prior | (findings.refinements_left > 0) | was_detour
    pays = (jnp.minimum(cost, left) > price) & may_gain
    count = progress.tally.moments.num_runs
    may_grow = (variance < count / _MIN_PLAIN_EFFECTIVE) & (count < price / 6)
    is_stuck = ~may_grow | (phase == Phase.FINAL)

    was_planned = (phase == Phase.PROBE) & ((findings.effort > 0) | (problem.own is not None))
    is_unrefined = ~from_prior & (findings.first_misfit > -jnp.inf) & problem.has_likelihood
    is_rough = is_unrefined & (jnp.maximum(findings.first_misfit, variance) > _ROUGH_VARIANCE)
    return was_planned | (is_rough & (left > price)) | jnp.where(is_sound, pays, is_stuck)


def _within_budget(order: _Order, progress: Progress, problem: Problem, left: jax.Array) -> _Order:
    """Spend what is left on a final round, if the round that was ordered would use most of it."""
    last = progress.route
    is_sized = (order.phase == Phase.TRIAL) | (order.phase == Phase.FINAL)
    batch_cost = order.route(last).cost(problem)
    wanted = jnp.where(is_sized, order.num_batches * batch_cost, 8 * problem.num_particles)
    is_short = (order.phase != Phase.DONE) & (
        wanted * jnp.where(order.phase == Phase.TRIAL, 3, 1) > left
    )

    # An untried route is worth the risk only if the last was of no use.
    keeps_route = ~is_sized | progress.tally.moments.is_informative | (batch_cost > left)
    origin, num_steps = select(keeps_route, (last.source.origin, last.num_steps), order[1:3])
    affordable = jnp.minimum(left // jnp.where(keeps_route, last.cost(problem), batch_cost), 2**30)
    final = _Order(Phase.FINAL, origin, num_steps, affordable.astype(jnp.int32))
    # A smaller round than the last would only replace its estimate by a worse one.
    stop = final._replace(phase=Phase.DONE, num_batches=progress.num_batches)
    rest = select(keeps_route & (affordable <= progress.num_batches), stop, final)
    return jax.tree.map(lambda x: x.astype(jnp.int32), select(is_short, rest, order))
