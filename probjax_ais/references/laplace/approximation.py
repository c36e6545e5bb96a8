"""From a point near a peak to a reference, with as few evaluations as will do."""

from functools import partial

import numpy as np

from probjax_ais.references.ascent import Evaluate
from probjax_ais.references.laplace.hierarchical import fit_conditional
from probjax_ais.references.laplace.newton import Local, average_over, settle
from probjax_ais.references.laplace.structure import (
    Structure,
    drivers_given,
    find_structure,
    local_scales,
    outstanding,
)
from probjax_ais.references.laplace.weighing import (
    GOOD_DIVERGENCE,
    Approximation,
    Basin,
    refitted,
    student_reference,
)
from probjax_ais.references.student import Gaussian

_MAX_NEWTON_STEPS, _MAX_AVERAGING_STEPS = 25, 10
# Beyond this many coordinates, a few draws show less of the target than its curvature does.
_MAX_REFITTED_SIZE = 40


def approximate(
    rng: np.random.Generator, evaluate: Evaluate, peak: np.ndarray, quantiles: np.ndarray
) -> Approximation | None:
    """Fit a reference near `peak`. `quantiles`, shape (2, d), bound the bulk of the prior."""
    scales, skews = local_scales(rng, evaluate, peak, np.ptp(quantiles, axis=0) / 4)
    size, points = len(peak), [peak + scales * rng.standard_normal(len(peak))]
    merits = outstanding(skews)
    if size > _MAX_REFITTED_SIZE:
        # A scale that has all but vanished at the peak shows its effects in the prior's bulk.
        inner = np.clip(peak, *quantiles)
        widths, more = local_scales(rng, evaluate, inner, scales)
        points.append(inner + widths * rng.standard_normal(size))
        merits = np.maximum(merits, outstanding(more))
    structure = find_structure(evaluate, points, scales, merits)
    conditional = partial(fit_conditional, rng, evaluate, peak, scales, quantiles)
    is_small = size <= _MAX_REFITTED_SIZE
    if not is_small and structure.num_drivers and (found := conditional(structure)):
        return found

    plain, gaussian = None, _laplace(evaluate, peak, scales)
    if gaussian and is_small:
        plain = _plain(rng, evaluate, gaussian, 2 * size + 4, GOOD_DIVERGENCE)
    elif gaussian:
        averaged = average_over(rng, evaluate, gaussian, _MAX_AVERAGING_STEPS)
        plain = _plain(rng, evaluate, averaged, 8 * size, np.inf)
    if size == 1 or (plain and not plain.is_rough):
        return plain
    found = conditional(structure) if is_small and structure.num_drivers else None
    if gaussian and not (found and found.divergence < 1):
        structure = drivers_given(rng, evaluate, gaussian, skews)
        found = (conditional(structure) if structure.num_drivers else None) or found
    return min(filter(None, (plain, found)), key=lambda x: (x.is_rough, x.divergence), default=None)


def _laplace(evaluate: Evaluate, start: np.ndarray, scales: np.ndarray) -> Gaussian | None:
    dense = Structure.dense(len(start))
    local = settle(
        evaluate, dense, Local.of(dense, start, scales), _MAX_NEWTON_STEPS, allows_skew=False
    )
    if not np.isfinite(local.log_mass):
        return None
    root = local.root[0]
    return Gaussian(local.point, root, np.linalg.inv(root), local.log_volume)


def _plain(
    rng: np.random.Generator, evaluate: Evaluate, gaussian: Gaussian, degrees: float, good: float
) -> Approximation:
    basin = Basin(gaussian.mean, gaussian.root, np.arange(len(gaussian.mean)))
    return refitted(rng, evaluate, student_reference(gaussian, degrees), good)._replace(basin=basin)
