"""One round of AIS on a schedule of any length up to a cap, and the schedule that it suggests."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.tree_util import Partial
from jax.typing import ArrayLike

from probjax_ais._jax.control import select
from probjax_ais.core.pytrees import PyTree
from probjax_ais.core.run import run
from probjax_ais.tempering.kernel import Sampler
from probjax_ais.tempering.scheduled import Scheduled, between
from probjax_ais.tempering.state import SamplerState

# The first schedule spans many orders of magnitude, since the prior may be vague.
_FIRST_POWER = 8
# Where nothing varies, even steps.
_LEAST_LENGTH = 1e-3


class Ruler(NamedTuple):
    """How far along the path each temperature lies. Spare rows repeat the last.

    Attributes:
        temperatures: Rising from 0 to 1.
        lengths: The running sum of the square root of each step's divergence.
    """

    temperatures: jax.Array
    lengths: jax.Array

    @classmethod
    def first(cls, cap: int) -> "Ruler":
        """Return a guess, with room for `cap` steps."""
        lengths = jnp.linspace(0, 1, cap + 1, dtype=float)
        return cls(lengths**_FIRST_POWER, lengths)

    def measured(self, temperatures: jax.Array, divergences: jax.Array) -> "Ruler":
        """Pool the `divergences` of some problems, shape (m, cap), unless all are NaN."""
        temperatures = jnp.pad(temperatures, (1, 0))
        steps = jnp.sqrt(jnp.nan_to_num(jnp.nanmean(divergences, axis=0)))
        lengths = jnp.pad(jnp.cumsum(steps), (1, 0)) + _LEAST_LENGTH * temperatures
        return select(jnp.isnan(divergences).all(), self, Ruler(temperatures, lengths))

    def divide(self, num_steps: ArrayLike) -> jax.Array:
        """Return the temperatures after `num_steps` steps of equal length, padded with 1."""
        steps = jnp.arange(1, len(self.lengths))
        marks = self.lengths[-1] * steps / num_steps
        ends = jnp.clip(jnp.searchsorted(self.lengths, marks), 1, len(steps))
        share = (marks - self.lengths[ends - 1]) / (self.lengths[ends] - self.lengths[ends - 1])
        inner = between(self.temperatures[ends - 1], self.temperatures[ends], share)
        # Rounding must not undo a step, nor leave one at 0, where no constraint holds.
        inner = jax.lax.cummax(jnp.clip(inner, jnp.finfo(inner.dtype).tiny, 1))
        return jnp.where(steps < num_steps, inner, 1)


def anneal(
    key: jax.Array,
    sampler: Sampler,
    draws: PyTree,
    params: PyTree,
    temperatures: jax.Array,
    num_steps: jax.Array,
) -> tuple[SamplerState, jax.Array]:
    """Take the first `num_steps` temperatures; return the end, and each step's divergence."""
    kernel = Scheduled(sampler, Partial(_row, temperatures, params), num_steps)
    first = jnp.int32(0), sampler.refresh(sampler.init(key, draws))
    result = run(key, kernel, first, None, len(temperatures), collect="divergence")
    return sampler.finalize(result.state[1]), result.trace["divergence"]


def _row(temperatures: jax.Array, params: PyTree, step: jax.Array) -> tuple[jax.Array, PyTree]:
    return temperatures[step - 1], params
