"""A state-space model, and calls of its three functions."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from probjax_ais.core.explaining import describe, noting
from probjax_ais.core.packing import full_precision, pack_function
from probjax_ais.core.pytrees import PyTree, pytree_dataclass
from probjax_ais.population.noise import Noise
from probjax_ais.population.particles import count, map_particles
from probjax_ais.population.quick_gamma import with_quick_gamma
from probjax_ais.ssm import distributions
from probjax_ais.ssm.distributions import Gaussian


@pytree_dataclass
class Model:
    """Three functions that return distributions. The first observation belongs to the first state.

    A distribution has `sample(key)` and `log_prob(value)`, as `Gaussian` and NumPyro's do, or
    is a dict of such. A transition may have `sample` alone. `theta` is any pytree of parameters,
    and `u` is that time's row of `inputs`, or None.

    Attributes:
        initial: Maps `(theta)` to the law of the first state.
        transition: Maps `(theta, x, u)` to the law of a state, given the one before.
        observation: Maps `(theta, x, u)` to the law of an observation, given its state.

    Example:
        >>> level = Model(
        ...     lambda theta: Gaussian(0.0, 1.0),
        ...     lambda theta, x, u: Gaussian(x, theta["drift"]),
        ...     lambda theta, x, u: Gaussian(x, theta["noise"]),
        ... )
    """

    initial: Any
    transition: Any
    observation: Any

    def __post_init__(self) -> None:
        for name in ("initial", "transition", "observation"):
            object.__setattr__(self, name, pack_function(name, getattr(self, name)))


def check_model(model: Any) -> Model:
    """Refuse anything but a `Model`."""
    if not isinstance(model, Model):
        raise TypeError(f"model must be an ssm.Model, but got {model!r}.")
    return model


def draw(function: Any, key: jax.Array, *args: PyTree) -> PyTree:
    """Draw from the law that one of a model's functions returns for `args`."""
    return _apply(function, _draw, key, args)


def logdensity(function: Any, value: PyTree, observed: PyTree, *args: PyTree) -> jax.Array:
    """Return that law's log density at the entries of `value` that are `observed`, or all."""
    return _apply(function, _logdensity, value, observed, args)


def gaussian(function: Any, *args: PyTree) -> Gaussian | None:
    """Return that law if it is normal."""
    return _apply(function, _gaussian, args)


def has_density(function: Any, *args: PyTree) -> bool:
    """Whether that law has a `log_prob`."""
    return _apply(function, _flag_of_density, args) is not None


def propagate(
    function: Any, noise: Noise, theta: PyTree, particles: PyTree, *rest: PyTree
) -> PyTree:
    """Draw a successor for each particle from `function(theta, x, *rest)`."""
    one = jax.tree.map(lambda leaf: leaf[0], particles)
    if (law := gaussian(function, theta, one, *rest)) is None:
        pairs = noise.keys(0), particles
        new = map_particles(lambda x: draw(function, x[0], theta, x[1], *rest), pairs, None)
    else:
        shape, dtype = jnp.shape(law.mean), jnp.result_type(law.mean)
        normals = noise.normal(jnp.size(law.mean), dtype).T.reshape(count(particles), *shape)

        def place(pair: tuple[jax.Array, PyTree]) -> jax.Array:
            with full_precision():
                return gaussian(function, theta, pair[1], *rest).place(pair[0])  # type: ignore[union-attr]

        new = map_particles(place, (normals, particles), None)
    return _like(particles, new)


def _like(old: PyTree, new: PyTree) -> PyTree:
    if jax.tree.map(jnp.shape, old) != jax.tree.map(jnp.shape, new) or any(
        jnp.issubdtype(a.dtype, jnp.floating) < jnp.issubdtype(b.dtype, jnp.floating)
        for a, b in zip(*map(jax.tree.leaves, (old, new)), strict=True)
    ):
        first, later = (describe(jax.tree.map(lambda x: x[0], tree)) for tree in (old, new))
        raise ValueError(f"The first state is {first}, but the next one is drawn as {later}.")
    return jax.tree.map(lambda a, b: b.astype(a.dtype), old, new)


def _apply(function: Any, use: Callable[..., Any], *args: PyTree) -> Any:
    with full_precision(), noting():
        return function.apply(use, *args)


def _draw(function: Any, key: jax.Array, args: PyTree) -> PyTree:
    return with_quick_gamma(partial(distributions.draw, function(*args)))(key)


def _logdensity(function: Any, value: PyTree, observed: PyTree, args: PyTree) -> jax.Array:
    return distributions.logdensity(function(*args), value, observed)


def _gaussian(function: Any, args: PyTree) -> Gaussian | None:
    return distributions.as_gaussian(function(*args))


def _flag_of_density(function: Any, args: PyTree) -> jax.Array | None:
    return jnp.zeros(()) if distributions.has_density(function(*args)) else None
