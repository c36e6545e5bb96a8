"""Everything that stays the same from one round of `infer` to the next."""

import dataclasses
from typing import Any

import jax
from jax.tree_util import Partial
from jax.typing import ArrayLike

from probjax_ais._jax import control
from probjax_ais._jax.arrays import is_host, xp
from probjax_ais.core import placement
from probjax_ais.core.packing import Code, pack
from probjax_ais.core.precision import is_narrow
from probjax_ais.core.pytrees import PyTree, pytree_dataclass, static
from probjax_ais.densities.batch import Columns
from probjax_ais.densities.unconstrained import Law
from probjax_ais.inference.box import Box
from probjax_ais.inference.model import Model
from probjax_ais.inference.paths import Origin, ReferencePath, Source
from probjax_ais.inference.penalty import above
from probjax_ais.moves.adaptive_hmc import AdaptiveHmc
from probjax_ais.moves.ensemble import PopulationMove
from probjax_ais.population.layout import Layout
from probjax_ais.population.noise import Noise, fork
from probjax_ais.population.particles import lift, lower
from probjax_ais.references.fitted import MAX_DENSE_SIZE, FittedReference, conditional_of
from probjax_ais.references.pool import Pool
from probjax_ais.references.search import CHEAP_OPERATIONS, MAX_SEARCH_SIZE
from probjax_ais.tempering.kernel import Sampler
from probjax_ais.tempering.state import SamplerState, initial_state

# With more entries than this in a population, XLA soon makes up for the time that it compiles.
_MAX_HOST_ENTRIES = 2**18
# NumPy's time for each evaluation of a batch is that of this many entries, plus the batch's own.
_OVERHEAD_IN_ENTRIES = 50_000
# With more entries than this in all rounds, NumPy takes longer than XLA does to compile a stage.
_MAX_HOST_WORK = 1.2e8


def suits_host(num_coordinates: int, num_particles: int) -> bool:
    """Whether a population is small enough for NumPy."""
    return num_coordinates * num_particles <= _MAX_HOST_ENTRIES


@pytree_dataclass
class Problem:
    """A model in unconstrained coordinates, and how to sample it.

    Attributes:
        own: The user's reference, as the prior of a model without data.
        anchor: One draw of the prior.
        has_likelihood: False while the prior's own mass is being measured.
        nan_limit: The share of a batch's fresh draws that may be NaN, in this round.
        floor: Log-likelihoods up to this count as -inf.
        allows_references: Whether the move and the particles can leave the prior's path.
        is_normalised: Whether the prior needs no check, and its mass no measurement.
    """

    model: Model
    own: Model | None
    move: PopulationMove
    anchor: PyTree
    has_likelihood: ArrayLike
    reject_nan: ArrayLike
    nan_limit: ArrayLike
    floor: ArrayLike
    layout: Layout = static()
    allows_references: bool = static()
    is_normalised: bool = static()

    @property
    def prior(self) -> Law:
        """The prior, with its sampler and supports."""
        return self.model.prior

    @property
    def num_particles(self) -> int:
        """The size of a pilot's population, and of a batch of runs."""
        return self.model.profile.num_particles

    @property
    def suits_host(self) -> bool:
        """Whether the samplers should run in NumPy, with only the model compiled."""
        is_small = suits_host(self.layout.size, self.num_particles)
        return is_small and isinstance(self.move, AdaptiveHmc)

    def is_light(self, num_evaluations: Any, source: Source) -> bool:
        """Whether NumPy is at work, and makes this many evaluations sooner than XLA compiles."""
        if not (is_host() and isinstance(self.move, AdaptiveHmc)):
            return False
        # XLA would not speed up a solver's wait, or a reference's matrix products.
        if self.model.profile.has_solver or conditional_of(source.fitted) is not None:
            return True
        entries = _OVERHEAD_IN_ENTRIES / self.num_particles + self.layout.size
        return (
            self.suits_host or self.prefers_ascent
        ) and num_evaluations * entries < _MAX_HOST_WORK

    @property
    def allows_search(self) -> bool:
        """Whether modes can be found by their gradient, and be added to a reference."""
        is_small = self.layout.size <= MAX_SEARCH_SIZE
        return self.allows_references and self.model.profile.has_reverse_mode and is_small

    @property
    def prefers_ascent(self) -> bool:
        """Whether to try optimisation before any pilot from the prior."""
        profile, size = self.model.profile, self.layout.size
        is_possible = is_host() and profile.has_reverse_mode and 0 < size <= MAX_DENSE_SIZE
        is_dear = profile.num_operations + size**2 > CHEAP_OPERATIONS
        return is_possible and is_dear and self.own is None and isinstance(self.move, AdaptiveHmc)

    @property
    def tolerates_nan(self) -> bool:
        """Whether NaN far from the posterior counts as zero. In float32 it may be mere rounding."""
        return self.allows_references and (self.model.profile.has_solver or not is_narrow())

    def within(self, bounds: jax.Array) -> "Problem":
        """Return the problem in coordinates that are free of these bounds, shape (2, d)."""
        box = Box(bounds, self.anchor)
        if is_host() and not box.is_active:
            return self
        return dataclasses.replace(
            self, model=dataclasses.replace(self.model, box=box, inside=self.model)
        )

    def anchored(self, anchor: PyTree) -> "Problem":
        """Return the problem with a draw of the prior for its anchor."""
        model = self.model
        if model.box is not None:
            box = model.box._replace(anchor=lower(model.on_path(lift(anchor))))
            model = dataclasses.replace(model, box=box)
        return dataclasses.replace(self, model=model, anchor=anchor)

    @property
    def pool_size(self) -> int:
        """At least three populations, and enough points to fit a dense matrix."""
        size = self.layout.size if self.allows_references else 0
        num_wanted = max(3 * size, min(64 * size, 4096)) if size <= MAX_DENSE_SIZE else 0
        return self.num_particles * max(3, -(-num_wanted // self.num_particles))

    def blank_pool(self, count: int) -> Pool | None:
        """Return room for `count` points, if references are allowed."""
        return Pool.blank(self.layout.size, count) if self.allows_references else None

    def prior_source(self) -> Source:
        """Return the prior as a source."""
        if not self.allows_references:
            return Source(xp.int32(Origin.PRIOR), None, None)
        size = self.layout.size
        return Source(xp.int32(Origin.PRIOR), FittedReference.blank(size), xp.zeros(size, float))

    def using_gradient(self, is_usable: jax.Array) -> "Problem":
        """Tell the default move whether it can rely on the gradient."""
        if not isinstance(self.move, AdaptiveHmc):
            return self
        return dataclasses.replace(self, move=self.move.using_gradient(is_usable))

    def with_metric_of(self, source: Source) -> "Problem":
        """Let a default move that is too large to fit a dense metric take that of a reference."""
        move = self.move
        if not (is_host() and isinstance(move, AdaptiveHmc) and move.needs_gradients) or move.dense:
            return self
        if source.fitted is None or source.origin != Origin.FITTED or not self.has_likelihood:
            return self
        root = source.fitted.linear_root()
        root = root if root is None else root.astype(self.layout.dtype)
        return dataclasses.replace(self, move=dataclasses.replace(move, root=root))

    @property
    def lacks_gradient(self) -> jax.Array:
        """Whether the default move has to do without the gradient."""
        return ~self.move.uses_gradient if isinstance(self.move, AdaptiveHmc) else xp.array(False)

    def path(self, source: Source) -> Any:
        """Return the path from `source` to the posterior."""
        if not self.allows_references:
            floored = Partial(_floored, self.model.path.loglikelihood, self.floor)
            return dataclasses.replace(self.model.path, loglikelihood=pack(floored))
        circles = self.prior.circles(self.layout)
        return ReferencePath(
            self.model, source, self.own, circles, self.anchor, self.has_likelihood, self.floor
        )

    def sampler(self, make: Any, source: Source, **options: Any) -> Sampler:
        """Call `smc` or `ais` for this source. The runs see to NaN themselves."""
        options |= {"move": self.move, "batch_size": self.model.profile.batch_size}
        return make(path=self.path(source), on_nan="reject", **options)

    def sample_prior(self, key: jax.Array, count: int) -> PyTree:
        """Return at least `count` draws in the user's coordinates, a batch at a time."""
        size, law = self.num_particles, self.prior
        batches = control.stack_map(
            lambda index: law.sample(Noise.of(fork(key, index), size)), -(-count // size)
        )
        return jax.tree.map(lambda x: x.reshape(len(x) * size, *x.shape[2:]), batches)

    def draw(self, key: jax.Array, source: Source) -> SamplerState:
        """Return a population of independent draws of `source`, not yet evaluated."""
        noise = Noise.of(key, self.num_particles)
        branches = [lambda: self.prior.draw(noise)]
        if (fitted := source.fitted) is not None:
            branches.append(lambda: self.layout.from_columns(fitted.draw(noise)))
        if (own := self.own) is not None:
            branches.append(lambda: own.path.logprior.unpack().draw(noise))
        return initial_state(placement.constrain(control.switch(source.origin, branches)), 0.0)

    def columns(self, matrix: jax.Array, with_gradients: bool = False) -> Columns:
        """Return positions of shape (d, n) as a batch to evaluate."""
        matrix = matrix.astype(self.layout.dtype)
        return Columns(matrix, self.layout, with_gradients, self.model.profile.batch_size)

    def evaluate(self, columns: jax.Array, is_hurried: bool = False) -> Pool:
        """Return the log posterior and its scores at positions of shape (d, n); see `Model`."""
        batch = self.columns(columns, with_gradients=True)
        values, gradients = self.model.evaluate(batch, self.anchor, True, is_hurried)
        return Pool.of(columns, values[0] + values[1], gradients)

    def pool_of(self, state: SamplerState) -> Pool | None:
        """Return a refreshed population at temperature 1 as a pool, if references are allowed."""
        if not self.allows_references:
            return None
        assert state.cache is not None
        values, gradients = state.cache.evaluation
        return Pool.of(self.layout.to_columns(state.particles), values[0] + values[1], gradients)

    def source_at(self, source: Source, pool: Pool) -> jax.Array:
        """Return the log density of `source`, which must not be the prior, at a pool's points."""
        path = self.path(source)
        return path.evaluate_source(self.columns(path.onto_turn(pool.columns))).values[0]

    def move_cost(self, params: PyTree) -> ArrayLike:
        """Return the evaluations in one move."""
        return self.move.num_evaluations(params, self.anchor)


def _floored(loglikelihood: Code, floor: ArrayLike, position: PyTree) -> jax.Array:
    return above(floor, xp.sum(loglikelihood(position)))
