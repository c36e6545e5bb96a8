"""The step size and metric of the built-in continuous moves."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from probjax_ais._jax.arrays import (
    product,
    xp,
)
from probjax_ais.core.checks import check_values, is_traced
from probjax_ais.core.pytrees import replace_params
from probjax_ais.population.layout import Layout


class MoveParams(NamedTuple):
    """The params of `hmc`, `mala`, `random_walk` and `slice_sampler`, for d coordinates.

    Attributes:
        step_size: Shape (). The length of a step, in units of the metric's standard
            deviations.
        inverse_mass_matrix: The metric: variances of shape (d,) or a covariance of shape
            (d, d), over the coordinates in the order of `jax.tree.leaves`.
        half_factors: For a dense metric, how each half of a population departs from it,
            shape (2, d, d). `particle_adaptor` sets it.
    """

    step_size: jax.Array
    inverse_mass_matrix: jax.Array
    half_factors: jax.Array | None = None


def make_params(layout: Layout, step_size: float, dense: bool, overrides: Any) -> MoveParams:
    """Return checked params: `step_size` and the identity metric, unless overridden."""
    size = layout.size
    defaults: Any = (step_size, np.ones(size), None)
    params = replace_params(MoveParams(*defaults), **overrides)
    module = jnp if is_traced(params) else np  # NumPy spares a compilation for each operation.
    matrix = module.asarray(params.inverse_mass_matrix)
    if matrix.ndim == 0:
        matrix = module.full(size, matrix)
    if dense and matrix.ndim == 1:
        matrix = module.diag(matrix)
    factors = params.half_factors
    if factors is None and matrix.ndim == 2:
        factors = np.stack([np.eye(size)] * 2)
    params = MoveParams(module.asarray(params.step_size), matrix, factors)

    _check_shapes(params, size)
    check_values("step_size", params.step_size, _is_positive, "positive and finite")
    if matrix.ndim == 1:
        check_values("inverse_mass_matrix", matrix, _is_positive, "positive and finite")
    else:
        check_values("inverse_mass_matrix", matrix, _is_covariance, "symmetric positive definite")
    return jax.device_put(jax.tree.map(lambda x: x.astype(layout.dtype), params))


def _is_positive(values: np.ndarray) -> np.ndarray:
    return np.isfinite(values) & (values > 0)


def _is_covariance(matrix: np.ndarray) -> bool:
    if not (np.isfinite(matrix).all() and _is_positive(np.diag(matrix)).all()):
        return False
    scales = np.sqrt(np.diag(matrix).astype(float))
    correlation = matrix / np.outer(scales, scales)
    symmetric = np.allclose(correlation, correlation.T, atol=1e-4)
    return symmetric and bool(np.linalg.eigvalsh(correlation)[0] > 0)


def _check_shapes(params: MoveParams, size: int) -> None:
    if np.ndim(params.step_size) != 0:
        raise ValueError(
            f"step_size must be one number, but has shape {np.shape(params.step_size)}. Put "
            "scales for each coordinate in inverse_mass_matrix, as variances."
        )
    if np.shape(params.inverse_mass_matrix) not in ((size,), (size, size)):
        raise ValueError(
            f"inverse_mass_matrix must have shape ({size},) or ({size}, {size}) for particles "
            f"with {size} coordinates, but has shape {np.shape(params.inverse_mass_matrix)}."
        )


class Metric(NamedTuple):
    """A square root `R` of the step size squared times the inverse mass matrix."""

    root: jax.Array

    @classmethod
    def of(cls, params: MoveParams, layout: Layout) -> "Metric":
        """Factor the params, once for all the moves that use them."""
        root = cls.unscaled(params, layout).root
        return cls(xp.asarray(params.step_size, layout.dtype) * root)

    @classmethod
    def unscaled(cls, params: Any, layout: Layout) -> "Metric":
        """Likewise, for a step size of 1."""
        if not hasattr(params, "inverse_mass_matrix"):
            raise TypeError(f"params must come from kernel.init_params, but got {params!r}.")
        _check_shapes(params, layout.size)
        matrix = xp.asarray(params.inverse_mass_matrix, layout.dtype)
        return cls(xp.sqrt(matrix) if matrix.ndim == 1 else xp.linalg.cholesky(matrix))

    def displace(self, whitened: jax.Array) -> jax.Array:
        """Turn (d, n) noise or momenta into changes of position: `R @ whitened`."""
        if self.root.ndim == 1:
            return self.root[:, None] * whitened
        return product(self.root, whitened)

    def whiten(self, gradients: jax.Array) -> jax.Array:
        """Turn (d, n) gradients into changes of momentum: `R.T @ gradients`."""
        return Metric(self.root.T).displace(gradients)
