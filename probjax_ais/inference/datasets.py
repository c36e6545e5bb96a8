"""Solving many data sets of one model: one by one, in threads, or in one compiled loop."""

import math
import os
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from probjax_ais.core import placement
from probjax_ais.core.bar import Style
from probjax_ais.core.checks import is_tracing
from probjax_ais.core.compilation import compile_ahead, compiled
from probjax_ais.core.pacing import Advance, Report, pace
from probjax_ais.core.packing import Code, pack
from probjax_ais.core.placement import Placement
from probjax_ais.core.precision import is_narrow
from probjax_ais.core.pytrees import PyTree, pytree_dataclass, static
from probjax_ais.core.status import Status
from probjax_ais.densities.posterior import PosteriorPath
from probjax_ais.inference.api import infer
from probjax_ais.inference.result import Inference
from probjax_ais.io.carries import pace_with_checkpoints
from probjax_ais.io.checkpoints import Checkpoints, Probe
from probjax_ais.moves.mapped import as_population_move
from probjax_ais.moves.trials import TRIAL_TEMPERATURE, try_untuned_moves
from probjax_ais.population import exchange
from probjax_ais.population.particles import count, take

# One by one, this many data sets are solved before a program for all of them has compiled.
_MAX_ON_HOST = 64
# So many share the cost of one call of that program from Python.
_GROUP = 4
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
class Batch:
    """The arguments of `map_problems`."""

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
        """Solve a data set, given with its index."""
        index, dataset = row
        loglikelihood = Partial(Code.__call__, self.loglikelihood, dataset)
        model = self.logprior, loglikelihood, self.sample_prior
        options = {**self.options.unpack(), **dict(self.counts), "progress": False, "throw": False}
        return infer(jax.random.fold_in(self.key, index), *model, **options).without_plan()

    @compiled  # Traced once, for the shapes of the results and for the loop.
    def solve(self, indices: jax.Array) -> Inference:
        """Solve those at `indices`. A CPU takes them in turn, so that none waits for another."""
        is_cpu = jax.default_backend() == "cpu"
        solve = partial(jax.lax.map, self.solve_one) if is_cpu else jax.vmap(self.solve_one)
        return exchange.map_blocks(solve, (indices, take(self.datasets, indices)), 0)

    def calls_host(self) -> bool:
        """Whether a user's Python code may run, which need not be safe in threads."""
        move, reference = map(self.options.unpack().get, ("move", "reference"))

        def densities(key: jax.Array) -> Any:
            position = self.sample_prior(key)
            own = reference and reference.logdensity(reference.sample(key))
            dataset = take(self.datasets, 0)
            return self.logprior(position), self.loglikelihood(dataset, position), own

        is_users = move is not None and not move.is_built_in
        return is_users or "callback" in str(jax.make_jaxpr(densities)(self.key))

    def start(self) -> _Solved:
        """Return room for the results."""
        shapes = jax.eval_shape(self.solve, jnp.arange(self.chunk_size, dtype=jnp.int32))
        size = count(self.datasets)
        room = jax.tree.map(lambda x: jnp.zeros((size, *x.shape[1:]), x.dtype), shapes)
        return _Solved(jnp.int32(0), room)

    def advance(self, solved: _Solved, allowance: jax.Array) -> tuple[_Solved, Report]:
        """Solve chunks until about `allowance` more are done."""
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
        """Return that by which a checkpoint knows the model."""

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
def _advance(batch: Batch, solved: _Solved, allowance: jax.Array) -> tuple[_Solved, Report]:
    return placement.call_at(batch.place, Batch.advance, batch, solved, allowance)


# Maps a batch and some indices to parts whose rows, joined, begin with the results for those.
type _Solve = Callable[[Batch, range], list[Inference]]


def _solve_plainly(batch: Batch, indices: range) -> list[Inference]:
    def solve(index: int) -> Inference:
        row = jax.tree.map(lambda rows: np.asarray(rows)[index], batch.datasets)
        return jax.tree.map(lambda x: np.asarray(x)[None], batch.solve_one((index, row)))

    with warnings.catch_warnings(action="ignore"):  # As in a compiled program, the results tell.
        return list(map(solve, indices))


def _solve_in_threads(num_threads: int, batch: Batch, indices: range) -> list[Inference]:
    """One data set is too small to keep two cores busy."""
    groups = np.add.outer(indices[::_GROUP], range(_GROUP)).astype(np.int32)
    calls = [compile_ahead(Batch.solve, batch, x) for x in np.minimum(groups, indices.stop - 1)]
    is_wide = not is_narrow()

    def solve(call: Callable[[], Inference]) -> Inference:
        with jax.enable_x64(is_wide):
            return jax.device_get(call())

    with ThreadPoolExecutor(num_threads) as pool:
        return list(pool.map(solve, calls))


def _start_on_host(solve: _Solve, batch: Batch) -> _Solved:
    size, (first,) = count(batch.datasets), solve(batch, range(1))
    return _Solved(np.int32(1), jax.tree.map(lambda x: np.repeat(x[:1], size, 0), first))  # type: ignore[arg-type]


def _advance_on_host(
    solve: _Solve, least: int, batch: Batch, solved: _Solved, allowance: Any
) -> tuple[_Solved, Report]:
    """Solve the next `allowance` data sets, rounded up to a multiple of `least`."""
    start = int(solved.num_done)
    end = min(start + least * math.ceil(allowance / least), count(batch.datasets))

    def write(rows: Any, *new: np.ndarray) -> np.ndarray:
        rows = np.require(rows, requirements="W")
        rows[start:end] = np.concatenate([*new, rows[:0]])[: end - start]
        return rows

    results = jax.tree.map(write, solved.results, *solve(batch, range(start, end)))
    solved = _Solved(np.int32(end), results)  # type: ignore[arg-type]
    return solved, solved.report()


def solve_all(
    batch: Batch, style: Style | None, checkpoints: Checkpoints | None, tolerance: float
) -> Inference:
    """Return the results of all the data sets, in the precision that JAX is set to."""
    place = batch.place
    is_few = count(batch.datasets) <= _MAX_ON_HOST and batch.options.unpack().get("move") is None
    advance: Advance
    if place is not None or is_tracing() or not (is_few or jax.default_backend() == "cpu"):
        advance, empty = _advance, placement.compile_at(place, Batch.start, batch)
    elif is_few:
        advance = partial(_advance_on_host, _solve_plainly, 1)
        empty = _start_on_host(_solve_plainly, batch)
    else:
        num_threads = 1 if batch.calls_host() else min(os.cpu_count() or 1, batch.chunk_size)
        solve = partial(_solve_in_threads, num_threads)
        advance = partial(_advance_on_host, solve, 2 * _GROUP * num_threads)
        empty = _start_on_host(solve, batch)
    if checkpoints is None:
        return _on_device(pace(advance, batch, empty, style, None).results)
    probe = partial(placement.compile_at, place, Batch.probe, batch)
    rewind = partial(placement.compile_at, place, _rewind, tolerance)
    solved = pace_with_checkpoints(advance, batch, empty, style, checkpoints, probe, rewind)
    return _on_device(solved.results)


def _on_device(results: Inference) -> Inference:
    return jax.tree.map(lambda x: x if isinstance(x, jax.Array) else jax.device_put(x), results)
