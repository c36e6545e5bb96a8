"""A move for each named part of a particle."""

from collections.abc import Iterable, Mapping
from typing import Any

import jax.numpy as jnp

from probjax_ais.core.pytrees import PyTree, pytree_dataclass, static
from probjax_ais.densities.conditional import Conditional
from probjax_ais.densities.density import Density
from probjax_ais.moves.composed import ComposedMove
from probjax_ais.moves.ensemble import IdleTest, Move, MoveReport, PopulationMove
from probjax_ais.moves.mapped import as_population_move
from probjax_ais.population.block import Block


def blocks(moves: Mapping[Any, Move]) -> ComposedMove:
    """Move each named entry of a particle in turn, with the others held fixed.

    Its params are a dict of theirs, and `init_params(state, name={...})` overrides one block's.
    `default_adaptation` tunes each by its own adaptor; `adapt_parts` takes others. A move of
    your own sees its block as the position, and the rest in `target.particle`.

    Args:
        moves: Maps a key, field or index of the particle to its move. A tuple of them, such as
            `("a", "b")`, moves together as a dict, and its params are under `"a,b"`. Entries
            that are not named stay where they are.

    Example:
        >>> import jax
        >>> from probjax_ais import discrete_gibbs, hmc
        >>> move = blocks({"label": discrete_gibbs(3), "x": hmc(4)})
        >>> chain = move(lambda p: -((p["x"] - p["label"]) ** 2))
        >>> state = chain.init(jax.random.key(0), {"label": 1, "x": 0.0})
        >>> float(chain.init_params(state, x={"step_size": 0.25})["x"].step_size)
        0.25
    """
    if not (isinstance(moves, Mapping) and moves):
        raise TypeError(f"blocks takes a dict from names to moves, but got {moves!r}.")
    parts = tuple(as_population_move(move, f"The move for {key!r}") for key, move in moves.items())
    return Blocks(parts, tuple(map(Block, moves)))


@pytree_dataclass
class Blocks(ComposedMove):
    """See `blocks`."""

    parts: tuple[PopulationMove, ...]
    blocks: tuple[Block, ...] = static()

    def gather(self, values: Iterable[Any]) -> dict[str, Any]:
        return {block.label: value for block, value in zip(self.blocks, values, strict=True)}

    def spread(self, values: Any, name: str) -> list[Any]:
        labels, values = [block.label for block in self.blocks], {} if values is None else values
        if not isinstance(values, Mapping) or set(values) - set(labels):
            raise ValueError(f"{name} must be a dict by the blocks {labels}, but got {values!r}.")
        return [values.get(label) for label in labels]

    def split_overrides(self, overrides: dict[str, Any]) -> list[Any]:
        return self.spread(overrides, "The overrides")

    def pick(self, index: int, whole: PyTree) -> PyTree:
        return self.blocks[index].pick(whole)

    def put(self, index: int, whole: PyTree, view: PyTree) -> PyTree:
        return self.blocks[index].put(whole, view)

    def density_for(self, index: int, density: Density, wholes: PyTree) -> Density:
        return Conditional(density, self.blocks[index], wholes)

    def rough_overrides(self, particles: PyTree) -> dict[str, Any]:
        return self.parts_overrides(particles)

    def is_idle(self, test: IdleTest, starts: PyTree, ends: PyTree, report: MoveReport) -> Any:
        flags = [flag for flag in self.idle_parts(test, starts, ends, report) if flag is not None]
        return jnp.any(jnp.stack(flags)) if flags else None
