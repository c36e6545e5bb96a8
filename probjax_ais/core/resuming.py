"""The checkpoints of `run`: what tells its problem from another."""

import dataclasses
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from probjax_ais._jax.explicit_axes import replicate
from probjax_ais.core import loop, placement, trials
from probjax_ais.core.bar import Style
from probjax_ais.core.packing import Methods
from probjax_ais.core.pytrees import PyTree
from probjax_ais.core.recording import is_slot
from probjax_ais.io.carries import pace_with_checkpoints
from probjax_ais.io.checkpoints import Call, Checkpoints, Probe
from probjax_ais.io.store import Directory

__all__ = ["Directory", "run_with_checkpoints"]


def run_with_checkpoints(
    directory: Directory,
    seconds: float,
    arguments: dict[str, Any],
    job: loop.Loop,
    style: Style | None,
) -> loop.Carry:
    """Return the last carry. `arguments` are those of `run` that have no row for each step."""

    def arguments_for(num_steps: int) -> dict[str, Any]:
        rows = {"args": job.args, "params_schedule": job.params_schedule}
        if num_steps < job.num_steps:
            rows = jax.tree.map(lambda x: x[:num_steps], replicate(rows))
        return arguments | rows

    call = Call("run", "num_steps", job.num_steps, arguments_for)
    checkpoints = Checkpoints(directory, seconds, call)
    first = loop.start(job, arguments["state"], arguments["params"])
    # From the first carry, so that a slow kernel is tried once and not at every save.
    tried = placement.compile_at(
        placement.find(first), _try_users_code, job, first._replace(rows={})
    )

    def probe(carry: loop.Carry) -> Probe:
        return Probe(loop.probe(job, carry), tried)

    return pace_with_checkpoints(loop.advance, job, first, style, checkpoints, probe)


def _try_users_code(job: loop.Loop, first: loop.Carry) -> PyTree:
    """Leave out the package's own code, which a later release may improve."""
    (kernel, adaptor, _), (state, params, *_) = job.parts.unpack(), first.progress
    is_ours, tried = not isinstance(kernel, Methods), {}
    if is_ours and hasattr(kernel, "try_moves"):
        tried["move"] = kernel.try_moves(state, params)
    elif not is_ours or hasattr(state, "position"):
        tried["kernel"] = trials.changes(partial(_step, job, first))
    if _has_users_code(adaptor):
        tried["adaptor"] = trials.changes(partial(_adapt, job, first))
    return tried


def _step(job: loop.Loop, first: loop.Carry, key: jax.Array, index: jax.Array) -> Any:
    last, _ = dataclasses.replace(job, key=key, num_rows=0).advance(first, 1)
    return first.progress.state, last.progress.state


def _adapt(job: loop.Loop, first: loop.Carry, key: jax.Array, index: jax.Array) -> Any:
    """Update and finalize after a made-up step, whose floats differ from trial to trial."""

    def made_up(blank: jax.Array) -> jax.Array:
        is_float = jnp.issubdtype(blank.dtype, jnp.inexact)
        return jnp.full_like(blank, (index + 0.5) / trials.NUM_TRIALS if is_float else 0)

    adaptor, (state, params, memory, _) = job.parts.unpack()[1], first.progress
    info = jax.tree.map(made_up, job._no_info(first.progress))
    memory, updated = adaptor.update(memory, state, params, info)
    outputs = memory, adaptor.finalize(memory, updated)
    # Measured from zero, the outputs show `init` too, and need not be shaped like the params.
    before, after = jax.tree.map(jnp.zeros_like, outputs), outputs
    return (params, before), (updated, after)


def _has_users_code(tree: PyTree) -> bool:
    return any(map(is_slot, jax.tree.leaves(tree, is_slot)))
