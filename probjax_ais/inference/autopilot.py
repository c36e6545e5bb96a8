"""The move that `infer` uses unless it is given one: HMC of a learned length, or else pCN."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.scipy.linalg import solve_triangular
from jax.tree_util import Partial
from jax.typing import ArrayLike

from probjax_ais._jax.arrays import product
from probjax_ais.core.contract import Adaptor
from probjax_ais.core.pytrees import PyTree, pytree_dataclass, static
from probjax_ais.moves.crank_nicolson import DEGREES_OF_FREEDOM, CrankNicolson, StudentProposal
from probjax_ais.moves.density import Density
from probjax_ais.moves.hamiltonian import Flight, Leapfrog
from probjax_ais.moves.landscape import Landscape, Points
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
# Leapfrog's error is tolerable while the squared force per step stays below this times sqrt(d).
_MAX_FORCE = 6.0
_MAX_SCORE_RATIO = 10.0


class AutopilotParams(NamedTuple):
    """Like `PcnParams`, with a trajectory's wanted duration and number of leapfrog steps.

    The metric may be diagonal.
    """

    step_size: jax.Array
    inverse_mass_matrix: jax.Array
    mean: jax.Array
    duration: jax.Array
    num_steps: jax.Array


class AutopilotInfo(NamedTuple):
    """The chance of accepting, and whether the proposal was outside the support."""

    acceptance_rate: jax.Array
    wall_rate: jax.Array


@pytree_dataclass
class Autopilot(MetropolisMove):
    """HMC if `uses_gradient`, which only the running program knows, and pCN if not.

    A trajectory that starts where the force is unusually strong takes shorter steps, so that
    a narrow mode or a funnel's neck does not freeze the particles in it.
    """

    spare_rows = GAMMA_ROWS
    uses_gradient: jax.Array
    needs_gradients: bool = static()  # type: ignore[misc]

    def default_step_size(self, size: int) -> float:
        return 0.8 * size ** (-1 / 4)

    def params_of(self, layout: Layout, overrides: dict[str, Any]) -> AutopilotParams:
        size, dtype = layout.size, layout.dtype
        metric = jnp.eye(size, dtype=dtype) if size <= _MAX_DENSE_SIZE else jnp.ones(size, dtype)
        step_size = jnp.asarray(self.default_step_size(size), dtype)
        return AutopilotParams(
            step_size, metric, jnp.zeros(size, dtype), jnp.asarray(_DURATION, dtype), jnp.int32(1)
        )

    def rough_overrides(self, particles: PyTree) -> dict[str, Any]:
        return {}

    def adaptor(self, density: Density) -> Adaptor:
        return Adaptor(update=Partial(Autopilot._tune, self))

    def num_evaluations(self, params: AutopilotParams, particle: PyTree) -> jax.Array:
        return params.num_steps

    def patience(self, params: AutopilotParams) -> jax.Array:
        """Return how many moves should make a chain forget its start, if any number will."""
        reach = params.step_size * params.num_steps
        return jnp.clip(jnp.ceil(_PATIENCE / reach**2), _MIN_MOVES, MAX_MOVES).astype(jnp.int32)

    def report(self, probability: jax.Array, change: jax.Array) -> AutopilotInfo:
        return AutopilotInfo(probability, (~jnp.isfinite(change)).astype(float))

    def prepare(self, params: AutopilotParams, layout: Layout) -> Any:
        return params, StudentProposal.of(params, layout, DEGREES_OF_FREEDOM)

    def propose(
        self, noise: Noise, current: Points, prepared: Any, landscape: Landscape
    ) -> tuple[Points, jax.Array | float]:
        params, student = prepared
        if not self.needs_gradients:
            columns, log_correction = student.draw(noise, current.columns)
            return landscape.visit(columns), log_correction

        metric = Metric(params.step_size * student.root.root)
        jitter = materialise(noise.normal(1, current.columns.dtype)[0])
        brake = _log_brake(current, metric, landscape)
        leapfrog = Leapfrog(metric, landscape, materialise(jnp.exp(_JITTER * jitter + brake)))

        def fly() -> tuple[Flight, jax.Array]:
            return leapfrog.fly(noise.skip(1), current, params.num_steps), jitter

        def jump() -> tuple[Flight, jax.Array]:
            columns, log_correction = student.draw(noise, current.columns)
            return Flight(columns, columns, columns), log_correction

        # Both share the last evaluation, which halves what there is to compile.
        flight, jump_correction = jax.lax.cond(self.uses_gradient, fly, jump)
        end, kinetic_fall = leapfrog.land(flight)
        # The way back must choose the same stretch.
        jitter_back = jitter + (brake - _log_brake(end, metric, landscape)) / _JITTER
        correction = kinetic_fall + (jitter**2 - jitter_back**2) / 2
        return end, jnp.where(self.uses_gradient, correction, jump_correction)

    def _tune(
        self, adaptor_state: None, state: PyTree, params: AutopilotParams, info: PyTree
    ) -> tuple[None, AutopilotParams]:
        layout = Layout.of(state.particles)
        columns, old = layout.to_columns(state.particles), params.inverse_mass_matrix
        relative = weights.relative(state.log_weights).astype(layout.dtype)
        if old.ndim == 1:
            matrix = moments.variances(columns, relative, old)
        else:
            matrix = moments.covariance(columns, relative, jnp.diag(old))
        new = self._tune_lengths(params, info, layout.size)
        new = new._replace(inverse_mass_matrix=matrix, mean=moments.mean(columns, relative))
        if not self.needs_gradients:
            return None, new

        source, ratio = state.cache.evaluation.gradients
        scores = source + state.temperature.astype(layout.dtype) * ratio
        local = _narrowed(Metric.unscaled(new, layout), scores, relative)
        return None, new._replace(inverse_mass_matrix=jnp.where(self.uses_gradient, local, matrix))

    def _tune_lengths(self, params: AutopilotParams, info: Any, size: int) -> AutopilotParams:
        """The step size answers for the integrator's error, and the duration for walls."""

        def rescaled(value: jax.Array, surplus: jax.Array, limit: ArrayLike) -> jax.Array:
            factor = jnp.exp(_GAIN * jnp.nan_to_num(surplus))
            return jnp.minimum(value * factor, limit).astype(value.dtype)

        duration = rescaled(params.duration, _TARGET_WALL_RATE - info.wall_rate, _DURATION)
        smooth_rate = info.acceptance_rate / (1 - info.wall_rate)
        step_size = jnp.where(
            self.uses_gradient,
            rescaled(params.step_size, smooth_rate - _TARGET_ACCEPTANCE, duration),
            rescaled(params.step_size, info.acceptance_rate - CrankNicolson.target_acceptance, 1),
        )
        most = jnp.where(self.uses_gradient, math.isqrt(size) + 2, 1)
        num_steps = jnp.clip(jnp.round(duration / step_size), 1, most).astype(jnp.int32)
        # Or a duration that no trajectory reaches would have far to fall when walls appear.
        duration = jnp.minimum(duration, (most + 1) * step_size).astype(duration.dtype)
        return params._replace(step_size=step_size, duration=duration, num_steps=num_steps)


def _narrowed(spread: Metric, scores: jax.Array, relative: jax.Array) -> jax.Array:
    """Average the precision of the population with that which its scores show.

    For a Gaussian they agree. Where modes lie apart, only the scores see how narrow each is.
    """
    size, root = len(scores), spread.root
    whitened = materialise(spread.whiten(jnp.where(jnp.isfinite(scores), scores, 0)))
    squares = sum_rows(whitened**2)
    logs = jnp.log(squares + size)
    is_known = (relative > 0) & jnp.isfinite(logs)
    # The brake serves the few particles whose scores would swamp the rest.
    ceiling = _MAX_SCORE_RATIO * jnp.exp(jnp.mean(logs, where=is_known))
    shares = jnp.where(is_known, relative * jnp.minimum(ceiling / squares, 1), 0) / jnp.sum(
        relative
    )
    whitened = materialise(whitened * jnp.sqrt(shares))
    if root.ndim == 1:
        return moments.usable(2 * root**2 / (1 + jnp.sum(whitened**2, axis=1)), root**2)
    precision = product(whitened, whitened.T)
    floor = 1 + 4 * jnp.finfo(root.dtype).eps * jnp.trace(precision)
    factor = jnp.linalg.cholesky(precision + floor * jnp.eye(size, dtype=root.dtype))
    narrow = solve_triangular(factor, root.T, lower=True)
    return moments.make_definite(2 * product(narrow.T, narrow), 0, jnp.sum(root**2, axis=1))


def _log_brake(points: Points, metric: Metric, landscape: Landscape) -> jax.Array:
    """Return the log of the factor, at most 1, by which steps from these points shrink."""
    squares = sum_rows(metric.whiten(landscape.force(points)) ** 2)
    limit = _MAX_FORCE * math.sqrt(landscape.layout.size)
    return materialise(-jnp.log(jnp.maximum(squares / limit, 1)) / 2)
