"""Choosing which particles go on to be moved."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from probjax_ais.core.packing import Packed
from probjax_ais.core.pytrees import pytree_dataclass, static
from probjax_ais.population import weights


class Selected(NamedTuple):
    """The parent of each chain (None if it is its own), and which chains are live."""

    parents: jax.Array | None
    live: jax.Array
    resampled: jax.Array
    log_weights: jax.Array


@pytree_dataclass
class Selection:
    """Resample with `scheme` (never if None), when the ESS is below `threshold` (always if None).

    Each selected particle starts a chain that supplies `chain_length` of the next population.
    """

    scheme: Packed | None
    threshold: ArrayLike | None
    chain_length: int = static()

    def num_chains(self, num_particles: int) -> int:
        """Return how many chains make up the population."""
        if num_particles % self.chain_length:
            raise ValueError(
                f"waste_free={self.chain_length} must divide the number of particles, "
                f"{num_particles}, because every chain supplies that many."
            )
        return num_particles // self.chain_length

    def apply(self, key: jax.Array, log_weights: jax.Array, ess: jax.Array) -> Selected:
        """Select from a population with these weights."""
        size = len(log_weights)
        if self.scheme is None:
            return Selected(None, weights.is_live(log_weights), jnp.array(False), log_weights)
        scheme, num_chains = self.scheme, self.num_chains(size)

        def resample() -> Selected:
            parents = jnp.asarray(scheme(key, log_weights, num_chains))
            if parents.shape != (num_chains,) or not jnp.issubdtype(parents.dtype, jnp.integer):
                raise TypeError(
                    f"resampling must return {num_chains} integer indices, but returned "
                    f"{parents.dtype} of shape {parents.shape}."
                )
            live = jnp.ones(num_chains, bool)
            return Selected(parents.astype(jnp.int32), live, jnp.array(True), weights.uniform(size))

        def keep() -> Selected:
            parents = jnp.arange(size, dtype=jnp.int32)
            return Selected(parents, weights.is_live(log_weights), jnp.array(False), log_weights)

        if self.threshold is None:
            return resample()
        return jax.lax.cond(ess < self.threshold, resample, keep)
