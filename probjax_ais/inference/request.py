"""From a user's arguments to a `Problem`, with the checks that need only shapes."""

import dataclasses
from functools import partial
from typing import Any, NamedTuple

import jax
from jax.typing import ArrayLike

from probjax_ais._jax.arrays import as_float, xp
from probjax_ais.core.checks import is_traced
from probjax_ais.core.compilation import compiled
from probjax_ais.core.explaining import describe, noting
from probjax_ais.core.packing import Code, pack
from probjax_ais.core.pytrees import PyTree, Static, pytree_dataclass, static
from probjax_ais.densities.density import scalar
from probjax_ais.densities.full_support import has_full_support
from probjax_ais.densities.posterior import PosteriorPath
from probjax_ais.densities.unconstrained import Law, Likelihood, Skeleton, supports_of_leaves
from probjax_ais.inference.mistakes import ORDER
from probjax_ais.inference.model import Model, Profile
from probjax_ais.inference.problem import Problem
from probjax_ais.moves.adaptive_hmc import AdaptiveHmc
from probjax_ais.moves.continuous import ContinuousMove
from probjax_ais.moves.custom import custom_move
from probjax_ais.moves.ensemble import PopulationMove
from probjax_ais.moves.mapped import as_population_move
from probjax_ais.population import particles as population
from probjax_ais.population.batching import size_for_device
from probjax_ais.population.layout import Layout
from probjax_ais.population.noise import Noise

NUM_PARTICLES = 512
# Looking for bounds takes time in the square of the number of coordinates.
_MAX_BOUNDED_SIZE = 1024
# A model that costs more than this for each coordinate gets so few draws that slow ones will do.
_OPERATIONS_OF_DRAWING, _OVERHEAD_OF_DRAW = 100, 60
# A hard model may need this many, whatever their size.
_MIN_BATCHES = 10_000


@pytree_dataclass
class Request:
    """The arguments of `infer` that describe the model and the shape of the work.

    If it `may_grow`, the device chooses `num_particles`.
    """

    logprior: Code
    loglikelihood: Code
    sample_prior: Code
    support: Code
    move: PopulationMove | None
    reference: tuple[Code, Code] | None
    reject_nan: ArrayLike
    num_particles: int = static()
    may_grow: bool = static()
    batch_size: int | None = static()
    is_normalised: bool = static()


class Shapes(NamedTuple):
    """What tracing the user's functions shows.

    Attributes:
        num_terms: In the log-likelihood; 0 if it ignores the particle.
        may_have_bounds: Whether to look for bounds that were not declared.
    """

    particle: Skeleton
    profile: Profile
    num_terms: int
    may_have_bounds: bool


def examine(request: Request) -> Shapes:
    """Refuse functions that do not fit together, and return their shapes."""
    return _examine(request).value


def sized_for_device(request: Request, shapes: Shapes, budget: Any) -> tuple[Request, Shapes]:
    """Enlarge the population to keep an accelerator busy, as far as the budget has room."""
    if not request.may_grow or is_traced(budget):
        return request, shapes
    size = size_for_device(request.num_particles, shapes.profile.num_operations)
    while size > request.num_particles and _MIN_BATCHES * size > budget:
        size //= 2
    if size == request.num_particles:
        return request, shapes
    request = dataclasses.replace(request, num_particles=size)
    return request, examine(request)


def as_problem(request: Request, shapes: Shapes) -> Problem:
    """Return the problem, with zeros for its anchor."""
    particle, profile = shapes.particle.shapes(), shapes.profile
    prior, move = _prior(request, particle), _move(request, particle)
    size = population.num_coordinates(particle)
    if (size + _OVERHEAD_OF_DRAW) * _OPERATIONS_OF_DRAWING < profile.num_operations:
        prior = dataclasses.replace(prior, effort=0)
    if move is None:
        move = AdaptiveHmc.default(size, profile.has_reverse_mode)
    own = None
    if request.reference is not None:
        law = Law(*request.reference, prior.supports, prior.skeleton)
        own = Model(PosteriorPath(pack(law), pack(_no_data)), profile)
    anchor = jax.tree.map(lambda x: xp.zeros(x.shape, x.dtype), prior.strip(particle))
    return Problem(
        model=Model(_path(request, prior), profile),
        own=own,
        move=move,
        anchor=anchor,
        has_likelihood=xp.array(True),
        reject_nan=request.reject_nan,
        nan_limit=as_float(0),
        floor=as_float(-xp.inf),
        layout=Layout.of_any(population.lift(anchor)),
        is_normalised=request.is_normalised,
        allows_references=_allows_references(request, particle),
    )


@compiled
def _examine(request: Request) -> Static:
    particle = _shape_of_draw("sample_prior", request.sample_prior)
    move = _move(request, particle)
    if move is None or isinstance(move, ContinuousMove):
        Layout.of_one(particle)  # Refuses values that are not real.
    prior = _prior(request, particle)
    num_terms = _try_densities(request, particle)
    if request.reference is not None:
        _check_reference(request, request.reference[1], particle)
    path, free = _path(request, prior), prior.strip(particle)
    allows_references = _allows_references(request, particle)
    profile = Profile.of(path, free, request.num_particles, request.batch_size, allows_references)
    leaves, structure = jax.tree.flatten(particle)
    # A user's reference or move may go where they like.
    may_have_bounds = (
        allows_references and request.reference is None and (move is None or move.is_built_in)
    )
    may_have_bounds &= population.num_coordinates(particle) <= _MAX_BOUNDED_SIZE
    may_have_bounds &= not request.is_normalised
    may_have_bounds &= None in prior.supports and all(x.dtype.itemsize >= 4 for x in leaves)
    may_have_bounds = may_have_bounds and not has_full_support(request.logprior.__call__, particle)
    return Static(Shapes(Skeleton(structure, tuple(leaves)), profile, num_terms, may_have_bounds))


def _move(request: Request, particle: PyTree) -> PopulationMove | None:
    has_coordinates = population.num_coordinates(particle) > 0
    return request.move if has_coordinates else as_population_move(custom_move(_stay))


def _allows_references(request: Request, particle: PyTree) -> bool:
    move = _move(request, particle)
    return population.is_real(particle) and (move is None or move.any_path)


def _prior(request: Request, particle: PyTree) -> Law:
    move, (leaves, structure) = _move(request, particle), jax.tree.flatten(particle)
    supports, skeleton = tuple(supports_of_leaves(request.support.unpack(), particle)), None
    if not (move is None or move.is_built_in):
        supports = (None,) * len(supports)  # A user's move works in the user's coordinates.
    elif (move is None or isinstance(move, ContinuousMove)) and not all(x.size for x in leaves):
        skeleton = Skeleton(structure, tuple(leaves))
        supports = tuple(skeleton.strip(supports))
    return Law(request.logprior, request.sample_prior, supports, skeleton)


def _path(request: Request, prior: Law) -> PosteriorPath:
    return PosteriorPath(pack(prior), pack(Likelihood(request.loglikelihood, prior)))


def _stay(key: jax.Array, position: PyTree, target: Any) -> PyTree:
    return position


def _no_data(position: PyTree) -> float:
    return 0.0


def _shape_of_draw(name: str, sample: Code) -> PyTree:
    with noting(
        f"This happened in {name}, which must map a key, and nothing else, to one draw. {ORDER}"
    ):
        shapes = jax.eval_shape(lambda: sample(Noise.of(xp.zeros(2, xp.uint32), 1).keys(0)[0]))
    if not jax.tree.leaves(shapes):
        raise TypeError(f"{name}(key) must return one particle, but returned {shapes!r}.")
    return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), shapes)


def _try_densities(request: Request, particle: PyTree) -> int:
    """Trace each density by itself, so that an error can say which it came from."""
    functions: tuple[Any, Any] = scalar("logprior", request.logprior), request.loglikelihood
    for name, function in zip(("logprior", "loglikelihood"), functions, strict=True):
        with noting(
            f"This happened in {name}. Its only argument is one draw of sample_prior, here "
            f"{describe(particle)}; to bind data, use Partial(function, data). {ORDER}"
        ):
            program = jax.make_jaxpr(partial(function))(particle)
    used = {id(x) for equation in program.eqns for x in equation.invars}
    reads_particle = any(id(x) in used for x in program.invars)
    return sum(aval.size for aval in program.out_avals) if reads_particle else 0


def _check_reference(request: Request, sample: Code, particle: PyTree) -> None:
    if not _allows_references(request, particle):
        raise ValueError(
            "reference needs real-valued particles and a move that suits any path. If yours "
            "uses only target(x), make it with custom_move(..., any_path=True)."
        )
    if (drawn := _shape_of_draw("reference.sample", sample)) != particle:
        raise ValueError(
            f"reference.sample must return a particle like the prior's, {particle}, but "
            f"returned {drawn}."
        )
