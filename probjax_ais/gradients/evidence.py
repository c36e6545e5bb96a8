"""The gradient of log Z in hyperparameters: the posterior's mean score, less the prior's."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from probjax_ais.core.checks import check_count, check_key, is_traced
from probjax_ais.core.packing import Packed, pack, pack_function
from probjax_ais.core.pytrees import PyTree
from probjax_ais.core.result import Result
from probjax_ais.core.status import InferenceError, Status
from probjax_ais.inference.result import Inference
from probjax_ais.population import particles as population
from probjax_ais.population import weights
from probjax_ais.tempering.posterior import PosteriorPath
from probjax_ais.tempering.state import SamplerState

# The relative change in hyperparameters at which an edge of the support would be seen to move.
_NUDGE = 0.02


def evidence_gradient(
    key: jax.Array,
    posterior: Inference | Result,
    logprior: Callable[[PyTree, PyTree], ArrayLike],
    loglikelihood: Callable[[PyTree, PyTree], ArrayLike],
    sample_prior: Callable[[PyTree, jax.Array], PyTree],
    hyperparameters: PyTree,
    *,
    num_prior_draws: int = 4096,
    batch_size: int | None = None,
) -> PyTree:
    """Estimate the gradient of log Z, shaped like `hyperparameters`, from a finished posterior.

    It is consistent, for discrete particles too. Each function takes the hyperparameters first,
    so `Partial(function, hyperparameters)` is what the sampler was given.

    Args:
        key: A random key, for draws of the prior. They cancel any constant that is missing from
            `logprior`, even one that depends on the hyperparameters.
        posterior: The result of `infer`, or of a run of `smc` or `ais`, at these hyperparameters.
        logprior: `(hyperparameters, x) -> log density`.
        loglikelihood: `(hyperparameters, x) -> log density`.
        sample_prior: `(hyperparameters, key) -> x`.
        hyperparameters: A pytree of real arrays.
        num_prior_draws: How many draws of the prior to make.
        batch_size: Differentiate the model at no more than this many particles at once.

    Raises:
        InferenceError: If `posterior` has failed. Under a trace, the gradient is NaN instead.
        ValueError: If the hyperparameters move an edge of the support, as that of a uniform
            prior, which this gradient would miss. Under a trace, likewise.

    Example:
        >>> from jax.tree_util import Partial
        >>> from probjax_ais import ais, mala, run
        >>> model = (
        ...     lambda mean, x: -((x - mean) ** 2) / 2,
        ...     lambda mean, x: -((x - 2) ** 2) / 2,
        ...     lambda mean, key: mean + jax.random.normal(key),
        ... )
        >>> kernel = ais(Partial(model[0], 0.0), Partial(model[1], 0.0), move=mala())
        >>> keys = jax.random.split(jax.random.key(0), 3)
        >>> state = kernel.init(keys[0], jax.random.normal(keys[0], (8192,)))
        >>> result = run(keys[1], kernel, state, kernel.init_params(state), 1, args=([1.0],))
        >>> bool(abs(evidence_gradient(keys[2], result, *model, 0.0) - 1) < 0.1)
        True
    """
    check_key(key)
    if isinstance(posterior, Inference):
        sample = posterior.particles, jnp.zeros_like(posterior.loglikelihoods), jnp.ones(())
    elif isinstance(posterior, Result) and isinstance(state := posterior.state, SamplerState):
        sample = state.particles, state.log_weights, state.temperature
    else:
        raise TypeError(
            "posterior must be the result of infer, or of run on smc or ais, but got a "
            f"{type(posterior).__name__}."
        )
    if jnp.ndim(posterior.status):
        raise ValueError("posterior is a batch of results. Map over them with jax.vmap.")
    if not is_traced(posterior.status) and posterior.status != Status.OK:
        raise InferenceError(posterior)
    functions = {"logprior": logprior, "loglikelihood": loglikelihood, "sample_prior": sample_prior}
    gradient, edge_moves = _estimate(
        key,
        *(pack_function(*item) for item in functions.items()),
        hyperparameters,
        (*sample, posterior.status),
        check_count("num_prior_draws", num_prior_draws),
        None if batch_size is None else check_count("batch_size", batch_size),
    )
    if not is_traced(edge_moves) and edge_moves:
        raise ValueError(
            "The hyperparameters move an edge of the support, whose effect on log Z no score "
            "shows. Reparametrise so that the edge stays put: for x uniform below a bound, "
            "sample x / bound."
        )
    return gradient


@partial(jax.jit, static_argnums=(6, 7))
def _estimate(
    key: jax.Array,
    logprior: Packed,
    loglikelihood: Packed,
    sample_prior: Packed,
    hyperparameters: PyTree,
    posterior: tuple[Any, ...],
    num_prior_draws: int,
    batch_size: int | None,
) -> tuple[PyTree, jax.Array]:
    particles, log_weights, temperature, status = posterior
    draw_key, nudge_key = jax.random.split(key)
    draws = population.draw_many(partial(sample_prior, hyperparameters), draw_key, num_prior_draws)
    particles = weights.without_zeros(particles, log_weights)

    def densities(values: PyTree) -> tuple[jax.Array, jax.Array]:
        """Return the log posterior at its particles, and the log prior at its draws."""
        path = PosteriorPath(*(pack(partial(f, values)) for f in (logprior, loglikelihood)))
        target = path.at(temperature, population.lower(particles))
        return (
            population.map_particles(jax.checkpoint(target.__call__), particles, batch_size),
            population.map_particles(jax.checkpoint(target.logprior), draws, batch_size),
        )

    def surrogate(values: PyTree) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
        both = densities(values)
        return jnp.sum(jax.nn.softmax(log_weights) * both[0]) - jnp.mean(both[1]), both

    gradient, here = jax.grad(surrogate, has_aux=True)(hyperparameters)
    nearby = jax.lax.map(densities, _nudged(nudge_key, hyperparameters))
    edge_moves = jnp.array(False)
    for old, new in zip(here, nearby, strict=True):
        # If no particle is left, it is the hyperparameters that have left their own range.
        is_lost = jnp.isfinite(old) & jnp.isneginf(new) & jnp.isfinite(new).any(1, keepdims=True)
        edge_moves |= jnp.any(is_lost)
    is_sound = (status == Status.OK) & ~edge_moves
    return jax.tree.map(lambda x: jnp.where(is_sound, x, jnp.nan), gradient), edge_moves


def _nudged(key: jax.Array, values: PyTree) -> PyTree:
    """Return two copies, stacked, with each entry changed a little in opposite directions."""
    leaves, structure = jax.tree.flatten(values)

    def nudge(key: jax.Array, leaf: jax.Array) -> jax.Array:
        step = (
            _NUDGE * jnp.where(leaf == 0, 1, leaf) * jax.random.normal(key, leaf.shape, leaf.dtype)
        )
        step += _NUDGE * jnp.sign(step) * jnp.abs(leaf)
        return jnp.stack([leaf + step, leaf - step])

    return jax.tree.unflatten(structure, map(nudge, jax.random.split(key, len(leaves)), leaves))
