"""Where independent runs from the prior ended: a check on any reference fitted afterwards."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from probjax_ais._jax.control import select
from probjax_ais.inference.bridge import Source
from probjax_ais.inference.measure import Ends, Tally
from probjax_ais.inference.problem import Problem
from probjax_ais.references.pool import Pool

# When so many independent runs have reached the posterior, another mode as easy to reach
# would hardly have gone unseen.
_MIN_ARRIVALS = 8
# In nats: how much worse the source must cover a witness than any end of its own runs.
_MARGIN = 6.0
# In spreads of the log-likelihood below its mean. Moves that were tuned to one mode slow the
# runs in another, so those that are only near the posterior are leads too.
_ARRIVED, _NEAR = 2, 5


class Witnesses(NamedTuple):
    """For each place in a batch, the run from the prior that ended at the highest likelihood.

    Attributes:
        loglikelihoods: Shape (n,). +inf with a user's reference, which is there to reach what
            the prior cannot.
        log_ratios: Of the posterior to the last fitted source that was used, shape (n,).
        pool: The ends, if references are allowed.
    """

    loglikelihoods: jax.Array
    log_ratios: jax.Array
    pool: Pool | None

    @classmethod
    def none(cls, problem: Problem) -> "Witnesses":
        """Return the witnesses before any run."""
        blank = Tally.empty(problem, 1).kept
        lowest = blank.loglikelihoods
        return cls(lowest if problem.own is None else -lowest, blank.log_ratios, blank.pool)

    def admit(self, ends: Ends, are_from_prior: jax.Array) -> "Witnesses":
        """Keep the better end in each place."""
        is_better = are_from_prior & (ends.loglikelihoods > self.loglikelihoods)
        return select(is_better, Witnesses(ends.loglikelihoods, self.log_ratios, ends.pool), self)

    def facing(self, problem: Problem, source: Source) -> "Witnesses":
        """Measure how well `source` covers each witness."""
        assert self.pool is not None
        log_ratios = self.pool.logdensities - problem.source_at(source, self.pool)
        return self._replace(log_ratios=log_ratios)

    def cast_doubt(self, tally: Tally) -> jax.Array:
        """Whether too few have reached the posterior, or one has where `tally` never went."""
        floor = _below_mean(tally, _ARRIVED)
        arrived = self.loglikelihoods >= floor
        # There are no likelihoods while a mass is measured.
        are_few = ~jnp.isnan(floor) & (jnp.sum(arrived) < _MIN_ARRIVALS)
        return are_few | jnp.any(arrived & self.leads(tally))

    def leads(self, tally: Tally) -> jax.Array:
        """Mark those that may be in a mode where the runs of `tally` never go."""
        reach = jnp.maximum(jnp.max(tally.kept.log_ratios), tally.moments.peak)
        is_near = jnp.isfinite(self.loglikelihoods) & (
            self.loglikelihoods >= _below_mean(tally, _NEAR)
        )
        return is_near & (self.log_ratios > reach + _MARGIN)


def _below_mean(tally: Tally, num_spreads: float) -> jax.Array:
    loglikelihoods = tally.draws[1]
    return jnp.mean(loglikelihoods) - num_spreads * (jnp.std(loglikelihoods) + 0.5)
