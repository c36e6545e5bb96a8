"""Improving and testing a `Conditional` by the scores at its own draws."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from probjax_ais._jax.arrays import add_at, as_float
from probjax_ais.references.ascent import Evaluate
from probjax_ais.references.conditional import Conditional, transformed
from probjax_ais.references.laplace.nested import Marginal
from probjax_ais.references.pool import Pool

_MIN_STEPS, _MAX_STEPS, _RIDGE, _MAX_SKEW = 3, 10, 1.0, 0.7
# With fewer, a regression adds as much noise in the tails as it takes away.
_MIN_PAIRS, _PAIRS_PER_FEATURE, _MAX_PAIRS = 128, 10, 2048
# In standard deviations of a driver, as Newton's method finds them: how widely its tails are drawn.
TAIL_WIDTH = 4.0
# In nats: a tail this far down has no mass to speak of, and draws that fit worse miss it.
_NEGLIGIBLE_DEPTH, _MAX_MISFIT, _NUM_TESTS = 5.0, 10.0, 3


class Probe(NamedTuple):
    """What two opposite draws of the locals show at each of n values of the globals.

    Attributes:
        marginal: A lower estimate of the log density of those values, and its scores.
        mean_steps: Newton's step for the locals' mean, shape (m * b, n).
        stretch_steps: Likewise for the log stretches, along each set of axes by itself.
        skew_steps: Likewise for the skews, shape (m, b, n).
        misfits: Half the square of the error in the standardised scores, shape (n,).
    """

    marginal: Pool
    mean_steps: np.ndarray
    stretch_steps: list[np.ndarray]
    skew_steps: np.ndarray
    misfits: np.ndarray


def probe(
    rng: np.random.Generator, evaluate: Evaluate, size: int, fit: Conditional, u: np.ndarray
) -> Probe:
    """Compare the target with `fit`, which has no marginal yet, at standardised globals `u`."""
    count, is_used, u = u.shape[1], (fit.rows < size)[:, None], np.asarray(as_float(u))
    z = as_float(rng.standard_normal((len(fit.means), count))) * is_used[len(u) :]
    z = z.reshape(*fit.root.shape[:2], count)
    columns = fit.place(np.hstack([u, u]), np.concatenate([z, -z], axis=-1), size)
    points, (values, scores) = evaluate(columns), fit.evaluate(columns)
    residuals = (points.scores - scores)[np.minimum(fit.rows, size - 1)] * is_used
    forth, back = np.split(residuals / 2, 2, axis=1)
    of_globals, of_locals = np.split(forth + back, [len(u)])
    widths, drifts = fit.widths(u)
    in_u = fit.frame.root.T @ of_globals + fit.through_features(u, fit.means.T @ of_locals)
    in_u[: len(drifts)] += np.sum(drifts * (widths * fit.pivots * of_locals), axis=1)
    logdensities = np.mean((points.logdensities - values).reshape(2, count), axis=0)

    layers = list(zip(np.exp(fit.log_stretches(u)), [fit.root, *fit.turns], strict=True))
    outputs, stretch_steps, squares = [], [], z * z - 1
    for stretch, axes in layers[::-1]:
        outputs.append(stretch * z)
        z = transformed(axes, outputs[-1])
    even, odd = ((widths * x).reshape(z.shape) for x in (of_locals, (forth - back)[len(u) :]))
    for (stretch, axes), output in zip(layers, outputs[::-1], strict=True):
        even, odd = transformed(axes.mT, even), transformed(axes.mT, odd)
        stretch_steps.append(np.clip(odd * output / 2, -1, 1).reshape(-1, count))
        even, odd = stretch * even, stretch * odd
    return Probe(
        Pool(u, np.where(np.isfinite(logdensities), logdensities, -np.inf), in_u),
        widths * fit.stretched(u, even).reshape(-1, count),
        stretch_steps,
        even * squares,
        np.sum(even**2 + odd**2, axis=(0, 1)) / 2,
    )


def polish(
    rng: np.random.Generator,
    evaluate: Evaluate,
    size: int,
    fit: Conditional,
    draw_globals: Callable[[int], Any],
) -> Conditional:
    """Regress Newton's steps on the features, until the misfit stops falling."""
    count = int(np.clip(_PAIRS_PER_FEATURE * fit.means.shape[1], _MIN_PAIRS, _MAX_PAIRS))
    before, last = fit, np.inf
    for index in range(_MAX_STEPS):
        u = draw_globals(count)
        found, layer = probe(rng, evaluate, size, fit, u), index % len(fit.slopes)
        is_sound = np.isfinite(found.marginal.logdensities + found.misfits)
        heights, misfits = found.marginal.logdensities[is_sound], found.misfits[is_sound]
        if is_sound.mean() < 0.5:
            return before
        # Points count less where there is little mass, or where one step would go astray.
        shares = (1 + np.maximum(np.quantile(heights, 0.9) - heights, 0) / 6) ** -3
        misfit = np.mean(np.log(misfits + 0.1))
        if misfit > last + 0.5:
            return before
        is_last = index + 1 >= max(_MIN_STEPS, len(fit.slopes)) and misfit > last - 0.3
        features, steps = fit.features(u)[:, is_sound], found.stretch_steps[layer][:, is_sound]
        for_means = _regress(found.mean_steps[:, is_sound], features, shares)
        for_slopes = _regress(steps, features[: fit.slopes.shape[2]], shares)
        # Only what is left of the misfit once the means are right can show a skew.
        is_near = misfits < 2 * np.median(misfits)
        for_skews = found.skew_steps[..., np.flatnonzero(is_sound)[is_near]].mean(
            axis=-1, keepdims=True
        )
        before, last = fit, misfit
        fit = fit._replace(
            means=fit.means + for_means,
            slopes=add_at(fit.slopes, layer, for_slopes),
            skews=np.clip(fit.skews + for_skews * (index > 0), -_MAX_SKEW, _MAX_SKEW),
        )
        if is_last:
            break
    return fit


def rough_globals(rng: np.random.Generator, fit: Conditional, count: int) -> np.ndarray:
    """Draw standard globals, with one driver in the tails of most."""
    rows, chosen = np.arange(len(fit.frame.mean))[:, None], rng.integers(-1, len(fit.slopes), count)
    widths = np.where(rows == chosen, TAIL_WIDTH, np.where(rows < len(fit.slopes), 1.3, 1))
    return widths * rng.standard_normal(widths.shape)


def _regress(responses: np.ndarray, features: np.ndarray, shares: np.ndarray) -> np.ndarray:
    gram = (shares * features) @ features.T + _RIDGE * np.eye(len(features))
    return responses @ as_float(np.linalg.solve(gram, shares * features)).T


def misses_mass(rng: np.random.Generator, marginal: Marginal, fit: Conditional) -> bool:
    """Whether the globals have mass at the nearest or highest places where the locals fit badly."""
    u = rough_globals(rng, fit, 2 * _MIN_PAIRS)
    u[len(fit.slopes) :] = 0
    u = u[:, np.argsort(np.sum(u**2, axis=0))]
    found = probe(rng, marginal.evaluate, len(marginal.best.point), fit, u)
    heights, central = found.marginal.logdensities, slice(_MIN_PAIRS // 8)
    bad = np.flatnonzero(~(found.misfits < _MAX_MISFIT + 2 * np.median(found.misfits[central])))
    estimates, peak = heights - np.median(heights[central]), marginal.best.log_mass
    for index in np.union1d(bad[:_NUM_TESTS], bad[np.argsort(-heights[bad])[:_NUM_TESTS]]):
        exact = marginal.solve(fit.frame.place(u[:, [index]])[:, 0]).log_mass - peak
        if exact > -_NEGLIGIBLE_DEPTH and not exact < estimates[index] + _MAX_MISFIT / 2:
            return True
    return False
