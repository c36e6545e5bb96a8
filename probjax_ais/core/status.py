"""How a run can end, and the error that reports it."""

import enum
import importlib
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jax.typing import ArrayLike

from probjax_ais._jax import control
from probjax_ais._jax.arrays import (
    xp,
)
from probjax_ais.core.checks import is_traced


class Status(enum.IntEnum):
    """How a run ended. Results hold the code as an int32 array: `result.status == Status.OK`.

    Example:
        >>> Status(1).name
        'STEP_CAP'
        >>> "num_steps" in Status.STEP_CAP.message
        True
    """

    OK = 0
    STEP_CAP = 1
    ZERO_WEIGHTS = 2
    INVALID_DENSITY = 3
    OUTSIDE_SUPPORT = 4
    INVALID_TEMPERATURE = 5
    STALLED = 6
    INVALID_MOVE = 7
    INVALID_GRADIENT = 8
    STUCK = 9
    PRECISION_LOST = 10
    SUPPORT_GREW = 11
    PRIOR_MISMATCH = 12
    HEAVY_TAILS = 13
    ROUTES_DISAGREE = 14
    UNEXPLORED = 15
    UNKNOWN_CATEGORY = 16
    INVALID_TIMES = 17
    INVALID_PREDICTION = 18
    TOO_MANY_MODES = 19
    OTHER_LIKELIHOOD = 20
    NEW_MODE = 21
    OTHER_PRIOR = 22
    WEIGHTS_COLLAPSED = 23
    POOR_MIXING = 24
    BEYOND_PRIOR = 25

    @property
    def message(self) -> str:
        """The cause and its remedy."""
        return _messages().MESSAGES[self]


def _messages() -> Any:
    return importlib.import_module("probjax_ais.messages")  # It stands above the algorithms.


def first_failure(failures: Mapping[Status, ArrayLike]) -> jax.Array:
    """Return the code of the first status whose condition holds, or of `Status.OK`."""
    code = xp.int32(Status.OK)
    for status, failed in reversed(list(failures.items())):
        code = control.select(failed, xp.int32(status), code)
    return code


def or_else(status: ArrayLike, other: ArrayLike) -> jax.Array:
    """Return `status` if it is a failure, and otherwise `other`."""
    return xp.where(xp.equal(status, Status.OK), other, status).astype(xp.int32)


def unless_zero(status: ArrayLike) -> jax.Array:
    """Return `status`, but OK for `ZERO_WEIGHTS`, since Z = 0 is an estimate like any other."""
    return xp.where(xp.equal(status, Status.ZERO_WEIGHTS), xp.int32(Status.OK), status)


def if_estimate(status: ArrayLike, value: ArrayLike) -> jax.Array:
    """Return `value` if the run gave an estimate, and otherwise NaN."""
    return xp.where(unless_zero(status) == Status.OK, value, xp.nan)


def has_failed(status: Any) -> bool:
    """Whether a status is known, and is not OK."""
    return not is_traced(status) and int(status) != Status.OK


def blame(status: Any, offender: Any) -> str:
    """Return a sentence that shows the offending particle, if this status has one."""
    with np.printoptions(threshold=32):
        shown = f"One such particle is {jax.device_get(offender)!s}."
    return shown if int(status) in _messages().BLAMES_A_PARTICLE else ""


class InferenceError(RuntimeError):
    """A run ended with a status other than `Status.OK`.

    Attributes:
        status: The `Status`.
        result: The partial result. After `run`, a new run can continue from its state.
    """

    def __init__(self, result: Any, details: str = "") -> None:
        super().__init__(result, details)
        self.status = Status(int(result.status))
        self.result = result
        self.details = details

    def __str__(self) -> str:
        steps = getattr(self.result, "num_steps_taken", None)
        heading = self.status.name + ("." if steps is None else f" after {steps} steps.")
        return f"{heading} {self.status.message} {self.details}".strip()
