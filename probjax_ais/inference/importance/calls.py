"""Calling a likelihood: within the budget, and with a journal of the round under way."""

from collections.abc import Callable

import numpy as np

from probjax_ais.core import bar
from probjax_ais.core.pytrees import PyTree
from probjax_ais.inference.importance.mixture import FlowMixture
from probjax_ais.inference.importance.target import Batch, Target


class OutOfBudget(Exception):
    """The next calls would exceed the budget."""


class Calls:
    """The calls of a target's likelihood.

    Attributes:
        count: How many have been made.
        num_probes: How many more it took to recognise a checkpoint.
        journal: The answers of the round under way, by the bytes of each point.
        on_answers: Is told after each answer whether it was the last of a batch.
    """

    def __init__(self, target: Target, budget: float) -> None:
        self.target, self.budget, self.count, self.num_probes = target, budget, 0, 0
        self.journal: dict[bytes, tuple[float, PyTree]] = {}
        self.on_answers: Callable[[bool], None] = lambda is_last: None

    @property
    def allowance(self) -> int:
        """How many points the round under way may have in all."""
        left = self.budget - self.count + len(self.journal)
        return int(min(left, 1e18)) // self.target.width * self.target.width

    def draw(
        self, rng: np.random.Generator, proposal: FlowMixture | None, count: int
    ) -> tuple[Batch, list[PyTree]]:
        """Draw from a proposal, or None for the prior; also return what the likelihood derived."""
        target = self.target
        count = min(-(-count // target.width) * target.width, self.allowance)
        if count < 1:
            raise OutOfBudget
        if proposal is None:
            return self.evaluate(target.sample_prior(rng, count))
        batch, derived = self.evaluate(proposal.draw(rng, count, target.size))
        return batch._replace(logproposals=proposal.logdensity(batch.points)), derived

    def evaluate(self, points: np.ndarray) -> tuple[Batch, list[PyTree]]:
        """Return points (n, d) as if the prior had drawn them, and what the likelihood derived."""
        points = self.target.geometry.circles.wrap(points)
        logpriors = self.target.logprior(points)
        is_inside = np.isfinite(logpriors) & np.isfinite(points).all(axis=1)
        names = [point.tobytes() for point in points]
        pairs = zip(names, is_inside, strict=True)
        self._call(list(dict.fromkeys(x for x, ok in pairs if ok and x not in self.journal)))
        answers = [self.journal.get(name, (-np.inf, None)) for name in names]
        values = np.array([value for value, _ in answers], float)
        logpriors = np.where(is_inside, logpriors, -np.inf)
        return Batch(points, logpriors, values, logpriors), [extra for _, extra in answers]

    def _call(self, names: list[bytes]) -> None:
        if not names:
            return
        padding = -len(names) % self.target.width
        if self.count + len(names) + padding > self.budget:
            raise OutOfBudget
        points = np.frombuffer(b"".join(names)).reshape(len(names), -1)
        self.count += padding
        for row, value, derived in self.target.loglikelihood(points):
            self.journal[names[row]] = value, derived
            self.count += 1
            bar.tick(1)
            self.on_answers(False)
        self.on_answers(True)
