"""A check on `update`: whether runs from the prior find mass that the old draws cannot reach."""

import jax
import jax.numpy as jnp

from probjax_ais.core.pytrees import PyTree
from probjax_ais.tempering.state import SamplerState

# The share of the posterior that may lie beyond the carried particles, and the number of
# independent draws that chance may put there.
_MAX_SHARE, _CHANCE_DRAWS = 0.04, 8
# Each range is widened at both ends by this share of its width.
_MARGIN = 0.25


def has_missed_mass(
    scouts: SamplerState,
    scout_gains: jax.Array,
    carried: PyTree,
    gains: jax.Array,
    log_evidence: jax.Array,
    num_effective: jax.Array,
) -> jax.Array:
    """Whether much of the scouts' mass lies outside the range of the carried particles.

    Ranges are those of each coordinate and of the gain in log-likelihood from the old data to the
    new, which is what sets a revived mode apart however many the coordinates.
    """
    found, known = _columns(scouts.particles), _columns(carried)
    low, high = known.min(axis=0), known.max(axis=0)
    slack = _MARGIN * (high - low)
    is_beyond = (found < low - slack) | (found > high + slack)
    gains_more = scout_gains > gains.max() + _MARGIN * jnp.ptp(gains) + 1
    shares = jnp.exp(scouts.log_weights)[:, None] * jnp.column_stack([is_beyond, gains_more])
    # Scouts that were trapped in a poor mode have little evidence to show for it.
    standing = jnp.exp(jnp.minimum(scouts.log_evidence - log_evidence, 0))
    missed = standing * jnp.max(jnp.sum(shares, axis=0))
    return (scouts.temperature == 1) & (missed > _MAX_SHARE + _CHANCE_DRAWS / num_effective)


def _columns(particles: PyTree) -> jax.Array:
    leaves = jax.tree.leaves(particles)
    return jnp.column_stack([x.reshape(len(x), x.size // len(x)).astype(float) for x in leaves])
