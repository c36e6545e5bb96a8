"""Random numbers for a whole population, addressed by row and particle.

On a cheap model, `jax.random` costs more than all the rest of a move. So a JAX key, which
changes in every step, is hashed into a 64-bit seed for each particle, and that seed with a
row number into each draw. A particle's stream is only as long as one step needs.
`benchmarks/noise.py` feeds these bits to a statistical test battery.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from probjax_ais._jax.arrays import (
    is_host,
    unless_on_host,
    xp,
)
from probjax_ais.population.fusion import materialise

GAMMA_ROWS = 10
_LAST_ROW: Any = np.uint32(2**32 - 1)
_GOLDEN_RATIO = np.uint32(0x9E3779B9)
# The normal quantile of (1 + x) / 2 is x times this ratio of polynomials in -log(1 - x**2) / 8,
# to a relative error of 5e-8 for every float32 x.
_NUMERATOR = (1.13383643, 3.74153342, 5.62924561, 5.39562194, 3.4681426, 1.25331419)
_DENOMINATOR = (0.0426470134, 0.73885251, 0.962796285, 2.0618108, 0.672787287, 1.0)


class Noise(NamedTuple):
    """An endless table of independent random numbers with a column for each particle."""

    seeds: tuple[jax.Array, jax.Array]
    first_row: jax.Array | int = 0
    turn: jax.Array | int = 0

    @classmethod
    def of(cls, key: jax.Array, num_particles: int) -> "Noise":
        """Return the table that belongs to `key`."""
        words = words_of(key)
        if is_host():  # Only `_generator` reads them.
            return cls(tuple(np.broadcast_to(words[:, None], (2, num_particles))))  # type: ignore[arg-type]
        even = 2 * xp.arange(num_particles, dtype=xp.uint32)
        first, second = (_hash(counters, words[0], words[1]) for counters in (even, even + 1))
        return cls((materialise(first), materialise(second)))

    def skip(self, num_rows: int | jax.Array) -> "Noise":
        """Return the table without its first rows: one count, or any array of shape (..., n)."""
        return Noise(self.seeds, self.first_row + xp.asarray(num_rows, xp.uint32), self.turn)

    def for_turn(self, turn: int | jax.Array, num_rows: int) -> "Noise":
        """Return the table for move number `turn`, if each move uses so many rows."""
        return self.skip(xp.asarray(turn, xp.uint32) * num_rows)._replace(turn=turn)

    def fork(self, index: int | jax.Array) -> "Noise":
        """Return an independent table, made from pair of rows number `index`."""
        first, second = (materialise(self.skip(2 * index + row).word()) for row in range(2))
        return Noise((first, second))

    def word(self) -> jax.Array:
        """Return the first row as uint32, shape (n,), or (..., n) after such a `skip`."""
        return (
            self.bits(1)[0]
            if is_host()
            else _hash(xp.asarray(self.first_row, xp.uint32), *self.seeds)
        )

    def bits(self, num_rows: int) -> jax.Array:
        """Return the first rows as uint32, shape (num_rows, n)."""
        if is_host():
            return self._generator().integers(2**32, size=self._shape(num_rows), dtype=np.uint32)
        rows = self.first_row + xp.arange(num_rows, dtype=xp.uint32)
        return _hash(rows[:, None], self.seeds[0][None], self.seeds[1][None])

    def normal(self, num_rows: int, dtype: Any) -> jax.Array:
        """Return the first rows as standard normal draws, shape (num_rows, n)."""
        if is_host():
            return self._generator().standard_normal(self._shape(num_rows), dtype)
        return to_normal(_centred(self.bits(num_rows), dtype))

    def uniform(self, dtype: Any) -> jax.Array:
        """Return the first row as uniform draws from (0, 1], shape (n,)."""
        return _unit(self.word(), dtype)

    def spread_uniform(self, dtype: Any) -> jax.Array:
        """Like `uniform`, but each particle's draws in successive turns lie evenly apart."""
        offsets = Noise(self.seeds, _LAST_ROW).word()
        bits = offsets + xp.asarray(self.turn, xp.uint32) * _GOLDEN_RATIO
        return _unit(bits, dtype)

    def gumbel(self, dtype: Any) -> jax.Array:
        """Return the first row as finite, standard Gumbel draws, shaped like `word`."""
        return -xp.log(-xp.log(xp.abs(_centred(self.word(), dtype))))

    def integers(self, num_rows: int, count: int) -> jax.Array:
        """Return the first rows as integers below `count`, shape (num_rows, n)."""
        return (self.bits(num_rows) % np.uint32(count)).astype(xp.int32)

    def choose(self, shares: jax.Array) -> jax.Array:
        """Return the first m rows as indices (m, n), drawn by the columns of `shares` (k, m)."""
        uniforms = materialise(_unit(self.bits(shares.shape[1]), shares.dtype))
        edges = xp.cumsum(shares, axis=0)[:-1, :, None]
        return sum((uniforms > edge for edge in edges), xp.zeros(uniforms.shape, xp.int32))

    def gamma(self, shape: jax.Array) -> jax.Array:
        """Return the first `GAMMA_ROWS` rows as Gamma draws of `shape` 1 or more, shape (n,).

        By Marsaglia and Tsang's rejection method. All attempts fail less than once in 1e6.
        """
        if is_host():
            return self._generator().standard_gamma(shape, len(self.seeds[0]), shape.dtype)
        centred = _centred(self.bits(GAMMA_ROWS), shape.dtype)
        normals, uniforms = to_normal(centred[::2]), 0.5 + 0.5 * centred[1::2]
        mode = shape - 1 / 3
        excess = materialise(normals / xp.sqrt(9 * mode))
        log_ratio = normals**2 / 2 + mode * (
            3 * xp.log1p(excess) - excess * (3 + excess * (3 + excess))
        )
        chosen = xp.zeros_like(excess[0])
        for attempt in materialise(xp.where(xp.log(uniforms) < log_ratio, excess, xp.nan)):
            chosen = xp.where(xp.isnan(attempt), chosen, attempt)
        return mode * (1 + chosen) ** 3

    def keys(self, index: int | jax.Array) -> jax.Array:
        """Return pair of rows number `index` as random keys, shape (n,)."""
        return as_keys(self.skip(2 * index).bits(2))

    def _generator(self) -> Any:
        """On the host the hash has no fusion to gain from, and NumPy's own generator is faster."""
        key = np.array([self.seeds[0][0], self.seeds[1][0]], np.uint64)
        return np.random.Generator(
            np.random.Philox(key=key, counter=[0, 0, 0, int(self.first_row)])
        )

    def _shape(self, num_rows: int) -> tuple[int, int]:
        return num_rows, len(self.seeds[0])


def as_keys(words: jax.Array) -> jax.Array:
    """Return two rows of bits as random keys for a user's function, shape (n,)."""
    return jax.random.wrap_key_data(words.T, impl="threefry2x32")


def words_of(key: jax.Array) -> jax.Array:
    """Return any key as two uint32, which serve as a key here and on the host."""
    words = key if key.dtype == np.uint32 else jax.random.key_data(key)
    return words if words.shape == (2,) else jax.random.bits(key, (2,), jnp.uint32)


def fork(key: jax.Array, index: ArrayLike) -> jax.Array:
    """Like `jax.random.fold_in`, with the result as two words."""
    first, second = words_of(key)
    counters = 2 * xp.asarray(index).astype(xp.uint32) + xp.arange(2, dtype=xp.uint32)
    # With the words in the other order, no child is the seed of one of `Noise.of(key)`'s columns.
    return materialise(_hash(counters, ~second, first))


def split(key: jax.Array, count: int = 2) -> jax.Array:
    """Like `jax.random.split`, which takes XLA a tenth of a second to compile at each call."""
    return Noise.of(key, count).keys(0)


def to_normal(x: jax.Array) -> jax.Array:
    """Turn uniform draws from (-1, 1) into standard normal ones."""
    if x.dtype != xp.float32:
        return 2**0.5 * jax.lax.erf_inv(x)
    tail = -0.125 * xp.log((1 - x) * (1 + x))
    return x * _polynomial(_NUMERATOR, tail) / _polynomial(_DENOMINATOR, tail)


def _polynomial(coefficients: tuple[float, ...], x: jax.Array) -> jax.Array:
    value = coefficients[0] * x + coefficients[1]
    for coefficient in coefficients[2:]:
        value = value * x + coefficient
    return value


def _hash(counters: jax.Array, first_word: jax.Array, second_word: jax.Array) -> jax.Array:
    """Permute the 32-bit counters, in a way that the two words choose."""
    return _mix(_mix(counters * _GOLDEN_RATIO + first_word) ^ second_word)


@unless_on_host(jax.jit)
def _mix(bits: jax.Array) -> jax.Array:
    """Spread every bit over all the others, by the finaliser of Appleby's MurmurHash3."""
    bits = (bits ^ (bits >> 16)) * np.uint32(0x85EBCA6B)
    bits = (bits ^ (bits >> 13)) * np.uint32(0xC2B2AE35)
    return bits ^ (bits >> 16)


def _unit(bits: jax.Array, dtype: Any) -> jax.Array:
    return 0.5 + 0.5 * _centred(bits, dtype)


def _centred(bits: jax.Array, dtype: Any) -> jax.Array:
    """Map bits to a grid in (-1, 1) that is symmetric about 0, as proposals must be."""
    width = min(32, xp.finfo(dtype).nmant + 1)
    signed = bits.view(xp.int32) >> (32 - width)
    return (signed.astype(dtype) + 0.5) * 2.0 ** (1 - width)
