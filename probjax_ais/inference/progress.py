"""The state between rounds, and the checks that an estimate must pass."""

import enum
from typing import NamedTuple

import jax
import jax.numpy as jnp

from probjax_ais.core.status import Status, first_failure, or_else
from probjax_ais.inference.bridge import Origin
from probjax_ais.inference.measure import Route, Tally
from probjax_ais.inference.problem import Problem
from probjax_ais.inference.witnesses import Witnesses
from probjax_ais.references.pool import Pool

MAX_REFINEMENTS, MAX_REPAIRS = 3, 6


class Phase(enum.IntEnum):
    """What a round does. Each ends by sending batches along the route."""

    PROBE = 0  # Weigh draws of the prior or of the user's reference, to be surveyed next.
    EXPLORE = 1  # Survey from the prior, then send scouts: runs that are never resampled.
    FIT = 2  # Fit a reference to the pool.
    REFINE = 3  # Survey from the reference, and fit again.
    REPAIR = 4  # Spread out from the heaviest runs and the witnesses' leads, and fit again.
    TRIAL = 5
    FINAL = 6
    DONE = 7


class Goal(NamedTuple):
    """What the rounds must achieve, and how many evaluations they may use.

    Attributes:
        log_offsets: By `Origin`, what turns the log of a mean weight into log Z.
    """

    tolerance: jax.Array
    min_effective: jax.Array
    budget: jax.Array
    log_offsets: jax.Array


class Findings(NamedTuple):
    """What the pilots have learned, besides the route.

    Attributes:
        effort: How often the posterior has been explored from the prior.
        prior_length: Of the last schedule from the prior.
        witnesses: The best ends of runs from the prior.
        repairs_left: How often a route that misses part of the posterior may still be repaired.
        log_floor: Some round has shown that log Z is no lower than this.
        pool: Approximate posterior draws, if references are allowed.
        pool_log_evidence: The highest estimate of any survey.
        first_misfit: Of a reference that has yet to be refined; else -inf.
        refinements_left: How often the reference may still be replaced.
        prefers_prior: Whether the prior has beaten the references.
        is_hurried: Whether the budget cut the last scouts' schedule short.
        plain_cost: Of the largest round without annealing.
        min_steps: Fewer steps from a reference have been tried in vain.
    """

    effort: jax.Array
    prior_length: jax.Array
    witnesses: Witnesses
    repairs_left: jax.Array
    log_floor: jax.Array
    pool: Pool | None
    pool_log_evidence: jax.Array
    first_misfit: jax.Array
    refinements_left: jax.Array
    prefers_prior: jax.Array
    is_hurried: jax.Array
    plain_cost: jax.Array
    min_steps: jax.Array


class Progress(NamedTuple):
    """The next round's phase, route and size, and what the rounds so far have left.

    Attributes:
        tally: Of the last round, or of this one so far if it `is_sending` its batches.
        status: Of the last pilot.
        nan_share: Among the last draws of the prior.
        may_fit: Whether a reference can give the evidence at all.
        last_cost: Of reaching the goal, as of the last trial that had fewer steps.
    """

    phase: jax.Array
    route: Route
    num_batches: jax.Array
    num_rounds: jax.Array
    spent: jax.Array
    tally: Tally
    is_sending: jax.Array
    status: jax.Array
    nan_share: jax.Array
    findings: Findings
    may_fit: jax.Array
    last_cost: jax.Array

    @classmethod
    def first(cls, problem: Problem, route: Route, num_draws: int) -> "Progress":
        """Return the state before the first round, which will probe `route`."""
        zero, infinity = jnp.zeros((), float), jnp.full((), jnp.inf, float)
        findings = Findings(
            effort=zero,
            prior_length=infinity,
            witnesses=Witnesses.none(problem),
            repairs_left=jnp.int32(MAX_REPAIRS),
            log_floor=-infinity,
            pool=problem.blank_pool(),
            pool_log_evidence=-infinity,
            first_misfit=-infinity,
            refinements_left=jnp.int32(MAX_REFINEMENTS),
            prefers_prior=jnp.array(False),
            is_hurried=jnp.array(False),
            plain_cost=zero,
            min_steps=zero,
        )
        return cls(
            phase=jnp.int32(Phase.PROBE),
            route=route,
            num_batches=jnp.int32(2),
            num_rounds=jnp.int32(0),
            spent=zero,
            tally=Tally.empty(problem, num_draws),
            is_sending=jnp.array(False),
            status=jnp.int32(Status.OK),
            nan_share=zero,
            findings=findings,
            may_fit=jnp.array(problem.allows_references),
            last_cost=infinity,
        )

    @property
    def needs_witnesses(self) -> jax.Array:
        """Whether the route starts from a reference that was fitted to an exploration."""
        return (self.route.source.origin == Origin.FITTED) & (self.findings.effort > 0)

    def position(self, problem: Problem) -> jax.Array:
        """Return the evaluations so far, those of an unfinished round included."""
        sent = self.route.cost(problem) * self.tally.moments.num_batches
        return self.spent + jnp.where(self.is_sending, sent, 0)

    def log_evidence(self, goal: Goal) -> jax.Array:
        """Return the last round's estimate of log Z."""
        return self.tally.moments.log_mean + goal.log_offsets[self.route.source.origin]

    def doubt(self, goal: Goal) -> jax.Array:
        """Return a status for what other rounds say against the last one's estimate."""
        highest = self.log_evidence(goal) + 4 * self.tally.moments.stderr
        is_unexplored = self.findings.witnesses.cast_doubt(self.tally)
        return first_failure(
            {
                Status.ROUTES_DISAGREE: highest < self.findings.log_floor,
                Status.UNEXPLORED: self.needs_witnesses & is_unexplored,
            }
        )

    def verdict(self, goal: Goal) -> jax.Array:
        """Return the status that the last round's estimate deserves."""
        moments, health = self.tally.moments, self.tally.health
        flaw = first_failure(
            {
                Status.ZERO_WEIGHTS: (moments.total == 0) & jnp.isneginf(self.findings.log_floor),
                Status.HEAVY_TAILS: ~moments.is_trusted,
                Status.PRECISION_LOST: health.is_imprecise,
            }
        )
        doubt = jnp.where(moments.is_informative, self.doubt(goal), Status.OK)
        return or_else(or_else(self.status, health.status), or_else(doubt, flaw))
