"""A mixture of flows, which serves as a proposal."""

from typing import NamedTuple

import numpy as np

from probjax_ais.inference.importance.flow import Flow
from probjax_ais.inference.importance.weighted import Weighted, capped

_NUM_SCOUTED = 16


class Sample(NamedTuple):
    """Points (n, d), with the log density of the target there and their log weights for it."""

    points: np.ndarray
    logdensities: np.ndarray
    log_weights: np.ndarray

    @property
    def log_mass(self) -> float:
        """The log of the target's integral."""
        return np.logaddexp.reduce(self.log_weights)


class FlowMixture(NamedTuple):
    """Flows with `shares` that sum to 1."""

    flows: tuple[Flow, ...]
    shares: np.ndarray

    def log_parts(self, points: np.ndarray, has_tails: bool = True) -> np.ndarray:
        """Return the log of each flow's term of the density, shape (k, n)."""
        logs = [flow.logdensity(points, has_tails) for flow in self.flows]
        return np.log(self.shares)[:, None] + np.array(logs)

    def logdensity(self, points: np.ndarray, has_tails: bool = True) -> np.ndarray:
        """Return the log density (n,), or that of the flows' Gaussian cores."""
        return np.logaddexp.reduce(self.log_parts(points, has_tails))

    def draw(self, rng: np.random.Generator, count: int, size: int) -> np.ndarray:
        """Return `count` independent points of `size` coordinates."""
        counts = rng.multinomial(count, self.shares)
        parts = [flow.draw(rng, n, size) for flow, n in zip(self.flows, counts, strict=True)]
        return rng.permutation(np.concatenate(parts))

    def flattened(self, power: float) -> "FlowMixture":
        """Raise the shares to a power below 1, so that light parts get draws to learn from."""
        return self._replace(shares=self.shares**power / np.sum(self.shares**power))

    def with_scouts(self, sample: Sample, share: float) -> "FlowMixture":
        """Give `share` to copies of the flows that are moved to where the weights are largest."""
        log_parts = self.log_parts(sample.points)
        log_ratios = sample.logdensities - self.logdensity(sample.points, has_tails=False)
        labels, scouts = np.argmax(log_parts, axis=0), []
        for index, flow in enumerate(self.flows):
            is_own = labels == index
            if is_own.sum() < 2 * _NUM_SCOUTED:
                scouts.append(flow)
                continue
            weights = capped((sample.log_weights + 2 * log_ratios)[is_own], _NUM_SCOUTED)
            data = Weighted.of(flow.latent(sample.points[is_own])[0], weights)
            scouts.append(flow.reaching(data))
        shares = np.concatenate([(1 - share) * self.shares, share * self.shares])
        return FlowMixture((*self.flows, *scouts), shares)

    def without_scouts(self) -> "FlowMixture":
        """Undo `with_scouts`."""
        count = len(self.flows) // 2
        return FlowMixture(self.flows[:count], self.shares[:count] / self.shares[:count].sum())
