"""`bidirectional_bounds`: AIS up a schedule and down it again."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from probjax_ais.annealing.checks import check_ais
from probjax_ais.core.checks import check_key, check_values
from probjax_ais.core.compilation import compiled
from probjax_ais.core.pytrees import PyTree
from probjax_ais.core.run import run
from probjax_ais.core.status import InferenceError, Status, has_failed, or_else
from probjax_ais.population.noise import split
from probjax_ais.population.particles import count
from probjax_ais.tempering.kernel import Sampler


class Bounds(NamedTuple):
    """Estimates of two numbers that enclose log Z. Each field has shape ().

    Attributes:
        lower: The mean log weight of the runs from the prior; NaN if a run failed.
        upper: Minus that of the runs from the posterior; likewise.
        lower_stderr: The standard error of `lower`.
        upper_stderr: That of `upper`, given the posterior draws.
        status: A `Status` code.
    """

    lower: jax.Array
    upper: jax.Array
    lower_stderr: jax.Array
    upper_stderr: jax.Array
    status: jax.Array


def bidirectional_bounds(
    key: jax.Array,
    kernel: Sampler,
    prior_draws: PyTree,
    posterior_draws: PyTree,
    params: PyTree,
    schedule: ArrayLike,
    *,
    params_schedule: PyTree = None,
    throw: bool = True,
) -> Bounds:
    """Bound log Z from both sides, in expectation, however badly the moves mix.

    The gap closes as the schedule grows, so it shows how long a schedule needs to be. The upper
    bound holds only for exact posterior draws, such as the parameter that simulated the data.

    Args:
        key: A random key.
        kernel: From `ais`, with a scalar temperature.
        prior_draws: Exact draws at temperature 0, with leaves of shape (n, ...).
        posterior_draws: Exact draws at the schedule's last temperature: n of them, or a single
            particle from which all n runs start.
        params: The move's.
        schedule: The temperatures after 0, shape (T,).
        params_schedule: In place of `params`, a row for each temperature.
        throw: Whether to raise on failure. Under a trace, check `status` instead.

    Example:
        >>> from probjax_ais import ais, mala
        >>> kernel = ais(lambda x: -x**2 / 2, lambda x: -1.5 * x**2, move=mala())
        >>> key, draw_key = jax.random.split(jax.random.key(0))
        >>> first, second = jax.random.normal(draw_key, (2, 4096))
        >>> params = kernel.init_params(kernel.init(key, first), step_size=0.8)
        >>> bounds = bidirectional_bounds(key, kernel, first, second / 2, params, [0.2, 0.5, 1])
        >>> bool(bounds.lower < -jnp.log(2) < bounds.upper)
        True
    """
    key = check_key(key)
    schedule = jnp.asarray(schedule, float)
    if schedule.ndim != 1 or not schedule.size:
        raise ValueError(f"schedule must have shape (T,), but has shape {schedule.shape}.")
    check_values("schedule", schedule, np.isfinite, "finite")
    _check_draws(prior_draws, posterior_draws)
    draws = prior_draws, posterior_draws
    bounds = _bound(key, check_ais(kernel), draws, params, schedule, params_schedule)
    if throw and has_failed(bounds.status):
        raise InferenceError(bounds)
    return bounds


def _check_draws(prior_draws: PyTree, posterior_draws: PyTree) -> None:
    if count(prior_draws, "prior_draws") < 2:
        raise ValueError("prior_draws needs at least 2 rows, for a standard error.")
    many, given = (jax.tree.map(np.shape, draws) for draws in (prior_draws, posterior_draws))
    one = jax.tree.map(lambda leaf: np.shape(leaf)[1:], prior_draws)
    if given not in (many, one):
        raise ValueError(
            f"posterior_draws must be shaped like prior_draws, {many}, or like one of them, but "
            f"has shapes {given}."
        )


@compiled
def _bound(
    key: jax.Array,
    kernel: Sampler,
    draws: tuple[PyTree, PyTree],
    params: PyTree,
    schedule: jax.Array,
    params_schedule: PyTree,
) -> Bounds:
    def one_way(inputs: PyTree) -> tuple[jax.Array, jax.Array, jax.Array]:
        key, particles, start, temperatures, rows = inputs
        state = kernel.init(key, particles, start)
        state = run(
            key, kernel, state, params, len(schedule), args=(temperatures,), params_schedule=rows
        ).state
        # Where the likelihood has zeros, the way down misses mass, which only raises its bound.
        is_back = (state.status == Status.SUPPORT_GREW) & (state.temperature == 0) & (start != 0)
        logs = state.raw_log_weights
        stderr = jnp.std(state.log_weights, ddof=1) / math.sqrt(len(logs))
        return jnp.mean(logs), stderr, jnp.where(is_back, jnp.int32(Status.OK), state.status)

    def reversed_rows(rows: jax.Array) -> jax.Array:
        return jnp.concatenate([rows[:-1][::-1], rows[:1]])

    ends = jax.tree.map(lambda a, b: jnp.broadcast_to(b, a.shape).astype(a.dtype), *draws)
    up = draws[0], jnp.zeros(()), schedule, params_schedule
    down = ends, schedule[-1], reversed_rows(schedule).at[-1].set(0)
    both = jax.tree.map(
        lambda *pair: jnp.stack(pair), up, (*down, jax.tree.map(reversed_rows, params_schedule))
    )
    means, stderrs, statuses = jax.lax.map(one_way, (split(key), *both))
    status = or_else(*statuses)
    means, stderrs = (jnp.where(status == Status.OK, x, jnp.nan) for x in (means, stderrs))
    return Bounds(means[0], -means[1], stderrs[0], stderrs[1], status)
