"""The reference that `infer` fits: the best of a mixture and of marginals, after a coupling."""

from typing import Any, NamedTuple

import jax

from probjax_ais._jax import control
from probjax_ais._jax.arrays import (
    as_float,
    xp,
)
from probjax_ais._jax.control import select
from probjax_ais.population.noise import Noise
from probjax_ais.references import mixture as mixtures
from probjax_ais.references.coupling import Coupling, fit_coupling
from probjax_ais.references.marginals import Marginals, fit_marginals
from probjax_ais.references.mixture import Mixture
from probjax_ais.references.pool import Pool

# Beyond this many coordinates, no (d, d) matrix is formed.
MAX_DENSE_SIZE = 2048
# With less variance in its log weights than this, a reference is not worth improving.
_GOOD_MISFIT = 0.2
_MIN_GAIN, _MIN_RELATIVE_GAIN = 0.05, 0.15
_MAX_MISFIT_RATIO = 0.7
_STEPS_AFTER_SPLIT = 2
_MAX_FRUITLESS_SPLITS = 2


class FittedReference(NamedTuple):
    """A normalised density on (d, n) matrices: `mixture` if it has parts, else `marginals`."""

    coupling: Coupling
    mixture: Mixture | None
    marginals: Marginals

    @classmethod
    def blank(cls, size: int) -> "FittedReference":
        """Return a reference to be overwritten."""
        room = max(1, min(8, 512 // size))
        mixture = Mixture.blank(size, room) if size <= MAX_DENSE_SIZE else None
        return cls(Coupling.identity(size), mixture, Marginals.blank(size))

    def evaluate(self, columns: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Return the log density (n,) and its gradient (d, n)."""
        coupling, zeros = self.coupling, xp.zeros_like(columns[0])
        is_active = coupling.is_active
        inner, log_volume = control.cond(is_active, coupling.undo, lambda x: (x, zeros), columns)
        values, gradients = self._call("evaluate", inner)
        gradients = control.cond(
            is_active, coupling.outer_scores, lambda _, g: g, columns, gradients
        )
        return values - log_volume, gradients

    def draw(self, noise: Noise) -> jax.Array:
        """Return independent draws, shape (d, n)."""
        inner = self._call("draw", noise)
        return control.cond(self.coupling.is_active, self.coupling.apply, lambda x: x, inner)

    def _call(self, method: str, argument: Any) -> Any:
        if self.mixture is None:
            return getattr(self.marginals, method)(argument)
        branches = getattr(self.mixture, method), getattr(self.marginals, method)
        return control.cond(self.mixture.num_parts > 0, *branches, argument)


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
    best = Fit(blank, *(as_float(xp.inf),) * 2)
    if blank.mixture is not None:
        best = _fit_mixtures(pool, best)

    def try_marginals(best: Fit) -> Fit:
        coupling = best.reference.coupling
        inner = _straightened(coupling, pool)
        marginals = fit_marginals(inner)
        values = marginals.evaluate(inner.columns)[0] + pool.logdensities - inner.logdensities
        new = Fit.of(blank._replace(coupling=coupling, marginals=marginals), pool, values)
        return select(new.beats(best), new, best)

    return control.cond(best.misfit > _GOOD_MISFIT, try_marginals, lambda best: best, best)


class _Search(NamedTuple):
    attempt: jax.Array
    last_gain: jax.Array  # The attempt that gave `best`.
    best: Fit
    memberships: jax.Array
    logdensities: jax.Array  # Of the last attempt.


def _fit_mixtures(pool: Pool, nothing: Fit) -> Fit:
    """Attempt 0 is one t law, 1 adds a coupling, and each later one adds a part."""
    blank = nothing.reference
    room = len(blank.mixture.log_shares)
    # In many dimensions even a good fit has a large misfit, and parts cost more to fit.
    poor_misfit = max(1, len(pool.columns) / 8)

    def is_open(search: _Search) -> jax.Array:
        hopeful = search.attempt - xp.maximum(search.last_gain, 1) <= _MAX_FRUITLESS_SPLITS
        misfit = search.best.misfit
        return (search.attempt <= room) & (misfit > xp.where(hopeful, _GOOD_MISFIT, poor_misfit))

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


def _straightened(coupling: Coupling, pool: Pool) -> Pool:
    return control.when(coupling.is_active, coupling.straighten, pool)
