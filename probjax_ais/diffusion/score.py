"""`score_guide`: a reverse diffusion for an unnormalised density, with no model.

It runs in the frame of a fitted mixture, with each coordinate noised in proportion to its spread.
Densities are those of `noisy = particle / signal`, which is the clean point plus a blur.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from probjax_ais.core.checks import check_count, check_values
from probjax_ais.core.derivatives import refuse_derivatives_in
from probjax_ais.core.packing import Code, pack_function
from probjax_ais.core.pytrees import pytree_dataclass, static
from probjax_ais.core.status import Status, first_failure
from probjax_ais.densities.batch import Columns
from probjax_ais.densities.density import LogDensity, has_reverse_mode, nan_as_zero, scalar
from probjax_ais.diffusion.hidden_modes import add_hidden_modes
from probjax_ais.diffusion.inner import Belief, Sums, sample_inner
from probjax_ais.diffusion.refitting import Warmup
from probjax_ais.diffusion.schedules import Level, NoiseSchedule, check_schedule
from probjax_ais.diffusion.steering import Outlook, Scene, Steering, Transition, as_shape
from probjax_ais.diffusion.warmup import warm_up
from probjax_ais.population import exchange
from probjax_ais.population.batching import cost_of
from probjax_ais.population.fusion import sum_rows
from probjax_ais.population.layout import Layout
from probjax_ais.population.noise import Noise
from probjax_ais.references.pool import Pool
from probjax_ais.references.search import MAX_SEARCH_SIZE

# The twist counts the mixture's own answer as this many draws, so it is never zero.
_PRIOR_DRAWS = 4.0


class Hints(NamedTuple):
    """How far each clean point lies from the mixture's guess, and one draw of it."""

    shift: jax.Array
    last_move: Transition


@pytree_dataclass
class ScoreGuide(Steering):
    """The guide that `score_guide` returns. Its memory is the `Warmup` of the warm-up."""

    log_target: Code
    schedule: NoiseSchedule
    location: jax.Array
    scale: jax.Array
    shape: tuple[int, ...] = static()
    num_inner: int = static()
    num_components: int = static()
    num_warmup_rounds: int = static()

    def start(
        self, key: jax.Array, level: Level, num_particles: int, batch_size: int | None
    ) -> tuple[Transition, Warmup]:
        """Fit the mixture, and draw from it under noise."""
        fit_key, draw_key = jax.random.split(key)
        location, scale = self.location.reshape(-1, 1), self.scale.reshape(-1, 1)
        log_target = self._of_columns(batch_size)
        counts, search = (self.num_components, self.num_warmup_rounds), None
        density = scalar("log_target", self.log_target)
        if len(location) <= MAX_SEARCH_SIZE and has_reverse_mode(density, self.location):
            evaluate, cost = (
                partial(self._with_scores, batch_size),
                cost_of(density, self.location)[1],
            )
            search = partial(add_hidden_modes, evaluate, cost, location, scale)
        fit = warm_up(fit_key, log_target, location, scale, *counts, search)
        blurred = fit.mixture.blurred(_blur(fit, level))
        noisy = blurred.draw(Noise.of(draw_key, num_particles))
        return Transition(self._particles(fit, level, noisy), -blurred.logdensity(noisy)), fit

    def functions(self, params: None, time: jax.Array) -> list[Callable[[jax.Array], Any]]:
        """Return the target."""
        return [self.log_target]

    def status(self, memory: Warmup) -> jax.Array:
        """Fail if so many components have a mode to themselves that others may have none."""
        is_crowded = memory.num_modes > max(self.num_components // 2, 2)
        return first_failure({Status.TOO_MANY_MODES: is_crowded})

    def look(self, noise: Noise, scene: Scene, particles: jax.Array) -> Outlook:
        """Estimate the noised target, and the clean point behind each particle."""
        fit, level = scene.memory, scene.stride.start
        belief = self._belief(fit, level, particles)
        mean, variance = belief.moments()
        log_target = self._of_columns(scene.batch_size, scene.reject_nan)
        sums = sample_inner(
            noise, lambda x: log_target(fit.frame.to_outer(x)), belief, mean, self.num_inner
        )

        log_total = sums.peak + jnp.log(sums.total)
        # One lucky draw would take over the population, so the twist discounts the largest.
        log_trimmed = log_total + jnp.log1p(
            -jnp.minimum(sums.squares / jnp.maximum(sums.total**2, 1), 1)
        )
        log_padded = jnp.logaddexp(log_trimmed, fit.log_mass + math.log(_PRIOR_DRAWS))
        log_twist = belief.log_marginal + log_padded - math.log(self.num_inner + _PRIOR_DRAWS)
        shift = jnp.exp(log_trimmed - log_padded) * _correction(sums, variance, self.num_inner)
        log_estimate = belief.log_marginal + log_total - math.log(self.num_inner)
        log_estimate = jnp.where(sums.fault == 0, log_estimate, sums.fault)
        last_move = Transition(
            self._layout.from_columns(fit.frame.to_outer(sums.pick)), log_estimate
        )
        return Outlook(log_twist, Hints(jnp.where(jnp.isfinite(shift), shift, 0).T, last_move))

    def advance(self, noise: Noise, scene: Scene, particles: jax.Array, hints: Hints) -> Transition:
        """Take the mixture's exact reverse step, shifted, and weigh by the forward step."""
        fit, (start, end), kept = scene.memory, scene.stride, scene.stride.kept
        belief = self._belief(fit, start, particles)
        size, dtype = len(belief.noisy), belief.noisy.dtype
        first, second = noise.skip(1).normal(2 * size, dtype).reshape(2, size, -1)
        clean = belief.draw(noise.uniform(dtype), first, jnp.cumsum(belief.shares, axis=0))

        # Steps are in units of the forward step's deviation.
        forward = belief.blur * jnp.sqrt(1 - kept)
        step = (1 - kept) / forward * (clean - belief.noisy) + jnp.sqrt(kept) * second
        shift = (1 - kept) / forward * hints.shift.T
        unshifted = belief.noisy + forward * step
        log_marginal = fit.mixture.blurred(belief.blur * jnp.sqrt(kept)).logdensity(unshifted)
        log_ratio = belief.log_marginal - log_marginal - sum_rows(shift * (step + shift / 2))
        return Transition(self._particles(fit, end, unshifted + forward * shift), log_ratio)

    def finish(self, noise: Noise, scene: Scene, particles: jax.Array, hints: Hints) -> Transition:
        """Move to one of the inner draws, which lies in the support however narrow that is."""
        refuse_derivatives_in(self.log_target, particles[0])
        return hints.last_move

    @property
    def _layout(self) -> Layout:
        return Layout.of_one(self.location)

    def _of_columns(
        self, batch_size: int | None, reject_nan: bool = False
    ) -> Callable[[jax.Array], jax.Array]:
        def evaluate(points: jax.Array) -> jax.Array:
            batch = Columns(points, self._layout, False, batch_size)
            (values,) = batch.evaluate(scalar("log_target", self.log_target)).values
            return nan_as_zero(values) if reject_nan else values

        return evaluate

    def _with_scores(self, batch_size: int | None, points: jax.Array) -> Pool:
        batch = Columns(points, self._layout, True, batch_size)
        (values,), gradients = batch.evaluate(scalar("log_target", self.log_target))
        return Pool.of(points, values, gradients)

    def _belief(self, fit: Warmup, level: Level, particles: jax.Array) -> Belief:
        inner = exchange.map_blocks(fit.frame.to_inner, self._layout.to_columns(particles), axis=1)
        return Belief.of(fit.mixture, inner / level.signal, _blur(fit, level))

    def _particles(self, fit: Warmup, level: Level, noisy: jax.Array) -> jax.Array:
        return self._layout.from_columns(fit.frame.to_outer(level.signal * noisy))


def _blur(fit: Warmup, level: Level) -> jax.Array:
    return level.blur * fit.mixture.moments()[1]


def _correction(sums: Sums, variance: jax.Array, num_inner: int) -> jax.Array:
    """Return how far the weights move the draws' mean, less the part that chance explains."""
    shift = sums.weighted_gaps / sums.total - sums.gaps / num_inner
    by_chance = len(shift) * (sums.squares / sums.total**2 - 1 / num_inner)
    credit = 1 - by_chance / sum_rows(shift**2 / variance)
    return jnp.where((credit > 0) & (credit <= 1), credit * shift, 0)


def score_guide(
    log_target: LogDensity,
    schedule: NoiseSchedule,
    shape: tuple[int, ...],
    *,
    num_inner: int = 32,
    location: ArrayLike = 0.0,
    scale: ArrayLike = 2.0,
    num_components: int = 16,
    num_warmup_rounds: int = 60,
) -> Steering:
    """A guide for an unnormalised density, which needs neither a model nor a gradient.

    `init` fits a mixture of Gaussians to the target, and if that has a gradient, searches for
    narrow modes as `infer` does. Each step then estimates the noised target and its score by
    importance sampling from that mixture, given each particle. The estimate of Z, the integral of
    `exp(log_target)`, is unbiased, and the time grid adds no error.

    Args:
        log_target: Maps one particle to a number; -inf outside the support.
        schedule: A `NoiseSchedule`. Its noise is in units of the target's standard deviations.
        shape: That of one particle.
        num_inner: Evaluations of the target for each particle and step.
        location: Where the search for modes is centred; a number, or an array of `shape`.
        scale: About how far from there the modes may lie; likewise.
        num_components: Those of the mixture; at least twice the number of modes. With fewer than
            3, a run cannot tell that it has too few.
        num_warmup_rounds: Rounds of the fit. Each evaluates the target about `21 * d` times for
            each component, with the number of coordinates d counted as 8 to 64.

    See `diffusion_smc` for an example.
    """
    check_schedule(schedule)
    shape = as_shape(shape)
    check_values("location", location, np.isfinite, "finite")
    check_values("scale", scale, lambda v: np.isfinite(v) & (v > 0), "positive and finite")
    return ScoreGuide(
        log_target=pack_function("log_target", log_target),
        schedule=schedule,
        location=_spread_over("location", location, shape),
        scale=_spread_over("scale", scale, shape),
        shape=shape,
        num_inner=check_count("num_inner", num_inner),
        num_components=check_count("num_components", num_components),
        num_warmup_rounds=check_count("num_warmup_rounds", num_warmup_rounds),
    )


def _spread_over(name: str, value: Any, shape: tuple[int, ...]) -> jax.Array:
    array = jnp.asarray(value, float)
    if array.shape not in ((), shape):
        raise ValueError(f"{name} must be a number or have shape {shape}, but has {array.shape}.")
    return jnp.broadcast_to(array, shape)
