"""The last stage: from the final round, and the masses that were measured, to the result."""

import dataclasses
from typing import Any, cast

import jax

from probjax_ais._jax.arrays import xp
from probjax_ais._jax.control import select
from probjax_ais.core.status import Status, if_estimate, or_else
from probjax_ais.inference.paths import Origin
from probjax_ais.inference.plan import Plan, Round
from probjax_ais.inference.policy import Goal
from probjax_ais.inference.problem import Problem
from probjax_ais.inference.result import Inference, Traits
from probjax_ais.inference.stages.masses import Mass, goal_given
from probjax_ais.inference.stages.setup import Sample
from probjax_ais.inference.state import Estimation
from probjax_ais.references.search import reach_of

MAX_PRIOR_DRAWS = 256


def sum_up(
    problem: Problem,
    goal: Goal,
    last: Estimation,
    prior: Mass | None,
    own: Mass | None,
    is_replay: bool,
) -> Inference:
    """Return the result, in unconstrained coordinates and without its traits."""
    runs, origin = last.runs, last.route.source.origin
    status, variance = last.verdict(goal_given(goal, prior, own)), runs.weights.stderr**2
    if own is not None:
        status = or_else(status, own.status)
        variance = variance + xp.where(origin == Origin.OWN, own.stderr**2, 0)
    if prior is not None:
        needs_mass = (origin != Origin.PRIOR) | (own is not None)
        status = or_else(status, xp.where(needs_mass, prior.status, Status.OK))
        if not is_replay:  # Many replays would show even so small a bias.
            prior = prior.rounded(within=xp.minimum(xp.sqrt(variance), goal.tolerance / 2))
        variance = variance + xp.where(origin == Origin.PRIOR, 0, prior.stderr**2)
    log_evidence = last.log_evidence(goal_given(goal, prior, own))
    rounding = xp.maximum(
        last.findings.rounding, xp.finfo(log_evidence.dtype).eps * xp.abs(log_evidence)
    )
    stderr = xp.sqrt(variance + rounding**2)

    lacks_gradient = problem.using_gradient(last.findings.has_gradient).lacks_gradient
    rounds = Round(last.route, last.num_batches), prior and prior.round, own and own.round
    particles, loglikelihoods = runs.draws
    search, unknown = last.findings.search, cast(Any, None)
    return Inference(
        particles=particles,
        loglikelihoods=loglikelihoods,
        log_evidence=if_estimate(status, log_evidence),
        log_evidence_stderr=xp.where(status == Status.OK, stderr, xp.nan),
        unchecked_log_evidence=log_evidence,
        status=status,
        plan=Plan(*rounds, lacks_gradient, problem.num_particles),
        num_evaluations=last.spent,
        num_effective_draws=1 / (1 / runs.weights.num_effective + 1 / len(loglikelihoods)),
        nan_share=last.findings.nan_share,
        offender=runs.health.offender,
        traits=unknown,
        search_reach=reach_of(search.num_draws * search.is_complete),
    )


def in_users_terms(
    problem: Problem, sample: Sample, own: Sample | None, free: Inference
) -> Inference:
    """Constrain a result's particles, and add what `update` needs to know of the model."""
    assert free.plan is not None
    lacks_gradient = xp.asarray(free.plan.lacks_gradient)
    law = problem.prior
    offender = law.constrain(free.offender)[0]
    for checked in filter(None, (own, sample)):
        offender = select(checked.status == Status.OK, offender, checked.offender)
    declared = zip(
        problem.model.path.logprior.unpack().supports, jax.tree.leaves(problem.anchor), strict=True
    )
    supports = tuple(support for support, leaf in declared if leaf.size)
    count = min(MAX_PRIOR_DRAWS, len(free.loglikelihoods))
    draws, logdensities = jax.tree.map(lambda x: x[:count], (sample.draws, sample.logdensities))
    draws, log_volumes = law.constrain(draws, count)
    return dataclasses.replace(
        free,
        particles=law.constrain(free.particles, len(free.loglikelihoods))[0],
        offender=offender,
        traits=Traits(supports, lacks_gradient, draws, logdensities - log_volumes, xp.array(False)),
    )
