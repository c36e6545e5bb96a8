"""The step that every population kernel takes: weigh, then resample and move, or else halt."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from probjax_ais._jax import control
from probjax_ais._jax.arrays import is_host, unless_on_host, xp
from probjax_ais.core.pytrees import PyTree
from probjax_ais.core.status import Status, unless_zero
from probjax_ais.core.trace import blank
from probjax_ais.population import weights
from probjax_ais.population.selection import Selected, Selection


class Weighed(NamedTuple):
    """A population with new weights.

    Attributes:
        state: With `log_weights`, `status` and `bookkeeping.offender`. It is sound only if its
            status allows.
        ess: The effective sample size of the weights, as a fraction.
        find_offender: Returns the particle to blame for a failure.
        is_final: Whether the weights end the run, with nothing left to move.
    """

    state: Any
    ess: jax.Array
    find_offender: Callable[[], PyTree]
    is_final: Any = False


class Stepped(NamedTuple):
    """The next state, how its particles were chosen, and what the move reported.

    In a step that moved nothing, the report is NaN, -1 or False; on the host, None.
    """

    state: Any
    ess: jax.Array
    resampled: jax.Array
    ancestors: jax.Array
    report: PyTree


def resample_and_move(
    key: jax.Array,
    old: Any,
    weighed: Weighed,
    selection: Selection,
    move: Callable[[Any, Selected], tuple[Any, PyTree]],
    chain_length: int = 1,
    is_running: Any = True,
) -> Stepped:
    """Go on from `weighed`. `move` maps its state and the parents to a new state and a report.

    Each parent starts a chain that supplies `chain_length` particles of the next population.
    """
    size = len(old.log_weights)
    own = xp.arange(size, dtype=xp.int32)

    @unless_on_host(jax.jit)  # Traced once, for the shape of the report and for the branch.
    def go_on() -> Stepped:
        state = weighed.state
        selected = selection.apply(key, state.log_weights, weighed.ess, size // chain_length)
        if selected.parents is not None:
            state = _with_genealogy(state, selected, chain_length)
        new, report = move(state._replace(log_weights=selected.log_weights), selected)
        ancestors = own if selected.parents is None else xp.repeat(selected.parents, chain_length)
        return Stepped(new, weighed.ess, selected.resampled, ancestors, report)

    no_report = None if is_host() else blank(jax.eval_shape(go_on).report)

    def stop() -> Stepped:
        state = halt(old, weighed, is_running)
        return Stepped(state, weights.ess(state.log_weights), xp.array(False), own, no_report)

    proceeds = is_running & (weighed.state.status == Status.OK) & ~xp.asarray(weighed.is_final)
    return control.cond(proceeds, go_on, stop)


def _with_genealogy(state: Any, selected: Selected, chain_length: int) -> Any:
    if (old := state.bookkeeping.genealogy) is None:
        return state
    genealogy = control.when(
        selected.resampled,
        lambda x: x.resampled(state.log_weights, selected.parents, chain_length),
        old,
    )
    return state._replace(bookkeeping=state.bookkeeping._replace(genealogy=genealogy))


def halt(old: Any, weighed: Weighed, is_running: Any) -> Any:
    """Take the new weights if they are sound, and otherwise keep the last good population."""
    new = keep_last_good(old, weighed.state, weighed.find_offender())
    return control.select(is_running, new, old)


def keep_last_good(old: Any, new: Any, offender: PyTree) -> Any:
    """Undo a step that failed. An estimate of Z = 0 is good, though it ends the run."""
    bookkeeping = old.bookkeeping._replace(offender=offender)
    failed = old._replace(status=new.status, bookkeeping=bookkeeping)
    return control.select(unless_zero(new.status) == Status.OK, new, failed)
