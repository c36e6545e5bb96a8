"""One chain for each particle of a population, whatever the move."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, TypeAlias

import jax
import jax.numpy as jnp

from probjax_ais.core.pytrees import PyTree, fields_of
from probjax_ais.moves.batch import Evaluation
from probjax_ais.moves.chain import MetropolisMove
from probjax_ais.moves.density import Density
from probjax_ais.moves.metropolis import Landscape, Points, metropolis_step
from probjax_ais.population import particles as population
from probjax_ais.population.fusion import sum_rows
from probjax_ais.population.layout import Layout
from probjax_ais.population.noise import Noise

Move: TypeAlias = Callable[[Any], Any]
# The acceptance rate, shape (n,), and the move's own info, with a leading axis of n.
Report: TypeAlias = tuple[jax.Array, PyTree]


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


class Ensemble(Protocol):
    """Chains that advance together, from the states in `start`."""

    start: PyTree

    def advance(self, chains: PyTree, index: jax.Array) -> tuple[PyTree, Report]:
        """Take step number `index` of every chain."""

    def read(self, chains: PyTree) -> tuple[PyTree, Evaluation | None]:
        """Return the particles, and the density's terms there if the chains know them."""

    def has_gradient(self, chains: PyTree) -> jax.Array:
        """Return which chains are live, and have a finite gradient or need none."""


class MetropolisEnsemble:
    """A built-in move: arithmetic on whole matrices, and only the density is batched."""

    def __init__(
        self,
        move: MetropolisMove,
        density: Density,
        params: PyTree,
        starts: Starts,
        batch_size: int | None,
        shares_gradients: bool,
    ) -> None:
        particles, evaluation, live, seeds = starts
        layout = Layout.of(particles)
        self._move, self._live, self._shares_gradients = move, live, shares_gradients
        self._noise = Noise(seeds)
        self._prepared = move.prepare(params, layout)
        self._landscape = Landscape(density, layout, move.needs_gradients, batch_size)
        columns = layout.to_columns(particles)
        if evaluation is None or (move.needs_gradients and not evaluation.gradients):
            self.start = self._landscape.visit(columns)
        else:
            self.start = Points(columns, evaluation)

    def advance(self, chains: Points, index: jax.Array) -> tuple[Points, Report]:
        chains, info = metropolis_step(
            self._move, self._noise, index, chains, self._prepared, self._landscape, self._live
        )
        return chains, (info.acceptance_rate, info)

    def read(self, chains: Points) -> tuple[PyTree, Evaluation | None]:
        values, gradients = chains.evaluation
        evaluation = Evaluation(values, gradients if self._shares_gradients else ())
        return self._landscape.layout.from_columns(chains.columns), evaluation

    def has_gradient(self, chains: Points) -> jax.Array:
        if not self._move.needs_gradients:
            return self._live
        gradients = self._landscape.density.combine(chains.evaluation.gradients)
        return self._live & jnp.isfinite(sum_rows(gradients))


class KernelEnsemble:
    """A user's move: its single-chain kernel, mapped over the particles."""

    def __init__(
        self,
        move: Move,
        density: Density,
        params: PyTree,
        starts: Starts,
        batch_size: int | None,
    ) -> None:
        particles, _, live, seeds = starts
        self._kernel = kernel_of(move, density)
        self._params, self._particles, self._live = params, particles, live
        self._batch_size = batch_size
        self._noise = Noise(seeds)
        # A kernel may fail or never return at a point of zero density, so a live particle
        # stands in for each dead one.
        positions = population.where(live, particles, population.take(particles, jnp.argmax(live)))
        self.start = population.map_particles(
            lambda pair: self._kernel.init(*pair), (self._noise.keys(0), positions), batch_size
        )
        if not hasattr(self.start, "position"):
            raise TypeError(
                "The state of a move's kernel must have a position attribute, but got a "
                f"{type(self.start).__name__}."
            )

    def advance(self, chains: PyTree, index: jax.Array) -> tuple[PyTree, Report]:
        def step(pair: tuple[jax.Array, PyTree]) -> tuple[PyTree, Report]:
            key, old = pair
            new, info = self._kernel.step(key, old, self._params)
            rate = fields_of(info).get("acceptance_rate")
            if rate is None:
                changes = jax.tree.map(lambda a, b: jnp.any(a != b), new.position, old.position)
                rate = jnp.any(jnp.stack(jax.tree.leaves(changes)))
            return new, (jnp.mean(jnp.asarray(rate, float)), info)

        keys = self._noise.keys(index + 1)
        return population.map_particles(step, (keys, chains), self._batch_size)

    def read(self, chains: PyTree) -> tuple[PyTree, Evaluation | None]:
        return population.where(self._live, chains.position, self._particles), None

    def has_gradient(self, chains: PyTree) -> jax.Array:
        return self._live


def kernel_of(move: Move, density: Density) -> Any:
    """Return the single-chain kernel that `move` makes for `density`."""
    kernel = move(density)
    if not (hasattr(kernel, "init") and hasattr(kernel, "step")):
        raise TypeError(
            f"move(target) must return a kernel with init and step, but returned {kernel!r}. "
            "Pass a move such as hmc(), or wrap a function of one particle in custom_move."
        )
    return kernel
