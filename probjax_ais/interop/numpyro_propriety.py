"""Whether other terms of a NumPyro model make a prior of a site that has no density of its own."""

import math

import jax
import jax.numpy as jnp
import numpy as np

from probjax_ais.interop import numpyro_bijections as bijections
from probjax_ais.interop import numpyro_sites as reading
from probjax_ais.interop.numpyro_sites import Program

# A log scale overflows soon after the first pair, and a location may start to fall only later.
_RADII = np.array([[30.0, 60.0], [1e8, 1e12]])
_MAX_AXES = 64


def is_improper(program: Program, names: list[str], key: jax.Array) -> dict[str, jax.Array]:
    """Whether, along some line, such terms fall too slowly for a site to have a finite mass."""
    particle = reading.release(sites := program.draw(key))
    return {name: ~_falls_everywhere(program, particle, sites[name]) for name in names}


def _falls_everywhere(program: Program, particle: reading.Values, site: reading.Site) -> jax.Array:
    name = bijections.free_name(site)
    start = particle[name]

    def terms_at(free: jax.Array) -> tuple[jax.Array, jax.Array, list[jax.Array]]:
        moved = particle | {name: free}
        sites = program.at(moved)
        own, others = sites[site["name"]], list(reading.observed(sites))
        mine = reading.terms(own) + reading.log_jacobians(own, moved)
        sums = jnp.stack([jnp.sum(x) for x in (mine, *map(reading.terms, others))])
        is_factor = [True, *map(reading.is_factor, others)]
        return sums, jnp.array(is_factor), [jnp.asarray(x["value"]) for x in others]

    def falls_along(direction: jax.Array, radii: jax.Array) -> jax.Array:
        points = start + radii.reshape(2, *[1] * start.ndim) * direction
        (near, far), is_factor, values = jax.vmap(terms_at)(points)
        # Data are no prior, but a site that observes the latent value itself is one.
        counts = is_factor[0] | jnp.array([True, *(jnp.any(x[0] != x[1]) for x in values)])
        change = jnp.sum(jnp.where(counts & (near != far), far - near, 0))
        is_cut_off = jnp.any(counts & (far == -jnp.inf) & ((near > -jnp.inf) | (radii[0] < 100)))
        return is_cut_off | (change < -1.1 * jnp.log(radii[1] / radii[0]))

    size = math.prod(start.shape)
    axes = np.arange(size) == np.unique(np.linspace(0, size - 1, _MAX_AXES).astype(int))[:, None]
    lines = np.vstack([axes, np.ones(size)]).reshape(-1, *start.shape)
    directions, radii = (
        jnp.asarray(np.concatenate([lines, -lines]), float),
        jnp.asarray(_RADII, float),
    )
    falls = jax.vmap(jax.vmap(falls_along, (None, 0)), (0, None))(directions, radii)
    return jnp.all(jnp.any(falls, axis=1))
