"""`prior`: a log density and a sampler from one description."""

import contextlib
import dataclasses
import inspect
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import keystr

from probjax_ais.core.checks import is_traced
from probjax_ais.core.compilation import compiled
from probjax_ais.core.packing import Code, pack_function
from probjax_ais.core.pytrees import PyTree
from probjax_ais.densities.supports import Support, interval, periodic
from probjax_ais.inference.advice import Advice
from probjax_ais.inference.mistakes import flaw_of_draws
from probjax_ais.inference.numpyro_distributions import is_ordinary, unwrapped, with_validation
from probjax_ais.population.particles import draw_many

_METHODS, _NUM_PROBES = ("sample", "log_prob"), 64


class Prior(NamedTuple):
    """What `prior` returns.

    Attributes:
        logprior: Maps one particle to a number; -inf outside the support.
        sample_prior: Maps a key to one particle.
    """

    logprior: Callable[[PyTree], jax.Array]
    sample_prior: Callable[[jax.Array], PyTree]


def prior(distributions: PyTree) -> Prior:
    """Return `logprior, sample_prior` for independent parameters.

    The likelihood goes between the two: `infer(key, logprior, loglikelihood, sample_prior)`.

    Args:
        distributions: A dict, or any pytree, of objects with `log_prob(value)` and either
            `sample(key)` or `sample(seed=key)`: those of NumPyro, Distrax and TFP on JAX, or your
            own. A particle has the same structure. `infer` reads the bounds of NumPyro's.

    Raises:
        ValueError: If draws lie on a surface, as a Dirichlet's do, which no move can follow. Use
            `interop.from_numpyro` for those.

    Example:
        >>> from numpyro.distributions import Exponential, Normal
        >>> logprior, sample_prior = prior({"slope": Normal(0, 1), "noise": Exponential(1)})
        >>> sorted(sample_prior(jax.random.key(0)))
        ['noise', 'slope']
        >>> float(logprior({"slope": 0.0, "noise": -1.0}))
        -inf
    """
    named, structure = jax.tree.flatten_with_path(distributions, _is_distribution)
    if not named:
        raise ValueError(f"prior needs at least one distribution, but got {distributions!r}.")
    for path, part in named:
        if not _is_distribution(part):
            raise TypeError(
                f"distributions{keystr(path)} must have sample and log_prob methods that work on "
                f"JAX arrays, as numpyro.distributions.Normal(0, 1) does, but got {part!r}."
            )
    density = JointDensity(tuple(part for _, part in named), structure)
    _check_draws(density)
    return Prior(density, density.sample)


@dataclasses.dataclass(frozen=True, eq=False)
class JointDensity:
    """The log density of independent distributions, which knows their supports."""

    parts: tuple[Any, ...]
    structure: Any

    def __call__(self, particle: PyTree) -> jax.Array:
        total = jnp.zeros((), float)
        for part, value in zip(self.parts, self.structure.flatten_up_to(particle), strict=True):
            distribution = with_validation(part)
            with warnings.catch_warnings():  # To a prior, such a value is no mistake.
                warnings.filterwarnings("ignore", "Out-of-support values")
                logs = jnp.sum(distribution.log_prob(value))
            total += jnp.where(_contains(distribution, value) & ~jnp.isnan(logs), logs, -jnp.inf)
        return total

    def advise_infer(self, loglikelihood: Any, sample_prior: Any) -> Advice:
        """Tell `infer` the supports."""
        return Advice(self.support)

    def sample(self, key: jax.Array) -> PyTree:
        """Return one particle."""
        samplers = (part.sample for part in self.parts)
        return self.structure.unflatten(
            sample(seed=key) if "seed" in inspect.signature(sample).parameters else sample(key)
            for sample, key in zip(samplers, jax.random.split(key, len(self.parts)), strict=True)
        )

    @property
    def support(self) -> PyTree:
        """Declarations for `infer`, structured like a particle."""
        return self.structure.unflatten(map(_declaration, self.parts))


def _is_distribution(node: Any) -> bool:
    methods = (getattr(node, name, None) for name in _METHODS)
    return all(map(callable, methods)) and not isinstance(node, type)


def _contains(distribution: Any, value: PyTree) -> Any:
    """Ask the distribution, since its `log_prob` may well be finite outside its support."""
    if callable(support := getattr(distribution, "support", None)):
        return jnp.all(support(value))
    with contextlib.suppress(AttributeError, NotImplementedError):  # TFP's, if continuous.
        free = distribution.experimental_default_event_space_bijector().inverse(value)
        return ~jnp.any(jnp.array([jnp.isnan(leaf).any() for leaf in jax.tree.leaves(free)]))
    return True


def _declaration(distribution: Any) -> Support | None:
    constraint: Any = getattr(distribution, "support", None)
    while hasattr(constraint, "base_constraint"):
        constraint = constraint.base_constraint
    is_bounded = hasattr(constraint, "lower_bound") or hasattr(constraint, "upper_bound")
    if not is_bounded or getattr(constraint, "is_discrete", False):
        return None
    ends = getattr(constraint, "lower_bound", -np.inf), getattr(constraint, "upper_bound", np.inf)
    return periodic(*ends) if "Circular" in type(constraint).__name__ else interval(*ends)


def _check_draws(density: JointDensity) -> None:
    """Refuse draws that have no density. It takes a compilation, which most priors are spared."""
    is_sound = [is_ordinary(part) and not unwrapped(part).event_shape for part in density.parts]
    if all(is_sound):
        return

    def sample_others(key: jax.Array) -> PyTree:
        values = density.structure.flatten_up_to(density.sample(key))
        pairs = zip(is_sound, values, strict=True)
        return density.structure.unflatten(None if sound else x for sound, x in pairs)

    draws = _probe(pack_function("sample", sample_others))
    if not is_traced(draws) and (flaw := flaw_of_draws("distributions", draws)):
        raise ValueError(flaw)


@compiled
def _probe(sample: Code) -> PyTree:
    return draw_many(sample.__call__, jax.random.key(0), _NUM_PROBES)
