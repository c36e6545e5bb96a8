"""Monte Carlo error from independent runs."""

import math
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from probjax_ais.population import weights


class ReplicateSummary(NamedTuple):
    """A combined estimate and its standard error, each shaped like one run's estimate."""

    mean: jax.Array
    standard_error: jax.Array


def summarize_replicates(estimates: ArrayLike, *, log: bool = False) -> ReplicateSummary:
    """Average one estimate from each of several independent runs.

    The particles of one SMC run are correlated and give far too small an error here. A
    failed run's NaN makes the summary NaN.

    Args:
        estimates: Shape (num_runs, ...), with at least two runs.
        log: Treat them as log evidences: average Z, which is unbiased where log Z is not,
            and return the log of that mean with its standard error. -inf counts as Z = 0.

    Example:
        >>> summary = summarize_replicates(jnp.log(jnp.array([0.0, 2.0, 4.0])), log=True)
        >>> print(f"{jnp.exp(summary.mean):.2f} {summary.standard_error:.2f}")
        2.00 0.58
    """
    if hasattr(estimates, "log_evidence"):
        raise TypeError(
            "estimates must be an array. For results, pass results.log_evidence, log=True."
        )
    array = jnp.asarray(estimates)
    if array.ndim == 0 or len(array) < 2:
        raise ValueError(
            f"estimates needs a leading axis of at least 2 runs, but has shape {array.shape}."
        )
    return _summarize(array, log)


@partial(jax.jit, static_argnums=1)
def _summarize(estimates: jax.Array, log: bool) -> ReplicateSummary:
    num_runs = len(estimates)
    if log:
        return ReplicateSummary(
            jax.nn.logsumexp(estimates, axis=0) - math.log(num_runs),
            jnp.apply_along_axis(weights.log_mean_stderr, 0, estimates),
        )
    spread = jnp.std(estimates, axis=0, ddof=1)
    return ReplicateSummary(jnp.mean(estimates, axis=0), spread / math.sqrt(num_runs))
