"""Measuring the integral of a density that comes with a sampler: the evidence of no data."""

import dataclasses
from typing import NamedTuple

import jax

from probjax_ais._jax.arrays import as_float, xp
from probjax_ais.core.status import Status, first_failure, or_else
from probjax_ais.inference.paths import Origin
from probjax_ais.inference.plan import Round
from probjax_ais.inference.policy import Goal, Stage
from probjax_ais.inference.problem import Problem
from probjax_ais.inference.stages.setup import Sample
from probjax_ais.inference.state import Estimation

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
    def of(cls, state: Estimation, goal: Goal) -> "Mass":
        """Read the last round of a mass's estimation. Without one, the mass is taken for 1."""
        weights, is_fitted = state.runs.weights, state.route.source.origin == Origin.FITTED
        verdict = state.verdict(goal_for_mass(goal))
        status = or_else(verdict, first_failure({Status.HEAVY_TAILS: ~is_fitted}))
        is_known = is_fitted & (weights.total > 0)
        log, stderr = (xp.where(is_known, x, 0) for x in (weights.log_mean, weights.stderr))
        frozen = Round(state.route, xp.where(is_known, state.num_batches, 0))
        return cls(log, stderr, xp.where(weights.num_runs > 0, status, 0), frozen)

    def rounded(self, within: jax.Array) -> "Mass":
        """Take the mass for exactly 1 if its log is surely this near 0."""
        is_one = xp.abs(self.log) + 2 * self.stderr < within
        return self._replace(log=self.log * ~is_one, stderr=self.stderr * ~is_one)


def goal_for_mass(goal: Goal) -> Goal:
    """Return what the measurement of a mass must achieve."""
    budget, offsets = xp.maximum(goal.budget, _MIN_BUDGET), xp.zeros_like(goal.log_offsets)
    return Goal(_ERROR_SHARE * goal.tolerance, as_float(0), budget, offsets, xp.array(True))


def goal_given(goal: Goal, prior: Mass | None, own: Mass | None) -> Goal:
    """Correct each source for the masses, and leave room in the tolerance for their errors."""
    if prior is None:
        return goal
    # The inverse of an unbiased estimate is too high by its variance.
    fitted = -(prior.log + prior.stderr**2)
    own_log, own_stderr = (0, 0) if own is None else own[:2]
    variance = goal.tolerance**2 - prior.stderr**2 - own_stderr**2
    return goal._replace(
        tolerance=xp.sqrt(xp.maximum(variance, goal.tolerance**2 / 2)),
        log_offsets=xp.stack([xp.zeros_like(fitted), fitted, fitted + own_log]),
        # Without its mass, the prior is the only source that gives the evidence.
        may_fit=prior.status == Status.OK,
    )


def of_own_reference(problem: Problem) -> Problem:
    """Return the problem whose evidence is the mass of the user's reference."""
    assert problem.own is not None
    return dataclasses.replace(
        problem, model=problem.own, own=None, has_likelihood=False, is_normalised=False
    )


def begin(sample: Sample, first: Estimation) -> Estimation:
    """Start the rounds at the fit: exact draws of a density need no pilot."""
    findings = first.findings._replace(pool=sample.pool)
    return first._replace(stage=xp.int32(Stage.FIT), findings=findings)
