"""Running a compiled job in stretches, between which it shows progress and is saved."""

import math
import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from probjax_ais._jax.vmap_axis import anywhere_in_batch, mean_over_batch
from probjax_ais.core.bar import Bar, Style, show_from_device
from probjax_ais.core.checks import is_tracing
from probjax_ais.core.pytrees import PyTree

_SECONDS_PER_STRETCH, _MAX_GROWTH = 0.4, 8
# Under a trace there is no clock, so each stretch adds this share to the work so far.
_TRACED_SHARE = 1 / 64


class Report(NamedTuple):
    """How much work a job has done, whether there is more, and numbers to show."""

    position: jax.Array
    is_open: jax.Array
    readings: dict[str, jax.Array]


class Saving(NamedTuple):
    """Whether it is time to save a carry, and how to."""

    is_due: Callable[[], bool]
    save: Callable[[PyTree], None]


# Does at least one piece of work, and stops once it has done about as much as it is allowed.
type Advance = Callable[[PyTree, PyTree, Any], tuple[PyTree, Report]]


def pace(
    advance: Advance, job: PyTree, carry: PyTree, style: Style | None, saving: Saving | None
) -> PyTree:
    """Call `advance(job, carry, allowance)` to the end."""
    stretch = partial(advance, job)
    if is_tracing():
        return _without_host(stretch, carry, style)
    is_collective = saving is not None or not all(
        getattr(leaf, "is_fully_addressable", True) for leaf in jax.tree.leaves(carry)
    )
    allowance, is_open, position = 1.0, True, None
    with Bar(style) as bar:
        while is_open:
            started = time.perf_counter()
            carry, report = stretch(carry, np.float32(allowance))
            reached, is_open, readings = jax.device_get(report)
            growth = min(_SECONDS_PER_STRETCH / (time.perf_counter() - started), _MAX_GROWTH)
            work = 1 if position is None else max(float(reached) - position, 1)
            allowance, position = math.ceil(growth * work), float(reached)
            is_due = saving is not None and (saving.is_due() or not is_open)
            if is_collective and jax.process_count() > 1:
                allowance, is_due = _agree(allowance, is_due)
            if saving is not None and is_due:
                saving.save(carry)
            bar.show(position, readings)
    return carry


def refuse_trace() -> None:
    """Raise if a job that is to be saved is being traced."""
    if is_tracing():
        raise TypeError(
            "checkpoint= writes files, so it cannot be used under jit, vmap or grad. The call "
            "compiles by itself; for many data sets, use map_problems."
        )


def _agree(allowance: float, is_due: bool) -> tuple[float, bool]:
    """Follow the first process: all must launch the same work, and their clocks differ."""
    from jax.experimental.multihost_utils import broadcast_one_to_all

    choices = broadcast_one_to_all(np.array([allowance, is_due], np.float32))
    return float(choices[0]), bool(choices[1])


def _without_host(
    advance: Callable[..., tuple[PyTree, Report]], carry: PyTree, style: Style | None
) -> PyTree:
    """Finish the job with no return to Python between stretches."""
    if style is None:
        return advance(carry, np.float32(np.inf))[0]

    def stretch(loop: tuple[PyTree, jax.Array, jax.Array]) -> tuple[PyTree, jax.Array, jax.Array]:
        carry, before, _ = loop
        carry, report = advance(carry, 1 + _TRACED_SHARE * before)
        # A callback with batched arguments would be called once for each member.
        position, readings = jax.tree.map(mean_over_batch, (report.position, report.readings))
        is_open = anywhere_in_batch(report.is_open)
        jax.debug.callback(
            partial(show_from_device, style), before == 0, is_open, position, readings
        )
        return carry, position, is_open

    first = carry, jnp.zeros((), float), jnp.array(True)
    return jax.lax.while_loop(lambda loop: loop[2], stretch, first)[0]
