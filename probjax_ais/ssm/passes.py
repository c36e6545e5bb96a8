"""Whole passes of a filter inside a larger program, with no error bar."""

from typing import Any

import jax
import jax.numpy as jnp

from probjax_ais.core.compilation import compiled
from probjax_ais.core.pytrees import PyTree, pytree_dataclass, static
from probjax_ais.core.status import if_estimate
from probjax_ais.population.noise import fork
from probjax_ais.population.resampling import systematic
from probjax_ais.population.selection import Selection
from probjax_ais.ssm import fitting
from probjax_ais.ssm.model import Model
from probjax_ais.ssm.series import Series
from probjax_ais.ssm.state import FilterState
from probjax_ais.ssm.step import (
    PLAIN_THRESHOLD,
    TWISTED_THRESHOLD,
    Guided,
    Twisted,
    first_state,
    take_step,
)
from probjax_ais.ssm.twist import Twist


def plain_step(
    key: jax.Array,
    state: FilterState,
    model: Model,
    theta: PyTree,
    row: Series,
    twist: Twist | None,
) -> tuple[FilterState, jax.Array]:
    """Take the step that belongs to the state's time; also return the ancestors."""
    proposer: Any = Guided() if twist is None else Twisted(twist)
    selection = Selection.of(systematic, PLAIN_THRESHOLD if twist is None else TWISTED_THRESHOLD)
    new, info = take_step(fork(key, state.time), state, model, theta, row, proposer, selection)
    return new, info.ancestors


@pytree_dataclass
class Pass:
    """The best filter of a series that a model allows, as a function of a key and `theta`."""

    model: Model
    series: Series
    num_particles: int = static()

    def __call__(self, key: jax.Array, theta: PyTree) -> jax.Array:
        """Return the log of an unbiased estimate of the likelihood."""
        state = self.history(key, theta)[0]
        return if_estimate(state.status, state.log_evidence)

    @compiled  # Traced once, for the estimate and for the paths.
    def history(self, key: jax.Array, theta: PyTree) -> tuple[FilterState, PyTree]:
        """Return the last state, and the particles, log weights and ancestors at each time."""
        model, series = self.model, jax.tree.map(jnp.asarray, self.series)
        found = fitting.fit_if_possible(model, theta, series)

        def step(
            state: FilterState, row: tuple[Series, Twist | None]
        ) -> tuple[FilterState, PyTree]:
            new, ancestors = plain_step(key, state, model, theta, *row)
            return new, (new.particles, new.log_weights, ancestors)

        first = first_state(key, model, theta, self.num_particles, has_genealogy=False)
        return jax.lax.scan(step, first, (series, found and found.twists))
