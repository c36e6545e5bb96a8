"""NumPy and pandas data that can meet traced values, and otherwise compute what they always do."""

import copy
import inspect
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from probjax_ais.core.checks import is_traced


def as_array(value: Any) -> Any:
    """Return a column or a data frame as a NumPy array, and anything else as it is."""
    value = _original(value) if isinstance(value, _Array) else value
    return value.to_numpy() if _is_labelled(value) else value


def accommodating(value: Any) -> Any:
    """Return `value` with its arrays, columns and frames as views that JAX can take and index."""
    if type(value) is np.ndarray:
        return value.view(_Array)
    if _is_labelled(value):
        view = value.to_numpy().view(_Labelled)
        view._source = value
        return view
    return _map_entries(accommodating, value)


def _is_labelled(value: Any) -> bool:
    return hasattr(type(value), "to_numpy")


def _original(value: Any) -> Any:
    if isinstance(value, _Array):
        return np.asarray(value) if value._source is None else value._source
    return _map_entries(_original, value)


def _map_entries(change: Callable[[Any], Any], value: Any) -> Any:
    """Not `jax.tree.map`, which sorts the keys of a dict."""
    if isinstance(value, dict):
        entries = copy.copy(value)
        entries.update({name: change(x) for name, x in value.items()})
        return entries
    if type(value) in (list, tuple) or (isinstance(value, tuple) and hasattr(value, "_make")):
        return getattr(value, "_make", type(value))(map(change, value))
    return value


def _on_originals(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return accommodating(fn(*_original(args), **_original(kwargs)))


class _Array(np.ndarray):
    """An array that a traced value may index."""

    _source: Any = None

    def __getitem__(self, index: Any) -> Any:
        if is_traced(index):
            return jnp.asarray(np.asarray(self))[index]
        return super().__getitem__(index)


class _Labelled(_Array):
    """An array to JAX, which takes no pandas object, while pandas does all else that is asked.

    What NumPy itself derives from it, as by `reshape`, has no source and is a plain array.
    """

    # Above those of pandas, so that a plain column on the left is aligned by its index too.
    __pandas_priority__ = __array_priority__ = 10_000

    def __getattribute__(self, name: str) -> Any:
        is_own = name.startswith("_") or name in ("dtype", "flags")
        if is_own or self._source is None or not hasattr(self._source, name):
            return super().__getattribute__(name)
        found = getattr(self._source, name)
        return partial(_on_originals, found) if inspect.ismethod(found) else accommodating(found)

    def __array_ufunc__(self, /, *args: Any, **kwargs: Any) -> Any:
        ufunc, method, *inputs = args
        if method == "__call__" and not kwargs and any(isinstance(x, jax.Array) for x in inputs):
            return getattr(jnp, ufunc.__name__)(*map(as_array, inputs))
        return _on_originals(getattr(ufunc, method), *inputs, **kwargs)

    def __getitem__(self, index: Any) -> Any:
        adds_axis = isinstance(index, tuple) and any(part is None for part in index)
        if self._source is None or adds_axis or is_traced(index):
            return super().__getitem__(index)
        return _on_originals(self._source.__getitem__, index)

    def __setitem__(self, index: Any, value: Any) -> None:
        raise TypeError(
            "A model whose pandas data meet JAX values cannot edit them in place. Edit them "
            "before from_numpyro, or use assign or where."
        )

    def __iter__(self) -> Iterator[Any]:
        return iter(_original(self))

    def __contains__(self, item: Any) -> bool:
        return item in _original(self)

    def __repr__(self) -> str:
        return repr(_original(self))

    __str__ = __repr__
