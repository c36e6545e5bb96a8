"""`ssm.infer`: parameters, paths, forecasts and log Z from one call."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np

from probjax_ais.core.checks import check_count, check_key, is_tracing
from probjax_ais.core.compilation import compiled
from probjax_ais.core.packing import Code, pack_function
from probjax_ais.core.pytrees import PyTree
from probjax_ais.core.status import has_failed
from probjax_ais.densities.density import LogDensity
from probjax_ais.densities.noisy import noisy
from probjax_ais.inference import api
from probjax_ais.inference.result import Inference
from probjax_ais.population.noise import as_keys, fork
from probjax_ais.population.particles import count, draw_many, lower
from probjax_ais.ssm.forecasting import future_inputs, simulate
from probjax_ais.ssm.model import Model, check_model
from probjax_ais.ssm.passes import Pass
from probjax_ais.ssm.series import Series
from probjax_ais.ssm.smoothing import draw_paths

_FIRST_PARTICLES, _PATH_PARTICLES, _MAX_PARTICLES = 8, 32, 2**14
_WIDTH, _NUM_TUNING_BATCHES = 32, 4
# Of the log-likelihood. With more, extra particles cost less than the extra draws would.
_MAX_VARIANCE = 0.4


def infer(
    key: jax.Array,
    model: Model,
    logprior: LogDensity,
    sample_prior: Callable[[jax.Array], PyTree],
    observations: PyTree,
    *,
    inputs: PyTree = None,
    observed: PyTree = None,
    num_state_particles: int | None = None,
    horizon: int = 0,
    horizon_inputs: PyTree = None,
    **options: Any,
) -> Inference:
    """Return the posterior of real parameters `theta`, a path for each draw, and log Z.

    It is `probjax_ais.infer` on the `noisy` likelihood of the filter that `filter` would choose.

    Args:
        key: A random key.
        model: The model.
        logprior: Maps `theta` to a number.
        sample_prior: Maps a key to one `theta`.
        observations: As for `filter`.
        inputs: Likewise.
        observed: Likewise.
        num_state_particles: Of each filter. By default, enough for an error of about 0.6 or less.
        horizon: How many later times to forecast.
        horizon_inputs: Their inputs, with leaves of shape (horizon, ...).
        **options: Others of `probjax_ais.infer`, such as `tolerance` or `checkpoint`.

    Returns:
        An `Inference`. Its `derived` has `"states"`, with leaves of shape (num_draws, T, ...), and
        for a horizon also `"forecast_states"` and `"forecast_observations"`.
    """
    key, series = check_key(key), Series.of(observations, inputs, observed)
    later = future_inputs(horizon_inputs, check_count("horizon", horizon, minimum=0))
    if horizon and len({jax.tree.structure(x) for x in (later, series.inputs)}) > 1:
        raise ValueError("horizon_inputs must be structured like inputs, with a row for each step.")
    if num_state_particles is not None:
        size = check_count("num_state_particles", num_state_particles, minimum=2)
    elif is_tracing():
        raise ValueError("Under jit or vmap, ssm.infer needs num_state_particles.")
    else:
        size = _enough_particles(fork(key, 0), check_model(model), series, sample_prior)
    filtering = Pass(check_model(model), series, size)
    result = api.infer(key, logprior, noisy(filtering), sample_prior, **options)
    if has_failed(result.status):
        return result
    larger = dataclasses.replace(filtering, num_particles=max(size, _PATH_PARTICLES))
    derived = _paths(fork(key, 1), horizon, larger, result.particles, later)
    return dataclasses.replace(result, derived=derived)


def _enough_particles(key: jax.Array, model: Model, series: Series, sample_prior: Any) -> int:
    """Raise the number until the likeliest of some draws of the prior has a small error."""
    draws = jax.device_get(_draws(key, pack_function("sample_prior", sample_prior)))
    batches = [
        jax.tree.map(lambda x, i=i: x[i::_NUM_TUNING_BATCHES], draws)
        for i in range(_NUM_TUNING_BATCHES)
    ]
    size = _FIRST_PARTICLES
    filtering = Pass(model, series, size)
    logs = np.stack([_estimates(key, filtering, batch) for batch in batches], axis=1).ravel()
    best = np.argsort(-np.fmax(logs, -np.inf))[:4]
    copies = jax.tree.map(lambda x: np.repeat(x[best], _WIDTH // len(best), axis=0), draws)
    while size < _MAX_PARTICLES:
        logs = np.asarray(_estimates(fork(key, size), Pass(model, series, size), copies))
        with np.errstate(invalid="ignore"):
            variances = np.nan_to_num(logs.reshape(len(best), -1).var(axis=1, ddof=1), nan=np.inf)
        if (variance := np.median(variances)) <= _MAX_VARIANCE:
            break
        size = min(
            size * 2 ** int(np.ceil(np.log2(min(variance / _MAX_VARIANCE, 16)))), _MAX_PARTICLES
        )
        if variance <= 4:  # So small a variance falls in proportion.
            break
    return size


@compiled
def _draws(key: jax.Array, sample_prior: Code) -> PyTree:
    return draw_many(sample_prior.__call__, as_keys(key), _WIDTH * _NUM_TUNING_BATCHES)


@compiled
def _estimates(key: jax.Array, filtering: Pass, thetas: PyTree) -> jax.Array:
    return _each(lambda pair: filtering(*pair), key, thetas)


@partial(compiled, static_argnums=1)
def _paths(key: jax.Array, horizon: int, filtering: Pass, thetas: PyTree, later: PyTree) -> PyTree:
    def complete(pair: tuple[jax.Array, PyTree]) -> dict[str, PyTree]:
        own, theta = pair
        paths = draw_paths(fork(own, -4), filtering, theta, 1)
        found = {"states": paths}
        if horizon:
            ends = jax.tree.map(lambda leaf: leaf[:, -1], paths)
            states, seen = simulate(own, filtering.model, theta, ends, later, horizon)
            found |= {"forecast_states": states, "forecast_observations": seen}
        return lower(found)

    return _each(complete, key, thetas)


def _each(function: Callable[[Any], PyTree], key: jax.Array, thetas: PyTree) -> PyTree:
    """Map over keys and parameters. A CPU is fastest on one at a time, which can skip work."""
    pairs = jax.random.split(as_keys(key), count(thetas)), thetas
    return jax.lax.map(
        function, pairs, batch_size=None if jax.default_backend() == "cpu" else _WIDTH
    )
