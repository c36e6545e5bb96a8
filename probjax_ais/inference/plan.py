"""What `infer` has learned, frozen."""

from typing import NamedTuple

import jax

from probjax_ais.core.pytrees import pytree_dataclass, static
from probjax_ais.inference.route import Route


class Round(NamedTuple):
    """A number of batches along a route."""

    route: Route
    num_batches: jax.Array


@pytree_dataclass
class Plan:
    """The final round of `infer`, which `infer(..., plan=plan)` repeats with no pilot.

    It holds none of the model's data. Its fields are internal; read the properties.
    """

    posterior: Round
    prior_mass: Round | None
    reference_mass: Round | None
    lacks_gradient: jax.Array
    num_particles: int = static()
    bounds: jax.Array | None = None

    @property
    def origin(self) -> jax.Array:
        """The `Origin` that the runs start from, shape ()."""
        return self.posterior.route.source.origin

    @property
    def num_steps(self) -> jax.Array:
        """The temperatures in each run, shape (); 0 for plain importance sampling."""
        return self.posterior.route.num_steps

    @property
    def num_runs(self) -> jax.Array:
        """The number of independent runs, shape ()."""
        return self.posterior.num_batches * self.num_particles

    def __repr__(self) -> str:
        return f"Plan(origin={self.origin}, num_steps={self.num_steps}, num_runs={self.num_runs})"
