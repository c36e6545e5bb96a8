"""Random numbers for a whole population, addressed by row and particle.

This is the Threefry-2x32 cipher behind JAX's default keys (Salmon et al., 2011). On a CPU
`jax.random` runs its rounds as a loop over whole arrays; written out, they fuse with the
arithmetic that uses them, and a counter takes the place of every key split.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

_ROTATIONS = (13, 15, 26, 6, 17, 29, 16, 24)
_KEY_PARITY = 0x1BD11BDA


@jax.jit
def threefry(seed: jax.Array, left: jax.Array, right: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Encrypt pairs of uint32 counters with a uint32 seed of shape (2,)."""
    words = (seed[0], seed[1], seed[0] ^ seed[1] ^ _KEY_PARITY)
    left, right = left + words[0], right + words[1]
    for index in range(20):
        distance = _ROTATIONS[index % 8]
        left = left + right
        right = left ^ ((right << distance) | (right >> (32 - distance)))
        if index % 4 == 3:
            block = index // 4 + 1
            left, right = left + words[block % 3], right + (words[(block + 1) % 3] + block)
    return left, right


class Noise(NamedTuple):
    """An endless table of independent random numbers with a column for each particle."""

    seed: jax.Array
    first_row: jax.Array
    num_particles: int

    @classmethod
    def of(cls, key: jax.Array, num_particles: int) -> "Noise":
        """Return the table that belongs to `key`."""
        return cls(jax.random.bits(key, (2,), jnp.uint32), jnp.uint32(0), num_particles)

    def skip(self, num_rows: int | jax.Array) -> "Noise":
        """Return the table without its first rows."""
        return self._replace(first_row=self.first_row + jnp.asarray(num_rows, jnp.uint32))

    def normal(self, num_rows: int, dtype: Any) -> jax.Array:
        """Return the first rows as standard normal draws, shape (num_rows, n)."""
        rows = self.first_row + jnp.arange(num_rows, dtype=jnp.uint32)[:, None]
        return 2**0.5 * jax.lax.erf_inv(_centred(self._bits(rows)[0], dtype))

    def uniform(self, dtype: Any) -> jax.Array:
        """Return the first row as uniform draws from (0, 1], shape (n,)."""
        return 0.5 + 0.5 * _centred(self._bits(self.first_row)[0], dtype)

    def keys(self) -> jax.Array:
        """Return the first row as random keys, shape (n,)."""
        words = jnp.stack(self._bits(self.first_row), axis=-1)
        return jax.random.wrap_key_data(words, impl="threefry2x32")

    def _bits(self, rows: jax.Array) -> tuple[jax.Array, jax.Array]:
        columns = jnp.arange(self.num_particles, dtype=jnp.uint32)
        return threefry(self.seed, *jnp.broadcast_arrays(rows, columns))


def _centred(bits: jax.Array, dtype: Any) -> jax.Array:
    """Map bits to a grid in (-1, 1) that is symmetric about 0, as proposals must be."""
    width = min(32, jnp.finfo(dtype).nmant + 1)
    signed = jax.lax.bitcast_convert_type(bits, jnp.int32) >> (32 - width)
    return (signed.astype(dtype) + 0.5) * 2.0 ** (1 - width)
