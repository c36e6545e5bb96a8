"""Recognising the usual mistakes in a call of `infer`, and in the draws of a prior."""

import functools
import inspect
from collections.abc import Callable

import jax
import numpy as np

from probjax_ais.core.pytrees import PyTree

ORDER = "The order is infer(key, logprior, loglikelihood, sample_prior)."


def with_usage[**Arguments, T](infer: Callable[Arguments, T]) -> Callable[Arguments, T]:
    """Say how to call `infer`, when positional arguments are missing."""

    @functools.wraps(infer)
    def checked(*args: Arguments.args, **kwargs: Arguments.kwargs) -> T:
        if len(args) != 4:
            try:
                inspect.signature(infer).bind(*args, **kwargs)
            except TypeError as error:
                raise TypeError(
                    f"infer: {error}. {ORDER} For NumPyro, write infer(key, *model) with "
                    "model = interop.from_numpyro(function, data). prior(...) returns both "
                    "logprior and sample_prior."
                ) from None
        return infer(*args, **kwargs)

    return checked


def flaw_of_draws(name: str, draws: PyTree) -> str:
    """Say why real draws, with leaves (n, ...), have no density over all their coordinates."""
    for path, leaf in jax.tree.leaves_with_path(jax.device_get(draws)):
        if leaf.dtype.kind != "f" or not leaf.size or len(leaf) < 16:
            continue
        subject = f"The draws of {name}{jax.tree_util.keystr(path)}"
        if np.all(leaf == leaf[0]):
            return (
                f"{subject} are all the same. A sampler must draw with jax.random from its key, "
                "and a constant belongs outside the prior."
            )
        if np.all((leaf == np.round(leaf)) & (np.abs(leaf) < 2**16)):
            return (
                f"{subject} are whole numbers held as {leaf.dtype}, which would pass for "
                "continuous. Draw integers, and give them a move such as discrete_gibbs."
            )
        if leaf.ndim > 1 and _lie_on_a_surface(leaf.astype(float)):
            return (
                f"{subject} lie on a surface, such as a simplex, a sphere or the symmetric "
                "matrices, which no move can follow. Reparametrise them, or write the model in "
                "NumPyro and use interop.from_numpyro."
            )
    return ""


def _lie_on_a_surface(draws: np.ndarray) -> bool:
    """Whether an entry, a row's sum or its norm never varies, or the matrices are symmetric."""
    spread = np.ptp(draws, axis=0)
    has_fixed_sum = np.ptp(draws.sum(-1), axis=0) < 1e-5 * spread.sum(-1)
    has_fixed_norm = np.ptp((draws**2).sum(-1), axis=0) < 1e-5 * (spread**2).sum(-1)
    is_square = draws.ndim > 2 and draws.shape[-1] == draws.shape[-2] > 1
    is_symmetric = is_square and np.allclose(draws, draws.swapaxes(-1, -2), rtol=1e-4, atol=0)
    return bool(np.any(spread == 0) or np.any(has_fixed_sum | has_fixed_norm) or is_symmetric)
