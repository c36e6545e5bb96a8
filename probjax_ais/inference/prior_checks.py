"""Whether a sampler and a log density describe the same law."""

import math

import jax
import jax.numpy as jnp

from probjax_ais.adaptation.metric import rough_variances
from probjax_ais.core.pytrees import PyTree
from probjax_ais.inference.model import Law, wrap
from probjax_ais.moves.batch import Rows
from probjax_ais.moves.density import PlainDensity, scalar
from probjax_ais.moves.ensemble import Starts, Task
from probjax_ais.moves.params import MoveParams
from probjax_ais.moves.random_walk import random_walk
from probjax_ais.moves.sweep import sweep
from probjax_ais.population.layout import Layout
from probjax_ais.population.noise import Noise
from probjax_ais.population.particles import count

_NUM_MOVES = 12
# Chance exceeds this once in 1e9 comparisons.
_MAX_SCORE = 6.2


def is_mismatched(key: jax.Array, law: Law, draws: PyTree, batch_size: int | None) -> jax.Array:
    """Whether `draws` are plainly not from `law`.

    If they are, a reversible chain that starts at one is as likely to raise any statistic as
    to lower it.
    """
    layout, size = Layout.of(draws), count(draws)
    density = PlainDensity(scalar("logprior", law))
    before = density.evaluate(Rows(draws, batch_size))
    live = jnp.isfinite(before.values[0])
    variances = rough_variances(draws)
    params = MoveParams(jnp.asarray(1.7 / math.sqrt(layout.size)), variances)
    starts = Starts(draws, before, live, Noise.of(key, size).seeds)
    ensemble = random_walk().ensemble(Task(density, batch_size, False), params, starts)
    moved = sweep(ensemble, live, _NUM_MOVES, False, None)
    assert moved.evaluation is not None

    old, new = layout.to_columns(draws), layout.to_columns(moved.particles)
    if (circles := law.circles(layout)) is not None:
        new = wrap(new, *circles)
    others = jnp.roll(old + new, 1, axis=1) / 2  # Unchanged if any chain is reversed.
    changes = [
        new - old,
        jnp.abs(new - others) - jnp.abs(old - others),
        (moved.evaluation.values[0] - before.values[0])[None],
    ]
    signs = jnp.nan_to_num(jnp.sign(jnp.concatenate(changes)))
    return jnp.any(jnp.abs(signs.sum(axis=1)) > _MAX_SCORE * jnp.sqrt(jnp.abs(signs).sum(axis=1)))
