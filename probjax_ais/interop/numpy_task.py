"""What a worker does with a user's likelihood. It imports no JAX, so workers start quickly."""

import functools
import pickle
import time
import traceback
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

_installed: dict[str, Any] = {}


class Failure(NamedTuple):
    """An exception at one row of a chunk, or None if no row fails alone."""

    row: int | None
    traceback: str


class Done(NamedTuple):
    """The log-likelihood and derived quantities of a chunk's first rows, and the time they took."""

    answers: list[tuple[float, Any]]
    failure: Failure | None
    seconds: float


class Likelihood(NamedTuple):
    """A user's function, which takes one point or, if `is_vectorized`, many."""

    function: Callable[[Any], Any]
    is_vectorized: bool

    def __call__(self, chunk: Any) -> Done:
        """Evaluate rows of parameters, an array or a dict of them, up to the first exception."""
        start, answers, failure = time.perf_counter(), [], None
        if self.is_vectorized:
            try:
                return Done(self._at_many(chunk), None, time.perf_counter() - start)
            except Exception:
                failure = Failure(None, traceback.format_exc())
        for row in range(count_of(chunk)):
            try:
                if self.is_vectorized:
                    answers += self._at_many(rows_of(chunk, slice(row, row + 1)))
                else:
                    answers.append(self._at_one(rows_of(chunk, row)))
            except Exception:
                failure = Failure(row, traceback.format_exc())
                break
        return Done(answers, failure, time.perf_counter() - start)

    def _at_one(self, parameters: Any) -> tuple[float, Any]:
        value, derived = _split(self.function(parameters))
        return float(value.sum()), derived

    def _at_many(self, chunk: Any) -> list[tuple[float, Any]]:
        (values, derived), count = (
            _split(self.function(rows_of(chunk, slice(None)))),
            count_of(chunk),
        )
        if values.shape != (count,) and not (count == values.size == 1):
            raise ValueError(
                f"With vectorized=True, loglikelihood must return one number for each of the "
                f"{count} points, but returned shape {values.shape}."
            )
        return [(float(x), rows_of(derived, row)) for row, x in enumerate(values.ravel())]


class Pickled:
    """A likelihood that travels by cloudpickle, so that any pool can take a lambda."""

    def __init__(self, likelihood: Likelihood) -> None:
        self.likelihood = likelihood

    def __call__(self, chunk: Any) -> Done:
        return self.likelihood(chunk)

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickled, (self.payload,)

    @functools.cached_property
    def payload(self) -> bytes:
        """The likelihood as it was when first sent."""
        import cloudpickle

        return cloudpickle.dumps(self.likelihood)


def install(payload: bytes) -> None:
    """Give this worker the likelihood for `call_installed`, once for all its chunks."""
    _installed["payload"] = payload


def call_installed(chunk: Any) -> Done:
    """Evaluate a chunk in a worker."""
    return _unpickled(_installed["payload"])(chunk)


def count_of(chunk: Any) -> int:
    """Return the number of points."""
    return len(next(iter(chunk.values())) if isinstance(chunk, dict) else chunk)


def rows_of(tree: Any, index: Any) -> Any:
    """Index each array. They are copied, since a likelihood may write to its argument."""
    return _map(lambda leaf: leaf[index].copy(), tree)


@functools.lru_cache(maxsize=1)
def _unpickled(payload: bytes) -> Likelihood:
    return pickle.loads(payload)


def _split(returned: Any) -> tuple[np.ndarray, Any]:
    value, *rest = returned if isinstance(returned, tuple) else (returned,)
    derived = rest[0] if len(rest) == 1 else tuple(rest) or None
    as_derived = functools.partial(_as_numbers, "Derived quantities")
    return _as_numbers("The log-likelihood", value), _map(as_derived, derived)


def _as_numbers(name: str, value: Any) -> np.ndarray:
    array = np.array(value)
    if array.dtype.kind not in "biuf":
        raise TypeError(f"{name} must be real numbers, but loglikelihood returned {value!r}.")
    return array


def _map(change: Callable[[Any], Any], tree: Any) -> Any:
    if isinstance(tree, dict):
        return {name: _map(change, x) for name, x in tree.items()}
    if isinstance(tree, tuple):
        return tuple(_map(change, x) for x in tree)
    return None if tree is None else change(tree)
