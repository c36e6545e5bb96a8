"""A format-1 checkpoint of `infer` as what it had learned, and its result if it had finished."""

from typing import Any

import numpy as np

from probjax_ais.io.format_1 import conclusion
from probjax_ais.io.format_1.carry import Leaves, proposal
from probjax_ais.io.format_1.names import as_record

_END = 3
_NUM_PROBED = 7


def contents(carry: Leaves, tolerance: float, is_replay: bool) -> dict[str, Any]:
    """Return what format 2 keeps of a checkpoint. Only the call can constrain its particles."""
    posterior, prior = _posterior_and_prior(carry)
    rows = np.linspace(0, len(posterior["tally_kept_log_weights"]) - 1, _NUM_PROBED).astype(int)
    result = None
    if carry["job"] == _END:
        result = conclusion.result(posterior, prior, carry.under("own"), tolerance, is_replay)
    return {
        "points": [leaf[rows] for leaf in posterior.under("tally_kept_particles").in_order()],
        "learned": _learned(posterior),
        "unconstrained_result": result,
    }


def densities(carry: Leaves, stored: list[float]) -> list[float]:
    """Return those of the stored densities that belong to the points of `contents`."""
    halves = np.split(np.array(stored), 2 if carry.under("waiting") else 1)
    return halves[_is_posterior_waiting(carry)].tolist()


def _is_posterior_waiting(carry: Leaves) -> bool:
    """The posterior's progress and the prior mass's swapped places after each job."""
    return bool(carry.under("waiting")) and int(carry["job"]) % 2 == 1


def _posterior_and_prior(carry: Leaves) -> tuple[Leaves, Leaves]:
    current, waiting = carry.under("current"), carry.under("waiting")
    return (waiting, current) if _is_posterior_waiting(carry) else (current, waiting)


def _learned(progress: Leaves) -> dict[str, Any]:
    findings = progress.under("findings")

    def pool(points: Leaves) -> Any:
        if not points.under("columns"):
            return None
        fields = {name: points[name] for name in ("columns", "logdensities", "scores")}
        return as_record("references.pool.Pool", fields)

    return {
        "num_evaluations": progress["spent"],
        "num_rounds": progress["num_rounds"],
        "num_pilots": findings["effort"],
        "proposal": proposal(progress),
        "pool": pool(findings.under("pool")),
        "pool_log_evidence": findings["pool_log_evidence"],
        "prior_path_length": findings["prior_length"],
        "prior_run_ends": pool(findings.under("witnesses_pool")),
        "prior_run_loglikelihoods": findings["witnesses_loglikelihoods"],
        "log_evidence_lower_bound": findings["log_floor"],
        "nan_share": progress["nan_share"],
    }
