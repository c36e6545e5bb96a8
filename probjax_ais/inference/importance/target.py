"""What adaptive importance sampling needs of a model, and the record of a batch of draws."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from probjax_ais.core.pytrees import PyTree
from probjax_ais.inference.importance.layers import Geometry

# A row of the points, its log-likelihood, and whatever else the likelihood returned, or None.
type Answer = tuple[int, float, PyTree]


class Target(NamedTuple):
    """A model of float64 points, shape (n, `size`).

    Attributes:
        logprior: A normalised log density, shape (n,).
        loglikelihood: Yields an answer for each point, as it finishes them.
        geometry: Its circles' seams are their lower ends.
        width: The likelihood is called on multiples of this many points.
    """

    size: int
    sample_prior: Callable[[np.random.Generator, int], np.ndarray]
    logprior: Callable[[np.ndarray], np.ndarray]
    loglikelihood: Callable[[np.ndarray], Iterator[Answer]]
    geometry: Geometry
    width: int = 1


class Batch(NamedTuple):
    """Independent draws (n, d) of one proposal, and three log densities (n,) there.

    Outside the prior's support the likelihood was not called, and is -inf.
    """

    points: np.ndarray
    logpriors: np.ndarray
    loglikelihoods: np.ndarray
    logproposals: np.ndarray

    @classmethod
    def joined(cls, batches: Sequence["Batch"]) -> "Batch":
        """Return all their points as one batch."""
        return cls(*map(np.concatenate, zip(*batches, strict=True)))

    def logdensities(self, temperature: float, floor: float) -> np.ndarray:
        """Return the tempered log posterior. NaN, and likelihoods up to `floor`, count as zero."""
        is_live = self.loglikelihoods > floor
        return np.where(is_live, self.logpriors + temperature * self.loglikelihoods, -np.inf)

    def log_weights(self, temperature: float, floor: float) -> np.ndarray:
        """Return the importance weights for `logdensities`."""
        logs = self.logdensities(temperature, floor)
        return np.where(logs > -np.inf, logs - self.logproposals, -np.inf)
