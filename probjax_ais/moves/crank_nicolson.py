"""The t-preconditioned Crank-Nicolson move."""

from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from probjax_ais._jax.arrays import (
    invert_lower,
    xp,
)
from probjax_ais.adaptation.compose import compose_adaptors
from probjax_ais.core.checks import check_values, is_traced
from probjax_ais.core.contract import Adaptor
from probjax_ais.core.pytrees import PyTree, pytree_dataclass
from probjax_ais.densities.batched import BatchedDensity, Points
from probjax_ais.densities.density import Density
from probjax_ais.moves.metropolis import MetropolisMove
from probjax_ais.moves.params import Metric
from probjax_ais.population.fusion import materialise, sum_rows
from probjax_ais.population.layout import Layout
from probjax_ais.population.noise import GAMMA_ROWS, Noise

DEGREES_OF_FREEDOM = 5.0


def pcn(*, degrees_of_freedom: float = DEGREES_OF_FREEDOM) -> MetropolisMove:
    """t-preconditioned Crank-Nicolson: a move without gradients that scales to many dimensions.

    Its proposal keeps a Student t law invariant, so it accepts often wherever the target
    resembles that law. Its params are `PcnParams`, which `default_adaptation` fits.

    Args:
        degrees_of_freedom: Of the t law; at least 1. Fewer suit heavier tails.

    Example:
        >>> chain = pcn()(lambda x: -jnp.abs(x).sum())
        >>> state = chain.init(jax.random.key(0), jnp.ones(3))
        >>> chain.init_params(state, mean=0.5).mean
        Array([0.5, 0.5, 0.5], dtype=float32)
    """
    check_values(
        "degrees_of_freedom",
        degrees_of_freedom,
        lambda v: v.ndim == 0 and 1 <= v < np.inf,
        "one finite number of at least 1",
    )
    return CrankNicolson(degrees_of_freedom)


class PcnParams(NamedTuple):
    """The params of `pcn`, for particles with d coordinates.

    Attributes:
        step_size: Shape (), up to 1, at which proposals are independent draws of the t law.
        inverse_mass_matrix: The t law's scale matrix, shape (d, d).
        half_factors: See `MoveParams`.
        mean: The t law's centre, shape (d,).
        half_shifts: How each half of a population departs from it, shape (2, d).
    """

    step_size: jax.Array
    inverse_mass_matrix: jax.Array
    half_factors: jax.Array
    mean: jax.Array
    half_shifts: jax.Array


class StudentProposal(NamedTuple):
    """A t law with a square root of its scale matrix and that root's inverse, and a step."""

    mean: jax.Array
    root: Metric
    inverse_root: Metric
    step_size: jax.Array
    degrees_of_freedom: jax.Array

    @classmethod
    def of(cls, params: Any, layout: Layout, degrees_of_freedom: ArrayLike) -> "StudentProposal":
        """Factor the params, once for all the moves that use them."""
        root = Metric.unscaled(params, layout).root
        inverse = 1 / root if root.ndim == 1 else invert_lower(root)
        mean, step_size, degrees = (
            xp.asarray(x, layout.dtype)
            for x in (params.mean, xp.minimum(params.step_size, 1), degrees_of_freedom)
        )
        return cls(mean[:, None], Metric(root), Metric(inverse), step_size, degrees)

    def draw(self, noise: Noise, columns: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Return proposals, and the log ratio of reverse to forward proposal density."""
        size, degrees = len(columns), self.degrees_of_freedom
        exponent = (size + degrees) / 2
        old = materialise(self.inverse_root.displace(columns - self.mean))
        old_spread = degrees + sum_rows(old**2)
        scale = xp.sqrt(old_spread / (2 * noise.gamma(exponent)))
        kick = materialise(self.step_size * scale) * noise.skip(GAMMA_ROWS).normal(size, old.dtype)
        # As a change, so that a short step does not round like the distance to the mean.
        pull = self.step_size**2 / (1 + xp.sqrt(1 - self.step_size**2))
        change = materialise(kick - pull * old)
        growth = sum_rows(change * (2 * old + change)) / old_spread
        return materialise(columns + self.root.displace(change)), exponent * xp.log1p(growth)


@pytree_dataclass
class CrankNicolson(MetropolisMove):
    """See `pcn`."""

    needs_gradients: ClassVar[bool] = False
    target_acceptance: ClassVar[float] = 0.3
    spare_rows: ClassVar[int] = GAMMA_ROWS
    degrees_of_freedom: ArrayLike

    @property
    def dense(self) -> bool:  # type: ignore[override]
        return True

    def default_step_size(self, size: int) -> float:
        return min(2.38 * size ** (-1 / 2), 0.7)

    def params_of(self, layout: Layout, overrides: dict[str, Any]) -> PcnParams:
        overrides = dict(overrides)
        mean = overrides.pop("mean", 0.0)
        if np.shape(mean) not in ((), (layout.size,)):
            raise ValueError(f"mean must have shape ({layout.size},), but has {np.shape(mean)}.")
        check_values("mean", mean, np.isfinite, "finite")
        check_values("step_size", overrides.get("step_size", 1), lambda v: v <= 1, "at most 1")
        module = jnp if is_traced(mean) else np
        centres = (
            module.full(layout.size, mean, layout.dtype),
            np.zeros((2, layout.size), layout.dtype),
        )
        return PcnParams(*super().params_of(layout, overrides), *jax.device_put(centres))

    def rough_overrides(self, particles: PyTree) -> dict[str, Any]:
        overrides = super().rough_overrides(particles)
        return {**overrides, "mean": _rough_centre(particles, overrides["inverse_mass_matrix"])}

    def adaptor(self, density: Density) -> Adaptor:
        return compose_adaptors(super().adaptor(density), Adaptor(update=_cap_step_size))

    def prepare(self, params: PcnParams, layout: Layout) -> StudentProposal:
        return StudentProposal.of(params, layout, self.degrees_of_freedom)

    def propose(
        self, noise: Noise, current: Points, prepared: StudentProposal, batched: BatchedDensity
    ) -> tuple[Points, jax.Array | float]:
        columns, log_correction = prepared.draw(noise, current.columns)
        return batched.visit(columns), log_correction


@jax.jit
def _rough_centre(particles: PyTree, variances: jax.Array) -> jax.Array:
    """Return the median, rounded so that it hardly depends on any one draw."""
    unit = jnp.sqrt(variances) / 2
    return unit * jnp.round(jnp.median(Layout.of(particles).to_columns(particles), axis=1) / unit)


def _cap_step_size(
    adaptor_state: None, state: PyTree, params: PcnParams, info: PyTree
) -> tuple[None, PcnParams]:
    return None, params._replace(step_size=jnp.minimum(params.step_size, 1))
