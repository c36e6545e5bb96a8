"""Random-walk Metropolis."""

from typing import ClassVar

import jax

from probjax_ais.core.pytrees import pytree_dataclass, static
from probjax_ais.densities.batched import BatchedDensity, Points
from probjax_ais.moves.metropolis import MetropolisMove
from probjax_ais.moves.params import Metric
from probjax_ais.population.fusion import materialise
from probjax_ais.population.noise import Noise


def random_walk(*, dense: bool = False) -> MetropolisMove:
    """Propose a Gaussian step of covariance `step_size**2 * inverse_mass_matrix`.

    It needs no gradient. Its params are `MoveParams`.

    Args:
        dense: Whether the metric is a (d, d) matrix rather than a (d,) diagonal.

    Example:
        >>> import jax.numpy as jnp
        >>> chain = random_walk(dense=True)(lambda x: -jnp.abs(x).sum())
        >>> state = chain.init(jax.random.key(0), jnp.ones(3))
        >>> chain.init_params(state).inverse_mass_matrix.shape
        (3, 3)
    """
    return RandomWalk(dense)


@pytree_dataclass
class RandomWalk(MetropolisMove):
    """See `random_walk`."""

    needs_gradients: ClassVar[bool] = False
    target_acceptance: ClassVar[float] = 0.234
    dense: bool = static()

    def default_step_size(self, size: int) -> float:
        return 2.38 * size ** (-1 / 2)

    def propose(
        self, noise: Noise, current: Points, metric: Metric, batched: BatchedDensity
    ) -> tuple[Points, jax.Array | float]:
        draws = noise.normal(batched.layout.size, batched.layout.dtype)
        return batched.visit(materialise(current.columns + metric.displace(draws))), 0.0
