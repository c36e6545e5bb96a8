"""From a point near a peak to a reference, with as few evaluations as will do."""

from functools import partial

import numpy as np

from probjax_ais.references.ascent import Evaluate
from probjax_ais.references.fitted import FittedReference
from probjax_ais.references.laplace.hierarchical import fit_conditional
from probjax_ais.references.laplace.newton import Local, average_over, settle
from probjax_ais.references.laplace.skewing import fit_autoregression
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
# Beyond this many, draws enough to show the curvature cost more than they gain.
_MAX_AVERAGED_SIZE = 512
# In nats. So small a change is not worth another step, and so small a divergence shows no gap.
_SLIGHT_PER_COORDINATE = 1e-3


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
    structure = find_structure(rng, evaluate, points, scales, merits)
    conditional = partial(fit_conditional, rng, evaluate, peak, scales, quantiles)
    is_small = size <= _MAX_REFITTED_SIZE
    if not is_small and structure.num_drivers and (found := conditional(structure)):
        return found

    plain, gaussian = None, _laplace(evaluate, peak, scales)
    if gaussian and is_small:
        plain = _plain(rng, evaluate, gaussian, 2 * size + 4, GOOD_DIVERGENCE)
    elif gaussian:
        num_steps = _MAX_AVERAGING_STEPS * (size <= _MAX_AVERAGED_SIZE)
        averaged = average_over(rng, evaluate, gaussian, num_steps)
        plain = _plain(rng, evaluate, averaged, 8 * size, np.inf)
    if size == 1 or (plain and not plain.is_rough):
        return plain
    found = conditional(structure) if is_small and structure.num_drivers else None
    if gaussian and not (found and found.divergence < 1):
        structure = drivers_given(rng, evaluate, gaussian, skews)
        found = (conditional(structure) if structure.num_drivers else None) or found
    if gaussian and not (is_small or found):
        found = _skewed(rng, evaluate, averaged)
    return min(filter(None, (plain, found)), key=lambda x: (x.is_rough, x.divergence), default=None)


def _laplace(evaluate: Evaluate, start: np.ndarray, scales: np.ndarray) -> Gaussian | None:
    dense, last_change = Structure.dense(len(start)), _SLIGHT_PER_COORDINATE * len(start)
    first = Local.of(dense, start, scales)
    local = settle(evaluate, dense, first, _MAX_NEWTON_STEPS, False, last_change)
    if not np.isfinite(local.log_mass):
        return None
    root = local.root[0]
    return Gaussian(local.point, root, np.linalg.inv(root), local.log_volume)


def _plain(
    rng: np.random.Generator, evaluate: Evaluate, gaussian: Gaussian, degrees: float, good: float
) -> Approximation:
    found = refitted(rng, evaluate, student_reference(gaussian, degrees), good)
    return found._replace(basin=Basin.of(gaussian))


def _skewed(rng: np.random.Generator, evaluate: Evaluate, gaussian: Gaussian) -> Approximation:
    size, fit = len(gaussian.mean), fit_autoregression(rng, evaluate, gaussian)
    found = refitted(rng, evaluate, FittedReference.blank(size)._replace(conditional=fit), np.inf)
    is_rough = found.is_rough and found.divergence > _SLIGHT_PER_COORDINATE * size
    return found._replace(is_rough=is_rough, basin=Basin.of(gaussian))
