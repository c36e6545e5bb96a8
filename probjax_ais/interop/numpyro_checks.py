"""Refusing, by the site's name, NumPyro models whose evidence would be wrong or undefined."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.distributions import Delta, constraints

from probjax_ais.core.checks import is_traced
from probjax_ais.core.compilation import compiled
from probjax_ais.core.packing import Code, pack_function
from probjax_ais.core.precision import can_widen, is_narrow
from probjax_ais.inference.numpyro_distributions import is_ordinary, unwrapped
from probjax_ais.interop import numpyro_bijections as bijections
from probjax_ais.interop import numpyro_stand_ins as stand_ins
from probjax_ais.interop.numpyro_handler import Site, Sites
from probjax_ais.interop.numpyro_propriety import is_improper
from probjax_ais.interop.numpyro_sites import (
    Program,
    is_factor,
    latent,
    mask,
    observed,
    on_host,
    per_entry,
    release,
    terms,
)
from probjax_ais.population.quick_gamma import with_quick_gamma

type Flags = dict[str, jax.Array]

_NUM_AT_ONCE = 32
# The share of the prior that may lie where floating point cannot resolve this step.
_MAX_UNRESOLVED, _STEP = 0.01, 0.1
_IMPROPER = (
    "The prior of site {!r} is improper: it is flat or masked, and no factor makes its mass "
    "finite, so the model has no evidence. Give it a proper distribution; for missing data, use "
    "obs_mask."
)
_COARSE = "The prior of site {!r} needs float64. Call numpyro.enable_x64() first."
_IMPOSSIBLE = (
    "The data of site {!r} hold NaN, or lie outside the support of its distribution. Mend them, "
    "or leave them out with numpyro.handlers.mask."
)


def check_structure(sites: Sites) -> None:
    """Refuse what the shapes and kinds of the sites show."""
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


def check_data(sites: Sites) -> list[str]:
    """Refuse data that are plainly impossible. Return the sites whose data are not yet known."""
    flags = {site["name"]: _has_impossible_data(site) for site in observed(sites)}
    _refuse(_IMPOSSIBLE, {name: x for name, x in flags.items() if not is_traced(x)})
    return [name for name, x in flags.items() if is_traced(x)]


class DrawCheck(NamedTuple):
    """A test that takes draws of the prior, and the sites that need it."""

    message: str
    test: Callable[[Program, list[str], jax.Array], Flags]
    names: list[str]
    num_draws: int
    max_share: float = 0.0


def needed_draw_checks(sites: Sites) -> list[DrawCheck]:
    """Return what tracing has left open. Each check costs a compilation; most models need none."""
    mapped = (site for site in latent(sites) if bijections.free_name(site) != site["name"])
    extreme = [x["name"] for x in mapped if not (is_ordinary(x["fn"]) or stand_ins.is_flat(x))]
    checks = (
        DrawCheck(_IMPOSSIBLE, _is_impossible, check_data(sites), 1),
        DrawCheck(_COARSE, _is_unresolved, extreme, 512, _MAX_UNRESOLVED),
    )
    return [check for check in checks if check.names]


class Verdict(NamedTuple):
    """What draws of the prior show.

    Attributes:
        fault: NaN if a check failed under a trace, or else 0.
        need_for_float64: Why float32 will not do, if so.
        unresolved: The sites whose draws even float64 cannot hold, which need a stand-in.
    """

    fault: jax.Array | float
    need_for_float64: str | None
    unresolved: frozenset[str]


def use_of_masked(names: list[str]) -> DrawCheck:
    """Return the test of whether the model uses the masked entries of these latent sites."""
    return DrawCheck(_IMPROPER, _uses_masked, names, 8)


def propriety(names: list[str]) -> DrawCheck:
    """Return the test of whether other terms give these sites a finite mass."""
    return DrawCheck(_IMPROPER, is_improper, names, 1)


def flags_of(program: Program, check: DrawCheck) -> Flags:
    """Return which sites fail a test. Under a trace, that may not be known."""
    if not check.names:
        return {}
    test = pack_function("model", partial(check.test, program, check.names))
    shares = _shares(test, check.num_draws)
    return {name: on_host(shares[name]) > check.max_share for name in check.names}


def check_draws(program: Program, checks: list[DrawCheck]) -> Verdict:
    """Refuse what draws of the prior show, unless that takes a trace or float64 mends it."""
    fault: Any = 0.0
    need, unresolved = None, frozenset[str]()
    for check in checks:
        flags = flags_of(program, check)
        if is_traced(flags):
            fault += jnp.where(jnp.any(jnp.array([*flags.values()])), jnp.nan, 0)
        elif check.test is not _is_unresolved:
            _refuse(check.message, flags)
        elif coarse := {name for name, flag in flags.items() if flag}:
            with jax.enable_x64(can_widen() or not is_narrow()):
                unresolved = frozenset(name for name, x in flags_of(program, check).items() if x)
            need = next((check.message.format(name) for name in sorted(coarse - unresolved)), None)
    return Verdict(fault, need, unresolved)


def _refuse(message: str, flags: Flags) -> None:
    for name, is_faulty in flags.items():
        if is_faulty:
            raise ValueError(message.format(name))


@partial(compiled, static_argnums=1, effort=0)
def _shares(test: Code, num_draws: int) -> Flags:
    keys = jax.random.split(jax.random.key(0), num_draws)
    flags = jax.lax.map(
        with_quick_gamma(test.__call__), keys, batch_size=min(num_draws, _NUM_AT_ONCE)
    )
    return jax.tree.map(jnp.mean, flags)


def _has_impossible_data(site: Site) -> Any:
    """Computed by NumPy as far as the data are known, so the answer is seldom traced."""
    distribution, value = site["fn"], on_host(site["value"])
    if is_factor(site) or not np.size(value):
        return False
    is_bad, support = value != value, distribution.support
    # A support with traced bounds may depend on the latent sites.
    if not (support is None or constraints.is_dependent(support) or is_traced(support)):
        is_outside = ~_contains(support, value)
        if _may_hold(is_outside) and not unwrapped(distribution)._validate_args:
            is_outside = is_outside & ~jnp.isfinite(terms(site))  # A Poisson then takes 2.5.
        is_bad = is_bad | per_entry(is_outside, distribution)
    return _may_hold(is_bad) and (mask(site) & is_bad).any()


def _contains(support: Any, value: Any) -> Any:
    with np.errstate(invalid="ignore"):
        return on_host(support(value))


def _may_hold(flags: Any) -> bool:
    return is_traced(flags) or bool(np.any(flags))


def _is_impossible(program: Program, names: list[str], key: jax.Array) -> Flags:
    sites = program.draw(key)
    return {name: jnp.asarray(_has_impossible_data(sites[name])) for name in names}


def _uses_masked(program: Program, names: list[str], key: jax.Array) -> Flags:
    """Whether drawing a site's masked entries again changes any term of the log density."""
    first, second = map(program.draw, jax.random.split(key))
    return {name: _matters(program, first, first[name], second) for name in names}


def _matters(program: Program, sites: Sites, masked: Site, others: Sites) -> jax.Array:
    values = {site["name"]: site["value"] for site in latent(sites)}
    name = masked["name"]
    values[name] = jnp.where(mask(masked), masked["value"], others[name]["value"])
    changed = program.run(lambda site, turns: values[site["name"]][turns])
    pairs = [(terms(s), terms(changed[s["name"]])) for s in (*latent(sites), *observed(sites))]
    agree = [jnp.allclose(a, b, rtol=1e-4, atol=1e-4, equal_nan=True) for a, b in pairs]
    return ~jnp.all(jnp.array(agree))


def _is_unresolved(program: Program, names: list[str], key: jax.Array) -> Flags:
    """Whether a small step away from zero is lost on the way to a site's value and back."""
    sites = program.draw(key)
    mapped = {bijections.free_name(sites[name]): name for name in names}
    particle = release(sites)
    particle |= {free: particle[free] + _STEP * jnp.sign(particle[free]) for free in mapped}
    back = release(program.at(particle))
    return {mapped[x]: ~jnp.all(jnp.abs(back[x] - particle[x]) < _STEP / 2) for x in mapped}
