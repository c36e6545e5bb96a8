"""Conditional SMC with ancestor sampling, which keeps the law of a path given `theta`."""

import jax
import jax.numpy as jnp

from probjax_ais.core.pytrees import PyTree
from probjax_ais.population.noise import Noise, fork
from probjax_ais.population.particles import lower, take, where
from probjax_ais.ssm import model as calls
from probjax_ais.ssm.passes import Pass
from probjax_ais.ssm.step import Scene, first_state


def choose(uniforms: jax.Array, log_weights: jax.Array) -> jax.Array:
    """Turn uniform draws from (0, 1] into independent indices."""
    edges = jnp.cumsum(jnp.exp(log_weights - jnp.max(log_weights)))
    return jnp.searchsorted(edges, uniforms * edges[-1]).astype(jnp.int32)


def next_path(key: jax.Array, filtering: Pass, theta: PyTree, path: PyTree) -> PyTree:
    """Run a bootstrap filter whose first particle is `path`, and return one of its paths."""
    model, series, size = filtering.model, filtering.series.filled(), filtering.num_particles
    is_free, times = jnp.arange(size) > 0, jnp.arange(series.length)

    def step(old: tuple[PyTree, jax.Array], row: PyTree) -> tuple[PyTree, PyTree]:
        (particles, log_weights), (time, data, kept) = old, row
        scene, noise = Scene(model, theta, data, time == 0), Noise.of(fork(key, time), size)
        links = jax.vmap(scene.logtransition, (0, None))(particles, kept)
        uniforms = noise.uniform(log_weights.dtype)
        parents = jnp.where(
            is_free, choose(uniforms, log_weights), choose(uniforms[0], log_weights + links)
        )
        parents = jnp.where(time == 0, jnp.arange(size, dtype=jnp.int32), parents)
        new = where(is_free, scene.propagate(noise.fork(1), take(particles, parents)), kept)
        return (new, jax.vmap(scene.loglikelihood)(new)), (new, parents)

    def back(index: jax.Array, row: tuple[PyTree, jax.Array]) -> tuple[jax.Array, PyTree]:
        return row[1][index], take(row[0], index)

    first = first_state(fork(key, -2), model, theta, size, has_genealogy=False)
    (_, log_weights), rows = jax.lax.scan(step, first[:2], (times, series, path))
    last = choose(Noise.of(fork(key, -3), 1).uniform(log_weights.dtype)[0], log_weights)
    return jax.lax.scan(back, last, rows, reverse=True)[1]


def logjoint(filtering: Pass, path: PyTree, theta: PyTree) -> jax.Array:
    """Return the log density of a path and the observations."""
    model, series = filtering.model, jax.tree.map(jnp.asarray, filtering.series).filled()
    earlier, later, rows = (
        jax.tree.map(lambda x, part=part: x[part], tree)
        for tree, part in ((path, slice(-1)), (path, slice(1, None)), (series, slice(1, None)))
    )

    def scene(row: PyTree) -> Scene:
        return Scene(model, theta, row, jnp.array(False))

    links = jax.vmap(lambda row, *pair: scene(row).logtransition(*pair))(rows, earlier, later)
    fits = jax.vmap(lambda row, x: scene(row).loglikelihood(x))(series, path)
    return calls.logdensity(model.initial, lower(path), None, theta) + links.sum() + fits.sum()
