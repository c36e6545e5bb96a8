"""The result of a finished format-1 checkpoint of `infer`, by that release's rules, in NumPy."""

from typing import Any, NamedTuple

import numpy as np

from probjax_ais.io.format_1.carry import Leaves, proposal
from probjax_ais.io.records import Record

_PRIOR, _FITTED, _OWN = range(3)
_OK, _ZERO_WEIGHTS, _PRECISION_LOST = 0, 2, 10
_HEAVY_TAILS, _ROUTES_DISAGREE, _UNEXPLORED = 13, 14, 15


class _Weights:
    """What the weights of a progress's last round show."""

    def __init__(self, progress: Leaves) -> None:
        sums = progress.under("tally_moments")
        self.total, self.count, scatter = sums["total"], sums["num_runs"], sums["scatter"]
        self.log_mean = sums["peak"] + np.log(self.total / np.maximum(self.count, 1))
        variance = np.where(self.total > 0, scatter * self.count / self.total**2, np.inf)
        squares = scatter + self.total**2 / np.maximum(self.count, 1)
        support = squares**2 / np.maximum(sums["fourth"], 1)
        self.stderr = np.sqrt(variance / np.maximum(self.count - 1, 1)) * (1 + 1 / np.sqrt(support))
        self.num_effective = self.count / (1 + variance)
        self.is_informative = support >= 8
        self.is_trusted = support >= 8 * np.minimum(1 + variance, 8)


class _Mass(NamedTuple):
    """The measured integral of the prior or of the user's reference."""

    log: Any = 0
    stderr: Any = 0
    status: int = _OK
    batches: Record | None = None


@np.errstate(all="ignore")  # A failed round has no weights to divide by.
def result(
    last: Leaves, of_prior: Leaves, of_own: Leaves, tolerance: float, is_replay: bool
) -> Record:
    """Return an `inference` in unconstrained coordinates, without what only the model can say."""
    weights, origin = _Weights(last), int(last["route_source_origin"])
    prior, own = _mass(of_prior), _mass(of_own)

    def estimate(prior: _Mass) -> Any:
        fitted = -(prior.log + prior.stderr**2)
        return weights.log_mean + (0, fitted, fitted + own.log)[origin]

    needs_mass = origin != _PRIOR or bool(of_own)
    status = _verdict(last, estimate(prior)) or own.status or (prior.status if needs_mass else _OK)
    variance = weights.stderr**2 + (own.stderr**2 if origin == _OWN else 0)
    is_near_one = abs(prior.log) + 2 * prior.stderr < np.minimum(np.sqrt(variance), tolerance / 2)
    if is_near_one and not is_replay:
        prior = prior._replace(log=0, stderr=0)
    variance += 0 if origin == _PRIOR else prior.stderr**2
    log_evidence, loglikelihoods = estimate(prior), last["tally_draws_1"]
    stderr = np.sqrt(variance + (np.finfo(log_evidence.dtype).eps * log_evidence) ** 2)
    nan = np.full_like(log_evidence, np.nan)
    plan = {
        "posterior": _batches(last, last["num_batches"]),
        "prior_mass": prior.batches,
        "reference_mass": own.batches,
        "lacks_gradient": None,
        "num_particles": len(last["tally_kept_log_weights"]),
    }
    fields = {
        "particles": last.under("tally_draws_0").in_order(),
        "loglikelihoods": loglikelihoods,
        "log_evidence": log_evidence if status in (_OK, _ZERO_WEIGHTS) else nan,
        "log_evidence_stderr": stderr if status == _OK else nan,
        "unchecked_log_evidence": log_evidence,
        "status": np.int32(status),
        "plan": Record("plan", plan),
        "num_evaluations": last["spent"],
        "num_effective_draws": 1 / (1 / weights.num_effective + 1 / len(loglikelihoods)),
        "nan_share": last["nan_share"],
        "offender": last.under("tally_health_offender").in_order(),
        "model": None,
    }
    return Record("inference", fields)


def _batches(progress: Leaves, count: Any) -> Record:
    return Record("ais_batches", {"proposal": proposal(progress), "num_batches": np.int32(count)})


def _mass(progress: Leaves) -> _Mass:
    if not progress:
        return _Mass()
    weights, is_fitted = _Weights(progress), progress["route_source_origin"] == _FITTED
    status = _verdict(progress, weights.log_mean) or (_OK if is_fitted else _HEAVY_TAILS)
    status = status if weights.count > 0 else _OK
    if not (is_fitted and weights.total > 0):
        return _Mass(0, 0, status, _batches(progress, 0))
    batches = _batches(progress, progress["num_batches"])
    return _Mass(weights.log_mean, weights.stderr, status, batches)


def _verdict(progress: Leaves, log_evidence: Any) -> int:
    weights, floor = _Weights(progress), progress["findings_log_floor"]
    is_checked = progress["route_source_origin"] == _FITTED and progress["findings_effort"] > 0
    flaws = {
        _ROUTES_DISAGREE: weights.is_informative and log_evidence + 4 * weights.stderr < floor,
        _UNEXPLORED: weights.is_informative and is_checked and _is_unexplored(progress),
        _ZERO_WEIGHTS: weights.total == 0 and np.isneginf(floor),
        _HEAVY_TAILS: not weights.is_trusted,
        _PRECISION_LOST: progress["tally_health_is_imprecise"],
    }
    flaw = next((status for status, applies in flaws.items() if applies), _OK)
    return int(progress["status"]) or int(progress["tally_health_status"]) or flaw


def _is_unexplored(progress: Leaves) -> bool:
    """Whether too few runs from the prior arrived, or one did where the last round never went."""
    drawn, ends = progress["tally_draws_1"], progress["findings_witnesses_loglikelihoods"]
    floor = drawn.mean() - 2 * (drawn.std() + 0.5)
    has_arrived = ends >= floor
    reach = np.maximum(progress["tally_kept_log_ratios"].max(), progress["tally_moments_peak"])
    is_beyond = np.isfinite(ends) & (progress["findings_witnesses_log_ratios"] > reach + 6)
    return bool((not np.isnan(floor) and has_arrived.sum() < 8) or np.any(has_arrived & is_beyond))
