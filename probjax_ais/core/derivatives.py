"""Refusing derivatives that would be wrong."""

import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from probjax_ais._jax.arrays import is_host


def refuse_derivatives[T](tree: T) -> T:
    """Return `tree`, but raise if JAX tries to differentiate through it."""
    if is_host():
        return tree
    leaves, structure = jax.tree.flatten(tree)
    is_real = [jnp.issubdtype(jax.typeof(leaf).dtype, jnp.inexact) for leaf in leaves]
    guarded = iter(_guard(list(itertools.compress(leaves, is_real))))
    pairs = zip(leaves, is_real, strict=True)
    return jax.tree.unflatten(structure, [next(guarded) if real else leaf for leaf, real in pairs])


def refuse_derivatives_in(function: Callable[[Any], Any], argument: Any) -> None:
    """Likewise for all that `function` reads, even if only to compare with it."""
    if not is_host():
        refuse_derivatives(jax.make_jaxpr(function)(argument).consts)


@jax.custom_jvp
def _guard(arrays: list[jax.Array]) -> list[jax.Array]:
    return arrays


@_guard.defjvp
def _(primals: Any, tangents: Any) -> Any:
    raise TypeError(
        "Neither a sampler nor an estimate from its draws can be differentiated: the derivative "
        "would miss the effect of accepting and resampling. For the gradient of log Z in a "
        "model's hyperparameters, use evidence_gradient; for annealing that is differentiable, "
        "evidence_lower_bound and tune_annealing. To treat draws as constants, put the sampler's "
        "inputs through jax.lax.stop_gradient."
    )
