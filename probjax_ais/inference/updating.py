"""`update`: carrying a finished posterior, and its evidence, to another likelihood."""

from functools import partial
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax.tree_util import Partial

from probjax_ais.adaptation.metric import particle_adaptor
from probjax_ais.core import placement
from probjax_ais.core.checks import check_count, check_key, is_traced
from probjax_ais.core.compilation import compiled
from probjax_ais.core.contract import Adaptor
from probjax_ais.core.packing import Code, pack, pack_function
from probjax_ais.core.pytrees import PyTree, fields_of, pytree_dataclass
from probjax_ais.core.run import run
from probjax_ais.core.status import Status, first_failure, has_failed, if_estimate, or_else
from probjax_ais.inference.gradient_checks import has_reverse_mode
from probjax_ais.inference.result import Inference, raise_failure
from probjax_ais.inference.revival import has_missed_mass, scout
from probjax_ais.inference.supports import Support
from probjax_ais.moves.batch import Columns, Rows
from probjax_ais.moves.crank_nicolson import pcn
from probjax_ais.moves.density import LogDensity, nan_as_zero, scalar
from probjax_ais.moves.ensemble import Move
from probjax_ais.moves.hamiltonian import hmc
from probjax_ais.moves.mapped import as_population_move
from probjax_ais.moves.params import Metric, MoveParams
from probjax_ais.population import particles as population
from probjax_ais.population.batching import safe_batch_size
from probjax_ais.population.layout import Layout
from probjax_ais.tempering.kernel import Sampler
from probjax_ais.tempering.paths import geometric_path
from probjax_ais.tempering.posterior import PosteriorPath
from probjax_ais.tempering.samplers import smc
from probjax_ais.tempering.state import SamplerInfo, SamplerState

_TARGET_ESS, _TARGET_CORRELATION, _MAX_MOVES, _MAX_STEPS = 0.9, 0.1, 100, 2000
_PARTICLES_PER_DENSE_COORDINATE = 20
_NUM_PROBES, _NUM_SCORES = 16, 256


class _Lineage(NamedTuple):
    """The old draw that each particle descends from, and whether the last moves forgot it.

    They did if they took under half their cap on average, so that neither half reached it.
    """

    founders: jax.Array
    has_mixed: jax.Array


@pytree_dataclass
class _Declared:
    """A log prior, cut to the supports that `infer` was given."""

    logprior: Code
    supports: tuple[Support | None, ...]

    def __call__(self, position: PyTree) -> jax.Array:
        value = scalar("logprior", self.logprior)(position)
        leaves = (leaf for leaf in jax.tree.leaves(position) if leaf.size)
        for support, leaf in zip(self.supports, leaves, strict=True):
            if support is not None:
                value = jnp.where(jnp.all(support.contains(leaf)), value, -jnp.inf)
        return value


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

    Data may be appended, revised or dropped. The error bar grows with each update. If a small run
    from the prior finds a mode that the old data had ruled out, the status is `NEW_MODE`. Works
    under `jit` and `vmap`.

    Args:
        key: A random key.
        result: From `infer`, `update` or `load`.
        logprior: The one that `result` was made with.
        old_loglikelihood: Likewise. It is checked against `result.loglikelihoods`.
        new_loglikelihood: That of all the data that now count.
        move: Any move that uses only `target(x)`. By default HMC, or `pcn` without a gradient.
            If the result is traced and its gradient was NaN, pass `pcn()` yourself.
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
    prior = pack(_Declared(pack_function("logprior", logprior), result.traits.supports))
    old = PosteriorPath(prior, pack_function("old_loglikelihood", old_loglikelihood))
    new = PosteriorPath(prior, pack_function("new_loglikelihood", new_loglikelihood))
    lacks_gradient = not is_traced(result.traits.lacks_gradient) and result.traits.lacks_gradient
    carried = _carry(
        key,
        placement.replicate(result.without_plan()),
        old,
        new,
        None if move is None else as_population_move(move),
        check_count("num_copies", num_copies),
        bool(lacks_gradient),
        on_nan,
    )
    if throw:
        raise_failure(carried)
    return carried


def _old_logposterior(path: PosteriorPath, anchor: PyTree, position: PyTree) -> jax.Array:
    """The old result has no mass where this was NaN, and the check on the support must know."""
    return nan_as_zero(path.logposterior(anchor, position))


@partial(compiled, static_argnums=(5, 6, 7))
def _carry(
    key: jax.Array,
    result: Inference,
    old: PosteriorPath,
    new: PosteriorPath,
    move: Any,
    num_copies: int,
    lacks_gradient: bool,
    on_nan: Literal["raise", "reject"],
) -> Inference:
    count, anchor = len(result.loglikelihoods), population.take(result.particles, 0)
    size = num_copies * count
    path = geometric_path(
        Partial(_old_logposterior, old, anchor), Partial(PosteriorPath.logposterior, new, anchor)
    )
    halfway = partial(path, temperature=0.5)
    is_smooth = False
    if move is None:
        dense = _PARTICLES_PER_DENSE_COORDINATE * population.num_coordinates(anchor) <= count
        is_smooth = not lacks_gradient and has_reverse_mode(halfway, anchor)
        move = hmc(4, dense=dense) if is_smooth else pcn()
    batch_size = safe_batch_size(halfway, anchor, size)
    kernel = smc(
        path=path,
        move=move,
        target_ess=_TARGET_ESS,
        target_correlation=_TARGET_CORRELATION,
        num_mcmc_steps=_MAX_MOVES,
        batch_size=batch_size,
        on_nan=on_nan,
    )
    founders = jnp.arange(size, dtype=jnp.int32) // num_copies
    state = kernel.init(key, population.take(result.particles, founders))
    tuning = kernel.default_adaptation()
    run_key, pick_key, scout_key = jax.random.split(key, 3)

    def follow(carry: PyTree, state: PyTree, params: PyTree, info: SamplerInfo) -> PyTree:
        tuning_state, lineage, num_moves = carry
        tuning_state, params = tuning.update(tuning_state, state, params, info)
        lineage = _Lineage(lineage.founders[info.ancestors], info.num_moves < _MAX_MOVES / 2)
        return (tuning_state, lineage, num_moves + info.num_moves), params

    def begin(state: PyTree, params: PyTree) -> PyTree:
        return tuning.init(state, params), _Lineage(founders, jnp.array(True)), jnp.zeros((), float)

    params = _fitted(kernel, state)
    if is_smooth:
        params = _shortened(params, path.logbase, result.particles, batch_size)
    ran = run(run_key, kernel, state, params, _MAX_STEPS, adaptor=Adaptor(begin, follow))
    _, lineage, num_moves = ran.adaptor_state
    stderr, num_effective = _errors(result, lineage)

    chosen = jax.random.choice(pick_key, size, (count,), replace=False)
    particles = population.take(ran.state.particles, chosen)
    log_evidence = result.log_evidence + ran.state.log_evidence
    scouts, scout_cost = scout(scout_key, result.traits.prior_draws, new, anchor, move, batch_size)
    both = jax.tree.map(lambda *x: jnp.concatenate(x), particles, scouts.particles)
    before, after = (_loglikelihoods(side, both, anchor, batch_size) for side in (old, new))
    gains = after - nan_as_zero(before)
    is_incomplete = has_missed_mass(
        scouts, gains[count:], particles, gains[:count], log_evidence, num_effective
    )
    status = or_else(or_else(result.status, _check_likelihood(result, old, batch_size)), ran.status)
    status = or_else(status, first_failure({Status.NEW_MODE: is_incomplete}))
    cost = num_moves * kernel.mutation.move.num_evaluations(ran.params, anchor)
    return Inference(
        particles=particles,
        loglikelihoods=after[:count],
        log_evidence=if_estimate(status, log_evidence),
        log_evidence_stderr=jnp.where(status == Status.OK, stderr, jnp.nan),
        unchecked_log_evidence=log_evidence,
        status=status,
        plan=None,
        num_evaluations=result.num_evaluations
        + 2 * size * (1 + cost)
        + scout_cost
        + 2 * len(gains),
        num_effective_draws=num_effective,
        nan_share=result.nan_share + (1 - result.nan_share) * ran.state.nan_share,
        traits=result.traits,
        offender=ran.state.ledger.offender,
    )


def _fitted(kernel: Sampler, state: SamplerState) -> PyTree:
    """Return params whose metric, if any, is that of the particles."""
    params = kernel.init_params(state)
    if "inverse_mass_matrix" not in fields_of(params):
        return params
    return particle_adaptor().update(None, state, params, None)[1]


def _shortened(
    params: MoveParams, logdensity: Any, draws: PyTree, batch_size: int | None
) -> MoveParams:
    """Fit the step to the scores: the metric spans all modes, and there may be only one stage."""
    layout = Layout.of(draws)
    batch = Columns(layout.to_columns(draws)[:, :_NUM_SCORES], layout, True, batch_size)
    (scores,) = batch.evaluate(logdensity).gradients
    whitened = Metric.unscaled(params, layout).whiten(jnp.where(jnp.isfinite(scores), scores, 0))
    stiffness = jnp.max(jnp.mean(jnp.abs(whitened), axis=1))  # About 0.8 for a Gaussian.
    return params._replace(step_size=params.step_size / jnp.maximum(stiffness, 1))


def _errors(result: Inference, lineage: _Lineage) -> tuple[jax.Array, jax.Array]:
    """Return the new standard error and effective number of draws.

    The families' shares of the final population vary by as much as the estimate does, whether or
    not the moves mix (Chan and Lai). If they do not, the errors of successive updates may all lie
    one way, and the draws keep the errors of their weights.
    """
    count, size = len(result.loglikelihoods), len(lineage.founders)
    shares = jnp.zeros(count).at[lineage.founders].add(1 / size)
    # Draws that are worth fewer than their number are partly copies of each other.
    variance = jnp.sum((shares - 1 / count) ** 2) * count / result.num_effective_draws
    old = result.log_evidence_stderr
    stderr = jnp.where(lineage.has_mixed, jnp.sqrt(old**2 + variance), old + jnp.sqrt(variance))
    kept_error = jnp.where(lineage.has_mixed, 0, 1 / result.num_effective_draws + variance)
    return stderr, 1 / (1 / count + kept_error)


def _loglikelihoods(
    path: PosteriorPath, particles: PyTree, anchor: PyTree, batch_size: int | None
) -> jax.Array:
    likelihood = path.at(jnp.ones(()), anchor).loglikelihood
    return Rows(particles, batch_size).evaluate(scalar("loglikelihood", likelihood)).values[0]


def _check_likelihood(result: Inference, old: PosteriorPath, batch_size: int | None) -> jax.Array:
    probes, stored = jax.tree.map(
        lambda x: x[:_NUM_PROBES], (result.particles, result.loglikelihoods)
    )
    found = _loglikelihoods(old, probes, population.take(probes, 0), batch_size)
    slack = 0.01 + 64 * jnp.finfo(jnp.float32).eps * jnp.abs(stored)
    return first_failure({Status.OTHER_LIKELIHOOD: ~jnp.all(jnp.abs(found - stored) <= slack)})
