"""What `infer` returns."""

import dataclasses
import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from probjax_ais.core.pytrees import PyTree, pytree_dataclass
from probjax_ais.core.status import InferenceError, Status, blame, has_failed
from probjax_ais.densities.supports import Support
from probjax_ais.inference.importance.plan import ImportancePlan
from probjax_ais.inference.mistakes import flaw_of_draws
from probjax_ais.inference.paths import Origin
from probjax_ais.inference.plan import Plan
from probjax_ais.inference.tables import format_table, with_error

_ORIGINS = {
    Origin.PRIOR: "the prior",
    Origin.FITTED: "a fitted reference",
    Origin.OWN: "your reference",
}


class Traits(NamedTuple):
    """What `update` needs to know of the model.

    Attributes:
        supports: The declaration for each leaf that has entries.
        lacks_gradient: Whether the gradient is unusable.
        prior_draws: Where the runs start that look for a revived mode.
        prior_logdensities: The log prior there, by which it is recognised; None in old files.
        was_widened: Whether float32 gave way to float64; None in old files.
    """

    supports: tuple[Support | None, ...]
    lacks_gradient: jax.Array
    prior_draws: PyTree
    prior_logdensities: jax.Array | None
    was_widened: Any


@pytree_dataclass
class Inference:
    """A posterior and its evidence: a pytree of arrays that holds none of the model's data.

    Attributes:
        particles: Equally weighted draws in random order, with leaves of shape (num_draws, ...).
        loglikelihoods: Theirs, shape (num_draws,).
        log_evidence: The estimate of log Z, shape (). NaN after a failure; -inf if no draw
            had any likelihood.
        log_evidence_stderr: Its standard error, shape (); NaN unless the status is OK.
        unchecked_log_evidence: The last round's estimate, whatever the status. Average its
            exponential over replays, since leaving out the failed ones would be a bias.
        status: The `Status` code, shape ().
        plan: The frozen final round of `infer`; None from `update` and `map_problems`.
        num_evaluations: Of the likelihood or its gradient, pilots included: a float of shape ().
        num_effective_draws: How many independent draws the particles are worth, shape ().
        nan_share: The share of the prior's draws whose NaN counted as zero likelihood, shape ().
        offender: After a failure that one particle caused, that particle.
        search_reach: A mode that outweighs the others on less than this share of the prior may
            have been missed, shape (). It is 1 without a whole search, and None in old files.
        derived: What else a likelihood of `from_numpy` returned at each draw, or None.
        traits: Internal: what `update` needs to know of the model.
    """

    particles: PyTree
    loglikelihoods: jax.Array
    log_evidence: jax.Array
    log_evidence_stderr: jax.Array
    unchecked_log_evidence: jax.Array
    status: jax.Array
    plan: Plan | ImportancePlan | None
    num_evaluations: jax.Array
    num_effective_draws: jax.Array
    nan_share: jax.Array
    offender: PyTree
    traits: Traits
    search_reach: jax.Array | None = None
    derived: PyTree = None

    def summary(self, draws: PyTree = None, *, max_rows: int = 40) -> str:
        """Return the evidence, how it was found, and a table of up to `max_rows` parameters.

        `draws`, with leaves of shape (num_draws, ...), are shown in place of the particles. Given
        a model from `from_numpyro` or `from_numpy`, it shows that model's parameters.
        """
        if np.ndim(self.status):
            raise ValueError(
                f"This is a batch of results, of shape {np.shape(self.status)}. Take one with "
                "jax.tree.map(lambda leaf: leaf[index], results)."
            )
        status, plan = Status(int(self.status)), self.plan
        if status != Status.OK:
            return f"{status.name}. {status.message}"
        lines = [
            f"log Z = {with_error(self.log_evidence, self.log_evidence_stderr)}",
            f"{len(self.loglikelihoods):,} draws, worth {self.num_effective_draws:,.0f}",
            f"{_method(plan)}{self.num_evaluations:,.0f} evaluations in all",
        ]
        if self.search_reach is not None:
            lines.append(_reach(self.search_reach))
        if self.traits.was_widened:
            lines.append("float32 was too coarse for this model, so all of this is in float64")
        if self.traits.lacks_gradient and not isinstance(plan, ImportancePlan):
            lines.append("The model has no usable gradient, so any moves were pcn")
        if self.nan_share:
            lines.append(f"NaN counted as zero likelihood on {self.nan_share:.2%} of the prior")
        if hasattr(draws, "constrain"):
            draws = draws.constrain(self.particles)
        table = _parameter_table(self.particles if draws is None else draws, max_rows)
        return "\n".join([*lines, "", table])

    def without_plan(self) -> "Inference":
        """Return the result without its plan, which can be larger than the draws."""
        return dataclasses.replace(self, plan=None)

    def __repr__(self) -> str:
        is_known = isinstance(self.status, np.ndarray | np.generic | jax.Array)
        if not is_known or isinstance(self.status, jax.core.Tracer) or np.ndim(self.status):
            return f"Inference(log_evidence={self.log_evidence!r}, status={self.status!r})"
        return (
            f"Inference(log_evidence={with_error(self.log_evidence, self.log_evidence_stderr)}, "
            f"status={Status(int(self.status)).name}, "
            f"num_effective_draws={self.num_effective_draws:.0f})"
        )


def raise_failure(result: Inference, constrain: Callable[[PyTree], PyTree] = lambda x: x) -> None:
    """Raise `InferenceError` if the status is known, and is not OK."""
    if has_failed(result.status):
        flaw = flaw_of_draws("sample_prior(key)", result.traits.prior_draws)
        culprit = blame(result.status, constrain(result.offender))
        raise InferenceError(result, f"{culprit} {flaw}".strip())


def _method(plan: Plan | ImportancePlan | None) -> str:
    if plan is None:
        return ""
    method = f"AIS in {plan.num_steps} steps" if int(plan.num_steps) else "importance sampling"
    return f"{int(plan.num_runs):,} runs of {method} from {_ORIGINS[Origin(int(plan.origin))]}; "


def _reach(share: jax.Array) -> str:
    if share == 1:
        return "Any mode that the runs did not visit may have been missed"
    return f"A mode that dominates less than {share:.1g} of the prior may have been missed"


def _parameter_table(particles: PyTree, max_rows: int) -> str:
    leaves = jax.tree.leaves_with_path(jax.device_get(particles))
    coordinates = (
        (jax.tree_util.keystr(path, simple=True, separator=".") or "x", index, leaf)
        for path, leaf in leaves
        for index in np.ndindex(leaf.shape[1:])
    )
    rows = [["", "mean", "sd", "5%", "50%", "95%"]]
    for name, index, leaf in itertools.islice(coordinates, max_rows):
        values = leaf[:, *index].astype(float)
        numbers = [values.mean(), values.std(), *np.quantile(values, [0.05, 0.5, 0.95])]
        # Enough digits to show the spread, however far from zero it lies.
        ratio = abs(numbers[0]) / numbers[1] if numbers[1] else 1
        digits = 3 + min(int(math.log10(max(ratio, 1))), 9)
        cells = [f"{x:.{3 if column == 1 else digits}g}" for column, x in enumerate(numbers)]
        rows.append([name + (str(list(index)) if index else ""), *cells])
    num_left = sum(math.prod(leaf.shape[1:]) for _, leaf in leaves) - (len(rows) - 1)
    return format_table(rows) + (f"\n... and {num_left:,} more" if num_left else "")
