"""`certified_rerank`: checks its arguments and calls the compiled procedure."""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from probjax_ais.core.checks import (
    check_count,
    check_fraction,
    check_key,
    check_narrowing,
    check_values,
    is_traced,
)
from probjax_ais.core.compilation import compiled
from probjax_ais.core.packing import keep_order, pack_function
from probjax_ais.core.pytrees import PyTree
from probjax_ais.moves.ensemble import Move
from probjax_ais.moves.mapped import as_population_move
from probjax_ais.population.noise import split
from probjax_ais.population.particles import count
from probjax_ais.reranking.certificate import MIN_EFFECTIVE_RUNS, Reranking, certify
from probjax_ais.reranking.runs import Candidates


def certified_rerank(
    key: jax.Array,
    energy: Callable[[PyTree, PyTree], ArrayLike],
    candidates: PyTree,
    sample_base: Callable[[jax.Array, PyTree], PyTree],
    *,
    log_cardinality: ArrayLike,
    move: Move,
    num_runs: int = 256,
    num_temperatures: int = 256,
    alpha: float = 0.05,
    num_bootstrap: int = 1000,
    fallback: ArrayLike = -1,
    common_random_numbers: bool = True,
    target_ess: float = 0.5,
    num_mcmc_steps: int = 1,
    params: PyTree = None,
    batch_size: int | None = None,
    on_nan: Literal["abstain", "reject"] = "abstain",
) -> Reranking:
    """Find the candidate with the most mass, `sum(exp(-energy))` over its class, or abstain.

    The certificate covers sampling error, and not modes that no run visited. Nothing that
    depends on values raises: the result abstains, and its `statuses` say why. It works under
    `jit` and `vmap`.

    Args:
        key: A random key.
        energy: `(x, candidate) -> number`, and +inf outside the candidate's class. Pass a
            network's weights and input with `jax.tree_util.Partial`, so nothing recompiles.
        candidates: An array or pytree with a leading axis of c.
        sample_base: `(key, candidate) -> x`, uniform over the class or a set that holds it.
        log_cardinality: The log size, or volume, of that set: shape () or (c,); -inf if empty.
        move: Any move, such as `discrete_gibbs(2)`.
        num_runs: The AIS runs for each candidate; at least 48.
        num_temperatures: The most temperatures that a run may take.
        alpha: The greatest chance of certifying a wrong class, as a Python float.
        num_bootstrap: How often the runs are resampled.
        fallback: The prediction without a certificate: -1, or your model's own choice.
        common_random_numbers: Whether all candidates share their random numbers, so that much
            of the error cancels between similar ones.
        target_ess: Pilots choose enough temperatures to keep this fraction of each class's runs.
        num_mcmc_steps: The moves at each temperature.
        params: The move's. By default, its own, with the scales of the first class's base.
        batch_size: Evaluate each class at no more than this many points at once.
        on_nan: Whether a NaN energy fails its class, or counts as +inf.

    Returns:
        A `Reranking`.

    Example:
        >>> from probjax_ais import discrete_gibbs
        >>> energy = lambda x, field: -field * x.sum()
        >>> sample_base = lambda key, field: jax.random.bernoulli(key, 0.5, (8,))
        >>> options = {"log_cardinality": 8 * np.log(2), "move": discrete_gibbs(2)}
        >>> fields = jnp.array([0.5, 1.0, 0.7])
        >>> result = certified_rerank(jax.random.key(0), energy, fields, sample_base, **options)
        >>> int(result.prediction), bool(result.certified)
        (1, True)
    """
    key = check_key(key)
    if isinstance(candidates, range) or (
        isinstance(candidates, list | tuple) and all(map(np.isscalar, candidates))
    ):
        candidates = np.asarray(candidates)
    _check_classes(count(candidates, "candidates"), log_cardinality, fallback)
    check_narrowing("candidates", candidates)
    if is_traced(alpha):
        raise TypeError("alpha must be a Python float, since it sets a rank among the resamples.")
    check_fraction("alpha", alpha)
    check_fraction("target_ess", target_ess)
    check_count("num_bootstrap", num_bootstrap, minimum=int(np.ceil(2 / alpha)))
    if on_nan not in ("abstain", "reject"):
        raise ValueError(f"on_nan must be 'abstain' or 'reject', but got {on_nan!r}.")
    classes = Candidates(
        energy=pack_function("energy", energy),
        sample_base=pack_function("sample_base", sample_base),
        candidates=keep_order(candidates),
        move=as_population_move(move),
        params=params,
        target_ess=target_ess,
        num_runs=check_count("num_runs", num_runs, minimum=2 * MIN_EFFECTIVE_RUNS),
        max_steps=check_count("num_temperatures", num_temperatures),
        num_mcmc_steps=num_mcmc_steps,
        batch_size=batch_size,
        shares_noise=bool(common_random_numbers),
        reject_nan=on_nan == "reject",
    )
    log_sizes = jnp.asarray(log_cardinality, float)
    return _rerank(key, classes, log_sizes, fallback, float(alpha), num_bootstrap)


def _check_classes(size: int, log_cardinality: ArrayLike, fallback: ArrayLike) -> None:
    check_values("log_cardinality", log_cardinality, lambda v: v < np.inf, "finite, or -inf")
    if jnp.shape(jnp.asarray(log_cardinality)) not in ((), (size,)):
        raise ValueError(
            f"log_cardinality must be one number, or one for each of the {size} candidates, but "
            f"has shape {np.shape(log_cardinality)}."
        )
    check_values(
        "fallback",
        fallback,
        lambda v: v.ndim == 0 and v.dtype.kind in "iu" and -1 <= v < size,
        f"-1, or the index of one of the {size} candidates",
    )


@partial(compiled, static_argnums=(4, 5))
def _rerank(
    key: jax.Array,
    classes: Candidates,
    log_sizes: jax.Array,
    fallback: Any,
    alpha: float,
    num_bootstrap: int,
) -> Reranking:
    run_key, bootstrap_key = split(key)
    log_sizes = jnp.broadcast_to(log_sizes, (count(classes.candidates),))
    runs = classes.play(run_key, jnp.isneginf(log_sizes))
    return certify(bootstrap_key, runs, log_sizes, fallback, alpha, num_bootstrap)
