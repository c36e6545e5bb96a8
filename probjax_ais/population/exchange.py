"""The few operations in which a particle depends on those of other devices.

Each works on one device too. None ever holds more than a few blocks on a device.
"""

import itertools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec as P

from probjax_ais._jax.arrays import (
    add_at,
    xp,
)
from probjax_ais.core import placement
from probjax_ais.core.placement import Placement
from probjax_ais.core.pytrees import PyTree


def shared_by(*counts: int) -> Placement | None:
    """Return the current placement, if its devices can share arrays of all these lengths."""
    place = placement.current()
    fits = place is not None and all(n and n % place.num_blocks == 0 for n in counts)
    return place if fits else None


def map_blocks(fn: Callable[[PyTree], Any], particles: PyTree, axis: int) -> Any:
    """Apply `fn`, which treats the particles along `axis` apart, to each device's block."""
    place = shared_by(jax.tree.leaves(particles)[0].shape[axis]) if placement.current() else None
    if place is None:
        return fn(particles)

    def move(tree: PyTree, source: int, destination: int) -> PyTree:
        return jax.tree.map(lambda leaf: jnp.moveaxis(leaf, source, destination), tree)

    spec = P(place.axes)
    local = placement.on_each_device(
        lambda rows: move(fn(move(rows, 0, axis)), axis, 0), spec, spec
    )
    return move(local(move(particles, axis, 0)), 0, axis)


def cumsum(integers: jax.Array) -> jax.Array:
    """Return the running sums of a vector, in its own dtype."""
    if (place := shared_by(len(integers))) is None:
        return xp.cumsum(integers, dtype=integers.dtype)

    def local(block: jax.Array) -> jax.Array:
        sums, is_before = cumsum(block), jnp.arange(place.num_blocks) < _rank(place)
        totals = jax.lax.all_gather(sums[-1], place.axes)
        return sums + jnp.sum(totals, where=is_before, dtype=block.dtype)

    return placement.on_each_device(local, P(place.axes), P(place.axes))(integers)


def gather(leaf: jax.Array, indices: Any, axis: int) -> jax.Array:
    """Return the entries along `axis` at `indices`, which are clipped to its length."""
    size, axis = leaf.shape[axis], axis % leaf.ndim
    place = shared_by(size)
    if place is None or jnp.ndim(indices) > 1:
        return xp.take(leaf, indices, axis, mode="clip")
    length, spec = size // place.num_blocks, place.along(axis, leaf.ndim)
    wanted = jnp.clip(jnp.atleast_1d(indices), 0, size - 1)
    # Few indices are copied to every device.
    is_shared = shared_by(len(wanted)) is not None

    def local(block: jax.Array, wanted: jax.Array) -> jax.Array:
        def read(found: jax.Array, block: jax.Array, source: jax.Array) -> jax.Array:
            is_here = (wanted // length == source).reshape(-1, *(1,) * (leaf.ndim - axis - 1))
            return jnp.where(is_here, gather(block, wanted % length, axis), found)

        own = gather(block, wanted % length, axis)
        if is_shared:
            return _visit(place, block, wanted // length, read, own)
        offers = jnp.moveaxis(jax.lax.all_gather(own, place.axes), axis + 1, 1)
        return jnp.moveaxis(offers[wanted // length, jnp.arange(len(wanted))], 0, axis)

    specs = ((spec, P(place.axes)), spec) if is_shared else ((spec, P()), P())
    found = placement.on_each_device(local, *specs)(leaf, wanted)
    return found if jnp.ndim(indices) else jnp.squeeze(found, axis)


def expand(ends: jax.Array, num_samples: int) -> jax.Array:
    """Turn running counts of offspring into each offspring's parent."""

    def parents(ends: jax.Array, first: Any, count: int) -> jax.Array:
        marks = add_at(xp.zeros(count + 1, xp.int32), xp.clip(ends - first, 0, count), 1)
        return xp.cumsum(marks[:count], dtype=xp.int32)

    if (place := shared_by(len(ends), num_samples)) is None:
        return parents(ends, 0, num_samples)

    def local(block: jax.Array) -> jax.Array:
        count = num_samples // place.num_blocks
        first = _rank(place) * count
        sources = parents(jax.lax.all_gather(block[-1], place.axes), first, count)

        def read(found: jax.Array, block: jax.Array, source: jax.Array) -> jax.Array:
            here = source * len(block) + parents(block, first, count)
            return jnp.where(sources == source, here, found)

        own = read(jnp.zeros(count, jnp.int32), block, _rank(place))
        return _visit(place, block, sources, read, own)

    return placement.on_each_device(local, P(place.axes), P(place.axes))(ends)


def count_below(rising: jax.Array, limits: jax.Array) -> jax.Array:
    """Count the entries of a sorted vector that are below each of a few limits."""
    if (place := shared_by(len(rising))) is None:
        return jnp.searchsorted(rising, limits).astype(jnp.int32)

    def local(block: jax.Array, limits: jax.Array) -> jax.Array:
        return jax.lax.psum(count_below(block, limits), place.axes)

    return placement.on_each_device(local, (P(place.axes), P()), P())(rising, limits)


def sum_below(values: jax.Array, limits: jax.Array) -> jax.Array:
    """Sum the entries of a vector whose indices are below each of a few limits."""
    size = len(values)
    if (place := shared_by(size)) is None:
        # Only the row in which a limit falls is summed again, which beats a running sum.
        width = math.isqrt(size)
        rows = jnp.pad(values, (0, width - size % width)).reshape(-1, width)
        row, column = (op(limits[:, None], jnp.int32(width)) for op in (jax.lax.div, jax.lax.rem))
        whole = jnp.where(jnp.arange(len(rows)) < row, rows.sum(axis=1), 0)
        part = jnp.where(jnp.arange(width) < column, gather(rows, row[:, 0], 0), 0)
        return whole.sum(axis=1) + part.sum(axis=1)

    def local(block: jax.Array, limits: jax.Array) -> jax.Array:
        own = jnp.clip(limits - _rank(place) * len(block), 0, len(block))
        return jax.lax.psum(sum_below(block, own), place.axes)

    return placement.on_each_device(local, (P(place.axes), P()), P())(values, limits)


def count_between(edges: jax.Array, points: jax.Array) -> jax.Array:
    """Count the points that are at or above the edge before each rising edge, and below it."""

    def count(edges: jax.Array, points: jax.Array, floor: Any) -> jax.Array:
        bins = jnp.searchsorted(edges, points, side="right")
        hits = (points >= floor).astype(jnp.int32)
        return jnp.zeros(len(edges), jnp.int32).at[bins].add(hits, mode="drop")

    if (place := shared_by(len(edges), len(points))) is None:
        return count(edges, points, 0)

    def local(edges: jax.Array, points: jax.Array) -> jax.Array:
        floor = jnp.pad(jax.lax.all_gather(edges[-1], place.axes), (1, 0))[_rank(place)]

        def add(counts: jax.Array, points: jax.Array, source: jax.Array) -> jax.Array:
            return counts + count(edges, points, floor)

        everyone = jnp.arange(place.num_blocks, dtype=jnp.int32)
        return _visit(place, points, everyone, add, count(edges, points, floor))

    return placement.on_each_device(local, P(place.axes), P(place.axes))(edges, points)


def deal_halves(place: Placement, leaf: jax.Array, axis: int) -> jax.Array:
    """Stack the halves of `axis` along a new first axis, with each half on all the devices."""

    def local(block: jax.Array) -> jax.Array:
        return jnp.stack(_reroute(place, jnp.split(block, 2, axis), forwards=True))

    specs = place.along(axis, leaf.ndim), place.along(axis + 1, leaf.ndim + 1)
    return placement.on_each_device(local, *specs)(leaf)


def join_halves(place: Placement, halves: jax.Array, axis: int) -> jax.Array:
    """Undo `deal_halves`."""

    def local(blocks: jax.Array) -> jax.Array:
        return jnp.concatenate(_reroute(place, list(blocks), forwards=False), axis)

    specs = place.along(axis + 1, halves.ndim), place.along(axis, halves.ndim - 1)
    return placement.on_each_device(local, *specs)(halves)


def _reroute(place: Placement, pieces: list[jax.Array], forwards: bool) -> list[jax.Array]:
    """Each of m devices has two slots. Piece i moves from `divmod(i, 2)` to (i % m, i // m)."""
    count, results = place.num_blocks, list(pieces)
    routes = [(divmod(i, 2), (i % count, i // count)) for i in range(2 * count)]
    routes = routes if forwards else [(end, start) for start, end in routes]
    for slots in itertools.product(range(2), repeat=2):
        if links := [(a, b) for (a, old), (b, new) in routes if (old, new) == slots]:
            arrived = jax.lax.ppermute(pieces[slots[0]], place.axes, links)
            receives = jnp.isin(_rank(place), jnp.array([end for _, end in links]))
            results[slots[1]] = jnp.where(receives, arrived, results[slots[1]])
    return results


def _rank(place: Placement) -> jax.Array:
    return jax.lax.axis_index(place.axes)


def _visit(
    place: Placement, block: jax.Array, sources: jax.Array, read: Callable[..., Any], found: Any
) -> Any:
    """Pass blocks along the line of devices, and `read` each, until all have seen their `sources`.

    Offspring keep their parents' order, so that is usually one hop each way.
    """
    rank, count = _rank(place), place.num_blocks
    for direction in (1, -1):
        links = [((i + direction) % count, i) for i in range(count)]

        def hop(
            index: jax.Array, carry: Any, direction: int = direction, links: Any = links
        ) -> Any:
            arrived = jax.lax.ppermute(carry[0], place.axes, links)
            source = rank + direction * (index + 1)
            is_real = (source >= 0) & (source < count)
            return arrived, jnp.where(is_real, read(carry[1], arrived, source), carry[1])

        reach = jax.lax.pmax(jnp.max(direction * (sources - rank)), place.axes)
        _, found = jax.lax.fori_loop(jnp.int32(0), reach.astype(jnp.int32), hop, (block, found))
    return found
