"""Measuring the integral of a density that comes with a sampler: the evidence of no data."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp

from probjax_ais.core.pytrees import PyTree
from probjax_ais.core.status import Status, first_failure, or_else
from probjax_ais.inference.bridge import Origin
from probjax_ais.inference.plan import Round
from probjax_ais.inference.problem import Problem
from probjax_ais.inference.progress import Goal, Phase, Progress
from probjax_ais.moves.batch import Columns
from probjax_ais.moves.density import scalar
from probjax_ais.population.particles import take
from probjax_ais.references.pool import Pool

# Of the tolerance. That is a quarter of the variance.
_ERROR_SHARE = 1 / 2
# These are evaluations of the prior alone, so a tight budget for the likelihood does not bind.
_MIN_BUDGET = 1e7


class Mass(NamedTuple):
    """The log of an integral, its standard error and status, and how to measure it again."""

    log: jax.Array
    stderr: jax.Array
    status: jax.Array
    round: Round

    @classmethod
    def of(cls, progress: Progress, goal: Goal) -> "Mass":
        """Read the last round. Without one, the mass is taken for 1."""
        sums, is_fitted = progress.tally.moments, progress.route.source.origin == Origin.FITTED
        status = or_else(progress.verdict(goal), first_failure({Status.HEAVY_TAILS: ~is_fitted}))
        was_measured = sums.num_runs > 0
        is_known = is_fitted & (sums.total > 0)
        log, stderr = (jnp.where(is_known, x, 0) for x in (sums.log_mean, sums.stderr))
        batches = jnp.where(is_known, progress.num_batches, 0)
        return cls(log, stderr, jnp.where(was_measured, status, 0), Round(progress.route, batches))

    def rounded(self, within: jax.Array) -> "Mass":
        """Take the mass for exactly 1 if its log is surely this near 0."""
        is_one = jnp.abs(self.log) + 2 * self.stderr < within
        return self._replace(log=self.log * ~is_one, stderr=self.stderr * ~is_one)


def goal_for_mass(goal: Goal) -> Goal:
    """Return what the measurement of a mass must achieve."""
    return goal._replace(
        tolerance=_ERROR_SHARE * goal.tolerance,
        min_effective=jnp.zeros_like(goal.min_effective),
        budget=jnp.maximum(goal.budget, _MIN_BUDGET),
        log_offsets=jnp.zeros_like(goal.log_offsets),
    )


def of_own_reference(problem: Problem, draws: PyTree) -> Problem:
    """Return the problem whose evidence is the mass of the user's reference."""
    assert problem.own is not None
    return dataclasses.replace(
        problem, prior=problem.own, own=None, anchor=take(draws, 0), has_likelihood=jnp.array(False)
    )


def begin_with_draws(problem: Problem, draws: PyTree, first: Progress) -> Progress:
    """Start the rounds at the fit: exact draws of the prior need no pilot."""
    needs_gradients = problem.move.carries_gradients
    batch = Columns(
        problem.layout.to_columns(draws), problem.layout, needs_gradients, problem.batch_size
    )
    (values,), gradients = batch.evaluate(scalar("logprior", problem.prior))
    pool = Pool.of(batch.matrix, values, gradients)
    # Rounding puts a few honest draws on the edge of an open support.
    is_inside = jnp.isfinite(values)
    indices = jnp.where(is_inside, jnp.arange(len(values)), jnp.argmax(is_inside))
    findings = first.findings._replace(pool=take(pool, indices, axis=-1))
    return first._replace(phase=jnp.int32(Phase.FIT), findings=findings)
