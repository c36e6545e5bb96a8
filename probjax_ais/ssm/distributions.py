"""`Gaussian`, and drawing from and weighing by the distributions that a model returns."""

import inspect
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from probjax_ais.core.pytrees import PyTree
from probjax_ais.inference.numpyro_distributions import family, with_validation


class Gaussian(NamedTuple):
    """A normal law. A transition of this kind lets `filter` twist its proposals.

    Attributes:
        mean: Any shape.
        scale: Standard deviations, which broadcast with the mean. Or, for a mean of shape (d,), a
            lower Cholesky factor of shape (d, d).

    Example:
        >>> print(f"{Gaussian(1.0, 2.0).log_prob(1.0):.3f}")
        -1.612
    """

    mean: ArrayLike
    scale: ArrayLike

    def sample(self, key: jax.Array) -> jax.Array:
        """Return one draw."""
        law = self.broadcast()
        return law.place(jax.random.normal(key, jnp.shape(law.mean), jnp.result_type(law.mean)))

    def log_prob(self, value: ArrayLike) -> jax.Array:
        """Return the log density of each entry; with a Cholesky factor, given those before it."""
        mean, scale = map(jnp.asarray, self.broadcast())
        if self.is_dense:
            whitened = jax.scipy.linalg.solve_triangular(scale, value - mean, lower=True)
            scale = jnp.abs(jnp.diag(scale))
        else:
            whitened = (value - mean) / scale
        return -(whitened**2 + math.log(2 * math.pi)) / 2 - jnp.log(scale)

    @property
    def is_dense(self) -> bool:
        """Whether the scale is a Cholesky factor."""
        return jnp.ndim(self.scale) == 2 and jnp.ndim(self.mean) < 2

    def broadcast(self) -> "Gaussian":
        """Return the law with a mean of a draw's shape, and floats throughout."""
        mean, scale = (jnp.asarray(x, jnp.result_type(*self, float)) for x in self)
        if self.is_dense:
            return Gaussian(jnp.broadcast_to(mean, len(scale)), jnp.tril(scale))
        return Gaussian(*jnp.broadcast_arrays(mean, scale))

    def place(self, normal: jax.Array) -> jax.Array:
        """Turn standard normal draws, of the mean's shape, into one of this law."""
        mean, scale = map(jnp.asarray, self)
        return mean + (scale @ normal if self.is_dense else scale * normal)

    def flat(self) -> tuple[jax.Array, jax.Array]:
        """Return the mean (d,) and a root of the covariance (d, d)."""
        mean, scale = map(jnp.asarray, self.broadcast())
        return mean.ravel(), scale if self.is_dense else jnp.eye(mean.size) * scale.ravel()


def as_gaussian(law: Any) -> Gaussian | None:
    """Return a normal law of ours or of NumPyro's as a broadcast `Gaussian`; else None."""
    if isinstance(law, Gaussian):
        return law.broadcast()
    inner = law
    while family(inner) in ("ExpandedDistribution", "Independent"):
        inner = inner.base_dist
    if family(inner) == "Normal":
        return Gaussian(jnp.broadcast_to(inner.loc, law.shape()), inner.scale).broadcast()
    if family(inner) == "MultivariateNormal" and len(law.shape()) == 1:
        return Gaussian(inner.loc, inner.scale_tril).broadcast()
    return None


def draw(law: PyTree, key: jax.Array) -> PyTree:
    """Draw from a distribution, or from a pytree of independent ones."""
    parts, structure = _parts(law, "sample")
    keys = [key] if len(parts) == 1 else jax.random.split(key, len(parts))
    draws = (
        x.sample(seed=key) if "seed" in inspect.signature(x.sample).parameters else x.sample(key)
        for x, key in zip(parts, keys, strict=True)
    )
    return jax.tree.map(lambda x: jnp.asarray(x, jnp.result_type(x)), structure.unflatten(draws))


def has_density(law: PyTree) -> bool:
    """Whether `logdensity` can be computed."""
    return all(hasattr(part, "log_prob") for part in _parts(law, "sample")[0])


def logdensity(law: PyTree, value: PyTree, observed: PyTree = None) -> jax.Array:
    """Return the log density of the entries that are `observed`: one flag, or one for each."""
    parts, structure = _parts(law, "log_prob")
    values = structure.flatten_up_to(value)
    is_one = observed is None or jax.tree_util.all_leaves([observed])
    masks = [observed] * len(parts) if is_one else structure.flatten_up_to(observed)
    return sum(map(_masked, parts, values, masks), jnp.zeros((), float))


def _masked(law: Any, value: Any, observed: Any) -> jax.Array:
    gaussian, law = as_gaussian(law), with_validation(law)
    if observed is not None and jnp.ndim(observed) and gaussian and gaussian.is_dense:
        # The missing entries become independent of the rest.
        both, scale = jnp.outer(observed, observed), jnp.asarray(gaussian.scale)
        covariance = jnp.where(both, scale @ scale.T, jnp.eye(len(scale)))
        law = Gaussian(gaussian.mean, jnp.linalg.cholesky(covariance))
    elif gaussian is not None:
        law = gaussian
    logs = jnp.asarray(law.log_prob(value))
    if logs.size > max(sum(map(jnp.size, jax.tree.leaves(value))), 1):
        raise ValueError(
            f"A distribution of shape {logs.shape} was asked for the density of a value of shape "
            f"{jnp.shape(value)}. Give the two one shape."
        )
    if observed is None:
        return jnp.sum(logs)
    if jnp.ndim(observed) and jnp.shape(observed) != logs.shape:
        raise ValueError(
            "With missing entries, an observation must be Gaussian or have a log_prob for each "
            f"entry, shape {jnp.shape(observed)}, but that has shape {logs.shape}."
        )
    return jnp.sum(jnp.where(observed, logs, 0))


def _parts(law: PyTree, method: str) -> tuple[list[Any], Any]:
    parts, structure = jax.tree.flatten(
        law, lambda x: hasattr(x, "sample") or hasattr(x, "log_prob")
    )
    if not parts or not all(hasattr(part, method) for part in parts):
        raise TypeError(
            f"This needs a distribution with a {method} method, such as ssm.Gaussian(mean, scale), "
            f"or a dict of them. The model returned {law!r}."
        )
    return parts, structure
