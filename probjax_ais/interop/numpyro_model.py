"""`from_numpyro`: a NumPyro model as the functions that samplers take."""

import dataclasses
from collections import OrderedDict
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from probjax_ais.core.checks import is_traced
from probjax_ais.core.compilation import compiled
from probjax_ais.core.packing import Code, pack_function
from probjax_ais.core.precision import NeedsFloat64, can_widen, is_narrow, is_wide
from probjax_ais.densities.supports import periodic
from probjax_ais.inference.advice import Advice, Collapsed
from probjax_ais.inference.numpyro_distributions import is_normalised
from probjax_ais.interop import numpyro_checks as checks
from probjax_ais.interop import numpyro_sites as reading
from probjax_ais.interop import numpyro_stand_ins as stand_ins
from probjax_ais.interop.numpyro_collapsed import CollapsedModel
from probjax_ais.interop.numpyro_handler import Site, Sites
from probjax_ais.interop.numpyro_sites import Program, Values
from probjax_ais.interop.numpyro_summing import Summation, Variable
from probjax_ais.moves.blocks import blocks
from probjax_ais.moves.ensemble import Move
from probjax_ais.moves.hamiltonian import hmc
from probjax_ais.moves.site_by_site import IntegerWalk, discrete_gibbs

_MAX_GIBBS_VALUES = 16


def from_numpyro(model: Callable[..., Any], /, *args: Any, **kwargs: Any) -> "NumPyroModel":
    """Split a NumPyro model into prior, likelihood and prior sampler, for `infer(key, *model)`.

    Latent sites make the prior; observed sites and factors make the likelihood. Log Z is the log
    integral of NumPyro's joint density.

    Args:
        model: A NumPyro model whose latent sites have proper priors.
        *args: Its arguments, data included. They are not copied or converted, so each use of
            the result sees them as they are then.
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
    if not callable(model):
        raise TypeError(f"model must be a NumPyro model, not yet called, but got {model!r}.")
    program = Program(model, args, kwargs)
    try:
        outline = _outline(program)
    except (TypeError, IndexError, ValueError):
        outline = None
    if outline is None:
        # NumPy or pandas data may have met a traced value. Any other error comes again.
        program = dataclasses.replace(program, accommodates_data=True)
        outline = _outline(program)
    # Under a trace the use of masked entries is unknown, so it is a fault if the mask is an array.
    masked = checks.use_of_masked(outline.masked)
    flags = checks.flags_of(program, masked)
    used = [] if is_traced(flags) else [name for name, is_used in flags.items() if is_used]
    needed = [*outline.draw_checks, checks.propriety([*outline.flat, *used])]
    verdict = checks.check_draws(program, [*needed, masked] if is_traced(flags) else needed)
    program = dataclasses.replace(program, unresolved=verdict.unresolved)
    return NumPyroModel(program, outline._replace(flat=[*outline.flat, *used]), verdict)


class _Outline(NamedTuple):
    """What one trace of a model shows.

    Attributes:
        flat: The latent sites that other terms must give a density, in some entries or all.
        masked: Those that are masked by an array, and so may be among them.
        angles: Those of `CircularReparam`, which are flat but need no more than their one turn.
        discrete: The range of each discrete one, if it is known.
    """

    names: list[str]
    particle_ndims: dict[str, int]
    draw_checks: list[checks.DrawCheck]
    flat: list[str]
    masked: list[str]
    angles: list[str]
    discrete: dict[str, Variable | None]
    summation: Summation | None
    is_normalised: bool


def _outline(program: Program) -> _Outline:
    found = []

    def trace() -> None:
        sites = program.draw(jax.random.key(0))
        checks.check_structure(sites)
        draw_checks, particle = checks.needed_draw_checks(sites), reading.release(sites)
        # A distribution may take its parameters, and fail only when it uses them.
        reading.logprior(sites, particle)
        _terms_by_site(sites)
        ndims = {name: jnp.ndim(x) for name, x in particle.items()}
        latent = {site["name"]: site for site in reading.latent(sites)}
        angles = [name for name, x in latent.items() if stand_ins.is_angle(x)]
        flat = [
            name for name, x in latent.items() if stand_ins.is_flat(x) or reading.mask(x) is False
        ]
        outline = _Outline(
            names=list(reading.outputs(sites)),
            particle_ndims=ndims,
            draw_checks=draw_checks,
            flat=[name for name in flat if name not in angles],
            masked=[x for x in latent if reading.mask(latent[x]) is not True and x not in flat],
            angles=angles,
            discrete={x: Variable.of(s) for x, s in latent.items() if s["fn"].support.is_discrete},
            summation=Summation.of(sites),
            is_normalised=all(
                is_normalised(x["fn"]) or stand_ins.is_flat(x) for x in latent.values()
            ),
        )
        found.append(outline)

    jax.eval_shape(trace)
    return found[0]


@dataclasses.dataclass(frozen=True, eq=False)
class NumPyroModel:
    """What `from_numpyro` returns. It unpacks to `logprior, loglikelihood, sample_prior`.

    A particle is a dict with an entry for each latent site. One with a constraint, such as a
    positive `scale`, is held in unconstrained coordinates as `"scale (unconstrained)"`.
    Its fields are internal.
    """

    program: Program
    outline: _Outline
    _verdict: checks.Verdict

    def __iter__(self) -> Iterator[Callable[..., Any]]:
        return iter((self.logprior, self.loglikelihood, self.sample_prior))

    def __repr__(self) -> str:
        return f"NumPyroModel({', '.join(self.outline.names)})"

    def logprior(self, particle: Values) -> jax.Array:
        """Return the log prior density of one particle, Jacobians included, shape ()."""
        return reading.logprior(self.program.at(particle), particle)

    def loglikelihood(self, particle: Values) -> jax.Array:
        """Return the sum over observed sites and factors for one particle, shape ()."""
        return sum(map(jnp.sum, self._terms(particle)), jnp.asarray(self._verdict.fault, float))

    def pointwise_loglikelihood(self, particle: Values) -> jax.Array:
        """Return each observation's term for one particle, in the model's order, shape (m,)."""
        return jnp.concatenate([x.ravel() for x in self._terms(particle)]) + self._verdict.fault

    def sample_prior(self, key: jax.Array) -> Values:
        """Return one particle drawn from the prior."""
        if self._verdict.need_for_float64 and is_narrow():
            raise NeedsFloat64(self._verdict.need_for_float64)
        return jax.tree.map(_off_edge, reading.release(self.program.draw(key)))

    def constrain(self, particles: Values) -> Values:
        """Return the latent and deterministic sites, for particles with any leading axes."""
        return self.read(reading.outputs, particles)

    def loglikelihoods_by_site(self, particles: Values) -> Values:
        """Return the terms of each observed site and factor, with the particles' leading axes."""
        return self.read(_terms_by_site, particles)

    def advise_infer(self, loglikelihood: Any, sample_prior: Any) -> Advice:
        """Tell `infer` what the sites show, as far as it was given this model's own functions."""
        is_own_prior = sample_prior == self.sample_prior
        own = self.loglikelihood, self.pointwise_loglikelihood
        return Advice(
            support=dict.fromkeys(self.outline.angles, periodic(-np.pi, np.pi)) or None,
            is_normalised=self.outline.is_normalised and is_own_prior,
            collapse=lambda: self._collapse() if is_own_prior and loglikelihood in own else None,
            move=self._move(),
        )

    def _terms(self, particle: Values) -> list[jax.Array]:
        return [logs for _, logs in self._likelihood_terms(self.program.at(particle), particle)]

    def _likelihood_terms(self, sites: Sites, particle: Values) -> Iterator[tuple[Site, jax.Array]]:
        # The data may have changed in place. A known latent value would pass for part of them.
        if all(map(is_traced, particle.values())):
            checks.check_data(sites)
        for site in reading.observed(sites):
            yield site, reading.terms(site)
        for name in (*self.outline.flat, *self.outline.angles, *sorted(self.program.unresolved)):
            yield sites[name], reading.prior_corrections(sites[name], particle)

    def _collapse(self) -> Collapsed | None:
        if (summation := self.outline.summation) is None:
            return None
        parts = self.program, summation, self._likelihood_terms, self.sample_prior
        model = CollapsedModel(*parts, self._verdict.fault)
        check = checks.DrawCheck("", model.is_misread, summation.names[:1], 32)
        (is_misread,) = checks.flags_of(self.program, check).values()
        if is_traced(is_misread):
            return CollapsedModel(
                *parts, model.fault + jnp.where(is_misread, jnp.nan, 0)
            ).for_infer()
        return None if is_misread else model.for_infer()

    def _move(self) -> Move | None:
        """Gibbs sweeps for sites of a few values, walks for other discrete ones, and HMC."""
        moves: dict[Any, Move] = {}
        for name, x in self.outline.discrete.items():
            is_small = x is not None and x.low == 0 and 2 <= x.num_values <= _MAX_GIBBS_VALUES
            moves[name] = discrete_gibbs(x.num_values) if x and is_small else IntegerWalk()
        if moves and (others := tuple(x for x in self.outline.particle_ndims if x not in moves)):
            moves[others] = hmc()
        return blocks(moves) if moves else None

    def read(self, read: Callable[[Sites], Values], particles: Values) -> Values:
        """Internal: apply `read` to the sites at each particle."""
        ndims = self.outline.particle_ndims
        if not isinstance(particles, dict) or particles.keys() != ndims.keys():
            found = list(particles) if isinstance(particles, dict) else type(particles).__name__
            raise ValueError(
                f"particles must be a dict with the keys {sorted(ndims)}, as result.particles is "
                f"for this model, but got {found}."
            )
        name = next(iter(ndims))
        # JAX sorts a plain dict, and would lose the model's order.
        at_one = pack_function("model", lambda x: OrderedDict(read(self.program.at(x))))
        read_all = partial(_map, at_one, particles, jnp.ndim(particles[name]) - ndims[name])
        if not (can_widen() and is_wide(particles)):
            return dict(read_all())
        with jax.enable_x64():
            return dict(jax.device_get(read_all()))


def _off_edge(free: jax.Array) -> jax.Array:
    """Rounding puts a rare draw on an edge of its support, which is infinitely far."""
    if not jnp.issubdtype(free.dtype, jnp.floating):
        return free
    limits = jnp.finfo(free.dtype)
    return jnp.nan_to_num(free, nan=np.nan, posinf=-np.log(limits.eps), neginf=np.log(limits.tiny))


def _terms_by_site(sites: Sites) -> Values:
    return {site["name"]: reading.terms(site) for site in reading.observed(sites)}


@partial(compiled, static_argnums=2)
def _map(fn: Code, particles: Values, num_axes: int) -> Values:
    mapped: Any = fn.__call__
    for _ in range(num_axes):
        mapped = jax.vmap(mapped)
    return mapped(particles)
