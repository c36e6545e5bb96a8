"""One round: raise the temperature, refit the proposal, and draw a batch; or search for modes."""

import math

import numpy as np

from probjax_ais.inference.importance import search
from probjax_ais.inference.importance.calls import Calls
from probjax_ais.inference.importance.estimate import best_estimate
from probjax_ais.inference.importance.flow import Flow
from probjax_ais.inference.importance.job import Goal
from probjax_ais.inference.importance.known import Known
from probjax_ais.inference.importance.layers import Affine
from probjax_ais.inference.importance.mixture import FlowMixture, Sample
from probjax_ais.inference.importance.refitting import refit
from probjax_ais.inference.importance.state import State, Window
from probjax_ais.inference.importance.target import Batch
from probjax_ais.inference.importance.weighted import Weighted, num_effective, relative
from probjax_ais.inference.penalty import Penalty

_MAX_SEARCHES, _NEW_SHARE = 12, 0.4
# How long to look for any likelihood at all, and for any that differs from the rest.
_MAX_PRIOR_DRAWS, _MAX_FLAT_DRAWS = 2**16, 2**13
# A batch's share of effective draws: below the first the effort grows, above the second it falls.
_POOR, _GOOD = 0.13, 0.5
_GROWTH, _DECAY, _HIGH_EFFORT, _MAX_EFFORT = 1.4, 0.8, 20, 80
_POWER = 0.4  # Of the effort, by which the fits get more points.
# Each poor batch above this temperature asks for one more final batch, up to so many.
_LATE, _MAX_PATIENCE = 0.5, 4
_BATCH_PER_FITTED, _MAX_BATCH = 1.5, 2**18
_SCOUT_SHARE, _TILT = 0.2, 0.5


def is_done(state: State, goal: Goal) -> bool:
    """Whether the goal is met, or the prior has shown no likelihood to start from."""
    if state.mixture is None:
        return _num_drawn(state) >= _MAX_PRIOR_DRAWS
    estimate = best_estimate(state)
    if estimate is None or not state.has_searched:
        return False
    # Where proposals have been poor, a tail may take several rounds to show.
    is_settled = estimate.num_batches >= 2 + min(state.num_poor, _MAX_PATIENCE)
    return is_settled and estimate.shortfall(goal.tolerance, goal.min_effective) <= 1


def has_stalled(state: State) -> bool:
    """Whether no proposal comes near enough to the posterior."""
    return state.effort > _MAX_EFFORT


def play(rng: np.random.Generator, calls: Calls, goal: Goal, state: State) -> State:
    """Return the state after one more round."""
    if state.mixture is None:
        state = _probe(rng, calls, goal, state)
    elif state.finals and not state.has_searched:
        state = _search(rng, calls, goal, state)
    else:
        state = _adapt(rng, calls, goal, state)
    return state._replace(num_rounds=state.num_rounds + 1)


def _num_drawn(state: State) -> int:
    return sum(len(batch.points) for batch in state.batches)


def _probe(rng: np.random.Generator, calls: Calls, goal: Goal, state: State) -> State:
    """Draw from the prior until enough draws stand above any plateau to start from."""
    new = calls.draw(rng, None, max(_num_drawn(state) // 2, goal.num_particles))[0]
    batch = Batch.joined([*state.batches, new])
    values, count = np.fmax(batch.loglikelihoods, -np.inf), len(batch.points)
    penalty, is_last = Penalty.of(values), count >= _MAX_PRIOR_DRAWS
    floor = float(penalty.floor)
    if penalty.is_tentative and count >= _MAX_FLAT_DRAWS and values.max() <= floor:
        floor = -np.inf
    window, is_live = Window((None,), batch.logpriors[None]), values > floor
    state = state._replace(batches=(batch,), window=window, floor=floor)
    is_flat = values.min() == values.max() and count < _MAX_FLAT_DRAWS
    if is_flat or is_live.sum() < (2 if is_last else 8):
        return state
    flow = Flow((Affine.standardising(Weighted.of(batch.points, 1.0 * is_live)),))
    return state._replace(mixture=FlowMixture((flow,), np.ones(1)))


def _adapt(rng: np.random.Generator, calls: Calls, goal: Goal, state: State) -> State:
    assert state.mixture is not None
    weights = relative(state.batches[-1].log_weights(state.temperature, state.floor))
    efficiency, least = num_effective(weights) / len(weights), goal.num_fitted(calls.target.size)
    effort = _next_effort(state, efficiency, least)
    count = least * effort**_POWER
    # A good fit can leap further, since the surrogate needs no even weights.
    temperature = _next_temperature(state, count / 2 if efficiency > _GOOD else count)
    sample = state._replace(temperature=temperature).sample()
    tilted = _tilted(sample, state.mixture) if len(state.batches) > 1 else sample
    mixture = refit(rng, state.mixture, tilted, calls.target.geometry, 0.6 * count)
    num_poor = state.num_poor + bool(efficiency < _POOR and temperature > _LATE)
    state = state._replace(
        temperature=temperature, effort=effort, num_poor=num_poor, mixture=mixture
    )

    usual, is_final = (
        _BATCH_PER_FITTED * least * effort * len(mixture.flows) ** 0.3,
        temperature == 1,
    )
    proposal = mixture.flattened(0.8 if is_final else 0.5).with_scouts(sample, _SCOUT_SHARE)
    batch, derived = calls.draw(rng, proposal, math.ceil(_batch_size(state, goal, usual)))
    state = state.with_batch(batch, proposal)
    return state._replace(derived=(*state.derived, derived) if is_final else ())


def _next_effort(state: State, efficiency: float, least: float) -> float:
    """Return the effort after a batch with this share of effective draws."""
    is_poor = efficiency < (_POOR if state.effort < _HIGH_EFFORT else _POOR / 3)
    is_easy = efficiency > _GOOD
    if state.temperature < 1:  # A poor proposal does no harm while the temperature can rise.
        worth = num_effective(relative(state.sample().log_weights)) / (least * state.effort**_POWER)
        is_poor, is_easy = is_poor and worth < 1, worth > 1.5
    return max(state.effort * (_GROWTH if is_poor else _DECAY if is_easy else 1), 1)


def _tilted(sample: Sample, mixture: FlowMixture) -> Sample:
    """Favour the points that a mixture covers badly, so that the next one overtakes a tail."""
    log_ratios = sample.logdensities - mixture.logdensity(sample.points) - sample.log_mass
    return sample._replace(log_weights=sample.log_weights + _TILT * np.clip(log_ratios, 0, 4))


def _next_temperature(state: State, count: float) -> float:
    """Return the highest at which the recent draws are worth `count`, if it is no lower."""
    recent = state.recent

    def suffices(temperature: float) -> bool:
        return num_effective(relative(recent.log_weights(temperature, state.floor))) >= count

    if not suffices(state.temperature):
        return state.temperature
    if suffices(1):
        return 1.0
    low, high = math.log(max(state.temperature, 1e-300)), 0.0
    while high - low > 1e-3:
        middle = (low + high) / 2
        low, high = (middle, high) if suffices(math.exp(middle)) else (low, middle)
    return math.exp(low)


def _batch_size(state: State, goal: Goal, usual: float) -> float:
    """For a final batch, what the goal still needs, up to twice the estimate's draws."""
    if (estimate := best_estimate(state)) is None:
        return usual
    count = float(estimate.moments.num_runs)
    needed = 1.1 * count * (estimate.shortfall(goal.tolerance, goal.min_effective) - 1)
    # While the weights have outliers, more rounds teach more than larger ones.
    largest = min(2 * count, _MAX_BATCH) if estimate.moments.is_trusted else 2 * usual
    return max(min(needed, largest), usual)


def _search(rng: np.random.Generator, calls: Calls, goal: Goal, state: State) -> State:
    def logposterior(points: np.ndarray) -> np.ndarray:
        return calls.evaluate(points)[0].logdensities(1, state.floor)

    old, geometry = state.mixture, calls.target.geometry
    assert old is not None
    known = Known.of(old, state.sample())
    batches = [(batch.points, batch.logdensities(1, state.floor)) for batch in state.batches]
    flows, tested = search.find_modes(
        logposterior, known, batches, state.tested, geometry, goal.num_particles // 4
    )
    count = state.num_searches + 1
    is_over = not flows or count == _MAX_SEARCHES
    state = state._replace(num_searches=count, has_searched=is_over, tested=tested)
    if not flows:
        return state
    shares = np.append((1 - _NEW_SHARE) * old.shares, np.full(len(flows), _NEW_SHARE / len(flows)))
    mixture = FlowMixture((*old.flows, *flows), shares)
    size = 2 * goal.num_fitted(calls.target.size) * state.effort * len(flows) ** 0.7
    batch = calls.draw(rng, mixture, math.ceil(size))[0]
    return state.with_batch(batch, mixture)._replace(mixture=mixture, derived=())
