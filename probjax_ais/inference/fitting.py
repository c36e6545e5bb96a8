"""Fitting a reference to the pool, and choosing the source to go on from."""

import jax
import jax.numpy as jnp

from probjax_ais._jax.control import select
from probjax_ais.inference.bridge import Origin, Source
from probjax_ais.inference.measure import Route
from probjax_ais.inference.model import wrap
from probjax_ais.inference.problem import Problem
from probjax_ais.inference.progress import Phase, Progress
from probjax_ais.references.fitted import Fit, fit_reference
from probjax_ais.references.pool import Pool

# What AIS costs for each of its evaluations, beside a plain weight.
_COST_OF_ANNEALING = 3.0
# A survey that falls short of the posterior's tails looks easier than it is.
_HANDICAP_OF_PRIOR = 2.0


def learn_reference(problem: Problem, progress: Progress) -> Progress:
    """Fit a reference to the pool, and choose between it, the one before and the prior."""
    route, findings, is_first = progress.route, progress.findings, progress.phase == Phase.FIT
    pool, repairs = findings.pool, progress.phase == Phase.REPAIR
    assert pool is not None
    opened, middles = _open_circles(problem, pool)
    new, old = fit_reference(opened), Fit.of(None, pool, problem.source_at(route.source, pool))
    may_replace = (findings.refinements_left > 0) | (findings.min_steps > 0)
    adopts = jnp.isfinite(new.loss) & (is_first | repairs | (new.replaces(old) & may_replace))
    source = select(adopts, Source(jnp.int32(Origin.FITTED), new.reference, middles), route.source)

    plain = progress.tally.moments
    annealing_cost = _COST_OF_ANNEALING * route.cost(problem) / problem.num_particles
    stays_plain = plain.is_trusted & (plain.variance < annealing_cost)
    is_harder = route.schedule.length > _HANDICAP_OF_PRIOR * findings.prior_length
    prior_wins = ~adopts & ~repairs & (is_first | (~stays_plain & is_harder))
    origin = jnp.where(prior_wins, jnp.int32(Origin.PRIOR), source.origin)
    is_plain = (adopts | stays_plain | prior_wins) & ~repairs
    return progress._replace(
        phase=jnp.where(prior_wins, Phase.PROBE, Phase.TRIAL).astype(jnp.int32),
        route=Route(source._replace(origin=origin), route.schedule, route.num_steps * ~is_plain),
        num_batches=jnp.where(is_plain | repairs, 2, 1).astype(jnp.int32),
        findings=findings._replace(
            first_misfit=jnp.where(is_first, new.misfit, -jnp.inf),
            refinements_left=(adopts & ~repairs) * findings.refinements_left,
            repairs_left=findings.repairs_left - repairs,
            prefers_prior=prior_wins,
        ),
    )


def _open_circles(problem: Problem, pool: Pool) -> tuple[Pool, jax.Array]:
    """Cut each circle opposite the pool's mean direction; also return those directions."""
    circles = problem.prior.circles(problem.layout)
    if circles is None:
        return pool, jnp.zeros_like(pool.columns[:, 0])
    periods = circles[1]
    angles = 2 * jnp.pi * pool.columns / periods[:, None]
    turns = jnp.arctan2(jnp.sin(angles).sum(axis=1), jnp.cos(angles).sum(axis=1)) / (2 * jnp.pi)
    middles = jnp.where(jnp.isfinite(periods), turns * periods, 0)
    return pool._replace(columns=wrap(pool.columns, middles, periods)), middles
