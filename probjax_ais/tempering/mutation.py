"""Moving a population at one temperature."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from probjax_ais.core.packing import Packed
from probjax_ais.core.pytrees import PyTree, pytree_dataclass, static
from probjax_ais.moves.chain import MetropolisMove
from probjax_ais.moves.density import Evaluation
from probjax_ais.moves.ensemble import Ensemble, KernelEnsemble, MetropolisEnsemble, Report
from probjax_ais.population import halves, weights
from probjax_ais.population.layout import Layout
from probjax_ais.population.particles import map_particles
from probjax_ais.tempering.paths import Target


class Moved(NamedTuple):
    """Particles after their moves, the terms there if known, and each chain's mean report."""

    particles: PyTree
    evaluation: Evaluation | None
    report: Report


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
        if self._carries_gradients(target):
            layout = Layout.of(particles)
            columns = layout.to_columns(particles)
            return target.evaluate_columns(columns, layout, True, self.batch_size)
        return map_particles(lambda x: target.evaluate(x, False), particles, self.batch_size)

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
            return Moved(particles, known, (jnp.full((), jnp.nan, float), None))
        run = self._run_halves if halves.differ(params) else self._run
        moved = run(key, target, params, particles, known, live)
        return moved._replace(report=weights.average(moved.report, live.astype(float)))

    def cacheable(self, target: Target, moved: Moved) -> Evaluation:
        """Return the same terms at the moved particles as `evaluate` would."""
        if moved.evaluation is None:
            return self.evaluate(target, moved.particles)
        carries = self._carries_gradients(target)
        return moved.evaluation if carries else Evaluation(moved.evaluation.values)

    def _carries_gradients(self, target: Target) -> bool:
        # Of all the states that waste-free chains keep, few start a chain again.
        worthwhile = target.has_fixed_terms and self.num_moves > 0 and not self.keep_all
        return worthwhile and self.is_built_in and self.move.unpack().needs_gradients

    def _run_halves(
        self,
        key: jax.Array,
        target: Target,
        params: PyTree,
        particles: PyTree,
        evaluation: Evaluation | None,
        live: jax.Array,
    ) -> Moved:
        def run_half(inputs: Any) -> Moved:
            half, key, *population = inputs
            return self._run(key, target, halves.params_for(params, half), *population)

        inputs = (
            jnp.arange(2),
            jax.random.split(key),
            jax.tree.map(halves.split, particles),
            jax.tree.map(lambda leaf: halves.split(leaf, axis=-1), evaluation),
            halves.split(live),
        )
        moved = jax.lax.map(run_half, inputs)
        size = len(live) * self.chain_length
        return Moved(
            jax.tree.map(lambda leaf: halves.join(leaf, size), moved.particles),
            jax.tree.map(lambda leaf: halves.join(leaf, size, axis=-1), moved.evaluation),
            jax.tree.map(lambda leaf: halves.join(leaf, len(live)), moved.report),
        )

    def _run(
        self,
        key: jax.Array,
        target: Target,
        params: PyTree,
        particles: PyTree,
        evaluation: Evaluation | None,
        live: jax.Array,
    ) -> Moved:
        common = key, self.move.unpack(), target, params, particles
        ensemble: Ensemble
        if self.is_built_in:
            ensemble = MetropolisEnsemble(*common, evaluation, live, self.batch_size)
        else:
            ensemble = KernelEnsemble(*common, live, self.batch_size)
        advance = jax.jit(ensemble.advance)  # Traced once, for its shapes and for the loop.

        def move_once(carry: tuple[PyTree, Report], index: jax.Array) -> Any:
            chains, report = advance(carry[0], index)
            totals = jax.tree.map(lambda total, x: total + x, carry[1], report)
            return (chains, totals), ensemble.read(chains) if self.keep_all else None

        indices = jnp.arange(self.num_moves, dtype=jnp.uint32)
        _, shapes = advance.eval_shape(ensemble.start, jnp.uint32(0))
        zeros = jax.tree.map(lambda x: jnp.zeros(x.shape, jnp.result_type(x.dtype, float)), shapes)
        (chains, totals), later = jax.lax.scan(move_once, (ensemble.start, zeros), indices)
        report = jax.tree.map(lambda total: total / self.num_moves, totals)
        if not self.keep_all:
            return Moved(*ensemble.read(chains), report)
        first_particles, first_evaluation = ensemble.read(ensemble.start)
        return Moved(
            jax.tree.map(_chain_by_chain, first_particles, later[0]),
            jax.tree.map(_columns_chain_by_chain, first_evaluation, later[1]),
            report,
        )


def _chain_by_chain(first: jax.Array, later: jax.Array) -> jax.Array:
    """Merge (n, ...) and (moves, n, ...) so that each chain's states are neighbours."""
    states = jnp.concatenate([first[:, None], jnp.swapaxes(later, 0, 1)], axis=1)
    return jax.lax.collapse(states, 0, 2)


def _columns_chain_by_chain(first: jax.Array, later: jax.Array) -> jax.Array:
    """Like `_chain_by_chain`, for the particle axis last."""
    return _chain_by_chain(first.T, jnp.moveaxis(later, -1, 1)).T
