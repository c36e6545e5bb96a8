"""A Gaussian factor of a state, and its product with a normal law."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from probjax_ais.ssm.small import cholesky, dot, invert_lower, times


class Twist(NamedTuple):
    """The factor `exp(slope @ v - v @ precision @ v / 2)` of `v = x - centre`.

    The fields have shapes (d,), (d,) and (d, d), and a leading axis for a series.
    """

    centre: jax.Array
    slope: jax.Array
    precision: jax.Array

    def __call__(self, x: jax.Array) -> jax.Array:
        """Return its log at a flat state."""
        offset = x - self.centre
        return dot(self.slope - times(self.precision, offset) / 2, offset)

    def slope_at(self, x: jax.Array) -> jax.Array:
        """Return the gradient of its log."""
        return self.slope - times(self.precision, x - self.centre)

    def tilt(self, mean: jax.Array, root: jax.Array) -> "Tilted":
        """Multiply the normal law of this mean and root by the factor."""
        curvature = jnp.eye(len(mean)) + times(root.T, times(self.precision, root))
        inner = cholesky(curvature)
        narrow = times(root, invert_lower(inner).T)
        pull = times(narrow.T, self.slope_at(mean))
        log_mass = self(mean) + dot(pull, pull) / 2 - jnp.sum(jnp.log(jnp.diag(inner)))
        return Tilted(mean + times(narrow, pull), narrow, log_mass)

    def unless(self, is_off: jax.Array) -> "Twist":
        """Return the constant factor if `is_off`."""
        return Twist(*(jnp.where(is_off, 0, field) for field in self))


class Tilted(NamedTuple):
    """A normal law with a mean (d,) and a root (d, d), and the log of the product's integral."""

    mean: jax.Array
    root: jax.Array
    log_mass: jax.Array
