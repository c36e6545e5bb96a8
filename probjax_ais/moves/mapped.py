"""A user's move: its single-chain kernel, mapped over the particles."""

import inspect
from typing import Any

import jax
import jax.numpy as jnp
from jax.tree_util import Partial

from probjax_ais.core.contract import Adaptor
from probjax_ais.core.explaining import noting
from probjax_ais.core.packing import Code, pack_function
from probjax_ais.core.pytrees import PyTree, fields_of, pytree_dataclass, static
from probjax_ais.core.recording import is_slot
from probjax_ais.densities.batch import Evaluation
from probjax_ais.densities.density import Density
from probjax_ais.moves.ensemble import (
    Ensemble,
    Move,
    MoveReport,
    PopulationMove,
    Probe,
    Starts,
    Task,
)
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
    return MappedMove(pack_function(name, move), bool(getattr(move, "any_path", False)))


@pytree_dataclass
class MappedMove(PopulationMove):
    """Any callable from a target to a kernel."""

    move: Code
    suits_any_path: bool = static()

    @property
    def any_path(self) -> bool:
        return self.suits_any_path

    @property
    def is_built_in(self) -> bool:
        return False

    def ensemble(self, task: Task, params: PyTree, starts: Starts) -> Ensemble:
        return _KernelEnsemble(self, task, params, starts)

    def params_for(self, particles: PyTree, overrides: dict[str, Any], probe: Probe) -> PyTree:
        density, position = probe()
        return self.move.apply(_first_params, density, position, overrides)

    def num_evaluations(self, params: PyTree, particle: PyTree) -> int:
        return 2  # What it really does is unknown.

    def adaptor(self, density: Density) -> Adaptor:
        if not is_slot(self.move):
            return _kernel(self.move.unpack(), density).default_adaptation()
        names = "init", "update", "finalize"
        return Adaptor(*(Partial(_adapt, self.move, density, name) for name in names))

    def move_once(
        self, density: Density, init_key: jax.Array, key: jax.Array, position: PyTree, params: Any
    ) -> PyTree:
        """Return where one step takes a chain that starts at `position`."""
        start = self.move.apply(_start, density, init_key, position)
        return self.move.apply(_step, density, key, start, params)[0].position


def _kernel(move: Move, density: Density) -> Any:
    """Return the single-chain kernel that the move makes for `density`."""
    with noting():
        kernel = move(density)
    if not (hasattr(kernel, "init") and hasattr(kernel, "step")):
        raise TypeError(
            f"move(target) must return a kernel with init and step, but returned {kernel!r}. "
            "Pass a move such as hmc(), or wrap a function of one particle in custom_move."
        )
    return kernel


def _first_params(move: Move, density: Density, position: PyTree, overrides: Any) -> PyTree:
    kernel = _kernel(move, density)
    return kernel.init_params(kernel.init(jax.random.key(0), position), **overrides)


def _adapt(move: Code, density: Density, name: str, *args: PyTree) -> PyTree:
    return move.apply(_call_adaptor, density, name, *args)


def _call_adaptor(move: Move, density: Density, name: str, *args: PyTree) -> PyTree:
    return getattr(_kernel(move, density).default_adaptation(), name)(*args)


def _start(move: Move, density: Density, key: jax.Array, position: PyTree) -> PyTree:
    return _kernel(move, density).init(key, position)


def _step(move: Move, density: Density, key: jax.Array, old: PyTree, params: PyTree) -> Any:
    new, info = _kernel(move, density).step(key, old, params)
    rate = fields_of(info).get("acceptance_rate")
    if rate is None:
        rate = population.has_moved(new.position, old.position)
    return new, (jnp.mean(jnp.asarray(rate, float)), info)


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
        self.start = self._map(_start, 0, positions)
        if not hasattr(self.start, "position"):
            raise TypeError(
                "The state of a move's kernel must have a position attribute, but got a "
                f"{type(self.start).__name__}."
            )

    def advance(self, chains: PyTree, index: jax.Array) -> tuple[PyTree, MoveReport]:
        return self._map(_step, index + 1, chains, self._params)

    def read(self, chains: PyTree) -> tuple[PyTree, Evaluation | None]:
        return population.where(self._starts.live, chains.position, self._starts.particles), None

    def has_gradient(self, chains: PyTree) -> jax.Array:
        return self._starts.live

    def _map(self, fn: Any, key_index: int | jax.Array, rows: PyTree, *args: PyTree) -> Any:
        """Call `fn(move, density, key, row, *args)` for each chain."""

        def call(inputs: tuple[PyTree, jax.Array, PyTree]) -> Any:
            density = self._task.density.for_one(inputs[0])
            return self._move.move.apply(fn, density, *inputs[1:], *args)

        inputs = self._context, self._noise.keys(key_index), rows
        return population.map_particles(call, inputs, self._task.batch_size)
