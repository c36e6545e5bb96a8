"""What samplers ask of a move: one chain for each particle of a population."""

import abc
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax
from jax.typing import ArrayLike

from probjax_ais.core.contract import Adaptor
from probjax_ais.core.pytrees import PyTree, fields_of
from probjax_ais.densities.batch import Columns, Evaluation, Rows
from probjax_ais.densities.density import Density
from probjax_ais.population.layout import Layout
from probjax_ais.population.particles import is_real

type Move = Callable[[Any], Any]
# The acceptance rate, shape (n,), and the move's own info, with a leading axis of n.
type MoveReport = tuple[jax.Array, PyTree]
# Returns a density and a position inside its support. Only users' moves call it.
type Probe = Callable[[], tuple[Density, PyTree]]
# Maps where real chains started and ended, and their acceptance rate, to whether they idled.
type IdleTest = Callable[[PyTree, PyTree, jax.Array], jax.Array]


class Starts(NamedTuple):
    """Where n chains begin.

    Attributes:
        particles: With the particle axis first.
        evaluation: The density's terms there, if known.
        live: Shape (n,). Chains that are not live stay where they are.
        seeds: Those of the `Noise` from which the chains draw.
    """

    particles: PyTree
    evaluation: Evaluation | None
    live: jax.Array
    seeds: tuple[jax.Array, jax.Array]


class Task(NamedTuple):
    """What chains target, and how: `shares_gradients` is whether `read` returns those."""

    density: Density
    batch_size: int | None
    shares_gradients: bool

    def evaluate(self, particles: PyTree) -> Evaluation:
        """Evaluate the density's terms, and their gradients if those are shared."""
        if not self.shares_gradients:
            return self.density.evaluate(Rows(particles, self.batch_size))
        layout = Layout.of(particles)
        columns = layout.to_columns(particles)
        return self.density.evaluate(Columns(columns, layout, True, self.batch_size))


class Ensemble(Protocol):
    """Chains that advance together, from the states in `start`."""

    start: PyTree

    def advance(self, chains: PyTree, index: jax.Array) -> tuple[PyTree, MoveReport]:
        """Take step number `index` of every chain."""

    def read(self, chains: PyTree) -> tuple[PyTree, Evaluation | None]:
        """Return the particles, and the density's terms there if the chains know them."""

    def has_gradient(self, chains: PyTree) -> jax.Array:
        """Return which chains are live, and have a finite gradient or need none."""


class PopulationMove(abc.ABC):
    """A move as samplers apply it, to all particles at once."""

    @property
    def any_path(self) -> bool:
        """Whether it uses only `target(x)`."""
        return True

    @property
    def is_built_in(self) -> bool:
        """Whether it holds none of a user's code."""
        return True

    @property
    def carries_gradients(self) -> bool:
        """Whether it starts from the gradient of the whole particle, and ends with it."""
        return False

    @abc.abstractmethod
    def ensemble(self, task: Task, params: PyTree, starts: Starts) -> Ensemble:
        """Return a chain for each of the starts."""

    @abc.abstractmethod
    def params_for(self, particles: PyTree, overrides: dict[str, Any], probe: Probe) -> PyTree:
        """Return params for a population of these shapes, or refuse it."""

    @abc.abstractmethod
    def num_evaluations(self, params: PyTree, particle: PyTree) -> ArrayLike:
        """Return how often one move evaluates the density or its gradient."""

    def rough_overrides(self, particles: PyTree) -> dict[str, Any]:
        """Return first params that suit the scales of a population."""
        return {}

    def adaptor(self, density: Density) -> Adaptor:
        """Return what tunes the params."""
        return Adaptor()

    def is_in_range(self, particles: PyTree) -> jax.Array | bool:
        """Return which particles have only categories that the move knows, shape (n,)."""
        return True

    def is_idle(self, test: IdleTest, starts: PyTree, ends: PyTree, report: MoveReport) -> Any:
        """Whether the chains went next to nowhere; None if they may rightly do so."""
        # A discrete model may rightly freeze, and a move that proposes nothing may rightly stay.
        if "acceptance_rate" in fields_of(report[1]) and is_real(starts):
            return test(starts, ends, report[0])
        return None
