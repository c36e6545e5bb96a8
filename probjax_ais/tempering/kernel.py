"""The contract's methods around the tempering step."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from probjax_ais._jax.arrays import (
    xp,
)
from probjax_ais.core import placement, recording
from probjax_ais.core.checks import check_key, check_values
from probjax_ais.core.compilation import compiled
from probjax_ais.core.contract import Adaptor
from probjax_ais.core.placement import Placement
from probjax_ais.core.pytrees import PyTree, pytree_dataclass
from probjax_ais.core.recording import Signature
from probjax_ais.core.status import Status, blame, first_failure, or_else
from probjax_ais.densities.paths import Target
from probjax_ais.densities.rounding import judge_rounding
from probjax_ais.moves.trials import TRIAL_TEMPERATURE, try_moves
from probjax_ais.population.genealogy import Genealogy, judge
from probjax_ais.population.particles import count, probe_densities, take
from probjax_ais.tempering import health
from probjax_ais.tempering.mutation import Mutation
from probjax_ais.tempering.state import SamplerInfo, SamplerState, initial_state
from probjax_ais.tempering.step import TemperingStep


@pytree_dataclass
class Sampler(TemperingStep):
    """The kernel that `smc` and `ais` return. Its state is a `SamplerState`."""

    def init(
        self, key: jax.Array, particles: PyTree, temperature: Any = 0.0, *, mesh: Mesh | None = None
    ) -> SamplerState:
        """Return an equally weighted population with a log evidence of 0.

        Args:
            key: Unused; every kernel's `init` takes one.
            particles: Draws from the path at `temperature`, so by default from the prior: a
                pytree whose leaves have shape (n, ...).
            temperature: Shape (), or one entry for each term of the log-likelihood.
            mesh: Devices to share the population. Particles that are sharded along their first
                axis need none, except under `jit` on a mesh with Auto axes.
        """
        num_chains = self.mutation.num_chains(count(particles))
        if place := placement.choose(mesh, count(particles), particles):
            place.check_divides("The number of waste-free chains", num_chains)
        check_values("temperature", temperature, np.isfinite, "finite")
        state = _start(place, placement.spread(place, particles), temperature)
        self._check_shapes(state)
        return state

    def init_params(self, state: SamplerState, /, **overrides: Any) -> PyTree:
        """Return the move's params, which all particles share, with some fields overridden.

        Given no override at all, `smc` sizes a built-in move's metric by the spread of the
        particles. Otherwise the metric starts as the identity.
        """

        def probe() -> tuple[Target, PyTree]:
            position = placement.jit_at(state.bookkeeping.placement, _heaviest, state)
            return self.path.at(state.temperature, position), position

        if not overrides and self.selection.scheme is not None:
            overrides = placement.jit_at(
                state.bookkeeping.placement, _rough_overrides, self.mutation, state
            )
        return self.mutation.move.params_for(state.particles, overrides, probe)

    def default_adaptation(self) -> Adaptor:
        """Return the move's adaptor. That of `ais` changes nothing, to keep runs independent."""
        if self.selection.scheme is None:
            return Adaptor()
        start: Any = np.zeros((), np.float32)
        return self.mutation.move.adaptor(self.path.at(start, None))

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
        return placement.jit_at(
            state.bookkeeping.placement,
            Sampler._advance,
            self,
            check_key(key),
            state,
            params,
            temperature,
        )

    def check_args(self, *args: Any) -> None:
        """Refuse a schedule that is missing, unwanted or not finite."""
        self._check_schedule(args)
        for schedule in args:
            check_values("The schedule in args", schedule, np.isfinite, "finite")

    def refresh(self, state: SamplerState) -> SamplerState:
        """Evaluate this model at the particles, and clear failures that steps can mend."""
        if not isinstance(state, SamplerState):
            raise TypeError(f"state must come from kernel.init, but got a {type(state).__name__}.")
        cleared = first_failure({Status.ZERO_WEIGHTS: xp.isneginf(state.log_evidence)})
        done = self.is_done(state)
        return state._replace(
            status=cleared if done is None else xp.where(done, state.status, cleared),
            bookkeeping=state.bookkeeping._replace(idle_steps=xp.int32(0)),
            cache=self._new_cache(state),
        )

    def status(self, state: SamplerState) -> jax.Array:
        """Return the state's `Status` code, shape ()."""
        return state.status

    def finalize(self, state: SamplerState) -> SamplerState:
        """Check what only the end of a run shows, and drop the cache."""
        failure = first_failure({Status.STUCK: health.is_stuck(state, self.mutation, min_steps=1)})
        return state._replace(status=or_else(state.status, failure), cache=None)

    def judge(self, state: SamplerState) -> jax.Array:
        """Return the `Status` code that the estimate of log Z deserves, shape ()."""
        target, batch_size = (
            self.path.at(state.temperature, _heaviest(state)),
            self.mutation.batch_size,
        )
        rounding = judge_rounding(target, state.particles, state.log_weights, batch_size)
        return or_else(rounding, judge(state.bookkeeping.genealogy, state.log_weights))

    def probe(self, state: SamplerState, params: PyTree) -> jax.Array:
        """Return the model's densities at a few particles, with all the data switched on."""
        target, cache = self._locate(state)
        end = self.path.at(jnp.ones_like(state.temperature), cache.anchor)
        return probe_densities([*target.terms, end], state.particles)

    def try_moves(self, state: SamplerState, params: PyTree) -> PyTree:
        """Return what a user's moves do at a few particles, by which a checkpoint knows them."""
        temperature = jnp.full_like(state.temperature, TRIAL_TEMPERATURE)
        target = self.path.at(temperature, self._locate(state)[1].anchor)
        return try_moves(self.mutation.move, target, params, state.particles)

    def explain(self, state: SamplerState) -> str:
        """Say where a run stopped, and name a particle that is to blame."""
        where = f"It stopped at temperature {jax.device_get(state.temperature)!s}."
        return f"{where} {blame(state.status, state.bookkeeping.offender)}"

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

    def _check_shapes(self, state: SamplerState) -> None:
        """Refuse at once a model that does not suit the particles. Once is enough."""
        if recording.current() is not None:
            return
        types = Signature.of((state.particles, state.temperature))[0]
        if types not in (checked := vars(self).setdefault("_checked_types", set())):
            jax.eval_shape(partial(_evaluate, self), state)
            checked.add(types)


@jax.jit
def _start(place: Placement | None, particles: PyTree, temperature: Any) -> SamplerState:
    return placement.call_at(place, _with_founders, particles, temperature)


def _with_founders(particles: PyTree, temperature: Any) -> SamplerState:
    state, genealogy = initial_state(particles, temperature), Genealogy.start(count(particles))
    return state._replace(bookkeeping=state.bookkeeping._replace(genealogy=genealogy))


@compiled
def _evaluate(kernel: Sampler, state: SamplerState) -> Any:
    return placement.call_at(state.bookkeeping.placement, Sampler._new_cache, kernel, state)


def _heaviest(state: SamplerState) -> PyTree:
    return take(state.particles, jnp.argmax(state.log_weights))


def _rough_overrides(mutation: Mutation, state: SamplerState) -> dict[str, Any]:
    return mutation.move.rough_overrides(state.particles)
