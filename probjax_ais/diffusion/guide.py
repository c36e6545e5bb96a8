"""`Guide`: a denoiser and a twist, both written for one particle."""

import math
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp

from probjax_ais._jax.arrays import finite_or_zero
from probjax_ais.core.derivatives import refuse_derivatives_in
from probjax_ais.core.packing import call_method, pack, pack_function
from probjax_ais.core.pytrees import PyTree, pytree_dataclass, static
from probjax_ais.core.recording import users_precision
from probjax_ais.densities.density import LogDensity, scalar
from probjax_ais.diffusion.schedules import Level, NoiseSchedule, check_schedule
from probjax_ais.diffusion.steering import Outlook, Scene, Steering, Transition, as_shape
from probjax_ais.population.noise import Noise
from probjax_ais.population.rewriting import map_model

Variance = Literal["posterior", "forward"]

# Signal may be this large beside the noise at the first time, and noise beside signal at the last.
_NEGLIGIBLE = 0.1


class Hints(NamedTuple):
    """Each particle's denoised estimate, its log twist's gradient, and its estimate before."""

    denoised: jax.Array
    gradient: jax.Array | None
    previous: jax.Array | None = None


@pytree_dataclass
class Guide(Steering):
    """Steers a diffusion model towards `prior(x) * exp(log_potential(x))`.

    The prior is the law of the model's own sampler at the last of the times.

    Attributes:
        predict: `(key, params, x, t) -> (denoised, log_twist)` for one noisy particle: the
            model's mean of the clean point, shaped like `x`, and any guess at the log of the
            mean of `exp(log_potential)` there. Only the guess may depend on `key`.
        log_potential: Maps one clean particle to a number, such as a log-likelihood.
        schedule: The model's `NoiseSchedule`.
        shape: That of one particle.
        use_gradient: Whether to shift each step along the gradient of the log twist.
        variance: That of a step's noise: "posterior" is exact if the clean point is known, and
            "forward", which is larger, if the data are standard normal under a VP schedule.
        multistep: Whether a "posterior" step extrapolates the denoised estimate from the step
            before, which restores the variance of data of any scale. Without, it is DDPM's step.

    Example:
        >>> from probjax_ais import VPNoiseSchedule, diffusion_smc, expectation, run
        >>> schedule = VPNoiseSchedule()
        >>> def predict(key, params, x, t):  # For standard normal data, tilted by exp(x).
        ...     denoised = schedule.scales(t)[0] * x
        ...     return denoised, denoised
        >>> guide = Guide(predict, lambda x: x, schedule, ())
        >>> sampler, key = diffusion_smc(guide, schedule.times(30)), jax.random.key(0)
        >>> result = run(key, sampler, sampler.init(key, 4096), None, 30)
        >>> bool(abs(expectation(result.state, lambda x: x) - 1) < 0.1)
        True
    """

    predict: Callable[[jax.Array, PyTree, jax.Array, jax.Array], tuple[jax.Array, Any]]
    log_potential: LogDensity
    schedule: NoiseSchedule
    shape: tuple[int, ...] = static()
    use_gradient: bool = static(default=True)
    variance: Variance = static(default="posterior")
    multistep: bool = static(default=True)

    def __post_init__(self) -> None:
        for name in ("predict", "log_potential"):
            object.__setattr__(self, name, pack_function(name, getattr(self, name)))
        object.__setattr__(self, "shape", as_shape(self.shape))
        check_schedule(self.schedule)
        if self.variance not in ("posterior", "forward"):
            raise ValueError(f"variance must be 'posterior' or 'forward', not {self.variance!r}.")

    def spans(self, first: Level, last: Level) -> jax.Array:
        """Whether a grid starts from noise and ends clean, or as near as the schedule gets."""
        most, least = (
            self.schedule.level(t).blur for t in (self.schedule.t_max, self.schedule.t_min)
        )
        is_noise = first.blur >= jnp.minimum(1 / _NEGLIGIBLE, 0.9 * most)
        return is_noise & (last.blur <= jnp.maximum(_NEGLIGIBLE, 1.1 * least))

    def functions(self, params: PyTree, time: jax.Array) -> list[Callable[[jax.Array], Any]]:
        """Return the potential, and the size of the denoised estimate."""
        key = jax.random.key(0)
        return [self.log_potential, lambda x: jnp.abs(self.predict(key, params, x, time)[0])]

    def start(
        self, key: jax.Array, level: Level, num_particles: int, batch_size: int | None
    ) -> tuple[Transition, None]:
        """Draw from the noised law of standard normal data."""
        draws = self._normal(Noise.of(key, num_particles))
        particles = jnp.hypot(level.signal, level.noise) * draws
        denoised = jnp.full_like(draws, jnp.nan) if self._extrapolates else None
        return Transition(particles, jnp.zeros(num_particles), denoised), None

    def look(self, noise: Noise, scene: Scene, particles: jax.Array) -> Outlook:
        """Call `predict` once for each particle."""
        time = scene.stride.start.time

        def twist(x: jax.Array, key: jax.Array) -> tuple[jax.Array, jax.Array]:
            with users_precision():  # Networks keep the precision that they were trained in.
                prediction = call_method(pack(self.predict), "__call__", key, scene.params, x, time)
            denoised, log_twist = self._check(prediction)
            return scalar("The log twist", lambda _: log_twist)(x), denoised

        def look_from(row: tuple[jax.Array, jax.Array]) -> Outlook:
            if not self.use_gradient:
                log_twist, denoised = twist(*row)
                return Outlook(log_twist, Hints(denoised, None))
            (log_twist, denoised), gradient = jax.value_and_grad(twist, has_aux=True)(*row)
            return Outlook(log_twist, Hints(denoised, gradient))

        try:
            log_twist, hints = map_model(look_from, (particles, noise.keys(0)), scene.batch_size)
        except ValueError as error:
            if "Reverse-mode" in str(error) or "JVP" in str(error):
                error.add_note("For a twist that has no gradient, pass use_gradient=False.")
            raise
        return Outlook(log_twist, hints._replace(previous=scene.denoised))

    def advance(self, noise: Noise, scene: Scene, particles: jax.Array, hints: Hints) -> Transition:
        """Take the model's reverse step, shifted along the gradient."""
        (start, end), kept = scene.stride, scene.stride.kept
        mean = end.signal * (kept * particles / start.signal + (1 - kept) * hints.denoised)
        denoised = None if hints.previous is None else hints.denoised
        if hints.previous is not None and self._extrapolates:
            change = finite_or_zero(hints.denoised - hints.previous)
            mean += end.signal * _extrapolation(kept) * change
        spread = jnp.sqrt(1 - kept) * (end.noise if self.variance == "posterior" else start.noise)
        draws, size = self._normal(noise), len(particles)
        if hints.gradient is None:
            return Transition(mean + spread * draws, jnp.zeros(size), denoised)
        shift = _tame((spread * start.signal / end.signal) * hints.gradient.reshape(size, -1))
        log_ratio = -jnp.sum(shift * (draws.reshape(size, -1) + shift / 2), axis=1)
        return Transition(mean + spread * (draws + shift.reshape(draws.shape)), log_ratio, denoised)

    def finish(self, noise: Noise, scene: Scene, particles: jax.Array, hints: Hints) -> Transition:
        """Take the last step, and weigh by the potential."""
        ends, log_ratio, denoised = self.advance(noise, scene, particles, hints)
        refuse_derivatives_in(self.log_potential, ends[0])
        return Transition(ends, log_ratio + self._potentials(ends, scene), denoised)

    @property
    def _extrapolates(self) -> bool:
        return self.multistep and self.variance == "posterior"

    def _potentials(self, points: jax.Array, scene: Scene) -> jax.Array:
        return map_model(scalar("The potential", self.log_potential), points, scene.batch_size)

    def _normal(self, noise: Noise) -> jax.Array:
        return noise.normal(math.prod(self.shape), jnp.result_type(float)).T.reshape(
            -1, *self.shape
        )

    def _check(self, prediction: Any) -> tuple[jax.Array, Any]:
        is_pair = isinstance(prediction, tuple) and len(prediction) == 2
        if not is_pair or jnp.shape(prediction[0]) != self.shape:
            raise ValueError(
                f"predict must return (denoised, log_twist), with shapes {self.shape} and (), but "
                f"returned shapes {jax.tree.map(jnp.shape, prediction)}."
            )
        return jnp.asarray(prediction[0], float), prediction[1]


def _extrapolation(kept: jax.Array) -> jax.Array:
    """Return the share of the denoised estimate's last change that a step adds to its mean.

    That change is the last step's noise through the denoiser's Jacobian, so it has the covariance
    that a step which takes the clean point as known leaves out. With h the fall in log blur, any
    share near h gives second order, and `h - 4 h**2 / 3` cancels that error too for Gaussian data
    on an even grid. Unlike a slope, it stays bounded where a long step follows a short one.
    """
    return 3 / 8 * (1 - kept ** (4 / 3))


def _tame(shifts: jax.Array) -> jax.Array:
    """Bound each row, in units of the step's noise, so that a steep twist flings nothing away."""
    shifts = finite_or_zero(shifts)
    limit = 1 + math.sqrt(shifts.shape[1])
    return shifts * (limit / jnp.maximum(jnp.linalg.norm(shifts, axis=1, keepdims=True), limit))
