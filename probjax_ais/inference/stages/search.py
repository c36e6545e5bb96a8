"""The search for modes that the rounds have missed, once they have found the rest."""

from typing import Any

import jax

from probjax_ais._jax import control
from probjax_ais._jax.arrays import as_float, xp
from probjax_ais.core.status import Status
from probjax_ais.inference.paths import Origin
from probjax_ais.inference.policy import Goal, Stage
from probjax_ais.inference.problem import Problem
from probjax_ais.inference.state import Estimation
from probjax_ais.population import weights
from probjax_ais.population.noise import Noise, fork
from probjax_ais.references import modes, search
from probjax_ais.references.pool import Pool
from probjax_ais.references.student import Gaussian

# In nats: how much worse the source must cover a point than any end of its own runs.
_MARGIN = 1.0
# As for runs from the prior, but up to four climbs may share a start.
_MIN_ARRIVALS = 32
# Of the budget that is left, for screening. The climbs take at most five times as much.
_SHARE_OF_BUDGET = 1 / 8


def is_due_in(problem: Problem, goal: Goal, state: Estimation) -> jax.Array:
    """Whether the last round has shown where the posterior is, and no search has settled it."""
    findings, runs = state.findings, state.runs
    assert findings.search is not None
    is_open = ~findings.search.is_settled & ~state.is_at(Stage.EXPLORE, Stage.DONE)
    is_sound = runs.weights.is_informative & (runs.health.status == Status.OK)
    is_affordable = _SHARE_OF_BUDGET * (goal.budget - state.spent) >= 2 * problem.num_particles
    return problem.has_likelihood & findings.has_gradient & is_open & is_sound & is_affordable


def look_for_modes(key: jax.Array, problem: Problem, goal: Goal, state: Estimation) -> Estimation:
    """Find the peaks if that is yet to be done, and add the missing modes to the reference."""
    problem, found, runs = state.findings.applied_to(problem), state.findings.search, state.runs
    source, width, layout = state.route.source, problem.num_particles, problem.layout
    assert found is not None and source.fitted is not None and runs.kept.pool is not None
    path = problem.path(source)

    def evaluate(columns: jax.Array) -> Pool:
        batch = problem.columns(columns, with_gradients=True)
        values, gradients = problem.model.evaluate(batch, problem.anchor, True)
        return Pool.of(columns, values[0] + values[1], gradients)

    def draw(index: jax.Array) -> jax.Array:
        return layout.to_columns(problem.prior.draw(Noise.of(fork(fork(key, 0), index), width)))

    def survey(columns: jax.Array) -> tuple[Pool, jax.Array]:
        values, gradients = path.evaluate(problem.columns(path.onto_turn(columns), True))
        reach = xp.maximum(xp.max(runs.kept.log_ratios), runs.weights.peak)
        return Pool.of(columns, values[0] + values[1], gradients), values[1] > reach + _MARGIN

    def find_peaks(_: Any) -> Any:
        height = xp.nanmax(runs.kept.pool.logdensities)  # type: ignore[union-attr]
        peaks, cost = search.find_peaks(evaluate, draw, known, height, width, num_batches)
        return found._replace(peaks=peaks, num_draws=as_float(num_batches) * width), cost

    left = (goal.budget - state.spent) // width
    wanted = search.batches_for(problem.model.profile.num_operations, width)
    num_batches = xp.minimum(_SHARE_OF_BUDGET * left, wanted).astype(xp.int32)
    known = _shape_of(as_float(layout.to_columns(runs.draws[0])), runs.weights.num_effective)
    found, cost = control.when(found.num_draws == 0, find_peaks, (found, xp.int32(0)))

    columns = path.onto_turn(found.peaks.columns)
    summits, is_missed = survey(columns)
    typical = weights.average(runs.kept.pool.logdensities, weights.relative(runs.kept.log_weights))
    log_masses = xp.where(is_missed, found.peaks.log_masses, -xp.inf)
    # Until the first pilot, the prior's mass is unknown, and no reference is there to add to.
    can_weigh = state.history.num_explorations > 0
    log_mass = state.log_evidence(goal) - goal.log_offsets[Origin.FITTED]
    peaks, room = search.Peaks(columns, log_masses), can_weigh * (left - cost - 1)
    cover = modes.cover(fork(key, 1), survey, peaks, known, log_mass, room)

    has_lead = xp.max(log_masses) > -xp.inf
    found = found._replace(
        is_settled=can_weigh | ~has_lead,
        has_news=xp.where(can_weigh, cover.modes.num_parts > 0, has_lead),
        has_arrived=xp.sum(summits.logdensities >= typical) >= _MIN_ARRIVALS,
        is_crowded=cover.is_crowded,
    )
    source = source._replace(fitted=source.fitted._replace(modes=cover.modes))
    return state._replace(
        route=state.route._replace(source=source),
        spent=state.spent + width * as_float(cost + 1 + cover.num_batches),
        findings=state.findings._replace(search=found),
    )


def _shape_of(draws: jax.Array, num_effective: jax.Array) -> Gaussian:
    """Repeated draws must not pass for evidence of a correlation."""
    is_used = xp.arange(draws.shape[1]) < xp.maximum(num_effective, 8)
    return Gaussian.of(draws, as_float(is_used), xp.ones(()))
