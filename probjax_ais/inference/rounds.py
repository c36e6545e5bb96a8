"""The loop of rounds: pilots that learn a route, trials that size it, and a fresh final round."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from probjax_ais.core.lanes import when
from probjax_ais.core.pytrees import select
from probjax_ais.core.status import Status
from probjax_ais.inference.bridge import Origin, Source, wrap
from probjax_ais.inference.measure import Route, Tally, measure
from probjax_ais.inference.problem import Problem
from probjax_ais.inference.strategy import Exploration, Goal, Phase, Progress, decide
from probjax_ais.inference.survey import survey
from probjax_ais.moves.batch import Columns
from probjax_ais.population import moments, weights
from probjax_ais.references.fitted import Fit, fit_reference
from probjax_ais.references.pool import Pool

_MAX_REFINEMENTS = 3
_MAX_ROUNDS = 200
_ROUGH_MISFIT = 0.2
_EXTRA_SCOUT_STEPS = 20
# What a step of AIS costs for each of its evaluations, beside a plain weight.
_COST_OF_ANNEALING = 3.0
_SHARE_OF_SCOUTS, _SHARE_OF_OLD_POOL = 0.25, 0.1


def begin(problem: Problem, route: Route, num_draws: int) -> Progress:
    """Return the state before the first round, which will probe `route`."""
    zero, infinity = jnp.zeros((), float), jnp.full((), jnp.inf, float)
    tally = Tally.empty(problem, num_draws)
    pool = Pool.blank(problem.layout.size, problem.pool_size) if problem.allows_references else None
    return Progress(
        index=jnp.int32(0),
        phase=jnp.int32(Phase.PROBE),
        route=route,
        num_batches=jnp.int32(2),
        tally=tally,
        spent=zero,
        status=jnp.int32(Status.OK),
        nan_share=zero,
        exploration=Exploration(zero, infinity, -infinity, tally.kept.loglikelihoods),
        pool=pool,
        pool_log_evidence=-infinity,
        may_fit=jnp.array(problem.allows_references),
        is_rough=jnp.array(False),
        refinements_left=jnp.int32(_MAX_REFINEMENTS),
        last_cost=infinity,
    )


def solve(
    key: jax.Array, problem: Problem, goal: Goal, first: Progress, pauses: ArrayLike
) -> Progress:
    """Play rounds until the goal is met, the budget is spent or something fails.

    If `pauses`, stop also before the first pilot.
    """

    def is_open(progress: Progress) -> jax.Array:
        is_paused = pauses & (progress.phase == Phase.EXPLORE)
        return (progress.phase != Phase.DONE) & ~is_paused & (progress.index < _MAX_ROUNDS)

    def play(progress: Progress) -> Progress:
        keys = jax.random.split(jax.random.fold_in(key, progress.index), 3)
        # Under vmap, a lane that has stopped must give the others no work to wait for.
        progress = progress._replace(
            phase=jnp.where(is_open(progress), progress.phase, jnp.int32(Phase.DONE))
        )

        def is_in(*phases: Phase) -> jax.Array:
            return jnp.isin(progress.phase, jnp.array(phases))

        surveys = is_in(Phase.EXPLORE, Phase.REFINE)
        budget = jnp.where(surveys, (goal.budget - progress.spent) / 2, 0)
        progress = when(surveys, lambda p: _survey(keys[0], problem, goal, budget, p), progress)
        if problem.allows_references:
            progress = when(is_in(Phase.FIT, Phase.REFINE), lambda p: _refit(problem, p), progress)
        progress = send(keys[1], problem, goal, progress)
        progress = when(is_in(Phase.EXPLORE), lambda p: _debrief(keys[2], p), progress)
        return decide(progress, problem, goal)._replace(index=progress.index + 1)

    return jax.lax.while_loop(is_open, play, first)


def send(key: jax.Array, problem: Problem, goal: Goal, progress: Progress) -> Progress:
    """Send as many of the round's batches as the budget allows."""
    cost = progress.route.cost(problem)
    count = jnp.minimum(progress.num_batches, (goal.budget - progress.spent) // cost)
    count = jnp.where(progress.phase == Phase.DONE, 0, count).astype(jnp.int32)
    tally = measure(key, problem, progress.route, count, len(progress.tally.draws[1]))
    spent = progress.spent + cost * tally.moments.count / problem.num_particles
    is_over = progress.phase == Phase.DONE
    tally, count = select(is_over, (progress.tally, progress.num_batches), (tally, count))
    nan_share = jnp.where(
        progress.route.source.origin == Origin.PRIOR, tally.health.nan_share, progress.nan_share
    )
    return progress._replace(tally=tally, num_batches=count, spent=spent, nan_share=nan_share)


def _survey(
    key: jax.Array, problem: Problem, goal: Goal, budget: jax.Array, progress: Progress
) -> Progress:
    """Learn a schedule for the route's source, from the draws that the last round weighed."""
    source, exploration, tally = progress.route.source, progress.exploration, progress.tally
    explores = progress.phase == Phase.EXPLORE
    effort = jnp.where(explores, 2 ** (exploration.effort / 3), 1)
    found = survey(key, problem, source, tally.kept.particles, effort, budget)
    # The draws that were kept have weight more often than draws do.
    num_kept = jnp.mean(weights.is_live(tally.kept.log_weights), dtype=float)
    log_evidence = found.population.log_evidence + goal.log_offsets[source.origin]
    log_evidence += jnp.log(tally.num_live / tally.moments.count / num_kept)

    pool = found.pool
    if pool is not None:
        # The old pool may hold a mode that this survey lost, unless it fell short itself.
        lead = progress.pool_log_evidence - log_evidence
        share = jnp.minimum(_SHARE_OF_OLD_POOL * jnp.exp(lead / 2), 0.5)
        pool = pool.blend(key, progress.pool, jnp.zeros_like(pool.logdensities), share)
    schedule = found.schedule
    scouts = jnp.ceil(2 ** (exploration.effort * 2 / 3)).astype(jnp.int32)
    move_cost = schedule.cost(jnp.int32(100), problem.move_cost) / 100
    affordable = budget / (2 * scouts * problem.num_particles * move_cost)
    num_steps = jnp.minimum(
        jnp.where(
            explores, found.num_moves + effort * _EXTRA_SCOUT_STEPS, 2 * schedule.length**2 + 2
        ),
        affordable,
    )
    explored = exploration._replace(
        effort=exploration.effort + 1,
        length=schedule.length,
        log_floor=jnp.maximum(exploration.log_floor, log_evidence - 2 - schedule.length / 2),
    )
    surveyed = progress._replace(
        route=Route(source, schedule, jnp.maximum(num_steps, 1).astype(jnp.int32)),
        num_batches=jnp.where(explores, scouts, 1),
        exploration=select(explores, explored, exploration),
        pool=pool,
        pool_log_evidence=jnp.maximum(log_evidence, progress.pool_log_evidence),
        refinements_left=jnp.where(explores, _MAX_REFINEMENTS, progress.refinements_left - 1),
        last_cost=jnp.full((), jnp.inf, float),
    )
    # Short of budget, the route that there is gets the rest of it.
    is_short = found.status == Status.STEP_CAP
    halted = progress._replace(
        phase=jnp.where(is_short, Phase.FINAL, Phase.DONE).astype(jnp.int32),
        num_batches=jnp.int32(2**30),
        status=jnp.where(is_short, Status.OK, found.status).astype(jnp.int32),
        tally=tally._replace(
            health=tally.health._replace(offender=found.population.ledger.offender)
        ),
    )
    progress = select(found.status == Status.OK, surveyed, halted)
    return progress._replace(spent=progress.spent + found.num_evaluations)


def _debrief(key: jax.Array, progress: Progress) -> Progress:
    """Note what the scouts found. Resampling may have cost the survey a mode that they reach."""
    scouts, sums, exploration = progress.tally.kept, progress.tally.moments, progress.exploration
    # An unbiased estimate is a thousand times too high at most once in a thousand.
    log_floor = sums.log_mean + jnp.log(jnp.maximum(1 - 5 * sums.stderr, 1e-3))
    exploration = exploration._replace(
        log_floor=jnp.fmax(exploration.log_floor, log_floor),
        arrivals=jnp.maximum(exploration.arrivals, scouts.loglikelihoods),
    )
    if progress.pool is None or scouts.pool is None:
        return progress._replace(exploration=exploration)

    heights, theirs = progress.pool.logdensities, scouts.pool.logdensities
    # So short a schedule gives weights that are mostly noise, and leaves many runs stranded.
    log_weights = (scouts.log_weights - weights.peak(scouts.log_weights)) / 4
    log_weights = jnp.where(theirs > jnp.max(heights), 1, log_weights)
    has_arrived = weights.is_live(scouts.log_weights) & (
        theirs > jnp.mean(heights) - 3 * jnp.std(heights) - 2
    )
    log_weights = jnp.where(has_arrived, log_weights, -jnp.inf)
    worth = jnp.nan_to_num(moments.num_effective(weights.relative(log_weights)))
    share = jnp.minimum(4 * worth / len(heights), _SHARE_OF_SCOUTS)
    pool = progress.pool.blend(key, scouts.pool, log_weights, share)
    return progress._replace(exploration=exploration, pool=pool)


def _refit(problem: Problem, progress: Progress) -> Progress:
    """Fit a reference to the pool, and choose between it, the one before and the prior."""
    route, pool = progress.route, progress.pool
    assert pool is not None
    centred, middles = _open_circles(problem, pool)
    new = fit_reference(centred)
    adopted = Route(
        Source(jnp.int32(Origin.FITTED), new.reference, middles), route.schedule, jnp.int32(0)
    )

    bridge = problem.path(route.source)
    columns = bridge.onto_turn(pool.columns).astype(problem.layout.dtype)
    (values,) = bridge.evaluate_source(
        Columns(columns, problem.layout, False, problem.batch_size)
    ).values
    is_first = progress.phase == Phase.FIT
    is_better = is_first | (new.beats(Fit.of(None, pool, values)) & (progress.refinements_left > 0))
    is_usable = jnp.isfinite(new.loss)

    sums = progress.tally.moments
    annealing_cost = _COST_OF_ANNEALING * route.cost(problem) / problem.num_particles
    stays_plain = sums.is_trusted & (sums.variance < annealing_cost)
    kept = route._replace(num_steps=jnp.where(stays_plain, 0, route.num_steps))
    prior_wins = jnp.where(
        is_first,
        ~is_usable,
        ~is_better & ~stays_plain & (route.schedule.length > progress.exploration.length),
    )
    adopts = is_better & is_usable
    route = select(adopts, adopted, kept)
    origin = jnp.where(prior_wins, Origin.PRIOR, route.source.origin).astype(jnp.int32)
    num_steps = jnp.where(prior_wins, 0, route.num_steps)
    return progress._replace(
        phase=jnp.where(prior_wins, Phase.PROBE, Phase.TRIAL).astype(jnp.int32),
        route=Route(route.source._replace(origin=origin), route.schedule, num_steps),
        num_batches=jnp.where(num_steps == 0, 2, 1).astype(jnp.int32),
        may_fit=~prior_wins,
        is_rough=is_first & (new.misfit > _ROUGH_MISFIT) & problem.has_likelihood,
        refinements_left=jnp.where(adopts, progress.refinements_left, 0),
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
