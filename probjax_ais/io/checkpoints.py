"""Saving a job as it goes, and resuming from what was saved if it is of the same problem."""

import contextlib
import os
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from probjax_ais.core.checks import check_values
from probjax_ais.core.pacing import refuse_trace
from probjax_ais.core.pytrees import PyTree
from probjax_ais.io import format_1, identity, leaves
from probjax_ais.io.codec import Arrays
from probjax_ais.io.errors import CheckpointError
from probjax_ais.io.store import Directory, Store


class Call(NamedTuple):
    """A call of a public function.

    Attributes:
        kind: The function's name.
        limit_name: The argument that a later call may raise, to go on.
        limit: Its value.
        arguments: Maps a limit, up to that, to the other arguments of a call with that limit, by
            their public names.
    """

    kind: str
    limit_name: str
    limit: float
    arguments: Callable[[Any], dict[str, Any]]


class Probe(NamedTuple):
    """What the user's code does: densities at some particles, and a pytree of `trials.changes`."""

    densities: Any
    trials: PyTree = None


class Checkpoints:
    """The checkpoints of one call, in `directory`, at least `seconds` apart."""

    def __init__(self, directory: Directory, seconds: float, call: Call) -> None:
        if not isinstance(directory, str | os.PathLike):
            raise TypeError(f"checkpoint must be the path of a folder, but got {directory!r}.")
        check_values("checkpoint_seconds", seconds, lambda v: v.ndim == 0 and v >= 0, "0 or more")
        refuse_trace()
        self.call, self._seconds, self._store = call, seconds, Store(directory, call.kind)
        self._description = identity.describe(call.arguments(call.limit))
        self._due = 0.0  # The first save shows at once whether the folder can be written.
        self._migrated: Arrays | None = None

    @contextlib.contextmanager
    def opened(self) -> Iterator[dict[str, Any] | None]:
        """Hold the folder, and give its record in the current format, if it has one.

        The record's arguments have been checked. Its probe has yet to be: see `check`.
        """
        with self._store.locked():
            yield None if self._store.is_empty else self._read()

    def read_arrays(self, record: dict[str, Any], shardings: Arrays | None = None) -> Arrays:
        """Return the record's arrays, as `Store.read_arrays` does."""
        return self._migrated or self._store.read_arrays(record, shardings)

    def check(self, record: dict[str, Any], probe: Probe) -> None:
        """Refuse a record that was made by code that did otherwise."""
        found = _as_json(probe)
        if not identity.are_close(record["densities"], found["densities"]):
            raise self.refusal(
                "at its particles the model gives other densities, or collect other values"
            )
        if not identity.behave_alike(record["trials"], found["trials"]):
            raise self.refusal("your move, kernel or adaptor does otherwise with the same key")

    def is_due(self) -> bool:
        """Whether it is time to save."""
        return time.monotonic() >= self._due

    def write(self, contents: dict[str, Any], arrays: Arrays, probe: Probe) -> None:
        """Replace what is stored."""
        problem = {"arguments": self._description, "limit": self.call.limit, **_as_json(probe)}
        self._store.write(arrays, problem | contents)
        self._due = time.monotonic() + self._seconds

    def refusal(self, reason: str) -> CheckpointError:
        """Return the error that says how the stored problem differs."""
        return self._store.refusal(f"is of another problem: {reason}")

    def _read(self) -> dict[str, Any]:
        record, call = self._store.read_record(), self.call
        if record["format"] == 1:
            record, self._migrated = format_1.migrate_checkpoint(
                record, self._store.read_arrays, call.arguments(call.limit), call.limit
            )
        if record["limit"] > call.limit:
            raise self.refusal(
                f"it needs a {call.limit_name} of {record['limit']:.10g} or more, but got "
                f"{call.limit:.10g}"
            )
        given = self._description
        if record["limit"] < call.limit:
            given = identity.describe(call.arguments(record["limit"]))
        if changed := identity.differences(record["arguments"], given):
            raise self.refusal(f"it differs in {', '.join(changed[:5])}")
        self._due = time.monotonic() + self._seconds
        return record


def _as_json(probe: Probe) -> dict[str, Any]:
    trials = {name: np.asarray(x).tolist() for name, x in leaves.by_name(probe.trials).items()}
    return {"densities": np.asarray(probe.densities, float).tolist(), "trials": trials}
