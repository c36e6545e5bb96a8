"""Checks for moves of your own."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from statistics import NormalDist
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from probjax_ais.core.checks import check_count, check_key, check_values
from probjax_ais.core.packing import pack_function
from probjax_ais.core.pytrees import PyTree
from probjax_ais.core.run import run
from probjax_ais.core.status import Status
from probjax_ais.moves.density import LogDensity
from probjax_ais.moves.ensemble import Move
from probjax_ais.population import weights
from probjax_ais.population.particles import draw_many, map_particles
from probjax_ais.tempering.kernel import Sampler
from probjax_ais.tempering.samplers import ais

__all__ = ["InvarianceReport", "check_invariance"]

_FALSE_ALARM_RATE = 1e-6
_MIN_MOVED_SHARE = 0.01
_MIN_EFFECTIVE_CHAINS = 1000
_NUM_LANDMARKS = 2048
# Coordinates are paired with this many that follow them, which keeps the work linear in d.
_NUM_NEIGHBOURS = 4


class InvarianceReport(NamedTuple):
    """What `check_invariance` saw of a move that passed.

    Attributes:
        largest_drift: Of any statistic, in standard errors.
        limit: The drift at which the move would have failed.
        moved_share: The share of chains that left their start.
        num_effective_chains: How many equally weighted chains the test was worth.
    """

    largest_drift: float
    limit: float
    moved_share: float
    num_effective_chains: float


def check_invariance(
    key: jax.Array,
    move: Move,
    logdensity: LogDensity,
    sample: Callable[[jax.Array], PyTree],
    *,
    loglikelihood: LogDensity | None = None,
    temperature: float = 0.6,
    params: Mapping[str, Any] | None = None,
    num_chains: int = 100_000,
    num_moves: int = 16,
) -> InvarianceReport:
    """Check that a move leaves its target invariant, and that it moves.

    Chains start from the target. After one move and after `num_moves`, no coordinate, pair of
    nearby coordinates or log density may have drifted. A sound move fails about once in a
    million calls. Use a small target that is not symmetric or Gaussian, on which mistakes
    do not cancel.

    Args:
        key: A random key.
        move: Any move.
        logdensity: Maps one particle to a number.
        sample: Maps a key to one exact draw of `logdensity`.
        loglikelihood: If given, `logdensity` is the prior, and the target is tempered as in a
            sampler. The draws are weighted to follow it, so it needs no exact sampler.
        temperature: The power of the likelihood.
        params: Overrides for the move's `init_params`.
        num_chains: More show smaller faults: about `1 / sqrt(num_chains)` of drift is noise.
        num_moves: The length of each chain.

    Raises:
        AssertionError: If the move fails. The message names the statistic that drifted.

    Example:
        >>> from probjax_ais import custom_move
        >>> shrink = custom_move(lambda key, x, target: 0.99 * x)
        >>> check_invariance(jax.random.key(0), shrink, lambda x: -x**2 / 2, jax.random.normal)
        Traceback (most recent call last):
        AssertionError: The move does not keep its target invariant: ...
    """
    check_key(key)
    check_values("temperature", temperature, lambda v: v.ndim == 0 and np.isfinite(v), "finite")
    num_chains = check_count("num_chains", num_chains, minimum=_MIN_EFFECTIVE_CHAINS)
    kernel = ais(logdensity, loglikelihood or _flat, move=move)
    draw_key, run_key = jax.random.split(key)
    draws = _draw(pack_function("sample", sample), draw_key, _NUM_LANDMARKS + num_chains)
    first = kernel.init(run_key, jax.tree.map(lambda leaf: leaf[_NUM_LANDMARKS:], draws))
    move_params = kernel.init_params(first, **(params or {}))
    landmarks = jax.tree.map(lambda leaf: leaf[:_NUM_LANDMARKS], draws)
    length = check_count("num_moves", num_moves)
    status, relative, tables = jax.device_get(
        _follow(run_key, kernel, first, move_params, landmarks, temperature, length)
    )
    if status != Status.OK:
        raise AssertionError(f"{Status(status).name}. {Status(status).message}")
    names = [*_coordinate_names(draws), "the log density"]
    return _judge(relative.astype(float), names, *tables)


_draw = jax.jit(draw_many, static_argnums=2)


def _flat(position: PyTree) -> float:
    return 0.0


@partial(jax.jit, static_argnums=6)
def _follow(
    key: jax.Array,
    kernel: Sampler,
    first: Any,
    params: PyTree,
    landmarks: PyTree,
    temperature: jax.Array,
    num_moves: int,
) -> Any:
    """Return the status, the weights, and a table of the landmarks and of each stage."""

    def observe(state: Any, info: Any) -> PyTree:
        return state.particles

    schedule = jnp.full(num_moves, temperature, float)
    result = run(key, kernel, first, params, num_moves, args=(schedule,), collect={"x": observe})
    log_weights = result.state.log_weights
    target = kernel.path.at(schedule[0], jax.tree.map(lambda leaf: leaf[0], first.particles))

    def table(particles: PyTree) -> list[jax.Array]:
        leaves = [*jax.tree.leaves(particles), map_particles(target, particles, None)]
        return [leaf.reshape(len(leaf), -1).T for leaf in leaves]

    after_one = jax.tree.map(lambda rows: rows[0], result.trace["x"])
    stages = landmarks, first.particles, after_one, result.state.particles
    return result.status, weights.relative(log_weights), [table(stage) for stage in stages]


def _judge(relative: np.ndarray, names: list[str], *tables: list[np.ndarray]) -> InvarianceReport:
    num_effective = relative.sum() ** 2 / (relative**2).sum()
    if num_effective < _MIN_EFFECTIVE_CHAINS:
        raise ValueError(
            f"The weighted draws are worth only {num_effective:.0f} chains, too few to show a "
            "fault. Lower temperature, use less data, or raise num_chains."
        )
    landmarks, first, *later = (np.concatenate(table, dtype=float) for table in tables)
    has_moved = np.any([(rows[:-1] != first[:-1]).any(axis=0) for rows in later], axis=0)
    moved_share = np.average(has_moved, weights=relative)

    drifts, before = {}, _ranks(landmarks, first)
    for when, rows in zip(("one move", "the last move"), later, strict=True):
        both = (_statistics(names, ranks) for ranks in (before, _ranks(landmarks, rows)))
        for (name, old), (_, new) in zip(*both, strict=True):
            changes = relative * (new - old)
            drifts[f"after {when}, {name}"] = changes.sum() / (np.linalg.norm(changes) or 1)
    worst = max(drifts, key=lambda name: abs(drifts[name]))
    limit = -NormalDist().inv_cdf(_FALSE_ALARM_RATE / (2 * len(drifts)))
    if abs(drifts[worst]) > limit:
        raise AssertionError(
            f"The move does not keep its target invariant: {worst} has changed by "
            f"{drifts[worst]:+.1f} standard errors, and chance allows {limit:.1f}. Check its "
            "acceptance ratio, that it uses each key once, and that sample follows logdensity."
        )
    if moved_share < _MIN_MOVED_SHARE:
        raise AssertionError(
            f"The move does not move: {moved_share:.2%} of chains left their start."
        )
    return InvarianceReport(*map(float, (abs(drifts[worst]), limit, moved_share, num_effective)))


def _ranks(landmarks: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Place each value among its row's landmarks, from -1/2 to 1/2, so that no tail is heavy."""
    pairs = zip(np.sort(landmarks, axis=1), rows, strict=True)
    places = [marks.searchsorted(row) + marks.searchsorted(row, "right") for marks, row in pairs]
    return np.array(places) / (2 * _NUM_LANDMARKS) - 0.5


def _statistics(names: list[str], ranks: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
    for index, (name, row) in enumerate(zip(names, ranks, strict=True)):
        yield f"the location of {name}", row
        yield f"the spread of {name}", row**2
        yield f"the skew of {name}", row * (row**2 - 0.15)
        yield f"the lower tail of {name}", 1.0 * (row < -0.48)
        yield f"the upper tail of {name}", 1.0 * (row > 0.48)
        for other in range(index + 1, min(index + 1 + _NUM_NEIGHBOURS, len(names))):
            yield f"the dependence of {name} and {names[other]}", row * ranks[other]


def _coordinate_names(draws: PyTree) -> Iterator[str]:
    for path, leaf in jax.tree.leaves_with_path(draws):
        for index in np.ndindex(leaf.shape[1:]):
            yield f"x{jax.tree_util.keystr(path)}{list(index) or ''}"
