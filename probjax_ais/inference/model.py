"""A prior and a likelihood, evaluated at many particles. On the host, only this is compiled."""

import dataclasses
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from probjax_ais._jax import control, solvers
from probjax_ais._jax.arrays import as_float, is_host, set_at, xp
from probjax_ais.core import bar
from probjax_ais.core.compilation import call_often, compile_ahead
from probjax_ais.core.pytrees import PyTree, pytree_dataclass, static
from probjax_ais.densities.batch import Batch, Columns, Evaluation, Rows
from probjax_ais.densities.density import Density, has_reverse_mode
from probjax_ais.densities.posterior import PosteriorPath, PowerTarget
from probjax_ais.densities.rounding import evaluate_perturbed, rounding_error
from probjax_ais.densities.unconstrained import Law
from probjax_ais.inference.box import Box
from probjax_ais.population.batching import cost_of, safe_batch_size, size_for_device
from probjax_ais.population.layout import Layout
from probjax_ais.population.particles import map_particles, num_coordinates, take

# Below this many entries in a batch's largest array, a needless gradient costs less time than
# compiling a second program without it; unless the entries come from large matrix products.
_CHEAP_ENTRIES, _MAX_CHEAP_SIZE = 2**20, 512
# With this many operations in a call its own cost is slight, and a narrower call wastes less.
_WORK_OF_CALL, _MIN_WIDTH = 2**20, 32
# A pole of power a - 1 holds 1 / a times the mass that draws show at the last number before it.
_MASS_BEYOND_EDGE = 7.0
# The turns that a solver gets at first, and their factor for the particles that it did not finish.
# It has failed on those that need that factor more than most do. A trace cannot put any aside.
_FIRST_TURNS, _PATIENCE, _MAX_TRACED_TURNS = 2**8, 2**6, 2**20


class Profile(NamedTuple):
    """What tracing a model shows.

    Attributes:
        num_particles: The size of a population.
        width: How many to spend on work that can do with few, such as climbs.
        call_width: How many the program with its gradient takes, on the host.
        batch_size: How many of those it sees at once; None for all.
        has_reverse_mode: Whether its gradient is wanted, and JAX can compute it.
        is_cheap: Whether one program, with the gradient, should serve every purpose.
        num_operations: A rough cost of one evaluation.
        has_solver: Whether it has a loop that may take far longer on some particles.
    """

    num_particles: int
    width: int
    call_width: int
    batch_size: int | None
    has_reverse_mode: bool
    is_cheap: bool
    num_operations: int
    has_solver: bool

    @classmethod
    def of(
        cls,
        path: PosteriorPath,
        position: PyTree,
        num_particles: int,
        batch_size: int | None,
        wants_gradient: bool,
    ) -> "Profile":
        """Trace the model at a particle like `position`."""

        def logposterior(position: PyTree) -> jax.Array:
            return path.logposterior(position, position)

        entries, num_operations = cost_of(logposterior, position)
        has_gradient = wants_gradient and has_reverse_mode(logposterior, position)
        width = num_particles
        while (
            has_gradient
            and width % (2 * _MIN_WIDTH) == 0
            and width * num_operations > _WORK_OF_CALL
        ):
            width //= 2
        size = num_coordinates(position)
        is_dense = size > _MAX_CHEAP_SIZE and num_operations > size**2 / 16
        return cls(
            num_particles,
            width,
            min(size_for_device(width, num_operations), num_particles),
            batch_size or safe_batch_size(entries, num_particles),
            has_gradient,
            entries * width <= _CHEAP_ENTRIES and not is_dense,
            num_operations,
            solvers.has_solver(jax.make_jaxpr(logposterior)(position)),
        )


@pytree_dataclass
class Model:
    """The two terms of a posterior. With a `box`, it is the model `inside`, freed of that."""

    path: PosteriorPath
    profile: Profile = static()
    box: Box | None = None
    inside: "Model | None" = None

    @property
    def prior(self) -> Law:
        """The prior of a model of `infer`, with its sampler and all its supports."""
        law = self.path.logprior.unpack()
        if self.box is None:
            return law
        pairs = zip(law.supports, self.box.supports(), strict=True)
        return dataclasses.replace(law, supports=tuple(own or found for own, found in pairs))

    def on_path(self, particles: PyTree) -> PyTree:
        """Return a population in the coordinates of `path`."""
        return particles if self.box is None else self.box.constrain(particles)

    def evaluate(
        self, batch: Batch, anchor: PyTree, has_likelihood: ArrayLike, is_hurried: bool = False
    ) -> Evaluation:
        """Return the log prior and the log-likelihood, which is zero unless `has_likelihood`.

        The likelihood sees `anchor` in place of any particle outside the prior's support. Those on
        which a solver crawls are put aside for a later batch; if `is_hurried`, a few get NaN.
        """
        if self.box is None and not is_host():
            return _terms(self, batch, anchor, has_likelihood, _MAX_TRACED_TURNS)
        batch = batch.as_columns() if isinstance(batch, Rows) else batch
        assert isinstance(batch, Columns)
        if self.box is not None and self.inside is not None:
            inside = partial(
                self.inside.evaluate, has_likelihood=has_likelihood, is_hurried=is_hurried
            )
            return self.box.evaluate(inside, batch)

        count, max_turns = batch.matrix.shape[1], _FIRST_TURNS
        found = self._call(batch, anchor, has_likelihood, max_turns)
        while self.profile.has_solver and max_turns < _MAX_TRACED_TURNS:
            late = np.flatnonzero(
                xp.isnan(sum(x.sum(0) for x in found.gradients) + found.values[1])
            )
            are_few, max_turns = 2 * len(late) < count, _PATIENCE * max_turns
            if not len(late) or (are_few and is_hurried):
                break
            again = self._call(batch.at(batch.matrix[:, late]), anchor, has_likelihood, max_turns)
            found = jax.tree.map(partial(_with_columns, late), found, again)
            if are_few:
                break
        bar.tick(count if has_likelihood else 0)
        return found

    def _call(
        self, batch: Columns, anchor: PyTree, has_likelihood: ArrayLike, max_turns: int
    ) -> Evaluation:
        profile, count = self.profile, batch.matrix.shape[1]
        shares_program = profile.is_cheap and profile.has_reverse_mode
        wider = dataclasses.replace(batch, with_gradients=batch.with_gradients or shares_program)
        # Values alone are wanted for whole populations.
        is_whole = profile.has_reverse_mode and not (wider.with_gradients or profile.has_solver)
        width = profile.num_particles if is_whole else profile.call_width

        def evaluate_from(start: int) -> Evaluation:
            end = start + width
            places = slice(start, end) if end <= count else np.arange(start, end) % count
            part = wider.at(batch.matrix[:, places].astype(batch.layout.dtype, copy=False))
            return call_often(
                _terms, self, part, anchor, np.bool_(has_likelihood), np.int32(max_turns)
            )

        parts = list(map(evaluate_from, range(0, count, width)))
        if count != width:
            parts = [jax.tree.map(lambda *x: np.concatenate(x, -1)[..., :count], *parts)]
        return parts[0] if batch.with_gradients else Evaluation(parts[0].values)

    def compile_ahead(self, anchor: PyTree) -> None:
        """Start compiling, side by side, what `infer` will need on the host."""
        layout, profile = Layout.of_one(anchor), self.profile
        matrix = xp.zeros((layout.size, profile.call_width), layout.dtype)
        batch = Columns(matrix, layout, profile.has_reverse_mode, profile.batch_size)
        compile_ahead(_terms, self, batch, anchor, np.True_, np.int32(0))
        self.prior.compile_ahead(profile.num_particles)
        compile_ahead(_perturbed, self, batch.at(matrix[:, : profile.width]).particles, effort=0)

    def rounding_error(self, draws: PyTree, loglikelihoods: jax.Array) -> jax.Array:
        """Return the typical error of rounding in the log posterior, at one batch of its draws."""
        places = np.arange(self.profile.width) % len(loglikelihoods)
        draws, loglikelihoods = take((draws, loglikelihoods), places)
        call = partial(call_often, _perturbed, effort=0) if is_host() else _perturbed
        logpriors, perturbed = call(self.inside or self, self.on_path(draws))
        return rounding_error((logpriors, loglikelihoods), perturbed)

    def unresolved_mass(self, draws: PyTree, count: int) -> jax.Array:
        """Guess the share of the posterior that lies too near a bound for floating point."""
        law = self.prior
        pairs = zip(
            law.supports, jax.tree.leaves(law.strip(law.constrain(draws, count)[0])), strict=True
        )
        counts = [xp.sum(s.is_on_edge(x, 1.5), dtype=float) for s, x in pairs if s is not None]
        return as_float(_MASS_BEYOND_EDGE * sum(counts) / count)


def _terms(
    model: Model, batch: Batch, anchor: PyTree, has_likelihood: ArrayLike, max_turns: ArrayLike
) -> Evaluation:
    limit = max_turns if model.profile.has_solver else None
    return _Terms(jnp.ones(()), model.path, anchor, has_likelihood, limit).evaluate(batch)


def _with_columns(places: np.ndarray, array: jax.Array, columns: jax.Array) -> jax.Array:
    return set_at(array, (..., places), columns)


def _perturbed(model: Model, draws: PyTree) -> tuple[jax.Array, jax.Array | None]:
    """Return the log prior, and the log posterior under other rounding errors."""
    target, batch_size = model.path.at(jnp.ones(()), None), model.profile.batch_size
    logpriors = map_particles(target.terms[0], draws, batch_size)
    return logpriors, evaluate_perturbed(partial(Density.__call__, target), draws, batch_size)


@pytree_dataclass
class _Terms(PowerTarget):
    has_likelihood: Any
    max_turns: Any

    def _evaluate_likelihood(self, batch: Batch) -> Evaluation:
        def nothing() -> Evaluation:
            return jax.tree.map(jnp.zeros_like, batch.evaluate(self.logprior))

        def limited(term: Any) -> Any:
            return solvers.with_limit(term, self.max_turns)

        def something() -> Evaluation:
            if self.max_turns is None:
                return batch.evaluate(self.terms[1])
            if getattr(batch, "with_gradients", False):
                return batch.evaluate(self.terms[1], lambda term: limited(jax.value_and_grad(term)))
            return batch.evaluate(limited(self.terms[1]))

        return control.cond(self.has_likelihood, something, nothing)
