"""A check on `update`: whether runs from the prior find mass that the old draws cannot reach."""

from typing import Any

import jax
import jax.numpy as jnp

from probjax_ais.core.pytrees import PyTree
from probjax_ais.core.run import run
from probjax_ais.population.layout import as_real_columns
from probjax_ais.tempering.posterior import PosteriorPath
from probjax_ais.tempering.samplers import smc
from probjax_ais.tempering.state import SamplerState

_SCOUT_ESS, _SCOUT_CORRELATION, _MAX_SCOUT_MOVES, _MAX_STEPS = 0.7, 0.6, 20, 2000
# The share of the posterior that may lie beyond the carried particles, and the number of
# independent draws that chance may put there.
_MAX_SHARE, _CHANCE_DRAWS = 0.04, 8
# Each range is widened at both ends by this share of its width.
_MARGIN = 0.25
# In median gaps between two draws. A thousand normal draws span about 7.
_MAX_RANGE = 20


def scout(
    key: jax.Array,
    prior_draws: PyTree,
    path: PosteriorPath,
    anchor: PyTree,
    move: Any,
    batch_size: int | None,
) -> tuple[SamplerState, Any]:
    """Return the end of a small run from the prior, and its number of evaluations."""
    kernel = smc(
        path.logprior,
        path.loglikelihood,
        move=move,
        target_ess=_SCOUT_ESS,
        target_correlation=_SCOUT_CORRELATION,
        num_mcmc_steps=_MAX_SCOUT_MOVES,
        batch_size=batch_size,
        on_nan="reject",
    )
    state, tuning = kernel.init(key, prior_draws), kernel.default_adaptation()
    ran = run(
        key,
        kernel,
        state,
        kernel.init_params(state),
        _MAX_STEPS,
        adaptor=tuning,
        collect="num_moves",
    )
    cost = kernel.mutation.move.num_evaluations(ran.params, anchor)
    return ran.state, len(state.log_weights) * (1 + cost * jnp.nansum(ran.trace["num_moves"]))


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
    found, known = as_real_columns(scouts.particles).T, as_real_columns(carried).T
    low, high = known.min(axis=0), known.max(axis=0)
    slack = _MARGIN * (high - low)
    typical_gap = jnp.median(jnp.abs(known - jnp.roll(known, 1, axis=0)), axis=0)
    # In a heavy tail, scouts that share one far ancestor would pass for a mode.
    is_light = high - low <= _MAX_RANGE * typical_gap
    is_beyond = is_light & ((found < low - slack) | (found > high + slack))
    gains_more = scout_gains > gains.max() + _MARGIN * jnp.ptp(gains) + 1
    shares = jnp.exp(scouts.log_weights)[:, None] * jnp.column_stack([is_beyond, gains_more])
    # Scouts that were trapped in a poor mode have little evidence to show for it.
    standing = jnp.exp(jnp.minimum(scouts.log_evidence - log_evidence, 0))
    missed = standing * jnp.max(jnp.sum(shares, axis=0))
    return (scouts.temperature == 1) & (missed > _MAX_SHARE + _CHANCE_DRAWS / num_effective)
