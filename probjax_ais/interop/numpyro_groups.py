"""What ArviZ wants to know of a NumPyro model, besides its posterior."""

import inspect
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from probjax_ais.core.precision import is_narrow, is_wide
from probjax_ais.interop import numpyro_sites as reading
from probjax_ais.interop.host_data import as_array
from probjax_ais.interop.numpyro_handler import Site, Sites
from probjax_ais.interop.numpyro_model import NumPyroModel
from probjax_ais.interop.numpyro_sites import Values
from probjax_ais.population.quick_gamma import with_quick_gamma

type Arrays = dict[str, np.ndarray]


def plate_dims(model: NumPyroModel, particles: Values) -> dict[str, list[str | None]]:
    """Name each axis of each site that a plate or `infer={"event_dims": ...}` speaks for."""
    found = {}

    def trace(particle: Values) -> None:
        sites = model.program.at(particle).values()
        found.update(
            {x["name"]: _dims_of(x) for x in sites if x["type"] in ("sample", "deterministic")}
        )

    with jax.enable_x64(is_wide(particles) or not is_narrow()):
        jax.eval_shape(trace, jax.tree.map(lambda x: x[0, 0], particles))
    return found


def _dims_of(site: Site) -> list[str | None]:
    shape, event = jnp.shape(site["value"]), list(site.get("infer", {}).get("event_dims", []))
    end = len(shape) - (site["fn"].event_dim if site["type"] == "sample" else len(event))
    dims: list[str | None] = [None] * len(shape)
    for frame in site.get("cond_indep_stack", ()):
        if end + frame.dim >= 0 and shape[end + frame.dim] == frame.size:
            dims[end + frame.dim] = frame.name
    return dims[:end] + (event + dims[end + len(event) :])[: len(shape) - end]


def observed_data(model: NumPyroModel, particles: Values) -> Arrays:
    """Return the data of each observed site, with NaN for entries that the model imputes."""
    both: dict[str, Any] = model.read(_data, _ends(particles))
    return {
        name: x[0] if np.array_equal(*x) else np.where(x[0] == x[1], x[0], np.nan)
        for name, x in both.items()
    }


def constant_data(model: NumPyroModel, observed: Arrays) -> Arrays:
    """Return the model's numeric arguments by name, other than the `observed` data."""
    program = model.program
    try:
        named = inspect.signature(program.model).bind(*program.args, **program.kwargs).arguments
    except (TypeError, ValueError):
        named = {}

    def is_constant(x: Any) -> bool:
        if (
            not (isinstance(x, int | float) or hasattr(x, "dtype"))
            or np.asarray(x).dtype.kind not in "biuf"
        ):
            return False
        return not any(
            np.shape(x) == y.shape and np.allclose(x, y, 1e-6, 0, True) for y in observed.values()
        )

    arrays = {name: as_array(x) for name, x in (named | program.kwargs).items()}
    return {name: np.asarray(x) for name, x in arrays.items() if is_constant(x)}


def kept_entries(model: NumPyroModel, particles: Values) -> Arrays:
    """Return, for each observed site that has a mask, which of its terms count at some draw."""

    def masks(sites: Sites) -> Values:
        masked = (site for site in reading.observed(sites) if reading.mask(site) is not True)
        return {site["name"]: _per_term(site) for site in masked}

    flags = {name: np.any(x, axis=0) for name, x in model.read(masks, _ends(particles)).items()}
    return {name: x for name, x in flags.items() if not x.all()}


def _per_term(site: Site) -> jax.Array:
    shape, num_event_axes = reading.terms(site).shape, site["fn"].event_dim
    event = jnp.shape(site["value"])[jnp.ndim(site["value"]) - num_event_axes :]
    counts = jnp.broadcast_to(reading.mask(site), shape + event)
    return jnp.any(counts, axis=tuple(range(len(shape), counts.ndim)))


def log_prior(model: NumPyroModel, particles: Values) -> Values:
    """Return each latent site's log density at its own value, with no Jacobian."""
    return model.read(
        lambda sites: {x["name"]: reading.terms(x) for x in reading.latent(sites)}, particles
    )


def posterior_predictive(key: jax.Array, model: NumPyroModel, particles: Values) -> Values:
    """Return new data for each particle."""
    return _simulate(key, model, _data, particles, particles)


def prior_groups(key: jax.Array, model: NumPyroModel, like: Values) -> tuple[Values, Values]:
    """Return as many draws of the prior as there are particles `like`, and data for each."""
    for name in (*model.outline.flat, *model.outline.angles):
        raise ValueError(
            f"The prior of site {name!r} is given by other terms, so it cannot be drawn from."
        )
    return _simulate(key, model, lambda x: (OrderedDict(reading.outputs(x)), _data(x)), like, None)


def _simulate(
    key: jax.Array,
    model: NumPyroModel,
    read: Callable[[Sites], Any],
    like: Values,
    given: Values | None,
) -> Any:
    def one(key: jax.Array, particle: Values | None) -> Any:
        return with_quick_gamma(lambda key: read(model.program.simulate(key, particle)))(key)

    with jax.enable_x64(is_wide(like) or not is_narrow()):
        keys = jax.random.split(key, jax.tree.leaves(like)[0].shape[:2])
        return jax.device_get(jax.jit(jax.vmap(jax.vmap(one)))(keys, given))


def _data(sites: Sites) -> Values:
    observed = (site for site in reading.observed(sites) if not reading.is_factor(site))
    return OrderedDict((site["name"], site["value"]) for site in observed)


def _ends(particles: Values) -> Values:
    return jax.tree.map(lambda x: x[0, [0, -1]], particles)
