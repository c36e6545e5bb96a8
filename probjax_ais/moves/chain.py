"""The single-chain kernel of a built-in move: a population of one."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from probjax_ais.core.checks import check_key
from probjax_ais.core.compilation import compiled
from probjax_ais.core.contract import Adaptor
from probjax_ais.core.derivatives import refuse_derivatives, refuse_derivatives_in
from probjax_ais.core.packing import Code, pack_function
from probjax_ais.core.pytrees import PyTree, pytree_dataclass
from probjax_ais.core.status import Status, first_failure, or_else
from probjax_ais.densities.batch import Evaluation
from probjax_ais.densities.density import Density, LogDensity, PlainDensity, as_density
from probjax_ais.moves.ensemble import PopulationMove, Starts, Task
from probjax_ais.moves.trials import try_moves
from probjax_ais.population.noise import Noise
from probjax_ais.population.particles import lift, lower


def status_at(logdensity: jax.Array) -> jax.Array:
    """Return the status of a single chain whose position has this log density."""
    return first_failure(
        {
            Status.OUTSIDE_SUPPORT: jnp.isneginf(logdensity),
            Status.INVALID_DENSITY: ~jnp.isfinite(logdensity),
        }
    )


class ChainMove(PopulationMove):
    """A population's move that also serves a single chain."""

    def __call__(self, target: LogDensity) -> "Chain":
        """Return the kernel of a single chain that targets the log density `target`."""
        return Chain(self, pack_function("target", target))


class ChainState(NamedTuple):
    """The state of a single chain.

    Attributes:
        position: A pytree of arrays.
        logdensity: The target's log density there, shape ().
        evaluation: A cache, which `refresh` recomputes.
    """

    position: PyTree
    logdensity: jax.Array
    evaluation: Evaluation


@pytree_dataclass
class Chain:
    """See `Kernel` for the methods."""

    move: ChainMove
    target: Code

    def init(self, key: jax.Array, position: PyTree) -> ChainState:
        """Start the chain at `position`."""
        return self._start(position)

    def init_params(self, state: ChainState, /, **overrides: Any) -> PyTree:
        """Return the move's params, with some fields overridden."""
        shapes = jax.eval_shape(lift, state.position)
        return self.move.params_for(shapes, overrides, lambda: (self._task.density, state.position))

    def step(self, key: jax.Array, state: ChainState, params: PyTree) -> tuple[ChainState, PyTree]:
        """Make one move."""
        refuse_derivatives_in(self._task.density, state.position)
        live, seeds = jnp.ones(1, bool), Noise.of(check_key(key), 1).seeds
        starts = refuse_derivatives(Starts(lift(state.position), state.evaluation, live, seeds))
        ensemble = self.move.ensemble(self._task, params, starts)
        chains, (_, info) = ensemble.advance(ensemble.start, jnp.int32(0))
        return refuse_derivatives(self._state_at(*ensemble.read(chains))), lower(info)

    def default_adaptation(self) -> Adaptor:
        """Return the move's adaptor."""
        return self.move.adaptor(self._task.density)

    def refresh(self, state: ChainState) -> ChainState:
        """Evaluate the target at the position again."""
        return self._start(state.position)

    def status(self, state: ChainState) -> jax.Array:
        """Fail unless the position suits the move, and the log density there is finite."""
        is_unknown = ~jnp.all(self.move.is_in_range(lift(state.position)))
        unknown = first_failure({Status.UNKNOWN_CATEGORY: is_unknown})
        return or_else(unknown, status_at(state.logdensity))

    def probe(self, state: ChainState, params: PyTree) -> jax.Array:
        """Return the log density at the position."""
        return self.refresh(state).logdensity

    def try_moves(self, state: ChainState, params: PyTree) -> PyTree:
        """Return what a user's moves do at the position, by which a checkpoint knows them."""
        return try_moves(self.move, self._task.density, params, lift(state.position))

    def explain(self, state: ChainState) -> str:
        """Name the position."""
        return f"The chain is at {jax.device_get(state.position)}."

    @property
    def _task(self) -> Task:
        target = as_density(self.target)
        density = target if isinstance(target, Density) else PlainDensity(self.target)
        return Task(density, None, self.move.carries_gradients)

    @compiled
    def _start(self, position: PyTree) -> ChainState:
        particles = jax.tree.map(lambda leaf: jnp.asarray(leaf, leaf.dtype), lift(position))
        return self._state_at(particles, self._task.evaluate(particles))

    def _state_at(self, particles: PyTree, evaluation: Evaluation | None) -> ChainState:
        assert evaluation is not None
        logdensity = self._task.density.combine(evaluation.values)[0]
        return ChainState(lower(particles), logdensity, evaluation)
