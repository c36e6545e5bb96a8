"""Choosing a reference for a pool: from simple candidates to rich ones, until one fits well."""

from functools import partial
from typing import Any, NamedTuple

import jax

from probjax_ais._jax import control
from probjax_ais._jax.arrays import (
    as_float,
    xp,
)
from probjax_ais._jax.control import select
from probjax_ais.references import mixture as mixtures
from probjax_ais.references.coupling import fit_coupling
from probjax_ais.references.fitted import FittedReference
from probjax_ais.references.hierarchy import (
    fit_basis,
    fit_hierarchy,
    guess_drivers,
)
from probjax_ais.references.marginals import FEW_PARTS, MANY_PARTS, fit_marginals
from probjax_ais.references.mixture import Mixture
from probjax_ais.references.pool import Pool
from probjax_ais.references.student import EXACT_MISFIT
from probjax_ais.references.warp import Warp

# With less variance in its log weights than this, a reference is not worth improving.
_GOOD_MISFIT = 0.2
_MIN_GAIN, _MIN_RELATIVE_GAIN = 0.05, 0.15
_MAX_MISFIT_RATIO = 0.7
# A hierarchy that leaves more of the scores unexplained is not worth a fit.
_MAX_SCORE_MISFIT = 0.3
# For each coordinate: the misfit at which marginals of many parts are tried, and the cross-entropy
# that they must gain, since they gain a little by fitting the pool's noise.
_POOR_MISFIT, _MIN_FINE_GAIN = 0.3, 0.2
_STEPS_AFTER_SPLIT = 2
_MAX_FRUITLESS_SPLITS = 2


class Fit(NamedTuple):
    """A reference, and how it fares on a pool: see `Pool.loss` and `Pool.misfit`."""

    reference: Any
    loss: jax.Array
    misfit: jax.Array

    @classmethod
    def of(cls, reference: Any, pool: Pool, logdensities: jax.Array) -> "Fit":
        """Judge a reference whose log densities at the pool's points are known."""
        ones = xp.ones_like(logdensities)
        loss = xp.nan_to_num(pool.loss(logdensities, ones), nan=xp.inf, posinf=xp.inf)
        return cls(reference, loss, pool.misfit(logdensities, ones))

    def beats(self, other: "Fit") -> jax.Array:
        """Whether this is clearly the better fit."""
        margin = _MIN_GAIN + _MIN_RELATIVE_GAIN * xp.minimum(self.misfit, other.misfit)
        return self.loss + margin < other.loss

    def replaces(self, old: "Fit") -> jax.Array:
        """Whether this beats a fit to another pool, by more than having seen this one explains."""
        is_smoother = (self.misfit < _MAX_MISFIT_RATIO * old.misfit) | (old.misfit < 1)
        return self.beats(old) & is_smoother


def fit_reference(pool: Pool) -> Fit:
    """Try ever richer references until one is good, and return the best."""
    blank = FittedReference.blank(len(pool.columns))
    if blank.hierarchy is None:
        return _fit_density(pool, blank)
    drivers, rates = guess_drivers(pool)

    def with_hierarchy(reference: FittedReference, shares_driver: jax.Array) -> FittedReference:
        basis, guess = reference.basis, (drivers, rates)
        if basis is not None:
            basis, guess = control.when(
                shares_driver, lambda _: fit_basis(pool, drivers, rates), (basis, guess)
            )
        hierarchy = fit_hierarchy(_straightened(basis, pool), *guess)
        return reference._replace(basis=basis, hierarchy=hierarchy)

    def attempt(carry: tuple[jax.Array, Fit]) -> tuple[jax.Array, Fit]:
        """Attempt 0 has a driver for all, 1 a driver for each, and 2 no hierarchy."""
        index, best = carry
        warped = control.when(index < 2, partial(with_hierarchy, shares_driver=index == 0), blank)
        inner = _straightened(warped.hierarchy, _straightened(warped.basis, pool))
        is_hopeful = (index == 2) | (_score_misfit(inner, warped) < _MAX_SCORE_MISFIT)
        new = control.when(is_hopeful, lambda _: _fit_density(inner, warped), _no_fit(blank))
        new = new._replace(loss=new.loss + xp.mean(inner.logdensities - pool.logdensities))
        # The pool seldom shows the depth of a neck, which only a hierarchy would reach.
        is_better = xp.where(index == 2, new.beats(best), new.loss < best.loss)
        return index + 1, select(is_better, new, best)

    first = xp.where(xp.any(rates != 0), int(blank.basis is None), 2).astype(xp.int32)
    return control.while_loop(
        lambda carry: (carry[0] <= 2) & (carry[1].misfit > _GOOD_MISFIT),
        attempt,
        (first, _no_fit(blank)),
    )[1]


def _no_fit(blank: FittedReference) -> Fit:
    return Fit(blank, as_float(xp.inf), as_float(xp.inf))


def _score_misfit(inner: Pool, warped: FittedReference) -> jax.Array:
    """Return how far the scores of the driven coordinates are from a standard normal's."""
    assert warped.hierarchy is not None
    errors = xp.mean(xp.minimum((inner.scores + inner.columns) ** 2, 1), axis=1)
    return xp.mean(errors, where=warped.hierarchy.rates[:, 0] != 0)


def _fit_density(pool: Pool, blank: FittedReference) -> Fit:
    """Fit the coupling and the mixture or marginals of `blank`."""
    # The scale of a hierarchy has long tails, which a t law in all the coordinates would lack.
    is_scale, has_hierarchy = xp.zeros((len(pool.columns), 1), bool), xp.array(False)
    if blank.hierarchy is not None:
        is_scale, has_hierarchy = blank.hierarchy.is_driver, blank.hierarchy.is_active

    def try_marginals(field: str, num_parts: int, best: Fit) -> Fit:
        coupling = best.reference.coupling
        inner = _straightened(coupling, pool)
        marginals = fit_marginals(inner, num_parts, is_scale)
        values = marginals.evaluate(inner.columns)[0] + pool.logdensities - inner.logdensities
        fields: dict[str, Any] = {"coupling": coupling, field: marginals}
        return Fit.of(blank._replace(**fields), pool, values)

    def try_mixtures(best: Fit) -> Fit:
        if blank.mixture is None:
            return _no_fit(blank)
        room = len(blank.mixture.log_shares) - has_hierarchy.astype(xp.int32)
        fit = _fit_mixtures(pool, _no_fit(blank), xp.where(best.misfit > _GOOD_MISFIT, room, 0))
        return control.when(has_hierarchy & (fit.misfit > EXACT_MISFIT), lengthen_tails, fit)

    def lengthen_tails(fit: Fit) -> Fit:
        mixture = fit.reference.mixture.with_wide_part(is_scale)
        return fit._replace(reference=fit.reference._replace(mixture=mixture))

    def attempt(index: jax.Array, best: Fit) -> Fit:
        is_wanted, is_mixture = best.misfit > _GOOD_MISFIT, index == has_hierarchy
        new = control.when(is_mixture, try_mixtures, best)
        new = control.when(
            is_wanted & ~is_mixture, partial(try_marginals, "marginals", FEW_PARTS), new
        )
        return select(new.beats(best) | (new.misfit < EXACT_MISFIT), new, best)

    best = control.fori_loop(0, 2, attempt, _no_fit(blank))
    is_poor = blank.fine_marginals is not None and best.misfit > _POOR_MISFIT * len(pool.columns)
    new = control.when(is_poor, partial(try_marginals, "fine_marginals", MANY_PARTS), best)
    gain = (best.loss - best.misfit) - (new.loss - new.misfit)
    return select(new.beats(best) & (gain > _MIN_FINE_GAIN * len(pool.columns)), new, best)


class _Search(NamedTuple):
    attempt: jax.Array
    last_gain: jax.Array  # The attempt that gave `best`.
    best: Fit
    memberships: jax.Array
    logdensities: jax.Array  # Of the last attempt.


def _fit_mixtures(pool: Pool, nothing: Fit, last_attempt: jax.Array) -> Fit:
    """Attempt 0 is one t law, 1 adds a coupling, and each later one adds a part."""
    blank = nothing.reference
    room = len(blank.mixture.log_shares)
    # In many dimensions even a good fit has a large misfit, and parts cost more to fit.
    poor_misfit = max(1, len(pool.columns) / 8)

    def is_open(search: _Search) -> jax.Array:
        hopeful = search.attempt - xp.maximum(search.last_gain, 1) <= _MAX_FRUITLESS_SPLITS
        misfit = search.best.misfit
        return (search.attempt <= last_attempt) & (
            misfit > xp.where(hopeful, _GOOD_MISFIT, poor_misfit)
        )

    def attempt(search: _Search) -> _Search:
        index, last_gain, best, memberships, logdensities = search
        coupling = control.cond(index == 1, fit_coupling, lambda _: best.reference.coupling, pool)
        inner = _straightened(coupling, pool)
        log_volume = inner.logdensities - pool.logdensities
        num_parts = xp.maximum(index, 1)
        memberships = control.cond(
            index > 1,
            lambda: mixtures.split(inner, logdensities + log_volume, memberships, index - 1),
            lambda: memberships,
        )

        def improve(_: int, fitted: tuple[Mixture, jax.Array, jax.Array]) -> Any:
            return mixtures.fit_parts(inner, fitted[2], num_parts, fitted[0])

        is_repeat = (index == 1) & ~coupling.is_active
        num_steps = xp.where(index > 1, _STEPS_AFTER_SPLIT, ~is_repeat)
        first = blank.mixture, logdensities, memberships
        mixture, values, memberships = control.fori_loop(0, num_steps, improve, first)
        values = values - log_volume
        new = Fit.of(blank._replace(coupling=coupling, mixture=mixture), pool, values)
        # A coupling can also half explain several modes, and would then warp each of them.
        is_warped = (index == 1) & (new.misfit > best.misfit / 2)
        gains = new.beats(best) & ~is_repeat & ~is_warped
        values = xp.where((index == 1) & ~gains, logdensities, values)
        last_gain, best = select(gains, (index, new), (last_gain, best))
        return _Search(index + 1, last_gain, best, memberships, values)

    zero, ones = xp.int32(0), xp.ones_like(pool.logdensities)
    first = _Search(zero, zero, nothing, (xp.arange(room) == 0)[:, None] * ones, ones)
    return control.while_loop(is_open, attempt, first).best


def _straightened(warp: Warp | None, pool: Pool) -> Pool:
    return pool if warp is None else control.when(warp.is_active, warp.straighten, pool)
