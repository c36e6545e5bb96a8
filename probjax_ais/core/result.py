"""What `run` returns."""

from typing import NamedTuple

import jax

from probjax_ais.core.pytrees import PyTree


class Result(NamedTuple):
    """The outcome of `run`: a pytree of arrays that holds none of the model's data.

    Attributes:
        state: The last state; after a failure, the last good one.
        params: The params after the last update by the adaptor.
        adaptor_state: The adaptor's last state.
        trace: What `collect` named, each with a leading axis of `num_steps // thin`.
        num_steps_taken: The number of steps that succeeded, shape ().
        status: The `Status` code, shape ().
        log_evidence: The estimate of log Z, shape (): NaN if the run failed, -inf if all
            weights are zero, and None for a kernel that estimates none.
        log_evidence_stderr: Its standard error, shape (): NaN if the run failed, and None for a
            kernel that estimates none.
    """

    state: PyTree
    params: PyTree
    adaptor_state: PyTree
    trace: dict[str, PyTree]
    num_steps_taken: jax.Array
    status: jax.Array
    log_evidence: jax.Array | None
    log_evidence_stderr: jax.Array | None
