"""Invertible maps from points of shape (n, d) towards standard normal ones.

`forward` also returns the log of its Jacobian. `inverse` undoes it.
"""

from typing import NamedTuple

import numpy as np
import scipy

from probjax_ais.inference.importance.weighted import Weighted

_NUM_ARCS = 32


class Affine(NamedTuple):
    """Maps x to `(x - mean) @ matrix`."""

    mean: np.ndarray
    matrix: np.ndarray

    @classmethod
    def standardising(cls, data: Weighted) -> "Affine":
        """Return the map to mean 0 and variance 1."""
        mean, spread = data.moments()
        return cls(mean, np.diag(1 / spread))

    @classmethod
    def principal(cls, data: Weighted) -> "Affine":
        """Return the map to the principal axes of the correlations, widest first."""
        mean, spread = data.moments()
        return cls(mean, np.linalg.eigh(data.correlation())[1][:, ::-1] / spread[:, None])

    def forward(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return (points - self.mean) @ self.matrix, np.linalg.slogdet(self.matrix)[1]

    def inverse(self, points: np.ndarray) -> np.ndarray:
        return self.mean + points @ np.linalg.inv(self.matrix)


class Circles(NamedTuple):
    """Cuts the coordinates `indices` open at `seams`, and stretches each over the real line."""

    indices: np.ndarray
    seams: np.ndarray
    periods: np.ndarray

    def wrap(self, points: np.ndarray) -> np.ndarray:
        """Shift the points by whole periods, to within one above the seams."""
        points, turned = points.copy(), (points[:, self.indices] - self.seams) % self.periods
        points[:, self.indices] = self.seams + turned
        return points

    def offsets(self, points: np.ndarray, origins: np.ndarray) -> np.ndarray:
        """Return differences, which go the short way round each circle."""
        offsets = points - origins
        offsets[..., self.indices] -= self.periods * np.round(
            offsets[..., self.indices] / self.periods
        )
        return offsets

    def recut(self, data: Weighted) -> "Circles":
        """Move each seam to where the points are fewest."""
        turns = data.points[:, self.indices] / self.periods
        cuts = np.arange(_NUM_ARCS) / _NUM_ARCS
        nearness = np.exp(4 * np.cos(2 * np.pi * (turns[..., None] - cuts)))
        crowding = np.tensordot(data.weights, nearness, 1)
        return self._replace(seams=cuts[np.argmin(crowding, axis=1)] * self.periods)

    def forward(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        turns = (points[:, self.indices] - self.seams) / self.periods % 1
        points, normal = points.copy(), scipy.special.ndtri(np.clip(turns, 1e-16, 1 - 1e-16))
        points[:, self.indices] = normal
        return points, np.sum(normal**2 / 2 + np.log(np.sqrt(2 * np.pi) / self.periods), axis=1)

    def inverse(self, points: np.ndarray) -> np.ndarray:
        points = points.copy()
        points[:, self.indices] = self.seams + self.periods * scipy.special.ndtr(
            points[:, self.indices]
        )
        return points


class Cube(NamedTuple):
    """Maps the coordinates `indices` from normal to uniform. Outside 0 to 1, `inverse` is NaN."""

    indices: np.ndarray

    def within(self, data: Weighted) -> "Cube":
        """Keep the coordinates in which the points stay clear of the faces."""
        means, spreads = data.at(scipy.special.ndtr(data.points[:, self.indices])).moments()
        is_clear = np.minimum(means, 1 - means) > np.maximum(2.5 * spreads, 1e-6)
        return Cube(self.indices[is_clear])

    def forward(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        points, normal = points.copy(), points[:, self.indices]
        points[:, self.indices] = scipy.special.ndtr(normal)
        return points, -np.sum(normal**2 + np.log(2 * np.pi), axis=1) / 2

    def inverse(self, points: np.ndarray) -> np.ndarray:
        points = points.copy()
        points[:, self.indices] = scipy.special.ndtri(points[:, self.indices])
        return points


class Geometry(NamedTuple):
    """Which coordinates are periodic, and which are normal scores of bounded parameters."""

    circles: Circles
    cube: Cube = Cube(np.zeros(0, int))


class Monotone(NamedTuple):
    """Maps each of the coordinates `indices` piecewise linearly, from `knots` to `values`.

    Both have shape (m, k), and their outer pieces go on for ever.
    """

    indices: np.ndarray
    knots: np.ndarray
    values: np.ndarray

    def forward(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        points, log_volume = points.copy(), np.zeros(len(points))
        for index, knots, values in zip(*self, strict=True):
            piece = np.searchsorted(knots[1:-1], points[:, index])
            slopes = (np.diff(values) / np.diff(knots))[piece]
            points[:, index] = values[piece] + slopes * (points[:, index] - knots[piece])
            log_volume += np.log(slopes)
        return points, log_volume

    def inverse(self, points: np.ndarray) -> np.ndarray:
        return Monotone(self.indices, self.values, self.knots).forward(points)[0]
