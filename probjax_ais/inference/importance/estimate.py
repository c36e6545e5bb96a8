"""The estimate of Z, from the batches that were drawn for the posterior itself.

Each was drawn from a proposal that was fixed beforehand, so its mean weight is unbiased.
"""

from typing import NamedTuple

import numpy as np

from probjax_ais.inference.importance.state import State
from probjax_ais.inference.importance.target import Batch
from probjax_ais.population.weight_moments import WeightMoments

# A batch has missed something if later draws give its weights this much more mean square.
_MAX_EXCESS = 1.5


class Estimate(NamedTuple):
    """The weights of the last `num_batches`."""

    moments: WeightMoments
    num_batches: int

    @classmethod
    def of(cls, state: State, num_batches: int) -> "Estimate":
        """Pool the last batches."""
        logs = Batch.joined(state.batches[-num_batches:]).log_weights(1, state.floor)
        return cls(WeightMoments.empty().add(logs)[0], num_batches)

    def shortfall(self, tolerance: float, min_effective: float) -> float:
        """Return by what factor the draws must grow; 1 or less if they are enough."""
        moments = self.moments
        wants = (
            (moments.stderr / tolerance) ** 2,
            min_effective / moments.num_effective,
            min(moments.min_support / moments.support, 2),
        )
        return float(np.nan_to_num(np.max(wants), nan=2, posinf=2))


def best_estimate(state: State) -> Estimate | None:
    """Pool the final batches, back to one that the later ones show to have missed something."""
    finals, count = state.finals[-len(state.window.logs) :], 1
    if not finals:
        return None
    while count < len(finals):
        later = Batch.joined(finals[-count:])
        earlier = later._replace(logproposals=state.window.logs[-count - 1, -len(later.points) :])
        logs, others, own = (
            batch.log_weights(1, state.floor) for batch in (later, earlier, finals[-count - 1])
        )
        log_mean = np.logaddexp.reduce(logs) - np.log(len(logs))
        foreseen = np.mean(np.exp(logs + others - 2 * log_mean))
        # An outlier that the later proposals met as badly may be a likelihood's noise.
        seen = max(np.mean(np.exp(2 * (x - log_mean))) for x in (own, logs))
        if not foreseen < _MAX_EXCESS * seen:
            break
        count += 1
    if count == len(state.window.logs):  # Older ones were vouched for while in the window.
        count = len(state.finals)
    options = [Estimate.of(state, last) for last in range(1, count + 1)]
    return max(options, key=lambda option: option.moments.num_effective)
