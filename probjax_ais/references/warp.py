"""Invertible maps that let a simple density stand for a complicated one."""

import abc
from typing import NamedTuple

import jax

from probjax_ais._jax.arrays import add_at, xp
from probjax_ais.references.pool import Pool


class Warp(abc.ABC):
    """A map from inner positions, shape (d, n), to those of the target."""

    @property
    @abc.abstractmethod
    def is_active(self) -> jax.Array:
        """False if it is the identity."""

    @abc.abstractmethod
    def apply(self, inner: jax.Array) -> jax.Array:
        """Map inner positions to those of the target."""

    @abc.abstractmethod
    def undo(self, columns: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Invert `apply`; also return the log of the factor (n,) by which volume shrinks."""

    @abc.abstractmethod
    def inner_scores(self, columns: jax.Array, scores: jax.Array) -> jax.Array:
        """Turn the scores of a density at `columns` into those of its law before `apply`."""

    @abc.abstractmethod
    def outer_scores(self, columns: jax.Array, inner_scores: jax.Array) -> jax.Array:
        """Invert `inner_scores`."""

    def straighten(self, pool: Pool) -> Pool:
        """Return the pool as it looks before `apply`."""
        inner, log_volume = self.undo(pool.columns)
        scores = self.inner_scores(pool.columns, pool.scores)
        return Pool(inner, pool.logdensities + log_volume, scores)


class Placing(NamedTuple):
    """Each coordinate is `shift + exp(log_scale) * inner`; or the slopes of these in its driver."""

    shifts: jax.Array
    log_scales: jax.Array


class Driven(Warp):
    """Shifts and scales each coordinate by a function of one other, its driver.

    No driver is itself driven, so the map inverts in one pass.
    """

    drivers: jax.Array  # Shape (d, 1).

    @abc.abstractmethod
    def placing(self, driving: jax.Array) -> tuple[Placing, Placing]:
        """Return the placing and its slopes, given the value of each coordinate's driver."""

    @property
    def pivots(self) -> jax.Array | float:
        """The inner position that goes to the shift."""
        return 0.0

    def apply(self, inner: jax.Array) -> jax.Array:
        shifts, log_scales = self._placing_at(inner)[0]
        return shifts + (inner - self.pivots) * xp.exp(log_scales)

    def undo(self, columns: jax.Array) -> tuple[jax.Array, jax.Array]:
        shifts, log_scales = self._placing_at(columns)[0]
        return self.pivots + (columns - shifts) * xp.exp(-log_scales), log_scales.sum(axis=0)

    def inner_scores(self, columns: jax.Array, scores: jax.Array) -> jax.Array:
        placing, slopes = self._placing_at(columns)
        pull = self._pull_on_drivers(columns - placing.shifts, scores, slopes)
        return scores * xp.exp(placing.log_scales) + pull

    def outer_scores(self, columns: jax.Array, inner_scores: jax.Array) -> jax.Array:
        placing, slopes = self._placing_at(columns)
        direct = inner_scores * xp.exp(-placing.log_scales)
        return direct - self._pull_on_drivers(columns - placing.shifts, direct, slopes)

    def _placing_at(self, columns: jax.Array) -> tuple[Placing, Placing]:
        return self.placing(columns[self.drivers[:, 0]])

    def _pull_on_drivers(self, offsets: jax.Array, scores: jax.Array, slopes: Placing) -> jax.Array:
        """Return how the log density and the log volume change as a driver carries others along."""
        rates = scores * (slopes.shifts + slopes.log_scales * offsets) + slopes.log_scales
        return add_at(xp.zeros_like(rates), self.drivers[:, 0], rates)
