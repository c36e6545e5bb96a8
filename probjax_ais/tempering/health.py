"""Noticing moves and densities that would give a wrong answer without any NaN."""

import jax
import jax.numpy as jnp

from probjax_ais.moves.batch import Evaluation
from probjax_ais.moves.density import scale
from probjax_ais.population import weights
from probjax_ais.tempering.mutation import Mutation
from probjax_ais.tempering.paths import Target
from probjax_ais.tempering.state import SamplerState

# A step is idle if its moves accept less than this.
IDLE_ACCEPTANCE = 1e-3
# An adaptor needs a step or two to recover from a poor first guess.
IDLE_STEPS_TO_STOP = 3
# Fewer proposals than this may all be rejected by chance.
_MIN_IDLE_PROPOSALS = 256


def num_proposals(state: SamplerState, mutation: Mutation) -> jax.Array:
    """Return how many proposals the step that made `state` counted."""
    num_live = jnp.sum(weights.is_live(state.log_weights), dtype=float)
    return num_live * (mutation.num_moves / mutation.chain_length)


def is_stuck(state: SamplerState, mutation: Mutation, min_steps: int) -> jax.Array:
    """Whether the last `min_steps` or more steps were idle, beyond what chance explains."""
    steps = state.ledger.idle_steps
    return (steps >= min_steps) & (steps * num_proposals(state, mutation) >= _MIN_IDLE_PROPOSALS)


def has_lost_precision(state: SamplerState, target: Target, evaluation: Evaluation) -> jax.Array:
    """Whether rounding changes a typical particle's log density by about a nat."""
    terms = map(scale, target.coefficients, evaluation.values)
    magnitudes = jnp.stack([jnp.abs(term) for term in terms]).max(axis=0)
    typical = weights.average(magnitudes, jnp.exp(state.log_weights))
    return jnp.isfinite(typical) & (typical * jnp.finfo(typical.dtype).eps >= 1)
