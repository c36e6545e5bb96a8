"""A check on `update`: whether runs from the prior find mass that the old draws cannot reach."""

from typing import Any

import jax

from probjax_ais._jax import control
from probjax_ais._jax.arrays import (
    xp,
)
from probjax_ais.core.pytrees import PyTree
from probjax_ais.densities.paths import Path
from probjax_ais.inference.tuned_smc import TunedSmc
from probjax_ais.population.layout import as_real_columns
from probjax_ais.tempering.samplers import smc
from probjax_ais.tempering.state import SamplerState, initial_state

_TARGET_ESS, _TARGET_CORRELATION, _MAX_MOVES, _MAX_STEPS = 0.7, 0.6, 20, 2000
# The share of the posterior that may lie beyond the carried particles, and the number of
# independent draws that chance may put there.
_MAX_SHARE, _CHANCE_DRAWS = 0.04, 8
# Each range is widened at both ends by this share of its width.
_MARGIN = 0.25
# In median gaps between two draws. A thousand normal draws span about 7.
_MAX_RANGE = 20


def anneal_prior(
    key: jax.Array, draws: PyTree, path: Path, move: Any, batch_size: int | None
) -> TunedSmc:
    """Return a small run from `draws` of the prior to the end of `path`."""
    options = {"target_ess": _TARGET_ESS, "target_correlation": _TARGET_CORRELATION}
    sampler = smc(path=path, move=move, batch_size=batch_size, on_nan="reject", **options)  # type: ignore[arg-type]
    first = TunedSmc.start(sampler, sampler.refresh(initial_state(draws, 0.0)))
    return control.while_loop(
        lambda run: run.is_open(_MAX_STEPS),
        lambda run: run.step(key, sampler, _MAX_MOVES)[0],
        first,
    )


def has_missed_mass(
    others: SamplerState,
    their_gains: jax.Array,
    carried: PyTree,
    gains: jax.Array,
    log_evidence: jax.Array,
    num_effective: jax.Array,
) -> jax.Array:
    """Whether much of the mass of the `others` lies outside the range of the carried particles.

    Ranges are those of each coordinate and of the gain in log-likelihood from the old data to the
    new, which is what sets a revived mode apart however many the coordinates.
    """
    found, known = as_real_columns(others.particles).T, as_real_columns(carried).T
    low, high = known.min(axis=0), known.max(axis=0)
    slack = _MARGIN * (high - low)
    typical_gap = xp.median(xp.abs(known - xp.roll(known, 1, axis=0)), axis=0)
    # In a heavy tail, particles that share one far ancestor would pass for a mode.
    is_light = high - low <= _MAX_RANGE * typical_gap
    is_beyond = is_light & ((found < low - slack) | (found > high + slack))
    gains_more = their_gains > gains.max() + _MARGIN * xp.ptp(gains) + 1
    shares = xp.exp(others.log_weights)[:, None] * xp.column_stack([is_beyond, gains_more])
    # Runs that were trapped in a poor mode have little evidence to show for it.
    standing = xp.exp(xp.minimum(others.log_evidence - log_evidence, 0))
    missed = standing * xp.max(xp.sum(shares, axis=0))
    return (others.temperature == 1) & (missed > _MAX_SHARE + _CHANCE_DRAWS / num_effective)
