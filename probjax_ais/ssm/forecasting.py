"""`forecast`: draws of later states and observations."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from probjax_ais._jax.control import select
from probjax_ais.core.checks import check_count, check_key
from probjax_ais.core.compilation import compiled
from probjax_ais.core.pytrees import PyTree
from probjax_ais.core.status import Status, has_failed
from probjax_ais.core.trace import blank
from probjax_ais.population.noise import Noise, as_keys, fork
from probjax_ais.population.particles import count, take
from probjax_ais.population.resampling import systematic
from probjax_ais.ssm import model as calls
from probjax_ais.ssm.model import Model, check_model
from probjax_ais.ssm.series import as_arrays
from probjax_ais.ssm.state import FilterState


class Forecast(NamedTuple):
    """Draws of the next times, with leaves of shape (num_draws, num_steps, ...)."""

    states: PyTree
    observations: PyTree


def forecast(
    key: jax.Array,
    model: Model,
    theta: PyTree,
    filtered: Any,
    num_steps: int,
    *,
    inputs: PyTree = None,
    num_draws: int = 1000,
) -> Forecast:
    """Simulate the `num_steps` times after a filter's last.

    Args:
        key: A random key.
        model: The model.
        theta: Its parameters.
        filtered: A result of `filter`, or a state or result of a `particle_filter`.
        num_steps: How many times to go on.
        inputs: Theirs, with leaves of shape (num_steps, ...).
        num_draws: How many futures to draw.
    """
    state = getattr(filtered, "state", filtered)
    if not isinstance(state, FilterState):
        raise TypeError(f"filtered must come from a filter, but got a {type(filtered).__name__}.")
    if has_failed(filtered.status):
        raise ValueError(f"The filter failed with {Status(int(filtered.status)).name}.")
    inputs, size = future_inputs(inputs, num_steps), check_count("num_draws", num_draws)
    arguments = check_model(model), as_arrays(theta), state, inputs
    return _forecast(check_key(key), num_steps, size, *arguments)


def future_inputs(inputs: Any, num_steps: int) -> PyTree:
    """Refuse inputs without a row for each step."""
    inputs = as_arrays(inputs)
    for leaf in jax.tree.leaves(inputs):
        if leaf.shape[:1] != (check_count("num_steps", num_steps),):
            raise ValueError(
                f"The forecast needs {num_steps} rows of inputs, but got {leaf.shape}."
            )
    return inputs


def simulate(
    key: jax.Array,
    model: Model,
    theta: PyTree,
    particles: PyTree,
    inputs: PyTree,
    num_steps: int,
    is_unseen: Any = False,
) -> Forecast:
    """Go on from each particle. If `is_unseen`, they are first states, yet to be observed."""

    def step(old: PyTree, row: tuple[jax.Array, PyTree]) -> tuple[PyTree, Forecast]:
        noise, u = Noise.of(fork(key, row[0]), count(old)), row[1]
        new = calls.propagate(model.transition, noise.fork(0), theta, old, u)
        new = select(is_unseen & (row[0] == 0), old, new)
        observe = jax.vmap(lambda key, x: calls.draw(model.observation, key, theta, x, u))
        return new, Forecast(new, observe(noise.keys(1), new))

    rows = jax.lax.scan(step, particles, (jnp.arange(num_steps), inputs))[1]
    return jax.tree.map(lambda leaf: jnp.swapaxes(leaf, 0, 1), rows)


@partial(compiled, static_argnums=(1, 2))
def _forecast(
    key: jax.Array,
    num_steps: int,
    size: int,
    model: Model,
    theta: PyTree,
    state: FilterState,
    inputs: PyTree,
) -> Forecast:
    own = fork(key, -2)
    chosen = jax.random.permutation(as_keys(own), systematic(own, state.log_weights, size))
    draws = simulate(
        fork(key, -3),
        model,
        theta,
        take(state.particles, chosen),
        inputs,
        num_steps,
        state.time == 0,
    )
    return select(state.status == Status.OK, draws, blank(draws))
