"""The warnings of `infer`, about results that are sound but may not be what was wanted."""

import contextlib
import os
import warnings
from pathlib import Path

from probjax_ais.core.status import has_failed
from probjax_ais.inference.plan import Plan
from probjax_ais.inference.result import Inference

# A warning belongs to the first frame outside the package and its decorators.
_OURS = str(Path(__file__).parents[1]) + os.sep, contextlib.__file__.removesuffix(".py")


def warn_of_shortfalls(result: Inference, tolerance: float) -> None:
    """Say if the gradient went unused, or the tolerance was missed."""
    if isinstance(result.plan, Plan) and result.plan.lacks_gradient:
        warnings.warn(
            "The model has no usable gradient (it is NaN, or JAX cannot differentiate it), so "
            "infer moves by pcn, which is slower. Pass move=pcn() to choose that yourself.",
            skip_file_prefixes=_OURS,
        )
    if float(result.log_evidence_stderr) > tolerance:
        warnings.warn(
            f"The standard error of log Z is {result.log_evidence_stderr:.2g}, above "
            f"tolerance={tolerance:g}. The budget ran out, so raise max_evaluations; or, if "
            "log Z is too large for its precision, use float64.",
            skip_file_prefixes=_OURS,
        )


def warn_if_not_logged(result: Inference, lowest: float, num_terms: int) -> None:
    """A likelihood that was not logged has every term within 0 to 1, at all draws of the prior."""
    highest = result.loglikelihoods.max()
    if not has_failed(result.status) and num_terms and 0 <= lowest < float(highest) <= num_terms:
        warnings.warn(
            "loglikelihood was always between 0 and 1 a term, as a likelihood is before its log "
            "is taken. It must return the logarithm: use logpdf or logpmf.",
            skip_file_prefixes=_OURS,
        )
