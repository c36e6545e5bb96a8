"""Running a NumPyro model, and reading densities from its sites."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.distributions import MaskedDistribution, Unit

from probjax_ais.core.checks import is_traced
from probjax_ais.core.explaining import noting
from probjax_ais.inference.numpyro_distributions import map_layers, unwrapped, with_validation
from probjax_ais.interop import numpyro_bijections as bijections
from probjax_ais.interop import numpyro_stand_ins as stand_ins
from probjax_ais.interop.host_data import accommodating, as_array
from probjax_ais.interop.numpyro_handler import Choose, Site, Sites, trace_sites

type Values = dict[str, jax.Array]


@dataclasses.dataclass(frozen=True, eq=False)
class Program:
    """A model with the user's own arguments. As a pytree they would be narrowed and sorted.

    Attributes:
        unresolved: The latent sites that get a stand-in although their prior is proper.
    """

    model: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    accommodates_data: bool = False
    unresolved: frozenset[str] = frozenset()

    def run(self, choose: Choose, redraw: Choose | None = None) -> Sites:
        """Return the sites, when `choose` gives each latent one its value."""
        args, kwargs = self.args, self.kwargs
        if self.accommodates_data:
            args, kwargs = accommodating((args, kwargs))
        with noting():
            sites = trace_sites(lambda: self.model(*args, **kwargs), choose, redraw)
        for site in sites.values():
            if site["type"] == "sample":
                site["fn"], site["value"] = with_validation(site["fn"]), as_array(site["value"])
                site["has_stand_in"] = _has_stand_in(self.unresolved, site)
        return sites

    def draw(self, key: jax.Array) -> Sites:
        """Run with a draw of the prior."""
        return self.run(partial(_draw, key, self.unresolved, {}))

    def at(self, particle: Values) -> Sites:
        """Run with the values that a particle stands for."""
        return self.run(partial(_look_up, particle))

    def simulate(self, key: jax.Array, particle: Values | None) -> Sites:
        """Like `at`, or without a particle like `draw`, and with new draws of the data."""
        draw = partial(_draw, key, frozenset(), {})
        return self.run(draw if particle is None else partial(_look_up, particle), draw)


def _look_up(particle: Values, site: Site, turns: tuple[jax.Array, ...]) -> jax.Array:
    return bijections.of(site)(jnp.asarray(particle[bijections.free_name(site)])[turns])


def _has_stand_in(unresolved: frozenset[str], site: Site) -> bool:
    return stand_ins.is_flat(site) or site["name"] in unresolved


def _draw(
    key: jax.Array,
    unresolved: frozenset[str],
    order: dict[str, int],
    site: Site,
    turns: tuple[jax.Array, ...],
) -> Any:
    address: tuple[Any, ...] = order.setdefault(site["name"], len(order)), *turns
    key, distribution = functools.reduce(jax.random.fold_in, address, key), site["fn"]
    if site["is_observed"]:
        shape = jnp.broadcast_shapes(jnp.shape(as_array(site["value"])), distribution.shape())
        return distribution.expand(shape[: len(shape) - distribution.event_dim]).sample(key)
    if _has_stand_in(unresolved, site):
        return bijections.of(site)(stand_ins.draw(key, site))
    try:
        return distribution.sample(key, site["kwargs"]["sample_shape"])
    except NotImplementedError:
        raise ValueError(
            f"The prior of site {site['name']!r} is improper, or cannot be sampled, so the model "
            "has no evidence to estimate. Give it a proper distribution."
        ) from None


def is_factor(site: Site) -> bool:
    """Whether an observed site is a `factor`, which has no data."""
    return isinstance(unwrapped(site["fn"]), Unit)


def latent(sites: Sites) -> Iterator[Site]:
    """Yield the sites that are sampled."""
    return (s for s in sites.values() if s["type"] == "sample" and not s["is_observed"])


def observed(sites: Sites) -> Iterator[Site]:
    """Yield the sites that are observed, and the factors."""
    return (s for s in sites.values() if s["type"] == "sample" and s["is_observed"])


def outputs(sites: Sites) -> Values:
    """Return the values of the latent and deterministic sites."""
    kept = (s for s in sites.values() if s["type"] in ("sample", "deterministic"))
    return {site["name"]: site["value"] for site in kept if not site.get("is_observed")}


def release(sites: Sites) -> Values:
    """Return the particle that stands for the values of the latent sites."""
    return {bijections.free_name(s): bijections.of(s).inv(s["value"]) for s in latent(sites)}


def terms(site: Site) -> jax.Array:
    """Return what each entry of a site adds to the model's log density."""
    logs = site["fn"].log_prob(site["value"])
    return jnp.asarray(logs if site["scale"] is None else site["scale"] * logs, float)


def logprior(sites: Sites, particle: Values) -> jax.Array:
    """Return the log density of a particle."""
    return sum(
        (jnp.sum(prior_terms(site, particle)) for site in latent(sites)), jnp.zeros((), float)
    )


def prior_terms(site: Site, particle: Values) -> jax.Array:
    """Return the log density of each event of a latent site, in a particle's coordinates.

    It integrates to 1: masked entries keep their density, and some sites have a stand-in.
    """
    free, value, distribution = particle[bijections.free_name(site)], site["value"], site["fn"]
    if site["has_stand_in"]:
        return _per_event(stand_ins.logdensities(site, free), site)
    logs = jnp.asarray(_unmasked(distribution).log_prob(value), float)
    if distribution.support.is_discrete:  # Only with validation on does log_prob look.
        return jnp.where(distribution.support(value), logs, -jnp.inf)
    return logs + log_jacobians(site, particle)


def log_jacobians(site: Site, particle: Values) -> jax.Array:
    """Return, for each event of a latent site, the log of the volume that its map adds."""
    logs = bijections.of(site).log_abs_det_jacobian(
        particle[bijections.free_name(site)], site["value"]
    )
    return _per_event(jnp.asarray(logs, float), site)


def prior_corrections(site: Site, particle: Values) -> jax.Array:
    """Return what the likelihood must add to `prior_terms`, to leave the site's own density."""
    return terms(site) + log_jacobians(site, particle) - prior_terms(site, particle)


def _per_event(logs: jax.Array, site: Site) -> jax.Array:
    num_batch_axes = jnp.ndim(site["value"]) - site["fn"].event_dim
    return jnp.sum(logs, axis=tuple(range(num_batch_axes, logs.ndim)))


def _unmasked(distribution: Any) -> Any:
    return map_layers(
        lambda layer: layer.base_dist if isinstance(layer, MaskedDistribution) else layer,
        distribution,
    )


def mask(site: Site) -> Any:
    """Return which entries of a site's value count: a flag or an array that broadcasts to it."""
    counts, layer = True, site["fn"]
    while layer is not None:
        if isinstance(layer, MaskedDistribution):
            own = layer._mask
            counts = counts & (own if isinstance(own, bool) else per_entry(on_host(own), layer))
        layer = getattr(layer, "base_dist", None)
    return counts


def per_entry(flags: Any, distribution: Any) -> Any:
    """Give a flag for each event of `distribution` the axes of that event."""
    return flags[..., *[None] * distribution.event_dim]


def on_host(value: Any) -> Any:
    """Return known values as NumPy's, which stay known under a trace."""
    return value if is_traced(value) else np.asarray(value)
