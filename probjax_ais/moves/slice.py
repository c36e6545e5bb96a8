"""Slice sampling along a random direction."""

from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp

from probjax_ais._jax.control import select
from probjax_ais.core.pytrees import PyTree, pytree_dataclass, static
from probjax_ais.densities.batch import Evaluation
from probjax_ais.densities.batched import BatchedDensity, Points
from probjax_ais.moves.continuous import ContinuousMove
from probjax_ais.moves.metropolis import MoveInfo, is_invalid
from probjax_ais.moves.params import Metric
from probjax_ais.population.fusion import materialise, sum_rows
from probjax_ais.population.noise import Noise

_MAX_WIDTHS = 16
# Giving up after a fixed number of draws keeps the move exact: the way back takes as many.
_MAX_DRAWS = 64


def slice_sampler(*, dense: bool = False) -> ContinuousMove:
    """Slice sampling along a random direction, by stepping out and shrinking.

    It needs no gradient, and moves even if its step size is far too large. Its params are
    `MoveParams`: `step_size` is the width of the first interval, which may grow 16-fold. Its
    `acceptance_rate` is one over the number of draws that it took to finish in the slice.

    Args:
        dense: Whether the metric is a (d, d) matrix rather than a (d,) diagonal.

    Example:
        >>> chain = slice_sampler()(lambda x: jnp.where(jnp.abs(x) < 1e-3, 0.0, -jnp.inf))
        >>> key = jax.random.key(0)
        >>> state = chain.init(key, 0.0)
        >>> state, _ = chain.step(key, state, chain.init_params(state))
        >>> bool(0 < abs(state.position) < 1e-3)
        True
    """
    return SliceSampler(dense)


class _Search(NamedTuple):
    """Each chain's interval along its line, on which it sits at 0. Every field has shape (n,)."""

    low: jax.Array
    high: jax.Array
    steps_down: jax.Array  # How often each end may still step out.
    steps_up: jax.Array
    num_draws: jax.Array
    num_invalid: jax.Array
    is_open: jax.Array
    distance: jax.Array
    evaluation: Evaluation


@pytree_dataclass
class SliceSampler(ContinuousMove):
    """See `slice_sampler`."""

    needs_gradients: ClassVar[bool] = False
    target_acceptance: ClassVar[float] = 0.65
    spare_rows: ClassVar[int] = 2 + _MAX_DRAWS
    dense: bool = static()

    def default_step_size(self, size: int) -> float:
        return 5.0

    def num_evaluations(self, params: Any, particle: PyTree) -> int:
        return 12  # About what the slowest chain of a tuned population takes.

    def transition(
        self,
        noise: Noise,
        current: Points,
        metric: Metric,
        batched: BatchedDensity,
        live: jax.Array,
    ) -> tuple[Points, MoveInfo]:
        size, dtype = batched.layout.size, batched.layout.dtype
        level, offset, share = (noise.skip(row).uniform(dtype) for row in range(3))
        normals = materialise(noise.skip(3).normal(size, dtype))
        direction = materialise(metric.displace(normals / jnp.sqrt(sum_rows(normals**2))))

        # Each chain goes through the stages at its own pace, so all wait for the slowest once.
        def probe(old: _Search) -> _Search:
            lowers = old.steps_down > 0
            raises = ~lowers & (old.steps_up > 0)
            draws = old.is_open & ~lowers & ~raises
            uniform = noise.skip(3 + size).skip(old.num_draws).uniform(dtype)
            drawn = old.low + uniform * (old.high - old.low)
            trial = materialise(jnp.select([lowers, raises, draws], [old.low, old.high, drawn], 0))
            evaluation = batched.visit(current.columns + trial * direction).evaluation
            rise = batched.rise(current.evaluation, evaluation)
            is_inside = (rise >= jnp.log(level)) & ~is_invalid(rise)
            lands, shrinks = draws & is_inside, draws & ~is_inside
            num_draws = old.num_draws + draws
            return _Search(
                jnp.where(shrinks & (trial < 0), trial, old.low - (lowers & is_inside)),
                jnp.where(shrinks & (trial > 0), trial, old.high + (raises & is_inside)),
                jnp.where(lowers, (old.steps_down - 1) * is_inside, 0),
                jnp.where(raises, (old.steps_up - 1) * is_inside, old.steps_up),
                num_draws,
                old.num_invalid + (old.is_open & is_invalid(rise)),
                old.is_open & ~lands & (num_draws < _MAX_DRAWS),
                *select(lands, (trial, evaluation), (old.distance, old.evaluation)),
            )

        down = jnp.ceil(_MAX_WIDTHS * share).astype(jnp.int32) - 1
        steps, zeros = (live * down, live * (_MAX_WIDTHS - 1 - down)), jnp.zeros_like(down)
        nowhere = jnp.zeros_like(offset), current.evaluation
        first = _Search(-offset, 1 - offset, *steps, zeros, zeros, live, *nowhere)
        last = jax.lax.while_loop(lambda search: jnp.any(search.is_open), probe, first)
        columns = current.columns + last.distance * direction
        has_moved = sum_rows((columns != current.columns).astype(dtype)) > 0
        rate = has_moved / jnp.maximum(last.num_draws, 1).astype(float)
        return Points(columns, last.evaluation), MoveInfo(rate, last.num_invalid.astype(float))
