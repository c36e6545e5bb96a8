"""Refusing, by the site's name, NumPyro models whose evidence would be wrong or undefined."""

import math
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.distributions import Delta, Unit

from probjax_ais.core.checks import is_traced
from probjax_ais.interop import numpyro_bijections as bijections
from probjax_ais.interop.numpyro_sites import (
    Program,
    Site,
    Sites,
    latent,
    mask,
    observed,
    release,
    terms,
)

_NUM_DRAWS, _NUM_AT_ONCE = 512, 32
# The share of the prior that may lie where floating point cannot resolve this step.
_MAX_UNRESOLVED, _STEP = 0.01, 0.1
_IMPROPER = (
    "The prior of site {!r} is improper: a mask switches its density off where the model still "
    "uses its value. Remove the mask; for missing data, use obs_mask."
)
_UNRESOLVED = (
    "Over 1% of the prior of site {!r} lies too near an edge of its support for floating point. "
    "Choose a less extreme prior, or call numpyro.enable_x64() first."
)
_IMPOSSIBLE = (
    "The data of site {!r} hold NaN, or lie outside the support of its distribution. Mend them, "
    "or leave them out with numpyro.handlers.mask."
)


def check_structure(sites: Sites) -> None:
    """Refuse what the shapes and kinds of the sites show."""
    for name, site in sites.items():
        if site["type"] == "plate" and site["args"][1] not in (None, site["args"][0]):
            raise ValueError(f"Plate {name!r} subsamples, but the evidence needs all the data.")
    for site in latent(sites):
        _check_latent(site)
    for site in observed(sites):
        _check_broadcast(site)
    if not list(observed(sites)):
        raise ValueError(
            f"The model observes nothing: its sites {[s['name'] for s in latent(sites)]} are all "
            "latent. Pass the data after the model, as in from_numpyro(model, x, y=y)."
        )
    if not list(latent(sites)):
        raise ValueError("The model has no latent site, so there is nothing to infer.")


def _check_latent(site: Site) -> None:
    name, distribution = site["name"], site["fn"]
    if mask(site) is False:
        raise ValueError(_IMPROPER.format(name))
    if site["scale"] is not None and (is_traced(site["scale"]) or np.any(site["scale"] != 1)):
        raise ValueError(
            f"The prior of site {name!r} is scaled, so it does not integrate to 1. Apply "
            "numpyro.handlers.scale to observed sites alone."
        )
    while hasattr(distribution, "base_dist"):
        distribution = distribution.base_dist
    if isinstance(distribution, Delta):
        raise ValueError(f"Site {name!r} is a Delta, with no density. Use numpyro.deterministic.")
    bijections.of(site)


def _check_broadcast(site: Site) -> None:
    data, expected = jnp.shape(site["value"]), site["fn"].shape()
    size = math.prod(jnp.broadcast_shapes(data, expected))
    if size > max(math.prod(data), math.prod(expected)):
        raise ValueError(
            f"Site {site['name']!r} has data of shape {data} and a distribution of shape "
            f"{expected}, so each datum would count many times. Give them one shape."
        )


def check_draws(program: Program) -> jax.Array | float:
    """Refuse what draws of the prior show, and return 0. Under a trace, return NaN to refuse."""
    faults = _faults(program)
    if is_traced(faults):
        return jnp.where(jnp.any(jnp.array(jax.tree.leaves(faults))), jnp.nan, 0)
    for message, by_site in zip((_IMPOSSIBLE, _IMPROPER, _UNRESOLVED), faults, strict=True):
        if names := [name for name, is_faulty in by_site.items() if is_faulty]:
            raise ValueError(message.format(names[0]))
    return 0.0


@jax.jit
def _faults(program: Program) -> list[dict[str, jax.Array]]:
    def share(test: Callable[[Program, jax.Array], dict[str, jax.Array]], count: int) -> dict:
        keys = jax.random.split(jax.random.key(0), count)
        flags = jax.lax.map(partial(test, program), keys, batch_size=min(count, _NUM_AT_ONCE))
        return {name: jnp.mean(flag) for name, flag in flags.items()}

    return [
        _has_impossible_data(program),
        {name: x > 0 for name, x in share(_uses_masked, 8).items()},
        {name: x > _MAX_UNRESOLVED for name, x in share(_is_unresolved, _NUM_DRAWS).items()},
    ]


def _has_impossible_data(program: Program) -> dict[str, jax.Array]:
    found = {}
    for site in observed(program.draw(jax.random.key(0))):
        distribution, value = site["fn"], jnp.asarray(site["value"])
        if isinstance(distribution, Unit) or not value.size:
            continue
        is_bad = jnp.isnan(value)
        support = distribution.support
        # A support with traced bounds may depend on the latent sites.
        if support is not None and not is_traced(support):
            is_outside = ~support(value) & ~jnp.isfinite(terms(site))
            is_bad |= is_outside[..., *[None] * distribution.event_dim]
        found[site["name"]] = jnp.any(is_bad & mask(site))
    return found


def _uses_masked(program: Program, key: jax.Array) -> dict[str, jax.Array]:
    """Whether drawing a site's masked entries again changes any term of the log density."""
    first, second = map(program.draw, jax.random.split(key))
    return {
        s["name"]: _matters(program, first, s, second) for s in latent(first) if mask(s) is not True
    }


def _matters(program: Program, sites: Sites, masked: Site, others: Sites) -> jax.Array:
    values = {site["name"]: site["value"] for site in latent(sites)}
    name = masked["name"]
    values[name] = jnp.where(mask(masked), masked["value"], others[name]["value"])
    changed = program.run(lambda site: values[site["name"]])
    pairs = [(terms(s), terms(changed[s["name"]])) for s in (*latent(sites), *observed(sites))]
    agree = [jnp.allclose(a, b, rtol=1e-4, atol=1e-4, equal_nan=True) for a, b in pairs]
    return ~jnp.all(jnp.array(agree))


def _is_unresolved(program: Program, key: jax.Array) -> dict[str, jax.Array]:
    """Whether a small step away from zero is lost on the way to a site's value and back."""
    sites = program.draw(key)
    names = {bijections.free_name(site): site["name"] for site in latent(sites)}
    mapped = [free for free, name in names.items() if free != name]
    particle = release(sites)
    particle |= {free: particle[free] + _STEP * jnp.sign(particle[free]) for free in mapped}
    back = release(program.at(particle))
    return {names[x]: ~jnp.all(jnp.abs(back[x] - particle[x]) < _STEP / 2) for x in mapped}
