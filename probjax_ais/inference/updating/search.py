"""The search for modes that the new likelihood has and the carried particles lack."""

from typing import NamedTuple

import jax

from probjax_ais._jax.arrays import as_float, xp
from probjax_ais.core.pytrees import PyTree
from probjax_ais.densities.batch import Columns
from probjax_ais.inference.model import Model
from probjax_ais.population.layout import Layout, as_real_columns
from probjax_ais.population.noise import Noise
from probjax_ais.population.particles import take
from probjax_ais.references.fitting import fit_reference
from probjax_ais.references.pool import Pool
from probjax_ais.references.search import Known, Target, effort_for, find_modes, reach_of
from probjax_ais.references.student import Gaussian

# Of the gap between two draws of the prior, by which a draw is blurred into a new one.
_BLUR = 0.35


class Finding(NamedTuple):
    """Whether a mode is missing, the search's reach, and its evaluations."""

    has_news: jax.Array
    reach: jax.Array
    num_evaluations: jax.Array


def look_for_modes(
    key: jax.Array, model: Model, anchor: PyTree, carried: PyTree, prior_draws: PyTree
) -> Finding:
    """Search among blurred copies of a few draws of the prior, which is all that a result has."""
    layout, width, seeds = (
        Layout.of(carried),
        model.profile.num_particles,
        as_real_columns(prior_draws),
    )

    def evaluate(columns: jax.Array) -> Pool:
        batch = Columns(columns.astype(layout.dtype), layout, True, model.profile.batch_size)
        (values,), gradients = model.evaluate(batch, anchor, True).total()
        return Pool.of(columns, values, gradients)

    def compare(columns: jax.Array) -> tuple[Pool, jax.Array]:
        points = evaluate(columns)
        return points, points.logdensities - reference.evaluate(columns)[0]

    def draw(key: jax.Array, count: int) -> jax.Array:
        noise = Noise.of(key, count)
        first, second, third = (take(seeds, x, -1) for x in noise.integers(3, seeds.shape[1]))
        return first + _BLUR * (second - third) * noise.skip(3).normal(layout.size, seeds.dtype)

    pool = evaluate(as_real_columns(carried))
    reference, ones = fit_reference(pool).reference, xp.ones_like(pool.logdensities)
    logdensities = reference.evaluate(pool.columns)[0]
    known = Known(
        shape=Gaussian.of(pool.columns, ones, xp.ones(())),
        height=xp.max(pool.logdensities),
        log_mass=pool.log_mass(logdensities, 0 * ones),
        reach=xp.max(pool.logdensities - logdensities),
    )
    num_batches, group = effort_for(model.profile.num_operations, width)
    found = find_modes(
        key, Target(evaluate, compare, draw, width, group), known, xp.int32(num_batches)
    )
    spent = len(ones) + width * as_float(found.num_batches)
    return Finding(found.modes.num_parts > 0, reach_of(num_batches * width), spent)
