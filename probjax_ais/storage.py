"""`save` and `load`: results on disk, as arrays and a JSON tree. Loading runs no stored code."""

import dataclasses
import importlib
import sys
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from probjax_ais.core.checkpoints import Directory
from probjax_ais.core.checks import is_traced
from probjax_ais.core.placement import Placement
from probjax_ais.core.pytrees import PyTree, fields_of, is_key
from probjax_ais.core.store import CheckpointError, Store


def save(path: Directory, result: PyTree) -> None:
    """Keep a result in the folder `path`. An earlier one is replaced once this one is complete.

    Args:
        path: A folder, which is made if need be. Other files in it are left alone.
        result: What `infer`, `run` or another function returned; or any nest of dicts, lists,
            tuples, named tuples and dataclasses that holds arrays, numbers and strings.

    Raises:
        CheckpointError: If it cannot be written, or the folder holds a checkpoint.

    Example:
        >>> import tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     save(folder, {"draws": jnp.arange(3)})
        ...     load(folder)
        {'draws': array([0, 1, 2], dtype=int32)}
    """
    if is_traced(result):
        raise TypeError("save writes files, so it cannot be used under jit, vmap or grad.")
    arrays: dict[str, Any] = {"version": np.ones(1, np.uint8)}  # Orbax needs at least one.
    tree, store = _encode(result, arrays), Store(path, "save")
    if not store.is_empty:
        store.read_record()
    store.write(arrays, {"tree": tree})


def load(path: Directory) -> PyTree:
    """Return what `save` kept in the folder `path`, with NumPy arrays of the stored dtypes.

    A named tuple or dataclass of your own comes back as such if its module has been imported,
    and otherwise as a dict of its fields.

    Raises:
        FileNotFoundError: If nothing was saved there.
        CheckpointError: If it is damaged, or from a later release.
    """
    store = Store(path, "save")
    if store.is_empty:
        raise FileNotFoundError(f"No result has been saved in {store.directory}.")
    record = store.read_record()
    return _decode(record["tree"], store.read_arrays(record, None))


def _encode(node: Any, arrays: dict[str, Any]) -> Any:
    if node is None or isinstance(node, Placement):
        return None
    if is_key(node):
        impl = str(jax.random.key_impl(node))
        return {"keys": _encode(jax.random.key_data(node), arrays), "impl": impl}
    if isinstance(node, jax.Array | np.ndarray | np.generic) and node.dtype.kind not in "OSU":
        if not node.size:
            return {"empty": node.shape, "dtype": node.dtype.name}
        name = str(len(arrays))
        arrays[name] = node if isinstance(node, jax.Array) else np.asarray(node)
        return {"array": name}
    if isinstance(node, str | int | float):
        return node
    if hasattr(node, "_asdict") or dataclasses.is_dataclass(node):
        fields = {name: _encode(value, arrays) for name, value in fields_of(node).items()}
        return {"class": [type(node).__module__, type(node).__qualname__], "fields": fields}
    if isinstance(node, Mapping):
        kind = "ordered" if isinstance(node, OrderedDict) else "dict"
        return {kind: [_encode(pair, arrays) for pair in node.items()]}
    if isinstance(node, list | tuple):
        kind = "list" if isinstance(node, list) else "tuple"
        return {kind: [_encode(entry, arrays) for entry in node]}
    raise TypeError(f"save keeps arrays, numbers and strings, but the result holds {node!r}.")


def _decode(node: Any, arrays: dict[str, Any]) -> Any:
    match node:
        case {"array": name}:
            return np.asarray(arrays[name])
        case {"empty": shape, "dtype": dtype}:
            return np.zeros(shape, jnp.dtype(dtype))
        case {"keys": words, "impl": impl}:
            return jax.random.wrap_key_data(_decode(words, arrays), impl=impl)
        case {"class": [module, name], "fields": fields}:
            values = {field: _decode(value, arrays) for field, value in fields.items()}
            is_ours = module.startswith(f"{__package__}.")
            kind: Any = importlib.import_module(module) if is_ours else sys.modules.get(module)
            for part in name.split("."):
                kind = getattr(kind, "__dict__", {}).get(part)
            if (rebuilt := _rebuild(kind, values)) is values and is_ours:
                raise CheckpointError(f"The saved {name} has other fields than this release's.")
            return rebuilt
        case {"dict": pairs}:
            return dict(_decode(pair, arrays) for pair in pairs)
        case {"ordered": pairs}:
            return OrderedDict(_decode(pair, arrays) for pair in pairs)
        case {"list": entries}:
            return [_decode(entry, arrays) for entry in entries]
        case {"tuple": entries}:
            return tuple(_decode(entry, arrays) for entry in entries)
    return node


def _rebuild(kind: Any, fields: dict[str, Any]) -> Any:
    """Fill an instance of `kind` without calling it, if it still has just these fields."""
    if not isinstance(kind, type):
        return fields
    if issubclass(kind, tuple) and getattr(kind, "_fields", None) == tuple(fields):
        return tuple.__new__(kind, fields.values())
    if dataclasses.is_dataclass(kind) and [f.name for f in dataclasses.fields(kind)] == [*fields]:
        instance: Any = object.__new__(kind)
        for name, value in fields.items():
            object.__setattr__(instance, name, value)
        return instance
    return fields
