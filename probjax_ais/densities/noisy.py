"""`noisy`: an unbiased estimate of a likelihood, as a fixed function of the particle.

The estimate's key is a hash of the particle. So every proposal gets fresh noise, and a particle
that stays keeps its estimate, which is all that a pseudo-marginal sampler needs.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Jaxpr, jaxprs_in_params

from probjax_ais.core.packing import Code, pack_function
from probjax_ais.core.pytrees import PyTree, pytree_dataclass
from probjax_ais.population.noise import as_keys, fork
from probjax_ais.population.particles import is_real


def noisy(fn: Callable[[jax.Array, PyTree], jax.Array]) -> Callable[[PyTree], jax.Array]:
    """Mark `fn(key, x)` as the log of an unbiased estimate of a likelihood.

    The result is a log-likelihood for `smc`, `ais` and `infer`, which then find the exact
    posterior and evidence. It needs real particles, and moves without a gradient.

    Example:
        >>> estimate = noisy(lambda key, x: -x**2 + jax.random.normal(key) - 0.5)
        >>> bool(estimate(1.0) == estimate(1.0))
        True
    """
    return Noisy(pack_function("fn", fn))


@pytree_dataclass
class Noisy:
    """See `noisy`."""

    fn: Code

    def __call__(self, x: PyTree) -> jax.Array:
        x = _without_gradient(jax.tree.map(jnp.asarray, x))
        if not is_real(x):
            raise TypeError(
                "noisy needs real particles, since a discrete one would keep its noise."
            )
        return self.fn(key_of(x), x)


@jax.jit
def key_of(x: PyTree) -> jax.Array:
    """Return the key that `noisy` uses at a particle."""
    halves = [jax.lax.bitcast_convert_type(leaf, jnp.uint16).ravel() for leaf in jax.tree.leaves(x)]
    words = jnp.concatenate(halves).astype(jnp.uint32)
    pairs = jnp.stack([words, jnp.arange(len(words), dtype=jnp.uint32)], axis=1)
    return as_keys(fork(jnp.sum(jax.vmap(fork, (0, None))(pairs, 0), 0, jnp.uint32), 0))


def is_noisy(program: Jaxpr) -> bool:
    """Whether a traced density holds a `noisy` likelihood."""
    return any(
        equation.params.get("name") == "key_of"
        or any(map(is_noisy, jaxprs_in_params(equation.params)))
        for equation in program.eqns
    )


@jax.custom_jvp
def _without_gradient(x: PyTree) -> PyTree:
    return x


@_without_gradient.defjvp
def _refuse(primals: Any, tangents: Any) -> Any:
    raise TypeError("A noisy likelihood has no gradient. Use a move such as pcn or random_walk.")
