"""The step that all tempered samplers share: reweight, then resample and move, or halt."""

from collections.abc import Callable
from typing import Any, TypeAlias

import jax
from jax.typing import ArrayLike

from probjax_ais._jax import control
from probjax_ais._jax.arrays import (
    as_float,
    is_host,
    unless_on_host,
    xp,
)
from probjax_ais._jax.control import select
from probjax_ais.core.compilation import compiled
from probjax_ais.core.derivatives import refuse_derivatives, refuse_derivatives_in
from probjax_ais.core.pytrees import PyTree, pytree_dataclass, static
from probjax_ais.core.status import Status
from probjax_ais.core.trace import blank
from probjax_ais.moves.batch import Rows
from probjax_ais.population import weights
from probjax_ais.population.particles import take
from probjax_ais.population.selection import Selection
from probjax_ais.tempering import chain_variance
from probjax_ais.tempering.leg import Leg
from probjax_ais.tempering.mutation import Mutation
from probjax_ais.tempering.paths import Path, Target
from probjax_ais.tempering.rejuvenation import rejuvenate
from probjax_ais.tempering.reweighting import Reweighted, reweight
from probjax_ais.tempering.search import largest_fraction
from probjax_ais.tempering.state import Cache, SamplerInfo, SamplerState

Outcome: TypeAlias = tuple[SamplerState, SamplerInfo]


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

            def advance_afresh() -> Outcome:
                cached = state._replace(cache=self._new_cache(state))
                new, info = self._advance(key, cached, params, temperature)
                return new._replace(cache=None), info

            return _only_if(running, advance_afresh, lambda: state)

        state, params, temperature = refuse_derivatives((state, params, temperature))
        reweighted = self._reweight(state, temperature)
        before, cache = self._locate(state)
        targets = before, self._locate(reweighted.state)[0]

        def resample_and_move() -> Outcome:
            return rejuvenate(
                key, reweighted, params, targets, cache, self.selection, self.mutation
            )

        proceeds = running & (reweighted.state.status == Status.OK)
        outcome = _only_if(proceeds, resample_and_move, lambda: _halt(state, reweighted, running))
        return refuse_derivatives(outcome)

    def reweight(self, state: SamplerState, temperature: Any) -> SamplerState:
        """Take a refreshed state to `temperature` by its weights alone."""
        reweighted, running = self._reweight(state, temperature), state.status == Status.OK
        proceeds = running & (reweighted.state.status == Status.OK)
        return select(proceeds, reweighted.state, _halt(state, reweighted, running))

    def target_of(self, state: SamplerState) -> Target:
        """Return the density that a refreshed state follows."""
        return self._locate(state)[0]

    def _reweight(self, state: SamplerState, temperature: Any) -> Reweighted:
        target, (evaluation, _) = self._locate(state)
        leg = Leg(state.temperature, self._destination(state, temperature))
        gains = target.increments(leg, Rows(state.particles, self.mutation.batch_size), evaluation)
        fraction, stalled = xp.ones((), float), xp.array(False)
        if self.target_ess is not None:
            fraction, stalled = largest_fraction(gains, leg, state.log_weights, self.target_ess)
        logdensities = target.combine(evaluation.values)
        reweighted = reweight(
            state, leg.at(fraction), logdensities, gains(fraction), stalled, self.reject_nan
        )
        return reweighted._replace(state=self._count_variance(reweighted.state))

    def _count_variance(self, state: SamplerState) -> SamplerState:
        variances = xp.full(2, chain_variance.UNKNOWN, float)
        if self.mutation.keep_all and len(state.log_weights) > self.mutation.chain_length:
            sums, length = state.ledger.chain_variances, self.mutation.chain_length
            variances = chain_variance.add_step(sums, state.log_weights, length)
        return state._replace(ledger=state.ledger._replace(chain_variances=variances))

    def _destination(self, state: SamplerState, temperature: Any) -> jax.Array:
        """Return the scheduled temperature, or else the final one, shaped like the state's."""
        name = "temperature"
        if temperature is None:
            name, temperature = "final_temperature", self.final_temperature
        array, shape = xp.asarray(temperature, state.temperature.dtype), state.temperature.shape
        if array.shape not in ((), shape):
            raise ValueError(
                f"{name} has shape {array.shape}, but the state's temperature has shape {shape}. "
                "For data tempering, start with init(key, particles, xp.zeros(num_observations))."
            )
        return xp.broadcast_to(array, shape)

    def _new_cache(self, state: SamplerState) -> Cache:
        anchor = self.path.find_anchor(Rows(state.particles, self.mutation.batch_size))
        target = self.path.at(state.temperature, anchor)
        refuse_derivatives_in(target.outputs, state.ledger.offender)
        return Cache(self.mutation.evaluate(target, state.particles), anchor)

    def _locate(self, state: SamplerState) -> tuple[Target, Cache]:
        """Return the state's current density, and its cache, computed if it has none."""
        cache = state.cache or self._new_cache(state)
        return self.path.at(state.temperature, cache.anchor), cache


def _halt(old: SamplerState, reweighted: Reweighted, running: jax.Array) -> SamplerState:
    """Keep the last good population. An estimate of Z = 0 is good, though it ends the run."""
    new, _, blame = reweighted
    offender = select(running, take(old.particles, xp.argmax(blame)), old.ledger.offender)
    stopped = old._replace(
        status=xp.where(running, new.status, old.status),
        ledger=old.ledger._replace(offender=offender),
    )
    is_zero = running & (new.status == Status.ZERO_WEIGHTS)
    return select(is_zero, new, stopped)


def _only_if(
    condition: jax.Array,
    step: Callable[[], Outcome],
    otherwise: Callable[[], SamplerState],
) -> Outcome:
    """Take the step, or else do no work and say so in the info."""
    traced = unless_on_host(jax.jit)(step)  # Traced once, for the shape of the info and the branch.
    no_info = None if is_host() else blank(jax.eval_shape(traced)[1])

    def idle() -> Outcome:
        state = otherwise()
        return state, SamplerInfo(
            ess=weights.ess(state.log_weights),
            resampled=xp.array(False),
            ancestors=xp.arange(len(state.log_weights), dtype=xp.int32),
            num_moves=xp.zeros((), float),
            acceptance_rate=no_info.acceptance_rate if no_info else as_float(xp.nan),
            move=no_info and no_info.move,
        )

    return control.cond(condition, traced, idle)
