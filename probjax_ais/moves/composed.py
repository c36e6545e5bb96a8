"""Moves made of other moves."""

import abc
import functools
import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.tree_util import Partial
from jax.typing import ArrayLike

from probjax_ais.core.contract import Adaptor, as_adaptor
from probjax_ais.core.pytrees import PyTree, fields_of, pytree_dataclass, replace_params
from probjax_ais.densities.batch import Evaluation
from probjax_ais.densities.density import Density
from probjax_ais.moves.chain import ChainMove
from probjax_ais.moves.ensemble import Ensemble, MoveReport, PopulationMove, Probe, Starts, Task
from probjax_ais.population.noise import Noise
from probjax_ais.population.particles import lift


class PartInfo(NamedTuple):
    """One part's acceptance rate, shape (), and its own info."""

    acceptance_rate: jax.Array
    move: PyTree


class ComposedInfo(NamedTuple):
    """What one step of `cycle` or `blocks` did.

    Attributes:
        acceptance_rate: The mean over the parts, shape ().
        nan_rate: The sum over the parts, shape ().
        parts: A `PartInfo` for each, arranged like the params.
    """

    acceptance_rate: jax.Array
    nan_rate: jax.Array
    parts: Any


class ComposedMove(ChainMove):
    """Its `parts` in turn, each on its own view of the particle."""

    parts: tuple[PopulationMove, ...]

    @abc.abstractmethod
    def gather(self, values: Iterable[Any]) -> Any:
        """Arrange one value for each part as users see them."""

    @abc.abstractmethod
    def spread(self, values: Any, name: str) -> list[Any]:
        """Undo `gather` for the argument called `name`, with None for a part that is left out."""

    @abc.abstractmethod
    def split_overrides(self, overrides: dict[str, Any]) -> list[Any]:
        """Return each part's overrides, or None."""

    def pick(self, index: int, whole: PyTree) -> PyTree:
        """Return what a part sees of a particle or population."""
        return whole

    def put(self, index: int, whole: PyTree, view: PyTree) -> PyTree:
        """Undo `pick`."""
        return view

    def density_for(self, index: int, density: Density, wholes: PyTree) -> Density:
        """Return what a part targets in this population."""
        return density

    def adapt_parts(self, adaptors: Sequence[Adaptor | None] | Mapping[str, Adaptor]) -> Adaptor:
        """Return an adaptor that gives each part its own, arranged like the params.

        Each sees its part's params, info and block of the particles. A part with None, or left
        out of a dict, is not tuned.
        """
        chosen = tuple(map(as_adaptor, self.spread(adaptors, "adaptors")))
        tuner = _Tuner(self, chosen)
        return Adaptor(*(Partial(f, tuner) for f in (_Tuner.init, _Tuner.update, _Tuner.finalize)))

    @property
    def any_path(self) -> bool:
        return all(part.any_path for part in self.parts)

    @property
    def is_built_in(self) -> bool:
        return all(part.is_built_in for part in self.parts)

    def ensemble(self, task: Task, params: PyTree, starts: Starts) -> Ensemble:
        return _ComposedEnsemble(self, task, self.spread(params, "params"), starts)

    def params_for(self, particles: PyTree, overrides: dict[str, Any], probe: Probe) -> PyTree:
        def probe_part(index: int) -> tuple[Density, PyTree]:
            density, position = probe()
            return self.density_for(index, density, lift(position)), self.pick(index, position)

        return self.gather(
            part.params_for(self.pick(i, particles), own or {}, functools.partial(probe_part, i))
            for i, (part, own) in enumerate(
                zip(self.parts, self.split_overrides(overrides), strict=True)
            )
        )

    def num_evaluations(self, params: PyTree, particle: PyTree) -> ArrayLike:
        counts: list[Any] = [
            part.num_evaluations(own, self.pick(i, particle))
            for i, (part, own) in enumerate(
                zip(self.parts, self.spread(params, "params"), strict=True)
            )
        ]
        fresh_gradients = sum(part.carries_gradients for part in self.parts)
        return sum(counts) + (0 if self.carries_gradients else fresh_gradients)

    def adaptor(self, density: Density) -> Adaptor:
        return self.adapt_parts(self.gather(part.adaptor(density) for part in self.parts))

    def is_in_range(self, particles: PyTree) -> jax.Array | bool:
        flags = (part.is_in_range(self.pick(i, particles)) for i, part in enumerate(self.parts))
        return functools.reduce(operator.and_, flags)

    def parts_overrides(self, particles: PyTree) -> Any:
        """Return each part's `rough_overrides`."""
        return self.gather(
            part.rough_overrides(self.pick(i, particles)) for i, part in enumerate(self.parts)
        )

    def idle_parts(self, test: Any, starts: PyTree, ends: PyTree, report: MoveReport) -> list[Any]:
        """Return each part's `is_idle`."""
        reports = self.spread(report[1].parts, "info")
        return [
            part.is_idle(test, self.pick(i, starts), self.pick(i, ends), reports[i])
            for i, part in enumerate(self.parts)
        ]


class _Chains(NamedTuple):
    particles: PyTree
    evaluation: Evaluation
    has_gradient: jax.Array


class _ComposedEnsemble:
    """Each part's ensemble is built afresh for each move, from where the last part ended."""

    def __init__(self, move: ComposedMove, task: Task, params: list[Any], starts: Starts) -> None:
        self._move, self._params, self._starts = move, params, starts
        self._task = task._replace(shares_gradients=move.carries_gradients)
        self._shares_gradients = task.shares_gradients
        known = starts.evaluation
        if known is None or (move.carries_gradients and not known.gradients):
            known = self._task.evaluate(starts.particles)
        self.start = _Chains(starts.particles, known, starts.live)

    def advance(self, chains: _Chains, index: jax.Array) -> tuple[_Chains, MoveReport]:
        move, live, reports = self._move, self._starts.live, []
        particles, has_gradient = chains.particles, live
        known: Evaluation | None = chains.evaluation
        for i, part in enumerate(move.parts):
            noise = Noise(self._starts.seeds).fork(i)
            if not part.is_built_in:  # Its init may draw, and must not draw the same again.
                noise = noise.fork(index)
            task = self._task._replace(density=move.density_for(i, self._task.density, particles))
            starts = Starts(move.pick(i, particles), known, live, noise.seeds)
            ensemble = part.ensemble(task, self._params[i], starts)
            ends, report = ensemble.advance(ensemble.start, index)
            view, known = ensemble.read(ends)
            particles = move.put(i, particles, view)
            has_gradient &= ensemble.has_gradient(ends)
            reports.append(PartInfo(*report))
        rate = sum(report.acceptance_rate for report in reports) / jnp.array(len(reports), float)
        nan_rates = (fields_of(report.move).get("nan_rate", 0) for report in reports)
        info = ComposedInfo(rate, sum(nan_rates, jnp.zeros_like(rate)), move.gather(reports))
        return _Chains(particles, known or self._task.evaluate(particles), has_gradient), (
            rate,
            info,
        )

    def read(self, chains: _Chains) -> tuple[PyTree, Evaluation | None]:
        values, gradients = chains.evaluation
        return chains.particles, Evaluation(values, gradients if self._shares_gradients else ())

    def has_gradient(self, chains: _Chains) -> jax.Array:
        return chains.has_gradient


@pytree_dataclass
class _Tuner:
    """Each part's adaptor, shown a state and info as if that part were the whole move."""

    move: ComposedMove
    adaptors: tuple[Adaptor, ...]

    def init(self, state: PyTree, params: PyTree) -> PyTree:
        own = self.move.spread(params, "params")
        return tuple(a.init(self._view(i, state), own[i]) for i, a in enumerate(self.adaptors))

    def update(self, states: PyTree, state: PyTree, params: PyTree, info: Any) -> Any:
        own, updates = self.move.spread(params, "params"), []
        for i, report in enumerate(self.move.spread(info.parts, "info")):
            is_chain = isinstance(info, ComposedInfo)
            seen = report.move if is_chain else replace_params(info, **report._asdict())
            updates.append(self.adaptors[i].update(states[i], self._view(i, state), own[i], seen))
        new_states, new_params = zip(*updates, strict=True)
        return new_states, self.move.gather(new_params)

    def finalize(self, states: PyTree, params: PyTree) -> PyTree:
        own = self.move.spread(params, "params")
        return self.move.gather(a.finalize(states[i], own[i]) for i, a in enumerate(self.adaptors))

    def _view(self, index: int, state: PyTree) -> PyTree:
        field = "particles" if hasattr(state, "particles") else "position"
        return replace_params(state, **{field: self.move.pick(index, getattr(state, field))})
