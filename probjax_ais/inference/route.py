"""A way to the posterior, and what independent runs along it have found."""

from typing import NamedTuple

import jax

from probjax_ais._jax.arrays import as_float, xp
from probjax_ais.core.pytrees import PyTree
from probjax_ais.core.status import Status
from probjax_ais.inference.paths import Source
from probjax_ais.inference.problem import Problem
from probjax_ais.population.weight_moments import WeightMoments
from probjax_ais.references.pool import Pool
from probjax_ais.tempering.schedule import Schedule


class Route(NamedTuple):
    """AIS from `source` in `num_steps` steps, or plain importance sampling in none."""

    source: Source
    schedule: Schedule
    num_steps: jax.Array

    def cost(self, problem: Problem) -> jax.Array:
        """Return the evaluations in one batch."""
        return problem.num_particles * self.schedule.cost(self.num_steps, problem.move_cost)

    def within(self, problem: Problem, budget: jax.Array) -> "Route":
        """Shorten the runs, if a pilot has left too little of the budget for one batch of them."""
        share = budget / self.cost(problem)
        shorter = self._replace(
            num_steps=(0.8 * xp.minimum(share, 1) * self.num_steps).astype(xp.int32)
        )
        num_steps = xp.where(shorter.cost(problem) > budget, 0, shorter.num_steps)
        return self._replace(num_steps=xp.where(share < 1, num_steps, self.num_steps))


class Ends(NamedTuple):
    """Where n runs ended: their unnormalised weights, and the posterior over the source there."""

    particles: PyTree
    log_weights: jax.Array
    log_ratios: jax.Array
    loglikelihoods: jax.Array
    pool: Pool | None


class Health(NamedTuple):
    """How a batch fared."""

    status: jax.Array
    offender: PyTree
    nan_share: jax.Array
    acceptance_rate: jax.Array  # Of the last moves.


class Runs(NamedTuple):
    """The outcome of some batches of runs.

    Attributes:
        weights: Their moments.
        draws: Equally weighted particles, and their log-likelihoods.
        kept: One run for each place in a batch: after annealing, the one that ended at the
            highest likelihood; without, the last one that had weight.
        num_live: How many runs had weight.
        health: Of the last batch, with the mean `nan_share` of all.
    """

    weights: WeightMoments
    draws: tuple[PyTree, jax.Array]
    kept: Ends
    num_live: jax.Array
    health: Health

    @classmethod
    def none(cls, problem: Problem, num_draws: int) -> "Runs":
        """Return the outcome of no batches."""

        def copies(count: int) -> tuple[PyTree, jax.Array]:
            particles = jax.tree.map(lambda x: xp.repeat(x[None], count, 0), problem.anchor)
            return particles, xp.full(count, -xp.inf, float)

        particles, nothing = copies(problem.num_particles)
        kept = Ends(particles, nothing, nothing, nothing, problem.blank_pool(len(nothing)))
        zero, ok = as_float(0), xp.int32(Status.OK)
        health = Health(ok, problem.anchor, zero, as_float(xp.nan))
        return cls(WeightMoments.empty(), copies(num_draws), kept, zero, health)
