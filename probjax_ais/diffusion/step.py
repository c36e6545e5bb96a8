"""One step of `diffusion_smc`: twist the weights, resample, and move down the grid."""

import math
from typing import TypeAlias

import jax
import jax.numpy as jnp

from probjax_ais._jax.control import select
from probjax_ais.core.status import Status, first_failure, unless_zero
from probjax_ais.diffusion.state import DiffusionInfo, DiffusionState
from probjax_ais.diffusion.steering import Move, Scene, Steering
from probjax_ais.population import weights
from probjax_ais.population.noise import Noise
from probjax_ais.population.particles import take
from probjax_ais.population.reweighting import Product, multiply
from probjax_ais.population.selection import Selection

Outcome: TypeAlias = tuple[DiffusionState, DiffusionInfo]

# A particle with no twist of its own gets this share of a typical one.
_STAND_IN_SHARE = 0.25
# A log twist this far below the best stands for -inf.
_HARD_PENALTY = 1e6
_DEEPEST_GAP = 100.0


def take_step(
    key: jax.Array,
    state: DiffusionState,
    guide: Steering,
    scene: Scene,
    selection: Selection,
    is_last: jax.Array,
) -> Outcome:
    """Cross the scene's stride. The new state is sound only if its status allows."""
    size = len(state.log_weights)
    # Noise hashes the key, so its draws are unrelated to those of the resampling.
    noise = Noise.of(key, size)
    outlook = guide.look(noise.fork(0), scene, state.particles)

    def go_on() -> Outcome:
        log_twist = _moderate(outlook.log_twist, state.log_weights)
        new, product = _reweight(state, log_twist, reject_nan=False)
        selected = selection.apply(key, new.log_weights, product.ess, size)
        assert selected.parents is not None
        particles, hints, log_twist = take(
            (state.particles, outlook.hints, log_twist), selected.parents
        )
        move = guide.advance(noise.fork(1), scene, particles, hints)
        # The move's factor waits for the next twist, which it is meant to cancel.
        ledger = new.ledger._replace(log_twist=log_twist - move.log_factors)
        new = new._replace(log_weights=selected.log_weights, ledger=ledger)
        info = DiffusionInfo(product.ess, selected.resampled, selected.parents)
        return _conclude(new, particles, move, product), info

    def finish() -> Outcome:
        move = guide.finish(noise.fork(1), scene, state.particles, outlook.hints)
        new, product = _reweight(state, move.log_factors, scene.reject_nan)
        new = new._replace(finished=jnp.array(True))
        return _conclude(new, state.particles, move, product), idle_info(new)

    new, info = jax.lax.cond(is_last, finish, go_on)
    return new._replace(time=scene.stride.end.time), info


def idle_info(state: DiffusionState) -> DiffusionInfo:
    """Return the info of a step that led to `state` without resampling."""
    ancestors = jnp.arange(len(state.log_weights), dtype=jnp.int32)
    return DiffusionInfo(weights.ess(state.log_weights), jnp.array(False), ancestors)


def keep_last_good(old: DiffusionState, new: DiffusionState) -> DiffusionState:
    """Undo a step that failed. An estimate of Z = 0 is good, though it ends the run."""
    is_good = unless_zero(new.status) == Status.OK
    ledger = old.ledger._replace(offender=new.ledger.offender)
    return select(is_good, new, old._replace(status=new.status, ledger=ledger))


def _moderate(log_twist: jax.Array, log_weights: jax.Array) -> jax.Array:
    """Return a positive twist, whose logs are small enough to be divided out accurately."""
    known = jnp.isfinite(log_twist) & weights.is_live(log_weights)
    gaps = log_twist - weights.peak(jnp.where(known, log_twist, -jnp.inf))
    known &= gaps > -_HARD_PENALTY
    gaps = jnp.maximum(gaps, -_DEEPEST_GAP)
    # The paths of particles whose twist is zero, infinite or NaN may yet end well.
    typical = jnp.log(jnp.sum(jnp.exp(gaps), where=known) / jnp.sum(known))
    return jnp.where(known, gaps, jnp.nan_to_num(typical) + math.log(_STAND_IN_SHARE))


def _reweight(
    state: DiffusionState, log_twist: jax.Array, reject_nan: bool
) -> tuple[DiffusionState, Product]:
    """Put a new twist in place of the old."""
    factors = log_twist - state.ledger.log_twist
    product = multiply(state.log_weights, factors, state.nan_share, reject_nan)
    return product.onto(state), product


def _conclude(
    state: DiffusionState, starts: jax.Array, move: Move, product: Product
) -> DiffusionState:
    """Put the moved particles in the state, with the status that they deserve."""
    size = len(starts)
    is_lost = ~jnp.all(jnp.isfinite(move.particles.reshape(size, -1)), axis=1)
    rounding = jnp.finfo(move.log_factors.dtype).eps * jnp.abs(move.log_factors)
    is_imprecise = weights.average(rounding, jnp.exp(state.log_weights)) >= 1
    status = first_failure(
        {
            Status.INVALID_PREDICTION: jnp.any(is_lost),
            Status.INVALID_DENSITY: product.is_invalid,
            Status.ZERO_WEIGHTS: product.is_zero,
            Status.PRECISION_LOST: is_imprecise,
        }
    )
    offender = jnp.where(
        jnp.any(is_lost),
        take(starts, jnp.argmax(is_lost)),
        take(move.particles, jnp.argmax(product.offends)),
    )
    ledger = state.ledger._replace(offender=offender)
    return state._replace(particles=move.particles, status=status, ledger=ledger)
