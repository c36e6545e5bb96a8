"""Independent runs along a frozen route, in batches. Their mean weight is unbiased for Z."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.tree_util import Partial
from jax.typing import ArrayLike

from probjax_ais._jax.control import select, when
from probjax_ais.core.contract import Adaptor
from probjax_ais.core.pytrees import PyTree
from probjax_ais.core.run import run
from probjax_ais.core.status import Status, unless_zero
from probjax_ais.inference.bridge import Source
from probjax_ais.inference.problem import Problem
from probjax_ais.inference.schedule import Schedule
from probjax_ais.inference.tally import Moments, update_draws
from probjax_ais.population import particles as population
from probjax_ais.population import weights
from probjax_ais.references.pool import Pool
from probjax_ais.tempering.kernel import Sampler
from probjax_ais.tempering.samplers import ais
from probjax_ais.tempering.scheduled import Scheduled
from probjax_ais.tempering.state import SamplerState

_MAX_STEPS = 2**30
_LAST_RATE = Adaptor(
    init=lambda state, params: jnp.zeros((), float),
    update=lambda rate, state, params, info: (info.acceptance_rate.astype(float), params),
)


class Route(NamedTuple):
    """A way to the posterior: AIS in `num_steps` steps, or plain importance sampling in none."""

    source: Source
    schedule: Schedule
    num_steps: jax.Array

    def cost(self, problem: Problem) -> jax.Array:
        """Return the evaluations in one batch."""
        return problem.num_particles * self.schedule.cost(self.num_steps, problem.move_cost)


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
    is_imprecise: jax.Array
    acceptance_rate: jax.Array  # Of the last moves.


class Tally(NamedTuple):
    """The outcome of some batches.

    Attributes:
        moments: Of the weights.
        draws: Equally weighted particles, and their log-likelihoods.
        kept: One run for each place in a batch: after annealing, the one that ended at the
            highest likelihood; without, the last one that had weight.
        num_live: How many runs had weight.
        health: Of the last batch, with the mean `nan_share` of all.
    """

    moments: Moments
    draws: tuple[PyTree, jax.Array]
    kept: Ends
    num_live: jax.Array
    health: Health

    @classmethod
    def empty(cls, problem: Problem, num_draws: int) -> "Tally":
        """Return the outcome of no batches."""

        def copies(count: int) -> tuple[PyTree, jax.Array]:
            particles = jax.tree.map(
                lambda x: jnp.broadcast_to(x, (count, *x.shape)), problem.anchor
            )
            return particles, jnp.full(count, -jnp.inf, float)

        particles, nothing = copies(problem.num_particles)
        pool = Pool.blank(problem.layout.size, len(nothing)) if problem.allows_references else None
        zero = jnp.zeros((), float)
        health = Health(
            jnp.int32(Status.OK), problem.anchor, zero, jnp.array(False), zero + jnp.nan
        )
        return cls(
            Moments.empty(),
            copies(num_draws),
            Ends(particles, nothing, nothing, nothing, pool),
            zero,
            health,
        )


def measure(
    key: jax.Array, problem: Problem, route: Route, num_batches: jax.Array, tally: Tally
) -> Tally:
    """Send populations along `route`, until `tally` has `num_batches` or one fails."""

    def is_open(carry: tuple[jax.Array, Tally]) -> jax.Array:
        return (carry[0] < num_batches) & (carry[1].health.status == Status.OK)

    def add_batch(carry: tuple[jax.Array, Tally]) -> tuple[jax.Array, Tally]:
        index, tally = carry
        draw_key, move_key, pick_key = jax.random.split(jax.random.fold_in(key, index), 3)
        draws, outcome = problem.draw(draw_key, route.source), (tally.kept, tally.health)
        # Under vmap, a lane that has finished must not keep the others waiting.
        num_steps = jnp.where(is_open(carry), route.num_steps, 0)
        outcome = when(num_steps == 0, lambda _: _weigh(move_key, problem, route, draws), outcome)
        frozen = route._replace(num_steps=num_steps)
        outcome = when(num_steps > 0, lambda _: _anneal(move_key, problem, frozen, draws), outcome)
        return index + 1, _add(pick_key, problem, tally, *outcome, num_steps > 0)

    first = tally.moments.num_batches, tally
    return jax.lax.while_loop(is_open, add_batch, first)[1]


def _add(
    key: jax.Array, problem: Problem, tally: Tally, ends: Ends, health: Health, annealed: jax.Array
) -> Tally:
    moments, share = tally.moments.add(ends.log_weights)
    new_draws = ends.particles, ends.loglikelihoods
    draws = when(
        problem.has_likelihood,
        lambda old: update_draws(key, old, new_draws, ends.log_weights, share),
        tally.draws,
    )
    live = weights.is_live(ends.log_weights)
    replaces = live & (~annealed | (ends.loglikelihoods > tally.kept.loglikelihoods))
    kept = population.where(replaces, ends._replace(pool=None), tally.kept._replace(pool=None))
    kept = kept._replace(pool=select(replaces, ends.pool, tally.kept.pool))
    before = tally.health.nan_share
    health = health._replace(
        nan_share=before + (health.nan_share - before) * len(live) / moments.num_runs
    )
    return Tally(moments, draws, kept, tally.num_live + jnp.sum(live, dtype=float), health)


def _weigh(key: jax.Array, problem: Problem, route: Route, draws: PyTree) -> tuple[Ends, Health]:
    sampler = problem.sampler(ais, route.source, num_mcmc_steps=0)
    state = problem.screen(sampler.refresh(sampler.init(key, draws)), route.source)
    return _read(problem, sampler, sampler.step(key, state, None, 1.0)[0], jnp.nan)


def _anneal(key: jax.Array, problem: Problem, route: Route, draws: PyTree) -> tuple[Ends, Health]:
    sampler = problem.sampler(ais, route.source)
    state = problem.screen(sampler.refresh(sampler.init(key, draws)), route.source)
    kernel = Scheduled(
        sampler, Partial(Schedule.at, route.schedule, route.num_steps), route.num_steps
    )
    result = run(key, kernel, (jnp.int32(0), state), None, _MAX_STEPS, adaptor=_LAST_RATE)
    return _read(problem, sampler, result.state[1], result.adaptor_state)


def _read(
    problem: Problem, sampler: Sampler, state: SamplerState, acceptance_rate: ArrayLike
) -> tuple[Ends, Health]:
    assert state.cache is not None
    values, log_weights = state.cache.evaluation.values, state.raw_log_weights
    ends = Ends(state.particles, log_weights, values[1], values[-1], problem.pool_of(state))
    is_imprecise = sampler.finalize(state).status == Status.PRECISION_LOST
    return ends, Health(
        unless_zero(state.status),
        state.ledger.offender,
        state.nan_share,
        is_imprecise,
        jnp.asarray(acceptance_rate, float),
    )
