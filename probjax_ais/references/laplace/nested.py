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

_MAX_FIRST_STEPS, _MAX_INNER_STEPS, _MAX_OUTER_STEPS, _MAX_CLIMB_STEPS = 20, 6, 4, 40
# In standard deviations of the globals: where the locals are fitted.
_NEAR = 1.5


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
    rows = marginal.structure.global_rows
    units, dense = scales[rows, None], Structure.dense(len(rows))

    def in_units(columns: np.ndarray) -> Pool:
        points = marginal(units * columns)
        return Pool(columns, points.logdensities, units * points.scores)

    best = marginal.best
    start = Pool(
        best.point[rows, None] / units, np.array([best.log_mass]), units * best.scores[rows, None]
    )
    climb(in_units, start, best.log_mass + 3, _MAX_CLIMB_STEPS, memory=10)
    first = Local.of(dense, marginal.best.point[rows], 2 * scales[rows])
    outer = settle(marginal, dense, first, _MAX_OUTER_STEPS)
    if not np.isfinite(outer.log_mass):
        return None
    lower = np.linalg.qr(outer.root[0].T, mode="r").T
    return Gaussian(outer.point, lower, np.linalg.inv(lower), outer.log_volume)


def fit_locals(marginal: Marginal, frame: Gaussian) -> Conditional | None:
    """Interpolate the locals' Gaussians between points on each axis of `frame`."""
    (rows, num_drivers, blocks), size = marginal.structure, len(marginal.best.point)
    centre = marginal.solve(frame.mean)
    inverse, curves = np.linalg.inv(centre.root), driver_curves(_NEAR)[0]
    line, square, end = curves[0], curves[2], 1 + len(curves) * num_drivers

    def mean_of(local: Local) -> np.ndarray:
        return np.append(local.point, 0)[blocks].ravel()

    # The features are a table. Its first column is 1, the drivers' curves and the other globals.
    means = np.zeros((blocks.size, end + len(rows) - num_drivers, 1 + num_drivers))
    slopes, axes = np.zeros((num_drivers, blocks.size, end, 1 + num_drivers)), []
    means[:, 0, 0] = mean_of(centre)
    for index, axis in enumerate(_NEAR * frame.root.T):
        forth, back = marginal.solve(frame.mean + axis), marginal.solve(frame.mean - axis)
        if not np.isfinite(forth.log_mass + back.log_mass + centre.log_mass):
            return None
        up, down = mean_of(forth) - mean_of(centre), mean_of(back) - mean_of(centre)
        if index >= num_drivers:
            means[:, end + index - num_drivers, 0] = (up - down) / (2 * _NEAR)
            continue
        vectors, logs = _stretches(inverse @ forth.root, inverse @ back.root, blocks == size)
        axes.append(vectors)
        for table, (first, second) in (means, (up, down)), (slopes[index], logs.reshape(2, -1)):
            table[:, 1 + index, 0] = (first - second) / (2 * line)
            table[:, 1 + 2 * num_drivers + index, 0] = (first + second) / (2 * square)

    turns = np.array(axes[:-1]).reshape(-1, *centre.root.shape).mT @ np.array(axes)[1:]
    degrees, num_locals = DEGREES_PER_LOCAL * blocks.size, size - len(rows)
    fields = (
        means.reshape(blocks.size, -1),
        slopes.reshape(num_drivers, blocks.size, -1),
        turns,
        centre.root @ axes[0],
        axes[0].mT @ inverse,
        (degrees + num_locals) / 2,
        log_t_constant(degrees, num_locals) - centre.log_volume - frame.log_volume,
    )
    order = np.append(rows, blocks).astype(np.int32)
    return Conditional(order, jax.tree.map(as_float, frame), None, *map(as_float, fields))


def _stretches(
    forth: np.ndarray, back: np.ndarray, is_spare: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the axes along which two roots differ most, and the log width of each along them."""
    contrast = forth @ forth.mT - back @ back.mT
    # Spare places are last. The largest eigenvalues keep them so, and apart from the others.
    largest = 1 + np.abs(contrast).sum(axis=1).max()
    vectors = np.linalg.eigh(contrast + largest * is_spare[..., None] * np.eye(len(forth[0])))[1]
    return vectors, np.log([np.sum((vectors.mT @ x) ** 2, axis=-1) for x in (forth, back)]) / 2
