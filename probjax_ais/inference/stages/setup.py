"""The first stage: drawing from the prior, and checking those draws against its density."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import jax

from probjax_ais._jax.arrays import xp
from probjax_ais.core.pytrees import PyTree
from probjax_ais.core.status import Status, first_failure
from probjax_ais.densities.batch import Rows
from probjax_ais.inference import prior_check
from probjax_ais.inference.problem import Problem
from probjax_ais.population import particles as population
from probjax_ais.population import weights
from probjax_ais.population.noise import fork
from probjax_ais.references.pool import Pool


class Sample(NamedTuple):
    """Draws of a prior in unconstrained coordinates, and what they show.

    Attributes:
        logdensities: Theirs, shape (n,).
        anchor: One of them whose density is finite.
        pool: Them, with others in place of any outside the support; if references are allowed.
        offender: One to blame for a failure, as it was drawn.
    """

    draws: PyTree
    logdensities: jax.Array
    anchor: PyTree
    pool: Pool | None
    status: jax.Array
    offender: PyTree


def sample_prior(key: jax.Array, problem: Problem) -> Sample:
    """Draw a pool's worth from the problem's prior, and check it."""
    law, count = problem.prior, problem.pool_size
    drawn = problem.sample_prior(fork(key, 0), count)
    draws = law.unconstrain(drawn)
    is_outside = _marked(map(xp.isnan, jax.tree.leaves(draws)), count)
    pairs = zip(law.supports, jax.tree.leaves(law.strip(drawn)), strict=True)
    is_on_edge = _marked((s.is_on_edge(leaf) for s, leaf in pairs if s is not None), count)
    # Mass that floating point cannot reach would pass for a constant missing from the density.
    is_outside |= is_on_edge & ~weights.is_negligible(is_on_edge, weights.uniform(count))
    failures: dict[Status, Any] = {Status.OUTSIDE_SUPPORT: xp.any(is_outside)}

    pool = None
    if population.is_real(draws) and problem.layout.size:
        batch = problem.columns(problem.layout.to_columns(draws), problem.move.carries_gradients)
        (values,), gradients = problem.model.evaluate(batch, problem.anchor, False).first()
        # Rounding puts a few honest draws on the edge of an open support.
        indices = xp.where(xp.isfinite(values), xp.arange(count), xp.argmax(xp.isfinite(values)))
        pool = population.take(Pool.of(batch.matrix, values, gradients), indices, axis=-1)
        failures[Status.PRIOR_MISMATCH] = not problem.is_normalised and prior_check.is_mismatched(
            fork(key, 1),
            problem,
            lambda key: law.unconstrain(problem.sample_prior(key, prior_check.NUM_CHAINS)),
            pool if gradients else None,
        )
    else:
        (values,) = Rows(draws, problem.model.profile.batch_size).evaluate(law).values
    anchor = population.take(draws, xp.argmax(xp.isfinite(values)))
    offender = population.take(drawn, xp.argmax(is_outside))
    pool = pool if problem.allows_references else None
    return Sample(draws, values, anchor, pool, first_failure(failures), offender)


def _marked(flags: Iterable[jax.Array], count: int) -> jax.Array:
    """Return which particles have a flag set in any coordinate."""
    rows = [flag.reshape(count, flag.size // count) for flag in flags]
    return xp.concatenate([xp.zeros((count, 1), bool), *rows], axis=1).any(axis=1)
