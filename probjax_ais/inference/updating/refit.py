"""Starting afresh with `infer`, where a new likelihood has a mode that the old draws lack.

A result has no sampler of its prior. So a wide density that is fitted to its few draws of the prior
stands in for one, and `infer` measures the integrals of the posterior and of the prior against it.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from probjax_ais.core.packing import Code, pack
from probjax_ais.core.precision import is_wide
from probjax_ais.core.pytrees import PyTree, pytree_dataclass
from probjax_ais.core.status import Status, or_else
from probjax_ais.densities.posterior import PosteriorPath
from probjax_ais.inference.api import infer
from probjax_ais.inference.result import Inference
from probjax_ais.population.particles import take

# The logistic law's scale, for each unit of a normal law's interquartile range.
_SCALE_PER_RANGE = 0.5
_TOLERANCE_OF_EACH = 0.035


@pytree_dataclass
class _Logistic:
    """Independent coordinates. Both fields are structured like a particle."""

    centres: PyTree
    scales: PyTree

    def __call__(self, position: PyTree) -> jax.Array:
        terms = jax.tree.map(jax.scipy.stats.logistic.logpdf, position, self.centres, self.scales)
        return sum(map(jnp.sum, jax.tree.leaves(terms)), jnp.zeros(()))

    def sample(self, key: jax.Array) -> PyTree:
        leaves, structure = jax.tree.flatten(self.centres)
        keys = jax.tree.unflatten(structure, jax.random.split(key, len(leaves)))
        return jax.tree.map(
            lambda key, x, scale: x + scale * jax.random.logistic(key, x.shape, x.dtype),
            *(keys, self.centres, self.scales),
        )


def refit(key: jax.Array, failed: Inference, path: PosteriorPath, on_nan: Any) -> Inference:
    """Return the result for the end of `path`, in place of one that has `failed`."""
    draws, anchor = jax.device_get((failed.traits.prior_draws, take(failed.particles, 0)))
    wide = _Logistic(
        jax.tree.map(lambda x: np.median(x, axis=0), draws),
        jax.tree.map(_scale_of, draws),
    )

    def integrate(index: int) -> Inference:
        log_ratio = pack(Partial(_log_ratio, path, anchor, wide, np.float32(index)))
        model = wide, log_ratio, Partial(_Logistic.sample, wide)
        options: dict[str, Any] = {
            "tolerance": _TOLERANCE_OF_EACH,
            "on_nan": on_nan,
            "throw": False,
        }
        count = len(failed.loglikelihoods)
        return infer(jax.random.fold_in(key, index), *model, num_draws=count, **options)

    prior, posterior = map(integrate, range(2))
    status = or_else(posterior.status, prior.status)
    if status != Status.OK:
        return failed
    stderr: Any = np.hypot(posterior.log_evidence_stderr, prior.log_evidence_stderr)
    log_evidence: Any = np.asarray(posterior.log_evidence) - np.asarray(prior.log_evidence)
    draws = jax.tree.map(lambda x, like: x.astype(like.dtype), draws, posterior.particles)
    return dataclasses.replace(
        posterior,
        loglikelihoods=_loglikelihoods(path.loglikelihood, posterior.particles),
        log_evidence=log_evidence,
        log_evidence_stderr=stderr,
        unchecked_log_evidence=log_evidence,
        plan=None,
        num_evaluations=failed.num_evaluations + np.asarray(posterior.num_evaluations),
        traits=failed.traits._replace(prior_draws=draws, was_widened=posterior.traits.was_widened),
    )


def _scale_of(draws: np.ndarray) -> np.ndarray:
    low, high = np.quantile(draws, [0.25, 0.75], axis=0)
    return (_SCALE_PER_RANGE * (high - low)).astype(draws.dtype)


def _log_ratio(
    path: PosteriorPath, anchor: PyTree, wide: _Logistic, temperature: Any, position: PyTree
) -> jax.Array:
    return path.at(jnp.asarray(temperature), anchor)(position) - wide(position)


def _loglikelihoods(loglikelihood: Code, particles: PyTree) -> jax.Array:
    with jax.enable_x64(is_wide(particles)):
        return jax.device_get(jax.jit(jax.vmap(lambda x: jnp.sum(loglikelihood(x))))(particles))
