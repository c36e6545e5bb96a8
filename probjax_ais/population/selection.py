"""Choosing which particles go on to be moved."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from probjax_ais._jax import control
from probjax_ais._jax.arrays import (
    xp,
)
from probjax_ais.core.packing import Code, Packed, pack_function
from probjax_ais.core.pytrees import pytree_dataclass
from probjax_ais.population import weights
from probjax_ais.population.resampling import SORTED_SCHEMES, Scheme


class Selected(NamedTuple):
    """The parent of each chain (None if it is its own), and which chains are live."""

    parents: jax.Array | None
    live: jax.Array
    resampled: jax.Array
    log_weights: jax.Array


@pytree_dataclass
class Selection:
    """Resample with `scheme` (never if None) at an ESS below `threshold` (any if None)."""

    scheme: Code | None
    threshold: ArrayLike | None

    @classmethod
    def of(cls, scheme: Scheme, threshold: ArrayLike | None) -> "Selection":
        """Check and wrap the arguments of a sampler."""
        is_ours = scheme in SORTED_SCHEMES
        return cls(Packed.of(scheme) if is_ours else pack_function("resampling", scheme), threshold)

    def apply(
        self, key: jax.Array, log_weights: jax.Array, ess: jax.Array, num_chains: int
    ) -> Selected:
        """Select the starts of `num_chains` chains from a population with these weights."""
        size = len(log_weights)
        if self.scheme is None:
            return Selected(None, weights.is_live(log_weights), xp.array(False), log_weights)
        scheme = self.scheme

        def resample() -> Selected:
            parents = xp.asarray(scheme.apply(_draw, key, log_weights, np.empty((num_chains, 0))))
            if parents.shape != (num_chains,) or not jnp.issubdtype(parents.dtype, jnp.integer):
                raise TypeError(
                    f"resampling must return {num_chains} integer indices, but returned "
                    f"{parents.dtype} of shape {parents.shape}."
                )
            if not isinstance(scheme, Packed):  # The halves of a population need family order.
                parents = xp.sort(parents)
            live = xp.ones(num_chains, bool)
            return Selected(parents.astype(xp.int32), live, xp.array(True), weights.uniform(size))

        def keep() -> Selected:
            parents = xp.arange(size, dtype=xp.int32)
            return Selected(parents, weights.is_live(log_weights), xp.array(False), log_weights)

        if self.threshold is None:
            return resample()
        return control.cond(ess < self.threshold, resample, keep)


def _draw(scheme: Scheme, key: jax.Array, log_weights: jax.Array, places: jax.Array) -> jax.Array:
    """The count travels as a length, which tracing leaves known."""
    return scheme(key, log_weights, len(places))
