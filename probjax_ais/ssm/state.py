"""The state and info of a particle filter."""

from typing import NamedTuple

import jax

from probjax_ais.core.placement import Placement
from probjax_ais.core.pytrees import PyTree
from probjax_ais.population.genealogy import Genealogy, log_evidence_stderr


class Bookkeeping(NamedTuple):
    """Bookkeeping that steps hand on."""

    theta: PyTree  # As at the start.
    ess: jax.Array
    evidence_remainder: jax.Array  # What rounding has dropped from the log evidence.
    offender: PyTree  # The particle to blame for a failure.
    sound_until: jax.Array  # The last time before the weights collapsed.
    genealogy: Genealogy | None
    placement: Placement | None


class FilterState(NamedTuple):
    """A weighted population of n states, given the observations so far.

    Attributes:
        particles: With leaves of shape (n, ...). Before any step, draws of the first state.
        log_weights: Normalised, shape (n,).
        time: How many observations have been taken in, shape ().
        log_evidence: The log of an unbiased estimate of their likelihood, shape ().
        status: A `Status` code, shape (). After a failure, steps change nothing.
        nan_share: Always 0: NaN is a failure.
        bookkeeping: Internal bookkeeping.
    """

    particles: PyTree
    log_weights: jax.Array
    time: jax.Array
    log_evidence: jax.Array
    status: jax.Array
    nan_share: jax.Array
    bookkeeping: Bookkeeping

    @property
    def log_evidence_stderr(self) -> jax.Array:
        """The standard error of `log_evidence`, from the particles' genealogy."""
        return log_evidence_stderr(self.bookkeeping.genealogy, self.log_weights)


class FilterInfo(NamedTuple):
    """What one step did.

    Attributes:
        ess: The effective sample size before resampling, as a fraction of n, shape ().
        resampled: Whether the step resampled, shape ().
        ancestors: Each particle's parent in the previous state, int32 of shape (n,).
    """

    ess: jax.Array
    resampled: jax.Array
    ancestors: jax.Array
