"""Carrying a population's weights and evidence to the next temperature."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp

from probjax_ais.core.status import Status, first_failure
from probjax_ais.population import weights
from probjax_ais.tempering.state import SamplerState


class Reweighted(NamedTuple):
    """The state at the next temperature, which is sound only if its status allows.

    Attributes:
        state: With the new weights, temperature, evidence and status.
        ess: The effective sample size of those weights, as a fraction.
        blame: Shape (n,), highest at a particle that caused a failure.
    """

    state: SamplerState
    ess: jax.Array
    blame: jax.Array


def reweight(
    state: SamplerState,
    temperature: jax.Array,
    logdensities: jax.Array,
    increments: jax.Array,
    stalled: jax.Array | bool,
    reject_nan: bool,
) -> Reweighted:
    """Reweight particles whose `logdensities` gain `increments`; both have shape (n,)."""
    size = len(increments)
    live = weights.is_live(state.log_weights)
    outside = live & jnp.isinf(logdensities)
    increments = jnp.where(jnp.isnan(logdensities), jnp.nan, increments)
    # A weight of zero is final, whatever the later ratios would be.
    increments = jnp.where(live & ~outside, increments, -jnp.inf)
    nan = jnp.isnan(increments)
    increments = jnp.where(nan, -jnp.inf if reject_nan else jnp.inf, increments)

    # With a mean of 1, equal weights are exactly 0 in logs and round no increment.
    log_weights = (state.log_weights + math.log(size)) + increments
    peak = weights.peak(log_weights)
    relative = jnp.exp(log_weights - peak)
    total = jnp.sum(relative)

    status = first_failure(
        {
            Status.INVALID_TEMPERATURE: ~jnp.all(jnp.isfinite(temperature)),
            Status.INVALID_DENSITY: jnp.isposinf(peak),
            # Rounding puts a few honest draws on the edge of an open support.
            Status.OUTSIDE_SUPPORT: ~weights.is_negligible(outside, state.log_weights),
            Status.STALLED: stalled,
            Status.ZERO_WEIGHTS: total == 0,
        }
    )
    log_gain = peak + jnp.log(total / size)
    log_evidence, remainder = weights.add_exactly(
        state.log_evidence, state.ledger.evidence_remainder, log_gain
    )
    new = state._replace(
        log_weights=(log_weights - peak) - jnp.log(jnp.maximum(total, 1)),
        temperature=temperature,
        log_evidence=log_evidence,
        status=status,
        ledger=state.ledger._replace(evidence_remainder=remainder),
    )
    if reject_nan:
        nan_share = jnp.sum(jnp.exp(state.log_weights), where=nan)
        new = new._replace(nan_share=state.nan_share + (1 - state.nan_share) * nan_share)
    blame = jnp.where(outside, 1, 2 * jnp.isposinf(increments))
    return Reweighted(new, weights.ess_from_sums(total, jnp.sum(relative**2), size), blame)
