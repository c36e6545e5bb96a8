"""Helpers for declaring and editing pytrees."""

import dataclasses
from collections.abc import Mapping
from typing import Any, dataclass_transform

import jax
import jax.numpy as jnp

type PyTree = Any


def static(*, default: Any = dataclasses.MISSING) -> Any:
    """Mark a field of a `pytree_dataclass` as part of the program, not of its input."""
    return dataclasses.field(default=default, metadata={"static": True})


@dataclass_transform(frozen_default=True, field_specifiers=(static,))
def pytree_dataclass[T](cls: type[T]) -> type[T]:
    """Make `cls` a frozen dataclass whose fields JAX traces, unless marked `static`."""
    kind: Any = dataclasses.dataclass(frozen=True, eq=getattr(cls, "compares_fields", True))(cls)
    fixed = [f.name for f in dataclasses.fields(kind) if f.metadata.get("static")]
    traced = [f.name for f in dataclasses.fields(kind) if f.name not in fixed]
    keys = [jax.tree_util.GetAttrKey(name) for name in traced]

    def flatten(node: T) -> tuple[Any, tuple[Any, ...]]:
        field = vars(node).__getitem__
        return map(field, traced), tuple(map(field, fixed))

    def flatten_with_keys(node: T) -> tuple[Any, tuple[Any, ...]]:
        children, constants = flatten(node)
        return zip(keys, children, strict=True), constants

    def unflatten(constants: tuple[Any, ...], children: Any) -> T:
        node = object.__new__(cls)
        vars(node).update(zip(fixed + traced, (*constants, *children), strict=True))
        return node

    # Not register_dataclass: it makes two classes with like fields compare equal, and jit
    # then runs the program of one for the other.
    jax.tree_util.register_pytree_with_keys(cls, flatten_with_keys, unflatten, flatten)
    return cls


def is_key(leaf: Any) -> bool:
    """Whether `leaf` is an array of typed random keys."""
    return isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def fields_of(record: Any) -> dict[str, Any]:
    """Return the named entries of a mapping, named tuple or dataclass; else nothing."""
    if isinstance(record, Mapping):
        return dict(record)
    if hasattr(record, "_asdict"):
        return record._asdict()
    if dataclasses.is_dataclass(record):
        return {f.name: getattr(record, f.name) for f in dataclasses.fields(record)}
    return {}


def get_field(record: Any, name: str, owner: str) -> Any:
    """Return one entry of `record`, which an error calls `owner`."""
    fields = fields_of(record)
    if name not in fields:
        raise ValueError(f"{owner} has no field {name!r}; its fields are {list(fields)}.")
    return fields[name]


def replace_params(params: Any, /, **changes: Any) -> Any:
    """Return a copy of `params` with some of its entries changed."""
    if not changes:
        return params
    for name in changes:
        get_field(params, name, "params")
    if isinstance(params, Mapping):
        return {**params, **changes}
    if hasattr(params, "_replace"):
        return params._replace(**changes)
    return dataclasses.replace(params, **changes)


@pytree_dataclass
class Static:
    """A hashable value that passes through a compiled program as part of the program."""

    value: Any = static()
