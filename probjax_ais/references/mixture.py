"""A mixture of Student t laws, which grows by splitting the one that fits worst."""

from typing import NamedTuple

import jax

from probjax_ais._jax import control
from probjax_ais._jax.arrays import (
    as_float,
    product,
    set_at,
    xp,
)
from probjax_ais.population import moments
from probjax_ais.population.fusion import materialise, sum_rows
from probjax_ais.population.noise import GAMMA_ROWS, Noise
from probjax_ais.population.particles import take
from probjax_ais.population.weights import log_sum
from probjax_ais.references.pool import Pool
from probjax_ais.references.student import Student, fit_student

# Spread evenly over the parts, since a pilot may have a mode's weight far too low.
_EVEN_SHARE = 0.1
_NUM_SPLIT_STEPS = 4
_WIDE_FACTOR, _WIDE_SHARE = 3.0, 0.1
# Smaller memberships change no fit, and NumPy is slow on subnormal numbers.
_LEAST_LOG_SHARE = -50.0


class Mixture(NamedTuple):
    """The first `num_parts` of `parts`, with `log_shares`; both have a leading axis of room."""

    parts: Student
    log_shares: jax.Array
    num_parts: jax.Array

    @classmethod
    def blank(cls, size: int, room: int) -> "Mixture":
        """Return a mixture to be overwritten."""
        shapes = (size,), (size, size), (size, size), (), ()
        parts = Student(*(xp.zeros((room, *shape), float) for shape in shapes))
        return cls(parts, xp.zeros(room, float), xp.int32(0))

    def evaluate(
        self, columns: jax.Array, rest: tuple[jax.Array, jax.Array] | None = None
    ) -> tuple[jax.Array, jax.Array]:
        """Return the log density (n,) and its gradient (d, n), with those of any `rest` added."""

        def add(index: jax.Array, sums: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            values, gradients = take(self.parts, index).evaluate(columns)
            values = materialise(values + self.log_shares[index])
            total = materialise(xp.logaddexp(sums[0], values))
            share = materialise(xp.where(values > -xp.inf, xp.exp(values - total), 0))
            return total, sums[1] + share * (gradients - sums[1])

        nothing = xp.full_like(columns[0], -xp.inf), xp.zeros_like(columns)
        return control.fori_loop(0, self.num_parts, add, rest or nothing)

    def draw(self, noise: Noise) -> jax.Array:
        """Return independent draws, shape (d, n)."""
        size, dtype = self.parts.mean.shape[1], self.log_shares.dtype
        labels = noise.choose(xp.exp(self.log_shares)[:, None])[0]
        labels = materialise(xp.minimum(labels, self.num_parts - 1))
        halves = self.parts.degrees[labels] / 2
        scales = materialise(xp.sqrt(halves / noise.skip(1).gamma(halves)))
        standard = materialise(scales * noise.skip(1 + GAMMA_ROWS).normal(size, dtype))

        def place(index: jax.Array, columns: jax.Array) -> jax.Array:
            part = take(self.parts, index)
            placed = part.mean[:, None] + product(part.root, standard)
            return xp.where(labels == index, placed, columns)

        return control.fori_loop(0, self.num_parts, place, xp.zeros_like(standard))

    def with_wide_part(self, is_widened: jax.Array) -> "Mixture":
        """Add a copy of the largest part that is wider in some coordinates, marked in a (d, 1)."""
        part = take(self.parts, xp.argmax(self.log_shares))
        factors = xp.where(is_widened, _WIDE_FACTOR, 1).astype(part.root.dtype)
        wide = part._replace(
            root=factors * part.root,
            inverse_root=part.inverse_root / factors.T,
            log_peak=part.log_peak - xp.sum(xp.log(factors)),
        )
        return self.with_part(wide, as_float(_WIDE_SHARE))

    def with_part(self, part: Student, share: jax.Array) -> "Mixture":
        """Add a part, if there is room, and take its share from all that had one."""
        room = len(self.log_shares)
        index = xp.minimum(self.num_parts, room - 1)
        larger = Mixture(
            jax.tree.map(lambda rows, row: set_at(rows, index, row), self.parts, part),
            set_at(self.log_shares + xp.log1p(-share), index, xp.log(share)),
            self.num_parts + 1,
        )
        return control.select(self.num_parts < room, larger, self)


def fit_parts(
    pool: Pool, memberships: jax.Array, num_parts: jax.Array, blank: Mixture
) -> tuple[Mixture, jax.Array, jax.Array]:
    """Take one step of expectation maximisation from `memberships` of shape (room, n).

    Returns the mixture, its log density at the pool's points, and the new memberships.
    """
    fallback = moments.variances(pool.columns, memberships.sum(axis=0), xp.ones(())) / 100
    shares = xp.mean(memberships, axis=1)
    log_shares = xp.log((1 - _EVEN_SHARE) * shares + _EVEN_SHARE / as_float(num_parts))
    log_shares = xp.where(xp.arange(len(shares)) < num_parts, log_shares, -xp.inf)

    def fit(index: jax.Array, fitted: tuple[Student, jax.Array]) -> tuple[Student, jax.Array]:
        new = fit_student(pool, memberships[index], fallback)
        return jax.tree.map(lambda rows, row: set_at(rows, index, row), fitted, new)

    parts, values = control.fori_loop(0, num_parts, fit, (blank.parts, xp.zeros_like(memberships)))
    values = materialise(values + log_shares[:, None])
    total = materialise(log_sum(values)[0])
    memberships = xp.where(values - total > _LEAST_LOG_SHARE, xp.exp(values - total), 0)
    return Mixture(parts, log_shares, num_parts), total, memberships


def split(
    pool: Pool, logdensities: jax.Array, memberships: jax.Array, num_parts: jax.Array
) -> jax.Array:
    """Return memberships with one more part, around the point that is covered worst."""
    seed = xp.argmax(pool.logdensities - logdensities)
    parent = xp.argmax(memberships[:, seed])
    weights = memberships[parent]
    scales = xp.sqrt(moments.variances(pool.columns, weights, xp.ones(())))
    points = materialise(
        (pool.columns - moments.mean(pool.columns, weights)[:, None]) / scales[:, None]
    )

    def is_nearer(new: jax.Array, old: jax.Array) -> jax.Array:
        return sum_rows((new - old)[:, None] * (points - (new + old)[:, None] / 2)) > 0

    def two_means(_: int, centres: jax.Array) -> jax.Array:
        leaves = is_nearer(*centres)
        sides = xp.stack([leaves, ~leaves]) * weights
        return product(sides, points.T) / sides.sum(axis=1, keepdims=True)

    first = xp.stack([points[:, seed], xp.zeros_like(scales)])
    leaving = weights * is_nearer(*control.fori_loop(0, _NUM_SPLIT_STEPS, two_means, first))
    return set_at(set_at(memberships, parent, weights - leaving), num_parts, leaving)
