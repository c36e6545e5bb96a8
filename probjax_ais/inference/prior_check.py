"""Whether a sampler and a log density describe the same law.

If they do, a reversible chain that starts at a draw is as likely to raise any statistic as to
lower it. A first look moves all coordinates. If one of them looks suspect, fresh chains move it
alone, which shows far smaller faults.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
from jax.typing import ArrayLike

from probjax_ais._jax import control
from probjax_ais._jax.arrays import as_float, xp
from probjax_ais.adaptation.metric import rough_variances
from probjax_ais.core.pytrees import PyTree, pytree_dataclass
from probjax_ais.densities.batch import Batch, Evaluation, Rows
from probjax_ais.densities.density import PlainDensity
from probjax_ais.densities.unconstrained import wrap
from probjax_ais.inference.model import Model
from probjax_ais.inference.problem import Problem
from probjax_ais.moves.ensemble import Starts, Task
from probjax_ais.moves.params import MoveParams
from probjax_ais.moves.random_walk import random_walk
from probjax_ais.moves.sweep import sweep
from probjax_ais.population.noise import Noise, fork
from probjax_ais.references.pool import Pool

NUM_CHAINS = 1536
_NUM_MOVES, _NUM_CLOSER_LOOKS = 12, 8
# Chance exceeds this once in 1e9 comparisons.
MAX_SCORE = 6.2
# At most this share of sound priors earns a closer look.
_SUSPECT_SHARE = 0.01


def is_mismatched(
    key: jax.Array, problem: Problem, draw: Callable[[jax.Array], PyTree], pool: Pool | None
) -> jax.Array:
    """Whether `draw(key)` plainly does not follow the prior. A `pool` of draws has its scores."""
    size, model, anchor = problem.layout.size, problem.model, problem.anchor
    circles = problem.prior.circles(problem.layout)
    threshold = math.sqrt(2 * math.log(4 * size / _SUSPECT_SHARE))
    stein = xp.zeros(size, float) if pool is None else _stein_scores(pool)

    def look(carry: tuple[Any, ...]) -> tuple[Any, ...]:
        index, _, suspect, totals, _ = carry
        is_first = index == 0
        moving = is_first | (xp.arange(size) == suspect)
        draws = draw(fork(key, 2 * index))
        counts = count_drifts(fork(key, 2 * index + 1), model, anchor, draws, circles, moving)
        totals = xp.where(index > 1, totals, 0) + counts  # The first look chose the suspect.
        scores = scores_of(totals)
        doubts = xp.maximum(xp.maximum(scores[:size], scores[size:-1]), stein)
        suspect = xp.where(is_first, xp.argmax(doubts).astype(xp.int32), suspect)
        fails = xp.max(scores) > MAX_SCORE
        goes_on = xp.where(is_first, xp.max(doubts) > threshold, index < _NUM_CLOSER_LOOKS)
        return index + 1, goes_on & ~fails, suspect, totals, fails

    zero, totals = xp.int32(0), xp.zeros((2, 2 * size + 1), float)
    first = zero, xp.array(True), zero, totals, xp.array(False)
    return control.while_loop(lambda carry: carry[1], look, first)[-1]


def count_drifts(
    key: jax.Array,
    model: Model,
    anchor: PyTree,
    draws: PyTree,
    circles: tuple[jax.Array, jax.Array] | None,
    moving: ArrayLike = True,
) -> jax.Array:
    """Move some coordinates of the draws, and count the changes, shape (2, 2d + 1).

    The rows are the rises less the falls, and both together. The columns are each coordinate,
    its distance from another chain's, and the log density.
    """
    batch = Rows(draws, model.profile.batch_size).as_columns()
    layout, old, density = batch.layout, batch.matrix, _Prior(model.path.logprior, model, anchor)
    before, moving = density.evaluate(batch), xp.broadcast_to(moving, layout.size)
    live = xp.isfinite(before.values[0])
    step_size = 1.7 / xp.sqrt(xp.sum(moving, dtype=float))
    params = MoveParams(step_size, xp.where(moving, rough_variances(draws), 0))
    starts = Starts(draws, before, live, Noise.of(key, len(live)).seeds)
    task = Task(density, batch.batch_size, False)
    moved = sweep(
        random_walk().ensemble(task, params, starts), live, _NUM_MOVES, False, None, False
    )
    assert moved.evaluation is not None

    new = layout.to_columns(moved.particles)
    if circles is not None:
        new = wrap(new, *circles)
    others = xp.roll(old + new, 1, axis=1) / 2  # Unchanged if any chain is reversed.
    rise = moved.evaluation.values[0] - before.values[0]
    changes = new - old, xp.abs(new - others) - xp.abs(old - others), rise[None]
    signs = as_float(xp.nan_to_num(xp.sign(xp.concatenate(changes))))
    return xp.stack([signs.sum(axis=1), xp.abs(signs).sum(axis=1)])


def scores_of(counts: jax.Array) -> jax.Array:
    """Return each drift in standard errors."""
    return xp.abs(counts[0]) / xp.sqrt(xp.maximum(counts[1], 1))


@pytree_dataclass
class _Prior(PlainDensity):
    model: Model
    anchor: PyTree

    def evaluate(self, batch: Batch) -> Evaluation:
        return self.model.evaluate(batch, self.anchor, False).first()


def _stein_scores(pool: Pool) -> jax.Array:
    """Return, for each coordinate, how far `h' + h * score` is from a mean of zero.

    Each h vanishes outside the bulk of the draws. A density that jumps there upsets the identity,
    so this only chooses what to look at.
    """
    centred = pool.columns - xp.mean(pool.columns, axis=1, keepdims=True)
    reach = 5 * xp.mean(xp.abs(centred), axis=1, keepdims=True)
    x, scores = centred / reach, pool.scores * reach
    low = xp.maximum(xp.min(x, axis=1, keepdims=True), -1)
    high = xp.minimum(xp.max(x, axis=1, keepdims=True), 1)
    bump = (x - low) * (high - x)
    for_location = low + high - 2 * x + bump * scores
    terms = xp.where(bump > 0, xp.stack([for_location, bump + x * for_location]), 0)
    return xp.max(xp.nan_to_num(xp.abs(terms.sum(axis=2)) / xp.sqrt((terms**2).sum(axis=2))), 0)
