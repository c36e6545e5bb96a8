"""`from_numpyro`: a NumPyro model as the functions that samplers take."""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from probjax_ais.core.pytrees import pytree_dataclass, static
from probjax_ais.interop import numpyro_sites as reading
from probjax_ais.interop.numpyro_checks import check_draws, check_structure
from probjax_ais.interop.numpyro_sites import Program, Values


def from_numpyro(model: Callable[..., Any], /, *args: Any, **kwargs: Any) -> "NumPyroModel":
    """Split a NumPyro model into prior, likelihood and prior sampler, for `infer(key, *model)`.

    Latent sites make the prior; observed sites and factors make the likelihood. Log Z is the log
    integral of NumPyro's joint density.

    Args:
        model: A NumPyro model whose latent sites have proper priors.
        *args: Its arguments, data included. New arrays of the same shapes compile nothing,
            unless the model needs their values to be known, as `np.unique` does.
        **kwargs: Likewise.

    Raises:
        ValueError: Naming a site that is improper or cannot be sampled, or whose data are wrong.

    Example:
        >>> import numpyro
        >>> import numpyro.distributions as dist
        >>> def coin(heads):
        ...     chance = numpyro.sample("chance", dist.Beta(2, 2))
        ...     numpyro.sample("heads", dist.Binomial(10, chance), obs=heads)
        >>> model = from_numpyro(coin, 7)
        >>> particle = model.sample_prior(jax.random.key(0))
        >>> list(particle), list(model.constrain(particle))
        (['chance (unconstrained)'], ['chance'])
    """
    names: list[str] = []

    def survey(program: Program) -> None:
        sites = program.draw(jax.random.key(0))
        check_structure(sites)
        names[:] = reading.outputs(sites)

    program = Program.of(model, args, kwargs, traces_data=False)
    jax.eval_shape(survey, program)
    # The model is sound, so any error now means that it needs the values of its data.
    with contextlib.suppress(Exception):
        general = Program.of(model, args, kwargs, traces_data=True)
        jax.eval_shape(survey, general)
        program = general
    return NumPyroModel(program, check_draws(program), tuple(names))


@pytree_dataclass
class NumPyroModel:
    """What `from_numpyro` returns. It unpacks to `logprior, loglikelihood, sample_prior`.

    A particle is a dict with an entry for each latent site. One with a constraint, such as a
    positive `scale`, is held in unconstrained coordinates as `"scale (unconstrained)"`.
    """

    _program: Program
    _fault: jax.Array | float  # NaN, if a check failed under a trace.
    _names: tuple[str, ...] = static()

    def __iter__(self) -> Iterator[Callable[..., Any]]:
        return iter((self.logprior, self.loglikelihood, self.sample_prior))

    def __repr__(self) -> str:
        return f"NumPyroModel({', '.join(self._names)})"

    @property
    def logprior(self) -> Callable[[Values], jax.Array]:
        """Maps one particle to its log prior density, Jacobians included, shape ()."""
        return Partial(_logprior, self._program)

    @property
    def loglikelihood(self) -> Callable[[Values], jax.Array]:
        """Maps one particle to the sum over observed sites and factors, shape ()."""
        return Partial(_loglikelihood, self)

    @property
    def pointwise_loglikelihood(self) -> Callable[[Values], jax.Array]:
        """Maps one particle to each observation's term, in the model's order, shape (m,)."""
        return Partial(_pointwise, self)

    @property
    def sample_prior(self) -> Callable[[jax.Array], Values]:
        """Maps a key to one particle drawn from the prior."""
        return Partial(_sample_prior, self._program)

    def constrain(self, particles: Values) -> Values:
        """Return the latent and deterministic sites, for particles with any leading axes."""
        values = _map(_constrain, self._program, particles, self._num_axes(particles))
        return {name: values[name] for name in self._names}

    def loglikelihoods_by_site(self, particles: Values) -> Values:
        """Return the terms of each observed site and factor, with the particles' leading axes."""
        return _map(_terms_by_site, self._program, particles, self._num_axes(particles))

    def _num_axes(self, particles: Values) -> int:
        shapes = _sample_prior.eval_shape(self._program, jax.random.key(0))
        if not isinstance(particles, dict) or particles.keys() != shapes.keys():
            found = list(particles) if isinstance(particles, dict) else type(particles).__name__
            raise ValueError(
                f"particles must be a dict with the keys {list(shapes)}, as result.particles is "
                f"for this model, but got {found}."
            )
        name = next(iter(shapes))
        return jnp.ndim(particles[name]) - shapes[name].ndim


# Samplers trace a model many times, and NumPyro's handlers are slow: hence each `jit`.
@jax.jit
def _logprior(program: Program, particle: Values) -> jax.Array:
    return reading.logprior(program.at(particle), particle)


@jax.jit
def _loglikelihood(model: NumPyroModel, particle: Values) -> jax.Array:
    terms = _terms_by_site(model._program, particle).values()
    return sum(map(jnp.sum, terms), jnp.asarray(model._fault, float))


@jax.jit
def _pointwise(model: NumPyroModel, particle: Values) -> jax.Array:
    terms = _terms_by_site(model._program, particle).values()
    return jnp.concatenate([x.ravel() for x in terms]) + model._fault


@jax.jit
def _sample_prior(program: Program, key: jax.Array) -> Values:
    return jax.tree.map(_off_edge, reading.release(program.draw(key)))


def _off_edge(free: jax.Array) -> jax.Array:
    """Rounding puts a rare draw on an edge of its support, which is infinitely far."""
    if not jnp.issubdtype(free.dtype, jnp.floating):
        return free
    limits = jnp.finfo(free.dtype)
    return jnp.nan_to_num(free, nan=np.nan, posinf=-np.log(limits.eps), neginf=np.log(limits.tiny))


def _terms_by_site(program: Program, particle: Values) -> Values:
    return {site["name"]: reading.terms(site) for site in reading.observed(program.at(particle))}


def _constrain(program: Program, particle: Values) -> Values:
    return reading.outputs(program.at(particle))


@partial(jax.jit, static_argnums=(0, 3))
def _map(fn: Callable[..., Values], program: Program, particles: Values, num_axes: int) -> Values:
    mapped: Any = partial(fn, program)
    for _ in range(num_axes):
        mapped = jax.vmap(mapped)
    return mapped(particles)
