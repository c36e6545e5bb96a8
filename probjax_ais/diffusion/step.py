"""One step of `diffusion_smc`: twist the weights, resample, and move down the grid."""

import math

import jax
import jax.numpy as jnp

from probjax_ais.core.status import Status, first_failure, or_else
from probjax_ais.diffusion.state import DiffusionInfo, DiffusionState
from probjax_ais.diffusion.steering import Scene, Steering, Transition
from probjax_ais.population import weights
from probjax_ais.population.noise import Noise
from probjax_ais.population.particles import take
from probjax_ais.population.reweighting import multiply
from probjax_ais.population.selection import Selected, Selection
from probjax_ais.population.step import Weighed, keep_last_good, resample_and_move

type Outcome = tuple[DiffusionState, DiffusionInfo]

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
    """Cross the scene's stride, or else keep the last good population."""
    # Noise hashes the key, so its draws are unrelated to those of the resampling.
    noise = Noise.of(key, len(state.log_weights))
    outlook = guide.look(noise.fork(0), scene, state.particles)
    log_twist, end_time = _moderate(outlook.log_twist, state.log_weights), scene.stride.end.time

    def twist() -> tuple[DiffusionState, jax.Array]:
        return _reweight(state, log_twist, state.particles, reject_nan=False)

    def finish() -> tuple[DiffusionState, jax.Array]:
        last = guide.finish(noise.fork(1), scene, state.particles, outlook.hints)
        new, ess = _reweight(state, last.log_factors, last.particles, scene.reject_nan)
        return _arrive(new._replace(finished=jnp.array(True)), last, end_time), ess

    def move(twisted: DiffusionState, selected: Selected) -> tuple[DiffusionState, None]:
        parts = state.particles, outlook.hints, log_twist
        particles, hints, own_twist = take(parts, selected.parents)  # type: ignore[arg-type]
        transition = guide.advance(noise.fork(1), scene, particles, hints)
        # The transition's factor waits for the next twist, which it is meant to cancel.
        bookkeeping = twisted.bookkeeping._replace(log_twist=own_twist - transition.log_factors)
        new = _arrive(
            twisted._replace(particles=particles, bookkeeping=bookkeeping), transition, end_time
        )
        return keep_last_good(state, new, new.bookkeeping.offender), None

    new, ess = jax.lax.cond(is_last, finish, twist)
    weighed = Weighed(new, ess, lambda: new.bookkeeping.offender, is_last)
    stepped = resample_and_move(key, state, weighed, selection, move)
    return stepped.state, DiffusionInfo(stepped.ess, stepped.resampled, stepped.ancestors)


def idle_info(state: DiffusionState) -> DiffusionInfo:
    """Return the info of a step that changed nothing."""
    ancestors = jnp.arange(len(state.log_weights), dtype=jnp.int32)
    return DiffusionInfo(weights.ess(state.log_weights), jnp.array(False), ancestors)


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
    state: DiffusionState, log_twist: jax.Array, suspects: jax.Array, reject_nan: bool
) -> tuple[DiffusionState, jax.Array]:
    """Put a new twist, which was found at `suspects`, in place of the old; also return the ESS."""
    factors = log_twist - state.bookkeeping.log_twist
    product = multiply(state.log_weights, factors, state.nan_share, reject_nan)
    failures = {Status.INVALID_DENSITY: product.is_invalid, Status.ZERO_WEIGHTS: product.is_zero}
    new = product.onto(state)
    bookkeeping = new.bookkeeping._replace(offender=take(suspects, jnp.argmax(product.offends)))
    return new._replace(status=first_failure(failures), bookkeeping=bookkeeping), product.ess


def _arrive(state: DiffusionState, transition: Transition, time: jax.Array) -> DiffusionState:
    """Put the moved particles in the state, with the status that they deserve."""
    particles, _, denoised = transition
    is_lost = ~jnp.all(jnp.isfinite(particles.reshape(len(particles), -1)), axis=1)
    start = take(state.particles, jnp.argmax(is_lost))
    offender = jnp.where(jnp.any(is_lost), start, state.bookkeeping.offender)
    return state._replace(
        particles=particles,
        time=time,
        status=or_else(first_failure({Status.INVALID_PREDICTION: jnp.any(is_lost)}), state.status),
        bookkeeping=state.bookkeeping._replace(offender=offender, denoised=denoised),
    )
