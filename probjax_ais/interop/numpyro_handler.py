"""Giving each latent site of a NumPyro model its value, wherever the model nests it."""

import dataclasses
import traceback
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from numpyro import handlers
from numpyro.contrib.control_flow.scan import scan_wrapper
from numpyro.primitives import Messenger, apply_stack

from probjax_ais.interop.host_data import as_array

type Site = dict[str, Any]
type Sites = dict[str, Site]
# Gets a site under its full name, and the turn of each `scan` around it, outermost first.
type Choose = Callable[[Site, tuple[jax.Array, ...]], jax.Array]


def trace_sites(model: Callable[[], Any], choose: Choose, redraw: Choose | None = None) -> Sites:
    """Run the model with the latent values that `choose` gives, and return its sites.

    With `redraw`, the observed sites get new values too.
    A sample site's `num_scans` counts the `scan`s around it, which give it its leading axes.
    """
    run = _Run(choose, redraw)
    # Latent sites take no key from this seed, so modules are always initialised alike.
    seed = handlers.seed(rng_seed=0)
    with handlers.trace() as sites, seed, handlers.substitute(substitute_fn=run.value), _Watch(run):
        model()
    for name in run.chosen:
        if name not in sites:
            raise _hidden(name)
    for name, site in sites.items():
        site["num_scans"] = run.depths.get(name, 0)
    return sites


class _Place(NamedTuple):
    """What NumPyro does not tell a site inside `scan` or `cond` about those around it."""

    prefix: str = ""
    turns: tuple[jax.Array, ...] = ()


@dataclasses.dataclass
class _Run:
    choose: Choose
    redraw: Choose | None
    place: _Place = dataclasses.field(default_factory=_Place)
    chosen: list[str] = dataclasses.field(default_factory=list)
    depths: dict[str, int] = dataclasses.field(default_factory=dict)

    def value(self, site: Site) -> jax.Array | None:
        if site["type"] != "sample":
            return None
        name = self.place.prefix + site["name"]
        self.depths[name] = len(self.place.turns)
        site["is_observed"] |= site["value"] is not None  # The model's own handlers fixed it.
        if site["is_observed"]:
            return self.redraw(site | {"name": name}, self.place.turns) if self.redraw else None
        self.chosen.append(name)
        return self.choose(site | {"name": name}, self.place.turns)

    def follow(self, flow: Site) -> None:
        """Edit the message of a `scan` or `cond`, so that its functions record their place."""
        if flow.get("is_followed"):
            return
        flow["is_followed"] = True
        outer = self.place._replace(prefix=self.place.prefix + _scope_prefix())
        if flow["fn"] is not scan_wrapper:
            predicate, *branches, operand = flow["args"]
            branches = [lambda x, fn=fn: self._call(outer, fn, x) for fn in branches]
            flow["args"] = predicate, *branches, operand
            return
        body, first, rows, length, reverse = flow["args"]
        rows = jax.tree.map(as_array, rows)
        turns = jnp.arange(len(jax.tree.leaves(rows)[0]) if length is None else length)

        def counted(carry: Any, numbered_row: tuple[jax.Array, Any]) -> Any:
            turn, row = numbered_row
            return self._call(outer._replace(turns=(*outer.turns, turn)), body, carry, row)

        # NumPyro stacks the sites in the order of the turns, even in reverse.
        flow["args"] = counted, first, (turns[::-1] if reverse else turns, rows), length, reverse

    def _call(self, place: _Place, fn: Callable[..., Any], *args: Any) -> Any:
        before, self.place = self.place, place
        with _Watch(self):
            result = fn(*args)
        self.place = before
        return result


class _Watch(Messenger):
    """Sees one level of the model: no handler outside a `scan` or `cond` sees into it."""

    def __init__(self, run: _Run) -> None:
        super().__init__()
        self._run = run

    def process_message(self, message: Site) -> None:
        if message["type"] == "control_flow":
            self._run.follow(message)
        elif message["type"] == "prng_key" and (blocked := _blocked_message()):
            if blocked["type"] != "control_flow":
                raise (_hidden if blocked["type"] == "sample" else _subsamples)(blocked["name"])
            if not blocked.get("is_followed"):
                blocked["kwargs"]["substitute_stack"].append(("substitute", self._run.value))
                self._run.follow(blocked)

    def postprocess_message(self, message: Site) -> None:
        if message["type"] == "plate" and len(message["value"]) != message["args"][0]:
            raise _subsamples(message["name"])


def _scope_prefix() -> str:
    """Return what `handlers.scope` would put before the name of a site here."""
    probe = {"type": "scope_probe", "name": "*", "value": (), "args": (), "kwargs": {}}
    return apply_stack(probe)["name"].removesuffix("*")


def _blocked_message() -> Site | None:
    """Return the message for which `handlers.block` is asking for a key, if it is.

    That request is all that a handler outside the block sees, and a module makes the same one.
    """
    for frame, _ in traceback.walk_stack(None):
        if frame.f_code is handlers.block.process_message.__code__:
            return frame.f_locals["msg"]
    return None


def _hidden(name: str) -> ValueError:
    return ValueError(
        f"Site {name!r} is random, but handlers.block hides it from the model's density, so the "
        "evidence is not defined. Remove the block to infer it, or fix its value inside the block "
        "with handlers.substitute."
    )


def _subsamples(name: str) -> ValueError:
    return ValueError(f"Plate {name!r} subsamples, but the evidence needs all the data.")
