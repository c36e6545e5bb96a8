"""The checkpoints of `infer`: between the driver's state and what docs/formats.md promises.

No other file knows both. When the state changes, rewrite `_learned` and `_journey_from`, and
raise `_LAYOUT`.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from probjax_ais.core import placement
from probjax_ais.core.bar import Style
from probjax_ais.core.pacing import Saving, pace, refuse_trace
from probjax_ais.core.pytrees import PyTree, select
from probjax_ais.core.status import Status
from probjax_ais.inference import masses, procedure
from probjax_ais.inference.bridge import Origin
from probjax_ais.inference.conclusion import in_users_terms
from probjax_ais.inference.measure import Route
from probjax_ais.inference.procedure import Brief, Journey
from probjax_ais.inference.progress import Phase, Progress
from probjax_ais.inference.result import Inference
from probjax_ais.io import codec, leaves
from probjax_ais.io.checkpoints import Checkpoints, Probe
from probjax_ais.moves.trials import TRIAL_TEMPERATURE, try_untuned_moves
from probjax_ais.population.particles import take

# Stamps the exact carry. Raise it whenever a leaf of `Journey` changes its place or its meaning.
_LAYOUT = 1
_NUM_POINTS = 7
# A user's pytrees are stored as their leaves, since the call that resumes knows their structure.
_PARTICLES = "particles", "offender", "prior_draws"
_AS_LEAVES = {"move_params": leaves.by_name, **dict.fromkeys(_PARTICLES, leaves.in_order)}


def infer_with_checkpoints(
    checkpoints: Checkpoints, brief: Brief, fresh: Journey, style: Style | None
) -> Inference:
    """Return the stored result, or go on from what is stored, or start from `fresh`."""
    refuse_trace((brief, fresh))
    at_place = partial(placement.compile_at, brief.place)

    def save(journey: Journey) -> None:
        points, learned = at_place(_points_and_learned, journey)
        contents = {"points": leaves.in_order(points), "learned": learned}
        if journey.job == procedure._END:
            contents["result"] = procedure.conclude(brief, journey)
        else:
            contents["exact"] = {"layout": _LAYOUT, "leaves": leaves.in_order(journey)}
        tree, arrays = codec.encode(contents, _AS_LEAVES)
        checkpoints.write({"tree": tree}, arrays, at_place(_probe, brief, points))

    with checkpoints.opened() as record:
        journey = fresh
        if record is not None:
            stored = _read(checkpoints, record, brief, fresh)
            result, has_more = stored.get("result"), record["limit"] < checkpoints.call.limit
            if result is not None and not (has_more and _can_improve(brief, result)):
                return result
            journey = _exact_journey(stored.get("exact"), fresh) or at_place(
                _journey_from, brief, fresh, stored["learned"]
            )
        journey = pace(procedure.advance, brief, journey, style, Saving(checkpoints.is_due, save))
    return procedure.conclude(brief, journey)


def _read(
    checkpoints: Checkpoints, record: dict[str, Any], brief: Brief, fresh: Journey
) -> dict[str, Any]:
    """Return the contents of a checkpoint of this problem, with the user's pytrees rebuilt."""
    arrays, blank = checkpoints.read_arrays(record), fresh.current
    trees = codec.entries_of(record["tree"])

    def decode(name: str, **templates: PyTree) -> Any:
        templates["move_params"] = blank.route.schedule.params
        converters = {field: partial(leaves.fill, like) for field, like in templates.items()}
        return codec.decode(trees.get(name), arrays, converters)

    points, _ = jax.eval_shape(
        partial(placement.compile_at, brief.place, _points_and_learned), fresh
    )
    if list(map(leaves.type_of, decode("points"))) != list(
        map(leaves.type_of, leaves.in_order(points))
    ):
        raise checkpoints.refusal("it differs in the shapes or dtypes of its particles")
    points = leaves.fill(points, decode("points"))
    checkpoints.check(record, placement.compile_at(brief.place, _probe, brief, points))

    result = None
    if trees.get("result"):
        shapes = jax.eval_shape(partial(procedure.conclude, brief, fresh))
        templates = shapes.particles, shapes.offender, shapes.traits.prior_draws
        result = decode("result", **dict(zip(_PARTICLES, templates, strict=True)))
        result = placement.spread(brief.place, jax.tree.map(jnp.asarray, result))
    elif trees.get("unconstrained_result"):
        tally = blank.tally
        free = decode(
            "unconstrained_result", particles=tally.draws[0], offender=tally.health.offender
        )
        result = placement.compile_at(brief.place, in_users_terms, brief.setup, free)
    return {"result": result, "learned": decode("learned"), "exact": decode("exact")}


def _can_improve(brief: Brief, result: Inference) -> bool:
    """Whether the result fell short, and the budget now pays for a larger round than its last."""
    assert result.plan is not None
    last = result.plan.posterior
    cost = placement.compile_at(brief.place, Route.cost, last.route, brief.setup.problem)
    is_accurate = result.status == Status.OK and result.log_evidence_stderr <= brief.goal.tolerance
    is_affordable = brief.goal.budget - result.num_evaluations > (last.num_batches + 2) * cost
    return brief.plan is None and not is_accurate and bool(is_affordable)


def _probe(brief: Brief, points: PyTree) -> Probe:
    problem = brief.setup.problem
    target = problem.posterior.at(jnp.asarray(TRIAL_TEMPERATURE), problem.anchor)
    return Probe(problem.probe(points), try_untuned_moves(problem.move, target, points))


def _exact_journey(exact: dict[str, Any] | None, fresh: Journey) -> Journey | None:
    """Return the stored carry, if it has this release's layout."""
    if exact is None or exact["layout"] != _LAYOUT:
        return None
    templates = [leaf.value for leaf in leaves.find(fresh)]
    if list(map(leaves.type_of, templates)) != list(map(leaves.type_of, exact["leaves"])):
        return None
    return leaves.fill(fresh, map(leaves.like, templates, exact["leaves"]))


def _points_and_learned(journey: Journey) -> tuple[PyTree, dict[str, Any]]:
    _, job, posterior, waiting = journey
    if waiting is not None:
        posterior = select(
            (job == procedure._PRIOR_MASS) | (job == procedure._END), waiting, posterior
        )
    return _points(posterior), _learned(posterior)


def _points(progress: Progress) -> PyTree:
    kept = progress.tally.kept
    return take(kept.particles, np.linspace(0, len(kept.log_weights) - 1, _NUM_POINTS).astype(int))


def _learned(progress: Progress) -> dict[str, Any]:
    """Return what outlives any change of the stages. A round that is under way is not in it."""
    findings = progress.findings
    return {
        "num_evaluations": progress.spent,
        "num_rounds": progress.num_rounds,
        "num_pilots": findings.effort,
        "proposal": progress.route,
        "pool": findings.pool,
        "pool_log_evidence": findings.pool_log_evidence,
        "prior_path_length": findings.prior_length,
        "prior_run_ends": findings.witnesses.pool,
        "prior_run_loglikelihoods": findings.witnesses.loglikelihoods,
        "log_evidence_lower_bound": findings.log_floor,
        "nan_share": progress.nan_share,
    }


def _journey_from(brief: Brief, fresh: Journey, learned: dict[str, Any]) -> Journey:
    """Go on from `learned`. The masses are measured again, and a replay starts again."""
    if brief.plan is not None:
        return fresh
    problem, first, route = brief.setup.problem, fresh.current, learned["proposal"]
    from_prior, has_explored = route.source.origin == Origin.PRIOR, learned["num_pilots"] > 0
    is_fitted = route.source.origin == Origin.FITTED
    if problem.allows_references:  # A schedule from the prior is only a way to a reference.
        route = route._replace(num_steps=route.num_steps * ~from_prior)
    fits = from_prior & has_explored & (problem.allows_references and problem.own is None)
    phase = jnp.select(
        [fits, is_fitted | (route.num_steps > 0)], [Phase.FIT, Phase.TRIAL], Phase.PROBE
    )
    findings = first.findings._replace(
        effort=learned["num_pilots"],
        pool=learned["pool"],
        pool_log_evidence=learned["pool_log_evidence"],
        prior_length=learned["prior_path_length"],
        witnesses=first.findings.witnesses._replace(
            pool=learned["prior_run_ends"], loglikelihoods=learned["prior_run_loglikelihoods"]
        ),
        log_floor=learned["log_evidence_lower_bound"],
        first_misfit=jnp.where(is_fitted, 0, -jnp.inf),  # It may never have been refined.
    )
    posterior = first._replace(
        phase=jnp.where(first.status == Status.OK, phase, first.phase),
        route=route,
        num_rounds=learned["num_rounds"] + 1,  # No key that a pilot has seen is used again.
        spent=learned["num_evaluations"],
        nan_share=learned["nan_share"],
        findings=findings,
    )
    journey = fresh._replace(current=posterior)
    if problem.allows_references:
        mass = masses.begin_with_draws(problem, brief.setup.prior.draws, first)
        mass_first = Journey(fresh.own, jnp.int32(procedure._PRIOR_MASS), mass, posterior)
        journey = select(has_explored | ~from_prior, mass_first, journey)
    return jax.tree.map(lambda new, old: jnp.asarray(new, old.dtype), journey, fresh)
