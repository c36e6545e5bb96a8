"""Adaptive SMC that tunes its move after each step, for the pilots of `infer` and for `update`."""

import dataclasses
from typing import NamedTuple

import jax
from jax.typing import ArrayLike

from probjax_ais._jax.arrays import as_float, xp
from probjax_ais._jax.control import when
from probjax_ais.core.pytrees import PyTree
from probjax_ais.core.status import Status
from probjax_ais.moves.adaptive_hmc import AdaptiveHmc
from probjax_ais.population.noise import fork
from probjax_ais.population.particles import count, take
from probjax_ais.tempering.kernel import Sampler
from probjax_ais.tempering.state import SamplerInfo, SamplerState


class TunedSmc(NamedTuple):
    """A population with its move's params, and what it has cost so far.

    Attributes:
        num_moves: That each chain has made.
        num_evaluations: Of the density, those of the first population included.
    """

    population: SamplerState
    params: PyTree
    adaptor_state: PyTree
    num_steps: jax.Array
    num_moves: jax.Array
    num_evaluations: jax.Array

    @classmethod
    def start(cls, sampler: Sampler, population: SamplerState) -> "TunedSmc":
        """Begin with a population that `sampler` has evaluated."""
        move, params = sampler.mutation.move, sampler.init_params(population)
        if isinstance(move, AdaptiveHmc):
            params = move.fit_metric(sampler.target_of(population), population, params)
        adaptor_state = sampler.default_adaptation().init(population, params)
        size = as_float(count(population.particles))
        return cls(population, params, adaptor_state, xp.int32(0), as_float(0), size)

    def step(
        self, key: jax.Array, sampler: Sampler, max_moves: ArrayLike
    ) -> tuple["TunedSmc", SamplerInfo]:
        """Reweight, resample, move up to `max_moves` times, and tune the move."""
        capped = dataclasses.replace(sampler, mutation=sampler.mutation.with_cap(max_moves))
        population, info = capped.step(fork(key, self.num_steps), self.population, self.params)

        def tune(old: PyTree) -> PyTree:
            return sampler.default_adaptation().update(old[0], population, old[1], info)

        is_sound = population.status == Status.OK
        adaptor_state, params = when(is_sound, tune, (self.adaptor_state, self.params))
        spent = self.num_evaluations + info.num_moves * self.cost_of_move(sampler)
        num_moves = self.num_moves + info.num_moves
        return TunedSmc(
            population, params, adaptor_state, self.num_steps + 1, num_moves, spent
        ), info

    def is_open(self, max_steps: int) -> jax.Array:
        """Whether the run is sound, and short of temperature 1 and of `max_steps`."""
        is_sound, is_short = self.population.status == Status.OK, self.population.temperature != 1
        return is_sound & is_short & (self.num_steps < max_steps)

    def cost_of_move(self, sampler: Sampler) -> jax.Array:
        """Return the evaluations in one move of the whole population."""
        particles = self.population.particles
        each = sampler.mutation.move.num_evaluations(self.params, take(particles, 0))
        return count(particles) * as_float(each)


def has_usable_gradient(population: SamplerState) -> jax.Array:
    """Whether the gradient is finite at most of the particles where the density is."""
    assert population.cache is not None
    values, gradients = population.cache.evaluation
    live = xp.isfinite(values[0] + values[1])
    is_finite = xp.all(xp.isfinite(sum(gradients)), axis=0) if gradients else True
    return 2 * xp.sum(live & is_finite) >= xp.sum(live)
