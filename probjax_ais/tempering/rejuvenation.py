"""Moving a population that has just been reweighted and resampled."""

import jax

from probjax_ais._jax.arrays import (
    as_float,
    xp,
)
from probjax_ais.core.pytrees import PyTree
from probjax_ais.core.status import Status, first_failure
from probjax_ais.densities.paths import Target
from probjax_ais.moves.composed import ComposedInfo
from probjax_ais.moves.ensemble import Starts
from probjax_ais.moves.metropolis import MoveInfo
from probjax_ais.population import weights
from probjax_ais.population.noise import Noise
from probjax_ais.population.particles import take, where
from probjax_ais.population.selection import Selected
from probjax_ais.tempering import health
from probjax_ais.tempering.mutation import Mutation
from probjax_ais.tempering.state import Cache, SamplerState


def rejuvenate(
    key: jax.Array,
    params: PyTree,
    targets: tuple[Target, Target],
    cache: Cache,
    mutation: Mutation,
    state: SamplerState,
    selected: Selected,
) -> tuple[SamplerState, tuple[jax.Array, jax.Array, PyTree]]:
    """Return the moved population, with the number of moves, their acceptance rate and info.

    `targets` are the densities before and after the reweighting.
    """
    (before, target), particles, evaluation = targets, state.particles, cache.evaluation
    if selected.parents is not None:
        particles = take(particles, selected.parents)
        evaluation = take(evaluation, selected.parents, axis=-1)

    # Noise hashes the key, so its draws are unrelated to those of the resampling.
    seeds = Noise.of(key, len(selected.live)).seeds
    moved = mutation.apply(target, params, Starts(particles, evaluation, selected.live, seeds))
    evaluation = moved.evaluation or mutation.evaluate(target, moved.particles)
    report = weights.average(moved.report, as_float(selected.live))
    num_moves = as_float(moved.num_moves[0] + moved.num_moves[-1]) / 2  # Of the two halves.
    has_resampled = state.bookkeeping.has_resampled | selected.resampled
    new = state._replace(
        particles=moved.particles,
        bookkeeping=state.bookkeeping._replace(has_resampled=has_resampled),
        cache=cache._replace(evaluation=evaluation),
    )
    if not mutation.move.is_built_in:
        starts = jax.tree.map(lambda x: xp.repeat(x, mutation.chain_length, 0), particles)
        new = _undo_invalid(new, target.combine(evaluation.values), starts)
    if isinstance(report[1], MoveInfo | ComposedInfo):
        num_nan = xp.round(report[1].nan_rate * health.num_chains(new, mutation) * num_moves)
        new = new._replace(num_nan_proposals=new.num_nan_proposals + num_nan)
    new = health.count_idle_steps(new, particles, selected.resampled, report, mutation)
    new = health.check_moves(new, before, evaluation, moved.has_gradient, mutation)
    return new, (num_moves, report[0], report[1])


def _undo_invalid(state: SamplerState, logdensities: jax.Array, starts: PyTree) -> SamplerState:
    """Fail if a user's move left the target's support, and put those particles back."""
    invalid = weights.is_live(state.log_weights) & ~xp.isfinite(logdensities)
    return state._replace(
        particles=where(invalid, starts, state.particles),
        status=first_failure({Status.INVALID_MOVE: xp.any(invalid)}),
        bookkeeping=state.bookkeeping._replace(offender=take(state.particles, xp.argmax(invalid))),
    )
