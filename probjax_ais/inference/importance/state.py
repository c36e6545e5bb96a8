"""All that changes from one round to the next."""

from typing import NamedTuple

import numpy as np

from probjax_ais.core.pytrees import PyTree
from probjax_ais.inference.importance.mixture import FlowMixture, Sample
from probjax_ais.inference.importance.target import Batch

_WINDOW = 6


class Window(NamedTuple):
    """The last few proposals, None for the prior, and each one's log density at all their draws."""

    proposals: tuple[FlowMixture | None, ...] = ()
    logs: np.ndarray = np.zeros((0, 0))


class State(NamedTuple):
    """The rounds so far.

    Attributes:
        batches: All but the search's calls, oldest first.
        mixture: Fitted to the posterior at `temperature`; None until there is enough to fit.
        floor: Log-likelihoods up to this count as -inf.
        effort: By what factor poor proposals have enlarged the batches.
        num_poor: How many there have been near the posterior.
        derived: For each point of each of the `finals`.
        num_searches: How often modes have been looked for.
        has_searched: Whether the last search found none.
        tested: The points from which a search has started, by their place in all the batches.
    """

    num_rounds: int = 0
    batches: tuple[Batch, ...] = ()
    window: Window = Window()
    mixture: FlowMixture | None = None
    temperature: float = 0.0
    floor: float = -np.inf
    effort: float = 1.0
    num_poor: int = 0
    derived: tuple[list[PyTree], ...] = ()
    num_searches: int = 0
    has_searched: bool = False
    tested: np.ndarray = np.zeros(0, int)

    @property
    def finals(self) -> tuple[Batch, ...]:
        """The last batches that were drawn for the posterior, since a mode was last found."""
        return self.batches[len(self.batches) - len(self.derived) :]

    @property
    def recent(self) -> Batch:
        """The window's draws, as those of the mixture of its proposals."""
        batches = self.batches[-len(self.window.proposals) :]
        counts = np.array([len(batch.points) for batch in batches])
        logs = np.logaddexp.reduce(self.window.logs + np.log(counts / counts.sum())[:, None])
        return Batch.joined(batches)._replace(logproposals=logs)

    def sample(self) -> Sample:
        """Return the recent draws that have weight at the current temperature."""
        recent = self.recent
        logs = recent.logdensities(self.temperature, self.floor)
        is_live = (logs > -np.inf) & (recent.logproposals > -np.inf)
        log_weights = logs - recent.logproposals - np.log(len(logs))
        return Sample(recent.points[is_live], logs[is_live], log_weights[is_live])

    def with_batch(self, batch: Batch, proposal: FlowMixture) -> "State":
        """Add a batch, and move the window on."""
        kept = self.window.proposals[1 - _WINDOW :]
        earlier = Batch.joined(self.batches[-len(kept) :]).points
        beside = [batch.logpriors if x is None else x.logdensity(batch.points) for x in kept]
        logs = np.block(
            [
                [self.window.logs[-len(kept) :, -len(earlier) :], np.array(beside)],
                [proposal.logdensity(earlier), batch.logproposals],
            ]
        )
        return self._replace(batches=(*self.batches, batch), window=Window((*kept, proposal), logs))
