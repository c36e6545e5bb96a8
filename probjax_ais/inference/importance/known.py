"""The posterior as a proposal has it, against which the search judges other points."""

from typing import NamedTuple

import numpy as np

from probjax_ais.inference.importance.layers import Affine, Circles
from probjax_ais.inference.importance.mixture import FlowMixture, Sample
from probjax_ais.inference.importance.weighted import Weighted, capped

# In nats: the weight of a point that a proposal lacks.
UNCOVERED = 2.0


class Known(NamedTuple):
    """A mixture, and a weighted sample of the posterior.

    Attributes:
        labels: The part that each point belongs to.
        lowest: The mixture's log density is above this at nearly all of the posterior.
    """

    mixture: FlowMixture
    sample: Sample
    labels: np.ndarray
    lowest: float

    @classmethod
    def of(cls, mixture: FlowMixture, sample: Sample) -> "Known":
        """Sort the points into the parts."""
        log_parts, weights = mixture.log_parts(sample.points), capped(sample.log_weights, 100)
        logs = np.logaddexp.reduce(log_parts)
        lowest = np.quantile(logs, 0.02, weights=weights, method="inverted_cdf")
        return cls(mixture, sample, np.argmax(log_parts, axis=0), lowest)

    def covers(self, points: np.ndarray, logdensities: np.ndarray) -> np.ndarray:
        """Whether each point is one that the mixture draws often enough."""
        logs = self.mixture.logdensity(points)
        return (logs > self.lowest) & (logdensities - logs < self.sample.log_mass + UNCOVERED)


class Peaks(NamedTuple):
    """Each part as a Gaussian, the heaviest first.

    Attributes:
        frames: Each whitens a part about its highest point.
        heights: The log posterior at those points.
    """

    frames: list[Affine]
    heights: np.ndarray
    circles: Circles

    @classmethod
    def of(cls, sample: Sample, labels: np.ndarray, circles: Circles) -> "Peaks":
        """Fit the parts of a sample."""
        masses, frames, heights = np.bincount(labels, capped(sample.log_weights, 100)), [], []
        for label in np.argsort(-masses)[: np.count_nonzero(masses)]:
            points, logdensities, log_weights = (field[labels == label] for field in sample)
            peak = points[np.argmax(logdensities)]
            data = Weighted.of(circles.offsets(points, peak), capped(log_weights, 4 * len(peak)))
            values, axes = np.linalg.eigh(data.correlation())
            matrix = axes / np.sqrt(np.maximum(values, 1e-12)) / data.moments()[1][:, None]
            frames.append(Affine(peak, matrix))
            heights.append(logdensities.max())
        return cls(frames, np.array(heights), circles)

    def depths(self, points: np.ndarray) -> np.ndarray:
        """Return how far below the top each part would put the points, shape (k, n)."""
        whitened = [self.circles.offsets(points, x.mean) @ x.matrix for x in self.frames]
        return np.sum(np.square(whitened), axis=2) / 2 + (self.top - self.heights)[:, None]

    def ways(self, points: np.ndarray) -> np.ndarray:
        """Return the step from each point to the nearest peak."""
        peaks = np.array([frame.mean for frame in self.frames])
        return self.circles.offsets(peaks[np.argmin(self.depths(points), axis=0)], points)

    @property
    def top(self) -> float:
        """The highest log posterior."""
        return self.heights.max()
