"""The one compiled loop behind `run`."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from probjax_ais.core import trace
from probjax_ais.core.lanes import in_any_lane, in_this_lane
from probjax_ais.core.packing import Packed
from probjax_ais.core.pytrees import PyTree, select
from probjax_ais.core.result import Result
from probjax_ais.core.status import Status, first_failure, or_else


class _Progress(NamedTuple):
    state: PyTree
    params: PyTree
    adaptor_state: PyTree
    num_steps_taken: jax.Array


@partial(jax.jit, static_argnames=("num_rows", "thin"))
def drive(
    key: jax.Array,
    parts: Packed,
    state: PyTree,
    params: PyTree,
    num_steps: int,
    args: tuple[PyTree, ...],
    params_schedule: PyTree,
    *,
    num_rows: int,
    thin: int,
) -> Result:
    """Step until the kernel is done, fails or has taken `num_steps` steps."""
    kernel, adaptor, observers = parts.unpack()

    def params_at(index: jax.Array, current: PyTree) -> PyTree:
        return current if params_schedule is None else _row(params_schedule, index)

    @jax.jit  # Traced once, for the shape of the info and for the loop.
    def step(index: jax.Array, state: PyTree, params: PyTree) -> tuple[PyTree, PyTree]:
        return kernel.step(jax.random.fold_in(key, index), state, params, *_row(args, index))

    def should_continue(carry: tuple[jax.Array, _Progress, trace.Trace]) -> jax.Array:
        index, progress, _ = carry
        return (index < num_steps) & in_any_lane(_is_running(kernel, progress.state))

    def advance(carry: tuple[jax.Array, _Progress, trace.Trace]) -> Any:
        index, old, rows = carry
        params = params_at(index, old.params)
        state, info = step(index, old.state, params)
        succeeded = _status(kernel, state) == Status.OK
        adapted = adaptor.update(old.adaptor_state, state, params, info)
        adaptor_state, next_params = select(succeeded, adapted, (old.adaptor_state, params))
        new = _Progress(state, next_params, adaptor_state, old.num_steps_taken + succeeded)
        if num_rows:
            rows = trace.write(rows, index // thin, trace.observe(observers, state, params, info))
        return index + 1, select(in_this_lane(_is_running(kernel, old.state)), new, old), rows

    zero = jnp.int32(0)
    state = _optional(kernel, "refresh", state, default=state)
    params = params_at(zero, params)
    no_info = trace.blank(step.eval_shape(zero, state, params)[1]) if observers else None
    rows = trace.allocate(trace.observe(observers, state, params, no_info), num_rows)

    first = _Progress(state, params, adaptor.init(state, params), zero)
    _, last, rows = jax.lax.while_loop(should_continue, advance, (zero, first, rows))

    idle_row = trace.observe(observers, last.state, last.params, no_info)
    rows = trace.pad(rows, last.num_steps_taken // thin, idle_row)
    return _conclude(kernel, adaptor, last, rows)


def _conclude(kernel: Any, adaptor: Any, last: _Progress, rows: trace.Trace) -> Result:
    state = _optional(kernel, "finalize", last.state, default=last.state)
    done = _optional(kernel, "is_done", state)
    unfinished = False if done is None else jnp.logical_not(done)
    status = or_else(_status(kernel, state), first_failure({Status.STEP_CAP: unfinished}))
    is_estimate = (status == Status.OK) | (status == Status.ZERO_WEIGHTS)

    def estimate(name: str) -> jax.Array | None:
        value = getattr(state, name, None)
        return None if value is None else jnp.where(is_estimate, value, jnp.nan)

    return Result(
        state=state,
        params=adaptor.finalize(last.adaptor_state, last.params),
        adaptor_state=last.adaptor_state,
        trace=rows,
        num_steps_taken=last.num_steps_taken,
        status=status,
        log_evidence=estimate("log_evidence"),
        log_evidence_stderr=estimate("log_evidence_stderr"),
    )


def _row(tree: PyTree, index: jax.Array) -> PyTree:
    return jax.tree.map(lambda rows: rows[index], tree)


def _optional(kernel: Any, method: str, state: PyTree, default: Any = None) -> Any:
    return getattr(kernel, method)(state) if hasattr(kernel, method) else default


def _status(kernel: Any, state: PyTree) -> jax.Array:
    return jnp.asarray(_optional(kernel, "status", state, default=Status.OK), jnp.int32)


def _is_running(kernel: Any, state: PyTree) -> jax.Array:
    done = _optional(kernel, "is_done", state)
    healthy = _status(kernel, state) == Status.OK
    return healthy if done is None else healthy & jnp.logical_not(done)
