"""Giving the result for a collapsed model its discrete parts again."""

import dataclasses
import operator
from functools import partial

import jax
import jax.numpy as jnp

from probjax_ais.core.compilation import compiled
from probjax_ais.core.packing import Code
from probjax_ais.core.pytrees import PyTree
from probjax_ais.densities.unconstrained import supports_of_leaves
from probjax_ais.inference.result import Inference
from probjax_ais.population.noise import Noise, fork
from probjax_ais.population.particles import count, lift, map_particles

_AT_ONCE = 256


def completed_result(
    key: jax.Array, complete: Code, support: PyTree, result: Inference
) -> Inference:
    """Draw what was summed out, for each particle that a result holds; see `Collapsed`."""
    parts = result.particles, result.traits.prior_draws, result.offender
    particles, loglikelihoods, prior_draws, logpriors, offender = _complete(key, complete, *parts)
    pairs = zip(supports_of_leaves(support, offender), jax.tree.leaves(offender), strict=True)
    traits = result.traits._replace(
        supports=tuple(support for support, leaf in pairs if leaf.size),
        prior_draws=prior_draws,
        prior_logdensities=logpriors,
    )
    return dataclasses.replace(
        result, particles=particles, loglikelihoods=loglikelihoods, offender=offender, traits=traits
    )


@partial(compiled, effort=0)
def _complete(
    key: jax.Array, complete: Code, posterior: PyTree, prior: PyTree, offender: PyTree
) -> tuple[PyTree, ...]:
    both = jax.tree.map(lambda *x: jnp.concatenate(x), posterior, prior, lift(offender))
    size, total = count(posterior), count(both)
    rows = Noise.of(fork(key, 4), total).keys(0), both, jnp.arange(total) < size
    whole, logpriors, loglikelihoods = map_particles(lambda row: complete(*row), rows, _AT_ONCE)
    posterior, prior, offender = (
        jax.tree.map(operator.itemgetter(x), whole) for x in (slice(size), slice(size, -1), -1)
    )
    return posterior, loglikelihoods[:size], prior, logpriors[size:-1], offender
