"""Integrating the locals out by Laplace's method, and fitting how they follow the globals."""

import jax
import numpy as np

from probjax_ais._jax.arrays import as_float
from probjax_ais.references.ascent import Evaluate, climb
from probjax_ais.references.conditional import DEGREES_PER_LOCAL, Conditional, driver_curves
from probjax_ais.references.laplace.newton import Local, settle
from probjax_ais.references.laplace.structure import Structure
from probjax_ais.references.pool import Pool
from probjax_ais.references.student import Gaussian, log_t_constant

_MAX_FIRST_STEPS, _MAX_INNER_STEPS, _MAX_OUTER_STEPS, _MAX_CLIMB_STEPS = 14, 7, 4, 40
_MAX_WIDENING = 1e6
# In standard deviations of the globals: where the locals are fitted.
_NEAR = 1.5
# A precision that changes less than this, or at a higher rate, may show only rounding.
_MIN_CONTRAST, _MAX_RATE = 0.01, 3.0


class Marginal:
    """The log density of the globals. Each point starts from the best that was solved so far."""

    def __init__(self, evaluate: Evaluate, structure: Structure, start: Local) -> None:
        self.evaluate, self.structure = evaluate, structure
        self.best = settle(evaluate, structure, start, _MAX_FIRST_STEPS)

    def solve(self, values: np.ndarray) -> Local:
        """Return the locals' Gaussian, given these values of the globals."""
        point = self.best.point.copy()
        point[self.structure.global_rows] = values
        local = self.best._replace(point=point)
        local = settle(self.evaluate, self.structure, local, _MAX_INNER_STEPS)
        if not local.change < 1:
            return local._replace(log_mass=-np.inf)
        if local.log_mass > self.best.log_mass or not self.best.change < 1:
            self.best = local
        return local

    def __call__(self, columns: np.ndarray) -> Pool:
        solved = list(map(self.solve, columns.T))
        scores = np.stack([x.scores[self.structure.global_rows] for x in solved], axis=1)
        return Pool(columns, np.array([x.log_mass for x in solved]), scores)


def fit_globals(marginal: Marginal, scales: np.ndarray) -> Gaussian | None:
    """Return a Gaussian for the globals whose root is lower triangular, unless none is found."""
    rows, best = marginal.structure.global_rows, marginal.best
    units, dense = scales[rows, None], Structure.dense(len(rows))
    # Given the locals a global may be so narrow that its first steps would show only noise.
    units = units * np.clip(1 / np.linalg.norm(units[:, 0] * best.scores[rows]), 1, _MAX_WIDENING)

    def in_units(columns: np.ndarray) -> Pool:
        points = marginal(units * columns)
        return Pool(columns, points.logdensities, units * points.scores)

    start = Pool(
        best.point[rows, None] / units, np.array([best.log_mass]), units * best.scores[rows, None]
    )
    last = climb(in_units, start, best.log_mass + 3, _MAX_CLIMB_STEPS, memory=10)
    widths = np.fmax(2 * scales[rows], np.sqrt(last.variances) * units[:, 0] / 2)
    first = Local.of(dense, marginal.best.point[rows], widths)
    outer = settle(marginal, dense, first, _MAX_OUTER_STEPS)
    if not np.isfinite(outer.log_mass):
        return None
    lower = np.linalg.qr(outer.root[0].T, mode="r").T
    return Gaussian(outer.point, lower, np.linalg.inv(lower), outer.log_volume)


def fit_locals(marginal: Marginal, frame: Gaussian) -> Conditional | None:
    """Interpolate the locals' Gaussians between points on each axis of `frame`."""
    (rows, num_drivers, blocks), size = marginal.structure, len(marginal.best.point)
    centre = marginal.solve(frame.mean)
    pairs = [
        [marginal.solve(frame.mean + x) for x in (axis, -axis)] for axis in _NEAR * frame.root.T
    ]
    if not np.isfinite(centre.log_mass + sum(x.log_mass for pair in pairs for x in pair)):
        return None
    inverse, middle = np.linalg.inv(centre.root), np.append(centre.point, 0)[blocks]
    shifts = np.array([[np.append(x.point, 0)[blocks] - middle for x in pair] for pair in pairs])
    roots = np.array([[x.root for x in pair] for pair in pairs[:num_drivers]])
    scalings, widths = _scalings(np.sum(np.linalg.inv(roots) ** 2, -2) / np.sum(inverse**2, -2))

    # The means are scaled too, if that leaves them nearer to straight lines.
    scaled = shifts[:num_drivers] - (widths - 1) * middle
    bends = [
        np.sum((inverse @ x.sum(axis=1)[..., None]) ** 2) for x in (scaled, shifts[:num_drivers])
    ]
    pivots = middle * (bends[0] < bends[1])
    shifts[:num_drivers] -= (widths - 1) * pivots
    axes, logs = zip(
        *(_stretches(x[0], x[1], blocks == size) for x in inverse @ (roots / widths[..., None])),
        strict=True,
    )

    slopes = [
        _interpolated(x[None], index, num_drivers, num_drivers) for index, x in enumerate(logs)
    ]
    means = _interpolated(shifts, 0, num_drivers, len(rows))
    means[:, 0] = (middle - pivots).ravel()
    degrees, num_locals = DEGREES_PER_LOCAL * blocks.size, size - len(rows)
    fields = (
        means,
        slopes,
        np.zeros((*blocks.shape, 1)),
        scalings.reshape(2, num_drivers, -1, 1),
        pivots.reshape(-1, 1),
        np.array(axes[:-1]).reshape(-1, *centre.root.shape).mT @ np.array(axes)[1:],
        centre.root @ axes[0],
        axes[0].mT @ inverse,
        (degrees + num_locals) / 2,
        log_t_constant(degrees, num_locals) - centre.log_volume - frame.log_volume,
    )
    order = np.append(rows, blocks).astype(np.int32)
    return Conditional(order, jax.tree.map(as_float, frame), None, *map(as_float, fields))


def _scalings(ratios: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Fit `Conditional.scalings` to precisions on both sides of the centre, over those there.

    Takes shape (k, 2, m, b), and also returns the widths that the fit gives there.
    """
    forth, back = ratios.swapaxes(0, 1)
    growth = (forth - 1) / (1 - back)
    shares, rates = (forth - 1) / (growth - 1), np.log(growth) / _NEAR
    fits = (shares > 0) & (shares < 1) & (np.abs(rates) < _MAX_RATE)
    rates = np.where(fits, rates, np.log(forth / back) / (2 * _NEAR))
    shares = np.where(fits, shares, 1) * (np.abs(np.log(forth / back)) > _MIN_CONTRAST)
    widths = [(1 + shares * np.expm1(x * rates)) ** -0.5 for x in (_NEAR, -_NEAR)]
    return np.stack([shares, rates]), np.stack(widths, axis=1)


def _interpolated(
    changes: np.ndarray, first: int, num_drivers: int, num_globals: int
) -> np.ndarray:
    """Return coefficients of the features that give `changes` on both sides of some globals."""
    curves = driver_curves(_NEAR)[0]
    end = 1 + len(curves) * num_drivers
    # The features are a table. Its first column is 1, the drivers' curves and the other globals.
    table = np.zeros((changes[0, 0].size, end + num_globals - num_drivers, 1 + num_drivers))
    for index, (forth, back) in enumerate(changes.reshape(len(changes), 2, -1), first):
        if index < num_drivers:
            table[:, 1 + index, 0] = (forth - back) / (2 * curves[0])
            table[:, 1 + 2 * num_drivers + index, 0] = (forth + back) / (2 * curves[2])
        else:
            table[:, end + index - num_drivers, 0] = (forth - back) / (2 * _NEAR)
    return table.reshape(len(table), -1)


def _stretches(
    forth: np.ndarray, back: np.ndarray, is_spare: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the axes along which two roots differ most, and the log width of each along them."""
    contrast = forth @ forth.mT - back @ back.mT
    # Spare places are last. The largest eigenvalues keep them so, and apart from the others.
    largest = 1 + np.abs(contrast).sum(axis=1).max()
    vectors = np.linalg.eigh(contrast + largest * is_spare[..., None] * np.eye(len(forth[0])))[1]
    return vectors, np.log([np.sum((vectors.mT @ x) ** 2, axis=-1) for x in (forth, back)]) / 2
