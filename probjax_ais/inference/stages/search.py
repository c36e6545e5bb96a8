"""The search for modes that the rounds have missed, once they have found the rest."""

from functools import partial

import jax

from probjax_ais._jax import control
from probjax_ais._jax.arrays import as_float, xp
from probjax_ais.core.status import Status
from probjax_ais.inference.paths import Origin
from probjax_ais.inference.penalty import above
from probjax_ais.inference.policy import Goal, Stage
from probjax_ais.inference.problem import Problem
from probjax_ais.inference.state import Estimation, Search
from probjax_ais.population import weights
from probjax_ais.references.pool import Pool
from probjax_ais.references.search import Known, Target, effort_for, find_modes
from probjax_ais.references.student import Gaussian

# Of the budget that is left, for screening. The search as a whole takes at most 7 times as much.
_SHARE_OF_BUDGET = 1 / 8
# As for runs from the prior, but up to four climbs may share a start.
_MIN_ARRIVALS = 32
_MANY_MODES = 5


def is_due_in(problem: Problem, goal: Goal, state: Estimation) -> jax.Array:
    """Whether the last round has shown where the posterior is, and there has been no search."""
    findings, runs = state.findings, state.runs
    is_open = (findings.search.num_draws == 0) & ~state.is_at(Stage.EXPLORE, Stage.DONE)
    # Beside a source that is still poor, any peak would pass for a new mode.
    is_fitted = state.route.source.origin == Origin.FITTED
    is_sound = xp.where(is_fitted, runs.weights.is_informative, runs.weights.is_trusted)
    is_sound &= (runs.health.status == Status.OK) & ~state.has_lost_precision(goal)
    group = _effort(problem, state)[1]
    least = max(group, 2) * problem.num_particles
    is_affordable = _SHARE_OF_BUDGET * (goal.budget - state.spent) >= least
    return is_open & is_sound & is_affordable & findings.has_gradient & problem.has_likelihood


def look_for_modes(key: jax.Array, problem: Problem, goal: Goal, state: Estimation) -> Estimation:
    """Add to the reference each mode that the last round's runs could not reach."""
    problem, source, runs = state.findings.applied_to(problem), state.route.source, state.runs
    path, width, layout = problem.path(source), problem.num_particles, problem.layout
    assert source.fitted is not None

    def compare(columns: jax.Array) -> tuple[Pool, jax.Array]:
        """Not by the path's own terms, whose sum cancels where the source is all but zero."""
        batch = problem.columns(path.onto_turn(columns), with_gradients=True)
        (logpriors, terms), gradients = problem.model.evaluate(batch, problem.anchor, True)
        loglikelihoods = above(problem.floor, terms)
        points = Pool.of(batch.matrix, logpriors + loglikelihoods, gradients)
        return points, control.cond(
            source.origin == Origin.PRIOR,
            lambda: loglikelihoods,
            lambda: points.logdensities - path.evaluate_source(batch).values[0],
        )

    def draw(key: jax.Array, count: int) -> jax.Array:
        return layout.to_columns(problem.prior.unconstrain(problem.sample_prior(key, count)))

    share = _SHARE_OF_BUDGET * (goal.budget - state.spent) // width
    wanted, group = _effort(problem, state)
    num_batches = xp.minimum(share // group * group, wanted).astype(xp.int32)
    # Where climbs stand in for a pilot they must go all the way, so a dear model gets fewer.
    num_climbs = problem.model.profile.width if state.lacks_pilot else width
    hurried = partial(problem.evaluate, is_hurried=True)
    target = Target(hurried, compare, draw, width, group, num_climbs)
    known = _known(problem, goal, state)
    found = find_modes(key, target, known, num_batches, max_batches=7 * share)

    assert runs.kept.pool is not None
    typical = weights.average(runs.kept.pool.logdensities, weights.relative(runs.kept.log_weights))
    has_arrived = xp.sum(found.heights >= typical) >= _MIN_ARRIVALS
    if state.lacks_pilot:  # So many modes call for one.
        has_arrived = found.modes.num_parts < _MANY_MODES
    search = Search(
        num_draws=as_float(num_batches) * width,
        has_news=found.modes.num_parts > 0,
        has_arrived=has_arrived & ~found.is_crowded,
        is_crowded=found.is_crowded,
    )
    source = source._replace(fitted=source.fitted._replace(modes=found.modes))
    return state._replace(
        route=state.route._replace(source=source),
        spent=state.spent + width * as_float(found.num_batches),
        findings=state.findings._replace(search=search),
    )


def _effort(problem: Problem, state: Estimation) -> tuple[int, int]:
    """After an ascent so little else is left that drawing and whitening the points count too."""
    size, num_operations = problem.layout.size, problem.model.profile.num_operations
    own = size**2 // 2 if state.lacks_pilot else 0
    return effort_for(num_operations + own, problem.num_particles)


def _known(problem: Problem, goal: Goal, state: Estimation) -> Known:
    runs, ends = state.runs, state.runs.kept
    assert ends.pool is not None
    draws = as_float(problem.layout.to_columns(runs.draws[0]))
    # Repeated draws must not pass for evidence of a correlation.
    is_used = xp.arange(draws.shape[1]) < xp.maximum(runs.weights.num_effective, 8)
    shape = Gaussian.of(draws, as_float(is_used), xp.ones(()))
    log_mass = state.log_evidence(goal) - goal.log_offsets[Origin.FITTED]
    # Before the first pilot the prior's constant is unknown, and too low a guess is the safer.
    guess = ends.pool.log_mass(shape.logdensities(ends.pool.columns), ends.log_weights)
    shoulders = None
    if state.lacks_pilot:
        # No region whose likelihood is far below Z can hold much of Z.
        typical = weights.average(ends.pool.logdensities, weights.relative(ends.log_weights))
        depth = xp.mean(runs.draws[1]) - state.log_evidence(goal) + 4
        shoulders = typical - depth, typical - 2 * xp.std(runs.draws[1])
    return Known(
        shape=shape,
        shoulders=shoulders,
        height=xp.max(xp.where(weights.is_live(ends.log_weights), ends.pool.logdensities, -xp.inf)),
        log_mass=xp.where(state.history.num_explorations > 0, log_mass, xp.fmin(log_mass, guess)),
        reach=xp.maximum(xp.max(ends.log_ratios), runs.weights.peak),
    )
