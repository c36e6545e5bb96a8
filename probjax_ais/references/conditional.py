"""Many local coordinates that are Gaussian given a few global ones, as in most large models."""

import math
from typing import Any, NamedTuple

import jax

from probjax_ais._jax.arrays import product, set_at, xp
from probjax_ais.population.noise import Noise
from probjax_ais.references.student import Gaussian

# In standard deviations of a driver: beyond these, squares turn linear and products level off.
_BEND, _SATURATION = 2.0, 3.0
# The density of the globals reads no row of noise this far down.
_SPARE_ROWS = 2**19


class Conditional(NamedTuple):
    """A density on d coordinates: g global ones, and m blocks of b local ones.

    The globals are `frame.place(u)`, with u from `marginal`. The first k entries of u are the
    drivers. Standard normal locals are stretched along k sets of axes in turn, one for each.

    Attributes:
        rows: The globals' coordinates, then the locals', shape (g + m * b,). Spare places are d.
        marginal: A `FittedReference` on g coordinates. None stands for a flat density.
        means: The locals' mean for each of the `features` of u, shape (m * b, f).
        slopes: The log stretches for each of the features that hold drivers alone, which come
            first, shape (k, m * b, e).
        turns: From the axes of each driver but the first to those of the one before, shape
            (k - 1, m, b, b).
        root: From the axes of the first driver to the coordinates, shape (m, b, b).
        log_volume: That of `root`.
    """

    rows: jax.Array
    frame: Gaussian
    marginal: Any
    means: jax.Array
    slopes: jax.Array
    turns: jax.Array
    root: jax.Array
    inverse_root: jax.Array
    log_volume: jax.Array

    def draw(self, noise: Noise, size: int) -> jax.Array:
        """Return independent draws, shape (d, n)."""
        normals = noise.fork(_SPARE_ROWS).normal(len(self.means), self.means.dtype)
        return self.place(self.marginal.draw(noise), self._in_blocks(normals), size)

    def place(self, u: jax.Array, z: jax.Array, size: int) -> jax.Array:
        """Map u, shape (g, n), and standard locals, shape (m, b, n), to positions."""
        offsets = self.stretched(u, z).reshape(-1, u.shape[1])
        entries = [self.frame.place(u), offsets + product(self.means, self.features(u))]
        blank = xp.zeros((size + 1, u.shape[1]), offsets.dtype)
        return set_at(blank, self.rows, xp.concatenate(entries))[:size]

    def stretched(self, u: jax.Array, z: jax.Array) -> jax.Array:
        """Return the locals' offsets from their mean."""
        stretches = xp.exp(self.log_stretches(u))
        for stretch, axes in zip(stretches[::-1], [*self.turns[::-1], self.root], strict=True):
            z = product(axes, stretch * z)
        return z

    def log_volumes(self, u: jax.Array) -> jax.Array:
        """Return the log of the factor by which `place` enlarges volume, shape (n,)."""
        totals = self.slopes.sum(axis=(0, 1))
        stretched = product(totals, self.features(u)[: len(totals)])
        return stretched + self.log_volume + self.frame.log_volume

    def features(self, u: jax.Array) -> jax.Array:
        """Return the functions of u in which the locals' mean is linear, shape (f, n)."""
        first, second = self._factors(u)
        return (first * second[:, None]).reshape(-1, u.shape[1])

    def evaluate(self, columns: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Return the log density (n,) and its gradient (d, n)."""
        size, count = columns.shape
        entries, is_used = columns[xp.minimum(self.rows, size - 1)], (self.rows < size)[:, None]
        global_entries, local_entries = xp.split(entries, [len(self.frame.mean)])
        u = self.frame.whiten(global_entries)
        offsets = (local_entries - product(self.means, self.features(u))) * is_used[len(u) :]
        shrinks = xp.exp(-self.log_stretches(u))
        inverses = [self.inverse_root, *(turn.mT for turn in self.turns)]

        z, layers = self._in_blocks(offsets), []
        for shrink, inverse in zip(shrinks, inverses, strict=True):
            layers.append(z := shrink * product(inverse, z))
        values, scores = (0, 0) if self.marginal is None else self.marginal.evaluate(u)
        constant = xp.sum(is_used[len(u) :], dtype=z.dtype) * math.log(2 * math.pi) / 2
        values = values - xp.sum(z * z, axis=(0, 1)) / 2 - constant - self.log_volumes(u)

        pull, in_stretches = -z, xp.zeros((), z.dtype)
        for index in reversed(range(len(inverses))):
            rates = (1 + pull * layers[index]).reshape(-1, count)
            in_stretches = in_stretches + product(self.slopes[index].T, rates)
            pull = product(inverses[index].mT, shrinks[index] * pull)
        pull = pull.reshape(-1, count)
        spare = self.means.shape[1] - len(in_stretches)
        in_features = product(self.means.T, pull) + xp.pad(in_stretches, ((0, spare), (0, 0)))
        scores = scores - self.through_features(u, in_features)
        entries = xp.concatenate([product(self.frame.inverse_root.T, scores), pull])
        return values, set_at(xp.zeros((size + 1, count), z.dtype), self.rows, entries)[:size]

    def _in_blocks(self, entries: jax.Array) -> jax.Array:
        return entries.reshape(*self.root.shape[:2], -1)

    def log_stretches(self, u: jax.Array) -> jax.Array:
        """Return those along each set of axes, shape (k, m, b, n)."""
        logs = product(self.slopes, self.features(u)[: self.slopes.shape[2]])
        return logs.reshape(len(logs), *self.root.shape[:2], -1)

    def _factors(self, u: jax.Array) -> tuple[jax.Array, jax.Array]:
        drivers, ones = u[: len(self.slopes)], xp.ones_like(u[:1])
        levelled = _SATURATION * xp.tanh(drivers / _SATURATION)
        return xp.concatenate([ones, levelled]), xp.concatenate([ones, bent_square(drivers), u])

    def through_features(self, u: jax.Array, gradients: jax.Array) -> jax.Array:
        """Turn gradients in the features into those in u."""
        first, second = self._factors(u)
        table, count = gradients.reshape(len(second), len(first), -1), len(first) - 1
        in_first, in_second = xp.sum(table * second[:, None], 0)[1:], xp.sum(table * first, 1)[1:]
        for_drivers = in_first * (1 - (first[1:] / _SATURATION) ** 2)
        for_drivers += in_second[:count] * u[:count] / xp.hypot(1, u[:count] / _BEND)
        return xp.concatenate([in_second[count : 2 * count] + for_drivers, in_second[2 * count :]])


def bent_square(x: Any) -> jax.Array:
    """Return half the square near 0, which grows only linearly far out."""
    return _BEND * (xp.sqrt(_BEND**2 + x**2) - _BEND)
