"""The parameters of differentiable AIS."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from probjax_ais.core.checks import check_count, check_values
from probjax_ais.core.pytrees import PyTree
from probjax_ais.population.layout import Layout


class Annealing(NamedTuple):
    """A Gaussian base, a schedule and step sizes. Any real values are valid, so all can be fitted.

    Attributes:
        mean: The base's mean, shaped like a particle. With `support`, in free coordinates.
        log_scale: The log of its standard deviations, likewise. They are the metric too.
        log_gaps: Shape (T + 1,). Their softmax gives the gaps between 0, the T temperatures
            at which the particles move, and 1.
        log_step_sizes: Shape (T,), in units of the base's standard deviations.
        persistence: Shape (). Its sigmoid is the share of momentum that each step keeps.
    """

    mean: PyTree
    log_scale: PyTree
    log_gaps: jax.Array
    log_step_sizes: jax.Array
    persistence: jax.Array

    @classmethod
    def start(
        cls, mean: PyTree, num_steps: int, *, scale: ArrayLike = 1.0, step_size: float = 0.1
    ) -> "Annealing":
        """Return an even schedule of `num_steps` moves, from a base around the particle `mean`.

        Example:
            >>> Annealing.start(jnp.zeros(2), 3).temperatures
            Array([0.25, 0.5 , 0.75], dtype=float32)
        """
        num_steps = check_count("num_steps", num_steps, minimum=0)
        for name, value in {"scale": scale, "step_size": step_size}.items():
            check_values(name, value, lambda v: v.ndim == 0 and 0 < v < np.inf, "a positive number")
        mean = jax.tree.map(lambda leaf: jnp.asarray(leaf, jnp.result_type(leaf)), mean)
        dtype = Layout.of_one(mean).dtype
        return cls(
            mean,
            jax.tree.map(lambda leaf: jnp.full_like(leaf, jnp.log(scale)), mean),
            jnp.zeros(num_steps + 1, dtype),
            jnp.full(num_steps, jnp.log(step_size), dtype),
            jnp.full((), 2, dtype),
        )

    @property
    def temperatures(self) -> jax.Array:
        """Shape (T,), rising strictly between 0 and 1."""
        return jnp.cumsum(jax.nn.softmax(self.log_gaps))[:-1]

    @property
    def step_sizes(self) -> jax.Array:
        """Shape (T,)."""
        return jnp.exp(self.log_step_sizes)
