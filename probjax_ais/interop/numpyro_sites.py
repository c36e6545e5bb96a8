"""Running a NumPyro model, and reading densities from its sites."""

import dataclasses
import inspect
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from numpyro import handlers
from numpyro.distributions import MaskedDistribution
from numpyro.primitives import Messenger

from probjax_ais.core.checks import is_traced
from probjax_ais.core.packing import Packed, pack
from probjax_ais.core.pytrees import PyTree, pytree_dataclass
from probjax_ais.interop import numpyro_bijections as bijections

Site: TypeAlias = dict[str, Any]
Sites: TypeAlias = dict[str, Site]
Values: TypeAlias = dict[str, jax.Array]


@dataclasses.dataclass(frozen=True)
class _Fixed:
    """An argument that is part of the compiled program."""

    value: Any
    occasion: object = None  # Set for what may have changed in place by the next call.


@pytree_dataclass
class Program:
    """A model with its arguments."""

    model: Packed
    arguments: Packed

    @classmethod
    def of(cls, model: Any, args: Any, kwargs: Any, traces_data: bool) -> "Program":
        """Bind the arguments. Integers, which may be sizes, are never traced."""

        def hold(leaf: Any) -> Any:
            if hasattr(leaf, "to_numpy") and np.ndim(leaf) == 1:  # A column of a data frame.
                leaf = leaf.to_numpy()
            if is_traced(leaf) or (traces_data and _is_data(leaf)) or inspect.isroutine(leaf):
                return leaf
            return _Fixed(leaf, None if np.isscalar(leaf) else object())

        if not callable(inner := model):
            raise TypeError(f"model must be a NumPyro model, not yet called, but got {model!r}.")
        while isinstance(inner, Messenger):
            inner = inner.fn
        return cls(pack(model), pack(jax.tree.map(hold, (args, kwargs))))

    def run(self, choose: Callable[[Site], jax.Array]) -> Sites:
        """Return the sites, when `choose` gives each latent one its value."""

        def substitute(site: Site) -> jax.Array | None:
            if site["type"] != "sample":
                return None
            site["is_observed"] |= site["value"] is not None  # The model's own handlers fixed it.
            return None if site["is_observed"] else choose(site)

        args, kwargs = jax.tree.map(
            lambda leaf: leaf.value if isinstance(leaf, _Fixed) else leaf, self.arguments.unpack()
        )
        # Latent sites take no key from this seed, so modules are always initialised alike.
        seed = handlers.seed(rng_seed=0)
        with handlers.trace() as sites, seed, handlers.substitute(substitute_fn=substitute):
            self.model(*args, **kwargs)
        return sites

    def draw(self, key: jax.Array) -> Sites:
        """Run with a draw of the prior."""
        order: dict[str, int] = {}

        def choose(site: Site) -> jax.Array:
            own_key = jax.random.fold_in(key, order.setdefault(site["name"], len(order)))
            if (turn := _turn_of_scan(site)) is not None:
                own_key = jax.random.fold_in(own_key, turn)
            try:
                return site["fn"].sample(own_key, site["kwargs"]["sample_shape"])
            except NotImplementedError:
                raise ValueError(
                    f"The prior of site {site['name']!r} is improper, or cannot be sampled, so "
                    "the model has no evidence to estimate. Give it a proper distribution."
                ) from None

        return self.run(choose)

    def at(self, particle: Values) -> Sites:
        """Run with the values that a particle stands for."""

        def choose(site: Site) -> jax.Array:
            free, turn = particle[bijections.free_name(site)], _turn_of_scan(site)
            return bijections.of(site)(free if turn is None else free[turn])

        return self.run(choose)


def _is_data(leaf: Any) -> bool:
    is_array = isinstance(leaf, jax.Array | np.ndarray) and leaf.dtype.kind in "biufc"
    return is_array or isinstance(leaf, float)


def _turn_of_scan(site: Site) -> jax.Array | None:
    return site["infer"].get("_scan_current_index")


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
    """Return the log density of a particle. Masked entries keep theirs, so they integrate to 1."""
    total = jnp.zeros((), float)
    for site in latent(sites):
        free, value = particle[bijections.free_name(site)], site["value"]
        total += jnp.sum(_unmasked(site["fn"]).log_prob(value))
        if site["fn"].support.is_discrete:  # Only with validation on does log_prob look.
            total = jnp.where(jnp.all(site["fn"].support(value)), total, -jnp.inf)
        total += jnp.sum(bijections.of(site).log_abs_det_jacobian(free, value))
    return total


def _unmasked(distribution: PyTree) -> PyTree:
    def is_masked(node: Any) -> bool:
        return isinstance(node, MaskedDistribution)

    return jax.tree.map(
        lambda node: _unmasked(node.base_dist) if is_masked(node) else node,
        distribution,
        is_leaf=is_masked,
    )


def mask(site: Site) -> Any:
    """Return which entries of a site's value count: a flag or an array that broadcasts to it."""
    counts, layer = True, site["fn"]
    while layer is not None:
        if isinstance(layer, MaskedDistribution):
            own = layer._mask
            counts &= own if isinstance(own, bool) else own[..., *[None] * layer.event_dim]
        layer = getattr(layer, "base_dist", None)
    return counts
