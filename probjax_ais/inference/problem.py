"""Everything that stays the same from one round of `infer` to the next."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from probjax_ais._jax.control import select
from probjax_ais.core import placement
from probjax_ais.core.packing import pack
from probjax_ais.core.pytrees import PyTree, pytree_dataclass, static
from probjax_ais.core.status import Status, first_failure, or_else
from probjax_ais.inference.bridge import Bridge, Origin, Source
from probjax_ais.inference.model import Law, Likelihood
from probjax_ais.moves.batch import Columns
from probjax_ais.moves.ensemble import PopulationMove
from probjax_ais.population.layout import Layout
from probjax_ais.population.noise import Noise
from probjax_ais.population.particles import probe_densities, take
from probjax_ais.references.fitted import MAX_DENSE_SIZE, FittedReference
from probjax_ais.references.pool import Pool
from probjax_ais.tempering.kernel import Sampler
from probjax_ais.tempering.posterior import PosteriorPath
from probjax_ais.tempering.state import SamplerState

# A reference's far tails may overflow a sound likelihood. More NaN than this is the model's.
_MAX_NAN_SHARE_OF_REFERENCE = 0.02


def pool_size(size: int, num_particles: int) -> int:
    """Return at least three populations, and enough points to fit a dense matrix."""
    num_wanted = max(3 * size, min(64 * size, 4096)) if size <= MAX_DENSE_SIZE else 0
    return num_particles * max(3, -(-num_wanted // num_particles))


@pytree_dataclass
class Problem:
    """A model in free coordinates, and how to sample it.

    Attributes:
        anchor: One draw of the prior.
        has_likelihood: False while the prior's own mass is being measured.
        allows_references: Whether the move and the particles can leave the prior's path.
    """

    prior: Law
    likelihood: Likelihood
    own: Law | None
    move: PopulationMove
    anchor: PyTree
    has_likelihood: jax.Array
    reject_nan: ArrayLike
    allows_references: bool = static()
    num_particles: int = static()
    batch_size: int | None = static()

    @property
    def layout(self) -> Layout:
        """The layout of the particles, which must be real."""
        return Layout.of_one(self.anchor)

    @property
    def pool_size(self) -> int:
        """How many points a reference is fitted to."""
        return pool_size(self.layout.size, self.num_particles)

    @property
    def posterior(self) -> PosteriorPath:
        """The path from the prior."""
        return PosteriorPath(pack(self.prior), pack(self.likelihood))

    def blank_pool(self) -> Pool | None:
        """Return room for the points that a reference is fitted to, if references are allowed."""
        return Pool.blank(self.layout.size, self.pool_size) if self.allows_references else None

    def prior_source(self) -> Source:
        """Return the prior as a source."""
        if not self.allows_references:
            return Source(jnp.int32(Origin.PRIOR), None, None)
        size = self.layout.size
        return Source(jnp.int32(Origin.PRIOR), FittedReference.blank(size), jnp.zeros(size, float))

    def path(self, source: Source) -> Any:
        """Return the path from `source` to the posterior."""
        if not self.allows_references:
            return self.posterior
        circles = self.prior.circles(self.layout)
        return Bridge(self.posterior, source, self.own, circles, self.anchor, self.has_likelihood)

    def sampler(self, make: Any, source: Source, **options: Any) -> Sampler:
        """Call `smc` or `ais` for this source. `screen` sees to NaN."""
        return make(
            path=self.path(source),
            move=self.move,
            batch_size=self.batch_size,
            on_nan="reject",
            **options,
        )

    def draw(self, key: jax.Array, source: Source) -> PyTree:
        """Return a population of independent draws of `source`."""
        count = self.num_particles
        branches = [lambda: self.prior.draw(key, count)]
        if (fitted := source.fitted) is not None:
            branches.append(lambda: self.layout.from_columns(fitted.draw(Noise.of(key, count))))
        if (own := self.own) is not None:
            branches.append(lambda: own.draw(key, count))
        return placement.constrain(jax.lax.switch(source.origin, branches))

    def probe(self, particles: PyTree) -> jax.Array:
        """Return the log densities of the model and the user's reference at a few particles."""
        target = self.posterior.at(jnp.ones(()), self.anchor)
        functions: list[Any] = [target.logprior, target.loglikelihood, *filter(None, [self.own])]
        return probe_densities(functions, particles)

    def screen(self, state: SamplerState, source: Source) -> SamplerState:
        """Fail if fresh draws of `source`, just evaluated, meet NaN that the user did not allow."""
        assert state.cache is not None
        is_nan = jnp.isnan(state.cache.evaluation.values[0] + state.cache.evaluation.values[1])
        limit = jnp.where(source.origin == Origin.PRIOR, 0, _MAX_NAN_SHARE_OF_REFERENCE)
        fails = (jnp.mean(is_nan) > limit) & jnp.logical_not(self.reject_nan)
        offender = select(fails, take(state.particles, jnp.argmax(is_nan)), state.ledger.offender)
        return state._replace(
            status=or_else(state.status, first_failure({Status.INVALID_DENSITY: fails})),
            ledger=state.ledger._replace(offender=offender),
        )

    def pool_of(self, state: SamplerState) -> Pool | None:
        """Return a refreshed population at temperature 1 as a pool, if references are allowed."""
        if not self.allows_references:
            return None
        assert state.cache is not None
        values, gradients = state.cache.evaluation
        return Pool.of(self.layout.to_columns(state.particles), values[0] + values[1], gradients)

    def source_at(self, source: Source, pool: Pool) -> jax.Array:
        """Return the log density of `source`, which must not be the prior, at a pool's points."""
        bridge, layout = self.path(source), self.layout
        columns = bridge.onto_turn(pool.columns).astype(layout.dtype)
        return bridge.evaluate_source(Columns(columns, layout, False, self.batch_size)).values[0]

    def move_cost(self, params: PyTree) -> ArrayLike:
        """Return the evaluations in one move."""
        return self.move.num_evaluations(params, self.anchor)
