"""Built-in continuous moves, and the single-chain kernels that they make."""

import abc
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from probjax_ais.adaptation.acceptance import acceptance_rate_adaptor
from probjax_ais.adaptation.compose import compose_adaptors
from probjax_ais.adaptation.metric import population_only_adaptor, rough_variances
from probjax_ais.core.contract import Adaptor
from probjax_ais.core.packing import Packed, pack_function
from probjax_ais.core.pytrees import PyTree, pytree_dataclass
from probjax_ais.core.status import Status, first_failure
from probjax_ais.moves.batch import Evaluation
from probjax_ais.moves.density import Density, LogDensity, PlainDensity
from probjax_ais.moves.metropolis import Landscape, MoveInfo, Points, Proposal, metropolis_step
from probjax_ais.moves.params import MoveParams, make_params
from probjax_ais.population.layout import Layout
from probjax_ais.population.noise import Noise
from probjax_ais.population.particles import lift


class MetropolisMove(Proposal):
    """A move with a step size and a metric, which samplers apply to all particles at once."""

    any_path: ClassVar[bool] = True
    needs_gradients: ClassVar[bool]
    target_acceptance: ClassVar[float]
    dense: bool

    @abc.abstractmethod
    def default_step_size(self, size: int) -> float:
        """Return the step size that suits a standard normal target with `size` coordinates."""

    def __call__(self, target: LogDensity) -> "MetropolisChain":
        """Return the kernel of a single chain that targets the log density `target`."""
        return MetropolisChain(self, pack_function("target", target))

    def params_for(self, layout: Layout, overrides: dict[str, Any]) -> Any:
        """Return the params for particles of this layout."""
        return make_params(
            layout, self.default_step_size(max(layout.size, 1)), self.dense, overrides
        )

    def rough_overrides(self, particles: PyTree) -> dict[str, Any]:
        """Return first params that suit the scales of a population."""
        return {"inverse_mass_matrix": rough_variances(particles)}

    def adaptor(self) -> Adaptor:
        """Tune the step size by the acceptance rate and, in a sampler, the metric too."""
        return compose_adaptors(
            population_only_adaptor(), acceptance_rate_adaptor(self.target_acceptance)
        )

    def num_evaluations(self, params: Any) -> ArrayLike:
        """Return how often one move evaluates the density or its gradient."""
        return 1


class ChainState(NamedTuple):
    """The state of a single chain.

    Attributes:
        position: Any pytree of floating-point arrays.
        logdensity: The target's log density there, shape ().
        evaluation: A cache, which `refresh` recomputes.
    """

    position: PyTree
    logdensity: jax.Array
    evaluation: Evaluation


@pytree_dataclass
class MetropolisChain:
    """One chain, run as a population of one. See `Kernel` for the methods."""

    move: MetropolisMove
    target: Packed

    def init(self, key: jax.Array, position: PyTree) -> ChainState:
        """Start the chain at `position`."""
        return self._start(position)

    def init_params(self, state: ChainState, **overrides: Any) -> MoveParams:
        """Return `MoveParams`; `step_size` and `inverse_mass_matrix` may be overridden."""
        return self.move.params_for(Layout.of(jax.eval_shape(lift, state.position)), overrides)

    def step(
        self, key: jax.Array, state: ChainState, params: MoveParams
    ) -> tuple[ChainState, MoveInfo]:
        """Make one proposal, and accept or reject it."""
        landscape, columns = self._locate(state.position)
        prepared = self.move.prepare(params, landscape.layout)
        current = Points(columns, state.evaluation)
        points, info = metropolis_step(self.move, Noise.of(key, 1), 0, current, prepared, landscape)
        return _state_at(points, landscape), _lower(info)

    def default_adaptation(self) -> Adaptor:
        """Return the move's adaptor."""
        return self.move.adaptor()

    def refresh(self, state: ChainState) -> ChainState:
        """Evaluate the target at the position again."""
        return self._start(state.position)

    def status(self, state: ChainState) -> jax.Array:
        """Fail unless the log density at the position is finite."""
        return first_failure(
            {
                Status.OUTSIDE_SUPPORT: jnp.isneginf(state.logdensity),
                Status.INVALID_DENSITY: ~jnp.isfinite(state.logdensity),
            }
        )

    def explain(self, state: ChainState) -> str:
        """Name the position."""
        return f"The chain is at {jax.device_get(state.position)}."

    @jax.jit
    def _start(self, position: PyTree) -> ChainState:
        landscape, columns = self._locate(position)
        return _state_at(landscape.visit(columns), landscape)

    def _locate(self, position: PyTree) -> tuple[Landscape, jax.Array]:
        target = self.target.unpack()
        density = target if isinstance(target, Density) else PlainDensity(target)
        population = lift(position)
        layout = Layout.of(population)
        landscape = Landscape(density, layout, self.move.needs_gradients, batch_size=None)
        return landscape, layout.to_columns(population)


def _state_at(points: Points, landscape: Landscape) -> ChainState:
    position = _lower(landscape.layout.from_columns(points.columns))
    logdensity = landscape.density.combine(points.evaluation.values)[0]
    return ChainState(position, logdensity, points.evaluation)


def _lower(population: PyTree) -> PyTree:
    return jax.tree.map(lambda leaf: leaf[0], population)
