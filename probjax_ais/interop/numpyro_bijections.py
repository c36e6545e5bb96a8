"""Maps from unconstrained coordinates to the support of a NumPyro site."""

from typing import Any

import jax
import jax.numpy as jnp
from numpyro.distributions import constraints, transforms


def of(site: dict[str, Any]) -> Any:
    """Return the transform onto a site's support. A discrete site keeps its values."""
    support = elementary(site["fn"].support)
    if _is_kept(support):
        return _Identity()
    if isinstance(support, type(constraints.simplex)):
        return _StickBreaking()
    try:
        return transforms.biject_to(support)
    except NotImplementedError:
        raise ValueError(
            f"Site {site['name']!r} lives on {support}, which has no unconstrained coordinates. "
            "Reparametrise it, as with numpyro.infer.reparam."
        ) from None


def free_name(site: dict[str, Any]) -> str:
    """Return a site's name in a particle, which must not pass log(x) off as x."""
    return site["name"] + ("" if _is_kept(elementary(site["fn"].support)) else " (unconstrained)")


def elementary(support: Any) -> Any:
    """Return the constraint that `support` repeats along its leading axes."""
    while isinstance(support, constraints.independent):
        support = support.base_constraint
    return support


def _is_kept(support: Any) -> bool:
    return support.is_discrete or isinstance(support, type(constraints.real))


class _Identity:
    def __call__(self, free: jax.Array) -> jax.Array:
        return free

    def inv(self, value: jax.Array) -> jax.Array:
        return value

    def log_abs_det_jacobian(self, free: jax.Array, value: jax.Array) -> float:
        return 0.0


class _StickBreaking:
    """In logs. NumPyro's subtracts from 1, which loses the small shares of a sparse Dirichlet."""

    def __call__(self, free: jax.Array) -> jax.Array:
        # At a share of zero, a sparse Dirichlet's density is infinite.
        return jnp.maximum(jax.nn.softmax(self._log_shares(free)), jnp.finfo(free.dtype).tiny)

    def inv(self, value: jax.Array) -> jax.Array:
        value = jnp.maximum(value, jnp.finfo(value.dtype).tiny)
        rests = jax.lax.cumsum(value[..., 1:], value.ndim - 1, reverse=True)
        return jnp.log(value[..., :-1]) - jnp.log(rests)

    def log_abs_det_jacobian(self, free: jax.Array, value: jax.Array) -> jax.Array:
        return jnp.sum(self._log_shares(free), axis=-1)

    def _log_shares(self, free: jax.Array) -> jax.Array:
        zero = jnp.zeros((*free.shape[:-1], 1), free.dtype)
        broken = jnp.concatenate([jax.nn.log_sigmoid(free), zero], axis=-1)
        left = jnp.concatenate([zero, jnp.cumsum(jax.nn.log_sigmoid(-free), axis=-1)], axis=-1)
        return broken + left
