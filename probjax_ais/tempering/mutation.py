"""Moving a population at one temperature."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from probjax_ais.core.packing import Packed
from probjax_ais.core.pytrees import PyTree, pytree_dataclass, static
from probjax_ais.moves.chain import MetropolisMove
from probjax_ais.moves.batch import Columns, Evaluation, Rows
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
        if not self.is_built_in:
            return target.evaluate(Rows(particles, self.batch_size))
        layout, carries = Layout.of(particles), self._carries_gradients(target)
        return target.evaluate(Columns(layout.to_columns(particles), layout, carries, self.batch_size))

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
        return worthwhile and self.move.unpack().needs_gradients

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
            return self._run(noise._replace(seeds=seeds), target, halves.params_for(params, half), *population)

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
            *jax.tree.map(lambda leaf: halves.join(leaf, len(live)), (moved.report, moved.has_gradient)),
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

        def move_once(carry: tuple[PyTree, Report], index: jax.Array) -> Any:
            chains, report = advance(carry[0], index)
            totals = jax.tree.map(lambda total, x: total + x, carry[1], report)
            return (chains, totals), read(chains) if self.keep_all else None

        indices = jnp.arange(self.num_moves, dtype=jnp.uint32)
        _, shapes = advance.eval_shape(ensemble.start, jnp.uint32(0))
        zeros = jax.tree.map(lambda x: jnp.zeros(x.shape, jnp.result_type(x.dtype, float)), shapes)
        (chains, totals), later = jax.lax.scan(move_once, (ensemble.start, zeros), indices)
        report = jax.tree.map(lambda total: total / self.num_moves, totals)
        if not self.keep_all:
            return Moved(*read(chains), report, ensemble.has_gradient(chains))
        first_particles, first_evaluation = read(ensemble.start)
        return Moved(
            jax.tree.map(_chain_by_chain, first_particles, later[0]),
            jax.tree.map(_columns_chain_by_chain, first_evaluation, later[1]),
            report,
            ensemble.has_gradient(chains),
        )


def _chain_by_chain(first: jax.Array, later: jax.Array) -> jax.Array:
    """Merge (n, ...) and (moves, n, ...) so that each chain's states are neighbours."""
    states = jnp.concatenate([first[:, None], jnp.swapaxes(later, 0, 1)], axis=1)
    return jax.lax.collapse(states, 0, 2)


def _columns_chain_by_chain(first: jax.Array, later: jax.Array) -> jax.Array:
    """Like `_chain_by_chain`, for the particle axis last."""
    return _chain_by_chain(first.T, jnp.moveaxis(later, -1, 1)).T
