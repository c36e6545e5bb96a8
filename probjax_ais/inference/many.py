"""`map_problems`: one model for many data sets, a chunk at a time."""

import inspect
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jax.tree_util import Partial

from probjax_ais._jax.explicit_axes import replicate
from probjax_ais.core import placement
from probjax_ais.core.bar import Style
from probjax_ais.core.checks import check_count, check_key, check_narrowing, is_tracing
from probjax_ais.core.compilation import compiled, one_snapshot
from probjax_ais.core.pacing import Report, pace, refuse_trace
from probjax_ais.core.packing import Code, Packed, keep_order, pack, pack_function
from probjax_ais.core.placement import Placement
from probjax_ais.core.precision import can_widen
from probjax_ais.core.pytrees import PyTree, pytree_dataclass, static
from probjax_ais.core.status import Status
from probjax_ais.densities.density import LogDensity
from probjax_ais.densities.posterior import PosteriorPath
from probjax_ais.densities.unconstrained import Reference
from probjax_ais.inference import widening
from probjax_ais.inference.advice import advice_for
from probjax_ais.inference.api import NUM_PARTICLES, check_budget, infer, pack_reference
from probjax_ais.inference.result import Inference
from probjax_ais.io.carries import pace_with_checkpoints
from probjax_ais.io.checkpoints import Call, Checkpoints, Probe
from probjax_ais.io.store import Directory
from probjax_ais.moves.mapped import as_population_move
from probjax_ais.moves.trials import TRIAL_TEMPERATURE, try_untuned_moves
from probjax_ais.population import exchange
from probjax_ais.population.particles import count, take

# One by one, this many data sets are solved before a program for all of them has compiled.
_MAX_ON_HOST = 64
# These set shapes, so they stay in the program.
_COUNTS = "num_draws", "num_particles", "batch_size"
# A checkpoint resumes whatever these options are.
_UNCHECKED = "batch_size", "throw", "max_evaluations"
_MAY_LACK_BUDGET = (
    Status.OK,
    Status.STEP_CAP,
    Status.ZERO_WEIGHTS,
    Status.HEAVY_TAILS,
    Status.ROUTES_DISAGREE,
    Status.UNEXPLORED,
)


class _Solved(NamedTuple):
    num_done: jax.Array
    results: Inference

    def report(self) -> Report:
        readings = {"failed": (self.results.status != Status.OK).sum()}
        return Report(self.num_done, self.num_done < len(self.results.status), readings)


@pytree_dataclass
class _Batch:
    key: jax.Array
    logprior: Code
    loglikelihood: Code
    sample_prior: Code
    datasets: PyTree
    options: Code
    place: Placement | None
    counts: tuple[tuple[str, Any], ...] = static()
    chunk_size: int = static()

    def solve_one(self, row: tuple[Any, PyTree]) -> Inference:
        index, dataset = row
        loglikelihood = Partial(Code.__call__, self.loglikelihood, dataset)
        model = self.logprior, loglikelihood, self.sample_prior
        options = {**self.options.unpack(), **dict(self.counts), "progress": False, "throw": False}
        return infer(jax.random.fold_in(self.key, index), *model, **options).without_plan()

    @compiled  # Traced once, for the shapes of the results and for the loop.
    def solve(self, indices: jax.Array) -> Inference:
        rows = indices, take(self.datasets, indices)
        return exchange.map_blocks(jax.vmap(self.solve_one), rows, 0)

    def start(self) -> _Solved:
        shapes = jax.eval_shape(self.solve, jnp.arange(self.chunk_size, dtype=jnp.int32))
        size = count(self.datasets)
        room = jax.tree.map(lambda x: jnp.zeros((size, *x.shape[1:]), x.dtype), shapes)
        return _Solved(jnp.int32(0), room)

    def advance(self, solved: _Solved, allowance: jax.Array) -> tuple[_Solved, Report]:
        size = count(self.datasets)
        end = jnp.minimum(solved.num_done + allowance, size)

        def add_chunk(solved: _Solved) -> _Solved:
            indices = solved.num_done + jnp.arange(self.chunk_size, dtype=jnp.int32)
            chunk = self.solve(jnp.minimum(indices, size - 1))
            results = jax.tree.map(
                lambda rows, new: rows.at[indices].set(new, mode="drop"), solved.results, chunk
            )
            return _Solved(jnp.minimum(indices[-1] + 1, size), results)

        solved = jax.lax.while_loop(lambda solved: solved.num_done < end, add_chunk, solved)
        return solved, solved.report()

    def probe(self, solved: _Solved) -> Probe:
        def densities(index: jax.Array) -> jax.Array:
            position = take(take(solved.results.particles, index), 0)
            likelihood = jnp.sum(self.loglikelihood(take(self.datasets, index), position))
            return jnp.stack([jnp.sum(self.logprior(position)), likelihood])

        tried, move = None, self.options.unpack().get("move")
        if move is not None:
            row = jnp.argmax(solved.results.status == Status.OK)
            dataset, draws = take((self.datasets, solved.results.particles), row)
            path = PosteriorPath(
                self.logprior, pack(Partial(Code.__call__, self.loglikelihood, dataset))
            )
            target = path.at(jnp.asarray(TRIAL_TEMPERATURE), take(draws, 0))
            tried = try_untuned_moves(as_population_move(move), target, draws)
        return Probe(jax.lax.map(densities, jnp.arange(7) * solved.num_done // 7), tried)


def _rewind(tolerance: float, solved: _Solved) -> _Solved:
    """Go back to the first data set that a larger budget may serve better."""
    is_short = ~(solved.results.log_evidence_stderr <= tolerance)
    is_short &= jnp.isin(solved.results.status, jnp.array(_MAY_LACK_BUDGET))
    first = jnp.argmax(jnp.append(is_short, True)).astype(jnp.int32)
    return solved._replace(num_done=jnp.minimum(solved.num_done, first))


@partial(compiled, donate_argnums=1)
def _advance(batch: _Batch, solved: _Solved, allowance: jax.Array) -> tuple[_Solved, Report]:
    return placement.call_at(batch.place, _Batch.advance, batch, solved, allowance)


def _solve_on_host(batch: _Batch, index: int) -> Inference:
    with warnings.catch_warnings(action="ignore"):  # As under vmap, the results tell.
        row = jax.tree.map(lambda rows: np.asarray(rows)[index], batch.datasets)
        return jax.device_get(batch.solve_one((index, row)))


def _start_on_host(batch: _Batch) -> _Solved:
    size, first = count(batch.datasets), _solve_on_host(batch, 0)
    return _Solved(np.int32(1), jax.tree.map(lambda x: np.repeat(x[None], size, 0), first))  # type: ignore[arg-type]


def _advance_on_host(batch: _Batch, solved: _Solved, allowance: Any) -> tuple[_Solved, Report]:
    index, results = int(solved.num_done), jax.tree.map(np.array, solved.results)
    if index < count(batch.datasets):
        jax.tree.map(
            lambda rows, x: rows.__setitem__(index, x), results, _solve_on_host(batch, index)
        )
        solved = _Solved(np.int32(index + 1), results)  # type: ignore[arg-type]
    return solved, solved.report()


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
        chunk_size: How many each device solves at once, which bounds the working memory.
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
        batch = _Batch(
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
            return _solve_all(batch, style, None, limits[0])
        refuse_trace()
        known_by = arguments | {"datasets": batch.datasets}
        call = Call("map_problems", "max_evaluations", float(limits[1]), lambda _: known_by)
        return _solve_all(batch, style, Checkpoints(folder, checkpoint_seconds, call), limits[0])

    narrow = solve(checkpoint)
    if not (can_widen() and _any_needs_float64(narrow)):
        return narrow
    return widening.widened_if_possible(partial(solve, widening.wide_folder(checkpoint))) or narrow


def _any_needs_float64(results: Inference) -> bool:
    status, was_widened = jax.device_get((results.status, results.traits.was_widened))
    return bool(np.any((status == Status.PRECISION_LOST) | was_widened))


def _solve_all(
    batch: _Batch, style: Style | None, checkpoints: Checkpoints | None, tolerance: float
) -> Inference:
    place = batch.place
    is_few = count(batch.datasets) <= _MAX_ON_HOST and batch.options.unpack().get("move") is None
    if is_few and place is None and not is_tracing():
        advance, empty = _advance_on_host, _start_on_host(batch)
    else:
        advance, empty = _advance, placement.compile_at(place, _Batch.start, batch)
    if checkpoints is None:
        return _on_device(pace(advance, batch, empty, style, None).results)
    probe = partial(placement.compile_at, place, _Batch.probe, batch)
    rewind = partial(placement.compile_at, place, _rewind, tolerance)
    solved = pace_with_checkpoints(advance, batch, empty, style, checkpoints, probe, rewind)
    return _on_device(solved.results)


def _on_device(results: Inference) -> Inference:
    return jax.tree.map(lambda x: x if isinstance(x, jax.Array) else jax.device_put(x), results)
