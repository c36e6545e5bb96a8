"""`smooth`: whole paths, by backward sampling in time linear in the number of particles."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from probjax_ais._jax.control import select
from probjax_ais.core.checks import check_count, check_key
from probjax_ais.core.compilation import compiled, one_snapshot
from probjax_ais.core.pytrees import PyTree
from probjax_ais.core.status import Status
from probjax_ais.core.trace import blank
from probjax_ais.population.noise import Noise, as_keys, fork
from probjax_ais.population.particles import lower, take
from probjax_ais.population.resampling import systematic
from probjax_ais.ssm import model as calls
from probjax_ais.ssm.conditional import choose
from probjax_ais.ssm.filtering import NUM_PARTICLES, filter
from probjax_ais.ssm.model import Model
from probjax_ais.ssm.passes import Pass
from probjax_ais.ssm.series import Series, as_arrays
from probjax_ais.ssm.step import Scene

_NUM_TRIES = 2


@one_snapshot()
def smooth(
    key: jax.Array,
    model: Model,
    theta: PyTree,
    observations: PyTree,
    *,
    inputs: PyTree = None,
    observed: PyTree = None,
    num_particles: int = NUM_PARTICLES,
    num_draws: int = 256,
) -> PyTree:
    """Draw paths given all the observations, with leaves of shape (num_draws, T, ...).

    The arguments are as for `filter`. If the transition has no density, the paths are those of
    the particles' ancestors, and share their early parts.

    Raises:
        InferenceError: If the filter fails. Under a trace, the paths are NaN or -1 instead.

    Example:
        >>> from probjax_ais.ssm import Gaussian
        >>> near = lambda theta, x, u: Gaussian(x, theta)
        >>> model = Model(lambda theta: Gaussian(0.0, 1.0), near, near)
        >>> smooth(jax.random.key(0), model, 1.0, [2.0, 1.0, 0.0]).shape
        (256, 3)
    """
    series, key = Series.of(observations, inputs, observed), check_key(key)
    options: dict[str, Any] = {"num_particles": num_particles, "moments": False}
    checked = filter(key, model, theta, series[0], inputs=series[1], observed=series[2], **options)
    filtering = Pass(model, series, num_particles)
    count = check_count("num_draws", num_draws)
    return _smooth(key, filtering, as_arrays(theta), count, checked.status)


@partial(compiled, static_argnums=3)
def _smooth(
    key: jax.Array, filtering: Pass, theta: PyTree, count: int, status: jax.Array
) -> PyTree:
    paths = draw_paths(key, filtering, theta, count)
    return select(status == Status.OK, paths, blank(paths))


def draw_paths(key: jax.Array, filtering: Pass, theta: PyTree, count: int) -> PyTree:
    """Run the pass that belongs to `key`, and draw `count` paths through it.

    Each path goes back to its ancestor, and Metropolis steps then try other parents, as Dau and
    Chopin propose. Those are drawn by their weights, so only the transitions are compared.
    """
    last, (particles, log_weights, ancestors) = filtering.history(key, theta)
    model, series, own = filtering.model, jax.tree.map(jnp.asarray, filtering.series), fork(key, -2)
    has_density = calls.has_density(
        model.transition, theta, lower(last.particles), lower(series).inputs
    )

    def back(chosen: jax.Array, time: jax.Array) -> tuple[jax.Array, PyTree]:
        now, before = take(take(particles, time), chosen), take(particles, jnp.maximum(time - 1, 0))
        parents, noise = ancestors[time][chosen], Noise.of(fork(own, time), count)
        scene = Scene(model, theta, take(series, time), jnp.array(False))
        logs = log_weights[jnp.maximum(time - 1, 0)]

        def logtransitions(indices: jax.Array) -> jax.Array:
            return jax.vmap(scene.logtransition)(take(before, indices), now)

        for attempt in range(_NUM_TRIES if has_density else 0):
            points, chances = (noise.skip(2 * attempt + i).uniform(logs.dtype) for i in range(2))
            others = choose(points, logs)
            accepts = jnp.log(chances) < logtransitions(others) - logtransitions(parents)
            parents = jnp.where(accepts, others, parents)
        return parents, now

    shuffled = jax.random.permutation(as_keys(own), systematic(own, last.log_weights, count))
    paths = jax.lax.scan(back, shuffled, jnp.arange(series.length), reverse=True)[1]
    return jax.tree.map(lambda leaf: jnp.swapaxes(leaf, 0, 1), paths)
