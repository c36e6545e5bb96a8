"""Weighted averages over a population."""

from collections.abc import Callable

import jax

from probjax_ais.core.checks import check_count
from probjax_ais.core.pytrees import PyTree, get_field
from probjax_ais.population import particles, weights


def expectation(
    state: PyTree, fn: Callable[[PyTree], PyTree], *, batch_size: int | None = None
) -> PyTree:
    """Estimate the mean of `fn` under the distribution that a population targets.

    Args:
        state: A sampler's state, with `particles` and `log_weights`.
        fn: Maps one particle to an array or pytree. It never sees one of zero weight, unless
            all are: then the estimate is NaN.
        batch_size: Evaluate at most this many particles at once.

    Returns:
        The self-normalised estimate, shaped like one value of `fn`.

    Example:
        >>> import jax.numpy as jnp
        >>> from probjax_ais import ais, random_walk
        >>> kernel = ais(lambda x: -x**2 / 2, lambda x: 0.0, move=random_walk())
        >>> state = kernel.init(jax.random.key(0), jnp.array([1.0, 3.0]))
        >>> float(expectation(state, jnp.square))
        5.0
    """
    if batch_size is not None:
        check_count("batch_size", batch_size)
    population = get_field(state, "particles", "state")
    log_weights = get_field(state, "log_weights", "state")
    if log_weights.ndim != 1:
        raise ValueError(
            f"state.log_weights has shape {log_weights.shape}, so the state holds several runs. "
            "Map expectation over them with jax.vmap."
        )
    # `fn` stays outside any jit: it is often a new lambda, which would compile on every call.
    weighted, relative = _without_zero_weights(population, log_weights)
    return _average(particles.map_particles(fn, weighted, batch_size), relative)


@jax.jit
def _without_zero_weights(population: PyTree, log_weights: jax.Array) -> tuple[PyTree, jax.Array]:
    return weights.without_zeros(population, log_weights), weights.relative(log_weights)


_average = jax.jit(weights.average)
