"""How well the chains of a waste-free run mix, from the variance of their mean weights."""

import jax
import jax.numpy as jnp

# The sums, once any step was not waste-free.
UNKNOWN = -1.0


def add_step(sums: jax.Array, log_weights: jax.Array, chain_length: int) -> jax.Array:
    """Add this step's variance, and what it would be had the chains never moved: (2,)."""
    chains = (jnp.exp(log_weights) * len(log_weights)).reshape(-1, chain_length) - 1
    squares = jnp.stack([jnp.mean(jnp.mean(chains, axis=1) ** 2), jnp.mean(chains**2)])
    return jnp.where(sums == UNKNOWN, sums, sums + squares / (len(chains) - 1))


def effective_length(variances: jax.Array) -> jax.Array:
    """Return how many independent states a chain was worth, from the sums over the steps."""
    actual, unmoved = variances[..., 0], variances[..., 1]
    length = jnp.where(actual < jnp.finfo(actual.dtype).eps ** 1.5, jnp.inf, unmoved / actual)
    return jnp.where(actual == UNKNOWN, jnp.nan, length)
