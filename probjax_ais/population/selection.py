"""Choosing which particles go on to be moved."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from probjax_ais.core.packing import Packed
from probjax_ais.core.pytrees import pytree_dataclass
from probjax_ais.population import weights
from probjax_ais.population.resampling import SORTED_SCHEMES


class Selected(NamedTuple):
    """The parent of each chain (None if it is its own), and which chains are live."""

    parents: jax.Array | None
    live: jax.Array
    resampled: jax.Array
    log_weights: jax.Array


@pytree_dataclass
class Selection:
    """Resample with `scheme` (never if None) at an ESS below `threshold` (any if None)."""

    scheme: Packed | None
    threshold: ArrayLike | None

    def apply(
        self, key: jax.Array, log_weights: jax.Array, ess: jax.Array, num_chains: int
    ) -> Selected:
        """Select the starts of `num_chains` chains from a population with these weights."""
        size = len(log_weights)
        if self.scheme is None:
            return Selected(None, weights.is_live(log_weights), jnp.array(False), log_weights)
        scheme = self.scheme.unpack()

        def resample() -> Selected:
            parents = jnp.asarray(scheme(key, log_weights, num_chains))
            if parents.shape != (num_chains,) or not jnp.issubdtype(parents.dtype, jnp.integer):
                raise TypeError(
                    f"resampling must return {num_chains} integer indices, but returned "
                    f"{parents.dtype} of shape {parents.shape}."
                )
            if scheme not in SORTED_SCHEMES:  # The halves of a population need family order.
                parents = jnp.sort(parents)
            live = jnp.ones(num_chains, bool)
            return Selected(parents.astype(jnp.int32), live, jnp.array(True), weights.uniform(size))

        def keep() -> Selected:
            parents = jnp.arange(size, dtype=jnp.int32)
            return Selected(parents, weights.is_live(log_weights), jnp.array(False), log_weights)

        if self.threshold is None:
            return resample()
        return jax.lax.cond(ess < self.threshold, resample, keep)
