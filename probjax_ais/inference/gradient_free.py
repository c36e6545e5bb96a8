"""`infer` without a gradient: adaptive importance sampling, and annealing if that stalls."""

import dataclasses
import os
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from probjax_ais._jax.arrays import on_host
from probjax_ais.core.pytrees import PyTree, Static
from probjax_ais.core.status import Status, has_failed, if_estimate
from probjax_ais.densities.rounding import MAX_ROUNDING
from probjax_ais.inference import driver
from probjax_ais.inference.advice import External
from probjax_ais.inference.cautions import warn_if_not_logged
from probjax_ais.inference.importance.calls import Calls
from probjax_ais.inference.importance.conclusion import Outcome
from probjax_ais.inference.importance.derived import stacked
from probjax_ais.inference.importance.job import Job
from probjax_ais.inference.importance.layers import Circles, Geometry
from probjax_ais.inference.importance.prior_mass import log_mass
from probjax_ais.inference.importance.resuming import SUBFOLDER
from probjax_ais.inference.importance.sampler import MAX_SIZE, sample
from probjax_ais.inference.importance.target import Answer, Target
from probjax_ais.inference.problem import Problem
from probjax_ais.inference.request import Request, Shapes
from probjax_ais.inference.result import Inference, Traits
from probjax_ais.inference.stages.conclusion import MAX_PRIOR_DRAWS
from probjax_ais.population.particles import lower

# Maps a budget to the result of annealing.
type Anneal = Callable[[float], Inference]

# How many points a JAX model's program takes.
_WIDTH = 32
_MAX_UNRESOLVED = 0.002


def solve_external(
    model: External, job: Job | None, budget: float, num_draws: int, anneal: Anneal
) -> Inference:
    """Solve a model outside JAX. Without a `job`, the call asks for annealing."""
    target, spent = model.target, 0
    with model.working():
        if job is not None and target.size <= MAX_SIZE:
            outside = target._replace(loglikelihood=_with_present_settings(target.loglikelihood))
            outcome = driver.execute(None, sample, outside, job)
            if not _needs_annealing(outcome, job):
                draws = target.sample_prior(job.rng(2), min(MAX_PRIOR_DRAWS, job.num_draws))
                traits = Traits((None,), np.True_, draws, target.logprior(draws), np.False_)
                result = dataclasses.replace(_result(outcome, 0.0), traits=traits)
                warn_if_not_logged(result, outcome.lowest_loglikelihood, 1)
                return _unless_unresolved(model, result)
            spent = outcome.num_calls
        before, calls = model.num_calls, Calls(target, np.inf)
        result = anneal(budget - spent - num_draws)
        derived = calls.evaluate(result.particles[:1])[1][0]
        if derived is not None:
            derived = stacked(calls.evaluate(result.particles)[1])
        count = np.float64(spent + model.num_calls - before)
    traits = result.traits._replace(was_widened=np.False_)
    result = dataclasses.replace(result, num_evaluations=count, derived=derived, traits=traits)
    return _unless_unresolved(model, result)


def suits(shapes: Shapes, path: Any) -> bool:
    """Whether a JAX model is small and real, and no checkpoint has begun to anneal it."""
    leaves = shapes.particle.leaves
    is_real = all(leaf.dtype in (np.float32, np.float64) for leaf in leaves)
    if not (is_real and 0 < sum(x.size for x in leaves) <= MAX_SIZE):
        return False
    names = os.listdir(path) if isinstance(path, str | os.PathLike) and os.path.isdir(path) else []
    return SUBFOLDER in names or not any(name.startswith("probjax_ais_") for name in names)


def solve_jax(
    job: Job, request: Request, shapes: Shapes, wishes: driver.Wishes, anneal: Anneal
) -> Inference:
    """Solve a JAX model that `suits`."""
    narrow = shapes._replace(profile=shapes.profile._replace(width=_WIDTH, call_width=_WIDTH))
    wishes = wishes._replace(bounds=job.plan and job.plan.bounds)
    config, _ = driver.execute(None, driver.begin, job.words, request, Static(narrow), wishes)
    if has_failed(config.prior.status):
        return anneal(job.budget)  # It reports that at once.
    left = job._replace(budget=job.budget - _WIDTH)
    found = driver.execute(None, _sample_jax, config, left, shapes.num_terms)
    if isinstance(found, Inference):
        return dataclasses.replace(jax.device_put(found.without_plan()), plan=found.plan)
    result = anneal(job.budget - found)
    return dataclasses.replace(result, num_evaluations=result.num_evaluations + found)


def _sample_jax(config: driver.Config, job: Job, num_terms: int) -> Inference | int:
    """Return the result, or the calls that were spent in vain."""
    problem, tolerance = config.problem, job.goal.tolerance
    target, mass, mass_error = _as_target(problem), 0.0, 0.0
    if not problem.is_normalised:
        mass, mass_error = log_mass(job.rng(3), target)
        if not mass_error < tolerance / 2 and job.plan is None:
            return 0
        if abs(mass) < min(3 * mass_error, tolerance / 2):
            mass = mass_error = 0.0
    goal = job.goal._replace(tolerance=np.sqrt(max(tolerance**2 - mass_error**2, tolerance**2 / 4)))
    normalised = target._replace(logprior=lambda points: target.logprior(points) - mass)
    outcome = sample(normalised, job._replace(goal=goal))
    if _needs_annealing(outcome, job):
        return outcome.num_calls

    def as_particles(points: np.ndarray) -> PyTree:
        return problem.layout.from_columns(points.T)

    draws = as_particles(outcome.draws.points)
    values = outcome.draws.loglikelihoods.astype(problem.layout.dtype)
    rounding = float(problem.model.rounding_error(draws, values))
    rounding = max(rounding, float(problem.model.unresolved_mass(draws, job.num_draws)))
    if outcome.status == Status.OK and rounding > min(tolerance / 2, MAX_ROUNDING):
        outcome = outcome._replace(status=Status.PRECISION_LOST)
    result = dataclasses.replace(
        _result(
            outcome._replace(num_calls=outcome.num_calls + _WIDTH), np.hypot(mass_error, rounding)
        ),
        particles=draws,
        offender=lower(as_particles(outcome.offender[None])),
    )
    warn_if_not_logged(result, outcome.lowest_loglikelihood, num_terms)
    return driver.in_users_terms(config, result)


def _as_target(problem: Problem) -> Target:
    def evaluate(points: np.ndarray, has_likelihood: bool) -> np.ndarray:
        found = problem.model.evaluate(problem.columns(points.T), problem.anchor, has_likelihood)
        return np.asarray(found.values[has_likelihood], float)

    def sample_prior(rng: np.random.Generator, count: int) -> np.ndarray:
        draws = problem.sample_prior(rng.integers(2**32, size=2, dtype=np.uint32), count)
        return np.array(
            problem.layout.to_columns(problem.prior.unconstrain(draws)).T[:count], float
        )

    def answers(points: np.ndarray) -> Iterator[Answer]:
        for start in range(0, len(points), _WIDTH):
            values = evaluate(points[start : start + _WIDTH], True)
            yield from ((row, value, None) for row, value in enumerate(values, start))

    def logprior(points: np.ndarray) -> np.ndarray:
        return evaluate(points, False) if len(points) else np.zeros(0)

    middles, periods = np.array(problem.prior.circles(problem.layout) or [[], []], float)
    indices = np.flatnonzero(np.isfinite(periods))
    circles = Circles(indices, (middles - periods / 2)[indices], periods[indices])
    return Target(problem.layout.size, sample_prior, logprior, answers, Geometry(circles), _WIDTH)


def _needs_annealing(outcome: Outcome, job: Job) -> bool:
    return outcome.has_stalled and job.budget - outcome.num_calls > 16 * job.goal.num_particles


def _result(outcome: Outcome, more_error: float) -> Inference:
    """Return a result in the target's coordinates, without its traits."""
    moments, status = outcome.moments, np.int32(outcome.status)
    with on_host():
        stderr = np.hypot(moments.stderr, more_error) if status == Status.OK else np.nan
        return Inference(
            particles=outcome.draws.points,
            loglikelihoods=outcome.draws.loglikelihoods,
            log_evidence=if_estimate(status, moments.log_mean),
            log_evidence_stderr=np.float64(stderr),
            unchecked_log_evidence=moments.log_mean,
            status=status,
            plan=outcome.plan,
            num_evaluations=np.float64(outcome.num_calls + outcome.num_probes),
            num_effective_draws=1 / (1 / moments.num_effective + 1 / len(outcome.draws.points)),
            nan_share=np.float64(outcome.nan_share),
            offender=outcome.offender,
            traits=None,
            search_reach=np.float64(1),
            derived=outcome.derived,
        )


def _unless_unresolved(model: External, result: Inference) -> Inference:
    if has_failed(result.status) or model.is_unresolved(result.particles).mean() < _MAX_UNRESOLVED:
        return result
    nan, status = np.float64(np.nan), np.int32(Status.BEYOND_PRIOR)
    return dataclasses.replace(result, status=status, log_evidence=nan, log_evidence_stderr=nan)


def _with_present_settings(
    loglikelihood: Callable[[np.ndarray], Iterator[Answer]],
) -> Callable[[np.ndarray], Iterator[Answer]]:
    """Let a user's code keep the threads and floating-point warnings that our own work drops."""
    errors, threads = np.geterr(), driver.thread_pools().info()

    def answers(points: np.ndarray) -> Iterator[Answer]:
        with on_host(False), np.errstate(**errors), driver.thread_pools().limit(limits=threads):
            yield from loglikelihood(points)

    return answers
