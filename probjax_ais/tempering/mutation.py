"""Moving a population at one temperature."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from probjax_ais.core.packing import Packed
from probjax_ais.core.pytrees import PyTree, pytree_dataclass, static
from probjax_ais.moves.batch import Columns, Evaluation, Rows
from probjax_ais.moves.chain import MetropolisMove
from probjax_ais.moves.ensemble import Ensemble, KernelEnsemble, MetropolisEnsemble, Report
from probjax_ais.population import halves, weights
from probjax_ais.population.layout import Layout
from probjax_ais.population.noise import Noise
from probjax_ais.tempering.paths import Target


class Moved(NamedTuple):
    """The outcome of a step's moves.

    Attributes:
        particles: The next population.
        evaluation: The density's terms there, if known.
        report: Each chain's mean over its moves.
        has_gradient: Whether each chain ended with a finite gradient, or needs none.
    """

    particles: PyTree
    evaluation: Evaluation | None
    report: Report
    has_gradient: jax.Array


@pytree_dataclass
class Mutation:
    """`num_moves` steps of a move from each particle, keeping the last state or all of them."""

    move: Packed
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

    def evaluate(self, target: Target, particles: PyTree) -> Evaluation:
        """Evaluate what is worth carrying from one temperature to the next."""
        if not self._carries_gradients(target):
            return target.evaluate(Rows(particles, self.batch_size))
        layout = Layout.of(particles)
        return target.evaluate(Columns(layout.to_columns(particles), layout, True, self.batch_size))

    def apply(
        self,
        key: jax.Array,
        target: Target,
        params: PyTree,
        particles: PyTree,
        evaluation: Evaluation,
        live: jax.Array,
    ) -> Moved:
        """Move the live particles, whose `evaluation` is from the temperature before.

        The report is averaged over them.
        """
        known = evaluation if target.has_fixed_terms else None
        if self.num_moves == 0:
            moved = Moved(particles, known, (jnp.full(len(live), jnp.nan, float), None), live)
        else:
            run = self._run_halves if halves.differ(params) else self._run
            moved = run(Noise.of(key, len(live)), target, params, particles, known, live)
        return moved._replace(
            evaluation=moved.evaluation or self.evaluate(target, moved.particles),
            report=weights.average(moved.report, live.astype(float)),
        )

    def _carries_gradients(self, target: Target) -> bool:
        # Of all the states that waste-free chains keep, few start a chain again.
        worthwhile = target.has_fixed_terms and self.num_moves > 0 and not self.keep_all
        return worthwhile and self.is_built_in and self.move.unpack().needs_gradients

    def _run_halves(
        self,
        noise: Noise,
        target: Target,
        params: PyTree,
        particles: PyTree,
        evaluation: Evaluation | None,
        live: jax.Array,
    ) -> Moved:
        def run_half(inputs: Any) -> Moved:
            half, seeds, *population = inputs
            return self._run(
                noise._replace(seeds=seeds), target, halves.params_for(params, half), *population
            )

        inputs = (
            jnp.arange(2),
            jax.tree.map(halves.split, noise.seeds),
            jax.tree.map(halves.split, particles),
            jax.tree.map(lambda leaf: halves.split(leaf, axis=-1), evaluation),
            halves.split(live),
        )
        moved = jax.lax.map(run_half, inputs)
        size = len(live) * self.chain_length
        return Moved(
            jax.tree.map(lambda leaf: halves.join(leaf, size), moved.particles),
            jax.tree.map(lambda leaf: halves.join(leaf, size, axis=-1), moved.evaluation),
            *jax.tree.map(
                lambda leaf: halves.join(leaf, len(live)), (moved.report, moved.has_gradient)
            ),
        )

    def _run(
        self,
        noise: Noise,
        target: Target,
        params: PyTree,
        particles: PyTree,
        evaluation: Evaluation | None,
        live: jax.Array,
    ) -> Moved:
        common = noise, self.move.unpack(), target, params, particles
        ensemble: Ensemble
        if self.is_built_in:
            ensemble = MetropolisEnsemble(*common, evaluation, live, self.batch_size)
        else:
            ensemble = KernelEnsemble(*common, live, self.batch_size)
        advance = jax.jit(ensemble.advance)  # Traced once, for its shapes and for the loop.

        def read(chains: PyTree) -> tuple[PyTree, Evaluation | None]:
            particles, evaluation = ensemble.read(chains)
            if evaluation is None or self._carries_gradients(target):
                return particles, evaluation
            return particles, Evaluation(evaluation.values)

        def move_once(index: jax.Array, carry: tuple[PyTree, Report, PyTree]) -> Any:
            chains, totals, kept = carry
            chains, report = advance(chains, index)
            if self.keep_all:
                kept = jax.tree.map(
                    lambda all_, x: all_.at[:, index + 1].set(x), kept, read(chains)
                )
            return chains, jax.tree.map(jnp.add, totals, report), kept

        def spread(first: jax.Array) -> jax.Array:
            # Each chain's states are neighbours, which keeps the population in family order.
            return jnp.repeat(first[:, None], self.chain_length, axis=1)

        _, shapes = advance.eval_shape(ensemble.start, 0)
        totals = jax.tree.map(lambda x: jnp.zeros(x.shape, jnp.result_type(x.dtype, float)), shapes)
        kept = jax.tree.map(spread, read(ensemble.start)) if self.keep_all else None
        carry = ensemble.start, totals, kept
        chains, totals, kept = jax.lax.fori_loop(0, self.num_moves, move_once, carry)
        if self.keep_all:
            kept = jax.tree.map(lambda states: jax.lax.collapse(states, 0, 2), kept)
        report = jax.tree.map(lambda total: total / self.num_moves, totals)
        return Moved(*(kept or read(chains)), report, ensemble.has_gradient(chains))
