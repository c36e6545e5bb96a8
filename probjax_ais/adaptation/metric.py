"""Fitting a move's metric to the population."""

import math

import jax
import jax.numpy as jnp
import numpy as np

from probjax_ais._jax.arrays import (
    unless_on_host,
    xp,
)
from probjax_ais.core.contract import Adaptor
from probjax_ais.core.pytrees import PyTree, fields_of, get_field, replace_params
from probjax_ais.population import cross_fitting, moments, weights
from probjax_ais.population.layout import Layout

_LOG2_GAP_OF_STANDARD_NORMAL = -np.euler_gamma / math.log(4)


def particle_adaptor() -> Adaptor:
    """Set `params.inverse_mass_matrix` to the weighted spread of the particles after each step.

    A matrix of shape (d,) becomes their variances. One of shape (d, d) becomes their
    covariance, and each half of the population is then moved with the other half's, which
    keeps log Z from being biased. A coordinate that does not vary keeps its old scale.
    The mean of `pcn` is fitted in the same way.

    Example:
        >>> from probjax_ais import random_walk, smc
        >>> kernel = smc(lambda x: -x @ x / 2, lambda x: 0.0, move=random_walk())
        >>> state = kernel.init(jax.random.key(0), jnp.array([[-1.0, 3.0], [1.0, -3.0]]))
        >>> _, params = particle_adaptor().update(None, state, kernel.init_params(state), None)
        >>> params.inverse_mass_matrix.round(3)
        Array([1., 9.], dtype=float32)
    """
    return Adaptor(update=_fit_population)


def population_only_adaptor() -> Adaptor:
    """Like `particle_adaptor`, but leaves the metric of a single chain alone."""
    return Adaptor(update=_fit_if_population)


@unless_on_host(jax.jit)
def rough_variances(particles: PyTree) -> jax.Array:
    """Return each coordinate's squared scale, shape (d,), or 1 where it does not vary.

    The scale is the geometric mean of gaps between particles, which heavy tails barely
    move. Rounded to a power of two, it hardly depends on any one draw.
    """
    columns = Layout.of(particles).to_columns(particles)
    log_gaps = xp.log2(xp.abs(columns - xp.roll(columns, columns.shape[1] // 2, axis=1)))
    typical = xp.mean(log_gaps, axis=1, where=xp.isfinite(log_gaps))
    variances = 4 ** xp.round(typical - _LOG2_GAP_OF_STANDARD_NORMAL)
    return moments.usable(variances, xp.ones_like(typical))


def _fit_if_population(
    adaptor_state: None, state: PyTree, params: PyTree, info: PyTree
) -> tuple[None, PyTree]:
    if hasattr(state, "particles"):
        return _fit_population(adaptor_state, state, params, info)
    return None, params


def _fit_population(
    adaptor_state: None, state: PyTree, params: PyTree, info: PyTree
) -> tuple[None, PyTree]:
    particles = get_field(state, "particles", "The state given to particle_adaptor")
    old = jnp.asarray(get_field(params, "inverse_mass_matrix", "params"))
    layout = Layout.of(particles)
    if old.shape not in ((layout.size,), (layout.size, layout.size)):
        raise ValueError(
            f"params.inverse_mass_matrix has shape {old.shape}, but the particles have "
            f"{layout.size} coordinates."
        )
    columns = layout.to_columns(particles)
    relative = weights.relative(state.log_weights).astype(layout.dtype)
    if old.ndim == 1:
        variances = moments.variances(columns, relative, old)
        return None, replace_params(params, inverse_mass_matrix=variances.astype(old.dtype))

    if fields_of(params).get("half_factors") is None:
        raise ValueError(
            "Fitting a dense inverse_mass_matrix to the particles that it moves would bias "
            "log Z. Add half_factors=jnp.stack([jnp.eye(d)] * 2) to the params, and the "
            "sampler gives each half of the population the other half's matrix."
        )
    both = cross_fitting.split(columns, axis=1), cross_fitting.split_weights(relative)
    covariances = jax.vmap(moments.covariance, (0, 0, None))(*both, jnp.diag(old))
    params = cross_fitting.cross_fit(params, covariances.astype(old.dtype))
    if "half_shifts" in fields_of(params):
        params = cross_fitting.cross_fit_means(params, jax.vmap(moments.mean)(*both))
    return None, params
