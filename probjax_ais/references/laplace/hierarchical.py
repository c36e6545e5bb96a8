"""Fitting a whole `Conditional`: its locals, and the marginal of its globals, in turn."""

from functools import partial

import jax
import numpy as np

from probjax_ais._jax.arrays import as_float, set_at
from probjax_ais.population.noise import Noise
from probjax_ais.references.ascent import Evaluate
from probjax_ais.references.fitted import FittedReference, pruned
from probjax_ais.references.fitting import fit_reference
from probjax_ais.references.laplace import nested, polishing
from probjax_ais.references.laplace.newton import Local
from probjax_ais.references.laplace.structure import (
    Structure,
    local_scales,
)
from probjax_ais.references.laplace.weighing import (
    MAX_REFITS,
    Approximation,
    Basin,
    key_from,
    refitted,
    student_reference,
)
from probjax_ais.references.pool import Pool
from probjax_ais.references.student import Gaussian, Student

# The globals are first drawn from t laws, this share of them from one for each driver's tails.
_DEGREES_OF_GLOBALS, _SPARE_SHARE = 8, 0.6
# The least and the most that each of those keeps.
_TAIL_SHARES = 0.03, 0.25
# The locals are polished a little beyond where the globals are drawn.
_SPREAD = 1.2


def fit_conditional(
    rng: np.random.Generator,
    evaluate: Evaluate,
    peak: np.ndarray,
    scales: np.ndarray,
    quantiles: np.ndarray,
    structure: Structure,
) -> Approximation | None:
    """Return a conditional reference with this `structure`, unless Newton's method fails."""
    # The peak of a hierarchy may lie far down the neck of a funnel.
    size, start, drivers = len(peak), peak.copy(), structure.global_rows[: structure.num_drivers]
    start[drivers] = np.clip(peak, *quantiles)[drivers]
    if np.any(start != peak):
        scales = local_scales(rng, evaluate, start, scales)[0]
    marginal = nested.Marginal(evaluate, structure, Local.of(structure, start, scales))
    frame = nested.fit_globals(marginal, scales) if marginal.best.change < 1 else None
    if (first := frame and nested.fit_locals(marginal, frame)) is None:
        return None
    fit = polishing.polish(rng, evaluate, size, first, partial(polishing.rough_globals, rng, first))

    def of_globals(u: jax.Array) -> Pool:
        return polishing.probe(rng, evaluate, size, fit, u).marginal

    def draw_globals(count: int) -> jax.Array:
        return _SPREAD * inner.draw(Noise.of(key_from(rng), count))

    # The marginal shows which tails matter, and a better fit there shows more of the marginal.
    inner = _first_marginal(len(structure.global_rows), structure.num_drivers)
    inner = _refitted_marginal(rng, of_globals, inner, 1)
    fit = polishing.polish(rng, evaluate, size, fit, draw_globals)
    inner = pruned(_refitted_marginal(rng, of_globals, inner, MAX_REFITS))
    reference = FittedReference.blank(size)._replace(conditional=fit._replace(marginal=inner))
    is_rough = polishing.misses_mass(rng, marginal, fit)
    rows, root = np.delete(np.arange(size), structure.global_rows), fit.linear_root(size)
    basin = Basin(marginal.best.point, root[:, len(structure.global_rows) :], rows)
    found = refitted(rng, evaluate, reference, np.inf)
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
    return student_reference(Gaussian.standard(size), _DEGREES_OF_GLOBALS + size)._replace(
        modes=spares
    )


def _refitted_marginal(
    rng: np.random.Generator, evaluate: Evaluate, old: FittedReference, num_refits: int
) -> FittedReference:
    """Refit the marginal, and give each spare law a share that suits the mass in its tails."""
    pool, spares = refitted(rng, evaluate, old, 0, num_refits - 1).pool, old.modes
    assert pool is not None and spares is not None
    tails = np.mean(np.abs(pool.columns[: spares.num_parts]) > 3, axis=1)
    shares = np.clip(4 * tails, *_TAIL_SHARES)
    shares *= min(_SPARE_SHARE / shares.sum(), 1)
    log_shares = set_at(spares.log_shares, slice(spares.num_parts), np.log(shares))
    return fit_reference(pool).reference._replace(modes=spares._replace(log_shares=log_shares))
