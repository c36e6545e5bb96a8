"""Trying a user's moves at a few particles, by which a checkpoint notices that one has changed."""

from typing import Any

import jax
import jax.numpy as jnp

from probjax_ais.core import trials
from probjax_ais.core.pytrees import PyTree
from probjax_ais.densities.density import Density
from probjax_ais.moves.ensemble import PopulationMove
from probjax_ais.population.particles import count, take

# Where both the prior and the likelihood count, and each in its own way.
TRIAL_TEMPERATURE = 0.5


def try_moves(move: PopulationMove, density: Density, params: PyTree, particles: PyTree) -> PyTree:
    """Return the `trials.changes` of each part of `move` that is a user's."""
    if move.is_built_in:
        return None
    few = take(particles, jnp.arange(trials.NUM_TRIALS) % count(particles))
    return _try(move, density, params, few)


def try_untuned_moves(move: PopulationMove, density: Density, particles: PyTree) -> PyTree:
    """`try_moves` with the params that a move starts from."""
    if move.is_built_in:
        return None
    params = move.params_for(particles, {}, lambda: (density, take(particles, 0)))
    return try_moves(move, density, params, particles)


def _try(move: Any, density: Density, params: PyTree, particles: PyTree) -> PyTree:
    if move.is_built_in:
        return None
    if hasattr(move, "parts"):
        return [
            _try(part, move.density_for(i, density, particles), own, move.pick(i, particles))
            for i, (part, own) in enumerate(
                zip(move.parts, move.spread(params, "params"), strict=True)
            )
        ]

    def trial(key: jax.Array, index: jax.Array) -> tuple[PyTree, PyTree]:
        position, context = take((particles, density.context), index)
        target, (init_key, step_key) = density.for_one(context), jax.random.split(key)

        def step() -> PyTree:
            return move.move_once(target, init_key, step_key, position, params)

        # A kernel may fail or never return at a point of zero density.
        return position, jax.lax.cond(jnp.isfinite(target(position)), step, lambda: position)

    return trials.changes(trial)
