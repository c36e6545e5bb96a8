"""Gamma draws that compile ten times as soon as JAX's. Beta, Dirichlet and t laws use them too."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn, jaxpr_as_fun

from probjax_ais._jax.rewriting import calling, rewrite, rewrite_inside
from probjax_ais.population.noise import GAMMA_ROWS, Noise


def with_quick_gamma(function: Callable[[jax.Array], Any]) -> Callable[[jax.Array], Any]:
    """Return a function of a key whose results have the same law."""

    def rewritten(key: jax.Array) -> Any:
        program, shapes = jax.make_jaxpr(function, return_shape=True)(key)
        outputs = jaxpr_as_fun(rewrite(program, _replace))(key)
        return jax.tree.unflatten(jax.tree.structure(shapes), outputs)

    return rewritten


def _replace(equation: JaxprEqn) -> JaxprEqn:
    if equation.primitive.name != "random_gamma":
        return rewrite_inside(equation, _replace)
    return calling(equation, partial(_gamma, equation.params["log_space"]))


@partial(jax.jit, static_argnums=0)
def _gamma(is_logged: bool, key: jax.Array, shapes: jax.Array) -> jax.Array:
    """A draw for a shape below 1 is one for a shape 1 higher, times a power of a uniform draw."""
    if key.ndim:
        return jax.vmap(partial(_gamma, is_logged))(key, shapes)
    seeds = jax.random.bits(key, (2, shapes.size), jnp.uint32)
    noise, flat = Noise((seeds[0], seeds[1])), shapes.ravel()
    logs = jnp.log(noise.gamma(jnp.where(flat < 1, flat + 1, flat)))
    logs += jnp.where(flat < 1, jnp.log(noise.skip(GAMMA_ROWS).uniform(flat.dtype)) / flat, 0)
    return (logs if is_logged else jnp.exp(logs)).reshape(shapes.shape)
