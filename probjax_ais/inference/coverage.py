"""The coverage check: does a fitted reference reach every place where runs from the prior ended?"""

from typing import NamedTuple

import jax
from jax.typing import ArrayLike

from probjax_ais._jax.arrays import xp
from probjax_ais._jax.control import select
from probjax_ais.inference.paths import Source
from probjax_ais.inference.problem import Problem
from probjax_ais.inference.route import Ends, Runs
from probjax_ais.references.pool import Pool

# When so many independent runs have reached the posterior, another mode as easy to reach
# would hardly have gone unseen.
_MIN_ARRIVALS = 8
# In nats: how much worse the source must cover a point than any end of its own runs.
_MARGIN = 6.0
# In spreads of the log-likelihood below its mean. Moves that were tuned to one mode slow the
# runs in another, so those that are only near the posterior may lead to it too.
_ARRIVED, _NEAR = 2, 5


class PriorRuns(NamedTuple):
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
    def none(cls, problem: Problem) -> "PriorRuns":
        """Return the record before any run."""
        lowest = xp.full(problem.num_particles, -xp.inf, float)
        pool = problem.blank_pool(problem.num_particles)
        return cls(lowest if problem.own is None else -lowest, lowest, pool)

    def admit(self, ends: Ends, are_from_prior: jax.Array) -> "PriorRuns":
        """Keep the better end in each place."""
        is_better = are_from_prior & (ends.loglikelihoods > self.loglikelihoods)
        return select(is_better, PriorRuns(ends.loglikelihoods, self.log_ratios, ends.pool), self)

    def compared_with(self, problem: Problem, source: Source) -> "PriorRuns":
        """Measure how well `source` covers each end."""
        assert self.pool is not None
        log_ratios = self.pool.logdensities - problem.source_at(source, self.pool)
        return self._replace(log_ratios=log_ratios)

    def cast_doubt(self, runs: Runs, have_others_arrived: ArrayLike) -> jax.Array:
        """Whether too few have reached the posterior, or one has where `runs` never went."""
        floor = _below_mean(runs, _ARRIVED)
        arrived = self.loglikelihoods >= floor
        # There are no likelihoods while a mass is measured.
        are_few = ~xp.isnan(floor) & (xp.sum(arrived) < _MIN_ARRIVALS)
        are_few &= xp.logical_not(have_others_arrived)
        return are_few | xp.any(arrived & self.uncovered(runs))

    def uncovered(self, runs: Runs) -> jax.Array:
        """Mark those that may be in a mode where `runs` never go."""
        reach = xp.maximum(xp.max(runs.kept.log_ratios), runs.weights.peak)
        is_near = self.loglikelihoods >= _below_mean(runs, _NEAR)
        return xp.isfinite(self.loglikelihoods) & is_near & (self.log_ratios > reach + _MARGIN)


def _below_mean(runs: Runs, num_spreads: float) -> jax.Array:
    loglikelihoods = runs.draws[1]
    return xp.mean(loglikelihoods) - num_spreads * (xp.std(loglikelihoods) + 0.5)
