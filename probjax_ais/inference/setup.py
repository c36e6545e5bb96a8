"""From a user's arguments to a `Problem`, with the checks that need only draws of the prior."""

from collections.abc import Iterable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from probjax_ais.core.explaining import describe, noting
from probjax_ais.core.packing import Code, pack
from probjax_ais.core.pytrees import PyTree, pytree_dataclass, static
from probjax_ais.core.status import Status, first_failure
from probjax_ais.inference import prior_checks
from probjax_ais.inference.autopilot import Autopilot
from probjax_ais.inference.gradient_checks import has_reverse_mode, has_usable_gradient
from probjax_ais.inference.mistakes import ORDER
from probjax_ais.inference.model import Law, Likelihood, Skeleton, supports_of_leaves
from probjax_ais.inference.problem import Problem, pool_size
from probjax_ais.moves.batch import Rows
from probjax_ais.moves.continuous import ContinuousMove
from probjax_ais.moves.custom import custom_move
from probjax_ais.moves.density import scalar
from probjax_ais.moves.ensemble import PopulationMove
from probjax_ais.moves.mapped import as_population_move
from probjax_ais.population import particles as population
from probjax_ais.population import weights
from probjax_ais.population.batching import safe_batch_size
from probjax_ais.population.layout import Layout
from probjax_ais.tempering.posterior import PosteriorPath

NUM_GRADIENT_PROBES = 32


@pytree_dataclass
class Request:
    """The arguments of `infer` that describe the model and the shape of the work."""

    logprior: Code
    loglikelihood: Code
    sample_prior: Code
    support: Code
    move: PopulationMove | None
    reference: tuple[Code, Code] | None
    reject_nan: bool
    num_draws: int = static()
    num_particles: int = static()
    batch_size: int | None = static()


class Sample(NamedTuple):
    """Draws of a `Law` in free coordinates, a status for them, and one to blame as drawn."""

    draws: PyTree
    status: jax.Array
    offender: PyTree


class Setup(NamedTuple):
    """A problem, with draws of its prior and of the user's reference, if any."""

    problem: Problem
    prior: Sample
    own: Sample | None
    lacks_gradient: jax.Array
    num_evaluations: int


def set_up(key: jax.Array, request: Request) -> Setup:
    """Check the shapes of a model, draw from its prior, and choose the move."""
    particle = _shape_of_draw("sample_prior", request.sample_prior, key)
    move, size = request.move, population.num_coordinates(particle)
    if size == 0:
        move = as_population_move(custom_move(_stay))
    is_continuous = move is None or isinstance(move, ContinuousMove)
    if is_continuous:
        Layout.of_one(particle)  # Refuses values that are not real.
    allows_references = population.is_real(particle) and (move is None or move.any_path)
    supports = tuple(supports_of_leaves(request.support.unpack(), particle))
    skeleton, (leaves, structure) = None, jax.tree.flatten(particle)
    if not (move is None or move.is_built_in):
        supports = (None,) * len(supports)  # A user's move works in the user's coordinates.
    elif is_continuous and not all(leaf.size for leaf in leaves):
        skeleton = Skeleton(structure, tuple(leaves))
        supports = tuple(skeleton.strip(supports))

    _try_densities(request, particle)
    prior = Law(request.logprior, request.sample_prior, supports, skeleton)
    likelihood = Likelihood(request.loglikelihood, prior)
    own = _own_law(key, request, particle, prior, allows_references)
    count = pool_size(size if allows_references else 0, request.num_particles)

    path = PosteriorPath(pack(prior), pack(likelihood))

    def logposterior(free: PyTree) -> jax.Array:
        return path.logposterior(free, free)

    batch_size = request.batch_size or safe_batch_size(
        logposterior, prior.strip(particle), request.num_particles
    )
    prior_key, own_key = jax.random.split(key)
    sample = _draw_and_check(prior_key, prior, count, batch_size)
    probes = jax.tree.map(lambda leaf: leaf[:NUM_GRADIENT_PROBES], sample.draws)
    anchor = path.find_anchor(Rows(probes, batch_size))
    lacks_gradient, num_evaluations = jnp.array(False), 0
    if move is None and has_reverse_mode(logposterior, prior.strip(particle)):
        target = path.at(jnp.ones(()), anchor)
        lacks_gradient = ~has_usable_gradient(target, probes, batch_size)
        move, num_evaluations = Autopilot(~lacks_gradient, True), NUM_GRADIENT_PROBES
    elif move is None:
        move, lacks_gradient = Autopilot(jnp.array(False), False), jnp.array(True)

    problem = Problem(
        prior=prior,
        likelihood=likelihood,
        own=own,
        move=move,
        anchor=anchor,
        has_likelihood=jnp.array(True),
        allows_references=allows_references,
        num_particles=request.num_particles,
        batch_size=batch_size,
        reject_nan=request.reject_nan,
    )
    own_sample = None if own is None else _draw_and_check(own_key, own, count, batch_size)
    return Setup(problem, sample, own_sample, lacks_gradient, num_evaluations)


def _stay(key: jax.Array, position: PyTree, target: Any) -> PyTree:
    return position


def _shape_of_draw(name: str, sample: Code, key: jax.Array) -> PyTree:
    with noting(
        f"This happened in {name}, which must map a key, and nothing else, to one draw. {ORDER}"
    ):
        shapes = jax.eval_shape(
            lambda key: population.take(population.draw_many(sample, key, 1), 0), key
        )
    if not jax.tree.leaves(shapes):
        raise TypeError(f"{name}(key) must return one particle, but returned {shapes!r}.")
    return shapes


def _try_densities(request: Request, particle: PyTree) -> None:
    """Trace each density by itself, so that an error can say which it came from."""
    for name in ("logprior", "loglikelihood"):
        function = getattr(request, name)
        with noting(
            f"This happened in {name}. Its only argument is one draw of sample_prior, here "
            f"{describe(particle)}; to bind data, use Partial(function, data). {ORDER}"
        ):
            jax.eval_shape(
                partial(scalar(name, function) if name == "logprior" else function), particle
            )


def _own_law(
    key: jax.Array, request: Request, particle: PyTree, prior: Law, allows_references: bool
) -> Law | None:
    if request.reference is None:
        return None
    if not allows_references:
        raise ValueError(
            "reference needs real-valued particles and a move that suits any path. If yours "
            "uses only target(x), make it with custom_move(..., any_path=True)."
        )
    drawn = _shape_of_draw("reference.sample", request.reference[1], key)
    if drawn != particle:
        raise ValueError(
            f"reference.sample must return a particle like the prior's, {particle}, but "
            f"returned {drawn}."
        )
    return Law(*request.reference, prior.supports, prior.skeleton)


def _draw_and_check(key: jax.Array, law: Law, count: int, batch_size: int | None) -> Sample:
    draw_key, check_key = jax.random.split(key)
    drawn = population.draw_many(law.user_sample, draw_key, count)
    draws = law.release(drawn)
    is_outside = _marked(map(jnp.isnan, jax.tree.leaves(draws)), count)
    pairs = zip(law.supports, jax.tree.leaves(law.strip(drawn)), strict=True)
    is_on_edge = _marked((s.is_on_edge(leaf) for s, leaf in pairs if s is not None), count)
    # Mass that floating point cannot reach would pass for a constant missing from the density.
    is_outside |= is_on_edge & ~weights.is_negligible(is_on_edge, weights.uniform(count))
    failures: dict[Status, Any] = {Status.OUTSIDE_SUPPORT: jnp.any(is_outside)}
    if population.is_real(draws) and Layout.of(draws).size:
        failures[Status.PRIOR_MISMATCH] = prior_checks.is_mismatched(
            check_key, law, draws, batch_size
        )
    return Sample(draws, first_failure(failures), population.take(drawn, jnp.argmax(is_outside)))


def _marked(flags: Iterable[jax.Array], count: int) -> jax.Array:
    """Return which particles have a flag set in any coordinate."""
    rows = [flag.reshape(count, -1) for flag in flags]
    return jnp.concatenate([jnp.zeros((count, 1), bool), *rows], axis=1).any(axis=1)
