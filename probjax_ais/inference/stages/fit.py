"""Fitting a reference to the pool, and choosing the source to go on from."""

import jax

from probjax_ais._jax.arrays import is_host, xp
from probjax_ais._jax.control import select
from probjax_ais.densities.unconstrained import wrap
from probjax_ais.inference.paths import Origin, Source
from probjax_ais.inference.policy import Stage
from probjax_ais.inference.problem import Problem
from probjax_ais.inference.route import Route
from probjax_ais.inference.state import Estimation
from probjax_ais.references.fitted import conditional_of, with_conditional
from probjax_ais.references.fitting import Fit, fit_reference
from probjax_ais.references.mixture import Mixture
from probjax_ais.references.pool import Pool

# What AIS costs for each of its evaluations, beside a plain weight.
_COST_OF_ANNEALING = 3.0
# A pilot that falls short of the posterior's tails looks easier than it is.
_HANDICAP_OF_PRIOR = 2.0


def learn_reference(problem: Problem, state: Estimation) -> Estimation:
    """Fit a reference to the pool, and choose between it, the one before and the prior."""
    route, history, pool = state.route, state.history, state.findings.pool
    is_first, repairs = state.is_at(Stage.FIT), state.is_at(Stage.REPAIR)
    assert pool is not None
    opened, middles = _open_circles(problem, pool)
    old = Fit.of(None, pool, problem.source_at(route.source, pool))
    may_replace = (history.refinements_left > 0) | (history.min_steps > 0)
    is_futile = is_host() and not (is_first | repairs | may_replace)
    new = old._replace(reference=route.source.fitted) if is_futile else fit_reference(opened)
    adopts = xp.isfinite(new.loss) & (is_first | repairs | (new.replaces(old) & may_replace))
    reference = new.reference.with_modes(_modes_around(problem, route.source, middles))
    if not is_host():
        reference = with_conditional(reference, conditional_of(route.source.fitted))
    source = select(adopts, Source(xp.int32(Origin.FITTED), reference, middles), route.source)

    plain = state.runs.weights
    annealing_cost = _COST_OF_ANNEALING * route.cost(problem) / problem.num_particles
    stays_plain = plain.is_trusted & (plain.variance < annealing_cost)
    is_harder = route.schedule.length > _HANDICAP_OF_PRIOR * state.findings.prior_length
    prior_wins = ~adopts & ~repairs & (is_first | (~stays_plain & is_harder & ~reference.has_modes))
    origin = xp.where(prior_wins, xp.int32(Origin.PRIOR), source.origin)
    is_plain = (adopts | stays_plain | prior_wins) & ~repairs
    return state._replace(
        stage=xp.where(prior_wins, Stage.PROBE, Stage.TRIAL).astype(xp.int32),
        route=Route(source._replace(origin=origin), route.schedule, route.num_steps * ~is_plain),
        num_batches=xp.where(is_plain | repairs, 2, 1).astype(xp.int32),
        history=history._replace(
            first_misfit=xp.where(is_first, new.misfit, -xp.inf),
            refinements_left=(adopts & ~repairs) * history.refinements_left,
            repairs_left=history.repairs_left - repairs,
            prefers_prior=prior_wins,
        ),
    )


def _modes_around(problem: Problem, source: Source, middles: jax.Array) -> Mixture | None:
    """Return the modes that the search has added, on the turn of each circle about `middles`."""
    assert source.fitted is not None
    modes, circles = source.fitted.modes, problem.prior.circles(problem.layout)
    if modes is None or circles is None:
        return modes
    means = wrap(modes.parts.mean.T, middles, circles[1]).T
    return modes._replace(parts=modes.parts._replace(mean=means))


def _open_circles(problem: Problem, pool: Pool) -> tuple[Pool, jax.Array]:
    """Cut each circle opposite the pool's mean direction; also return those directions."""
    circles = problem.prior.circles(problem.layout)
    if circles is None:
        return pool, xp.zeros_like(pool.columns[:, 0])
    periods = circles[1]
    angles = 2 * xp.pi * pool.columns / periods[:, None]
    turns = xp.arctan2(xp.sin(angles).sum(axis=1), xp.cos(angles).sum(axis=1)) / (2 * xp.pi)
    middles = xp.where(xp.isfinite(periods), turns * periods, 0)
    return pool._replace(columns=wrap(pool.columns, middles, periods)), middles
