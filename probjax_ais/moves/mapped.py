"""A user's move: its single-chain kernel, mapped over the particles."""

import inspect
from typing import Any

import jax
import jax.numpy as jnp

from probjax_ais.core.contract import Adaptor
from probjax_ais.core.packing import Packed, pack_function
from probjax_ais.core.pytrees import PyTree, fields_of, pytree_dataclass
from probjax_ais.moves.batch import Evaluation
from probjax_ais.moves.density import Density
from probjax_ais.moves.ensemble import Ensemble, Move, PopulationMove, Probe, Report, Starts, Task
from probjax_ais.population import particles as population
from probjax_ais.population.noise import Noise


def as_population_move(move: Move | PopulationMove, name: str = "move") -> PopulationMove:
    """Check the argument called `name`, and wrap it if it is a user's."""
    if isinstance(move, PopulationMove):
        return move
    if inspect.isfunction(move) and move.__module__.startswith(__package__):
        raise TypeError(f"{name} needs parentheses: write {move.__name__}(...).")
    if type(move).__module__.startswith("blackjax"):
        raise TypeError(
            f"{name} is BlackJAX's. Wrap it, as in interop.from_blackjax(blackjax.nuts)."
        )
    return MappedMove(pack_function(name, move))


@pytree_dataclass
class MappedMove(PopulationMove):
    """Any callable from a target to a kernel."""

    move: Packed

    @property
    def any_path(self) -> bool:
        return getattr(self.move.unpack(), "any_path", False)

    @property
    def is_built_in(self) -> bool:
        return False

    def ensemble(self, task: Task, params: PyTree, starts: Starts) -> Ensemble:
        return _KernelEnsemble(self, task, params, starts)

    def params_for(self, particles: PyTree, overrides: dict[str, Any], probe: Probe) -> PyTree:
        density, position = probe()
        kernel = self.kernel(density)
        return kernel.init_params(kernel.init(jax.random.key(0), position), **overrides)

    def num_evaluations(self, params: PyTree, particle: PyTree) -> int:
        return 2  # What it really does is unknown.

    def adaptor(self, density: Density) -> Adaptor:
        return self.kernel(density).default_adaptation()

    def kernel(self, density: Density) -> Any:
        """Return the single-chain kernel that the move makes for `density`."""
        kernel = self.move(density)
        if not (hasattr(kernel, "init") and hasattr(kernel, "step")):
            raise TypeError(
                f"move(target) must return a kernel with init and step, but returned {kernel!r}. "
                "Pass a move such as hmc(), or wrap a function of one particle in custom_move."
            )
        return kernel


class _KernelEnsemble:
    def __init__(self, move: MappedMove, task: Task, params: PyTree, starts: Starts) -> None:
        self._move, self._task, self._params, self._starts = move, task, params, starts
        self._noise = Noise(starts.seeds)
        # A kernel may fail or never return at a point of zero density, so a live particle
        # stands in for each dead one.
        both = starts.particles, task.density.context
        positions, self._context = population.where(
            starts.live, both, population.take(both, jnp.argmax(starts.live))
        )
        self.start = self._map(lambda kernel, key, x: kernel.init(key, x), 0, positions)
        if not hasattr(self.start, "position"):
            raise TypeError(
                "The state of a move's kernel must have a position attribute, but got a "
                f"{type(self.start).__name__}."
            )

    def advance(self, chains: PyTree, index: jax.Array) -> tuple[PyTree, Report]:
        def step(kernel: Any, key: jax.Array, old: PyTree) -> tuple[PyTree, Report]:
            new, info = kernel.step(key, old, self._params)
            rate = fields_of(info).get("acceptance_rate")
            if rate is None:
                rate = population.has_moved(new.position, old.position)
            return new, (jnp.mean(jnp.asarray(rate, float)), info)

        return self._map(step, index + 1, chains)

    def read(self, chains: PyTree) -> tuple[PyTree, Evaluation | None]:
        return population.where(self._starts.live, chains.position, self._starts.particles), None

    def has_gradient(self, chains: PyTree) -> jax.Array:
        return self._starts.live

    def _map(self, fn: Any, key_index: int | jax.Array, rows: PyTree) -> Any:
        """Call `fn(kernel, key, row)` for each chain."""

        def call(inputs: tuple[PyTree, jax.Array, PyTree]) -> Any:
            return fn(self._move.kernel(self._task.density.for_one(inputs[0])), *inputs[1:])

        inputs = self._context, self._noise.keys(key_index), rows
        return population.map_particles(call, inputs, self._task.batch_size)
