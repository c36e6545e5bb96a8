"""Carrying a population's weights and evidence to the next temperature."""

import jax
import jax.numpy as jnp

from probjax_ais.core.pytrees import select
from probjax_ais.core.status import Status, first_failure
from probjax_ais.population import weights
from probjax_ais.population.particles import take
from probjax_ais.tempering.state import SamplerState

# Rounding puts a few honest draws on the edge of an open support. Dropping this share of
# them changes log Z by no more than the share itself.
_ROUNDED_OUT_SHARE = 1e-3


def reweight(
    state: SamplerState,
    temperature: jax.Array,
    logdensities: jax.Array,
    increments: jax.Array,
    stalled: jax.Array | bool,
    reject_nan: bool,
) -> SamplerState:
    """Return the state at `temperature`, or the old one with the status that prevents it.

    `logdensities` are the particles' at the old temperature, and `increments` their gains;
    both have shape (n,).
    """
    live, shares = weights.is_live(state.log_weights), jnp.exp(state.log_weights)
    outside = live & jnp.isneginf(logdensities)
    counted = live & ~outside
    nan = counted & (jnp.isnan(logdensities) | jnp.isnan(increments))
    invalid = counted & (jnp.isposinf(logdensities) | jnp.isposinf(increments))
    if not reject_nan:
        invalid |= nan

    # A weight of zero is final, whatever the later ratios would be.
    increments = jnp.where(counted & ~nan, increments, -jnp.inf)
    peak = weights.peak(increments)
    log_weights, log_sum = weights.normalise(state.log_weights + (increments - peak))
    # Measured against the old weights' own sum, so that their rounding does not pile up.
    log_gain = peak + (log_sum - weights.normalise(state.log_weights)[1])

    has_invalid = jnp.any(invalid)
    status = first_failure(
        {
            Status.INVALID_TEMPERATURE: ~jnp.all(jnp.isfinite(temperature)),
            Status.INVALID_DENSITY: has_invalid,
            Status.OUTSIDE_SUPPORT: jnp.sum(jnp.where(outside, shares, 0)) > _ROUNDED_OUT_SHARE,
            Status.STALLED: stalled,
            Status.ZERO_WEIGHTS: jnp.isneginf(log_sum),
        }
    )
    log_evidence, remainder = _add(state.log_evidence, state.ledger.evidence_remainder, log_gain)
    nan_share = state.nan_share
    if reject_nan:
        nan_share += (1 - nan_share) * jnp.sum(jnp.where(nan, shares, 0))

    advances = (status == Status.OK) | (status == Status.ZERO_WEIGHTS)
    new = log_weights, temperature, log_evidence, remainder, nan_share
    old = state.log_weights, state.temperature, state.log_evidence, state.ledger.evidence_remainder
    log_weights, temperature, log_evidence, remainder, nan_share = select(
        advances, new, (*old, state.nan_share)
    )
    offender = take(state.particles, jnp.argmax(jnp.where(has_invalid, invalid, outside)))
    return state._replace(
        log_weights=log_weights,
        temperature=temperature,
        log_evidence=log_evidence,
        status=status,
        nan_share=nan_share,
        ledger=state.ledger._replace(evidence_remainder=remainder, offender=offender),
    )


def _add(total: jax.Array, remainder: jax.Array, term: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Add with Kahan's compensation: a long schedule sums many small, similar terms."""
    term = term + remainder
    new_total = total + term
    return new_total, jnp.where(jnp.isfinite(new_total), term - (new_total - total), 0)
