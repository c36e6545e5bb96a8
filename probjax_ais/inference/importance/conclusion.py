"""From the last state to a status, an estimate and equally weighted draws."""

from typing import NamedTuple

import numpy as np

from probjax_ais.core.pytrees import PyTree
from probjax_ais.core.status import Status
from probjax_ais.inference.importance.calls import Calls
from probjax_ais.inference.importance.derived import stacked
from probjax_ais.inference.importance.estimate import Estimate
from probjax_ais.inference.importance.job import Job
from probjax_ais.inference.importance.plan import ImportancePlan
from probjax_ais.inference.importance.rounds import has_stalled
from probjax_ais.inference.importance.state import State
from probjax_ais.inference.importance.target import Batch
from probjax_ais.population.resampling import systematic
from probjax_ais.population.weight_moments import WeightMoments

# NaN counts as zero on up to these shares of the prior, and of the fitted posterior.
_MAX_NAN_IN_PRIOR, _MAX_NAN_IN_POSTERIOR = 0.9, 0.01


class Outcome(NamedTuple):
    """What the rounds found, in the target's coordinates.

    Attributes:
        draws: Equally weighted.
        derived: Theirs, stacked.
        num_probes: Further calls, by which a checkpoint was recognised.
        lowest_loglikelihood: At the first draws of the prior; -inf in a replay.
        offender: A point (d,) to blame for a failure.
        has_stalled: Whether annealing should take over.
    """

    status: Status
    moments: WeightMoments
    draws: Batch
    derived: PyTree
    plan: ImportancePlan
    num_calls: int
    num_probes: int
    nan_share: float
    lowest_loglikelihood: float
    offender: np.ndarray
    has_stalled: bool


def find_invalid(state: State, job: Job) -> np.ndarray | None:
    """Return a point whose likelihood is +inf, or is NaN where that may matter."""
    last = state.batches[-1]
    if (last.loglikelihoods == np.inf).any():
        return last.points[np.argmax(last.loglikelihoods == np.inf)]
    if job.rejects_nan or not np.isnan(last.loglikelihoods).any():
        return None
    if state.mixture is None:
        is_nan = np.isnan(last.loglikelihoods)
        return last.points[np.argmax(is_nan)] if is_nan.mean() > _MAX_NAN_IN_PRIOR else None
    if len(state.finals) < 2 and job.plan is None:
        return None
    points, _, values, logs = Batch.joined(state.finals[-2:])
    is_nan = np.isnan(values)
    cores = state.mixture.logdensity(points[is_nan], has_tails=False)
    is_near = np.exp(cores - logs[is_nan]).sum() > _MAX_NAN_IN_POSTERIOR * len(points)
    return points[is_nan][np.argmax(cores)] if is_near else None


def conclude(job: Job, state: State, estimate: Estimate | None, calls: Calls) -> Outcome:
    """Resample the estimate's draws, or those of the last batch if there is no estimate."""
    moments, count = estimate or Estimate.of(state, 1)
    batch, offender = Batch.joined(state.batches[-count:]), find_invalid(state, job)
    if offender is not None:
        status = Status.INVALID_DENSITY
    elif state.mixture is None and not moments.total > 0:
        status = Status.ZERO_WEIGHTS
    else:
        status = Status.OK if estimate and moments.is_trusted else Status.HEAVY_TAILS
    logs = np.clip(batch.log_weights(1, state.floor), -1e300, 1e300)
    rng = job.rng(1)
    key = rng.integers(2**32, size=2, dtype=np.uint32)
    chosen = rng.permutation(systematic(key, logs, job.num_draws))
    first = state.batches[0].loglikelihoods
    derived = [entry for entries in state.derived[-count:] for entry in entries]
    return Outcome(
        status=status,
        moments=moments,
        draws=Batch(*(field[chosen] for field in batch)),
        derived=stacked([derived[index] for index in chosen]) if derived else None,
        plan=ImportancePlan(state.window.proposals[-1], len(logs), state.floor),
        num_calls=calls.count,
        num_probes=calls.num_probes,
        nan_share=float(np.isnan(first).mean()),
        lowest_loglikelihood=float(first.min()) if job.plan is None else -np.inf,
        offender=batch.points[0] if offender is None else offender,
        has_stalled=has_stalled(state),
    )
