"""Built-in moves of real particles: arithmetic on whole matrices, and only the density batched."""

import abc
from typing import Any, ClassVar

import jax
from jax.typing import ArrayLike

from probjax_ais._jax.arrays import (
    xp,
)
from probjax_ais.adaptation.acceptance import acceptance_rate_adaptor
from probjax_ais.adaptation.compose import compose_adaptors
from probjax_ais.adaptation.metric import population_only_adaptor, rough_variances
from probjax_ais.core.contract import Adaptor
from probjax_ais.core.pytrees import PyTree
from probjax_ais.densities.batch import Evaluation
from probjax_ais.densities.batched import BatchedDensity, Points
from probjax_ais.densities.density import Density
from probjax_ais.moves.chain import ChainMove
from probjax_ais.moves.ensemble import Ensemble, MoveReport, Probe, Starts, Task
from probjax_ais.moves.params import Metric, make_params
from probjax_ais.population.fusion import sum_rows
from probjax_ais.population.layout import Layout
from probjax_ais.population.noise import Noise


class ContinuousMove(ChainMove):
    """A move with a step size and a metric."""

    needs_gradients: ClassVar[bool]
    target_acceptance: ClassVar[float]
    spare_rows: ClassVar[int] = 1
    dense: bool

    @abc.abstractmethod
    def default_step_size(self, size: int) -> float:
        """Return the step size that suits a standard normal target with `size` coordinates."""

    @abc.abstractmethod
    def transition(
        self, noise: Noise, current: Points, prepared: Any, batched: BatchedDensity, live: jax.Array
    ) -> tuple[Points, Any]:
        """Move each live chain, using `1 + d + spare_rows` rows of noise. The info is (n,)."""

    def prepare(self, params: Any, layout: Layout) -> Any:
        """Return what `transition` needs of the params, once for all the moves that use them."""
        return Metric.of(params, layout)

    def params_of(self, layout: Layout, overrides: dict[str, Any]) -> Any:
        """Return the params for particles of this layout."""
        step_size = self.default_step_size(max(layout.size, 1))
        return make_params(layout, step_size, self.dense, overrides)

    @property
    def carries_gradients(self) -> bool:
        return self.needs_gradients

    @property
    def relies_on_gradient(self) -> bool:
        """Whether a gradient that is NaN everywhere is a failure."""
        return self.needs_gradients

    def ensemble(self, task: Task, params: PyTree, starts: Starts) -> Ensemble:
        return _ContinuousEnsemble(self, task, params, starts)

    def params_for(self, particles: PyTree, overrides: dict[str, Any], probe: Probe) -> PyTree:
        return self.params_of(Layout.of(particles), overrides)

    def num_evaluations(self, params: Any, particle: PyTree) -> ArrayLike:
        return 1

    def rough_overrides(self, particles: PyTree) -> dict[str, Any]:
        return {"inverse_mass_matrix": rough_variances(particles)}

    def adaptor(self, density: Density) -> Adaptor:
        """Tune the step size by the acceptance rate and, in a sampler, the metric too."""
        return compose_adaptors(
            population_only_adaptor(), acceptance_rate_adaptor(self.target_acceptance)
        )


class _ContinuousEnsemble:
    def __init__(self, move: ContinuousMove, task: Task, params: PyTree, starts: Starts) -> None:
        particles, evaluation, live, seeds = starts
        layout = Layout.of(particles)
        self._move, self._live, self._shares_gradients = move, live, task.shares_gradients
        self._noise = Noise(seeds)
        self._prepared = move.prepare(params, layout)
        self._batched = BatchedDensity(task.density, layout, move.needs_gradients, task.batch_size)
        self.start = self._batched.resume(layout.to_columns(particles), evaluation)

    def advance(self, chains: Points, index: jax.Array) -> tuple[Points, MoveReport]:
        noise = self._noise.for_turn(index, 1 + len(chains.columns) + self._move.spare_rows)
        chains, info = self._move.transition(
            noise, chains, self._prepared, self._batched, self._live
        )
        return chains, (info.acceptance_rate, info)

    def read(self, chains: Points) -> tuple[PyTree, Evaluation | None]:
        values, gradients = chains.evaluation
        evaluation = Evaluation(values, gradients if self._shares_gradients else ())
        return self._batched.layout.from_columns(chains.columns), evaluation

    def has_gradient(self, chains: Points) -> jax.Array:
        if not self._move.relies_on_gradient:
            return self._live
        gradients = self._batched.density.combine(chains.evaluation.gradients)
        return self._live & xp.isfinite(sum_rows(gradients))
