"""Laws that stand in for a prior that cannot be drawn from. The likelihood divides them out."""

import math

import jax
import jax.numpy as jnp

from probjax_ais.inference.numpyro_distributions import family, unwrapped
from probjax_ais.interop import numpyro_bijections as bijections
from probjax_ais.interop.numpyro_handler import Site

# Of a logistic law. It need only have full support, since references are fitted to the posterior.
_SCALE = 1.5


def is_flat(site: Site) -> bool:
    """Whether a latent site is an `ImproperUniform`."""
    return family(unwrapped(site["fn"])) == "ImproperUniform"


def is_angle(site: Site) -> bool:
    """Whether `CircularReparam` made it. Its density repeats, and one turn counts."""
    is_real = bijections.free_name(site) == site["name"]
    return is_flat(site) and is_real and site["name"].endswith("_unwrapped")


def draw(key: jax.Array, site: Site) -> jax.Array:
    """Return a site's value in a particle."""
    shape = site["fn"].shape(site["kwargs"]["sample_shape"])
    if is_angle(site):
        return jax.random.uniform(key, shape, minval=-math.pi, maxval=math.pi)
    shape = jax.eval_shape(bijections.of(site).inv, jnp.zeros(shape)).shape
    return _SCALE * jax.random.logistic(key, shape)


def logdensities(site: Site, free: jax.Array) -> jax.Array:
    """Return the log density of each entry of such a value."""
    if is_angle(site):
        return jnp.where(jnp.abs(free) <= math.pi, -math.log(2 * math.pi), -jnp.inf)
    return jax.scipy.stats.logistic.logpdf(free, 0, _SCALE)
