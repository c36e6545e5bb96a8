"""Hamiltonian Monte Carlo, and MALA as its case of one leapfrog step."""

import math
from typing import ClassVar, NamedTuple

import jax

from probjax_ais._jax import control
from probjax_ais.core.checks import check_count
from probjax_ais.core.pytrees import PyTree, pytree_dataclass, static
from probjax_ais.densities.batched import BatchedDensity, Points
from probjax_ais.moves.metropolis import MetropolisMove
from probjax_ais.moves.params import Metric, MoveParams
from probjax_ais.population.fusion import materialise, sum_rows
from probjax_ais.population.noise import Noise


def hmc(num_integration_steps: int = 8, *, dense: bool = False) -> MetropolisMove:
    """Hamiltonian Monte Carlo with leapfrog steps. Its params are `MoveParams`.

    Each trajectory scales `step_size` by a random factor from 0.5 to 1.25, with mean 1, so that
    no trajectory length can resonate with the target.

    Args:
        num_integration_steps: Leapfrog steps, and so gradients, for each proposal.
        dense: Whether the metric is a (d, d) matrix rather than a (d,) diagonal.

    Example:
        >>> import jax.numpy as jnp
        >>> chain = hmc(num_integration_steps=4)(lambda x: -0.5 * jnp.sum(x**2))
        >>> key = jax.random.key(0)
        >>> state = chain.init(key, jnp.zeros(3))
        >>> state, info = chain.step(key, state, chain.init_params(state, step_size=0.1))
        >>> bool(info.acceptance_rate > 0.9)
        True
    """
    return Hamiltonian(check_count("num_integration_steps", num_integration_steps), dense)


def mala(*, dense: bool = False) -> MetropolisMove:
    """The Metropolis-adjusted Langevin algorithm. Its params are `MoveParams`.

    With `C = step_size**2 * inverse_mass_matrix`, it proposes from a Gaussian of mean
    `x + C @ gradient / 2` and covariance `C`.

    Args:
        dense: Whether the metric is a (d, d) matrix rather than a (d,) diagonal.
    """
    return Langevin(dense)


@pytree_dataclass
class Hamiltonian(MetropolisMove):
    """See `hmc`."""

    needs_gradients: ClassVar[bool] = True
    target_acceptance: ClassVar[float] = 0.65
    num_integration_steps: int = static()
    dense: bool = static()

    def default_step_size(self, size: int) -> float:
        # A quarter of a period forgets the start; going further only risks leaving a support.
        return min(size ** (-1 / 4), math.pi / 2 / self.num_integration_steps)

    def num_evaluations(self, params: MoveParams, particle: PyTree) -> int:
        return self.num_integration_steps

    def propose(
        self, noise: Noise, current: Points, metric: Metric, batched: BatchedDensity
    ) -> tuple[Points, jax.Array | float]:
        # Skewed, since a step that is too long is wasted and one that is too short is not.
        stretch = materialise(1.25 - 0.75 * noise.spread_uniform(batched.layout.dtype) ** 2)
        leapfrog = Leapfrog(metric, batched, stretch)
        return leapfrog.finish(
            leapfrog.integrate_afresh(noise.skip(1), current, self.num_integration_steps)
        )


@pytree_dataclass
class Langevin(MetropolisMove):
    """See `mala`."""

    needs_gradients: ClassVar[bool] = True
    target_acceptance: ClassVar[float] = 0.574
    dense: bool = static()

    def default_step_size(self, size: int) -> float:
        return 1.4 * size ** (-1 / 6)

    def propose(
        self, noise: Noise, current: Points, metric: Metric, batched: BatchedDensity
    ) -> tuple[Points, jax.Array | float]:
        leapfrog = Leapfrog(metric, batched, stretch=1.0)
        return leapfrog.finish(leapfrog.integrate_afresh(noise, current, num_steps=1))


class Trajectory(NamedTuple):
    """Trajectories at their last position, before its evaluation. Each field is (d, n)."""

    columns: jax.Array
    momenta: jax.Array
    first_momenta: jax.Array


class Leapfrog(NamedTuple):
    """The leapfrog integrator, with each chain's steps scaled by its `stretch`.

    Its drifts are divided by `inertia`. For steps of length h, `1 + h**2 / 4` makes each an exact
    rotation where the density is Gaussian and the metric is its covariance.
    """

    metric: Metric
    batched: BatchedDensity
    stretch: jax.Array | float
    inertia: jax.Array | float = 1.0

    def integrate_afresh(
        self, noise: Noise, start: Points, num_steps: int | jax.Array
    ) -> Trajectory:
        """Integrate from fresh momenta."""
        layout = self.batched.layout
        return self.integrate(
            materialise(noise.normal(layout.size, layout.dtype)), start, num_steps
        )

    def integrate(
        self, first_momenta: jax.Array, start: Points, num_steps: int | jax.Array
    ) -> Trajectory:
        """Integrate from these momenta."""

        def step(_: int, phase: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            columns, momenta = phase
            return self._drift(columns, self._kick(momenta, self.batched.visit(columns), 1.0))

        phase = self._drift(start.columns, self._kick(first_momenta, start, 0.5))
        if not (isinstance(num_steps, int) and num_steps == 1):
            phase = control.fori_loop(0, num_steps - 1, step, phase)
        return Trajectory(*phase, first_momenta)

    def finish(self, trajectory: Trajectory) -> tuple[Points, jax.Array]:
        """Return the end of each trajectory, and its fall in kinetic energy."""
        end = self.batched.visit(trajectory.columns)
        return end, 0.5 * sum_rows(
            trajectory.first_momenta**2 - self.last_momenta(trajectory, end) ** 2
        )

    def last_momenta(self, trajectory: Trajectory, end: Points) -> jax.Array:
        """Return the momenta with which the trajectories finish."""
        return self._kick(trajectory.momenta, end, 0.5)

    def _kick(self, momenta: jax.Array, points: Points, share: float) -> jax.Array:
        return momenta + share * self.stretch * self.metric.whiten(self.batched.force(points))

    def _drift(self, columns: jax.Array, momenta: jax.Array) -> tuple[jax.Array, jax.Array]:
        length = self.stretch / self.inertia
        return materialise(columns + length * self.metric.displace(momenta)), momenta
