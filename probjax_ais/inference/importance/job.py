"""What a call of `infer` asks of importance sampling. The rest is imported only if it is used."""

from typing import NamedTuple

import numpy as np

from probjax_ais.core.bar import Style
from probjax_ais.inference.folder import Folder
from probjax_ais.inference.importance.plan import ImportancePlan
from probjax_ais.inference.request import NUM_PARTICLES


class Goal(NamedTuple):
    """What the rounds must achieve. `num_particles` draws of the prior come first."""

    tolerance: float
    min_effective: float
    num_particles: int

    def num_fitted(self, size: int) -> float:
        """Return how many effective points a fit gets, at the least effort."""
        return (64 + 8 * size) * max(self.num_particles / NUM_PARTICLES, 1)


class Job(NamedTuple):
    """The arguments of `infer`, but for the model.

    Attributes:
        words: Those of the key.
    """

    words: np.ndarray
    goal: Goal
    budget: float
    num_draws: int
    rejects_nan: bool
    plan: ImportancePlan | None
    style: Style | None
    folder: Folder

    def rng(self, *purpose: int) -> np.random.Generator:
        """Return a generator that depends on the key and the purpose alone."""
        return np.random.default_rng([*self.words.tolist(), *purpose])
