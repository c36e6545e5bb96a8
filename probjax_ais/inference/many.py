"""`map_problems`: one model for many data sets."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from probjax_ais._jax.explicit_axes import replicate
from probjax_ais.core import placement
from probjax_ais.core.bar import Style
from probjax_ais.core.checks import check_count, check_key, check_narrowing
from probjax_ais.core.compilation import one_snapshot
from probjax_ais.core.pacing import refuse_trace
from probjax_ais.core.packing import Packed, keep_order, pack_function
from probjax_ais.core.precision import can_widen
from probjax_ais.core.pytrees import PyTree
from probjax_ais.core.status import Status
from probjax_ais.densities.density import LogDensity
from probjax_ais.densities.unconstrained import Reference
from probjax_ais.inference import widening
from probjax_ais.inference.advice import advice_for
from probjax_ais.inference.api import check_budget, infer, pack_reference
from probjax_ais.inference.datasets import Batch, solve_all
from probjax_ais.inference.request import NUM_PARTICLES
from probjax_ais.inference.result import Inference
from probjax_ais.io.checkpoints import Call, Checkpoints
from probjax_ais.io.store import Directory
from probjax_ais.moves.mapped import as_population_move
from probjax_ais.population.particles import count

# These set shapes, so they stay in the program.
_COUNTS = "num_draws", "num_particles", "batch_size"
# A checkpoint resumes whatever these options are.
_UNCHECKED = "batch_size", "throw", "max_evaluations"


def _pack_options(options: dict[str, Any]) -> dict[str, Any]:
    if options.get("move") is not None:
        options = options | {"move": as_population_move(options["move"])}
    if options.get("reference") is not None:
        options = options | {"reference": Reference(*pack_reference(options["reference"]))}
    return options


@one_snapshot()
def map_problems(
    key: jax.Array,
    logprior: LogDensity,
    loglikelihood: Callable[[PyTree, PyTree], Any],
    sample_prior: Callable[[jax.Array], PyTree],
    datasets: PyTree,
    *,
    chunk_size: int = 16,
    mesh: Mesh | None = None,
    progress: bool = False,
    checkpoint: Directory | None = None,
    checkpoint_seconds: float = 30.0,
    **options: Any,
) -> Inference:
    """Call `infer` for each of m data sets. A failure raises nothing: read each `status`.

    If float32 is too coarse for any of them, all are solved again in float64.

    Args:
        key: A random key. Data set `i` gets `jax.random.fold_in(key, i)`.
        logprior: As for `infer`.
        loglikelihood: Maps one data set and one particle to a number. Weights that all share,
            given as `jax.tree_util.Partial(function, weights)`, are held once.
        sample_prior: As for `infer`.
        datasets: A pytree whose leaves have shape (m, ...).
        chunk_size: The most that each device solves at once, which bounds the working memory.
        mesh: Devices to share the data sets.
        progress: Whether to show a progress bar.
        checkpoint: A folder to save the finished results in. The same call resumes from it.
        checkpoint_seconds: The least time between saves.
        **options: Others of `infer`, such as `tolerance` and `num_draws`.

    Returns:
        An `Inference` whose leaves have a leading axis of m, with no plan.
    """
    key, given = check_key(key), inspect.signature(infer).bind_partial(**options)
    given.apply_defaults()
    limits = [given.arguments[name] for name in ("tolerance", "max_evaluations")]
    check_budget(limits[0], limits[1], given.arguments["num_particles"], given.arguments["plan"])
    check_narrowing("datasets", datasets)
    arguments = {name: x for name, x in options.items() if name not in _UNCHECKED}
    arguments |= {"key": key, "logprior": logprior, "loglikelihood": loglikelihood}
    arguments |= {"sample_prior": sample_prior}
    if options.get("support") is None:
        options["support"] = advice_for(logprior, loglikelihood, sample_prior).support
    # Many data sets keep a device busy by themselves.
    options["num_particles"] = options.get("num_particles") or NUM_PARTICLES
    counts = tuple((name, options.pop(name)) for name in _COUNTS if name in options)
    size = count(datasets, "datasets")
    chunk_size = min(check_count("chunk_size", chunk_size), size) * getattr(mesh, "size", 1)
    place, style = (
        placement.choose(mesh, chunk_size),
        Style("data sets", size) if progress else None,
    )

    def solve(folder: Directory | None) -> Inference:
        batch = Batch(
            key=placement.spread(place, key),
            logprior=pack_function("logprior", logprior),
            loglikelihood=pack_function("loglikelihood", loglikelihood),
            sample_prior=pack_function("sample_prior", sample_prior),
            datasets=replicate(jax.tree.map(jnp.asarray, keep_order(datasets))),
            counts=counts,
            options=Packed.of(_pack_options(options)),
            place=place,
            chunk_size=chunk_size,
        )
        if folder is None:
            return solve_all(batch, style, None, limits[0])
        refuse_trace()
        known_by = arguments | {"datasets": batch.datasets}
        call = Call("map_problems", "max_evaluations", float(limits[1]), lambda _: known_by)
        return solve_all(batch, style, Checkpoints(folder, checkpoint_seconds, call), limits[0])

    narrow = solve(checkpoint)
    if not (can_widen() and _any_needs_float64(narrow)):
        return narrow
    return widening.widened_if_possible(partial(solve, widening.wide_folder(checkpoint))) or narrow


def _any_needs_float64(results: Inference) -> bool:
    status, was_widened = jax.device_get((results.status, results.traits.was_widened))
    return bool(np.any((status == Status.PRECISION_LOST) | was_widened))
