"""How a run can end, and the error that reports it."""

import enum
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

    @property
    def message(self) -> str:
        """The cause and its remedy."""
        return _MESSAGES[self]


_MESSAGES = {
    Status.OK: "The run succeeded.",
    Status.STEP_CAP: (
        "The step cap was spent before the run reached its end. Raise num_steps, or "
        "continue from the result's state and params."
    ),
    Status.ZERO_WEIGHTS: (
        "Every particle has zero weight (a log density of -inf), so the estimate of Z is 0. "
        "Check the likelihood, or use more particles or a start that covers the target "
        "(for score_guide, its location and scale)."
    ),
    Status.INVALID_DENSITY: (
        "A log density is NaN or +inf at a live particle. Mend the model there; if NaN "
        "stands for zero likelihood, pass on_nan='reject'."
    ),
    Status.OUTSIDE_SUPPORT: (
        "Starting points lie outside the support of the starting density, or on its edge: "
        "their log density is infinite. Draw them from the prior, or from the path at its "
        "first temperature, and within any declared support. If draws round onto the edge, "
        "reparametrise or use float64."
    ),
    Status.INVALID_TEMPERATURE: "A temperature is NaN or infinite. Mend the schedule.",
    Status.STALLED: (
        "The temperature stalled: even the smallest step loses more than target_ess allows. "
        "Use -inf rather than a huge number for zero likelihood, lower target_ess, or use "
        "float64."
    ),
    Status.INVALID_MOVE: (
        "The move took a particle to a point whose log density is not finite, so it does "
        "not keep the target invariant. Make it reject such points."
    ),
    Status.INVALID_GRADIENT: (
        "The gradient of the log density is NaN or infinite at every particle, so it cannot "
        "guide the move. Mend it (both branches of a xp.where need a finite gradient), or "
        "use random_walk."
    ),
    Status.STUCK: (
        "The move cannot move: it rejects nearly every proposal, or its steps are far too "
        "short. Set step_size and inverse_mass_matrix to suit the target's scales, or tune "
        "them with kernel.default_adaptation(). If they were tuned, as by infer, look for a "
        "constraint that no step can keep, and reparametrise."
    ),
    Status.PRECISION_LOST: (
        "The log density is so large that rounding changes it by a nat or more, which hides "
        "the shape of the target. Take any large constant out of it, or use float64."
    ),
    Status.SUPPORT_GREW: (
        "The density has mass where the one before it was zero, which the weights cannot "
        "count. Use a base that is positive wherever the target is, and do not fall to "
        "temperature 0 from a likelihood that has zeros."
    ),
    Status.PRIOR_MISMATCH: (
        "The draws of sample_prior do not follow logprior, or those of a reference do not "
        "follow its logdensity. Make the two describe the same law. Check that the density is a "
        "log, that it is not the likelihood, and that the sampler splits its key for each draw."
    ),
    Status.HEAVY_TAILS: (
        "A few runs carry most of the weight, so no error bar can be trusted: the moves do not "
        "mix, or the runs are too short. Raise max_evaluations, declare the support, "
        "reparametrise, or pass a better move or reference."
    ),
    Status.ROUTES_DISAGREE: (
        "An earlier round found far more evidence than the last one did, which "
        "must have missed a mode. Raise max_evaluations or num_particles, or pass a reference."
    ),
    Status.UNEXPLORED: (
        "Too few independent runs from the prior reached the posterior that was found, or some "
        "reached a part that the last round did not, so modes may be missing. Raise "
        "max_evaluations, declare the support, or pass a reference that covers every mode."
    ),
    Status.UNKNOWN_CATEGORY: (
        "A particle has a value outside 0 to num_categories - 1, which its discrete move cannot "
        "reach. Raise num_categories, or recode the values: spins of -1 and 1 as 0 and 1."
    ),
    Status.INVALID_TIMES: (
        "The times do not fall within the noise schedule, start from noise and lie below the "
        "state's time. Mend them, or make them with schedule.times(num_steps)."
    ),
    Status.INVALID_PREDICTION: (
        "The denoised estimate of a live particle is NaN or infinite. Check the model's weights, "
        "and that the schedule and the kind of prediction are those it was trained with."
    ),
    Status.TOO_MANY_MODES: (
        "Most components of score_guide's mixture have a part of the target to themselves, so "
        "other parts may have none. Raise num_components to twice the number of modes or more; "
        "for very many modes, or a thin curved ridge, use infer."
    ),
    Status.OTHER_LIKELIHOOD: (
        "old_loglikelihood does not give the result's log-likelihoods at its draws. Pass the "
        "likelihood, with its data, that the result was last fitted to."
    ),
    Status.OTHER_PRIOR: (
        "logprior is not the prior that the result was fitted with. Pass that one, or call infer "
        "for a new prior."
    ),
    Status.NEW_MODE: (
        "Under the new likelihood, runs from the prior reach a mode that the old draws lack, so "
        "update cannot weigh it. Call infer with the new likelihood."
    ),
}
_BLAMES_A_PARTICLE = (
    Status.INVALID_DENSITY,
    Status.OUTSIDE_SUPPORT,
    Status.INVALID_MOVE,
    Status.INVALID_PREDICTION,
)


def first_failure(failures: dict[Status, ArrayLike]) -> jax.Array:
    """Return the code of the first status whose condition holds, or of `Status.OK`."""
    code = xp.int32(Status.OK)
    for status, failed in reversed(failures.items()):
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
    return shown if int(status) in _BLAMES_A_PARTICLE else ""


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
