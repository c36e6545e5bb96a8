"""Between objects and a JSON tree with named arrays. Decoding runs no stored code."""

import dataclasses
import sys
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from probjax_ais.core.pytrees import fields_of, is_key
from probjax_ais.io import records
from probjax_ais.io.errors import CheckpointError
from probjax_ais.io.records import Record

type Arrays = dict[str, Any]
# By stored name, what to do with those fields of the package's objects that hold a user's pytrees.
type Converters = Mapping[str, Callable[[Any], Any]]


def encode(value: Any, converters: Converters | None = None) -> tuple[Any, Arrays]:
    """Return the JSON tree of `value`, and the arrays to which it refers."""
    arrays: Arrays = {"version": np.ones(1, np.uint8)}  # Orbax needs at least one.

    def tree_of(node: Any) -> Any:
        if node is None:
            return None
        if is_key(node):
            return {
                "keys": tree_of(jax.random.key_data(node)),
                "impl": str(jax.random.key_impl(node)),
            }
        if isinstance(node, jax.Array | np.ndarray | np.generic) and node.dtype.kind not in "OSU":
            return _refer(node, arrays)
        if isinstance(node, str | int | float):
            return node
        if isinstance(node, Record):
            fields = _converted(node.fields, converters)
            return {"tag": node.tag, "fields": {name: tree_of(x) for name, x in fields.items()}}
        if (entry := records.entry_of(node)) and entry.is_storable:
            return tree_of(entry.read(node))
        is_users = records.address_of(node) is None
        if is_users and (hasattr(node, "_asdict") or dataclasses.is_dataclass(node)):
            fields = {name: tree_of(x) for name, x in fields_of(node).items()}
            return {"class": [type(node).__module__, type(node).__qualname__], "fields": fields}
        if isinstance(node, Mapping):
            kind = "ordered" if isinstance(node, OrderedDict) else "dict"
            return {kind: [tree_of(pair) for pair in node.items()]}
        if is_users and isinstance(node, list | tuple):
            return {"list" if isinstance(node, list) else "tuple": [tree_of(x) for x in node]}
        raise TypeError(f"save keeps arrays, numbers and strings, but the result holds {node!r}.")

    return tree_of(value), arrays


def decode(tree: Any, arrays: Arrays, converters: Converters | None = None) -> Any:
    """Undo `encode`, with NumPy arrays."""

    def value_of(node: Any) -> Any:
        match node:
            case {"array": name}:
                return _in_order(np.asarray(arrays[name]), node)
            case {"empty": shape, "dtype": dtype}:
                return _in_order(np.zeros(shape, jnp.dtype(dtype)), node)
            case {"keys": words, "impl": impl}:
                return jax.random.wrap_key_data(value_of(words), impl=impl)
            case {"tag": tag, "fields": fields}:
                values = {name: value_of(x) for name, x in fields.items()}
                return _build(tag, _converted(values, converters))
            case {"class": [module, name], "fields": fields}:
                return _build_users(module, name, {key: value_of(x) for key, x in fields.items()})
            case {"dict": pairs}:
                return dict(map(value_of, pairs))
            case {"ordered": pairs}:
                return OrderedDict(map(value_of, pairs))
            case {"list": entries}:
                return list(map(value_of, entries))
            case {"tuple": entries}:
                return tuple(map(value_of, entries))
        return node

    return value_of(tree)


def entries_of(tree: Any) -> dict[str, Any]:
    """Return the trees of the values in the tree of a dict, to be decoded one by one."""
    return dict(pair["tuple"] for pair in tree["dict"])


def _refer(array: Any, arrays: Arrays) -> dict[str, Any]:
    order = {}
    if not array.dtype.isnative:
        order = {"byte_order": array.dtype.byteorder}
        array = array.astype(array.dtype.newbyteorder("="))
    if not array.size:
        return {"empty": array.shape, "dtype": array.dtype.name, **order}
    name = str(len(arrays))
    arrays[name] = array if isinstance(array, jax.Array) else np.asarray(array)
    return {"array": name, **order}


def _in_order(array: np.ndarray, node: dict[str, Any]) -> np.ndarray:
    order = node.get("byte_order")
    return array if order is None else array.astype(array.dtype.newbyteorder(order))


def _converted(fields: dict[str, Any], converters: Converters | None) -> dict[str, Any]:
    known = converters or {}
    return {name: known[name](x) if name in known else x for name, x in fields.items()}


def _build(tag: str, fields: dict[str, Any]) -> Any:
    entry = records.entries().get(tag)
    if not (entry and entry.is_storable and fields.keys() <= entry.attributes.keys()):
        raise CheckpointError(f"This release knows no stored {tag} of {list(fields)}. Upgrade.")
    if missing := entry.attributes.keys() - fields.keys() - entry.optional:
        raise CheckpointError(f"The stored {tag} lacks {sorted(missing)}.")
    return entry.build(fields)


def _build_users(module: str, name: str, fields: dict[str, Any]) -> Any:
    """Fill the user's class, if it is imported and still has just these fields."""
    kind: Any = sys.modules.get(module)
    for part in name.split("."):
        kind = getattr(kind, "__dict__", {}).get(part)
    is_record = isinstance(kind, type) and (
        hasattr(kind, "_fields") if issubclass(kind, tuple) else dataclasses.is_dataclass(kind)
    )
    fits = is_record and records.field_names(kind) == tuple(fields)
    return records.instantiate(kind, fields) if fits else fields
