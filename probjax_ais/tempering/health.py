"""Noticing moves that would give a wrong answer without any NaN."""

import functools

import jax
import numpy as np

from probjax_ais._jax.arrays import (
    xp,
)
from probjax_ais.core.pytrees import PyTree
from probjax_ais.core.status import Status, first_failure, or_else
from probjax_ais.densities.batch import Evaluation
from probjax_ais.densities.paths import Target
from probjax_ais.moves.ensemble import MoveReport
from probjax_ais.population import weights
from probjax_ais.population.layout import Layout
from probjax_ais.population.particles import count, take
from probjax_ais.tempering.mutation import Mutation
from probjax_ais.tempering.state import SamplerState

# A step is idle if its moves accept less than this,
_IDLE_ACCEPTANCE = 1e-3
# or accept nearly all and yet cover less than this share of every coordinate's variance.
_TIMID_ACCEPTANCE, _TIMID_REACH = 0.99, 1e-5
_NUM_PROBES = 32
# An adaptor needs a step or two to recover from a poor first guess.
_IDLE_STEPS_TO_STOP = 3
# Fewer proposals than this may all be rejected by chance.
_MIN_IDLE_PROPOSALS = 256


def num_chains(state: SamplerState, mutation: Mutation) -> jax.Array:
    """Return how many live chains the step that made `state` ran."""
    return xp.sum(weights.is_live(state.log_weights), dtype=float) / mutation.chain_length


def count_idle_steps(
    state: SamplerState,
    starts: PyTree,
    resampled: jax.Array,
    report: MoveReport,
    mutation: Mutation,
) -> SamplerState:
    """Note whether the moves from `starts` to this state went next to nowhere."""
    test, is_idle = functools.partial(_is_idle, resampled), None
    if mutation.num_moves and mutation.must_mix:
        is_idle = mutation.move.is_idle(test, starts, state.particles, report)
    if is_idle is None:
        return state
    steps = xp.where(is_idle, state.bookkeeping.idle_steps + 1, 0)
    return state._replace(bookkeeping=state.bookkeeping._replace(idle_steps=steps))


def check_moves(
    state: SamplerState,
    before: Target,
    evaluation: Evaluation,
    has_gradient: jax.Array,
    mutation: Mutation,
) -> SamplerState:
    """Give a population that has just been moved the status that it deserves."""
    is_in_range = mutation.move.is_in_range(state.particles) if mutation.num_moves else True
    failure = first_failure(
        {
            Status.UNKNOWN_CATEGORY: ~xp.all(is_in_range),
            Status.INVALID_GRADIENT: ~xp.any(has_gradient),
            Status.STUCK: is_stuck(state, mutation, _IDLE_STEPS_TO_STOP),
            Status.SUPPORT_GREW: _has_grown_support(state, before, evaluation),
        }
    )
    return state._replace(status=or_else(state.status, failure))


def _is_idle(resampled: jax.Array, starts: PyTree, ends: PyTree, rate: jax.Array) -> jax.Array:
    """Whether real-valued chains went next to nowhere; `ends` may hold all their states."""
    num_chains = count(starts)
    probes = np.linspace(0, num_chains - 1, min(num_chains, _NUM_PROBES)).astype(np.int32)
    layout = Layout.of(starts)
    before = layout.to_columns(take(starts, probes))
    after = layout.to_columns(take(ends, (probes + 1) * (count(ends) // num_chains) - 1))
    jumps, gaps = after - before, before - xp.roll(before, len(probes) // 2, axis=1)
    is_short = xp.all(xp.sum(jumps**2 - _TIMID_REACH * gaps**2 / 2, axis=1) <= 0)
    # Short steps cost AIS only variance, but they leave resampled copies together.
    is_timid = resampled & (rate > _TIMID_ACCEPTANCE) & is_short
    return (rate < _IDLE_ACCEPTANCE) | is_timid


def is_stuck(state: SamplerState, mutation: Mutation, min_steps: int) -> jax.Array:
    """Whether the last `min_steps` or more steps were idle, beyond what chance explains."""
    steps = state.bookkeeping.idle_steps
    num_proposals = steps * num_chains(state, mutation) * mutation.num_moves
    return (steps >= min_steps) & (num_proposals >= _MIN_IDLE_PROPOSALS)


def _has_grown_support(state: SamplerState, before: Target, evaluation: Evaluation) -> jax.Array:
    """Whether moves have found mass where the density `before` had none.

    It shows only where the terms at hand serve that temperature too.
    """
    if not before.has_fixed_terms:
        return xp.array(False)
    was_outside = xp.isneginf(before.combine(evaluation.values))
    return ~weights.is_negligible(was_outside, state.log_weights)
