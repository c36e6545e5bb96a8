"""The step that all tempered samplers share: choose a temperature, reweight, and move."""

from functools import partial
from typing import Any

import jax
from jax.typing import ArrayLike

from probjax_ais._jax import control
from probjax_ais._jax.arrays import (
    as_float,
    unless_on_host,
    xp,
)
from probjax_ais.core.compilation import compiled
from probjax_ais.core.derivatives import refuse_derivatives, refuse_derivatives_in
from probjax_ais.core.pytrees import PyTree, pytree_dataclass, static
from probjax_ais.core.status import Status
from probjax_ais.core.trace import blank
from probjax_ais.densities.batch import Rows
from probjax_ais.densities.paths import Path, Target
from probjax_ais.densities.segment import Segment
from probjax_ais.population.selection import Selection
from probjax_ais.population.step import Weighed, halt, resample_and_move
from probjax_ais.tempering import chain_variance
from probjax_ais.tempering.mutation import Mutation
from probjax_ais.tempering.rejuvenation import rejuvenate
from probjax_ais.tempering.reweighting import reweight
from probjax_ais.tempering.search import largest_fraction
from probjax_ais.tempering.state import Cache, SamplerInfo, SamplerState

type Outcome = tuple[SamplerState, SamplerInfo]


@pytree_dataclass
class TemperingStep:
    """The choices that tell one sampler from another, and the step that follows from them."""

    path: Path
    selection: Selection
    mutation: Mutation
    target_ess: ArrayLike | None
    final_temperature: ArrayLike
    reject_nan: bool = static()

    def is_done(self, state: SamplerState) -> jax.Array | None:
        """Whether an adaptive run is at its final temperature; None on a fixed schedule."""
        if self.target_ess is None:
            return None
        return xp.all(state.temperature == self._destination(state, None))

    @unless_on_host(compiled)
    def _advance(
        self, key: jax.Array, state: SamplerState, params: PyTree, temperature: Any
    ) -> Outcome:
        done = self.is_done(state)
        running = (state.status == Status.OK) & (True if done is None else ~done)
        if state.cache is None:
            # Only a step that is taken evaluates the model.
            blank_cache = blank(jax.eval_shape(self._new_cache, state))
            cache = control.cond(running, self._new_cache, lambda _: blank_cache, state)
            new, info = self._advance(key, state._replace(cache=cache), params, temperature)
            return new._replace(cache=None), info

        state, params, temperature = refuse_derivatives((state, params, temperature))
        weighed, (before, cache) = self._reweight(state, temperature), self._locate(state)
        targets = before, self.target_of(weighed.state)
        move = partial(rejuvenate, key, params, targets, cache, self.mutation)
        new, ess, resampled, ancestors, report = resample_and_move(
            key, state, weighed, self.selection, move, self.mutation.chain_length, running
        )
        num_moves, acceptance_rate, own_info = report or (0, as_float(xp.nan), None)
        num_moves = xp.fmax(as_float(num_moves), 0)  # It is NaN if the step moved nothing.
        info = SamplerInfo(ess, resampled, ancestors, num_moves, acceptance_rate, own_info)
        return refuse_derivatives((new, info))

    def reweight(self, state: SamplerState, temperature: Any) -> SamplerState:
        """Take a refreshed state to `temperature` by its weights alone."""
        return halt(state, self._reweight(state, temperature), state.status == Status.OK)

    def target_of(self, state: SamplerState) -> Target:
        """Return the density that a refreshed state follows."""
        return self._locate(state)[0]

    def _reweight(self, state: SamplerState, temperature: Any) -> Weighed:
        target, (evaluation, _) = self._locate(state)
        segment = Segment(state.temperature, self._destination(state, temperature))
        gains = target.increments(
            segment, Rows(state.particles, self.mutation.batch_size), evaluation
        )
        fraction, stalled = xp.ones((), float), xp.array(False)
        if self.target_ess is not None:
            fraction, stalled = largest_fraction(gains, segment, state.log_weights, self.target_ess)
        logdensities = target.combine(evaluation.values)
        reweighted = reweight(
            state, segment.at(fraction), logdensities, gains(fraction), stalled, self.reject_nan
        )
        return reweighted._replace(state=self._count_variance(reweighted.state))

    def _count_variance(self, state: SamplerState) -> SamplerState:
        variances = xp.full(2, chain_variance.UNKNOWN, float)
        if self.mutation.keep_all and len(state.log_weights) > self.mutation.chain_length:
            sums, length = state.bookkeeping.chain_variances, self.mutation.chain_length
            variances = chain_variance.add_step(sums, state.log_weights, length)
        return state._replace(bookkeeping=state.bookkeeping._replace(chain_variances=variances))

    def _destination(self, state: SamplerState, temperature: Any) -> jax.Array:
        """Return the scheduled temperature, or else the final one, shaped like the state's."""
        name = "temperature"
        if temperature is None:
            name, temperature = "final_temperature", self.final_temperature
        array, shape = xp.asarray(temperature, state.temperature.dtype), state.temperature.shape
        if array.shape not in ((), shape):
            raise ValueError(
                f"{name} has shape {array.shape}, but the state's temperature has shape {shape}. "
                "For data tempering, start with init(key, particles, jnp.zeros(num_observations))."
            )
        return xp.broadcast_to(array, shape)

    def _new_cache(self, state: SamplerState) -> Cache:
        anchor = self.path.find_anchor(Rows(state.particles, self.mutation.batch_size))
        target = self.path.at(state.temperature, anchor)
        refuse_derivatives_in(
            lambda x: [term(x) for term in target.terms], state.bookkeeping.offender
        )
        return Cache(self.mutation.evaluate(target, state.particles), anchor)

    def _locate(self, state: SamplerState) -> tuple[Target, Cache]:
        """Return the state's current density, and its cache, computed if it has none."""
        cache = state.cache or self._new_cache(state)
        return self.path.at(state.temperature, cache.anchor), cache
