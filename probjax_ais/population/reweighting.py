"""Multiplying a population's weights by new factors."""

import math
from typing import Any, NamedTuple

import jax

from probjax_ais._jax.arrays import (
    xp,
)
from probjax_ais.population import weights


class Product(NamedTuple):
    """Weights after a multiplication, which are sound unless `is_invalid`.

    Attributes:
        log_weights: Normalised, or all -inf if `is_zero`; shape (n,).
        log_gain: The log of the weighted mean factor, by which the log evidence grows.
        ess: The effective sample size, as a fraction.
        nan_share: The share of weight that NaN factors have set to zero, in this and earlier steps.
        is_invalid: Whether any particle `offends`.
        is_zero: Whether no weight is left.
        offends: Which live particles have a factor of +inf, or a NaN that is not rejected.
    """

    log_weights: jax.Array
    log_gain: jax.Array
    ess: jax.Array
    nan_share: jax.Array
    is_invalid: jax.Array
    is_zero: jax.Array
    offends: jax.Array

    def onto(self, state: Any) -> Any:
        """Return a sampler's state with these weights, and their gain added to its evidence."""
        log_evidence, remainder = weights.add_exactly(
            state.log_evidence, state.bookkeeping.evidence_remainder, self.log_gain
        )
        return state._replace(
            log_weights=self.log_weights,
            log_evidence=log_evidence,
            nan_share=self.nan_share,
            bookkeeping=state.bookkeeping._replace(evidence_remainder=remainder),
        )


def multiply(
    log_weights: jax.Array, log_factors: jax.Array, nan_share: jax.Array, reject_nan: bool
) -> Product:
    """Multiply normalised weights by factors; both are logs of shape (n,)."""
    size = len(log_factors)
    # A weight of zero is final, whatever the later ratios would be.
    log_factors = xp.where(weights.is_live(log_weights), log_factors, -xp.inf)
    nan = xp.isnan(log_factors)
    log_factors = xp.where(nan, -xp.inf if reject_nan else xp.inf, log_factors)
    if reject_nan:
        nan_share += (1 - nan_share) * xp.sum(xp.exp(log_weights), where=nan)

    # With a mean of 1, equal weights are exactly 0 in logs and round no factor.
    products = (log_weights + math.log(size)) + log_factors
    peak = weights.peak(products)
    relative = xp.exp(products - peak)
    total = xp.sum(relative)
    return Product(
        log_weights=(products - peak) - xp.log(xp.maximum(total, 1)),
        log_gain=peak + xp.log(total / size),
        ess=weights.ess_from_sums(total, xp.sum(relative**2), size),
        nan_share=nan_share,
        is_invalid=xp.isposinf(peak),
        is_zero=total == 0,
        offends=xp.isposinf(log_factors),
    )


def rejects_nan(on_nan: str) -> bool:
    """Check `on_nan`, and return whether NaN counts as zero."""
    if on_nan not in ("raise", "reject"):
        raise ValueError(f"on_nan must be 'raise' or 'reject', but got {on_nan!r}.")
    return on_nan == "reject"
