"""Finding the walls of the prior that bound one coordinate, whatever the others are."""

from typing import Any

import jax
import numpy as np

from probjax_ais._jax import control
from probjax_ais._jax.arrays import xp
from probjax_ais.inference.problem import Problem
from probjax_ais.population.noise import Noise
from probjax_ais.population.particles import take

# A wall further from the draws than this many times their range is in nobody's way.
_REACH = 2.0
# A log prior this low stands for -inf.
_PENALTY = -1e25
# A scale makes a density overflow a little before 0: at less than this share of its least draw.
_NEAR_ZERO = 1e-2
# Each wall is tried from as many draws as this many batches allow, at these distances beyond it.
_MAX_BATCHES, _LOG_DISTANCES = 32, (-16.0, 6.0)


def unbounded(problem: Problem) -> jax.Array:
    """Return bounds that change nothing, shape (2, d)."""
    infinity = xp.full(problem.layout.size, xp.inf, problem.layout.dtype)
    return xp.stack([-infinity, infinity])


def find_bounds(key: jax.Array, problem: Problem) -> jax.Array:
    """Return each coordinate's lower and upper bound, shape (2, d); infinite where it has none."""
    size, width, layout = problem.layout.size, problem.num_particles, problem.layout
    draws = layout.to_columns(problem.prior.draw(Noise.of(key, width)))
    # Wall number i is the lower one of coordinate i, and number d + i its upper one.
    signs = xp.asarray(np.repeat([-1, 1], size), draws.dtype)
    extremes = xp.concatenate([xp.min(draws, axis=1), xp.max(draws, axis=1)])
    ranges = xp.tile(xp.ptp(draws, axis=1), 2)

    def is_outside(walls: Any, bases: Any, values: jax.Array) -> jax.Array:
        """Set one coordinate of some of the draws to these values."""
        columns = xp.where(np.arange(size)[:, None] == walls % size, values, take(draws, bases, -1))
        logpriors = problem.model.evaluate(problem.columns(columns), problem.anchor, False).values[
            0
        ]
        return ~(logpriors > _PENALTY)

    # Bisecting the bits of a float finds a wall exactly, even at 0. Most priors need one step.
    def bisect(carry: Any) -> Any:
        inner, outer, trial = carry
        leaves = is_outside(walls, xp.zeros_like(walls), _as_floats(trial, draws.dtype))
        inner, outer = xp.where(leaves, inner, trial), xp.where(leaves, trial, outer)
        return inner, outer, (inner >> 1) + (outer >> 1) + (inner & outer & 1)

    def has_gap(carry: tuple[jax.Array, ...]) -> jax.Array:
        return xp.any((carry[0] > carry[1] + 1) | (carry[1] > carry[0] + 1))

    walls, far = xp.arange(2 * size, dtype=xp.int32), _as_ranks(extremes + signs * _REACH * ranges)
    inner, outer, _ = control.while_loop(has_gap, bisect, (_as_ranks(extremes), far, far))
    pairs = zip(problem.prior.supports, layout.leaves, strict=True)
    is_undeclared = np.concatenate([np.full(leaf.size, own is None) for own, leaf in pairs])
    ends, is_wall = _as_floats(outer, draws.dtype), (inner != outer) & np.tile(is_undeclared, 2)
    is_zero = xp.abs(ends) < _NEAR_ZERO * xp.abs(extremes)
    ends = xp.where(is_zero & (signs * ends < 0), signs * xp.finfo(ends.dtype).tiny, ends)

    num_tries = max(min(_MAX_BATCHES * width // (2 * size), width), 16)

    def try_beyond(index: jax.Array, is_wall: jax.Array) -> jax.Array:
        """Half the tries are at the wall itself, and the rest ever further out."""
        tries = index * num_rows + xp.arange(num_rows, dtype=xp.int32)[:, None]
        low, high = _LOG_DISTANCES
        distances = xp.where(tries % 2, xp.exp(low + (high - low) * (0.309017 * tries % 1)), 0)
        values = ends + signs * ranges * distances.astype(draws.dtype)
        flat = (x.ravel() for x in xp.broadcast_arrays(walls, tries % width, values))
        return is_wall & xp.all(is_outside(*flat).reshape(num_rows, -1), axis=0)

    num_rows = max(width // (2 * size), 1)
    num_rounds = xp.where(xp.any(is_wall), -(-num_tries // num_rows), 0)
    is_wall = control.fori_loop(0, num_rounds, try_beyond, is_wall)
    return xp.where(is_wall & xp.isfinite(ends), ends, signs * xp.inf).reshape(2, size)


def _as_ranks(numbers: jax.Array) -> jax.Array:
    """Return integers that are in the order of the floats, and adjacent if those are."""
    return _mirror_negatives(numbers.view(f"int{8 * numbers.dtype.itemsize}"))


def _as_floats(ranks: jax.Array, dtype: Any) -> jax.Array:
    return _mirror_negatives(ranks).view(dtype)


def _mirror_negatives(bits: jax.Array) -> jax.Array:
    return xp.where(bits < 0, bits ^ np.iinfo(bits.dtype).max, bits)
