"""What the next round does and how large it is, as a pure function of a few numbers."""

import enum
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
from jax.typing import ArrayLike

from probjax_ais._jax.arrays import as_float, xp
from probjax_ais._jax.control import select
from probjax_ais.core.status import Status
from probjax_ais.inference.paths import Origin
from probjax_ais.population.weight_moments import WeightMoments

MAX_REFINEMENTS, MAX_REPAIRS = 3, 6
# In batches of plain importance sampling: what a pilot must save to be worth its own cost.
_COST_OF_EXPLORING, _COST_OF_REFINING = 250, 100
# The variance of one weight, beyond which more runs are a worse buy than more steps.
_MAX_ANNEALED_VARIANCE = 1.5
# Plain weights that are worth fewer equal ones than this do not earn a larger trial.
_MIN_PLAIN_EFFECTIVE = 32
# A pilot from the prior may fall short of the tails. Beyond this variance, look again.
_ROUGH_VARIANCE = 0.25
_MAX_ANNEALED_TRIAL = 8
# A pilot needs this many draws with weight, and may look through this many batches for them.
_MIN_LIVE, _MAX_SEARCH = 32, 128
_MAX_EXPLORATIONS, _MAX_ROUNDS = 10, 200
# Annealed weights with more variance than this prompt a plain round of equal cost, if all
# plain rounds so far were cheaper by that factor.
_POOR_VARIANCE, _PLAIN_LAG = 4, 16
# A final round is at most this many times the trial that sized it, if that had little support.
_MAX_GROWTH = 24
_MAX_COUNT = 2**30

# Maps a number of steps to the evaluations in one batch of runs.
type BatchCost = Callable[[jax.Array], jax.Array]


class Stage(enum.IntEnum):
    """How a round begins. Each ends by sending batches of independent runs along the route."""

    PROBE = 0  # Weigh draws of the prior or of the user's reference, for a pilot to start from.
    EXPLORE = 1  # A pilot from the prior.
    FIT = 2  # Fit a reference to the pool.
    REFINE = 3  # A pilot from the reference, and another fit.
    REPAIR = 4  # Move the heaviest runs and any uncovered points, and fit again.
    TRIAL = 5
    FINAL = 6
    DONE = 7


class Goal(NamedTuple):
    """What the rounds must achieve, and how many evaluations they may use.

    Attributes:
        log_offsets: By `Origin`, what turns the log of a mean weight into log Z.
        may_fit: Whether a reference can give the estimate at all.
    """

    tolerance: jax.Array
    min_effective: jax.Array
    budget: jax.Array
    log_offsets: jax.Array
    may_fit: jax.Array


class History(NamedTuple):
    """What has been tried.

    Attributes:
        num_explorations: The pilots from the prior.
        refinements_left: How often the reference may still be replaced.
        repairs_left: How often a route that misses part of the posterior may still be repaired.
        first_misfit: Of a reference that has yet to be refined; else -inf.
        prefers_prior: Whether the prior has beaten the references.
        plain_cost: Of the largest round without annealing.
        min_steps: Fewer steps from a reference have been tried in vain.
        last_cost: Of reaching the goal, as of the last trial that had fewer steps.
    """

    num_rounds: jax.Array
    num_explorations: jax.Array
    refinements_left: jax.Array
    repairs_left: jax.Array
    first_misfit: jax.Array
    prefers_prior: jax.Array
    plain_cost: jax.Array
    min_steps: jax.Array
    last_cost: jax.Array

    @classmethod
    def first(cls) -> "History":
        """Return the history before any round."""
        zero, infinity = as_float(0), as_float(xp.inf)
        counts = xp.int32(MAX_REFINEMENTS), xp.int32(MAX_REPAIRS)
        return cls(xp.int32(0), zero, *counts, -infinity, xp.array(False), zero, zero, infinity)


class Order(NamedTuple):
    """A round: how it begins, where its runs start, and their length and number."""

    stage: ArrayLike
    origin: ArrayLike
    num_steps: ArrayLike
    num_batches: ArrayLike


class Outcome(NamedTuple):
    """What the last round showed, and the few facts about the problem that matter.

    Attributes:
        verdict: The status that its estimate deserves.
        has_failed: Whether a batch ended in a failure.
        is_doubted: Whether earlier rounds speak against the estimate.
        may_repair: Whether its runs started from a reference that was fitted to an exploration.
        lacks_pilot: Whether that was an ascent, whose gaps a pilot from the prior mends best.
        has_uncovered: Whether a run from the prior ended where these runs never went.
        lacks_modes: Whether the search has found a mode that these runs could not reach.
        has_nan: Whether the prior has NaN that the user did not allow, so that it cannot serve.
    """

    order: Order
    weights: WeightMoments
    num_live: jax.Array
    spent: jax.Array
    verdict: jax.Array
    has_failed: jax.Array
    is_doubted: jax.Array
    may_repair: jax.Array
    lacks_pilot: bool
    has_uncovered: jax.Array
    lacks_modes: jax.Array
    has_nan: ArrayLike
    has_likelihood: ArrayLike
    has_own_reference: bool
    num_particles: int
    num_coordinates: int


def decide(
    last: Outcome, history: History, goal: Goal, batch_cost: BatchCost
) -> tuple[Order, History]:
    """Return the next round: that of the first rule that applies, as far as the budget allows."""
    stage, origin, num_steps, num_batches = map(xp.asarray, last.order)
    weights, size, left = last.weights, as_float(num_batches), goal.budget - last.spent
    variance, is_plain, from_prior = weights.variance, num_steps == 0, origin == Origin.PRIOR
    # A trial need only be good enough to size the next round.
    is_sound = xp.where(stage == Stage.FINAL, weights.is_trusted, weights.is_informative)
    needed = batches_needed(weights, goal, last.num_particles)
    cost, spent_here = needed * batch_cost(num_steps), size * batch_cost(num_steps)

    is_barren = (weights.total == 0) & ~from_prior
    is_doubted = is_barren | (is_sound & last.is_doubted)
    gives_up = (history.num_explorations >= _MAX_EXPLORATIONS) | (left < last.spent)
    lacks_starts = is_plain & (last.num_live < _MIN_LIVE) & (size < _MAX_SEARCH)
    lacks_starts &= not last.has_own_reference
    goes_on_to_fit = (stage == Stage.EXPLORE) & goal.may_fit & ~history.prefers_prior
    needs_pilot = is_plain & _needs_pilot(last, history, is_sound, cost, left, batch_cost)
    # The ends of annealed runs show what the route reaches even when their weights do not.
    has_gap = (is_sound | ~is_plain) & last.has_uncovered
    has_outliers = ~is_plain & ~weights.is_trusted & (variance > _POOR_VARIANCE)
    # Outliers after a sound trial show a gap in an ascent's reference, which steps do not mend.
    is_doubted |= has_outliers & (stage == Stage.FINAL) & last.lacks_pilot & ~gives_up
    # One draw that outweighs all the rest, after a sound trial, has met an unknown mode.
    has_find = is_plain & (stage == Stage.FINAL) & (variance > weights.num_runs / 4)
    needs_repair = ((has_gap | has_outliers) & (not last.lacks_pilot)) | has_find
    needs_repair &= last.may_repair & (history.repairs_left > 0)
    steps_pay = (variance > _MAX_ANNEALED_VARIANCE) & (cost < 0.8 * history.last_cost)
    runs_fail = (variance > 1) | (size >= _MAX_ANNEALED_TRIAL)
    needs_steps = ~is_plain & xp.where(is_sound, steps_pay, runs_fail)
    # Where the moves cannot mend a reference, more plain draws or another fit may.
    tries_plain = needs_steps & ~is_sound & ~needs_repair & ~from_prior
    tries_plain &= (spent_here > _PLAIN_LAG * history.plain_cost) & (variance > _POOR_VARIANCE)
    is_too_small = needed > _MAX_GROWTH * size * xp.maximum(weights.support / 100, 1)

    # More steps lower log(1 + variance) in proportion, but a poor trial understates it.
    stretch = xp.where(is_sound, 1.5, xp.clip(xp.log1p(variance), 1.5, 4))
    longer = xp.ceil(stretch * as_float(num_steps))
    wider = xp.where(variance > last.num_particles / 16, size, 2 * size)
    stop = Order(Stage.DONE, origin, num_steps, size)
    trial = stop._replace(stage=Stage.TRIAL)
    fit = (Stage.PROBE, Origin.OWN) if last.has_own_reference else (Stage.FIT, Origin.PRIOR)
    pilot = xp.where(from_prior, Stage.EXPLORE, Stage.REFINE)
    precedes_pilot = (stage == Stage.PROBE) & from_prior & (history.num_explorations > 0)
    for_modes = xp.where(history.num_explorations > 0, Stage.FIT, Stage.EXPLORE)
    for_modes = xp.where(origin == Origin.FITTED, Stage.TRIAL, for_modes)
    order = _first_that_applies(
        (_is_over(last, history, goal), stop),
        (last.lacks_modes & ~precedes_pilot, Order(for_modes, origin, 0, 2)),
        (lacks_starts & ~is_barren, stop._replace(stage=Stage.PROBE, num_batches=4 * size)),
        (goes_on_to_fit, Order(*fit, 0, 2)),
        (needs_repair, stop._replace(stage=Stage.REPAIR)),
        (needs_pilot & ~is_barren, stop._replace(stage=pilot)),
        (is_doubted & gives_up, stop),
        (is_doubted, Order(Stage.PROBE, Origin.PRIOR, 0, 1)),
        (tries_plain, Order(Stage.TRIAL, origin, 0, spent_here / last.num_particles)),
        (needs_steps, Order(Stage.TRIAL, origin, longer, xp.minimum(wider, _MAX_ANNEALED_TRIAL))),
        (~is_sound, trial._replace(num_batches=3 * size)),
        (is_too_small, trial._replace(num_batches=needed / 8)),
        (True, stop._replace(stage=Stage.FINAL, num_batches=needed)),
    )
    return _within_budget(order, last, left, batch_cost), history._replace(
        num_rounds=history.num_rounds + 1,
        prefers_prior=history.prefers_prior & ~is_doubted,
        plain_cost=xp.maximum(history.plain_cost, is_plain * spent_here),
        min_steps=xp.where(tries_plain, longer, history.min_steps),
        last_cost=xp.where(is_sound & needs_steps, cost, history.last_cost),
    )


def batches_needed(weights: WeightMoments, goal: Goal, num_particles: int) -> jax.Array:
    """Return the size of a final round that will meet the goal nearly every time."""
    margin = 1.15 + 1.5 / xp.sqrt(weights.support)
    for_evidence = margin * weights.variance / goal.tolerance**2
    for_draws = goal.min_effective * (1 + weights.variance)
    for_trust = 3 * weights.num_runs * weights.min_support / weights.support
    return xp.ceil(xp.maximum(xp.maximum(for_evidence, for_draws), for_trust) / num_particles)


def _first_that_applies(*rules: tuple[ArrayLike, Order]) -> Order:
    chosen = xp.zeros(4, float)
    for applies, order in reversed(rules):
        chosen = xp.where(applies, xp.stack([as_float(x) for x in order]), chosen)
    return Order(*_as_counts(chosen))


def _as_counts(numbers: ArrayLike) -> jax.Array:
    return xp.minimum(xp.nan_to_num(numbers), _MAX_COUNT).astype(xp.int32)


def _is_over(last: Outcome, history: History, goal: Goal) -> jax.Array:
    stage, _, num_steps, num_batches = map(xp.asarray, last.order)
    is_accurate = (last.verdict == Status.OK) & (last.weights.stderr <= goal.tolerance)
    has_searched = (num_steps == 0) & (num_batches >= _MAX_SEARCH)
    return (
        (stage == Stage.DONE)
        | ((stage == Stage.FINAL) & is_accurate)
        | (history.num_rounds >= _MAX_ROUNDS)
        | last.has_failed
        | (last.lacks_modes & ~goal.may_fit)
        | (last.verdict == Status.PRECISION_LOST)
        | ((last.verdict == Status.ZERO_WEIGHTS) & has_searched)
    )


def _needs_pilot(
    last: Outcome,
    history: History,
    is_sound: jax.Array,
    cost: jax.Array,
    left: jax.Array,
    batch_cost: BatchCost,
) -> jax.Array:
    """Whether to run a pilot from the source whose plain weights the last round has seen."""
    stage, variance, count = last.order.stage, last.weights.variance, last.weights.num_runs
    from_prior = xp.equal(last.order.origin, Origin.PRIOR)
    price = last.num_particles * xp.where(from_prior, _COST_OF_EXPLORING, _COST_OF_REFINING)
    if not last.lacks_pilot:  # Trajectories and pools grow with the coordinates.
        price *= max(math.sqrt(last.num_coordinates) / 4, 1)
    annealed_cost = _MAX_ANNEALED_TRIAL * batch_cost(history.min_steps.astype(xp.int32))
    was_detour = (history.min_steps > 0) & (cost > annealed_cost)
    may_gain = from_prior | (history.refinements_left > 0) | was_detour
    pays = (xp.minimum(cost, left) > price) & may_gain
    may_grow = (variance < count / _MIN_PLAIN_EFFECTIVE) & (count < price / 6)
    is_stuck = ~may_grow | ((stage == Stage.FINAL) & (count > price / 32))

    is_repeat = (history.num_explorations > 0) | last.has_own_reference
    is_unrefined = ~from_prior & (history.first_misfit > -xp.inf) & last.has_likelihood
    is_rough = is_unrefined & (xp.maximum(history.first_misfit, variance) > _ROUGH_VARIANCE)
    was_planned = (is_repeat & (stage == Stage.PROBE)) | (from_prior & last.has_nan)
    return was_planned | (is_rough & (left > price)) | xp.where(is_sound, pays, is_stuck)


def _within_budget(order: Order, last: Outcome, left: jax.Array, batch_cost: BatchCost) -> Order:
    """Spend what is left on a final round, if the round that was ordered would use most of it."""
    stage, _, num_steps, num_batches = map(xp.asarray, order)
    is_sized = (stage == Stage.TRIAL) | (stage == Stage.FINAL)
    wanted = xp.where(is_sized, as_float(num_batches) * batch_cost(num_steps), 0)
    wanted = xp.where(is_sized, wanted, 8 * last.num_particles)
    is_short = (stage != Stage.DONE) & (xp.where(stage == Stage.TRIAL, 3 * wanted, wanted) > left)

    # An untried route is worth the risk only if the last was of no use.
    keeps_route = ~is_sized | last.weights.is_informative | (batch_cost(num_steps) > left)
    route = select(keeps_route, last.order, order)
    affordable = _as_counts(left // batch_cost(xp.asarray(route.num_steps)))
    final = route._replace(stage=xp.int32(Stage.FINAL), num_batches=affordable)
    # A smaller round than the last would only replace its estimate by a worse one.
    stop = last.order._replace(stage=xp.int32(Stage.DONE))
    rest = select(keeps_route & (affordable <= last.order.num_batches), stop, final)
    return select(is_short, rest, order)
