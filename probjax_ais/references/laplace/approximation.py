"""From a point near a peak to a reference, with as few evaluations as will do."""

from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

from probjax_ais._jax.arrays import as_float, set_at
from probjax_ais.population import weights
from probjax_ais.population.noise import Noise
from probjax_ais.references.ascent import Evaluate
from probjax_ais.references.fitted import FittedReference, pruned
from probjax_ais.references.fitting import fit_reference
from probjax_ais.references.laplace import nested, polishing
from probjax_ais.references.laplace.newton import Local, average_over, settle
from probjax_ais.references.laplace.structure import (
    Structure,
    drivers_given,
    find_structure,
    local_scales,
    outstanding,
)
from probjax_ais.references.pool import Pool
from probjax_ais.references.student import Gaussian, Student

_MAX_NEWTON_STEPS, _MAX_AVERAGING_STEPS = 25, 10
_MAX_REFITS, _NUM_DRAWS, _MIN_DISTINCT = 2, 512, 32
# The globals are first drawn from t laws, this share of them from one for each driver's tails.
_DEGREES_OF_GLOBALS, _SPARE_SHARE = 8, 0.6
# The least and the most that each of those keeps.
_TAIL_SHARES = 0.03, 0.25
# The locals are polished a little beyond where the globals are drawn.
_SPREAD = 1.2
# In nats: a reference that diverges less than this from the target needs no more work.
_GOOD_DIVERGENCE = 0.15
# Beyond this many coordinates, so few draws show less of the target than its curvature does.
_MAX_REFITTED_SIZE = 40


class Basin(NamedTuple):
    """The positions `centre + root @ z`. Only these `rows` vary, and any globals stay fixed."""

    centre: np.ndarray
    root: np.ndarray
    rows: np.ndarray


class Approximation(NamedTuple):
    """A reference, and its divergence from the target as its own draws show it.

    If it `is_rough`, the target may have mass where those draws never go. `pool` holds
    weighted draws, resampled. `basin` is the linear map of Laplace's method.
    """

    reference: FittedReference
    divergence: float
    is_rough: bool
    pool: Pool | None = None
    basin: Basin | None = None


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
    conditional = partial(_conditional, rng, evaluate, peak, scales, quantiles)
    is_small = size <= _MAX_REFITTED_SIZE
    if not is_small and structure.num_drivers and (found := conditional(structure)):
        return found

    plain, gaussian = None, _laplace(evaluate, peak, scales)
    if gaussian and is_small:
        plain = _plain(rng, evaluate, gaussian, 2 * size + 4, _GOOD_DIVERGENCE)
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
    return _refitted(rng, evaluate, _student(gaussian, degrees), good)._replace(basin=basin)


def _conditional(
    rng: np.random.Generator,
    evaluate: Evaluate,
    peak: np.ndarray,
    scales: np.ndarray,
    quantiles: np.ndarray,
    structure: Structure,
) -> Approximation | None:
    # The peak of a hierarchy may lie far down the neck of a funnel.
    size, start, drivers = len(peak), peak.copy(), structure.global_rows[: structure.num_drivers]
    start[drivers] = np.clip(peak, *quantiles)[drivers]
    if np.any(start != peak):
        scales = local_scales(rng, evaluate, start, scales)[0]
    marginal = nested.Marginal(evaluate, structure, Local.of(structure, start, scales))
    frame = nested.fit_globals(marginal, scales) if marginal.best.change < 1 else None
    if (fit := frame and nested.fit_locals(marginal, frame)) is None:
        return None
    fit = polishing.polish(rng, evaluate, size, fit, partial(polishing.rough_globals, rng, fit))

    def of_globals(u: jax.Array) -> Pool:
        return polishing.probe(rng, evaluate, size, fit, u).marginal

    def draw_globals(count: int) -> jax.Array:
        return _SPREAD * inner.draw(Noise.of(_key(rng), count))

    # The marginal shows which tails matter, and a better fit there shows more of the marginal.
    inner = _first_marginal(len(structure.global_rows), structure.num_drivers)
    inner = _refitted_marginal(rng, of_globals, inner, 1)
    fit = polishing.polish(rng, evaluate, size, fit, draw_globals)
    inner = pruned(_refitted_marginal(rng, of_globals, inner, _MAX_REFITS))
    reference = FittedReference.blank(size)._replace(conditional=fit._replace(marginal=inner))
    is_rough = polishing.misses_mass(rng, marginal, fit)
    rows, root = np.delete(np.arange(size), structure.global_rows), fit.linear_root(size)
    basin = Basin(marginal.best.point, root[:, len(structure.global_rows) :], rows)
    found = _refitted(rng, evaluate, reference, np.inf)
    return found._replace(is_rough=is_rough, basin=basin)


def _first_marginal(size: int, num_drivers: int) -> FittedReference:
    """Return a t law for the standardised globals, with a spare one for each driver's tails."""
    spares = FittedReference.blank(size).modes
    assert spares is not None
    for index in range(num_drivers):
        widths = np.where(np.arange(size) == index, polishing.TAIL_WIDTH, 1.1)
        wide = Gaussian(0 * widths, np.diag(widths), np.diag(1 / widths), np.log(widths).sum())
        part = Student.like(jax.tree.map(as_float, wide), _DEGREES_OF_GLOBALS)
        spares = spares.with_part(part, as_float(_SPARE_SHARE / num_drivers))
    return _student(Gaussian.standard(size), _DEGREES_OF_GLOBALS + size)._replace(modes=spares)


def _refitted_marginal(
    rng: np.random.Generator, evaluate: Evaluate, old: FittedReference, num_refits: int
) -> FittedReference:
    """Refit the marginal, and give each spare law a share that suits the mass in its tails."""
    pool, spares = _refitted(rng, evaluate, old, 0, num_refits - 1).pool, old.modes
    assert pool is not None and spares is not None
    tails = np.mean(np.abs(pool.columns[: spares.num_parts]) > 3, axis=1)
    shares = np.clip(4 * tails, *_TAIL_SHARES)
    shares *= min(_SPARE_SHARE / shares.sum(), 1)
    log_shares = set_at(spares.log_shares, slice(spares.num_parts), np.log(shares))
    return fit_reference(pool).reference._replace(modes=spares._replace(log_shares=log_shares))


def _student(gaussian: Gaussian, degrees: float) -> FittedReference:
    blank = FittedReference.blank(len(gaussian.mean))
    assert blank.mixture is not None
    part = Student.like(jax.tree.map(as_float, gaussian), degrees)
    return blank._replace(mixture=blank.mixture.with_part(part, as_float(1)))


def _refitted(
    rng: np.random.Generator,
    evaluate: Evaluate,
    reference: FittedReference,
    good: float,
    num_refits: int = _MAX_REFITS,
) -> Approximation:
    """Fit richer references to the weighted draws of all before, until the divergence is `good`."""
    tried, drawn, spares = list[Approximation](), list[Pool](), reference.modes
    while True:
        points, divergence = _weigh(rng, evaluate, reference)
        tried.append(Approximation(reference, divergence, divergence > 2 * _GOOD_DIVERGENCE))
        drawn.append(points)
        points = jax.tree.map(lambda *x: np.concatenate(x, axis=-1), *drawn)
        mixed = weights.log_sum(np.stack([x.reference.evaluate(points.columns)[0] for x in tried]))
        log_weights = _finite(points.logdensities - mixed[0])
        # Clipped, the few heaviest cannot fill the pool with their copies.
        clipped = np.minimum(log_weights, np.sort(log_weights)[-_MIN_DISTINCT])
        pool = points.blend(_key(rng), points, clipped, as_float(1))
        if len(tried) > num_refits or not good < divergence < np.inf:
            # Chance flatters a reference whose tails are too light.
            best = min(tried[::-1], key=lambda x: x.divergence / (1.5 if x is tried[-1] else 1))
            return best._replace(pool=pool)
        reference = fit_reference(pool).reference._replace(modes=spares)


def _finite(log_weights: Any) -> Any:
    return np.where(np.isfinite(log_weights), log_weights, -np.inf)


def _weigh(
    rng: np.random.Generator, evaluate: Evaluate, reference: FittedReference
) -> tuple[Pool, float]:
    """Return draws of the reference, and the divergence of the target from it."""
    columns = reference.draw(Noise.of(_key(rng), _NUM_DRAWS))
    points = jax.tree.map(as_float, evaluate(columns))
    log_weights = _finite(points.logdensities - reference.evaluate(columns)[0])
    logs = log_weights - weights.log_sum(log_weights)
    divergence = np.sum(np.exp(logs) * logs, where=np.isfinite(logs)) + np.log(_NUM_DRAWS)
    return points, divergence if np.isfinite(logs).any() else np.inf


def _key(rng: np.random.Generator) -> Any:
    return rng.integers(2**32, size=2, dtype=np.uint32)
