"""The one compiled loop behind `run`, whole or in stretches."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from probjax_ais._jax.control import select
from probjax_ais._jax.vmap_axis import anywhere_in_batch, for_this_member
from probjax_ais.core import placement, trace
from probjax_ais.core.compilation import compiled
from probjax_ais.core.pacing import Report
from probjax_ais.core.packing import Code
from probjax_ais.core.pytrees import PyTree, fields_of, is_key, pytree_dataclass, static
from probjax_ais.core.result import Result
from probjax_ais.core.status import Status, first_failure, if_estimate, or_else

# The fields of a state or its info that progress bars and plots show.
READINGS = "temperature", "time", "ess", "acceptance_rate"


class _Progress(NamedTuple):
    state: PyTree
    params: PyTree
    adaptor_state: PyTree
    num_steps_taken: jax.Array


class Carry(NamedTuple):
    """All that changes in a run: the next step's index, the progress, and the trace."""

    step: jax.Array
    progress: _Progress
    rows: trace.Trace


@pytree_dataclass
class Loop:
    """All that stays the same in a run. `parts` holds the kernel, adaptor and observers."""

    key: jax.Array
    parts: Code
    num_steps: int
    args: tuple[PyTree, ...]
    params_schedule: PyTree
    num_rows: int = static()
    thin: int = static()

    def start(self, state: PyTree, params: PyTree) -> Carry:
        """Return the carry before the first step."""
        kernel, adaptor, observers = self.parts.unpack()
        zero = jnp.int32(0)
        state = _optional(kernel, "refresh", state, default=state)
        params = self._params_at(zero, params)
        first = _Progress(state, params, adaptor.init(state, params), zero)
        row = trace.observe(observers, state, params, self._no_info(first) if observers else None)
        return Carry(zero, first, trace.allocate(row, self.num_rows))

    def advance(self, carry: Carry, allowance: Any) -> tuple[Carry, Report]:
        """Step until the kernel is done or fails, or the steps or the `allowance` are spent."""
        kernel, adaptor, observers = self.parts.unpack()
        end = carry.step + jnp.minimum(
            jnp.asarray(allowance).astype(jnp.int32), self.num_steps - carry.step
        )

        def is_open(carry: Carry, end: Any) -> jax.Array:
            return (carry.step < end) & anywhere_in_batch(_is_running(kernel, carry.progress.state))

        def read(state: PyTree, info: PyTree) -> dict[str, jax.Array]:
            fields = {**fields_of(info), **fields_of(state)}
            shown = (name for name in READINGS if isinstance(fields.get(name), jax.Array))
            return {name: jnp.mean(fields[name], dtype=float) for name in shown}

        def take_step(pair: tuple[Carry, Any]) -> tuple[Carry, Any]:
            index, old, rows = pair[0]
            params = self._params_at(index, old.params)
            state, info = self._step(index, old.state, params)
            succeeded = _status(kernel, state) == Status.OK
            adapted = adaptor.update(old.adaptor_state, state, params, info)
            adaptor_state, next_params = select(succeeded, adapted, (old.adaptor_state, params))
            new = _Progress(state, next_params, adaptor_state, old.num_steps_taken + succeeded)
            if self.num_rows:
                row = trace.observe(observers, state, params, info)
                rows = trace.write(rows, index // self.thin, row)
            new = select(for_this_member(_is_running(kernel, old.state)), new, old)
            return placement.constrain(Carry(index + 1, new, rows)), read(state, info)

        readings = read(carry.progress.state, self._no_info(carry.progress))
        carry, readings = jax.lax.while_loop(
            lambda pair: is_open(pair[0], end), take_step, (carry, readings)
        )
        return carry, Report(carry.step, is_open(carry, self.num_steps), readings)

    def conclude(self, carry: Carry) -> Result:
        """Return the result of a run that has stopped."""
        (kernel, adaptor, observers), last = self.parts.unpack(), carry.progress
        no_info = self._no_info(last) if observers else None
        idle_row = trace.observe(observers, last.state, last.params, no_info)
        state = _optional(kernel, "finalize", last.state, default=last.state)
        done = _optional(kernel, "is_done", state)
        unfinished = False if done is None else jnp.logical_not(done)
        status = or_else(_status(kernel, state), first_failure({Status.STEP_CAP: unfinished}))
        status = or_else(status, _optional(kernel, "judge", state, default=Status.OK))

        def estimate(name: str) -> jax.Array | None:
            value = getattr(state, name, None)
            return None if value is None else if_estimate(status, value)

        return Result(
            state=state,
            params=adaptor.finalize(last.adaptor_state, last.params),
            adaptor_state=last.adaptor_state,
            trace=trace.pad(carry.rows, last.num_steps_taken // self.thin, idle_row),
            num_steps_taken=last.num_steps_taken,
            status=status,
            log_evidence=estimate("log_evidence"),
            log_evidence_stderr=estimate("log_evidence_stderr"),
        )

    def _params_at(self, index: jax.Array, current: PyTree) -> PyTree:
        return current if self.params_schedule is None else _row(self.params_schedule, index)

    @compiled  # Traced once, for the shape of the info and for the loop.
    def _step(self, index: jax.Array, state: PyTree, params: PyTree) -> tuple[PyTree, PyTree]:
        key = jax.random.fold_in(self.key, index)
        return self.parts.unpack()[0].step(key, state, params, *_row(self.args, index))

    def _no_info(self, progress: _Progress) -> PyTree:
        shapes = jax.eval_shape(self._step, jnp.int32(0), progress.state, progress.params)
        return trace.blank(shapes[1])


@compiled
def drive(loop: Loop, state: PyTree, params: PyTree) -> tuple[Result, Report]:
    """Run the whole loop in one program, which is sooner dispatched than the three below.

    The barriers and the report make XLA compile the same loop, so that it rounds the same way.
    """

    def whole(loop: Loop, state: PyTree, params: PyTree) -> tuple[Result, Report]:
        carry = jax.lax.optimization_barrier(loop.start(state, params))
        carry, report = loop.advance(carry, loop.num_steps)
        return loop.conclude(jax.lax.optimization_barrier(carry)), report

    return placement.call_at(placement.find(state), whole, loop, state, params)


@compiled
def start(loop: Loop, state: PyTree, params: PyTree) -> Carry:
    """`Loop.start`, compiled."""
    return placement.call_at(placement.find(state), Loop.start, loop, state, params)


@partial(compiled, donate_argnums=1)  # A long trace is not copied in every stretch.
def advance(loop: Loop, carry: Carry, allowance: jax.Array) -> tuple[Carry, Report]:
    """`Loop.advance`, compiled. It consumes `carry`."""
    return placement.call_at(placement.find(carry), Loop.advance, loop, carry, allowance)


@compiled
def conclude(loop: Loop, carry: Carry) -> Result:
    """`Loop.conclude`, compiled."""
    return placement.call_at(placement.find(carry), Loop.conclude, loop, carry)


@partial(compiled, keep_unused=True)  # The arguments say which devices to use.
def probe(loop: Loop, carry: Carry) -> jax.Array:
    """Return the kernel's `probe`, if it has one, and the size of what observers now see."""

    def evaluate(loop: Loop, last: _Progress) -> jax.Array:
        kernel, _, observers = loop.parts.unpack()
        functions = {name: fn for name, fn in observers.items() if fn is not None}
        row = trace.observe(functions, last.state, last.params, loop._no_info(last))
        seen = [jnp.sum(jnp.abs(x), dtype=float) for x in jax.tree.leaves(row) if not is_key(x)]
        own = kernel.probe(last.state, last.params) if hasattr(kernel, "probe") else ()
        if hasattr(kernel, "probe_row"):  # For a model that is evaluated on a step's arguments.
            own = kernel.probe_row(last.state, last.params, *_row(loop.args, jnp.int32(0)))
        return jnp.append(jnp.ravel(jnp.asarray(own, float)), jnp.asarray(seen, float))

    return placement.call_at(placement.find(carry), evaluate, loop, carry.progress)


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
