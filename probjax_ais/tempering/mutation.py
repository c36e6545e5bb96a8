"""Moving a population at one temperature."""

import dataclasses
from functools import partial
from typing import Any

import jax

from probjax_ais._jax.arrays import is_host, xp
from probjax_ais.core import placement
from probjax_ais.core.pytrees import PyTree, pytree_dataclass, static
from probjax_ais.densities.batch import Evaluation
from probjax_ais.densities.paths import Target
from probjax_ais.moves.ensemble import PopulationMove, Starts, Task
from probjax_ais.moves.sweep import Moved, Patience, in_blocks, in_halves, sweep
from probjax_ais.population import cross_fitting
from probjax_ais.population.particles import num_coordinates

# A move has some ten arrays for each of these entries. A chain has a few beside its coordinates.
_CACHED_ENTRIES, _ENTRIES_OF_CHAIN = 2**19, 2
_MIN_BLOCKS, _MIN_BLOCK_SIZE = 3, 256


@pytree_dataclass
class Mutation:
    """`num_moves` steps of a move from each particle, keeping the last state or all of them.

    With `patience`, `num_moves` is only a cap; `until_mixed`, it is the least. Unless they
    `must_mix`, idle moves are no failure.
    """

    move: PopulationMove
    patience: Patience | None
    num_moves: int = static()
    keep_all: bool = static()
    batch_size: int | None = static()
    must_mix: bool = static(default=True)
    until_mixed: bool = static(default=False)

    @property
    def chain_length(self) -> int:
        """How many particles of the next population each chain supplies."""
        return self.num_moves + 1 if self.keep_all else 1

    def num_chains(self, num_particles: int) -> int:
        """Return how many chains make up the population."""
        if num_particles % self.chain_length:
            raise ValueError(
                f"waste_free={self.chain_length} must divide the number of particles, "
                f"{num_particles}, because every chain supplies that many."
            )
        return num_particles // self.chain_length

    def with_cap(self, max_moves: Any) -> "Mutation":
        """Return the mutation, which must have `patience`, with another cap on its moves."""
        assert self.patience is not None
        return dataclasses.replace(self, patience=self.patience._replace(max_moves=max_moves))

    def evaluate(self, target: Target, particles: PyTree) -> Evaluation:
        """Evaluate what is worth carrying from one temperature to the next."""
        return self._task(target).evaluate(particles)

    def apply(self, target: Target, params: PyTree, starts: Starts) -> Moved:
        """Move the live particles, whose evaluation is from the temperature before."""
        if not target.has_fixed_terms:
            starts = starts._replace(evaluation=None)
        if self.num_moves == 0:
            no_rate = xp.full(len(starts.live), xp.nan, float)
            none = xp.zeros(len(starts.live), xp.int32)
            return Moved(starts.particles, starts.evaluation, (no_rate, None), starts.live, none)

        def run(params: PyTree, starts: Starts) -> Moved:
            size = self._block_size(starts)
            whole = partial(run_all, params)
            return whole(starts) if size is None else in_blocks(whole, starts, size)

        def run_all(params: PyTree, starts: Starts) -> Moved:
            ensemble = self.move.ensemble(self._task(target), params, starts)
            return sweep(
                ensemble,
                starts.live,
                self.num_moves,
                self.keep_all,
                self.patience,
                self.until_mixed,
            )

        return (
            in_halves(run, params, starts) if cross_fitting.differ(params) else run(params, starts)
        )

    def _block_size(self, starts: Starts) -> int | None:
        """Return how many chains fit a CPU's cache, if that is far from all and they never meet."""
        are_apart = self.patience is None and not self.until_mixed and placement.current() is None
        are_apart &= self.move.is_built_in  # Any other may need a live chain to stand in.
        if not are_apart or is_host() or jax.default_backend() != "cpu":
            return None
        num_chains = len(starts.live)
        each = num_coordinates(starts.particles) // num_chains + _ENTRIES_OF_CHAIN
        num_blocks = num_chains * each * (1 + self.chain_length // 4) // _CACHED_ENTRIES
        size = -(-num_chains // max(num_blocks, 1))
        return size if num_blocks >= _MIN_BLOCKS and size >= _MIN_BLOCK_SIZE else None

    def _task(self, target: Target) -> Task:
        # Of all the states that waste-free chains keep, few start a chain again.
        worthwhile = target.has_fixed_terms and self.num_moves > 0 and not self.keep_all
        return Task(target, self.batch_size, worthwhile and self.move.carries_gradients)
