"""One job at a time in a folder. The system releases the lock if the job is killed."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import jax
import numpy as np

from probjax_ais.io.errors import CheckpointError

LOCK_FILE = "probjax_ais.lock"  # It stays, since removing it would let two jobs lock two files.
_HELD, _BUSY, _UNWRITABLE = range(3)


@contextlib.contextmanager
def locked(directory: Path) -> Iterator[None]:
    """Make and hold `directory`. Every JAX process must enter; the first holds it for all."""
    import filelock

    with contextlib.ExitStack() as stack:
        outcome, cause = _HELD, None
        try:
            if jax.process_index() == 0:
                directory.mkdir(parents=True, exist_ok=True)
                stack.enter_context(filelock.FileLock(directory / LOCK_FILE, blocking=False))
        except OSError as error:
            outcome, cause = _BUSY if isinstance(error, filelock.Timeout) else _UNWRITABLE, error
        if jax.process_count() > 1:
            from jax.experimental.multihost_utils import broadcast_one_to_all

            outcome = int(broadcast_one_to_all(np.int32(outcome)))
        if outcome == _BUSY:
            raise CheckpointError(
                f"{directory} is in use by another job. Wait for that to end, or give each job a "
                "folder of its own."
            )
        if outcome == _UNWRITABLE:
            raise write_failure(directory, cause) from cause
        yield


def write_failure(directory: Path, cause: Exception | None) -> CheckpointError:
    """Return the error for a folder that cannot be written."""
    return CheckpointError(
        f"Could not write to {directory}; check its free space and permissions. What it held is "
        f"intact. The cause: {str(cause or 'see the first process')[:400]}"
    )
