"""Resampling and moving a population that has just been reweighted."""

import jax

from probjax_ais._jax.arrays import (
    as_float,
    xp,
)
from probjax_ais.core.pytrees import PyTree
from probjax_ais.core.status import Status, first_failure
from probjax_ais.moves.composed import ComposedInfo
from probjax_ais.moves.ensemble import Starts
from probjax_ais.moves.metropolis import MoveInfo
from probjax_ais.population import weights
from probjax_ais.population.noise import Noise
from probjax_ais.population.particles import take, where
from probjax_ais.population.selection import Selection
from probjax_ais.tempering import health
from probjax_ais.tempering.mutation import Mutation
from probjax_ais.tempering.paths import Target
from probjax_ais.tempering.reweighting import Reweighted
from probjax_ais.tempering.state import Cache, SamplerInfo, SamplerState


def rejuvenate(
    key: jax.Array,
    reweighted: Reweighted,
    params: PyTree,
    targets: tuple[Target, Target],
    cache: Cache,
    selection: Selection,
    mutation: Mutation,
) -> tuple[SamplerState, SamplerInfo]:
    """Return the next population, and what happened on the way.

    `targets` are the densities before and after the reweighting.
    """
    (state, ess, _), (before, target) = reweighted, targets
    size = len(state.log_weights)
    selected = selection.apply(key, state.log_weights, ess, mutation.num_chains(size))
    particles, evaluation = state.particles, cache.evaluation
    ancestors = xp.arange(size, dtype=xp.int32)
    if selected.parents is not None:
        particles = take(particles, selected.parents)
        evaluation = take(evaluation, selected.parents, axis=-1)
        ancestors = xp.repeat(selected.parents, mutation.chain_length)

    # Noise hashes the key, so its draws are unrelated to those of the resampling.
    seeds = Noise.of(key, len(selected.live)).seeds
    moved = mutation.apply(target, params, Starts(particles, evaluation, selected.live, seeds))
    evaluation = moved.evaluation or mutation.evaluate(target, moved.particles)
    report = weights.average(moved.report, as_float(selected.live))
    num_moves = (moved.num_moves[0] + moved.num_moves[-1]) / 2  # Of the halves.
    info = SamplerInfo(ess, selected.resampled, ancestors, num_moves, *report)
    new = state._replace(
        particles=moved.particles,
        log_weights=selected.log_weights,
        ledger=state.ledger._replace(has_resampled=state.ledger.has_resampled | selected.resampled),
        cache=cache._replace(evaluation=evaluation),
    )
    if not mutation.move.is_built_in:
        new = _undo_invalid(
            new, target.combine(evaluation.values), take(state.particles, ancestors)
        )
    if isinstance(info.move, MoveInfo | ComposedInfo):
        num_nan = xp.round(info.move.nan_rate * health.num_chains(new, mutation) * num_moves)
        new = new._replace(num_nan_proposals=new.num_nan_proposals + num_nan)
    new = health.count_idle_steps(new, particles, info, mutation)
    return health.check_moves(new, before, evaluation, moved.has_gradient, mutation), info


def _undo_invalid(state: SamplerState, logdensities: jax.Array, starts: PyTree) -> SamplerState:
    """Fail if a user's move left the target's support, and put those particles back."""
    invalid = weights.is_live(state.log_weights) & ~xp.isfinite(logdensities)
    return state._replace(
        particles=where(invalid, starts, state.particles),
        status=first_failure({Status.INVALID_MOVE: xp.any(invalid)}),
        ledger=state.ledger._replace(offender=take(state.particles, xp.argmax(invalid))),
    )
