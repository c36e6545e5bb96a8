"""Temperatures and params from a pilot, from which a schedule of any length follows."""

from collections.abc import Callable
from typing import NamedTuple

import jax
from jax.typing import ArrayLike

from probjax_ais._jax import control
from probjax_ais._jax.arrays import (
    as_float,
    set_at,
    xp,
)
from probjax_ais.core.pytrees import PyTree
from probjax_ais.population.particles import take

_MAX_KNOTS = 32
# A first guess spans many orders of magnitude, since the prior may be vague.
_FIRST_POWER = 8
# Where nothing varies, even steps.
_LEAST_LENGTH = 1e-3


class Schedule(NamedTuple):
    """Knots along a path. Every field but `num_knots` has a row for each; spare rows repeat.

    Attributes:
        temperatures: Where each knot is.
        lengths: The running sum of the square root of each stage's variance. Steps of equal
            length give the least variance in all.
        params: The move's, for the steps that lead up to each knot.
        num_knots: How many knots there are.
    """

    temperatures: jax.Array
    lengths: jax.Array
    params: PyTree
    num_knots: jax.Array

    @classmethod
    def empty(cls, params: PyTree) -> "Schedule":
        """Return a schedule with room for params like these."""
        rows = jax.tree.map(lambda x: xp.zeros((_MAX_KNOTS, *x.shape), x.dtype), params)
        return cls(xp.zeros(_MAX_KNOTS, float), xp.zeros(_MAX_KNOTS, float), rows, xp.int32(0))

    @classmethod
    def guess(cls, num_knots: int) -> "Schedule":
        """Return a schedule without params, for a path that is yet to be measured."""
        lengths = as_float(xp.arange(1, num_knots + 1)) / num_knots
        return cls(lengths**_FIRST_POWER, lengths, None, xp.int32(num_knots))

    def measured(self, temperatures: jax.Array, divergences: jax.Array) -> "Schedule":
        """Put knots at `temperatures`, unless the `divergences` (m, knots) there are all NaN."""
        steps = xp.sqrt(xp.nan_to_num(xp.nanmean(divergences, axis=0)))
        lengths = xp.cumsum(steps) + _LEAST_LENGTH * temperatures
        new = self._replace(temperatures=temperatures, lengths=lengths)
        return control.select(xp.isnan(divergences).all(), self, new)

    @property
    def length(self) -> jax.Array:
        """The length of the whole path. T steps give log weights a variance near length**2 / T."""
        return self.lengths[-1]

    def extend(self, temperature: jax.Array, length: jax.Array, params: PyTree) -> "Schedule":
        """Add a knot, or replace the last if it has this temperature."""
        is_new = (temperature > self.temperatures[-1]) | (self.num_knots == 0)
        old = control.cond(
            is_new & (self.num_knots == _MAX_KNOTS), Schedule._thin, lambda s: s, self
        )
        num_knots = old.num_knots + is_new
        is_spare = xp.arange(_MAX_KNOTS) >= num_knots - 1
        total = old.length + xp.where(is_new, xp.maximum(length, 1e-2), 0)
        return Schedule(
            xp.where(is_spare, temperature, old.temperatures),
            xp.where(is_spare, total, old.lengths),
            jax.tree.map(lambda rows, row: set_at(rows, num_knots - 1, row), old.params, params),
            num_knots,
        )

    def at(self, num_steps: jax.Array, step: jax.Array) -> tuple[jax.Array, PyTree]:
        """Return the temperature and params of `step`, counted from 1."""
        knot = xp.sum(self._last_steps(num_steps) < step)
        return self._temperature(knot, num_steps, step), take(self.params, knot)

    def divide(self, num_steps: ArrayLike) -> jax.Array:
        """Return the temperatures after `num_steps` equal steps, padded with 1 to a row a knot."""
        steps = xp.arange(1, len(self.lengths) + 1)
        knots = xp.searchsorted(self.lengths[:-1], self.length * steps / num_steps)
        # Rounding must not undo a step, nor leave one at 0, where no constraint holds.
        temperatures = self._temperature(knots, num_steps, steps)
        return jax.lax.cummax(xp.clip(temperatures, xp.finfo(temperatures.dtype).tiny, 1))

    def cost(self, num_steps: jax.Array, move_cost: Callable[[PyTree], ArrayLike]) -> jax.Array:
        """Return the evaluations in one run of `num_steps` steps, that of its start included."""
        counts = as_float(xp.diff(self._last_steps(num_steps), prepend=0))
        return 1 + xp.sum(counts * as_float(move_cost(self.params)))

    def _temperature(self, knot: jax.Array, num_steps: ArrayLike, step: jax.Array) -> jax.Array:
        """Interpolate on the way to `knot`: in logs, unless from 0."""
        start, first_length = (xp.where(knot > 0, rows[knot - 1], 0) for rows in self[:2])
        end, last_length = self.temperatures[knot], self.lengths[knot]
        mark = self.length * as_float(step) / as_float(num_steps)
        share = xp.clip((mark - first_length) / (last_length - first_length), 0, 1)
        inner = xp.where(start > 0, start * (end / start) ** share, end * share)
        return xp.where(step >= num_steps, 1, inner)

    def _last_steps(self, num_steps: jax.Array) -> jax.Array:
        before_end = (as_float(num_steps) * (self.lengths / self.length)).astype(xp.int32)
        return xp.where(self.lengths < self.length, before_end, num_steps)

    def _thin(self) -> "Schedule":
        """Drop the inner knot whose neighbours are closest."""
        dropped = 1 + xp.argmin(self.lengths[2:] - self.lengths[:-2])
        rows = xp.arange(_MAX_KNOTS)
        temperatures, lengths, params = take(self[:3], rows + (rows >= dropped))
        return Schedule(temperatures, lengths, params, self.num_knots - 1)
