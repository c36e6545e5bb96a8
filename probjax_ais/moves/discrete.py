"""What moves of integer particles share. Each entry of a particle is a site."""

import abc
from typing import Any

import jax
import jax.numpy as jnp

from probjax_ais.core.pytrees import PyTree
from probjax_ais.densities.batch import Evaluation
from probjax_ais.densities.batched import BatchedDensity, Points
from probjax_ais.moves.chain import ChainMove
from probjax_ais.moves.ensemble import Ensemble, MoveReport, Probe, Starts, Task
from probjax_ais.moves.metropolis import MoveInfo
from probjax_ais.population.layout import Layout
from probjax_ais.population.noise import Noise

# The points, and whatever else a move remembers of them.
Sites = tuple[Points, PyTree]


class DiscreteMove(ChainMove):
    """A move without params, of sites with values from 0 to `num_categories - 1`.

    The noise for a value belongs to that value and its site, not to the chain's state. So
    chains on similar targets that share a key agree as often as they can.
    """

    num_categories: int

    @abc.abstractmethod
    def transition(
        self, noise: Noise, current: Sites, batched: BatchedDensity, live: jax.Array
    ) -> tuple[Sites, MoveInfo]:
        """Move each live chain, using `2 + d * num_categories` rows of noise."""

    def look_around(self, points: Points, batched: BatchedDensity) -> PyTree:
        """Return what is worth remembering of these points between moves."""
        return None

    def ensemble(self, task: Task, params: PyTree, starts: Starts) -> Ensemble:
        return _DiscreteEnsemble(self, task, starts)

    def params_for(self, particles: PyTree, overrides: dict[str, Any], probe: Probe) -> None:
        self.layout(particles)
        if overrides:
            raise ValueError(f"A discrete move has no params, but got {list(overrides)}.")

    def is_in_range(self, particles: PyTree) -> jax.Array:
        columns = self.layout(particles).to_columns(particles)
        return jnp.all((columns >= 0) & (columns <= self.num_categories - 1), axis=0)

    def layout(self, particles: PyTree) -> Layout:
        """Return the layout of a population whose dtypes can hold every category."""
        for path, leaf in jax.tree.leaves_with_path(particles):
            is_integer = jnp.issubdtype(leaf.dtype, jnp.integer)
            largest = jnp.iinfo(leaf.dtype).max if is_integer else int(leaf.dtype == bool)
            if largest < self.num_categories - 1:
                raise TypeError(
                    f"particles{jax.tree_util.keystr(path)} has dtype {leaf.dtype}, but this move "
                    f"needs integers from 0 to {self.num_categories - 1}. Convert them, or give "
                    "each part of a particle its own move with blocks."
                )
        return Layout.of_any(particles)


class _DiscreteEnsemble:
    def __init__(self, move: DiscreteMove, task: Task, starts: Starts) -> None:
        layout = move.layout(starts.particles)
        self._move, self._starts = move, starts
        self._movable = starts.live & move.is_in_range(starts.particles)
        self._batched = BatchedDensity(task.density, layout, False, task.batch_size)
        points = self._batched.resume(layout.to_columns(starts.particles), starts.evaluation)
        self.start = points, move.look_around(points, self._batched)

    def advance(self, chains: Sites, index: jax.Array) -> tuple[Sites, MoveReport]:
        num_rows = 2 + self._batched.layout.size * self._move.num_categories
        noise = Noise(self._starts.seeds).for_turn(index, num_rows)
        chains, info = self._move.transition(noise, chains, self._batched, self._movable)
        return chains, (info.acceptance_rate, info)

    def read(self, chains: Sites) -> tuple[PyTree, Evaluation | None]:
        return self._batched.layout.from_columns(chains[0].columns), chains[0].evaluation

    def has_gradient(self, chains: Sites) -> jax.Array:
        return self._starts.live


def with_site(columns: jax.Array, site: jax.Array, values: jax.Array) -> jax.Array:
    """Give one site of every chain new values, shape (n,)."""
    return jax.lax.dynamic_update_index_in_dim(columns, values.astype(columns.dtype), site, 0)


def shifted(values: jax.Array, shift: int | jax.Array, num_categories: int) -> jax.Array:
    """Return the categories `shift` further on, going round."""
    ahead = values + shift
    return jnp.where(ahead >= num_categories, ahead - num_categories, ahead)
