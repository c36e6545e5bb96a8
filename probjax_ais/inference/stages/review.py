"""The end of a round: noting what its runs have shown, and asking the policy for the next."""

import jax

from probjax_ais._jax.arrays import as_float, xp
from probjax_ais._jax.control import select, when
from probjax_ais.core.status import Status
from probjax_ais.inference import policy
from probjax_ais.inference.paths import Origin
from probjax_ais.inference.penalty import Penalty
from probjax_ais.inference.policy import Goal, Order, Outcome, Stage
from probjax_ais.inference.problem import Problem
from probjax_ais.inference.state import Estimation
from probjax_ais.population import moments, weights

# The most places in the pool that independent runs from the prior may take.
_SHARE_OF_PRIOR_RUNS = 0.25


def note_findings(problem: Problem, goal: Goal, state: Estimation) -> Estimation:
    """Raise the floor under log Z, and bring the coverage check up to date."""
    source, findings, runs = state.route.source, state.findings, state.runs
    from_prior = source.origin == Origin.PRIOR
    # However heavy its tails, an unbiased estimate is 1e4 times too high at most once in 1e4.
    shortfall = xp.maximum(1 - 5 * runs.weights.stderr - goal.tolerance, 1e-4)
    # Hurried runs reach only the modes that are easy to enter.
    count = from_prior & ~(state.is_at(Stage.EXPLORE) & findings.is_hurried)
    prior_runs = findings.prior_runs.admit(runs.kept, count)
    if problem.allows_references:
        is_due = state.needs_coverage & ~state.is_at(Stage.DONE)
        prior_runs = when(is_due, lambda old: old.compared_with(problem, source), prior_runs)
    search = findings.search._replace(has_news=findings.search.has_news & state.is_at(Stage.DONE))
    lowest = xp.min(runs.kept.loglikelihoods)
    findings = findings._replace(
        prior_runs=prior_runs,
        search=search,
        log_floor=xp.fmax(findings.log_floor, state.log_evidence(goal) + xp.log(shortfall)),
        nan_share=xp.where(from_prior, runs.health.nan_share, findings.nan_share),
        lowest_loglikelihood=xp.minimum(findings.lowest_loglikelihood, lowest),
    )
    return state._replace(findings=findings)


def measure_rounding(problem: Problem, is_wanted: jax.Array, state: Estimation) -> Estimation:
    """Find out how far rounding moves the log posterior at the last round's draws."""

    def measure(_: jax.Array) -> jax.Array:
        draws, loglikelihoods = state.runs.draws
        error = problem.model.rounding_error(draws, loglikelihoods)
        error = xp.maximum(error, problem.model.unresolved_mass(draws, len(loglikelihoods)))
        # The weights are rounded too.
        return xp.maximum(
            error, xp.finfo(error.dtype).eps / 2 * xp.abs(state.runs.weights.log_mean)
        )

    is_due = is_wanted & problem.has_likelihood & (state.runs.weights.total > 0)
    rounding = when(is_due, measure, state.findings.rounding)
    spent = state.spent + problem.model.profile.width * as_float(is_due)
    return state._replace(spent=spent, findings=state.findings._replace(rounding=rounding))


def has_new_penalty(problem: Problem, state: Estimation) -> jax.Array:
    """Whether the first round has met a huge finite number that stands for zero."""
    is_first = (state.history.num_rounds == 0) & state.is_at(Stage.PROBE) & problem.has_likelihood
    is_sound = state.runs.health.status == Status.OK
    return is_first & is_sound & (Penalty.of(state.runs.kept.loglikelihoods).floor > -xp.inf)


def heed_penalty(is_new: jax.Array, state: Estimation) -> Estimation:
    """Start again under a new floor, or without one that has left nothing."""
    is_empty = state.is_at(Stage.DONE) & (state.runs.weights.total == 0)
    lifts = is_empty & state.findings.penalty.is_tentative & (state.runs.health.status == Status.OK)
    penalty = select(is_new, Penalty.of(state.runs.kept.loglikelihoods), Penalty.none())
    again = state._replace(
        stage=xp.int32(Stage.PROBE),
        num_batches=xp.int32(2),
        findings=state.findings._replace(penalty=penalty),
        history=state.history._replace(num_rounds=state.history.num_rounds + 1),
    )
    return select(is_new | lifts, again, state)


def pool_prior_runs(key: jax.Array, state: Estimation) -> Estimation:
    """Add runs from the prior to the pool. Resampling may have cost the pilot a mode of theirs."""
    ends, findings = state.runs.kept, state.findings
    assert findings.pool is not None and ends.pool is not None
    ours, theirs = findings.pool.logdensities, ends.pool.logdensities
    # So short a schedule gives weights that are mostly noise, and leaves many runs stranded.
    log_weights = (ends.log_weights - weights.peak(ends.log_weights)) / 4
    log_weights = xp.where(theirs > xp.max(ours), 1, log_weights)
    has_arrived = theirs > xp.mean(ours) - 3 * xp.std(ours) - 2
    log_weights = xp.where(has_arrived & weights.is_live(ends.log_weights), log_weights, -xp.inf)
    worth = xp.nan_to_num(moments.num_effective(weights.relative(log_weights)))
    share = xp.minimum(4 * worth / len(ours), _SHARE_OF_PRIOR_RUNS)
    pool = findings.pool.blend(key, ends.pool, log_weights, share)
    return state._replace(findings=findings._replace(pool=pool))


def order_next_round(problem: Problem, goal: Goal, state: Estimation) -> Estimation:
    """Set the stage, route and size of the next round."""
    route, runs = state.route, state.runs
    left_over = xp.sqrt(xp.maximum(goal.tolerance**2 - state.findings.rounding**2, 0))
    outcome = Outcome(
        order=Order(state.stage, route.source.origin, route.num_steps, state.num_batches),
        weights=runs.weights,
        num_live=runs.num_live,
        spent=state.spent,
        verdict=state.verdict(goal),
        has_failed=runs.health.status != Status.OK,
        is_doubted=state.doubt(goal) != Status.OK,
        may_repair=state.needs_coverage,
        lacks_pilot=state.lacks_pilot,
        has_uncovered=xp.any(state.findings.prior_runs.uncovered(runs)),
        lacks_modes=state.lacks_modes,
        has_nan=(state.findings.nan_share > 0) & xp.logical_not(problem.reject_nan),
        has_likelihood=problem.has_likelihood,
        has_own_reference=problem.own is not None,
        num_particles=problem.num_particles,
        num_coordinates=problem.layout.size,
    )
    order, history = policy.decide(
        outcome,
        state.history,
        goal._replace(tolerance=left_over),
        lambda steps: route._replace(num_steps=steps).cost(problem),
    )
    stage, origin, num_steps, num_batches = map(xp.asarray, order)
    route = route._replace(source=route.source._replace(origin=origin), num_steps=num_steps)
    return state._replace(stage=stage, route=route, num_batches=num_batches, history=history)
