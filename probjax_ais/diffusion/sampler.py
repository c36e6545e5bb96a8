"""`diffusion_smc`: checks of its arguments, and the contract's methods around its step."""

import dataclasses
from functools import partial
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jax.typing import ArrayLike

from probjax_ais._jax.control import select
from probjax_ais._jax.vmap_axis import anywhere_in_batch, for_this_member
from probjax_ais.core import placement
from probjax_ais.core.checks import (
    check_batch_size,
    check_count,
    check_fraction,
    check_key,
    is_traced,
)
from probjax_ais.core.compilation import compiled
from probjax_ais.core.contract import Adaptor
from probjax_ais.core.derivatives import refuse_derivatives
from probjax_ais.core.packing import Code, Packed
from probjax_ais.core.placement import Placement
from probjax_ais.core.pytrees import PyTree, pytree_dataclass, replace_params, static
from probjax_ais.core.status import Status, blame, first_failure, or_else
from probjax_ais.densities.density import scalar
from probjax_ais.densities.rounding import judge_rounding
from probjax_ais.diffusion.schedules import as_input
from probjax_ais.diffusion.state import Bookkeeping, DiffusionInfo, DiffusionState
from probjax_ais.diffusion.steering import Scene, Steering, Stride
from probjax_ais.diffusion.step import Outcome, idle_info, take_step
from probjax_ais.population import weights
from probjax_ais.population.genealogy import Genealogy, judge
from probjax_ais.population.particles import probe_densities, take
from probjax_ais.population.resampling import Scheme, systematic
from probjax_ais.population.reweighting import rejects_nan
from probjax_ais.population.selection import Selection


@pytree_dataclass
class DiffusionSampler:
    """The kernel that `diffusion_smc` returns. Its state is a `DiffusionState`."""

    guide: Code
    times: jax.Array
    selection: Selection
    batch_size: int | None = static()
    reject_nan: bool = static()

    def init(
        self, key: jax.Array, num_particles: int, params: PyTree = None, *, mesh: Mesh | None = None
    ) -> DiffusionState:
        """Draw `num_particles` equally weighted particles of noise at the first time.

        It evaluates no network. Any `params` only have their shapes checked; `run` needs them too.
        The devices of a `mesh` share the population.
        """
        key = check_key(key)
        size = check_count("num_particles", num_particles)
        place = placement.choose(mesh, size)
        state = self._init(placement.spread(place, key), place, size)
        if params is not None:
            jax.eval_shape(self.step, key, state, params)
        return state

    def init_params(self, state: DiffusionState, /, **overrides: Any) -> PyTree:
        """Return the weights that the guide's model holds, if any, with some entries overridden."""
        return replace_params(self.guide.unpack().default_params(), **overrides)

    def default_adaptation(self) -> Adaptor:
        """Return an adaptor that changes nothing."""
        return Adaptor()

    def step(
        self, key: jax.Array, state: DiffusionState, params: PyTree
    ) -> tuple[DiffusionState, DiffusionInfo]:
        """Twist the weights, resample if need be, and move to the next time.

        A state that is finished or has failed comes back unchanged.
        """
        return placement.jit_at(
            state.bookkeeping.placement, DiffusionSampler._step, self, check_key(key), state, params
        )

    @compiled
    def _step(self, key: jax.Array, state: DiffusionState, params: PyTree) -> Outcome:
        state, params = refuse_derivatives((state, params))
        guide = self.guide.unpack()
        index = jnp.minimum(jnp.sum(self.times >= state.time), len(self.times) - 1)
        stride = Stride(guide.schedule.level(state.time), guide.schedule.level(self.times[index]))
        params = guide.default_params() if params is None else params
        memory, denoised = state.bookkeeping.memory, state.bookkeeping.denoised
        scene = Scene(params, memory, denoised, stride, self.batch_size, self.reject_nan)
        running = (state.status == Status.OK) & ~state.finished
        idle = state, idle_info(state)

        def advance() -> Outcome:
            # A run that is continued may be given the same key again.
            own_key = jax.random.fold_in(key, index)
            is_last = index == len(self.times) - 1
            outcome = take_step(own_key, state, guide, scene, self.selection, is_last)
            return select(for_this_member(running), outcome, idle)

        return refuse_derivatives(jax.lax.cond(anywhere_in_batch(running), advance, lambda: idle))

    def check_args(self, *args: Any) -> None:
        """Refuse per-step arguments."""
        if args:
            raise ValueError("diffusion_smc takes its times when it is built. Leave out args.")

    def refresh(self, state: DiffusionState) -> DiffusionState:
        """Clear a failure that other params may mend, and check that the times suit the state."""
        if not isinstance(state, DiffusionState):
            raise TypeError(f"state must come from kernel.init, but got a {type(state).__name__}.")
        status = self._readiness(state.time, state.bookkeeping.memory)
        return state._replace(status=jnp.where(state.finished, state.status, status))

    def status(self, state: DiffusionState) -> jax.Array:
        """Return the state's `Status` code, shape ()."""
        return state.status

    def is_done(self, state: DiffusionState) -> jax.Array:
        """Whether the population has reached the target, shape ()."""
        return state.finished

    def judge(self, state: DiffusionState) -> jax.Array:
        """Return the `Status` code that the estimate of log Z deserves, shape ()."""
        target = scalar("The target", self.guide.unpack().functions(None, state.time)[0])
        rounding = judge_rounding(target, state.particles, state.log_weights, self.batch_size)
        return or_else(rounding, judge(state.bookkeeping.genealogy, state.log_weights))

    def probe(self, state: DiffusionState, params: PyTree) -> jax.Array:
        """Return what the guide's functions give at a few particles."""
        guide = self.guide.unpack()
        params = guide.default_params() if params is None else params
        return probe_densities(guide.functions(params, state.time), state.particles)

    def explain(self, state: DiffusionState) -> str:
        """Say where a run stopped, and name a particle that is to blame."""
        state = jax.device_get(state)
        details = f"It stopped at time {state.time!s}, on a grid of {len(self.times) - 1} steps."
        return f"{details} {blame(state.status, state.bookkeeping.offender)}"

    @partial(compiled, static_argnums=3)
    def _init(self, key: jax.Array, place: Placement | None, size: int) -> DiffusionState:
        return placement.call_at(
            place, partial(DiffusionSampler._start, num_particles=size), self, key
        )

    def _start(self, key: jax.Array, num_particles: int) -> DiffusionState:
        guide, time, zero = self.guide.unpack(), self.times[0], jnp.zeros((), float)
        # A run may be given this very key.
        own_key = jax.random.fold_in(key, np.uint32(2**32 - 1))
        move, memory = guide.start(
            own_key, guide.schedule.level(time), num_particles, self.batch_size
        )
        return DiffusionState(
            particles=move.particles,
            log_weights=weights.uniform(num_particles),
            time=time,
            log_evidence=zero,
            finished=jnp.array(False),
            status=self._readiness(time, memory),
            nan_share=zero,
            bookkeeping=Bookkeeping(
                log_twist=-move.log_factors,
                evidence_remainder=zero,
                offender=take(move.particles, 0),
                memory=memory,
                denoised=move.denoised,
                genealogy=Genealogy.start(num_particles),
                placement=placement.current(),
            ),
        )

    def _readiness(self, time: jax.Array, memory: PyTree) -> jax.Array:
        has_times = jnp.all(_assess(self.guide, self.times)) & (time > self.times[-1])
        status = first_failure({Status.INVALID_TIMES: ~has_times})
        return or_else(status, self.guide.unpack().status(memory))


def diffusion_smc(
    guide: Steering,
    times: ArrayLike,
    *,
    resampling_threshold: float = 0.5,
    resampling: Scheme = systematic,
    batch_size: int | None = None,
    on_nan: Literal["raise", "reject"] = "raise",
) -> DiffusionSampler:
    """Sequential Monte Carlo along a reverse diffusion, from noise to a weighted population.

    The guide's twist steers the particles and chooses which to resample. The last twist is the
    target itself, so Z is estimated without bias whatever the earlier ones are.

    Args:
        guide: A `Guide`, or the result of `score_guide` or `neural.diffusion_guide`.
        times: Falling times of the guide's schedule, shape (num_steps + 1,), such as
            `schedule.times(num_steps)`.
        resampling_threshold: Resample when the ESS fraction is below this.
        resampling: A scheme from `probjax_ais.resampling`, or a function like them.
        batch_size: Evaluate the model at no more than this many points at once.
        on_nan: Whether a target that is NaN in the last step stops the run or counts as zero.

    Example:
        >>> from probjax_ais import VPNoiseSchedule, run, score_guide
        >>> schedule = VPNoiseSchedule()
        >>> guide = score_guide(lambda x: -jnp.abs(x).sum(), schedule, (2,), num_inner=8)
        >>> sampler = diffusion_smc(guide, schedule.times(20))
        >>> init_key, key = jax.random.split(jax.random.key(0))
        >>> result = run(key, sampler, sampler.init(init_key, 1024), None, 20)
        >>> bool(abs(result.log_evidence - jnp.log(4)) < 0.2)
        True
    """
    if not isinstance(guide, Steering):
        raise TypeError(
            "guide must be a Guide, or come from score_guide or neural.diffusion_guide, but got "
            f"a {type(guide).__name__}."
        )
    check_fraction("resampling_threshold", resampling_threshold, allow_one=True)
    guide = dataclasses.replace(guide, schedule=as_input(guide.schedule))  # type: ignore[type-var]
    packed, times = Packed.of(guide), jnp.asarray(times, float)
    _check_times(packed, times)
    return DiffusionSampler(
        guide=packed,
        times=times,
        selection=Selection.of(resampling, resampling_threshold),
        batch_size=check_batch_size(batch_size),
        reject_nan=rejects_nan(on_nan),
    )


@compiled
def _assess(packed: Code, times: jax.Array) -> jax.Array:
    """Which of the requirements in `_check_times` hold, shape (4,)."""
    guide = packed.unpack()
    levels = guide.schedule.level(times)
    blurs = jnp.broadcast_to(levels.blur, times.shape)
    sharpens = jnp.isfinite(blurs[0]) & (blurs[0] > blurs[-1]) & (blurs[-1] > 0)
    return jnp.array(
        [
            jnp.all(jnp.diff(times) < 0),
            jnp.all(guide.schedule.has_time(times)),
            sharpens & jnp.all(jnp.diff(blurs) <= 0),
            guide.spans(guide.schedule.level(times[0]), guide.schedule.level(times[-1])),
        ]
    )


def _check_times(guide: Code, times: jax.Array) -> None:
    if times.ndim != 1 or len(times) < 2:
        raise ValueError(f"times must be a vector of 2 or more, but got shape {times.shape}.")
    if is_traced(holds := _assess(guide, times)):
        return
    schedule = guide.unpack().schedule
    requirements = (
        "fall strictly, from noise to data",
        f"lie between the schedule's t_min={schedule.t_min} and t_max={schedule.t_max}, and be "
        "whole numbers if it is discrete",
        "be ones at which the schedule's noise over signal is finite, positive and falling",
        f"start near t_max={schedule.t_max}, where the model's law is all noise, and end near "
        f"t_min={schedule.t_min}, where it is clean",
    )
    for met, requirement in zip(np.asarray(holds), requirements, strict=True):
        if not met:
            shown = np.array2string(np.asarray(times), threshold=12)
            raise ValueError(f"times must {requirement}, but got {shown}.")
