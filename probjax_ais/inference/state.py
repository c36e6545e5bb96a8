"""What `infer` knows between one stage and the next."""

import dataclasses
import functools
from typing import NamedTuple

import jax

from probjax_ais._jax.arrays import as_float, is_host, xp
from probjax_ais._jax.control import select
from probjax_ais.core.status import Status, first_failure, or_else
from probjax_ais.densities.rounding import MAX_ROUNDING
from probjax_ais.inference.coverage import PriorRuns
from probjax_ais.inference.paths import Origin
from probjax_ais.inference.penalty import Penalty
from probjax_ais.inference.policy import Goal, History, Stage
from probjax_ais.inference.problem import Problem
from probjax_ais.inference.route import Route, Runs
from probjax_ais.references.pool import Pool

# Cliffs stop single runs and climbs. So many pilots that agree, with a search, stand for them.
_ENOUGH_PILOTS = 3


class Search(NamedTuple):
    """What the search for missed modes has found.

    Attributes:
        num_draws: Of the prior, that it has screened; 0 before it.
        has_news: Whether it has added a mode that the last round did not know of.
        has_arrived: Whether many of its climbs have reached the posterior that was known.
        is_crowded: Whether a reference has no room for all the modes that it found.
    """

    num_draws: jax.Array
    has_news: jax.Array
    has_arrived: jax.Array
    is_crowded: jax.Array

    @property
    def is_complete(self) -> jax.Array:
        """Whether it was made, and could act on all that it found."""
        return (self.num_draws > 0) & ~self.is_crowded


class Findings(NamedTuple):
    """What the rounds have learned of the target, besides a route to it.

    Attributes:
        pool: Approximate draws of it, if references are allowed.
        pool_log_evidence: The highest estimate of any pilot.
        prior_runs: The best ends of runs from the prior.
        prior_length: Of the last schedule from the prior.
        is_hurried: Whether the budget cut the last runs from the prior short.
        log_floor: Some round's runs have shown that log Z is no lower than this.
        pilot_floor: Likewise by the pilots since the last exploration began. It is less sure.
        nan_share: Among the last draws of the prior.
        lowest_loglikelihood: That any round has kept.
        has_gradient: False once a pilot has found the gradient NaN at most particles.
        rounding: The typical error that rounding makes in the log posterior.
    """

    pool: Pool | None
    pool_log_evidence: jax.Array
    prior_runs: PriorRuns
    prior_length: jax.Array
    is_hurried: jax.Array
    log_floor: jax.Array
    pilot_floor: jax.Array
    nan_share: jax.Array
    lowest_loglikelihood: jax.Array
    has_gradient: jax.Array
    rounding: jax.Array
    penalty: Penalty
    search: Search

    @property
    def floor(self) -> jax.Array:
        """The least that log Z can be."""
        return xp.maximum(self.log_floor, self.pilot_floor)

    def applied_to(self, problem: Problem) -> Problem:
        """Return the problem, with what is known of its gradient and of any penalty."""
        problem = problem.using_gradient(self.has_gradient)
        return dataclasses.replace(problem, floor=self.penalty.floor)


class Estimation(NamedTuple):
    """The state of the rounds that estimate one integral: the evidence, or a density's mass.

    Attributes:
        stage: That of the round that is under way, or comes next.
        route: Likewise.
        num_batches: Likewise.
        is_sending: Whether that round has begun to send its batches.
        runs: Of that round so far if it `is_sending`, and otherwise of the last.
        spent: The evaluations of all pilots, and of all rounds that are complete.
        status: Of the last pilot.
    """

    stage: jax.Array
    route: Route
    num_batches: jax.Array
    is_sending: jax.Array
    runs: Runs
    spent: jax.Array
    status: jax.Array
    findings: Findings
    history: History

    @classmethod
    def first(cls, problem: Problem, route: Route, num_draws: int) -> "Estimation":
        """Return the state before the first round, which will probe `route`."""
        zero, infinity, no = as_float(0), as_float(xp.inf), xp.array(False)
        findings = Findings(
            pool=problem.blank_pool(problem.pool_size),
            pool_log_evidence=-infinity,
            prior_runs=PriorRuns.none(problem),
            prior_length=infinity,
            is_hurried=xp.array(False),
            log_floor=-infinity,
            pilot_floor=-infinity,
            nan_share=zero,
            lowest_loglikelihood=infinity,
            has_gradient=xp.array(True),
            rounding=zero,
            penalty=Penalty.none(),
            search=Search(zero, no, no, no),
        )
        return cls(
            stage=xp.int32(Stage.PROBE),
            route=route,
            num_batches=xp.int32(2),
            is_sending=xp.array(False),
            runs=Runs.none(problem, num_draws),
            spent=zero,
            status=xp.int32(Status.OK),
            findings=findings,
            history=History.first(),
        )

    @property
    def needs_coverage(self) -> jax.Array:
        """Whether the route starts from a reference that was fitted to an exploration."""
        return (self.route.source.origin == Origin.FITTED) & (self.history.num_explorations > 0)

    @property
    def lacks_pilot(self) -> bool:
        """Whether an ascent has found the reference, and no pilot has come from the prior."""
        has_explored = self.history.num_explorations > 0
        return is_host() and bool(has_explored & (self.findings.prior_length == xp.inf))

    @property
    def lacks_modes(self) -> jax.Array:
        """Whether the last round's runs could not reach a mode that the search has found."""
        source, search = self.route.source, self.findings.search
        if source.fitted is None:
            return xp.array(False)
        return search.has_news | (source.fitted.has_modes & (source.origin != Origin.FITTED))

    def is_at(self, *stages: Stage) -> jax.Array:
        """Whether the stage is one of these."""
        return xp.any(self.stage == xp.array(stages))

    def unless(self, status: jax.Array) -> "Estimation":
        """End with `status`, if that is a failure."""
        ended = self._replace(stage=xp.int32(Stage.DONE), status=status)
        return select(status == Status.OK, self, ended)

    def num_evaluations(self, problem: Problem) -> jax.Array:
        """Return the evaluations so far, those of an unfinished round included."""
        sent = self.route.cost(problem) * as_float(self.runs.weights.num_batches)
        return self.spent + xp.where(self.is_sending, sent, 0)

    def log_evidence(self, goal: Goal) -> jax.Array:
        """Return the last round's estimate of log Z."""
        return self.runs.weights.log_mean + goal.log_offsets[self.route.source.origin]

    def doubt(self, goal: Goal) -> jax.Array:
        """Return a status for what other rounds say against the last one's estimate."""
        highest = self.log_evidence(goal) + 4 * self.runs.weights.stderr
        search = self.findings.search
        have_pilots_arrived = search.is_complete & (self.history.num_explorations >= _ENOUGH_PILOTS)
        is_unexplored = self.findings.prior_runs.cast_doubt(
            self.runs, search.has_arrived | have_pilots_arrived
        )
        return first_failure(
            {
                Status.ROUTES_DISAGREE: highest < self.findings.floor,
                Status.UNEXPLORED: self.needs_coverage & is_unexplored,
            }
        )

    def has_lost_precision(self, goal: Goal) -> jax.Array:
        """Whether rounding moves the log posterior too far for any estimate to stand."""
        return self.findings.rounding > xp.minimum(goal.tolerance / 2, MAX_ROUNDING)

    def verdict(self, goal: Goal) -> jax.Array:
        """Return the status that the last round's estimate deserves."""
        weights, health = self.runs.weights, self.runs.health
        flaw = first_failure(
            {
                Status.ZERO_WEIGHTS: (weights.total == 0) & (self.findings.floor == -xp.inf),
                Status.HEAVY_TAILS: ~weights.is_trusted,
            }
        )
        doubt = xp.where(weights.is_informative, self.doubt(goal), xp.int32(Status.OK))
        sure = first_failure(
            {
                Status.PRECISION_LOST: self.has_lost_precision(goal),
                Status.UNEXPLORED: self.lacks_modes,
            }
        )
        return functools.reduce(or_else, (self.status, health.status, sure, doubt, flaw))
