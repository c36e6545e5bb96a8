"""From each candidate's weights to a choice, and whether sampling error could overturn it."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp

from probjax_ais._jax.arrays import product
from probjax_ais.core.status import Status, first_failure, or_else
from probjax_ais.population import weights
from probjax_ais.population.noise import Noise
from probjax_ais.reranking.runs import Runs

# Weights that are worth fewer runs, or a smaller share of them, have likely missed larger ones.
MIN_EFFECTIVE_RUNS, _MIN_ESS = 24, 0.1
# Partition functions that differ by less than this many roundings are tied.
_ROUNDINGS = 16


class Reranking(NamedTuple):
    """What `certified_rerank` returns for c candidates. Fields have shape (c,) unless stated.

    Attributes:
        log_partition: The estimate of each log Z, class size included: -inf for an empty
            class, and NaN for one that failed.
        log_partition_stderr: Its standard error.
        probabilities: The softmax of `log_partition`; NaN if a class failed or all are empty.
        best: The index of the largest estimate, and of the first among equals, shape ().
        certified: Whether `best` beats every other class beyond sampling error, shape ().
        prediction: `best` if certified, and otherwise `fallback`, shape ().
        lower_bounds: Lower confidence bounds on log Z of `best` less that of each class; +inf
            for `best` itself and for empty classes, and -inf where there is no bound.
        mean_log_weight_gaps: The mean paired difference in log weight between `best` and each
            class, over runs where both have weight. Only a diagnostic: it leaves out the class
            sizes, and favours even weights.
        ess: Each class's effective sample size, as a fraction of the runs.
        statuses: Each class's `Status` code. Any but OK means no certificate, except in a
            class whose `log_cardinality` is -inf.
        num_temperatures: How many the final round used, shape ().
    """

    log_partition: jax.Array
    log_partition_stderr: jax.Array
    probabilities: jax.Array
    best: jax.Array
    certified: jax.Array
    prediction: jax.Array
    lower_bounds: jax.Array
    mean_log_weight_gaps: jax.Array
    ess: jax.Array
    statuses: jax.Array
    num_temperatures: jax.Array


def certify(
    key: jax.Array,
    runs: Runs,
    log_sizes: jax.Array,
    fallback: jax.Array,
    alpha: float,
    num_bootstrap: int,
) -> Reranking:
    """Judge the final round."""
    is_empty = jnp.isneginf(log_sizes)
    log_weights = jnp.where(is_empty[:, None], -jnp.inf, runs.log_weights)
    ess, num_runs = jax.vmap(weights.ess)(log_weights), log_weights.shape[1]
    statuses = _statuses(runs, log_sizes, ess)
    has_estimate = jnp.isin(
        statuses, jnp.array([Status.OK, Status.HEAVY_TAILS, Status.ZERO_WEIGHTS])
    )
    log_means = jax.nn.logsumexp(log_weights, axis=1) - math.log(num_runs)
    log_partition = jnp.where(has_estimate, log_sizes + log_means, jnp.nan)
    best = jnp.argmax(jnp.where(has_estimate, log_partition, -jnp.inf))

    # The winner was picked from these same runs, so either of a pair could have been tested.
    rank = int(alpha / 2 * (num_bootstrap + 1))
    margins = _margins(key, log_weights, best, rank, num_bootstrap)
    sizes = 1 + jnp.abs(log_sizes) + jnp.abs(log_means)
    rounding = _ROUNDINGS * jnp.finfo(sizes.dtype).eps * (sizes + sizes[best]) / 2
    bounds = log_partition[best] - log_partition - margins - rounding
    is_rival = (jnp.arange(len(bounds)) != best) & ~is_empty
    bounds = jnp.where(is_rival, jnp.where(jnp.isnan(bounds), -jnp.inf, bounds), jnp.inf)

    is_trusted = jnp.all((statuses == Status.OK) | is_empty) | ~jnp.any(is_rival)
    certified = jnp.isfinite(log_partition[best]) & is_trusted & jnp.all(bounds > 0)
    gaps = log_weights[best] - log_weights
    return Reranking(
        log_partition=log_partition,
        log_partition_stderr=jnp.where(
            has_estimate, jax.vmap(weights.log_mean_stderr)(log_weights), jnp.nan
        ),
        probabilities=jax.nn.softmax(log_partition),
        best=best,
        certified=certified,
        prediction=jnp.where(certified, best, fallback),
        lower_bounds=bounds,
        mean_log_weight_gaps=jnp.mean(gaps, axis=1, where=jnp.isfinite(gaps)),
        ess=ess,
        statuses=statuses,
        num_temperatures=runs.num_steps,
    )


def _statuses(runs: Runs, log_sizes: jax.Array, ess: jax.Array) -> jax.Array:
    least = max(_MIN_ESS, MIN_EFFECTIVE_RUNS / runs.log_weights.shape[1])
    of_size = {
        Status.ZERO_WEIGHTS: jnp.isneginf(log_sizes),
        Status.INVALID_DENSITY: ~jnp.isfinite(log_sizes),
    }
    of_weights = {Status.ZERO_WEIGHTS: ess == 0, Status.HEAVY_TAILS: ess < least}
    return or_else(first_failure(of_size), or_else(runs.statuses, first_failure(of_weights)))


def _margins(
    key: jax.Array, log_weights: jax.Array, best: jax.Array, rank: int, num_bootstrap: int
) -> jax.Array:
    """Return how far each lead of `best` may be overstated, by two bootstraps of paired runs.

    A rival whose runs missed its large weights has too low a mean and too small a spread
    together. Percentiles do not allow for that; the studentised bootstrap does.
    """
    num_runs = log_weights.shape[1]
    picks = Noise.of(key, num_runs).integers(num_bootstrap, num_runs)
    counts = jax.vmap(lambda row: jnp.zeros(num_runs).at[row].add(1), out_axes=1)(picks)
    shares = jax.nn.softmax(log_weights, axis=1)
    leads = shares[best] - shares
    totals, sums, squares = (product(x, counts) for x in (shares, leads, leads**2))
    by_percentile = jnp.log(totals / totals[best])
    spreads = jnp.sqrt(jnp.maximum(squares - sums**2 / num_runs, 0))
    studentised = (
        jnp.where(spreads > 0, sums / spreads, 0) * jnp.linalg.norm(leads, axis=1)[:, None]
    )
    errors = jnp.nan_to_num(jnp.stack([by_percentile, studentised]), nan=jnp.inf, posinf=jnp.inf)
    return jnp.max(jax.lax.top_k(errors, rank)[0][..., -1], axis=0, initial=0)
