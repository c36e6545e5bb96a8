"""Moving a population at one temperature."""

import jax.numpy as jnp

from probjax_ais.core.packing import Packed
from probjax_ais.core.pytrees import PyTree, pytree_dataclass, static
from probjax_ais.moves.batch import Columns, Evaluation, Rows
from probjax_ais.moves.chain import MetropolisMove
from probjax_ais.moves.ensemble import Ensemble, KernelEnsemble, MetropolisEnsemble, Starts
from probjax_ais.moves.sweep import Moved, Patience, in_halves, sweep
from probjax_ais.population import halves
from probjax_ais.population.layout import Layout
from probjax_ais.tempering.paths import Target


@pytree_dataclass
class Mutation:
    """`num_moves` steps of a move from each particle, keeping the last state or all of them.

    With `patience`, `num_moves` is only a cap.
    """

    move: Packed
    patience: Patience | None
    num_moves: int = static()
    keep_all: bool = static()
    batch_size: int | None = static()

    @property
    def is_built_in(self) -> bool:
        """Whether the move works on the population as a whole, and shares its evaluations."""
        return isinstance(self.move.unpack(), MetropolisMove)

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

    def evaluate(self, target: Target, particles: PyTree) -> Evaluation:
        """Evaluate what is worth carrying from one temperature to the next."""
        if not self._carries_gradients(target):
            return target.evaluate(Rows(particles, self.batch_size))
        layout = Layout.of(particles)
        return target.evaluate(Columns(layout.to_columns(particles), layout, True, self.batch_size))

    def apply(self, target: Target, params: PyTree, starts: Starts) -> Moved:
        """Move the live particles, whose evaluation is from the temperature before."""
        if not target.has_fixed_terms:
            starts = starts._replace(evaluation=None)
        if self.num_moves == 0:
            no_rate = jnp.full(len(starts.live), jnp.nan, float)
            none = jnp.zeros(len(starts.live), jnp.int32)
            return Moved(starts.particles, starts.evaluation, (no_rate, None), starts.live, none)

        def run(params: PyTree, starts: Starts) -> Moved:
            ensemble = self._ensemble(target, params, starts)
            return sweep(ensemble, starts.live, self.num_moves, self.keep_all, self.patience)

        return in_halves(run, params, starts) if halves.differ(params) else run(params, starts)

    def _ensemble(self, target: Target, params: PyTree, starts: Starts) -> Ensemble:
        common = self.move.unpack(), target, params, starts, self.batch_size
        if self.is_built_in:
            return MetropolisEnsemble(*common, shares_gradients=self._carries_gradients(target))
        return KernelEnsemble(*common)

    def _carries_gradients(self, target: Target) -> bool:
        # Of all the states that waste-free chains keep, few start a chain again.
        worthwhile = target.has_fixed_terms and self.num_moves > 0 and not self.keep_all
        return worthwhile and self.is_built_in and self.move.unpack().needs_gradients
