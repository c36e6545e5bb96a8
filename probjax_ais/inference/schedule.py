"""Temperatures and params from a pilot, from which a schedule of any length follows."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from probjax_ais.core.pytrees import PyTree
from probjax_ais.population.particles import take
from probjax_ais.tempering.scheduled import between

_MAX_KNOTS = 32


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
        rows = jax.tree.map(lambda x: jnp.zeros((_MAX_KNOTS, *x.shape), x.dtype), params)
        return cls(jnp.zeros(_MAX_KNOTS, float), jnp.zeros(_MAX_KNOTS, float), rows, jnp.int32(0))

    @property
    def length(self) -> jax.Array:
        """The length of the whole path. T steps give log weights a variance near length**2 / T."""
        return self.lengths[-1]

    def extend(self, temperature: jax.Array, length: jax.Array, params: PyTree) -> "Schedule":
        """Add a knot, or replace the last if it has this temperature."""
        is_new = (temperature > self.temperatures[-1]) | (self.num_knots == 0)
        old = jax.lax.cond(
            is_new & (self.num_knots == _MAX_KNOTS), Schedule._thin, lambda s: s, self
        )
        num_knots = old.num_knots + is_new
        is_spare = jnp.arange(_MAX_KNOTS) >= num_knots - 1
        total = old.length + jnp.where(is_new, jnp.maximum(length, 1e-2), 0)
        return Schedule(
            jnp.where(is_spare, temperature, old.temperatures),
            jnp.where(is_spare, total, old.lengths),
            jax.tree.map(lambda rows, row: rows.at[num_knots - 1].set(row), old.params, params),
            num_knots,
        )

    def at(self, num_steps: jax.Array, step: jax.Array) -> tuple[jax.Array, PyTree]:
        """Return the temperature and params of `step`, counted from 1."""
        knot = jnp.sum(self._last_steps(num_steps) < step)
        start, first_length = (jnp.where(knot > 0, rows[knot - 1], 0) for rows in self[:2])
        end, last_length = self.temperatures[knot], self.lengths[knot]
        share = (self.length * step / num_steps - first_length) / (last_length - first_length)
        return jnp.where(step >= num_steps, 1, between(start, end, share)), take(self.params, knot)

    def cost(self, num_steps: jax.Array, move_cost: Callable[[PyTree], ArrayLike]) -> jax.Array:
        """Return the evaluations in one run of `num_steps` steps, that of its start included."""
        counts = jnp.diff(self._last_steps(num_steps), prepend=0).astype(float)
        return 1 + jnp.sum(counts * move_cost(self.params))

    def _last_steps(self, num_steps: jax.Array) -> jax.Array:
        before_end = (num_steps * (self.lengths / self.length)).astype(jnp.int32)
        return jnp.where(self.lengths < self.length, before_end, num_steps)

    def _thin(self) -> "Schedule":
        """Drop the inner knot whose neighbours are closest."""
        dropped = 1 + jnp.argmin(self.lengths[2:] - self.lengths[:-2])
        rows = jnp.arange(_MAX_KNOTS)
        temperatures, lengths, params = take(self[:3], rows + (rows >= dropped))
        return Schedule(temperatures, lengths, params, self.num_knots - 1)
