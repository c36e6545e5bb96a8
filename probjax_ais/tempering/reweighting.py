"""Carrying a population's weights and evidence to the next temperature."""

import jax

from probjax_ais._jax.arrays import (
    xp,
)
from probjax_ais.core.pytrees import PyTree
from probjax_ais.core.status import Status, first_failure
from probjax_ais.population import weights
from probjax_ais.population.particles import take
from probjax_ais.population.reweighting import multiply
from probjax_ais.population.step import Weighed
from probjax_ais.tempering.state import SamplerState


def reweight(
    state: SamplerState,
    temperature: jax.Array,
    logdensities: jax.Array,
    increments: jax.Array,
    stalled: jax.Array | bool,
    reject_nan: bool,
) -> Weighed:
    """Reweight particles whose `logdensities` gain `increments`; both have shape (n,)."""
    outside = weights.is_live(state.log_weights) & xp.isinf(logdensities)
    increments = xp.where(xp.isnan(logdensities), xp.nan, increments)
    increments = xp.where(outside, -xp.inf, increments)
    product = multiply(state.log_weights, increments, state.nan_share, reject_nan)
    status = first_failure(
        {
            Status.INVALID_TEMPERATURE: ~xp.all(xp.isfinite(temperature)),
            Status.INVALID_DENSITY: product.is_invalid,
            # Rounding puts a few honest draws on the edge of an open support.
            Status.OUTSIDE_SUPPORT: ~weights.is_negligible(outside, state.log_weights),
            Status.STALLED: stalled,
            Status.ZERO_WEIGHTS: product.is_zero,
        }
    )
    new = product.onto(state)._replace(temperature=temperature, status=status)

    def find_offender() -> PyTree:
        return take(state.particles, xp.argmax(xp.where(outside, 1, 2 * product.offends)))

    return Weighed(new, product.ess, find_offender)
