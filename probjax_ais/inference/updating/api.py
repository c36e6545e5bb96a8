"""`update`: SMC from the old draws, with an error bar from their family trees."""

import dataclasses
from functools import partial
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp

from probjax_ais._jax import control
from probjax_ais._jax.arrays import add_at, as_float, xp
from probjax_ais._jax.explicit_axes import replicate
from probjax_ais.core import placement
from probjax_ais.core.checks import check_count, check_key, is_tracing
from probjax_ais.core.compilation import compiled, one_snapshot
from probjax_ais.core.packing import pack, pack_function
from probjax_ais.core.precision import can_widen, is_wide
from probjax_ais.core.pytrees import PyTree, Static
from probjax_ais.core.status import Status, first_failure, has_failed, if_estimate, or_else
from probjax_ais.densities.density import LogDensity, nan_as_zero
from probjax_ais.densities.posterior import PosteriorPath
from probjax_ais.densities.rounding import MAX_ROUNDING
from probjax_ais.inference import driver, widening
from probjax_ais.inference.model import Model, Profile
from probjax_ais.inference.problem import suits_host
from probjax_ais.inference.result import Inference, raise_failure
from probjax_ais.inference.tuned_smc import TunedSmc, has_usable_gradient
from probjax_ais.inference.updating import revival, search
from probjax_ais.inference.updating.checks import check_model, terms_at
from probjax_ais.inference.updating.path import Change, Declared
from probjax_ais.inference.updating.refit import refit
from probjax_ais.moves.adaptive_hmc import AdaptiveHmc
from probjax_ais.moves.ensemble import Move, PopulationMove
from probjax_ais.moves.mapped import as_population_move
from probjax_ais.population import particles as population
from probjax_ais.population.layout import Layout
from probjax_ais.population.noise import Noise, fork, words_of
from probjax_ais.population.reweighting import rejects_nan
from probjax_ais.references.search import MAX_SEARCH_SIZE
from probjax_ais.tempering.kernel import Sampler
from probjax_ais.tempering.samplers import smc
from probjax_ais.tempering.state import initial_state

_TARGET_ESS, _TARGET_CORRELATION, _MAX_MOVES, _MAX_STEPS = 0.9, 0.1, 100, 2000
_PARTICLES_PER_DENSE_COORDINATE = 20
# The particles in one call of a model: as many as a result keeps draws of its prior.
_WIDTH = 256


def update(
    key: jax.Array,
    result: Inference,
    logprior: LogDensity,
    old_loglikelihood: LogDensity,
    new_loglikelihood: LogDensity,
    *,
    move: Move | None = None,
    num_copies: int = 4,
    on_nan: Literal["raise", "reject"] = "raise",
    throw: bool = True,
) -> Inference:
    """Return the posterior and evidence under a new likelihood, by SMC from the old posterior.

    Data may be appended, revised or dropped. The error bar grows with each update. If a search
    finds a mode that the old draws lack, it starts afresh with `infer`. It works under `jit` and
    `vmap` too, where such a mode gives the status `NEW_MODE`.

    Args:
        key: A random key.
        result: From `infer`, `update` or `load`.
        logprior: The one that `result` was made with. It is checked against draws of that prior.
        old_loglikelihood: Likewise. It is checked against `result.loglikelihoods`.
        new_loglikelihood: That of all the data that now count.
        move: Any move that uses only `target(x)`. By default, that of `infer`.
        num_copies: The population is this many times the number of draws.
        on_nan: Whether a NaN of the new likelihood at a draw is a failure or counts as zero.
        throw: Whether to raise on failure. Under a trace, check the status instead.

    Returns:
        An `Inference` with as many draws, and no plan.
    """
    key = check_key(key)
    if not isinstance(result, Inference) or jnp.ndim(result.status):
        raise TypeError(f"result must be one result of infer or update, but got {result!r}.")
    if has_failed(result.status):
        raise ValueError(f"A result that has failed cannot be updated: {result!r}.")
    rejects_nan(on_nan)
    check_count("num_copies", num_copies)
    prior = pack(Declared(pack_function("logprior", logprior), result.traits.supports))
    paths = (
        PosteriorPath(prior, pack_function("old_loglikelihood", old_loglikelihood)),
        PosteriorPath(prior, pack_function("new_loglikelihood", new_loglikelihood)),
    )
    own_move = None if move is None else as_population_move(move)
    carry = partial(_update, key, result, paths, own_move, Static((num_copies, on_nan)))
    carried = widening.widened(carry) if can_widen() and is_wide(result.particles) else carry()
    if throw:
        raise_failure(carried)
    return carried


def _update(
    key: jax.Array,
    result: Inference,
    paths: tuple[PosteriorPath, PosteriorPath],
    move: PopulationMove | None,
    options: Static,
) -> Inference:
    result, layout = replicate(result.without_plan()), Layout.of_any(result.particles)
    is_local = all(getattr(x, "is_fully_addressable", True) for x in _concrete_leaves(result))
    with one_snapshot():
        models = tuple(
            Model(path, _profile(path, Static((layout, move is None))).value) for path in paths
        )
        args = words_of(key), result, *models, move, options
        if move is None and is_local and suits_host(layout.size, len(result.loglikelihoods)):
            carried = driver.execute(None, _carry, *args)
        else:
            carried = placement.compile_at(None, _carry, *args)
    if is_tracing() or not is_local:
        return carried
    needs_refit = int(carried.status) in (Status.NEW_MODE, Status.PRECISION_LOST)
    if needs_refit and population.is_real(result.particles):
        carried = refit(key, carried, paths[1], options.value[1])
    return carried if carried.traits.was_widened else jax.device_put(carried)


def _concrete_leaves(tree: PyTree) -> list[Any]:
    return [] if is_tracing() else jax.tree.leaves(tree)


@compiled
def _profile(path: PosteriorPath, wishes: Static) -> Static:
    layout, wants_gradient = wishes.value
    position = jax.tree.unflatten(layout.structure, layout.leaves)
    if wants_gradient:
        Layout.of_one(position)  # Refuses values that are not real.
    return Static(Profile.of(path, position, _WIDTH, None, wants_gradient))


class _Lineage(NamedTuple):
    """The old draw that each particle descends from, and whether the last moves forgot it."""

    founders: jax.Array
    has_mixed: jax.Array


def _carry(
    key: jax.Array,
    result: Inference,
    old: Model,
    new: Model,
    move: PopulationMove | None,
    options: Static,
) -> Inference:
    (num_copies, on_nan), (key, result) = options.value, jax.tree.map(xp.asarray, (key, result))
    count, anchor = len(result.loglikelihoods), population.take(result.particles, 0)
    if move is None:
        is_smooth = old.profile.has_reverse_mode and new.profile.has_reverse_mode
        size = population.num_coordinates(anchor)
        move = AdaptiveHmc(
            xp.array(is_smooth), is_smooth, _PARTICLES_PER_DENSE_COORDINATE * size <= count
        )

    def sampler(move: Any) -> Sampler:
        options: dict[str, Any] = {
            "target_ess": _TARGET_ESS,
            "target_correlation": _TARGET_CORRELATION,
        }
        options |= {"batch_size": new.profile.batch_size, "on_nan": on_nan}
        return smc(path=Change.of(old, new, anchor), move=move, **options)

    founders = xp.arange(num_copies * count, dtype=xp.int32) // num_copies
    start = sampler(move).refresh(initial_state(population.take(result.particles, founders), 0.0))
    if isinstance(move, AdaptiveHmc):
        move = move.using_gradient(has_usable_gradient(start))
    status = or_else(result.status, check_model(fork(key, 0), result, old, anchor))
    run, lineage = _temper(fork(key, 1), sampler(move), start._replace(status=status), founders)
    end = sampler(move).finalize(run.population)
    stderr, num_effective = _errors(result, lineage)

    shuffled = xp.argsort(Noise.of(fork(key, 2), len(founders)).word())
    particles = population.take(end.particles, shuffled[:count])
    log_evidence = result.log_evidence + end.log_evidence
    from_prior = Change.of(None, new, anchor)
    others = revival.anneal_prior(
        fork(key, 3), result.traits.prior_draws, from_prior, move, new.profile.batch_size
    )
    both = jax.tree.map(lambda *x: xp.concatenate(x), particles, others.population.particles)
    before, after = (terms_at(model, both, anchor)[1] for model in (old, new))
    gains = after - nan_as_zero(before)
    is_incomplete = revival.has_missed_mass(
        others.population, gains[count:], particles, gains[:count], log_evidence, num_effective
    )
    found = search.Finding(xp.array(False), as_float(1), as_float(0))
    if new.profile.has_reverse_mode and population.num_coordinates(anchor) <= MAX_SEARCH_SIZE:
        look = partial(search.look_for_modes, fork(key, 4), new, anchor, particles)
        found = control.when(
            end.status == Status.OK, lambda _: look(result.traits.prior_draws), found
        )
    rounding = new.rounding_error(particles, after[:count])
    stderr = xp.hypot(stderr, rounding)
    failures = {
        Status.PRECISION_LOST: rounding > MAX_ROUNDING,
        Status.STEP_CAP: end.temperature != 1,
        Status.NEW_MODE: is_incomplete | found.has_news,
    }
    status = or_else(end.status, first_failure(failures))
    spent = (
        2 * (run.num_evaluations + len(gains))
        + count
        + others.num_evaluations
        + found.num_evaluations
        + _WIDTH
    )
    return dataclasses.replace(
        result,
        particles=particles,
        loglikelihoods=after[:count],
        log_evidence=if_estimate(status, log_evidence),
        log_evidence_stderr=xp.where(status == Status.OK, stderr, xp.nan),
        unchecked_log_evidence=log_evidence,
        status=status,
        num_evaluations=result.num_evaluations + spent,
        num_effective_draws=num_effective,
        nan_share=result.nan_share + (1 - result.nan_share) * end.nan_share,
        offender=end.bookkeeping.offender,
        search_reach=found.reach,
    )


def _temper(
    key: jax.Array, sampler: Sampler, start: PyTree, founders: jax.Array
) -> tuple[TunedSmc, _Lineage]:
    def step(carry: tuple[TunedSmc, PyTree, _Lineage]) -> tuple[TunedSmc, PyTree, _Lineage]:
        run, older, lineage = carry
        # A metric that was fitted to the very particles that it moves would bias log Z.
        lagged = run.params
        if isinstance(sampler.mutation.move, AdaptiveHmc):
            lagged = lagged._replace(inverse_mass_matrix=older.inverse_mass_matrix, mean=older.mean)
        new, info = run._replace(params=lagged).step(key, sampler, _MAX_MOVES)
        # Under half the cap on average, so that neither half of a split population reached it.
        has_mixed = info.num_moves < _MAX_MOVES / 2
        return (
            new,
            run.params,
            _Lineage(population.take(lineage.founders, info.ancestors), has_mixed),
        )

    run = TunedSmc.start(sampler, start)
    first = run, run.params, _Lineage(founders, xp.array(True))
    run, _, lineage = control.while_loop(lambda carry: carry[0].is_open(_MAX_STEPS), step, first)
    return run, lineage


def _errors(result: Inference, lineage: _Lineage) -> tuple[jax.Array, jax.Array]:
    """Return the new standard error and effective number of draws.

    The families' shares of the final population vary by as much as the estimate does, whether or
    not the moves mix (Chan and Lai). If they do not, the errors of successive updates may all lie
    one way, and the draws keep the errors of their weights.
    """
    count, size = len(result.loglikelihoods), len(lineage.founders)
    shares = add_at(xp.zeros(count, float), lineage.founders, 1 / size)
    # Draws that are worth fewer than their number are partly copies of each other.
    variance = xp.sum((shares - 1 / count) ** 2) * count / result.num_effective_draws
    old = result.log_evidence_stderr
    stderr = xp.where(lineage.has_mixed, xp.sqrt(old**2 + variance), old + xp.sqrt(variance))
    kept_error = xp.where(lineage.has_mixed, 0, 1 / result.num_effective_draws + variance)
    return stderr, 1 / (1 / count + kept_error)
