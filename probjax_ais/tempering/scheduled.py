"""AIS on a schedule whose length is not known until the program runs."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax

from probjax_ais._jax.arrays import (
    xp,
)
from probjax_ais.core.pytrees import PyTree, pytree_dataclass
from probjax_ais.population import weights
from probjax_ais.tempering.kernel import Sampler
from probjax_ais.tempering.state import SamplerState


class StepInfo(NamedTuple):
    """The step's `divergence`, and the acceptance rate of its moves."""

    divergence: jax.Array
    acceptance_rate: jax.Array


@pytree_dataclass
class Scheduled:
    """A kernel whose state is the number of steps taken and the sampler's refreshed state.

    Attributes:
        at: A callable pytree, from a step counted from 1 to its temperature and params.
    """

    sampler: Sampler
    at: Callable[[jax.Array], tuple[jax.Array, PyTree]]
    num_steps: jax.Array

    def step(self, key: jax.Array, state: PyTree, no_params: None) -> tuple[PyTree, StepInfo]:
        index, old = state
        temperature, params = self.at(index + 1)
        new, info = tolerating_idle_moves(self.sampler).step(key, old, params, temperature)
        return (index + 1, new), StepInfo(divergence(old, new), info.acceptance_rate)

    def status(self, state: PyTree) -> jax.Array:
        return state[1].status

    def is_done(self, state: PyTree) -> jax.Array:
        return state[0] >= self.num_steps


def tolerating_idle_moves(sampler: Sampler) -> Sampler:
    """Idle moves cost runs that are never resampled only variance, which their weights show."""
    mutation = dataclasses.replace(sampler.mutation, must_mix=False)
    return dataclasses.replace(sampler, mutation=mutation)


def divergence(old: SamplerState, new: SamplerState) -> jax.Array:
    """Return `log(mean(g**2) / mean(g)**2)` for the gains g in weight of the runs that survive.

    The runs count equally. Weighted, a coarse schedule would leave one run to speak for all. It
    is NaN unless two survive.
    """
    live = weights.is_live(new.log_weights)
    gains = xp.where(live, new.log_weights - old.log_weights, -xp.inf)
    excess = xp.expm1(gains - weights.peak(gains))  # Centred, since the gains may all be near 1.
    relative_variance = xp.var(excess, where=live) / (1 + xp.mean(excess, where=live)) ** 2
    return xp.where(xp.sum(live) > 1, xp.log1p(relative_variance), xp.nan)
