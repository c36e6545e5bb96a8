"""The kernel of all tempered samplers: the contract's methods around one step."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from probjax_ais.core.checks import check_values
from probjax_ais.core.contract import Adaptor
from probjax_ais.core.pytrees import PyTree, pytree_dataclass, select, static
from probjax_ais.core.status import Status, first_failure, or_else
from probjax_ais.core.trace import blank
from probjax_ais.moves.batch import Rows
from probjax_ais.moves.ensemble import kernel_of
from probjax_ais.population import weights
from probjax_ais.population.layout import Layout
from probjax_ais.population.particles import count, take
from probjax_ais.tempering import health
from probjax_ais.tempering.leg import Leg
from probjax_ais.tempering.mutation import Mutation
from probjax_ais.tempering.paths import Path, Target
from probjax_ais.tempering.rejuvenation import rejuvenate
from probjax_ais.tempering.reweighting import Reweighted, reweight
from probjax_ais.tempering.search import largest_fraction
from probjax_ais.tempering.selection import Selection
from probjax_ais.tempering.state import Cache, SamplerInfo, SamplerState, initial_state


@pytree_dataclass
class Sampler:
    """The kernel that `smc` and `ais` return. Its state is a `SamplerState`."""

    path: Path
    selection: Selection
    mutation: Mutation
    target_ess: ArrayLike | None
    final_temperature: ArrayLike
    reject_nan: bool = static()

    def init(self, key: jax.Array, particles: PyTree, temperature: Any = 0.0) -> SamplerState:
        """Return an equally weighted population with a log evidence of 0.

        Args:
            key: Unused; every kernel's `init` takes one.
            particles: Draws from the path at `temperature`, so by default from the prior: a
                pytree whose leaves have shape (n, ...).
            temperature: Shape (), or one entry for each term of the log-likelihood.
        """
        self.selection.num_chains(count(particles))
        check_values("temperature", temperature, np.isfinite, "finite")
        return self._init(particles, temperature)

    def init_params(self, state: SamplerState, **overrides: Any) -> PyTree:
        """Return the move's params, which all particles share, with some fields overridden."""
        move = self.mutation.move.unpack()
        if self.mutation.is_built_in:
            return move.params_for(Layout.of(state.particles), overrides)
        position = take(state.particles, jnp.argmax(state.log_weights))
        kernel = kernel_of(move, self.path.at(state.temperature, position))
        return kernel.init_params(kernel.init(jax.random.key(0), position), **overrides)

    def default_adaptation(self) -> Adaptor:
        """Return the move's adaptor. That of `ais` changes nothing, to keep runs independent."""
        if self.selection.scheme is None:
            return Adaptor()
        start: Any = np.zeros(())
        return kernel_of(
            self.mutation.move.unpack(), self.path.at(start, None)
        ).default_adaptation()

    def step(
        self, key: jax.Array, state: SamplerState, params: PyTree, temperature: Any = None
    ) -> tuple[SamplerState, SamplerInfo]:
        """Reweight to the next temperature, resample, and move.

        A state that is done or has failed comes back unchanged.

        Args:
            key: A random key.
            state: The population. From one that `refresh` returned, evaluations carry over.
            params: The move's params.
            temperature: The next one on a fixed schedule, shaped like the state's. Leave it
                out if the sampler has a `target_ess`.
        """
        self._check_schedule(() if temperature is None else (temperature,))
        return self._step(key, state, params, temperature)

    def check_args(self, *args: Any) -> None:
        """Refuse a schedule that is missing, unwanted or not finite."""
        self._check_schedule(args)
        for schedule in args:
            check_values("The schedule in args", schedule, np.isfinite, "finite")

    def refresh(self, state: SamplerState) -> SamplerState:
        """Evaluate this kernel's model at the particles, and clear any failure."""
        return state._replace(
            cache=self._new_cache(state),
            status=first_failure({Status.ZERO_WEIGHTS: jnp.isneginf(state.log_evidence)}),
            ledger=state.ledger._replace(idle_steps=jnp.int32(0)),
        )

    def status(self, state: SamplerState) -> jax.Array:
        """Return the state's `Status` code, shape ()."""
        return state.status

    def is_done(self, state: SamplerState) -> jax.Array | None:
        """Whether an adaptive run is at its final temperature; None on a fixed schedule."""
        if self.target_ess is None:
            return None
        return jnp.all(
            state.temperature == _like(state, "final_temperature", self.final_temperature)
        )

    def finalize(self, state: SamplerState) -> SamplerState:
        """Check what only the end of a run shows, and drop the cache."""
        target, cache = self._locate(state)
        done = self.is_done(state)
        imprecise = health.has_lost_precision(state, target, cache.evaluation)
        failure = first_failure(
            {
                Status.PRECISION_LOST: imprecise if done is None else imprecise & done,
                Status.STUCK: health.is_stuck(state, self.mutation, min_steps=1),
            }
        )
        return state._replace(status=or_else(state.status, failure), cache=None)

    def explain(self, state: SamplerState) -> str:
        """Say where a run stopped, and name a particle that is to blame."""
        state = jax.device_get(state)
        details = f"It stopped at temperature {state.temperature!s}."
        if state.status in (Status.INVALID_DENSITY, Status.OUTSIDE_SUPPORT, Status.INVALID_MOVE):
            details += f" One such particle is {state.ledger.offender!s}."
        return details

    def _check_schedule(self, args: tuple[Any, ...]) -> None:
        if self.target_ess is not None and args:
            raise ValueError(
                "This sampler chooses its temperatures by target_ess, so it takes no schedule. "
                "Drop either target_ess or args."
            )
        if self.target_ess is None and len(args) != 1:
            raise ValueError(
                f"This sampler takes one temperature for each step, but got {len(args)} "
                "arguments. Pass args=(schedule,) to run, or give smc a target_ess."
            )

    @jax.jit
    def _init(self, particles: PyTree, temperature: Any) -> SamplerState:
        state = initial_state(particles, temperature)
        self._new_cache(state)  # Traced, never run: a wrong shape is refused at once.
        return state

    @jax.jit
    def _step(
        self, key: jax.Array, state: SamplerState, params: PyTree, temperature: Any
    ) -> tuple[SamplerState, SamplerInfo]:
        done = self.is_done(state)
        running = (state.status == Status.OK) & (True if done is None else ~done)
        if state.cache is None:

            def step_afresh() -> tuple[SamplerState, SamplerInfo]:
                cached = state._replace(cache=self._new_cache(state))
                new, info = self._step(key, cached, params, temperature)
                return new._replace(cache=None), info

            return _only_if(running, step_afresh, lambda: state)

        new, ess, blame = self._reweight(state, temperature)

        def resample_and_move() -> tuple[SamplerState, SamplerInfo]:
            return rejuvenate(
                key, new, ess, params, *self._locate(new), self.selection, self.mutation
            )

        def halt() -> SamplerState:
            return _halt(state, new, blame, running)

        return _only_if(running & (new.status == Status.OK), resample_and_move, halt)

    def _reweight(self, state: SamplerState, temperature: Any) -> Reweighted:
        target, cache = self._locate(state)
        if self.target_ess is None:
            end = _like(state, "temperature", temperature)
        else:
            end = _like(state, "final_temperature", self.final_temperature)
        leg = Leg(state.temperature, end)
        rows = Rows(state.particles, self.mutation.batch_size)
        increments = target.increments(leg, rows, cache.evaluation)
        fraction, stalled = jnp.ones((), float), jnp.array(False)
        if self.target_ess is not None:
            fraction, stalled = largest_fraction(
                increments, leg, state.log_weights, self.target_ess
            )
        logdensities = target.combine(cache.evaluation.values)
        return reweight(
            state, leg.at(fraction), logdensities, increments(fraction), stalled, self.reject_nan
        )

    def _new_cache(self, state: SamplerState) -> Cache:
        anchor = self.path.find_anchor(Rows(state.particles, self.mutation.batch_size))
        target = self.path.at(state.temperature, anchor)
        return Cache(self.mutation.evaluate(target, state.particles), anchor)

    def _locate(self, state: SamplerState) -> tuple[Target, Cache]:
        """Return the state's current density, and its cache, computed if it has none."""
        cache = state.cache or self._new_cache(state)
        return self.path.at(state.temperature, cache.anchor), cache


def _like(state: SamplerState, name: str, temperature: Any) -> jax.Array:
    """Return `temperature` with the shape and dtype of the state's."""
    array, shape = jnp.asarray(temperature, state.temperature.dtype), state.temperature.shape
    if array.shape not in ((), shape):
        raise ValueError(
            f"{name} has shape {array.shape}, but the state's temperature has shape {shape}. "
            "For data tempering, start with init(key, particles, jnp.zeros(num_observations))."
        )
    return jnp.broadcast_to(array, shape)


def _halt(
    old: SamplerState, new: SamplerState, blame: jax.Array, running: jax.Array
) -> SamplerState:
    """Keep the last good population. An estimate of Z = 0 is good, though it ends the run."""
    offender = select(running, take(old.particles, jnp.argmax(blame)), old.ledger.offender)
    stopped = old._replace(
        status=jnp.where(running, new.status, old.status),
        ledger=old.ledger._replace(offender=offender),
    )
    is_zero = running & (new.status == Status.ZERO_WEIGHTS)
    # Leaves that reweighting did not touch need no pass through memory.
    return jax.tree.map(lambda a, b: a if a is b else jnp.where(is_zero, a, b), new, stopped)


def _only_if(
    condition: jax.Array,
    step: Callable[[], tuple[SamplerState, SamplerInfo]],
    otherwise: Callable[[], SamplerState],
) -> tuple[SamplerState, SamplerInfo]:
    """Take the step, or else do no work and say so in the info."""
    compiled = jax.jit(step)  # Traced once, for the shape of the info and for the branch.
    no_info = blank(compiled.eval_shape()[1])

    def idle() -> tuple[SamplerState, SamplerInfo]:
        state = otherwise()
        return state, SamplerInfo(
            ess=weights.ess(state.log_weights),
            resampled=jnp.array(False),
            ancestors=jnp.arange(len(state.log_weights), dtype=jnp.int32),
            acceptance_rate=no_info.acceptance_rate,
            move=no_info.move,
        )

    return jax.lax.cond(condition, compiled, idle)
