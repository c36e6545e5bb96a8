"""Many local coordinates that are Gaussian given a few global ones, as in most large models."""

from typing import Any, NamedTuple

import jax

from probjax_ais._jax.arrays import as_float, product, set_at, xp
from probjax_ais.population.noise import GAMMA_ROWS, Noise
from probjax_ais.references import skew
from probjax_ais.references.student import Gaussian

# In standard deviations of a driver: where its curves level off.
_NEAR, _FAR = 2.5, 6.0
# The density of the globals reads no row of noise this far down.
_SPARE_ROWS = 2**19
# The locals follow a t law that is nearly Gaussian, but whose log stays moderate however far out.
DEGREES_PER_LOCAL = 8
# With more log stretch in all, rounding would part the draws from the density.
_MAX_LOG_STRETCH, _MAX_POWER = 6.0, 12.0


class Conditional(NamedTuple):
    """A density on d coordinates: g global ones, and m blocks of b local ones.

    The globals are `frame.place(u)`, with u from `marginal`. The first k entries of u are the
    drivers. Standardised locals are stretched along k sets of axes in turn, one for each.

    Attributes:
        rows: The globals' coordinates, then the locals', shape (g + m * b,). Spare places are d.
        marginal: A `FittedReference` on g coordinates. None stands for a flat density.
        means: The locals' mean for each of the `features` of u, shape (m * b, f).
        slopes: The log stretches for each of the features that hold drivers alone, which come
            first, shape (k, m * b, e).
        skews: Between -1 and 1. They bend the standardised locals first, shape (m, b, 1).
        scalings: Each driver multiplies each local's own precision by `1 + a * expm1(r * driver)`.
            These are a and r, shape (2, k, m * b, 1). They undo a non-centred parametrisation.
        pivots: The part of the mean that is scaled too, shape (m * b, 1).
        turns: From the axes of each driver but the first to those of the one before, shape
            (k - 1, m, b, b).
        root: From the axes of the first driver to the coordinates, shape (m, b, b).
        power: Of the standardised locals' t law: half of its degrees plus their number.
        log_peak: The log density at its centre, with no stretch and a flat marginal.
    """

    rows: jax.Array
    frame: Gaussian
    marginal: Any
    means: jax.Array
    slopes: jax.Array
    skews: jax.Array
    scalings: jax.Array
    pivots: jax.Array
    turns: jax.Array
    root: jax.Array
    inverse_root: jax.Array
    power: jax.Array
    log_peak: jax.Array

    def draw(self, noise: Noise, size: int) -> jax.Array:
        """Return independent draws, shape (d, n)."""
        z = standard_locals(noise.fork(_SPARE_ROWS), len(self.means), self.means.dtype)
        return self.place(self.marginal.draw(noise), self._in_blocks(z), size)

    def place(self, u: jax.Array, z: jax.Array, size: int) -> jax.Array:
        """Map u, shape (g, n), and standard locals, shape (m, b, n), to positions."""
        z = z + self.skews * skew.bend(z)
        offsets = (self.stretched(u, z).reshape(-1, u.shape[1]) + self.pivots) * self.widths(u)[0]
        entries = [self.frame.place(u), offsets + product(self.means, self.features(u))]
        blank = xp.zeros((size + 1, u.shape[1]), offsets.dtype)
        return set_at(blank, self.rows, xp.concatenate(entries))[:size]

    def linear_root(self, size: int) -> jax.Array:
        """Return the slopes of `place` at the centre, shape (d, d), on the host."""
        steps = xp.eye(len(self.rows), dtype=self.root.dtype)[:, self.rows < size] / 2
        u, z = xp.split(xp.concatenate([steps, -steps], axis=1), [len(self.frame.mean)])
        return xp.subtract(*xp.split(self.place(u, self._in_blocks(z), size), 2, axis=1))

    def widths(self, u: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Return the locals' factors by `scalings`, and the slopes of their logs (k, m * b, n)."""
        shares, rates = self.scalings
        powers = shares * xp.exp(xp.clip(rates * u[: len(rates), None], -_MAX_POWER, _MAX_POWER))
        precisions = 1 - shares + powers
        return 1 / xp.sqrt(xp.prod(precisions, axis=0)), powers / precisions * (-rates / 2)

    def stretched(self, u: jax.Array, z: jax.Array) -> jax.Array:
        """Return the locals' offsets from their mean, before their `widths`."""
        stretches = xp.exp(self.log_stretches(u))
        for stretch, axes in zip(stretches[::-1], [*self.turns[::-1], self.root], strict=True):
            z = transformed(axes, stretch * z)
        return z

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
        widths, drifts = self.widths(u)
        scaled = (local_entries - product(self.means, self.features(u))) / widths
        offsets = (scaled - self.pivots) * is_used[len(u) :]
        logs = self.log_stretches(u)
        shrinks = xp.exp(-logs)
        inverses = [self.inverse_root, *(turn.mT for turn in self.turns)]

        z, layers = self._in_blocks(offsets), []
        for shrink, inverse in zip(shrinks, inverses, strict=True):
            layers.append(z := shrink * transformed(inverse, z))
        z, slopes, curves = skew.undo(z, self.skews)
        bends = 1 + self.skews * slopes
        values, scores = (0, 0) if self.marginal is None else self.marginal.evaluate(u)
        # The spare places stay zero, and any margin of a t law is a t law of as many degrees.
        degrees = DEGREES_PER_LOCAL * len(self.means)
        spread = xp.sum(z * z, axis=(0, 1)) / degrees
        values += self.log_peak - self.power * xp.log1p(spread) - xp.sum(logs, axis=(0, 1, 2))
        values -= xp.sum(xp.log(widths * bends.reshape(-1, count)), axis=0)

        pull = -2 * self.power / degrees / (1 + spread) * z
        pull = (pull - self.skews * curves / bends) / bends
        in_stretches = xp.zeros((), z.dtype)
        for index in reversed(range(len(inverses))):
            rates = (1 + pull * layers[index]).reshape(-1, count)
            in_stretches = in_stretches + product(self.slopes[index].T, rates)
            pull = transformed(inverses[index].mT, shrinks[index] * pull)
        pull = pull.reshape(-1, count)
        in_widths, pull = xp.sum(drifts * (1 + pull * scaled), axis=1), pull / widths
        spare = self.means.shape[1] - len(in_stretches)
        in_features = product(self.means.T, pull) + xp.pad(in_stretches, ((0, spare), (0, 0)))
        scores = scores - self.through_features(u, in_features)
        scores = scores - xp.pad(in_widths, ((0, len(u) - len(in_widths)), (0, 0)))
        entries = xp.concatenate([product(self.frame.inverse_root.T, scores), pull])
        return values, set_at(xp.zeros((size + 1, count), z.dtype), self.rows, entries)[:size]

    def _in_blocks(self, entries: jax.Array) -> jax.Array:
        return entries.reshape(*self.root.shape[:2], -1)

    def log_stretches(self, u: jax.Array) -> jax.Array:
        """Return those along each set of axes, shape (k, m, b, n)."""
        logs = product(self.slopes, self.features(u)[: self.slopes.shape[2]])
        logs = logs / xp.maximum(xp.sum(xp.max(xp.abs(logs), axis=1), axis=0) / _MAX_LOG_STRETCH, 1)
        return logs.reshape(len(logs), *self.root.shape[:2], -1)

    def _factors(self, u: jax.Array) -> tuple[jax.Array, jax.Array]:
        (drivers, others), ones = xp.split(u, [len(self.slopes)]), xp.ones_like(u[:1])
        curves = driver_curves(drivers)[0]
        return xp.concatenate([ones, curves[-1]]), xp.concatenate([ones, *curves, others])

    def through_features(self, u: jax.Array, gradients: jax.Array) -> jax.Array:
        """Turn gradients in the features into those in u."""
        (first, second), slopes = self._factors(u), driver_curves(u[: len(self.slopes)])[1]
        table, end = gradients.reshape(len(second), len(first), -1), slopes[..., 0].size
        in_first, in_second = xp.sum(table * second[:, None], 0)[1:], xp.sum(table * first, 1)[1:]
        for_drivers = xp.sum(in_second[:end].reshape(slopes.shape) * slopes, axis=0)
        return xp.concatenate([for_drivers + in_first * slopes[-1], in_second[end:]])


def standard_locals(noise: Noise, count: int, dtype: Any) -> jax.Array:
    """Draw from the t law of this many standardised locals, shape (count, n)."""
    halves = as_float(DEGREES_PER_LOCAL * count / 2)
    return noise.skip(GAMMA_ROWS).normal(count, dtype) * xp.sqrt(halves / noise.gamma(halves))


def transformed(matrices: Any, entries: Any) -> jax.Array:
    """Multiply each block by its matrix. For single entries, a matrix product is far slower."""
    return matrices * entries if matrices.shape[-1] == 1 else product(matrices, entries)


def driver_curves(drivers: Any) -> tuple[jax.Array, jax.Array]:
    """Return functions of drivers, shape (c, k, n), and their slopes.

    The first is nearly linear and the second nearly a square. All level off, as effects do when a
    scale nears zero, and the last does so soonest.
    """
    far, near = xp.tanh(drivers / _FAR), xp.tanh(drivers / _NEAR)
    curves = _FAR * far, (_FAR * far) ** 2 / 4, (_NEAR * near) ** 2 / 2, _NEAR * near
    slopes = 1 - far**2, _FAR * far * (1 - far**2) / 2, _NEAR * near * (1 - near**2), 1 - near**2
    return xp.stack(curves), xp.stack(slopes)
