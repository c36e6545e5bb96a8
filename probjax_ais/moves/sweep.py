"""Running an ensemble of chains for several moves."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
from jax.typing import ArrayLike

from probjax_ais._jax import control
from probjax_ais._jax.arrays import (
    is_host,
    unless_on_host,
    xp,
)
from probjax_ais.core.pytrees import PyTree
from probjax_ais.densities.batch import Evaluation
from probjax_ais.moves import correlation, mixing
from probjax_ais.moves.ensemble import Ensemble, MoveReport, Starts
from probjax_ais.population import cross_fitting


class Moved(NamedTuple):
    """The outcome of several moves.

    Attributes:
        particles: The states that were kept.
        evaluation: The density's terms there, if known.
        report: Each chain's mean over its moves.
        has_gradient: Whether each chain is live, and has a finite gradient or needs none.
        num_moves: How many moves each chain made.
    """

    particles: PyTree
    evaluation: Evaluation | None
    report: MoveReport
    has_gradient: jax.Array
    num_moves: jax.Array


class Patience(NamedTuple):
    """Move until the chains remember no more than a correlation, or up to a cap."""

    target_correlation: ArrayLike
    max_moves: int | jax.Array


def sweep(
    ensemble: Ensemble,
    live: jax.Array,
    num_moves: int,
    keep_all: bool,
    patience: Patience | None,
    until_mixed: bool,
) -> Moved:
    """Advance every chain, and keep its last state or all of them, the first included.

    With `patience`, that decides the number of moves. `until_mixed`, `num_moves` is the least.
    """
    advance = unless_on_host(jax.jit)(ensemble.advance)  # Traced once, though called twice.

    def move_once(index: jax.Array, carry: PyTree) -> PyTree:
        chains, totals, history = carry
        chains, report = advance(chains, index)
        if keep_all:
            record = partial(jax.lax.dynamic_update_index_in_dim, index=index + 1, axis=1)
            history = jax.tree.map(record, history, ensemble.read(chains))
        return chains, report if totals is None else jax.tree.map(xp.add, totals, report), history

    def make_room(first: jax.Array) -> jax.Array:
        # Each chain's states are neighbours, which keeps the population in family order.
        return xp.repeat(first[:, None], num_moves + 1, axis=1)

    shapes = None if is_host() else jax.eval_shape(advance, ensemble.start, 0)[1]
    totals = jax.tree.map(lambda x: xp.zeros(x.shape, xp.result_type(x.dtype, float)), shapes)
    history = jax.tree.map(make_room, ensemble.read(ensemble.start)) if keep_all else None
    carry = ensemble.start, totals, history
    num_made: ArrayLike = num_moves
    if until_mixed:
        num_made, (chains, totals, history) = mixing.move_until_mixed(
            move_once, carry, lambda carry: ensemble.read(carry[0])[0], live, num_moves
        )
    elif patience is None:
        chains, totals, history = control.fori_loop(0, num_moves, move_once, carry)
    else:
        first = correlation.imprint(ensemble.read(ensemble.start)[0], live)

        def move_and_compare(loop: PyTree) -> PyTree:
            carry = move_once(loop[0], loop[2])
            last = correlation.imprint(ensemble.read(carry[0])[0], live)
            return (
                loop[0] + 1,
                correlation.largest_correlation(first, last) > patience.target_correlation,
                carry,
            )

        num_made, _, (chains, totals, history) = control.while_loop(
            lambda loop: (loop[0] < patience.max_moves) & loop[1],
            move_and_compare,
            (0, True, carry),
        )

    kept = jax.tree.map(lambda states: jax.lax.collapse(states, 0, 2), history)
    particles, evaluation = kept if keep_all else ensemble.read(chains)
    report = jax.tree.map(lambda total: total / xp.asarray(num_made, total.dtype), totals)
    counts = xp.full(len(live), num_made, xp.int32)
    return Moved(particles, evaluation, report, ensemble.has_gradient(chains), counts)


def in_halves(run: Callable[[PyTree, Starts], Moved], params: PyTree, starts: Starts) -> Moved:
    """Call `run` for each half of the chains in turn, with the params for that half."""

    def run_half(inputs: tuple[jax.Array, Starts]) -> Moved:
        return run(cross_fitting.params_for(params, inputs[0]), inputs[1])

    moved = jax.lax.map(run_half, (xp.arange(2), _along_chains(cross_fitting.split, starts)))
    return _along_chains(partial(cross_fitting.join, num_chains=len(starts.live)), moved)


def in_blocks(run: Callable[[Starts], Moved], starts: Starts, size: int) -> Moved:
    """Call `run` for `size` chains at a time. Each has its own noise, so the result is the same."""
    num_chains = len(starts.live)

    @jax.jit  # Traced once, for the shapes and for the loop.
    def run_from(first: jax.Array) -> Moved:
        cut = partial(jax.lax.dynamic_slice_in_dim, start_index=first, slice_size=size)
        return run(_along_chains(cut, starts))

    def make_room(block: jax.Array, axis: int) -> jax.Array:
        shape = list(block.shape)
        shape[axis] = shape[axis] // size * num_chains
        return xp.zeros(shape, block.dtype)

    def add_block(index: jax.Array, moved: Moved) -> Moved:
        first = xp.minimum(index * size, num_chains - size)  # The last block may overlap.

        def paste(whole: jax.Array, block: jax.Array, axis: int) -> jax.Array:
            start = first * (block.shape[axis] // size)
            return jax.lax.dynamic_update_slice_in_dim(whole, block, start, axis)

        return _along_chains(paste, moved, run_from(first))

    room = _along_chains(make_room, jax.eval_shape(run_from, xp.int32(0)))
    return jax.lax.fori_loop(xp.int32(0), xp.int32(-(-num_chains // size)), add_block, room)


def _along_chains(change: Callable[..., jax.Array], *trees: Starts | Moved) -> PyTree:
    """Map over leaves, with the `axis` of their chains: last in the evaluation, and else first."""
    rows = jax.tree.map(partial(change, axis=0), *(x._replace(evaluation=None) for x in trees))
    columns = jax.tree.map(partial(change, axis=-1), *(x.evaluation for x in trees))
    return rows._replace(evaluation=columns)
