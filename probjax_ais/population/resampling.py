"""Resampling by counting offspring.

A float32 running sum over millions of weights is off by whole offspring and need not even
rise, so the sums here are in fixed point, where they are exact.
"""

import functools
from collections.abc import Callable

import jax
from jax.typing import ArrayLike

from probjax_ais._jax.arrays import (
    unless_on_host,
    xp,
)
from probjax_ais._jax.explicit_axes import replicate
from probjax_ais.core.checks import check_count, check_key
from probjax_ais.population import exchange, weights
from probjax_ais.population.noise import fork

type Scheme = Callable[[jax.Array, jax.Array, int], jax.Array]


def _scheme(draw: Scheme) -> Callable[[jax.Array, ArrayLike, int], jax.Array]:
    """Give a scheme its argument checks, and compile it."""
    compiled = unless_on_host(functools.partial(jax.jit, static_argnums=2))(draw)

    @functools.wraps(draw)
    def checked(key: jax.Array, log_weights: ArrayLike, num_samples: int) -> jax.Array:
        array = replicate(xp.asarray(log_weights))
        if array.ndim != 1 or array.size == 0:
            raise ValueError(f"log_weights must have shape (n,), but got {array.shape}.")
        array = array.astype(xp.result_type(array, xp.float32))
        return compiled(check_key(key), array, check_count("num_samples", num_samples))

    return checked


@_scheme
def systematic(key: jax.Array, log_weights: jax.Array, num_samples: int) -> jax.Array:
    """Draw at evenly spaced points, so each count is its expectation rounded up or down.

    Args:
        key: A random key.
        log_weights: Shape (n,), normalised or not. At least one must be finite.
        num_samples: How many indices to draw.

    Returns:
        Sorted int32 indices of shape (num_samples,), none of which has zero weight.

    Example:
        >>> systematic(jax.random.key(0), jax.numpy.log(jax.numpy.array([0.25, 0.0, 0.75])), 4)
        Array([0, 2, 2, 2], dtype=int32)
    """
    offset = fork(key, -1)[0]
    return _one_per_stratum(log_weights, num_samples, lambda stratum: offset)


@_scheme
def stratified(key: jax.Array, log_weights: jax.Array, num_samples: int) -> jax.Array:
    """Draw once from each of `num_samples` equal strata. Shapes are as for `systematic`."""
    offsets = jax.random.bits(key, (num_samples,), xp.uint32)
    return _one_per_stratum(
        log_weights, num_samples, functools.partial(exchange.gather, offsets, axis=0)
    )


@_scheme
def multinomial(key: jax.Array, log_weights: jax.Array, num_samples: int) -> jax.Array:
    """Draw independently, then sort. Shapes are as for `systematic`."""
    relative = weights.relative(log_weights)
    counts = _independent_counts(key, relative, num_samples, num_samples)
    return exchange.expand(exchange.cumsum(counts.astype(xp.int32)), num_samples)


@_scheme
def residual(key: jax.Array, log_weights: jax.Array, num_samples: int) -> jax.Array:
    """Keep the whole part of each expected count, and draw the rest independently.

    Shapes are as for `systematic`.
    """
    expected = _share_out(weights.relative(log_weights), num_samples)
    # An expected 2 that was computed as 1.9999999 still earns two sure offspring.
    sure = xp.floor(expected * (1 + 2 * xp.finfo(expected.dtype).eps)).astype(xp.int32)
    remainders = xp.maximum(expected - sure, 0)
    remainders = xp.where(xp.any(remainders > 0), remainders, expected)
    counts = sure + _independent_counts(key, remainders, num_samples - sure.sum(), num_samples)
    return exchange.expand(exchange.cumsum(counts.astype(xp.int32)), num_samples)


SORTED_SCHEMES = (systematic, stratified, multinomial, residual)


def _share_out(amounts: jax.Array, total: float) -> jax.Array:
    return amounts * (total / xp.sum(amounts))


def _running_sum(amounts: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Return the whole part of each running sum, and its fraction in units of 2**-32."""
    whole = xp.floor(amounts)
    fractions = ((amounts - whole) * 2.0**32).astype(xp.uint32)
    fraction = exchange.cumsum(fractions)
    carried = fraction < fractions  # The sum wrapped around.
    return exchange.cumsum(whole.astype(xp.int32) + carried), fraction


def _one_per_stratum(
    log_weights: jax.Array, num_samples: int, offset_in: Callable[[jax.Array], jax.Array]
) -> jax.Array:
    """Draw at one point of each stratum, which `offset_in` places in units of 2**-32."""
    whole, fraction = _running_sum(_share_out(weights.relative(log_weights), num_samples))
    ends = whole + (offset_in(whole) < fraction)
    # Rounding can leave the total just short, so the last particle with weight fills up.
    is_complete = (whole == whole[-1]) & (fraction == fraction[-1])
    return exchange.expand(xp.where(is_complete, num_samples, ends), num_samples)


def _independent_counts(
    key: jax.Array, amounts: jax.Array, num_draws: int | jax.Array, max_draws: int
) -> jax.Array:
    """Count the outcomes of `num_draws` draws in proportion to `amounts`."""
    edges, _ = _running_sum(_share_out(amounts, 2.0**30))
    points = (jax.random.bits(key, (max_draws,), xp.uint32) >> 2).astype(xp.int32)
    is_used = xp.arange(max_draws) < num_draws
    return exchange.count_between(edges, xp.where(is_used, xp.minimum(points, edges[-1] - 1), -1))
