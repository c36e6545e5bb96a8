"""Climbing from many points at once to the nearest peak of a density, by L-BFGS."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
from jax.typing import ArrayLike

from probjax_ais._jax import control
from probjax_ais._jax.arrays import xp
from probjax_ais._jax.control import select
from probjax_ais.population.fusion import materialise, sum_rows
from probjax_ais.references.pool import Pool

# Maps positions of shape (d, n) to the target's log density and scores there.
type Evaluate = Callable[[jax.Array], Pool]

# In nats. A climb is over when its next step promises less.
_MIN_GAIN = 0.02


class Climbs(NamedTuple):
    """The state of n climbs.

    Attributes:
        variances: The inverse curvature along each one's last step, shape (n,).
        steps: The last few, newest first, shape (memory, d, n).
        changes: The fall in the score over each; zero where the step showed no curvature.
        lengths: Of the next step, as a multiple of the quasi-Newton one, shape (n,).
    """

    points: Pool
    variances: jax.Array
    steps: jax.Array
    changes: jax.Array
    lengths: jax.Array
    num_steps: jax.Array
    is_open: jax.Array


def climb(
    evaluate: Evaluate,
    starts: Pool,
    height: ArrayLike,
    max_steps: ArrayLike,
    memory: int = 3,
    ceilings: ArrayLike = np.inf,
) -> Climbs:
    """Climb until all have arrived, at a peak or at their ceiling on the log density.

    Peaks are expected at about the log density `height`.
    """

    def step(old: Climbs) -> Climbs:
        move = materialise(old.lengths * _direction(old))
        new, promise = evaluate(old.points.columns + move), sum_rows(move * old.points.scores)
        gain, change = new.logdensities - old.points.logdensities, old.points.scores - new.scores
        curvature, rises = sum_rows(move * change), (gain > 0) & (new.logdensities < ceilings)
        learns = rises & (curvature > 0)
        # To the top of the parabola through both ends; where the density is convex, further out.
        shorter = xp.clip(xp.nan_to_num(promise / (2 * (promise - gain))), 0.1, 0.5)
        return Climbs(
            points=select(rises, new, old.points),
            variances=xp.where(learns, curvature / sum_rows(change**2), old.variances),
            steps=xp.concatenate([xp.where(learns, move, 0)[None], old.steps[:-1]]),
            changes=xp.concatenate([xp.where(learns, change, 0)[None], old.changes[:-1]]),
            lengths=xp.where(learns, 1, old.lengths * xp.where(rises, 3, shorter)),
            num_steps=old.num_steps + 1,
            is_open=xp.any((promise > _MIN_GAIN) | (rises & ~learns & (promise > 0))),
        )

    # On a Gaussian the first step goes half way, so that it stays near its own mode.
    depths = xp.maximum(height - starts.logdensities, 1)
    variances = xp.fmin(depths / sum_rows(starts.scores**2), 1e4)
    nothing, ones = xp.zeros((memory, *starts.columns.shape), float), xp.ones_like(depths)
    first = Climbs(starts, variances, nothing, nothing, ones, xp.int32(0), xp.array(True))
    return control.while_loop(lambda x: x.is_open & (x.num_steps < max_steps), step, first)


def _direction(climbs: Climbs) -> jax.Array:
    """Multiply the scores by the inverse curvature, by Nocedal's two loops."""
    direction, terms = climbs.points.scores, []
    for step, change in zip(climbs.steps, climbs.changes, strict=True):
        curvature = sum_rows(step * change)
        inverse = xp.where(curvature > 0, 1 / curvature, 0)
        share = materialise(inverse * sum_rows(step * direction))
        direction = direction - share * change
        terms.append((step, change, inverse, share))
    direction = climbs.variances * direction
    for step, change, inverse, share in reversed(terms):
        direction = direction + step * materialise(share - inverse * sum_rows(change * direction))
    return direction
