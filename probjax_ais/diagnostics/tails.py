"""Whether importance weights have a tail too heavy for their error bar."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from probjax_ais.population import weights

_MIN_TAIL = 5
_MIN_RUNS = 5 * _MIN_TAIL
_GRID_SIZE = 48
# A tail that ends below this many times the mean weight is harmless, whatever its shape.
_HARMLESS_WEIGHT = 2.0


class TailDiagnostics(NamedTuple):
    """The health of independent importance weights. Each field has shape ().

    Attributes:
        pareto_k: The shape of their upper tail: moments of order 1 / k and above are infinite.
            -inf if the largest weights are all equal; NaN if all are zero, or only a few stand out
            from equal ones.
        ess: The effective sample size, as a fraction of the runs.
        log_weight_variance: Over the runs that have weight. Aim for 1 or less.
        is_reliable: Whether their variance seems finite, so that an error bar means something:
            `pareto_k` is below 0.5, or no weight is above twice the mean.
    """

    pareto_k: jax.Array
    ess: jax.Array
    log_weight_variance: jax.Array
    is_reliable: jax.Array


def tail_diagnostics(log_weights: ArrayLike) -> TailDiagnostics:
    """Fit a generalised Pareto law to the largest weights of independent runs.

    It uses the largest `min(n / 5, 3 sqrt(n))` weights, so `pareto_k` is uncertain by about 0.15
    at n = 1,000. No diagnostic sees a mode that no run has visited.

    Args:
        log_weights: Shape (n,) with n at least 25, normalised or not, such as those of `ais`.

    Example:
        >>> exponential = jax.random.exponential(jax.random.key(0), (10_000,))
        >>> [bool(tail_diagnostics(k * exponential).is_reliable) for k in (0.2, 0.9)]
        [True, False]
    """
    array = jnp.asarray(log_weights, float)
    if array.ndim != 1 or len(array) < _MIN_RUNS:
        raise ValueError(
            f"log_weights must have shape (n,) with n at least {_MIN_RUNS}, but got {array.shape}. "
            "Map over several sets with jax.vmap."
        )
    return _diagnose(array)


@jax.jit
def _diagnose(log_weights: jax.Array) -> TailDiagnostics:
    relative, size = weights.relative(log_weights), len(log_weights)
    largest, _ = jax.lax.top_k(relative, 1 + math.ceil(min(size / 5, 3 * math.sqrt(size))))
    shape = jnp.where(largest[0] > 0, _pareto_shape(largest[:-1] - largest[-1]), jnp.nan)
    is_reliable = (shape < 0.5) | (_HARMLESS_WEIGHT * jnp.mean(relative) > 1)
    variance = jnp.var(log_weights, where=weights.is_live(log_weights))
    return TailDiagnostics(shape, weights.ess(log_weights), variance, is_reliable)


def _pareto_shape(excesses: jax.Array) -> jax.Array:
    """Estimate k from falling excesses, by Zhang and Stephens's average over k / scale."""
    # Weights that tie with the threshold, as discrete ones do, are not in the tail.
    in_tail = excesses > 0
    size, excesses = jnp.sum(in_tail), excesses / excesses[0]
    quartile = jnp.maximum(excesses[(3 * size) // 4], 1e-30)
    quantiles = np.sqrt(_GRID_SIZE / (np.arange(_GRID_SIZE) + 0.5)) - 1
    rates = jnp.asarray(quantiles, float) / (3 * quartile) - 1

    def shape(rate: jax.Array) -> jax.Array:
        return jnp.mean(jnp.log1p(rate * excesses), where=in_tail)

    shapes = jax.vmap(shape)(rates)
    profile = jnp.nan_to_num(size * (jnp.log(rates / shapes) - shapes), nan=-jnp.inf)
    fitted = shape(jnp.sum(jax.nn.softmax(profile) * rates))
    return jnp.select([size == 0, size < _MIN_TAIL], [-jnp.inf, jnp.nan], fitted)
