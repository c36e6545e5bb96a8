"""What a model from another library knows beyond its three functions."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np

from probjax_ais.core.pytrees import PyTree
from probjax_ais.moves.ensemble import Move


class Collapsed(NamedTuple):
    """A model with its discrete parts summed out.

    Attributes:
        functions: Its `logprior`, `loglikelihood` and `sample_prior`.
        complete: Maps a key, a particle and whether to heed the data to the whole particle, with
            its log prior and its log-likelihood.
    """

    functions: tuple[Any, Any, Any]
    complete: Callable[[jax.Array, PyTree, jax.Array], tuple[PyTree, jax.Array, jax.Array]]


class External(Protocol):
    """A model whose likelihood is outside JAX; see `interop.NumpyModel`."""

    @property
    def target(self) -> Any: ...

    @property
    def num_calls(self) -> int: ...

    def constrain(self, particles: Any) -> Any: ...

    def is_unresolved(self, points: np.ndarray) -> np.ndarray: ...

    def working(self) -> AbstractContextManager[None]: ...


class Advice(NamedTuple):
    """Defaults for `infer`. Without a move from the user, it tries `collapse`, and then `move`.

    Attributes:
        is_normalised: Whether `logprior` is surely the density of `sample_prior`, constant and all.
    """

    support: PyTree = None
    is_normalised: bool = False
    collapse: Callable[[], Collapsed | None] = lambda: None
    move: Move | None = None
    external: External | None = None


def advice_for(logprior: Any, loglikelihood: Any, sample_prior: Any) -> Advice:
    """Ask the object that `logprior` belongs to, about as many of the functions as are its own."""
    owner = getattr(logprior, "__self__", logprior)
    if not hasattr(owner, "advise_infer") or getattr(owner, "logprior", owner) != logprior:
        return Advice()
    return owner.advise_infer(loglikelihood, sample_prior)
