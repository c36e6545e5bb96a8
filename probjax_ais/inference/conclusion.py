"""From the last round of `infer`, and the masses that it measured, to the result."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from probjax_ais.core.pytrees import select
from probjax_ais.core.status import Status, if_estimate, or_else
from probjax_ais.inference.bridge import Origin
from probjax_ais.inference.masses import Mass
from probjax_ais.inference.plan import Plan, Round
from probjax_ais.inference.progress import Goal, Progress
from probjax_ais.inference.result import Inference, Traits
from probjax_ais.inference.setup import Setup

_MAX_SCOUTS = 256


def given_masses(goal: Goal, prior: Mass | None, own: Mass | None) -> Goal:
    """Correct each source for the masses, and leave room in the tolerance for their errors."""
    if prior is None:
        return goal
    # The inverse of an unbiased estimate is too high by its variance.
    fitted = -(prior.log + prior.stderr**2)
    own_log, own_stderr = (0, 0) if own is None else own[:2]
    variance = goal.tolerance**2 - prior.stderr**2 - own_stderr**2
    return goal._replace(
        tolerance=jnp.sqrt(jnp.maximum(variance, goal.tolerance**2 / 2)),
        log_offsets=jnp.stack([jnp.zeros_like(fitted), fitted, fitted + own_log]),
    )


def sum_up(
    setup: Setup, last: Progress, goal: Goal, prior: Mass | None, own: Mass | None, is_replay: bool
) -> Inference:
    """Return the result."""
    problem, tally, origin = setup.problem, last.tally, last.route.source.origin
    sums = tally.moments
    status = last.verdict(given_masses(goal, prior, own))
    variance = sums.stderr**2
    if own is not None:
        status = or_else(status, own.status)
        variance += jnp.where(origin == Origin.OWN, own.stderr**2, 0)
    if prior is not None:
        needs_mass = (origin != Origin.PRIOR) | (own is not None)
        status = or_else(status, jnp.where(needs_mass, prior.status, Status.OK))
        if not is_replay:  # Many replays would show even so small a bias.
            prior = prior.rounded(within=jnp.minimum(jnp.sqrt(variance), goal.tolerance / 2))
        variance += jnp.where(origin == Origin.PRIOR, 0, prior.stderr**2)
    log_evidence = last.log_evidence(given_masses(goal, prior, own))
    rounding = jnp.finfo(log_evidence.dtype).eps * log_evidence

    particles, loglikelihoods = tally.draws
    unknown: Any = None
    free = Inference(
        particles=particles,
        loglikelihoods=loglikelihoods,
        log_evidence=if_estimate(status, log_evidence),
        log_evidence_stderr=jnp.where(
            status == Status.OK, jnp.sqrt(variance + rounding**2), jnp.nan
        ),
        unchecked_log_evidence=log_evidence,
        status=status,
        plan=Plan(
            Round(last.route, last.num_batches),
            prior and prior.round,
            own and own.round,
            unknown,
            problem.num_particles,
        ),
        num_evaluations=last.spent,
        num_effective_draws=1 / (1 / sums.num_effective + 1 / len(loglikelihoods)),
        nan_share=last.nan_share,
        offender=tally.health.offender,
        traits=unknown,
    )
    return in_users_terms(setup, free)


def in_users_terms(setup: Setup, free: Inference) -> Inference:
    """Constrain a result's particles, and add what the setup knows of the model."""
    assert free.plan is not None
    problem, loglikelihoods = setup.problem, free.loglikelihoods
    offender = problem.prior.constrain(free.offender)[0]
    for sample in filter(None, (setup.own, setup.prior)):
        offender = select(sample.status == Status.OK, offender, sample.offender)
    declared = zip(problem.prior.supports, jax.tree.leaves(problem.anchor), strict=True)
    supports = tuple(support for support, leaf in declared if leaf.size)
    constrain = jax.vmap(lambda free: problem.prior.constrain(free)[0])
    scouts = jax.tree.map(lambda x: x[: min(_MAX_SCOUTS, len(loglikelihoods))], setup.prior.draws)
    return dataclasses.replace(
        free,
        particles=constrain(free.particles),
        plan=dataclasses.replace(free.plan, lacks_gradient=setup.lacks_gradient),
        offender=offender,
        traits=Traits(supports, setup.lacks_gradient, constrain(scouts)),
    )
