"""The checkpoints of `infer`: between the driver's state and what docs/formats.md promises.

No other file knows both. When the state changes, rewrite `_points_and_learned` and
`_state_from`, and raise `_LAYOUT`.
"""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np

from probjax_ais._jax.arrays import as_float, xp
from probjax_ais._jax.control import select
from probjax_ais.core import placement
from probjax_ais.core.bar import Style
from probjax_ais.core.pacing import Saving
from probjax_ais.core.pytrees import PyTree
from probjax_ais.core.status import Status
from probjax_ais.inference import driver
from probjax_ais.inference.driver import Config, State, Task
from probjax_ais.inference.paths import Origin
from probjax_ais.inference.plan import Plan
from probjax_ais.inference.policy import Stage
from probjax_ais.inference.problem import Problem
from probjax_ais.inference.result import Inference
from probjax_ais.inference.stages import masses
from probjax_ais.inference.tuned_smc import has_usable_gradient
from probjax_ais.io import codec, leaves
from probjax_ais.io.checkpoints import Call, Checkpoints, Probe
from probjax_ais.io.store import Directory
from probjax_ais.moves.trials import TRIAL_TEMPERATURE, try_untuned_moves
from probjax_ais.population.particles import lift, lower, probe_densities, take
from probjax_ais.references.fitted import completed, conditional_of, with_conditional
from probjax_ais.tempering.samplers import ais

# Stamps the exact state. Raise it whenever a leaf of `State` changes its place or its meaning.
_LAYOUT = 3
_NUM_POINTS = 7
# A user's pytrees are stored as their leaves, since the call that resumes knows their structure.
_PARTICLES = "particles", "offender", "prior_draws"
_AS_LEAVES = {"move_params": leaves.by_name, **dict.fromkeys(_PARTICLES, leaves.in_order)}


def infer_with_checkpoints(
    directory: Directory,
    seconds: float,
    arguments: dict[str, Any],
    budget: float,
    config: Config,
    fresh: State,
    begin: Callable[[jax.Array], tuple[Config, State]],
    style: Style | None,
) -> tuple[Inference, State]:
    """Return the stored result, or go on from what is stored, or start from `fresh`.

    `begin` gives another start, within the bounds that a stored run had found.
    """
    call = Call("infer", "max_evaluations", budget, lambda _: arguments)
    checkpoints = Checkpoints(directory, seconds, call)
    execute = partial(driver.execute, config.place)

    def save(state: State) -> None:
        points, learned = execute(_points_and_learned, state)
        contents: dict[str, Any] = {"points": leaves.in_order(points), "learned": learned}
        contents["bounds"] = config.bounds
        if state.task == Task.END:
            contents["result"] = execute(driver.conclude, config, state)
        else:
            contents["exact"] = {"layout": _LAYOUT, "leaves": leaves.in_order(state)}
        tree, arrays = codec.encode(contents, _AS_LEAVES)
        checkpoints.write({"tree": tree}, arrays, _probe_at(config, points))

    with checkpoints.opened() as record:
        state = fresh
        if record is not None:
            if config.bounds is not None:
                config, fresh = begin(_stored_bounds(checkpoints, record))
            stored = _read(checkpoints, record, config, fresh)
            result, has_more = stored["result"], record["limit"] < budget
            if result is not None and not (has_more and execute(_can_improve, config, result)):
                return result, fresh
            conditional = conditional_of(stored["learned"]["proposal"].source.fitted)
            fresh = fresh._replace(current=with_conditional(fresh.current, conditional))
            exact = _exact_state(stored["exact"], fresh)
            state = exact or execute(_state_from, config, fresh, stored["learned"])
        return driver.finish(config, state, style, Saving(checkpoints.is_due, save))


def _stored_bounds(checkpoints: Checkpoints, record: dict[str, Any]) -> Any:
    """Return the bounds that the stored run had found. Without any, it had looked for none."""
    tree = codec.entries_of(record["tree"]).get("bounds")
    return np.zeros(()) if tree is None else codec.decode(tree, checkpoints.read_arrays(record))


def _read(
    checkpoints: Checkpoints, record: dict[str, Any], config: Config, fresh: State
) -> dict[str, Any]:
    """Return the contents of a checkpoint of this problem, with the user's pytrees rebuilt."""
    arrays, blank = checkpoints.read_arrays(record), fresh.current
    trees, execute = codec.entries_of(record["tree"]), partial(driver.execute, config.place)

    def decode(name: str, **templates: PyTree) -> Any:
        templates["move_params"] = blank.route.schedule.params
        converters = {field: partial(leaves.fill, like) for field, like in templates.items()}
        return codec.decode(trees.get(name), arrays, converters)

    points = execute(_points_and_learned, fresh)[0]
    if _types(decode("points")) != _types(leaves.in_order(points)):
        raise checkpoints.refusal("it differs in the shapes or dtypes of its particles")
    checkpoints.check(record, _probe_at(config, leaves.fill(points, decode("points"))))

    result = None
    if trees.get("result"):
        like = execute(driver.conclude, config, fresh)
        templates = like.particles, like.offender, like.traits.prior_draws
        result = decode("result", **dict(zip(_PARTICLES, templates, strict=True)))
        result = placement.spread(config.place, result)
    elif trees.get("unconstrained_result"):
        draws, offender = blank.runs.draws[0], blank.runs.health.offender
        free = decode("unconstrained_result", particles=draws, offender=offender)
        result = placement.compile_at(config.place, _completed, config, free)
    return {"result": result, "learned": decode("learned"), "exact": decode("exact")}


def _completed(config: Config, free: Inference) -> Inference:
    """Add to a result from a checkpoint of format 1 what only the model can say."""
    assert isinstance(free.plan, Plan)
    problem, source = config.problem, config.problem.prior_source()
    draws = problem.sampler(ais, source).refresh(problem.draw(config.key, source))
    lacks_gradient = problem.using_gradient(has_usable_gradient(draws)).lacks_gradient
    plan = dataclasses.replace(free.plan, lacks_gradient=lacks_gradient)
    result = driver.in_users_terms(config, dataclasses.replace(free, plan=plan))
    return dataclasses.replace(result, traits=result.traits._replace(was_widened=None))


def _can_improve(config: Config, result: Inference) -> jax.Array:
    """Whether the result fell short, and the budget now pays for a larger round than its last."""
    assert isinstance(result.plan, Plan)
    last, goal = result.plan.posterior, config.goal
    is_accurate = (result.status == Status.OK) & (result.log_evidence_stderr <= goal.tolerance)
    cost = (last.num_batches + 2) * last.route.cost(config.problem)
    return ~is_accurate & (goal.budget - result.num_evaluations > cost) & (config.plan is None)


def _probe_at(config: Config, points: PyTree) -> Probe:
    return placement.compile_at(config.place, _probe, config.problem, points)


def _probe(problem: Problem, points: PyTree) -> Probe:
    """Return the log densities of the model and the user's reference, and what a move does."""
    points, anchor = map(problem.model.on_path, (points, lift(problem.anchor)))
    target = problem.model.path.at(xp.asarray(TRIAL_TEMPERATURE), lower(anchor))
    functions: list[Any] = [target.logprior, target.loglikelihood]
    functions += [] if problem.own is None else [problem.own.path.logprior]
    tried = try_untuned_moves(problem.move, target, points)
    return Probe(probe_densities(functions, points), tried)


def _types(arrays: list[Any]) -> list[dict[str, Any]]:
    return list(map(leaves.type_of, arrays))


def _exact_state(exact: dict[str, Any] | None, fresh: State) -> State | None:
    """Return the stored state, if it has this release's layout."""
    templates = [leaf.value for leaf in leaves.find(fresh)]
    if exact is None or exact["layout"] != _LAYOUT or _types(templates) != _types(exact["leaves"]):
        return None
    return leaves.fill(fresh, map(leaves.like, templates, exact["leaves"]))


def _points_and_learned(state: State) -> tuple[PyTree, dict[str, Any]]:
    """Return a few particles, and what outlives any change of the stages."""
    evidence = state.evidence
    kept, findings, history = evidence.runs.kept, evidence.findings, evidence.history
    places = np.linspace(0, len(kept.log_weights) - 1, _NUM_POINTS).astype(np.int32)
    return take(kept.particles, places), {
        "num_evaluations": evidence.spent,
        "num_rounds": history.num_rounds,
        "num_pilots": history.num_explorations,
        "proposal": evidence.route,
        "pool": findings.pool,
        "pool_log_evidence": findings.pool_log_evidence,
        "prior_path_length": findings.prior_length,
        "prior_run_ends": findings.prior_runs.pool,
        "prior_run_loglikelihoods": findings.prior_runs.loglikelihoods,
        "log_evidence_lower_bound": findings.floor,
        "nan_share": findings.nan_share,
        "has_gradient": findings.has_gradient,
    }


def _state_from(config: Config, fresh: State, learned: dict[str, Any]) -> State:
    """Go on from `learned`. The masses are measured again, and a replay starts again."""
    if config.plan is not None:
        return fresh
    problem, first, route = config.problem, fresh.current, completed(learned["proposal"])
    from_prior, has_explored = route.source.origin == Origin.PRIOR, learned["num_pilots"] > 0
    is_fitted = route.source.origin == Origin.FITTED
    if problem.allows_references:  # A schedule from the prior is only a way to a reference.
        route = route._replace(num_steps=route.num_steps * ~from_prior)
    fits = from_prior & has_explored & (problem.allows_references and problem.own is None)
    stage = xp.where(is_fitted | (route.num_steps > 0), Stage.TRIAL, Stage.PROBE)
    prior_runs = first.findings.prior_runs._replace(
        pool=learned["prior_run_ends"], loglikelihoods=learned["prior_run_loglikelihoods"]
    )
    evidence = first._replace(
        stage=xp.where(first.status == Status.OK, xp.where(fits, Stage.FIT, stage), first.stage),
        route=route,
        spent=learned["num_evaluations"],
        findings=first.findings._replace(
            pool=learned["pool"],
            pool_log_evidence=learned["pool_log_evidence"],
            prior_runs=prior_runs,
            prior_length=learned["prior_path_length"],
            log_floor=learned["log_evidence_lower_bound"],
            nan_share=learned["nan_share"],
            lowest_loglikelihood=as_float(-xp.inf),
            has_gradient=learned.get("has_gradient", True),
        ),
        history=first.history._replace(
            num_rounds=learned["num_rounds"] + 1,  # No key that a pilot has seen is used again.
            num_explorations=learned["num_pilots"],
            first_misfit=xp.where(is_fitted, 0, -xp.inf),  # It may never have been refined.
        ),
    )
    state = fresh._replace(current=evidence)
    state = jax.tree.map(lambda new, old: xp.asarray(new, old.dtype), state, fresh)
    if state.waiting is None:
        return state
    mass = masses.begin(config.prior, with_conditional(first, None))
    mass = state.waiting if problem.is_normalised else mass
    mass_first = State(fresh.own_mass, xp.int32(Task.PRIOR_MASS), mass, state.current)
    return select(has_explored | ~from_prior, mass_first, state)
