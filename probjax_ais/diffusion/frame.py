"""Sheared coordinates, in which a correlated target suits a mixture with diagonal covariances."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.scipy.linalg import solve_triangular

from probjax_ais._jax.arrays import product
from probjax_ais.diffusion.mixture import GaussianMixture

# Beyond this, a shear would cost far more than the mixture, and the draws could not fix it.
_MAX_COORDINATES = 256
_CAUTION = 1.5


class Frame(NamedTuple):
    """The map `origin + shear @ inner`, which keeps volumes. Points have shape (d, n).

    Attributes:
        origin: Shape (d, 1).
        shear: Lower triangular with a unit diagonal, shape (d, d); None for the identity.
    """

    origin: jax.Array
    shear: jax.Array | None

    @classmethod
    def at(cls, origin: jax.Array) -> "Frame":
        """Return the frame that only shifts."""
        can_shear = 1 < len(origin) <= _MAX_COORDINATES
        return cls(origin, jnp.eye(len(origin), dtype=origin.dtype) if can_shear else None)

    def to_outer(self, inner: jax.Array) -> jax.Array:
        """Return points in the target's own coordinates."""
        return self.origin + (inner if self.shear is None else product(self.shear, inner))

    def to_inner(self, outer: jax.Array) -> jax.Array:
        """Undo `to_outer`."""
        gaps = outer - self.origin
        return gaps if self.shear is None else solve_triangular(self.shear, gaps, lower=True)


def straighten(
    frame: Frame, mixture: GaussianMixture, draws: jax.Array, shares: jax.Array
) -> tuple[Frame, GaussianMixture]:
    """Centre the frame on the mixture, and shear it to remove the correlation of weighted draws.

    `draws`, of shape (d, n), are in units of their own components' scales; `shares` sum to 1.
    """
    centre, _ = mixture.moments()
    frame = frame._replace(origin=frame.to_outer(centre))
    mixture = mixture._replace(means=mixture.means - centre)
    if frame.shear is None:
        return frame, mixture

    size, identity = len(draws), jnp.eye(len(draws), dtype=draws.dtype)
    covariance = product(shares * draws, draws.T)
    deviations = jnp.sqrt(jnp.diag(covariance))
    links = covariance / jnp.outer(deviations, deviations) - identity
    by_chance = size * (size - 1) * jnp.sum(shares**2)
    credit = jnp.maximum(1 - _CAUTION * by_chance / jnp.sum(links**2), 0)
    root = jnp.linalg.cholesky(identity + credit * links)
    root = jnp.where(jnp.all(jnp.isfinite(root)), root, identity)

    units = jnp.exp(jnp.sum(jnp.exp(mixture.log_shares) * jnp.log(mixture.scales), axis=1))
    change = jnp.tril(units[:, None] * root / (units * jnp.diag(root)), -1) + identity
    means = solve_triangular(change, mixture.means, lower=True)
    mixture = mixture._replace(means=means, scales=mixture.scales * jnp.diag(root)[:, None])
    return frame._replace(shear=product(frame.shear, change)), mixture
