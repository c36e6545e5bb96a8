"""`infer`: checks its arguments, calls the compiled procedure, and reports."""

import dataclasses
import os
from collections.abc import Callable
from functools import partial
from typing import Any, Literal

import jax
import numpy as np
from jax.sharding import Mesh
from jax.tree_util import Partial

from probjax_ais.core import placement
from probjax_ais.core.bar import Style, is_watched
from probjax_ais.core.checks import (
    check_batch_size,
    check_count,
    check_key,
    check_values,
    is_traced,
    is_tracing,
)
from probjax_ais.core.compilation import one_snapshot
from probjax_ais.core.packing import Packed, pack, pack_function
from probjax_ais.core.placement import Placement
from probjax_ais.core.precision import NeedsFloat64, can_widen, is_wide
from probjax_ais.core.pytrees import PyTree, Static
from probjax_ais.core.status import has_failed
from probjax_ais.densities.density import LogDensity
from probjax_ais.densities.unconstrained import Reference
from probjax_ais.inference import driver, widening
from probjax_ais.inference.advice import advice_for
from probjax_ais.inference.cautions import warn_if_not_logged, warn_of_shortfalls
from probjax_ais.inference.completing import completed_result
from probjax_ais.inference.folder import Folder
from probjax_ais.inference.importance.job import Goal, Job
from probjax_ais.inference.importance.plan import ImportancePlan
from probjax_ais.inference.mistakes import with_usage
from probjax_ais.inference.plan import Plan
from probjax_ais.inference.request import NUM_PARTICLES, Request, examine, sized_for_device
from probjax_ais.inference.result import Inference, raise_failure
from probjax_ais.moves.ensemble import Move
from probjax_ais.moves.mapped import as_population_move
from probjax_ais.population.noise import words_of
from probjax_ais.population.reweighting import rejects_nan

_SECONDS_BEFORE_BAR = 1.0


@with_usage
@one_snapshot()
def infer(
    key: jax.Array,
    logprior: LogDensity,
    loglikelihood: LogDensity,
    sample_prior: Callable[[jax.Array], PyTree],
    *,
    tolerance: float = 0.05,
    max_evaluations: float = 1e8,
    num_draws: int = 1000,
    support: PyTree = None,
    move: Move | None = None,
    reference: Reference | None = None,
    plan: Plan | ImportancePlan | None = None,
    num_particles: int | None = None,
    batch_size: int | None = None,
    on_nan: Literal["raise", "reject"] = "raise",
    mesh: Mesh | None = None,
    progress: bool | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    checkpoint_seconds: float = 30.0,
    throw: bool = True,
) -> Inference:
    """Return posterior draws, log Z and its standard error. Works under `jit` and `vmap`.

    Pilots learn where to anneal from and how. The estimate comes from a fresh round of
    independent runs, in which nothing adapts. A search looks for modes that no run has visited.
    Outside a trace, a model for which float32 is too coarse is solved in float64.

    Args:
        key: A random key.
        logprior: Maps one particle, any pytree, to a number; -inf outside the support. A
            missing constant does not change the result.
        loglikelihood: Maps one particle to a number, or to a vector of terms to sum. It never
            sees a point outside the prior's support.
        sample_prior: Maps a key to one draw of the prior.
        tolerance: The wanted standard error of log Z.
        max_evaluations: The most evaluations of the likelihood or its gradient to spend. If
            they run out first, the error bar is wider, and there is a warning. A move of yours
            or of BlackJAX counts as two, whatever it takes.
        num_draws: How many posterior draws to return.
        support: Declarations from `probjax_ais.support`, structured like a particle. Most
            bounds are found without them. A `prior` of NumPyro distributions brings its own.
            A move of yours or of BlackJAX sees your own coordinates, and ignores these.
        move: Any move, in place of the default: HMC, or `pcn` if there is no usable gradient.
            If JAX has none at all, importance sampling without any move comes first.
            The discrete sites of a NumPyro model are summed out, or else get moves of their own.
            With one of your own, the runs start from the prior unless it has `any_path=True`.
        reference: A density of your own to anneal from. A fitted one replaces it only if it
            is clearly better.
        plan: The plan of an earlier result, to replay with no pilot. That is unbiased for Z.
            It overrides `tolerance`, `max_evaluations` and `num_particles`.
        num_particles: The size of a pilot's population, and of each batch of runs. By default
            512; on a GPU or TPU, under a trace or on a mesh, up to 8,192 for a cheap model.
        batch_size: Evaluate the model at no more than this many particles at once. By
            default, as many as keep its largest array within 2**23 entries.
        on_nan: Whether a NaN likelihood near the posterior is a failure or counts as zero.
        mesh: Devices to share each batch of `num_particles`.
        progress: Whether to show a progress bar. By default, one appears after a few seconds
            in a terminal or a notebook, outside any trace.
        checkpoint: A folder to save the work in as it goes. The same call resumes from it, and
            so does one with a larger `max_evaluations`.
        checkpoint_seconds: The least time between saves.
        throw: Whether to raise on failure. Under a trace, check `result.status` instead.

    Returns:
        An `Inference`. The README has a whole example.

    Raises:
        InferenceError: If the status is not OK. It holds the partial result.
        CheckpointError: If the checkpoint is damaged, of another problem, or cannot be written.
    """
    key = check_key(key)
    size = check_budget(tolerance, max_evaluations, num_particles, plan)
    functions, advice = (
        (logprior, loglikelihood, sample_prior),
        advice_for(logprior, loglikelihood, sample_prior),
    )
    support = advice.support if support is None else support
    collapsed = advice.collapse() if move is None and reference is None else None
    if collapsed is not None:
        functions = collapsed.functions
    elif move is None:
        move = advice.move
    request = Request(
        logprior=pack_function("logprior", functions[0]),
        loglikelihood=pack_function("loglikelihood", functions[1]),
        sample_prior=pack_function("sample_prior", functions[2]),
        support=Packed.of(support),
        is_normalised=advice.is_normalised and support is advice.support,
        move=None if move is None else as_population_move(move),
        reference=None if reference is None else pack_reference(reference),
        num_particles=size,
        may_grow=num_particles is None and plan is None and checkpoint is None,
        batch_size=check_batch_size(batch_size),
        reject_nan=np.bool_(rejects_nan(on_nan)),
    )
    limits = _as_float(tolerance), _as_float(max_evaluations)
    annealing_plan = plan if isinstance(plan, Plan) else None
    wishes = driver.Wishes(*limits, annealing_plan, Static(check_count("num_draws", num_draws)))
    place, style = placement.choose(mesh, size), None
    if progress or (progress is None and is_watched() and not is_tracing()):
        style = Style("evaluations", None, 0.0 if progress else _SECONDS_BEFORE_BAR)
    own = None if reference is None else Reference(reference.logdensity, reference.sample)
    arguments: dict[str, Any] = {"key": key, "logprior": logprior, "support": support}
    arguments |= {"loglikelihood": loglikelihood, "sample_prior": sample_prior, "plan": plan}
    arguments |= {"tolerance": limits[0], "num_draws": num_draws, "num_particles": size}
    arguments |= {"on_nan": on_nan, "move": move, "reference": own}
    folder = Folder(checkpoint, checkpoint_seconds, arguments)
    words = placement.spread(place, words_of(key))

    job = None
    if move is None and reference is None and not (place or is_tracing() or isinstance(plan, Plan)):
        goal = Goal(limits[0], driver.min_effective(np, num_draws, limits[0]), size)
        options = num_draws, bool(request.reject_nan), plan, style
        job = Job(np.asarray(words), goal, limits[1], *options, folder)
    elif isinstance(plan, ImportancePlan):
        raise ValueError(
            "This plan is of importance sampling, which only a plain call without move, reference "
            "or mesh can replay. For a plan that replays anywhere, pass move=pcn() to both calls."
        )

    def solve(request: Request, budget: float, folder: Folder) -> Inference:
        own = None if job is None or advice.external else job._replace(budget=budget, folder=folder)
        given = wishes._replace(max_evaluations=budget)
        result = _solve(words, place, style, request, given, folder, own)
        if collapsed is None:
            return result
        return completed_result(words, pack(collapsed.complete), support, result)

    def solve_wide(budget: float) -> Inference:
        sample = pack(Partial(widening.draw_wide, request.sample_prior))
        own = folder._replace(path=widening.wide_folder(folder.path))
        return solve(dataclasses.replace(request, sample_prior=sample), budget, own)

    if advice.external and not is_tracing():
        if support is not None:
            raise ValueError("from_numpy knows the prior's support. Pass it periodic= for circles.")
        from probjax_ais.inference.gradient_free import solve_external

        result = solve_external(
            advice.external,
            job,
            limits[1],
            num_draws,
            lambda x: widening.widened(partial(solve_wide, x)),
        )
    else:
        result = _in_enough_precision(
            partial(solve, request, folder=folder), solve_wide, wishes, size
        )
    if is_tracing():
        return result
    if throw:
        raise_failure(result, *[advice.external.constrain] if advice.external else [])
    warn_of_shortfalls(result, np.inf if plan else tolerance)
    return result


def _in_enough_precision(
    solve: Callable[[Any], Inference],
    solve_wide: Callable[[Any], Inference],
    wishes: driver.Wishes,
    size: int,
) -> Inference:
    """Solve within the budget, and again in float64 if float32 proves too coarse."""
    budget: Any = wishes.max_evaluations
    try:
        if can_widen() and is_wide(wishes.plan):
            raise NeedsFloat64
        result = solve(budget)
    except NeedsFloat64:
        if not can_widen():
            raise
        return widening.widened(partial(solve_wide, budget))
    if is_tracing() or (left := budget - float(result.num_evaluations)) < 2 * size:
        return result
    return widening.retried(result, partial(solve_wide, left))


def _solve(
    words: jax.Array,
    place: Placement | None,
    style: Style | None,
    request: Request,
    wishes: driver.Wishes,
    folder: Folder,
    job: Job | None,
) -> Inference:
    """Solve the problem in the precision that JAX is set to."""
    shapes = examine(request)
    if place is not None or is_tracing():  # NumPy would gain nothing by a larger population.
        request, shapes = sized_for_device(request, shapes, wishes.max_evaluations)
        place = place and dataclasses.replace(place, size=request.num_particles)
    if job is not None and not shapes.profile.has_reverse_mode:
        from probjax_ais.inference import gradient_free

        def anneal(budget: float) -> Inference:
            left = wishes._replace(max_evaluations=budget)
            return _solve(words, place, style, request, left, folder, None)

        if gradient_free.suits(shapes, folder.path):
            return gradient_free.solve_jax(job, request, shapes, wishes, anneal)
    if job is not None and job.plan is not None:
        raise ValueError("plan does not fit this call: it is of another model, without a gradient.")

    def begin(bounds: jax.Array | None) -> tuple[driver.Config, driver.State]:
        given = wishes._replace(bounds=bounds)
        return driver.execute(place, driver.begin, words, request, Static(shapes), given)

    config, state = begin(None)
    if folder.path is None or has_failed(config.prior.status):
        result, state = driver.finish(config, state, style, None)
    else:
        from probjax_ais.inference.resuming import infer_with_checkpoints

        budget = _as_float(wishes.max_evaluations)
        result, state = infer_with_checkpoints(*folder, budget, config, state, begin, style)
    if is_tracing():
        return result
    if wishes.plan is None:  # A replay makes no draws of the prior.
        lowest = (state.waiting or state.current).findings.lowest_loglikelihood
        warn_if_not_logged(result, float(lowest), shapes.num_terms)
    return result if place else jax.device_put(result)


def check_budget(
    tolerance: float,
    max_evaluations: float,
    num_particles: int | None,
    plan: Plan | ImportancePlan | None,
) -> int:
    """Refuse bad values of these arguments of `infer`, and return the size of a batch."""
    check_values(
        "tolerance", tolerance, lambda v: v.ndim == 0 and 0 < v < np.inf, "one positive number"
    )
    if plan is not None and not isinstance(plan, Plan | ImportancePlan):
        raise TypeError(f"plan must be the plan of an earlier result, but got {plan!r}.")
    size = NUM_PARTICLES if num_particles is None else num_particles
    size = check_count("num_particles", size, minimum=64)
    size = plan.num_particles if isinstance(plan, Plan) else size
    least = 2 * size
    check_values(
        "max_evaluations",
        max_evaluations,
        lambda v: v.ndim == 0 and v >= least,
        f"one number, and at least {least} for num_particles={size}",
    )
    return size


def _as_float(number: Any) -> Any:
    """Let 1000 and 1e3 share a program."""
    return number if is_traced(number) else float(number)


def pack_reference(reference: Any) -> tuple[Any, Any]:
    """Check and wrap the argument `reference`."""
    if not (hasattr(reference, "logdensity") and hasattr(reference, "sample")):
        raise TypeError(
            f"reference must be a Reference(logdensity, sample), but got {reference!r}."
        )
    return (
        pack_function("reference.logdensity", reference.logdensity),
        pack_function("reference.sample", reference.sample),
    )
