"""The gradient of log Z in hyperparameters: the posterior's mean score, less the prior's."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from probjax_ais.core.checks import check_batch_size, check_count, check_key, is_traced
from probjax_ais.core.compilation import compiled
from probjax_ais.core.derivatives import refuse_derivatives
from probjax_ais.core.packing import Code, pack, pack_function
from probjax_ais.core.pytrees import PyTree
from probjax_ais.core.result import Result
from probjax_ais.core.status import InferenceError, Status, has_failed
from probjax_ais.densities.posterior import PosteriorPath
from probjax_ais.inference.result import Inference
from probjax_ais.population import particles as population
from probjax_ais.population import weights
from probjax_ais.tempering.state import SamplerState

# Changes of a hyperparameter, relative to its size or to 1. If it moves an edge of the support,
# one of them should put some of these many particles outside, and not all.
_NUDGES, _NUM_PROBES = 0.5 / 8.0 ** np.arange(14), 128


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
    key = check_key(key)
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
    if has_failed(posterior.status):
        raise InferenceError(posterior)
    gradient, edge_moves = _estimate(
        key,
        pack_function("logprior", logprior),
        pack_function("loglikelihood", loglikelihood),
        pack_function("sample_prior", sample_prior),
        hyperparameters,
        (*sample, posterior.status),
        check_count("num_prior_draws", num_prior_draws),
        check_batch_size(batch_size),
    )
    if not is_traced(edge_moves) and edge_moves:
        raise ValueError(
            "The hyperparameters move an edge of the support, whose effect on log Z no score "
            "shows. Reparametrise so that the edge stays put: for x uniform below a bound, "
            "sample x / bound."
        )
    return gradient


@partial(compiled, static_argnums=(6, 7))
def _estimate(
    key: jax.Array,
    logprior: Code,
    loglikelihood: Code,
    sample_prior: Code,
    hyperparameters: PyTree,
    posterior: tuple[Any, ...],
    num_prior_draws: int,
    batch_size: int | None,
) -> tuple[PyTree, jax.Array]:
    hyperparameters, posterior = refuse_derivatives((hyperparameters, posterior))
    particles, log_weights, temperature, status = posterior
    draw_key, nudge_key = jax.random.split(key)
    draws = population.draw_many(partial(sample_prior, hyperparameters), draw_key, num_prior_draws)
    particles = weights.without_zeros(particles, log_weights)

    def densities(particles: PyTree, draws: PyTree, values: PyTree) -> tuple[jax.Array, jax.Array]:
        """Return the log posterior at its particles, and the log prior at its draws."""
        path = PosteriorPath(*(pack(partial(f, values)) for f in (logprior, loglikelihood)))
        target = path.at(temperature, population.lower(particles))
        return (
            population.map_particles(jax.checkpoint(target.__call__), particles, batch_size),
            population.map_particles(jax.checkpoint(target.logprior), draws, batch_size),
        )

    def surrogate(values: PyTree) -> jax.Array:
        logposteriors, logpriors = densities(particles, draws, values)
        return jnp.sum(jax.nn.softmax(log_weights) * logposteriors) - jnp.mean(logpriors)

    gradient = jax.grad(surrogate)(hyperparameters)
    probes = (
        population.take(
            tree, np.linspace(0, population.count(tree) - 1, _NUM_PROBES, dtype=np.int32)
        )
        for tree in (particles, draws)
    )
    edge_moves = _moves_an_edge(nudge_key, partial(densities, *probes), hyperparameters)
    is_sound = (status == Status.OK) & ~edge_moves
    return jax.tree.map(lambda x: jnp.where(is_sound, x, jnp.nan), gradient), edge_moves


def _moves_an_edge(key: jax.Array, densities: Callable[[PyTree], Any], values: PyTree) -> jax.Array:
    """Whether changing one leaf of `values` takes some points out of a density's support."""
    leaves, structure = jax.tree.flatten(values)
    steps = [
        jnp.maximum(jnp.abs(leaf), 1)
        * jax.random.uniform(key, leaf.shape, leaf.dtype, 0.5, 1)
        * jax.random.rademacher(jax.random.fold_in(key, 1), leaf.shape, leaf.dtype)
        for leaf, key in zip(leaves, jax.random.split(key, len(leaves)), strict=True)
    ]

    def nudged(sizes: jax.Array) -> jax.Array:
        moved = (
            x + size.astype(x.dtype) * dx for x, dx, size in zip(leaves, steps, sizes, strict=True)
        )
        return jnp.stack(densities(jax.tree.unflatten(structure, moved)))

    sizes = np.kron(np.concatenate([_NUDGES, -_NUDGES])[:, None], np.eye(len(leaves)))
    logs = jax.lax.map(nudged, jnp.pad(jnp.asarray(sizes, float), ((1, 0), (0, 0))))
    # If no point is left, it may be the hyperparameter that has left its own range.
    has_survivors = jnp.isfinite(logs).any(axis=2, keepdims=True)
    return jnp.any(jnp.isfinite(logs[0]) & jnp.isneginf(logs) & has_survivors)
