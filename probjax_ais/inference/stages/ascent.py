"""Reaching the posterior by optimisation, in place of a first pilot from the prior."""

import jax
import numpy as np

from probjax_ais._jax.arrays import as_float, xp
from probjax_ais.inference.paths import Origin, Source
from probjax_ais.inference.policy import MAX_REFINEMENTS, Goal, Stage
from probjax_ais.inference.problem import Problem
from probjax_ais.inference.state import Estimation
from probjax_ais.population.particles import take
from probjax_ais.references.ascent import Evaluate, climb
from probjax_ais.references.laplace.approximation import approximate
from probjax_ais.references.laplace.weighing import Approximation, Basin
from probjax_ais.references.pool import Pool

_MAX_STEPS, _MEMORY, _MAX_CLIMBS, _MIN_ARRIVALS = 50, 6, 64, 4
# A climb is home within this squared distance, and a rival within these nats, in few coordinates.
_HOME, _RIVALRY = 9.0, 10.0
# A reference that is further from the posterior, in nats, may have missed most of it.
_MAX_DIVERGENCE, _MAX_ATTEMPTS = 4.0, 2
# Of the budget that is left.
_SHARE_OF_BUDGET = 0.25


class _OutOfBudget(Exception):
    """The ascent has had its share."""


def is_due_in(problem: Problem, goal: Goal, state: Estimation) -> bool:
    """Whether the first pilot from the prior comes next, and optimisation may spare it."""
    if not problem.prefers_ascent or problem.prior.circles(problem.layout) is not None:
        return False
    is_first = state.is_at(Stage.EXPLORE) & (state.history.num_explorations == 0)
    return bool(is_first & ~state.is_sending & goal.may_fit & problem.has_likelihood)


def ascend(key: jax.Array, problem: Problem, goal: Goal, state: Estimation) -> Estimation:
    """Climb from draws of the prior, and go on from a reference at the best peak if that fits."""
    spent, limit = 0, _SHARE_OF_BUDGET * (goal.budget - state.spent)

    def evaluate(columns: jax.Array) -> Pool:
        nonlocal spent
        if spent + columns.shape[1] > limit:
            raise _OutOfBudget
        spent += columns.shape[1]
        return problem.evaluate(columns, is_hurried=True)

    kept = state.runs.kept
    draws = take(kept.pool, np.flatnonzero(np.isfinite(kept.log_weights)), axis=-1)
    try:
        found = _find_reference(np.random.default_rng(key), evaluate, draws, problem)
    except (_OutOfBudget, np.linalg.LinAlgError):
        found = None
    state = state._replace(spent=state.spent + spent)
    return state if found is None else _going_on_from(found, problem, state)


def _find_reference(
    rng: np.random.Generator, evaluate: Evaluate, draws: Pool, problem: Problem
) -> Approximation | None:
    quantiles = np.quantile(draws.columns.astype(float), [0.1, 0.9], axis=1)
    ends = _climb(evaluate, draws, quantiles, min(problem.model.profile.width, _MAX_CLIMBS))
    for peak in ends.columns.T[np.argsort(-ends.logdensities)[:_MAX_ATTEMPTS]].astype(float):
        found = approximate(rng, evaluate, peak, quantiles)
        if found and found.divergence < _MAX_DIVERGENCE:
            return (
                found
                if _is_chief_peak(evaluate, found.basin, ends, problem.allows_search)
                else None
            )
    return None


def _going_on_from(found: Approximation, problem: Problem, state: Estimation) -> Estimation:
    source = state.route.source
    assert source.fitted is not None and found.pool is not None
    reference = found.reference.with_modes(source.fitted.modes)
    # A pilot from a rough reference finds where its draws do not reach.
    misfit = np.inf if found.is_rough else -np.inf
    # No fit to a pilot's pool would match a conditional reference that misses nothing.
    refinements = MAX_REFINEMENTS * (found.is_rough or reference.conditional is None)
    pool = take(found.pool, np.arange(problem.pool_size) % found.pool.columns.shape[1], axis=-1)
    return state._replace(
        stage=xp.int32(Stage.TRIAL),
        route=state.route._replace(
            source=Source(xp.int32(Origin.FITTED), reference, source.middles)
        ),
        num_batches=xp.int32(1 if found.divergence < 0.1 else 4),
        findings=state.findings._replace(
            pool=pool, search=state.findings.search._replace(has_arrived=xp.array(True))
        ),
        history=state.history._replace(
            num_explorations=as_float(1),
            first_misfit=as_float(misfit),
            refinements_left=xp.int32(refinements),
        ),
    )


def _is_chief_peak(evaluate: Evaluate, basin: Basin, ends: Pool, has_search: bool) -> bool:
    """Whether the climbs, carried on in the basin's coordinates, mostly arrive at its peak.

    A search can add a few other modes. If the climbs find many, yet more have gone unseen.
    """
    centre, root = as_float(basin.centre[:, None]), as_float(basin.root)

    def whitened(z: jax.Array) -> Pool:
        points = evaluate(centre + root @ z)
        return Pool(z, points.logdensities, root.T @ points.scores)

    # The first climb, from the centre itself, finds the peak.
    offsets, size = np.hstack([centre, ends.columns[:, :-1]]) - centre, len(basin.rows)
    starts = whitened(np.linalg.solve(root[basin.rows], offsets[basin.rows]))
    last = climb(whitened, starts, starts.logdensities[0], 2 * _MAX_STEPS, _MEMORY).points
    is_home = np.sum((last.columns[:, 1:] - last.columns[:, :1]) ** 2, axis=0) < _HOME + size / 16
    is_high = last.logdensities[1:] > last.logdensities[0] - _RIVALRY - size / 2
    num_rivals = np.sum(is_high & ~is_home)
    return bool(is_home.sum() >= _MIN_ARRIVALS and num_rivals <= 2 * is_home.sum() * has_search)


def _climb(evaluate: Evaluate, draws: Pool, quantiles: np.ndarray, count: int) -> Pool:
    """Climb from the highest draws, in units of the prior's width."""
    units = as_float(np.ptp(quantiles, axis=0)[:, None])

    def in_units(points: Pool) -> Pool:
        return Pool(points.columns / units, points.logdensities, points.scores * units)

    starts = in_units(evaluate(draws.columns[:, np.argsort(-draws.logdensities)[:count]]))
    height = starts.logdensities[0] + len(units)
    ends = climb(
        lambda x: in_units(evaluate(units * x)), starts, height, _MAX_STEPS, _MEMORY
    ).points
    return Pool(ends.columns * units, ends.logdensities, ends.scores / units)
