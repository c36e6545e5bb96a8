"""`optimize_schedule`: temperatures from rounds of pilot runs."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from probjax_ais.annealing.checks import check_ais
from probjax_ais.annealing.pilot import anneal
from probjax_ais.core.checks import check_count, check_key, check_narrowing
from probjax_ais.core.compilation import compiled
from probjax_ais.core.packing import Code, keep_order, pack, pack_function
from probjax_ais.core.pytrees import PyTree
from probjax_ais.core.status import (
    InferenceError,
    Status,
    first_failure,
    has_failed,
    or_else,
    unless_zero,
)
from probjax_ais.population.noise import split
from probjax_ais.population.particles import count, draw_many
from probjax_ais.tempering.kernel import Sampler
from probjax_ais.tempering.schedule import Schedule

_FIRST_STEPS, _MIN_ROUNDS = 16, 3


class OptimizedSchedule(NamedTuple):
    """What `optimize_schedule` returns.

    Attributes:
        temperatures: Shape (num_steps,), rising to exactly 1; NaN if a pilot failed.
        length: Of the path, shape (). With moves that mix at once, T steps give the log
            weights a variance of `length**2 / T`.
        status: A `Status` code, shape ().
    """

    temperatures: jax.Array
    length: jax.Array
    status: jax.Array


def optimize_schedule(
    key: jax.Array,
    kernel: Sampler | Callable[[PyTree], Sampler],
    sample_prior: Callable[..., PyTree],
    params: PyTree,
    num_steps: int,
    *,
    problems: PyTree = None,
    num_particles: int = 256,
    throw: bool = True,
) -> OptimizedSchedule:
    """Space temperatures from 0 to 1 so that each step adds the same variance to log w.

    Each round of pilot runs measures the path and doubles the number of steps, up to half of
    `num_steps`. Together they cost about one run of `num_particles` on the final schedule. Use
    another key for the run that follows, which is then unbiased for Z.

    Args:
        key: A random key.
        kernel: From `ais`, with a scalar temperature. With `problems`, a function from one
            problem to such a kernel.
        sample_prior: Maps a key to one draw at temperature 0. With `problems`, it is
            `sample_prior(key, problem)`.
        params: The move's, as the run will use them.
        num_steps: The length of the schedule.
        problems: A pytree with a leading axis, such as a batch of data points. The one schedule
            then gives the least variance on average over them.
        num_particles: The runs in each round, for each problem.
        throw: Whether to raise if a pilot fails. Under a trace, check `status` instead.

    Example:
        >>> from probjax_ais import ais, random_walk
        >>> kernel = ais(lambda x: -x**2 / 2, lambda x: -50 * x**2, move=random_walk())
        >>> key = jax.random.key(0)
        >>> params = kernel.init_params(kernel.init(key, jnp.zeros(1)), step_size=0.7)
        >>> schedule = optimize_schedule(key, kernel, jax.random.normal, params, 40)
        >>> bool(schedule.temperatures[19] < 0.2)
        True
    """
    key = check_key(key)
    if problems is None:
        check_ais(kernel)
    else:
        count(problems, "problems")
        check_narrowing("problems", problems)
    result = _optimize(
        key,
        pack(kernel) if problems is None else pack_function("With problems, kernel", kernel),
        pack_function("sample_prior", sample_prior),
        params,
        keep_order(problems),
        check_count("num_steps", num_steps),
        check_count("num_particles", num_particles, minimum=2),
    )
    if throw and has_failed(result.status):
        raise InferenceError(result)
    return result


@partial(compiled, static_argnums=(5, 6))
def _optimize(
    key: jax.Array,
    kernel: Code,
    sample_prior: Code,
    params: PyTree,
    problems: PyTree,
    num_steps: int,
    num_particles: int,
) -> OptimizedSchedule:
    num_rounds = max(_MIN_ROUNDS, (num_steps // _FIRST_STEPS).bit_length() - 1)
    sizes = np.maximum(num_steps >> np.arange(num_rounds, 0, -1), _FIRST_STEPS).astype(np.int32)

    def play(schedule: Schedule, inputs: PyTree) -> tuple[Schedule, PyTree]:
        key, size = inputs
        temperatures = schedule.divide(size)

        def solve(key: jax.Array, *problem: PyTree) -> tuple[jax.Array, jax.Array]:
            draw_key, run_key = split(key)
            draws = draw_many(lambda key: sample_prior(key, *problem), draw_key, num_particles)
            return kernel.apply(_pilot, problem, run_key, draws, params, temperatures, size)

        if problems is None:
            statuses, divergences = (x[None] for x in solve(key))
        else:
            statuses, divergences = jax.vmap(solve)(split(key, count(problems)), problems)
        return schedule.measured(temperatures, divergences), (
            statuses,
            jnp.isnan(divergences).all(),
        )

    first = Schedule.guess(max(num_steps, _FIRST_STEPS))
    schedule, (statuses, was_blind) = jax.lax.scan(play, first, (split(key, num_rounds), sizes))
    # A pilot without weight only tells nothing.
    failures = unless_zero(statuses).ravel()
    nothing_seen = first_failure({Status.ZERO_WEIGHTS: was_blind.all()})
    status = or_else(failures[jnp.argmax(failures != Status.OK)], nothing_seen)
    temperatures = jnp.where(status == Status.OK, schedule.divide(num_steps)[:num_steps], jnp.nan)
    return OptimizedSchedule(temperatures, schedule.lengths[-1], status)


def _pilot(kernel: Any, problem: PyTree, key: jax.Array, *args: Any) -> tuple[jax.Array, jax.Array]:
    sampler = check_ais(kernel(*problem), "kernel(problem)") if problem else kernel
    state, divergences = anneal(key, sampler, *args)
    return state.status, divergences
