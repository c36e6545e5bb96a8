"""Several moves of the whole particle, one after another."""

from collections.abc import Iterable
from typing import Any

import jax.numpy as jnp

from probjax_ais.core.pytrees import PyTree, pytree_dataclass
from probjax_ais.moves.composed import ComposedMove
from probjax_ais.moves.ensemble import IdleTest, Move, MoveReport, PopulationMove
from probjax_ais.moves.mapped import as_population_move


def cycle(*moves: Move) -> ComposedMove:
    """Make one move out of several, which apply in order.

    Its params are the tuple of theirs, and `init_params(state, parts=[...])` takes a dict of
    overrides for each. `default_adaptation` tunes each by its own adaptor; `adapt_parts` takes
    others.

    Example:
        >>> import jax
        >>> from probjax_ais import mala, random_walk
        >>> chain = cycle(mala(), random_walk())(lambda x: -x**2)
        >>> state = chain.init(jax.random.key(0), 0.0)
        >>> float(chain.init_params(state, parts=[{}, {"step_size": 8.0}])[1].step_size)
        8.0
    """
    if not moves:
        raise ValueError("cycle needs at least one move.")
    return Cycle(tuple(as_population_move(move, "Each move of cycle") for move in moves))


@pytree_dataclass
class Cycle(ComposedMove):
    """See `cycle`."""

    parts: tuple[PopulationMove, ...]

    @property
    def carries_gradients(self) -> bool:
        return all(part.carries_gradients for part in self.parts)

    def gather(self, values: Iterable[Any]) -> tuple[Any, ...]:
        return tuple(values)

    def spread(self, values: Any, name: str) -> list[Any]:
        if values is None:
            return [None] * len(self.parts)
        if type(values) not in (list, tuple) or len(values) != len(self.parts):
            raise ValueError(
                f"{name} must be a tuple with an entry for each of the cycle's "
                f"{len(self.parts)} moves, but got {values!r}."
            )
        return list(values)

    def split_overrides(self, overrides: dict[str, Any]) -> list[Any]:
        if unknown := set(overrides) - {"parts"}:
            raise ValueError(
                f"A cycle has no param {sorted(unknown)}. Pass parts=[...], with a dict of "
                "overrides for each of its moves."
            )
        return self.spread(overrides.get("parts"), "parts")

    def rough_overrides(self, particles: PyTree) -> dict[str, Any]:
        return {"parts": self.parts_overrides(particles)}

    def is_idle(self, test: IdleTest, starts: PyTree, ends: PyTree, report: MoveReport) -> Any:
        flags = self.idle_parts(test, starts, ends, report)
        return None if any(flag is None for flag in flags) else jnp.all(jnp.stack(flags))
