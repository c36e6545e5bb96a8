"""Weighted points, and the few statistics of them that every fit needs."""

from typing import NamedTuple

import numpy as np

# A weight below this share of the largest changes no fit.
_NEGLIGIBLE = 1e-4


class Weighted(NamedTuple):
    """Points of shape (n, d), with weights of shape (n,) that sum to 1.

    Attributes:
        num_effective: How many independent points they are worth.
    """

    points: np.ndarray
    weights: np.ndarray
    num_effective: float

    @classmethod
    def of(cls, points: np.ndarray, weights: np.ndarray) -> "Weighted":
        """Normalise the weights, and leave out the points that have next to none."""
        is_kept = weights > _NEGLIGIBLE * weights.max()
        weights = weights[is_kept] / weights[is_kept].sum()
        return cls(points[is_kept], weights, num_effective(weights))

    def at(self, points: np.ndarray) -> "Weighted":
        """Return the same weights at other points."""
        return self._replace(points=points)

    def moments(self) -> tuple[np.ndarray, np.ndarray]:
        """Return each coordinate's mean and standard deviation."""
        mean = self.weights @ self.points
        spread = np.sqrt(self.weights @ (self.points - mean) ** 2)
        return mean, np.maximum(spread, np.spacing(np.abs(mean) + 1e-150))

    def standardised(self) -> np.ndarray:
        """Return the points with mean 0 and variance 1."""
        mean, spread = self.moments()
        return (self.points - mean) / spread

    def correlation(self) -> np.ndarray:
        """Return the matrix of correlations."""
        points = self.standardised()
        return (self.weights * points.T) @ points


def num_effective(weights: np.ndarray) -> float:
    """Return how many equal weights these are worth."""
    return float(weights.sum() ** 2 / max(np.sum(weights**2), 1e-300))


def relative(log_weights: np.ndarray) -> np.ndarray:
    """Return weights of which the largest is 1, unless all are 0 or there are none."""
    return np.exp(log_weights - log_weights.max(initial=-1e300))


def capped(log_weights: np.ndarray, count: float) -> np.ndarray:
    """Return `relative` weights, with the largest cut down until all are worth `count`."""
    ordered = np.sort(log_weights[log_weights > -np.inf])[::-1]
    rank = 0
    while True:
        weights = relative(np.minimum(log_weights, ordered[rank]))
        if num_effective(weights) >= count or rank == len(ordered) - 1:
            return weights
        rank = min(rank + 1 + rank // 2, len(ordered) - 1)
