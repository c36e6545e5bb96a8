"""Checks for moves of your own."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from statistics import NormalDist
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from probjax_ais.core.checks import check_count, check_key, check_values
from probjax_ais.core.compilation import compiled
from probjax_ais.core.packing import pack_function
from probjax_ais.core.pytrees import PyTree
from probjax_ais.core.status import Status, first_failure, or_else
from probjax_ais.densities.density import LogDensity
from probjax_ais.moves.ensemble import Move, Starts
from probjax_ais.population import weights
from probjax_ais.population.noise import Noise, split
from probjax_ais.population.particles import draw_many, map_particles, num_coordinates
from probjax_ais.tempering.kernel import Sampler
from probjax_ais.tempering.samplers import ais

__all__ = ["InvarianceReport", "check_invariance"]

_FALSE_ALARM_RATE = 1e-6
_MIN_MOVED_SHARE = 0.01
_MIN_CHAINS, _MAX_LANDMARKS = 1000, 1024
_QUANTILES = 0.02, 0.1, 0.25, 0.5, 0.75, 0.9, 0.98
# Coordinates are paired with this many that follow them, which keeps the work linear in d.
_NUM_NEIGHBOURS = 4


class InvarianceReport(NamedTuple):
    """What `check_invariance` saw of a move that passed.

    Attributes:
        largest_drift: Of any statistic, in standard errors.
        limit: The drift at which the move would have failed.
        moved_share: The share of chains that left their start.
        num_chains: How many chains started from the target.
    """

    largest_drift: float
    limit: float
    moved_share: float
    num_chains: int


def check_invariance(
    key: jax.Array,
    move: Move,
    logdensity: LogDensity,
    sample: Callable[[jax.Array], PyTree],
    *,
    loglikelihood: LogDensity | None = None,
    temperature: float = 0.6,
    params: Mapping[str, Any] | None = None,
    num_chains: int | None = None,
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
            sampler. The draws are thinned to follow it, so it needs no exact sampler.
        temperature: The power of the likelihood.
        params: Overrides for the move's `init_params`.
        num_chains: More show smaller faults, down to about `4 / sqrt(num_chains)` in a
            probability. By default 500,000, or as few as 20,000 for large particles.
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
    key = check_key(key)
    check_values("temperature", temperature, lambda v: v.ndim == 0 and np.isfinite(v), "finite")
    sample = pack_function("sample", sample)
    if num_chains is None:
        size = max(num_coordinates(jax.eval_shape(sample.__call__, key)), 1)
        num_chains = int(np.clip(2_000_000 // size, 20_000, 500_000))
    num_chains = check_count("num_chains", num_chains, minimum=_MIN_CHAINS)
    kernel = ais(logdensity, loglikelihood or _flat, move=move, num_mcmc_steps=0)
    draw_key, run_key = jax.random.split(key)
    draws = _draw(sample, draw_key, num_chains)
    first = kernel.init(run_key, draws)
    move_params = kernel.init_params(first, **(params or {}))
    length = check_count("num_moves", num_moves)
    status, live, tables = jax.device_get(
        _follow(run_key, kernel, first, move_params, temperature, length)
    )
    if status != Status.OK:
        raise AssertionError(f"{Status(status).name}. {Status(status).message}")
    names = [*_coordinate_names(draws), "the log density"]
    return _judge(names, *(np.concatenate(table, dtype=float)[:, live] for table in tables))


_draw = compiled(draw_many, static_argnums=2)


def _flat(position: PyTree) -> float:
    return 0.0


@partial(compiled, static_argnums=5)
def _follow(
    key: jax.Array,
    kernel: Sampler,
    first: Any,
    params: PyTree,
    temperature: float,
    num_moves: int,
) -> Any:
    """Return the status, which chains count, and tables of their starts and two later states."""
    weighed, _ = kernel.step(key, kernel.refresh(first), params, temperature)
    assert weighed.cache is not None
    target = kernel.path.at(weighed.temperature, weighed.cache.anchor)
    # Rejection, since a test on weighted chains would take rare heavy ones for a drift.
    chance_key, key = split(key)
    live = jax.random.bernoulli(chance_key, weights.relative(weighed.log_weights))
    # All in one sweep, as in a sampler's step, so that noise which a move reuses shows.
    chains = dataclasses.replace(kernel.mutation, num_moves=num_moves, keep_all=True)
    starts = Starts(first.particles, None, live, Noise.of(key, len(live)).seeds)
    states = chains.apply(target, params, starts).particles

    def after(num_made: int) -> PyTree:
        return jax.tree.map(lambda leaf: leaf[num_made :: num_moves + 1], states)

    def table(particles: PyTree) -> list[jax.Array]:
        leaves = [*jax.tree.leaves(particles), map_particles(target, particles, None)]
        return [leaf.reshape(len(leaf), -1).T for leaf in leaves]

    tables = [table(stage) for stage in map(after, (0, 1, num_moves))]
    failures = {
        Status.UNKNOWN_CATEGORY: ~jnp.all(chains.move.is_in_range(states)),
        Status.INVALID_MOVE: jnp.any(live & ~jnp.isfinite(tables[1][-1] + tables[2][-1])),
    }
    status = or_else(weighed.status, first_failure(failures))
    return status, live, tables


def _judge(names: list[str], *tables: np.ndarray) -> InvarianceReport:
    size = tables[0].shape[1]
    if size < _MIN_CHAINS:
        raise ValueError(
            f"Only {size} draws of the prior passed for draws of the target, too few to show a "
            "fault. Lower temperature, use less data, or raise num_chains."
        )
    # The chains that set the ranks are left out of the test, which keeps it exact.
    num_landmarks = min(size // 20, _MAX_LANDMARKS)
    landmarks = tables[0][:, :num_landmarks]
    first, *later = (table[:, num_landmarks:] for table in tables)
    moved_share = np.any([rows[:-1] != first[:-1] for rows in later], axis=(0, 1)).mean()

    drifts, before = {}, _ranks(landmarks, first)
    for when, rows in zip(("one move", "the last move"), later, strict=True):
        both = (_statistics(names, ranks) for ranks in (before, _ranks(landmarks, rows)))
        for (name, old), (_, new) in zip(*both, strict=True):
            changes = new - old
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
    return InvarianceReport(float(abs(drifts[worst])), limit, float(moved_share), size)


def _ranks(landmarks: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Place each value among its row's landmarks, from -1/2 to 1/2, so that no tail is heavy."""

    def place(marks: np.ndarray, row: np.ndarray) -> np.ndarray:
        below = marks.searchsorted(row)
        is_tied = marks.take(below, mode="clip") == row
        up_to = marks.searchsorted(marks, "right").take(below, mode="clip")
        return (below + np.where(is_tied, up_to, below)) / (2 * len(marks)) - 0.5

    return np.array(list(map(place, np.sort(landmarks, axis=1), rows)))


def _statistics(names: list[str], ranks: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
    for index, (name, row) in enumerate(zip(names, ranks, strict=True)):
        yield f"the location of {name}", row
        yield f"the spread of {name}", row**2
        for quantile in _QUANTILES:
            yield (
                f"the share of {name} below its {quantile:.0%} point",
                1.0 * (row < quantile - 0.5),
            )
        for other in range(index + 1, min(index + 1 + _NUM_NEIGHBOURS, len(names))):
            yield f"the dependence of {name} and {names[other]}", row * ranks[other]


def _coordinate_names(draws: PyTree) -> Iterator[str]:
    for path, leaf in jax.tree.leaves_with_path(draws):
        for index in np.ndindex(leaf.shape[1:]):
            yield f"x{jax.tree_util.keystr(path)}{list(index) or ''}"
