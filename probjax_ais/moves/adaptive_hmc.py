"""The default move of `infer` and `update`: HMC of a learned length, or else pCN."""

import dataclasses
import math
from functools import partial
from typing import Any, NamedTuple

import jax
from jax.tree_util import Partial
from jax.typing import ArrayLike

from probjax_ais._jax import control
from probjax_ais._jax.arrays import (
    as_float,
    finite_or_zero,
    product,
    solve_lower,
    xp,
)
from probjax_ais.core.contract import Adaptor
from probjax_ais.core.pytrees import PyTree, pytree_dataclass, static
from probjax_ais.densities.batched import BatchedDensity, Points
from probjax_ais.densities.density import Density
from probjax_ais.moves.crank_nicolson import DEGREES_OF_FREEDOM, CrankNicolson, StudentProposal
from probjax_ais.moves.hamiltonian import Leapfrog, Trajectory
from probjax_ais.moves.metropolis import MetropolisMove
from probjax_ais.moves.params import Metric
from probjax_ais.population import moments, weights
from probjax_ais.population.fusion import materialise, sum_rows
from probjax_ais.population.layout import Layout
from probjax_ais.population.noise import GAMMA_ROWS, Noise

_MAX_DENSE_SIZE = 128
_TARGET_ACCEPTANCE = 0.72
# Where walls reject at a rate that grows with the distance, this much is the best trade.
_TARGET_WALL_RATE = 0.6
_GAIN = 1.5
_PATIENCE, _MIN_MOVES, MAX_MOVES = 4.0, 5, 40
# Just short of a quarter period, after which an oscillator has forgotten its start.
_DURATION = 1.4
_JITTER = 0.25
# Leapfrog's error is tolerable while the squared force per step stays below this times sqrt(d),
# or below that multiple of a Gaussian's, for which it makes none.
_MAX_FORCE, _USUAL_FORCE = 6.0, 1.25
_MAX_SCORE_RATIO = 10.0


class AdaptiveHmcParams(NamedTuple):
    """Like `PcnParams`, with a trajectory's wanted duration and number of leapfrog steps.

    The metric may be diagonal.
    """

    step_size: jax.Array
    inverse_mass_matrix: jax.Array
    mean: jax.Array
    duration: jax.Array
    num_steps: jax.Array


class AdaptiveHmcInfo(NamedTuple):
    """The chance of accepting, and whether the proposal was outside the support."""

    acceptance_rate: jax.Array
    wall_rate: jax.Array


@pytree_dataclass
class AdaptiveHmc(MetropolisMove):
    """HMC if `uses_gradient`, which only the running program knows, and pCN if not.

    A trajectory that starts where the force is unusually strong takes shorter steps, so that
    a narrow mode or a funnel's neck does not freeze the particles in it.

    A `root` of the posterior's covariance, shape (d, d), takes the place of a diagonal metric.
    """

    spare_rows = GAMMA_ROWS
    uses_gradient: jax.Array
    needs_gradients: bool = static()  # type: ignore[misc]
    dense: bool = static()
    root: jax.Array | None = None

    @classmethod
    def default(cls, size: int, has_reverse_mode: bool) -> "AdaptiveHmc":
        """Return the move for particles with `size` coordinates."""
        return cls(xp.array(has_reverse_mode), has_reverse_mode, size <= _MAX_DENSE_SIZE)

    def using_gradient(self, is_usable: ArrayLike) -> "AdaptiveHmc":
        """Return the move, as pCN unless the gradient `is_usable`."""
        return dataclasses.replace(self, uses_gradient=self.uses_gradient & is_usable)

    @property
    def relies_on_gradient(self) -> bool:
        return False

    def default_step_size(self, size: int) -> float:
        return 0.8 * size ** (-1 / 4)

    def params_of(self, layout: Layout, overrides: dict[str, Any]) -> AdaptiveHmcParams:
        size, dtype = layout.size, layout.dtype
        metric = xp.eye(size, dtype=dtype) if self.dense else xp.ones(size, dtype)
        step_size = self.default_step_size(size)
        num_steps = xp.int32(1 if self.root is None else _DURATION / step_size)
        lengths = xp.asarray(step_size, dtype), xp.asarray(_DURATION, dtype)
        return AdaptiveHmcParams(lengths[0], metric, xp.zeros(size, dtype), lengths[1], num_steps)

    def rough_overrides(self, particles: PyTree) -> dict[str, Any]:
        return {}

    def adaptor(self, density: Density) -> Adaptor:
        return Adaptor(update=Partial(AdaptiveHmc._tune, self, density))

    def num_evaluations(self, params: AdaptiveHmcParams, particle: PyTree) -> jax.Array:
        return params.num_steps

    def max_moves(self, params: AdaptiveHmcParams) -> jax.Array:
        """Return how many moves should make a chain forget its start, if any number will."""
        reach = params.step_size * xp.asarray(params.num_steps, params.step_size.dtype)
        return xp.clip(xp.ceil(_PATIENCE / reach**2), _MIN_MOVES, MAX_MOVES).astype(xp.int32)

    def report(self, probability: jax.Array, change: jax.Array) -> AdaptiveHmcInfo:
        return AdaptiveHmcInfo(probability, as_float(~xp.isfinite(change)))

    def prepare(self, params: AdaptiveHmcParams, layout: Layout) -> Any:
        return params, StudentProposal.of(params, layout, DEGREES_OF_FREEDOM)

    def propose(
        self, noise: Noise, current: Points, prepared: Any, batched: BatchedDensity
    ) -> tuple[Points, jax.Array | float]:
        params, student = prepared
        if not self.needs_gradients:
            columns, log_correction = student.draw(noise, current.columns)
            return batched.visit(columns), log_correction

        metric = Metric(params.step_size * (student.root.root if self.root is None else self.root))
        jitter = materialise(noise.normal(1, current.columns.dtype)[0])
        log_brake = partial(_log_brake, params.step_size, metric, batched)
        brake = log_brake(current)
        stretch = materialise(xp.exp(_JITTER * jitter + brake))
        leapfrog = Leapfrog(metric, batched, stretch, 1 + (params.step_size * stretch) ** 2 / 4)

        def integrate_afresh() -> tuple[Trajectory, jax.Array]:
            return leapfrog.integrate_afresh(noise.skip(1), current, params.num_steps), jitter

        def jump() -> tuple[Trajectory, jax.Array]:
            columns, log_correction = student.draw(noise, current.columns)
            return Trajectory(columns, columns, columns), log_correction

        # Both share the last evaluation, which halves what there is to compile.
        trajectory, jump_correction = control.cond(self.uses_gradient, integrate_afresh, jump)
        end, kinetic_fall = leapfrog.finish(trajectory)
        # The way back must choose the same stretch.
        jitter_back = jitter + (brake - log_brake(end)) / _JITTER
        correction = kinetic_fall + (jitter**2 - jitter_back**2) / 2
        return end, xp.where(self.uses_gradient, correction, jump_correction)

    def fit_metric(self, density: Any, state: PyTree, params: AdaptiveHmcParams) -> PyTree:
        """Fit the metric and the mean to a refreshed population. `density` is on its path."""
        layout = Layout.of(state.particles)
        columns, old = layout.to_columns(state.particles), params.inverse_mass_matrix
        relative = weights.relative(state.log_weights).astype(layout.dtype)
        if old.ndim == 1:
            matrix = moments.variances(columns, relative, old)
        else:
            matrix = moments.covariance(columns, relative, xp.diag(old))
        new = params._replace(inverse_mass_matrix=matrix, mean=moments.mean(columns, relative))
        if not self.needs_gradients:
            return new

        target = dataclasses.replace(density, temperature=state.temperature)
        scores = target.combine(state.cache.evaluation.gradients)
        local = _narrowed(Metric.unscaled(new, layout), scores, relative)
        return new._replace(inverse_mass_matrix=xp.where(self.uses_gradient, local, matrix))

    def _tune(
        self, density: Any, _: None, state: PyTree, params: AdaptiveHmcParams, info: PyTree
    ) -> tuple[None, AdaptiveHmcParams]:
        params = self._tune_lengths(params, info, len(params.mean))
        return None, self.fit_metric(density, state, params)

    def _tune_lengths(self, params: AdaptiveHmcParams, info: Any, size: int) -> AdaptiveHmcParams:
        """The step size answers for the integrator's error, and the duration for walls."""

        def rescaled(value: jax.Array, surplus: jax.Array, limit: ArrayLike) -> jax.Array:
            factor = xp.exp(_GAIN * xp.nan_to_num(surplus))
            return xp.minimum(value * factor, limit).astype(value.dtype)

        duration = rescaled(params.duration, _TARGET_WALL_RATE - info.wall_rate, _DURATION)
        smooth_rate = info.acceptance_rate / (1 - info.wall_rate)
        step_size = xp.where(
            self.uses_gradient,
            rescaled(params.step_size, smooth_rate - _TARGET_ACCEPTANCE, duration),
            rescaled(params.step_size, info.acceptance_rate - CrankNicolson.target_acceptance, 1),
        )
        most = xp.where(self.uses_gradient, math.isqrt(size) + 2, 1)
        num_steps = xp.clip(xp.round(duration / step_size), 1, most).astype(xp.int32)
        # Or a duration that no trajectory reaches would have far to fall when walls appear.
        duration = xp.minimum(duration, as_float(most + 1) * step_size).astype(duration.dtype)
        return params._replace(step_size=step_size, duration=duration, num_steps=num_steps)


def _narrowed(spread: Metric, scores: jax.Array, relative: jax.Array) -> jax.Array:
    """Average the precision of the population with that which its scores show.

    For a Gaussian they agree. Where modes lie apart, only the scores see how narrow each is.
    """
    size, root = len(scores), spread.root
    whitened = materialise(spread.whiten(finite_or_zero(scores)))
    squares = sum_rows(whitened**2)
    logs = xp.log(squares + size)
    is_known = (relative > 0) & xp.isfinite(logs)
    # The brake serves the few particles whose scores would swamp the rest.
    ceiling = _MAX_SCORE_RATIO * xp.exp(xp.mean(logs, where=is_known))
    shares = xp.where(is_known, relative * xp.minimum(ceiling / squares, 1), 0) / xp.sum(relative)
    whitened = materialise(whitened * xp.sqrt(shares))
    if root.ndim == 1:
        return moments.usable(2 * root**2 / (1 + xp.sum(whitened**2, axis=1)), root**2)
    precision = product(whitened, whitened.T)
    floor = 1 + 4 * xp.finfo(root.dtype).eps * xp.trace(precision)
    factor = xp.linalg.cholesky(precision + floor * xp.eye(size, dtype=root.dtype))
    narrow = solve_lower(factor, root.T)
    return moments.make_definite(2 * product(narrow.T, narrow), 0, xp.sum(root**2, axis=1))


def _log_brake(
    step_size: jax.Array, metric: Metric, batched: BatchedDensity, points: Points
) -> jax.Array:
    """Return the log of the factor, at most 1, by which steps from these points shrink."""
    squares = sum_rows(metric.whiten(batched.force(points)) ** 2)
    size = batched.layout.size
    limit = xp.maximum(_MAX_FORCE * math.sqrt(size), _USUAL_FORCE * size * step_size**2)
    return materialise(-xp.log(xp.maximum(squares / limit, 1)) / 2)
