"""A mixture of Student t laws, which grows by splitting the one that fits worst."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from probjax_ais.population import moments
from probjax_ais.population.fusion import materialise, sum_rows
from probjax_ais.population.noise import GAMMA_ROWS, Noise
from probjax_ais.population.particles import take
from probjax_ais.references.pool import Pool
from probjax_ais.references.student import Student, fit_student

# Spread evenly over the parts, since a pilot may have a mode's weight far too low.
_EVEN_SHARE = 0.1
_NUM_SPLIT_STEPS = 4


class Mixture(NamedTuple):
    """The first `num_parts` of `parts`, with `log_shares`; both have a leading axis of room."""

    parts: Student
    log_shares: jax.Array
    num_parts: jax.Array

    @classmethod
    def blank(cls, size: int, room: int) -> "Mixture":
        """Return a mixture to be overwritten."""
        shapes = (size,), (size, size), (size, size), (), ()
        parts = Student(*(jnp.zeros((room, *shape), float) for shape in shapes))
        return cls(parts, jnp.zeros(room, float), jnp.int32(0))

    def evaluate(self, columns: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Return the log density (n,) and its gradient (d, n)."""

        def add(index: jax.Array, sums: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            values, gradients = take(self.parts, index).evaluate(columns)
            values = materialise(values + self.log_shares[index])
            total = materialise(jnp.logaddexp(sums[0], values))
            share = materialise(jnp.where(values > -jnp.inf, jnp.exp(values - total), 0))
            return total, sums[1] + share * (gradients - sums[1])

        nothing = jnp.full_like(columns[0], -jnp.inf), jnp.zeros_like(columns)
        return jax.lax.fori_loop(0, self.num_parts, add, nothing)

    def draw(self, noise: Noise) -> jax.Array:
        """Return independent draws, shape (d, n)."""
        size, dtype = self.parts.mean.shape[1], self.log_shares.dtype
        labels = noise.choose(jnp.exp(self.log_shares)[:, None])[0]
        labels = materialise(jnp.minimum(labels, self.num_parts - 1))
        halves = self.parts.degrees[labels] / 2
        scales = materialise(jnp.sqrt(halves / noise.skip(1).gamma(halves)))
        standard = materialise(scales * noise.skip(1 + GAMMA_ROWS).normal(size, dtype))

        def place(index: jax.Array, columns: jax.Array) -> jax.Array:
            part = take(self.parts, index)
            placed = part.mean[:, None] + moments.product(part.root, standard)
            return jnp.where(labels == index, placed, columns)

        return jax.lax.fori_loop(0, self.num_parts, place, jnp.zeros_like(standard))


def fit_parts(
    pool: Pool, memberships: jax.Array, num_parts: jax.Array, blank: Mixture
) -> tuple[Mixture, jax.Array, jax.Array]:
    """Take one step of expectation maximisation from `memberships` of shape (room, n).

    Returns the mixture, its log density at the pool's points, and the new memberships.
    """
    fallback = moments.variances(pool.columns, memberships.sum(axis=0), jnp.ones(())) / 100
    shares = jnp.mean(memberships, axis=1)
    log_shares = jnp.log((1 - _EVEN_SHARE) * shares + _EVEN_SHARE / num_parts)
    log_shares = jnp.where(jnp.arange(len(shares)) < num_parts, log_shares, -jnp.inf)

    def fit(index: jax.Array, fitted: tuple[Student, jax.Array]) -> tuple[Student, jax.Array]:
        new = fit_student(pool, memberships[index], fallback)
        return jax.tree.map(lambda rows, row: rows.at[index].set(row), fitted, new)

    parts, values = jax.lax.fori_loop(0, num_parts, fit, (blank.parts, jnp.zeros_like(memberships)))
    values = materialise(values + log_shares[:, None])
    total = materialise(jax.nn.logsumexp(values, axis=0))
    return Mixture(parts, log_shares, num_parts), total, jnp.exp(values - total)


def split(
    pool: Pool, logdensities: jax.Array, memberships: jax.Array, num_parts: jax.Array
) -> jax.Array:
    """Return memberships with one more part, around the point that is covered worst."""
    seed = jnp.argmax(pool.logdensities - logdensities)
    parent = jnp.argmax(memberships[:, seed])
    weights = memberships[parent]
    scales = jnp.sqrt(moments.variances(pool.columns, weights, jnp.ones(())))
    points = materialise(
        (pool.columns - moments.mean(pool.columns, weights)[:, None]) / scales[:, None]
    )

    def is_nearer(new: jax.Array, old: jax.Array) -> jax.Array:
        return sum_rows((new - old)[:, None] * (points - (new + old)[:, None] / 2)) > 0

    def two_means(_: int, centres: jax.Array) -> jax.Array:
        leaves = is_nearer(*centres)
        sides = jnp.stack([leaves, ~leaves]) * weights
        return moments.product(sides, points.T) / sides.sum(axis=1, keepdims=True)

    first = jnp.stack([points[:, seed], jnp.zeros_like(scales)])
    leaving = weights * is_nearer(*jax.lax.fori_loop(0, _NUM_SPLIT_STEPS, two_means, first))
    return memberships.at[parent].add(-leaving).at[num_parts].set(leaving)
