"""`smc` and `ais`: checks of their arguments, and the choices that tell them apart."""

import dataclasses
from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from probjax_ais.core.checks import check_batch_size, check_count, check_fraction, check_values
from probjax_ais.core.packing import pack_function
from probjax_ais.core.pytrees import PyTree
from probjax_ais.densities.density import LogDensity
from probjax_ais.densities.paths import FunctionPath, Path
from probjax_ais.densities.posterior import PosteriorPath
from probjax_ais.moves.ensemble import Move
from probjax_ais.moves.mapped import as_population_move
from probjax_ais.moves.sweep import Patience
from probjax_ais.population.resampling import Scheme, systematic
from probjax_ais.population.reweighting import rejects_nan
from probjax_ais.population.selection import Selection
from probjax_ais.tempering.kernel import Sampler
from probjax_ais.tempering.mutation import Mutation

_DEFAULT_NUM_MOVES = 10
_DEFAULT_MOVE_CAP = 100


def smc(
    logprior: LogDensity | None = None,
    loglikelihood: LogDensity | None = None,
    *,
    move: Move,
    path: Callable[[PyTree, jax.Array], ArrayLike] | None = None,
    num_mcmc_steps: int | None = None,
    target_correlation: float | None = None,
    target_ess: float | None = None,
    final_temperature: Any = 1.0,
    waste_free: int | None = None,
    batch_size: int | None = None,
    resampling: Scheme = systematic,
    resampling_threshold: float | None = None,
    on_nan: Literal["raise", "reject"] = "raise",
) -> Sampler:
    """Tempered sequential Monte Carlo: each step reweights, resamples and moves.

    It targets `logprior(x) + sum(temperature * loglikelihood(x))`, and estimates log Z, the
    log of the mean likelihood under the law of the initial particles.

    Args:
        logprior: Maps one particle to a number; -inf outside the support.
        loglikelihood: Maps one particle to a number, or to a vector with a term for each
            observation. It never sees a point outside the prior's support.
        move: Maps a log density to an MCMC kernel, as `hmc()` or a `custom_move` does.
        path: In place of the two densities, any `path(x, temperature) -> log density`.
        num_mcmc_steps: Moves in each step, and 0 is allowed. By default each step makes 10, and
            doubles that until the particles have mixed, up to 1,280.
        target_correlation: If given, each step moves until no coordinate is correlated with its
            start by more than this, up to `num_mcmc_steps` times: then 100 by default.
        target_ess: If given, each step goes as far towards `final_temperature` as keeps this
            fraction of effective particles. Otherwise pass `args=(schedule,)` to `run`.
        final_temperature: Where a run with `target_ess` stops: a number, or a vector for
            data tempering.
        waste_free: If `p`, resample n / p particles, move each `p - 1` times, and keep all.
        batch_size: Evaluate the model at no more than this many particles at once.
        resampling: A scheme from `probjax_ais.resampling`, or a function like them.
        resampling_threshold: If given, resample only when the ESS fraction is below it.
        on_nan: Whether a NaN density at a live particle stops the run or zeroes its weight.

    Example:
        >>> from probjax_ais import hmc, run
        >>> kernel = smc(
        ...     lambda x: -x**2 / 2, lambda x: -((x - 2) ** 2) / 2, move=hmc(4), target_ess=0.7
        ... )
        >>> key, draw_key = jax.random.split(jax.random.key(0))
        >>> state = kernel.init(key, jax.random.normal(draw_key, (4096,)))
        >>> result = run(key, kernel, state, kernel.init_params(state), 100)
        >>> bool(abs(result.log_evidence - (-1 - jnp.log(2) / 2)) < 0.1)
        True
    """
    if target_ess is not None:
        check_fraction("target_ess", target_ess)
    if resampling_threshold is not None:
        check_fraction("resampling_threshold", resampling_threshold, allow_one=True)
    check_values("final_temperature", final_temperature, np.isfinite, "finite")
    if isinstance(final_temperature, list | tuple):
        final_temperature = jnp.asarray(final_temperature, float)

    num_moves = _DEFAULT_NUM_MOVES if num_mcmc_steps is None else num_mcmc_steps
    if target_correlation is not None:
        check_fraction("target_correlation", target_correlation)
        num_moves = _DEFAULT_MOVE_CAP if num_mcmc_steps is None else num_mcmc_steps
    if waste_free is not None:
        num_moves = check_count("waste_free", waste_free, minimum=2) - 1
        if num_mcmc_steps is not None or target_correlation is not None:
            raise ValueError(
                f"waste_free={waste_free} already sets the number of moves, to {num_moves}. "
                "Leave out num_mcmc_steps and target_correlation."
            )
        if resampling_threshold is not None:
            raise ValueError(
                "waste_free resamples in every step, to choose where its chains start, so "
                "resampling_threshold has no meaning with it."
            )
    mutation = _mutation(move, num_moves, waste_free is not None, batch_size, target_correlation)
    if num_mcmc_steps is None and target_correlation is None and waste_free is None:
        mutation = dataclasses.replace(mutation, until_mixed=True)
    return Sampler(
        path=_path(logprior, loglikelihood, path),
        selection=Selection.of(resampling, resampling_threshold),
        mutation=mutation,
        target_ess=target_ess,
        final_temperature=final_temperature,
        reject_nan=rejects_nan(on_nan),
    )


def ais(
    logprior: LogDensity | None = None,
    loglikelihood: LogDensity | None = None,
    *,
    move: Move,
    path: Callable[[PyTree, jax.Array], ArrayLike] | None = None,
    num_mcmc_steps: int = 1,
    batch_size: int | None = None,
    on_nan: Literal["raise", "reject"] = "raise",
) -> Sampler:
    """Annealed importance sampling: `smc` on a fixed schedule, with no resampling.

    Each particle is an independent run, so the error bar does not rest on mixing. The
    particles end weighted: average with `expectation`. A run whose weight becomes zero
    stays where it is, with that weight. The arguments are those of `smc`.

    Example:
        >>> from probjax_ais import mala, run
        >>> kernel = ais(lambda x: -x**2 / 2, lambda x: -((x - 2) ** 2) / 2, move=mala())
        >>> key, draw_key = jax.random.split(jax.random.key(0))
        >>> state = kernel.init(key, jax.random.normal(draw_key, (1024,)))
        >>> schedule = jnp.linspace(0, 1, 51)[1:]
        >>> result = run(key, kernel, state, kernel.init_params(state), 50, args=(schedule,))
        >>> error = result.log_evidence - (-1 - jnp.log(2) / 2)
        >>> bool(abs(error) < 4 * result.log_evidence_stderr < 0.1)
        True
    """
    return Sampler(
        path=_path(logprior, loglikelihood, path),
        selection=Selection(scheme=None, threshold=None),
        mutation=_mutation(move, num_mcmc_steps, False, batch_size),
        target_ess=None,
        final_temperature=1.0,
        reject_nan=rejects_nan(on_nan),
    )


def _path(logprior: Any, loglikelihood: Any, path: Any) -> Path:
    if path is None and logprior is not None and loglikelihood is not None:
        return PosteriorPath(
            pack_function("logprior", logprior), pack_function("loglikelihood", loglikelihood)
        )
    if path is not None and logprior is None and loglikelihood is None:
        return path if isinstance(path, Path) else FunctionPath(pack_function("path", path))
    raise TypeError(
        "Pass either both logprior and loglikelihood, or path= alone. For a NumPyro model, "
        "they are model.logprior and model.loglikelihood."
    )


def _mutation(
    move: Move,
    num_moves: int,
    keep_all: bool,
    batch_size: int | None,
    target_correlation: float | None = None,
) -> Mutation:
    return Mutation(
        move=as_population_move(move),
        patience=None if target_correlation is None else Patience(target_correlation, num_moves),
        num_moves=check_count("num_mcmc_steps", num_moves, minimum=0),
        keep_all=keep_all,
        batch_size=check_batch_size(batch_size),
    )
