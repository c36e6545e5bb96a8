"""What adaptive importance sampling has learned, frozen."""

from typing import Any

import numpy as np

from probjax_ais.core.pytrees import pytree_dataclass
from probjax_ais.inference.paths import Origin


@pytree_dataclass
class ImportancePlan:
    """The `plan` of a model without a gradient, which a plain call of `infer` can replay.

    Attributes:
        proposal: Internal: a mixture of flows, or None for the prior.
        num_runs: The number of independent draws.
        floor: Log-likelihoods up to this count as -inf.
        bounds: Internal: those that were found.
    """

    proposal: Any
    num_runs: Any
    floor: Any
    bounds: Any = None

    @property
    def origin(self) -> np.int32:
        """The `Origin` of the draws."""
        return np.int32(Origin.PRIOR if self.proposal is None else Origin.FITTED)

    @property
    def num_steps(self) -> np.int32:
        """0, for plain importance sampling."""
        return np.int32(0)

    @property
    def lacks_gradient(self) -> np.bool_:
        """True."""
        return np.True_

    def __repr__(self) -> str:
        return f"ImportancePlan(num_runs={self.num_runs})"
