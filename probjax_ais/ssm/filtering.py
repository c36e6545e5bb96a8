"""`filter`: the best particle filter that a model allows, in one call."""

import os
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from probjax_ais.core.checks import check_key, is_traced
from probjax_ais.core.compilation import compiled, one_snapshot
from probjax_ais.core.pytrees import PyTree, Static
from probjax_ais.core.run import run
from probjax_ais.core.status import InferenceError, Status, has_failed, or_else
from probjax_ais.population import weights
from probjax_ais.population.batching import cost_of, size_for_device
from probjax_ais.population.particles import lower
from probjax_ais.ssm import fitting
from probjax_ais.ssm.kernel import failed_at, particle_filter
from probjax_ais.ssm.model import Model, check_model, draw
from probjax_ais.ssm.series import Series, as_arrays
from probjax_ais.ssm.state import FilterInfo, FilterState
from probjax_ais.ssm.step import PLAIN_THRESHOLD, TWISTED_THRESHOLD, Scene
from probjax_ais.ssm.twist import Twist

NUM_PARTICLES = 1024


class Filtering(NamedTuple):
    """What `filter` returns for T observations.

    Attributes:
        log_likelihood: The log of an unbiased estimate, shape (); NaN after a failure.
        log_likelihood_stderr: Its standard error, shape ().
        status: The `Status` code, shape ().
        failed_at: The row at which it failed, or -1; shape ().
        means: Of each state given the observations up to it, with leaves of shape (T, ...).
        variances: Likewise, entry by entry.
        state: The last `FilterState`, for `forecast` or for more steps of a `particle_filter`.
        is_twisted: Whether the proposals were twisted, shape ().
    """

    log_likelihood: jax.Array
    log_likelihood_stderr: jax.Array
    status: jax.Array
    failed_at: jax.Array
    means: PyTree
    variances: PyTree
    state: FilterState
    is_twisted: jax.Array


@one_snapshot()
def filter(
    key: jax.Array,
    model: Model,
    theta: PyTree,
    observations: PyTree,
    *,
    inputs: PyTree = None,
    observed: PyTree = None,
    num_particles: int | None = None,
    moments: bool = True,
    mesh: Mesh | None = None,
    progress: bool = False,
    checkpoint: str | os.PathLike[str] | None = None,
    throw: bool = True,
) -> Filtering:
    """Estimate the likelihood and the filtering moments. Works under `jit` and `vmap`.

    A Gaussian transition is twisted towards all the observations, unless that could hide a mode.
    Any other model gets the bootstrap filter.

    Args:
        key: A random key.
        model: The model.
        theta: Its parameters, any pytree.
        observations: With leaves of shape (T, ...).
        inputs: Covariates or gaps in time, with leaves of shape (T, ...).
        observed: Which observations exist: shape (T,), or that of the observations.
        num_particles: The size of the population. By default 1,024; on a GPU or TPU and without
            a checkpoint, up to 16,384 for a cheap model.
        moments: Whether to give `means` and `variances`. With a twist they take a second pass.
        mesh: Devices to share the population.
        progress: Whether to show a progress bar.
        checkpoint: A folder to save the passes in as they go.
        throw: Whether to raise on failure. Under a trace, check `result.status` instead.

    Raises:
        InferenceError: If the status is not OK. It names the row.

    Example:
        >>> from probjax_ais.ssm import Gaussian
        >>> near = lambda theta, x, u: Gaussian(x, theta)
        >>> model = Model(lambda theta: Gaussian(0.0, 1.0), near, near)
        >>> result = filter(jax.random.key(0), model, 1.0, [2.0, 1.0])
        >>> print(f"{result.log_likelihood:.3f}, {result.means[0]:.3f}")
        -3.643, 1.000
    """
    series, kernel = Series.of(observations, inputs, observed), particle_filter(model)
    key, theta = check_key(key), as_arrays(theta)
    if num_particles is None:
        num_particles = NUM_PARTICLES if checkpoint else _size_for_device(model, theta, series)
    state = kernel.init(key, theta, num_particles, mesh=mesh)
    found = fitting.fit_if_possible(model, theta, series)

    def one_pass(name: str, twists: Twist | None, threshold: Any) -> Any:
        kernel = particle_filter(model, resampling_threshold=threshold)
        folder = checkpoint and os.path.join(checkpoint, name)
        options: dict[str, Any] = {"collect": {"moments": _moments} if moments else ()}
        options |= {"progress": progress, "checkpoint": folder, "throw": False}
        return run(key, kernel, state, theta, series.length, args=(*series, twists), **options)

    plain = np.float32(PLAIN_THRESHOLD)
    if found is None:
        last = main = one_pass("likelihood", None, plain)
    else:
        last = main = one_pass("likelihood", found.twists, _threshold(found.is_usable))
    if found is not None and moments:
        # Particles that have seen the future are poor for filtering.
        last = one_pass("moments", found.sites, plain)
    result = _summed_up(main._replace(trace={}), last, found)
    if throw and has_failed(result.status):
        raise InferenceError(result, kernel.explain((main if main.status else last).state))
    return result


def fit_twist(
    model: Model,
    theta: PyTree,
    observations: PyTree,
    *,
    inputs: PyTree = None,
    observed: PyTree = None,
) -> Twist:
    """Return the twists that `filter` would use, with a row for each step of a `particle_filter`.

    The arguments are as for `filter`. If twisting could do harm, every row is a constant.

    Raises:
        ValueError: If the model cannot be twisted.
    """
    series = Series.of(observations, inputs, observed)
    if (found := fitting.fit_if_possible(check_model(model), as_arrays(theta), series)) is None:
        raise ValueError(
            "A twist needs a state of one array, of up to 32 entries, with a Gaussian transition "
            "and an observation that JAX can differentiate."
        )
    return found.twists


def _size_for_device(model: Model, theta: PyTree, series: Series) -> int:
    if size_for_device(NUM_PARTICLES, 1) == NUM_PARTICLES:  # A CPU is spared the trace.
        return NUM_PARTICLES
    return size_for_device(NUM_PARTICLES, _cost_of_step(model, theta, series).value)


@compiled
def _cost_of_step(model: Model, theta: PyTree, series: Series) -> Static:
    """Return the operations for each particle."""
    scene = Scene(model, theta, lower(series).filled(), jnp.array(False))

    def step(key: jax.Array) -> jax.Array:
        first = draw(model.initial, key, theta)
        return scene.loglikelihood(draw(model.transition, key, theta, first, scene.row.inputs))

    return Static(cost_of(step, jax.random.key(0))[1])


def _threshold(is_twisted: jax.Array) -> Any:
    module = jnp if is_traced(is_twisted) else np
    return module.where(is_twisted, TWISTED_THRESHOLD, PLAIN_THRESHOLD).astype(np.float32)


def _moments(state: FilterState, info: FilterInfo) -> tuple[PyTree, PyTree]:
    shares = jnp.exp(state.log_weights)
    means = weights.average(state.particles, shares)
    squares = jax.tree.map(lambda x, mean: (x - mean) ** 2, state.particles, means)
    return means, weights.average(squares, shares)


@compiled
def _summed_up(main: Any, last: Any, found: fitting.Fit | None) -> Filtering:
    moments, status = last.trace.get("moments", (None, None)), or_else(main.status, last.status)
    if found is not None and moments[0] is not None:
        exact = (x.reshape(moments[0].shape) for x in fitting.kalman_moments(found))
        moments = [jnp.where(found.is_exact, a, b) for a, b in zip(exact, moments, strict=True)]
        status = jnp.where(found.is_exact, main.status, status)
    row = jnp.where(main.status == Status.OK, failed_at(last.state), failed_at(main.state))
    rounding = jnp.finfo(main.log_evidence.dtype).eps * jnp.abs(main.log_evidence)
    return Filtering(
        main.log_evidence,
        jnp.hypot(main.log_evidence_stderr, rounding),
        status,
        jnp.where(status == Status.OK, -1, row),
        moments[0],
        moments[1],
        main.state,
        jnp.array(False) if found is None else found.is_usable,
    )
