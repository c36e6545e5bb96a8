"""Weighted averages over a population."""

from collections.abc import Callable
from functools import partial

import jax

from probjax_ais.core import placement
from probjax_ais.core.checks import check_batch_size
from probjax_ais.core.compilation import compiled
from probjax_ais.core.packing import Code, pack_function
from probjax_ais.core.placement import Placement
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
    batch_size = check_batch_size(batch_size)
    if not hasattr(state, "log_weights") and hasattr(state, "log_evidence"):
        raise TypeError(
            "state must be a sampler's, such as result.state of run. The particles of infer are "
            "equally weighted, so take their plain mean."
        )
    population = get_field(state, "particles", "state")
    log_weights = get_field(state, "log_weights", "state")
    if log_weights.ndim != 1:
        raise ValueError(
            f"state.log_weights has shape {log_weights.shape}, so the state holds several runs. "
            "Map expectation over them with jax.vmap."
        )
    # On one device, `fn` stays outside any jit: a new lambda would compile on every call.
    if (place := placement.find(state)) is not None:
        packed = pack_function("fn", fn)
        return _sharded_expectation(place, packed, population, log_weights, batch_size)
    return _expectation(fn, population, log_weights, batch_size)


def _expectation(
    fn: Callable[[PyTree], PyTree],
    population: PyTree,
    log_weights: jax.Array,
    batch_size: int | None,
) -> PyTree:
    weighted, relative = _without_zero_weights(population, log_weights)
    return _average(particles.map_particles(fn, weighted, batch_size), relative)


@partial(compiled, static_argnums=4)
def _sharded_expectation(
    place: Placement, fn: Code, population: PyTree, log_weights: jax.Array, batch_size: int | None
) -> PyTree:
    return placement.call_at(
        place, partial(_expectation, batch_size=batch_size), fn, population, log_weights
    )


@jax.jit
def _without_zero_weights(population: PyTree, log_weights: jax.Array) -> tuple[PyTree, jax.Array]:
    return weights.without_zeros(population, log_weights), weights.relative(log_weights)


_average = jax.jit(weights.average)
