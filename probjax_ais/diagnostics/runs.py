"""Results of any sampler, single or replicated, as plain NumPy records for plots and exports."""

import warnings
from typing import Any, NamedTuple

import jax
import numpy as np

from probjax_ais.core.checks import is_traced
from probjax_ais.core.loop import READINGS
from probjax_ais.core.pytrees import PyTree
from probjax_ais.core.result import Result
from probjax_ais.core.status import Status
from probjax_ais.diagnostics.replicates import summarize_replicates
from probjax_ais.population import weights

_ess = jax.jit(weights.ess)


class Run(NamedTuple):
    """One run on the host.

    Attributes:
        particles: With leaves of shape (n, ...).
        log_weights: Shape (n,); None for the equally weighted draws of `infer`.
        log_evidence: NaN after a failure.
        log_evidence_stderr: Likewise.
        status: How it ended.
        stages: Those of `READINGS` that were collected, for the steps that were taken.
        derived: What `infer` gives with each particle, or None.
    """

    particles: PyTree
    log_weights: np.ndarray | None
    log_evidence: float
    log_evidence_stderr: float
    status: Status
    stages: dict[str, np.ndarray]
    derived: PyTree

    @property
    def ess(self) -> float:
        """The effective sample size of the weights, as a fraction."""
        return 1.0 if self.log_weights is None else float(_ess(self.log_weights))


def pooled_evidence(runs: list[Run]) -> tuple[float, float]:
    """Return the log of the mean Z of independent runs, and its standard error."""
    logs, stderrs = np.array([(run.log_evidence, run.log_evidence_stderr) for run in runs]).T
    peak = np.max(logs)
    if len(runs) == 1 or not np.isfinite(peak):
        return float(peak), float(stderrs[0]) if len(runs) == 1 else np.nan
    mean, spread = map(float, summarize_replicates(logs - peak, log=True))
    # The spread of a few runs can be tiny by chance, so their own errors set a floor.
    own = np.linalg.norm((np.exp(logs - peak - mean) * stderrs)[np.isfinite(logs)]) / len(runs)
    return float(peak + mean), float(np.fmax(spread, own))


def warn_if_tempered(name: str, result: Any, stacklevel: int) -> None:
    """Warn of a run that ended away from temperature 1, as on a schedule that leaves it out."""
    temperature = getattr(getattr(result, "state", None), "temperature", 1)
    if not is_traced(temperature) and not np.allclose(temperature, 1):
        warnings.warn(
            f"{name} ended at temperature {temperature}, so on the usual path it has neither the "
            "posterior nor its evidence. A schedule should end at 1.",
            stacklevel=stacklevel + 1,
        )


def as_runs(results: Any, name: str = "result") -> list[Run]:
    """Read a result of `infer` or of a sampler's `run`, a batch of them, or a list of either."""
    if type(results) in (list, tuple) and results:
        return [run for result in results for run in as_runs(result, name)]
    population = results.state if isinstance(results, Result) else results
    # A bare state does not say whether its run finished.
    if not (hasattr(population, "particles") and hasattr(results, "log_evidence")) or hasattr(
        results, "bookkeeping"
    ):
        raise TypeError(
            f"{name} must be a result of infer, or of run with smc, ais or diffusion_smc; or be a "
            f"list of such. Got a {type(results).__name__}."
        )
    if is_traced(results):
        raise TypeError(f"{name} is being traced. Return it from jit or vmap first.")
    trace = getattr(results, "trace", {})
    stderr = getattr(results, "log_evidence_stderr", None)
    parts = jax.device_get(
        (
            population.particles,
            getattr(population, "log_weights", None),
            (results.log_evidence, np.nan * results.status if stderr is None else stderr),
            (results.status, getattr(results, "num_steps_taken", None)),
            {field: trace[field] for field in READINGS if field in trace},
            getattr(results, "derived", None),
        )
    )
    return [
        _run(*jax.tree.map(lambda leaf, index=index: leaf[index], parts))
        for index in np.ndindex(np.shape(results.status))
    ]


def _run(
    particles: PyTree, log_weights: Any, evidence: Any, ending: Any, trace: Any, derived: PyTree
) -> Run:
    # In the rows after a run has stopped the info is NaN, which tells even if it was thinned.
    infos = [trace[field] for field in ("ess", "acceptance_rate") if field in trace]
    count = np.sum(~np.isnan(infos[0])) if infos else ending[1]
    stages = {
        field: trace[field][:count].mean(axis=tuple(range(1, trace[field].ndim)))
        for field in READINGS
        if field in trace
    }
    log_evidence, stderr = map(float, evidence)
    return Run(
        particles, log_weights, log_evidence, stderr, Status(int(ending[0])), stages, derived
    )
