"""The variance of log Z from one run, and whether that run can be trusted.

The founders are split into families, which are nearly independent. To first order, the error of
log Z is the sum over families of all the weight that each gains by reweighting, so its variance
is the sum of their squares (Chan and Lai). That holds for any resampling scheme and any moves.
Resampling keeps order, so a family is a range of indices, and nothing is stored for each particle.

Families die out. When few are left their variance is set aside, and the particles found new ones.
"""

import math
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from probjax_ais._jax.explicit_axes import replicate
from probjax_ais.core.status import Status, first_failure
from probjax_ais.population import exchange, weights

_NUM_FAMILIES = 64
_MIN_EFFECTIVE_FAMILIES = 8
_MIN_EFFECTIVE_PARTICLES = 10
_MAX_VARIANCE = 0.5
# Beyond both of these, winners keep winning, and families die before they show the whole variance.
_MAX_INFLATION, _MAX_INFLATED_VARIANCE = 3.0, 0.18


class Genealogy(NamedTuple):
    """What the resamplings so far have shown.

    Attributes:
        ends: The index after each family's last particle.
        gains: The weight that each family has gained.
        closed_variance: That of log Z, from earlier sets of families.
        independent_variance: What the variance would be, had the moves drawn afresh.
        has_collapsed: Whether the weights ever fell on a few particles.
    """

    ends: jax.Array
    gains: jax.Array
    closed_variance: jax.Array
    independent_variance: jax.Array
    has_collapsed: jax.Array

    @classmethod
    def start(cls, num_particles: int) -> "Genealogy":
        """Return that of independent draws."""
        zero, gains = jnp.zeros((), float), jnp.zeros(_NUM_FAMILIES, float)
        return cls(_even_ends(num_particles), gains, zero, zero, jnp.array(False))

    def resampled(
        self, log_weights: jax.Array, parents: jax.Array, chain_length: int
    ) -> "Genealogy":
        """Count these weights, and follow sorted parents, each of which starts a chain."""
        weighed, size = self.weighed(log_weights, chain_length), len(log_weights)
        ends = exchange.count_below(parents, self.ends) * chain_length
        renews = _overlap(ends, size) * _MIN_EFFECTIVE_FAMILIES > 1
        return weighed._replace(
            ends=jnp.where(renews, _even_ends(len(parents)) * chain_length, ends),
            gains=jnp.where(renews, 0, weighed.gains),
            closed_variance=jnp.where(renews, weighed.variance, self.closed_variance),
        )

    @partial(jax.jit, static_argnums=2)  # Traced once, for the step, the error bar and the status.
    def weighed(self, log_weights: jax.Array, chain_length: int) -> "Genealogy":
        """Count the weights that the particles have gained since they were last resampled."""
        size = len(log_weights)
        excess = jnp.exp(log_weights) - 1 / size
        gains = jnp.diff(exchange.sum_below(excess, self.ends), prepend=0)
        # Gains sum to zero, which hides more of their variance the fewer families there are.
        gains /= jnp.sqrt(jnp.maximum(1 - _overlap(self.ends, size), 0.5))
        by_chain = excess.reshape(-1, chain_length).sum(axis=1)
        return self._replace(
            gains=self.gains + gains,
            independent_variance=self.independent_variance + jnp.sum(by_chain**2),
            has_collapsed=self.has_collapsed | _is_collapsed(log_weights),
        )

    @property
    def variance(self) -> jax.Array:
        """That of log Z, from the weights that have been counted."""
        return self.closed_variance + jnp.sum(self.gains**2)


@jax.jit
def log_evidence_stderr(genealogy: Genealogy | None, log_weights: jax.Array) -> jax.Array:
    """Return the standard error of log Z, for one population or a batch of them."""
    if genealogy is None:
        return jnp.full(log_weights.shape[:-1], jnp.nan, float)
    genealogy, log_weights = replicate((genealogy, log_weights))
    if log_weights.ndim > 1:
        return jax.vmap(log_evidence_stderr)(genealogy, log_weights)
    variance = genealogy.weighed(log_weights, 1).variance
    return jnp.where(jnp.any(weights.is_live(log_weights)), jnp.sqrt(variance), jnp.nan)


def judge(genealogy: Genealogy | None, log_weights: jax.Array) -> jax.Array:
    """Return the `Status` code that the estimate of log Z deserves."""
    last = (genealogy or Genealogy.start(len(log_weights))).weighed(log_weights, 1)
    is_inflated = last.variance > _MAX_INFLATION * last.independent_variance
    is_noisy = last.variance > _MAX_VARIANCE
    return first_failure(
        {
            Status.WEIGHTS_COLLAPSED: last.has_collapsed | (is_noisy & ~is_inflated),
            Status.POOR_MIXING: is_inflated & (last.variance > _MAX_INFLATED_VARIANCE),
        }
    )


def _is_collapsed(log_weights: jax.Array) -> jax.Array:
    """Whether a few particles have the weight, and more than one lucky draw is to blame.

    The sum of the weights' roots hardly notices one outlier. For lognormal weights, its square
    falls below the root of n where their mean becomes too low by about a nat.
    """
    roots = jnp.exp(log_weights / 2)
    is_few = jnp.sum(roots**4) * _MIN_EFFECTIVE_PARTICLES > 1
    return is_few & (jnp.sum(roots) ** 2 < math.sqrt(len(roots)))


def _even_ends(size: int) -> jax.Array:
    return jnp.asarray(np.arange(1, _NUM_FAMILIES + 1) * size // _NUM_FAMILIES, jnp.int32)


def _overlap(ends: jax.Array, size: int) -> jax.Array:
    """Return the chance that two particles are of one family."""
    return jnp.sum((jnp.diff(ends, prepend=0).astype(float) / size) ** 2)
