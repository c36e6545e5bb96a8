"""The state and info of `diffusion_smc`."""

from typing import NamedTuple

import jax

from probjax_ais.core.placement import Placement
from probjax_ais.core.pytrees import PyTree
from probjax_ais.population.genealogy import Genealogy, log_evidence_stderr


class Bookkeeping(NamedTuple):
    """Bookkeeping that steps hand on."""

    log_twist: jax.Array  # By how much each weight now exceeds its untwisted one.
    evidence_remainder: jax.Array  # What rounding has dropped from the log evidence.
    offender: jax.Array  # The particle to blame for a failure.
    memory: PyTree  # What the guide learned at the start.
    denoised: jax.Array | None  # See `Transition`.
    genealogy: Genealogy | None
    placement: Placement | None


class DiffusionState(NamedTuple):
    """A weighted population of n particles on its way from noise to the target.

    Attributes:
        particles: Shape `(n, *guide.shape)`.
        log_weights: Normalised, shape (n,).
        time: The time of the grid that the particles have reached, shape ().
        log_evidence: Shape (): the estimate of log Z once `finished`; before that, a running sum.
        finished: Whether the particles and weights stand for the target, shape ().
        status: A `Status` code, shape (). After a failure, steps change nothing.
        nan_share: The share of weight that `on_nan="reject"` has set to zero, shape ().
            It stays 0 with `score_guide`, whose particles never finish on such points.
        bookkeeping: Internal bookkeeping.
    """

    particles: jax.Array
    log_weights: jax.Array
    time: jax.Array
    log_evidence: jax.Array
    finished: jax.Array
    status: jax.Array
    nan_share: jax.Array
    bookkeeping: Bookkeeping

    @property
    def log_evidence_stderr(self) -> jax.Array:
        """The standard error of `log_evidence`, from the particles' genealogy."""
        return log_evidence_stderr(self.bookkeeping.genealogy, self.log_weights)


class DiffusionInfo(NamedTuple):
    """What one step did.

    Attributes:
        ess: The effective sample size after reweighting, as a fraction of n, shape ().
        resampled: Whether the step resampled, shape (). The last never does.
        ancestors: Each particle's parent in the previous state, int32 of shape (n,).
    """

    ess: jax.Array
    resampled: jax.Array
    ancestors: jax.Array
