"""Moving chains until they get no further from where they started.

A correlation with the start would never fall where modes exchange no particles, or where a
coordinate is frozen. The distance travelled levels off there too.
"""

import math
from collections.abc import Callable

import jax

from probjax_ais._jax import control
from probjax_ais._jax.arrays import xp
from probjax_ais.core.pytrees import PyTree, is_key

_MAX_DOUBLINGS = 7
# Doubling the moves takes a Gaussian chain sqrt(1 + r) times as far, if its correlation with the
# start was r. This allows an r of 0.3, so 0.09 after the doubling.
_NEGLIGIBLE_GROWTH = 1.14


def move_until_mixed(
    move_once: Callable[[jax.Array, PyTree], PyTree],
    carry: PyTree,
    read: Callable[[PyTree], PyTree],
    live: jax.Array,
    min_moves: int,
) -> tuple[jax.Array, PyTree]:
    """Double the number of moves for as long as that pays; return it, and the last carry."""

    def coordinates(carry: PyTree) -> list[jax.Array]:
        leaves = (x for x in jax.tree.leaves(read(carry)) if x.size and not is_key(x))
        return [x.reshape(len(x), -1).astype(xp.result_type(x, xp.float32)) for x in leaves]

    def double(loop: PyTree) -> PyTree:
        num_made, _, carry, before = loop
        end = xp.maximum(2 * num_made, min_moves // 2)
        carry = control.fori_loop(num_made, end, move_once, carry)
        after = [xp.abs(x - start) for x, start in zip(coordinates(carry), starts, strict=True)]
        is_open = (end < min_moves) | _is_growing(before, after, live)
        return end, is_open & (end < min_moves << _MAX_DOUBLINGS), carry, after

    starts = coordinates(carry)
    first = xp.int32(0), xp.array(True), carry, [xp.zeros_like(x.real) for x in starts]
    num_made, _, carry, _ = control.while_loop(lambda loop: loop[1], double, first)
    return num_made, carry


def _is_growing(before: list[jax.Array], after: list[jax.Array], live: jax.Array) -> jax.Array:
    """Whether some coordinate's mean distance grew by more than chance explains among so many."""
    chance = math.sqrt(2 * math.log(1 + sum(x.shape[1] for x in after)))
    is_growing = xp.array(False)
    for old, new in zip(before, after, strict=True):
        excess = xp.where(live[:, None], new - _NEGLIGIBLE_GROWTH * old, 0)
        is_growing |= xp.any(excess.sum(axis=0) > chance * xp.linalg.norm(excess, axis=0))
    return is_growing
