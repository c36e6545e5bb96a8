"""Recording chosen quantities as a run goes."""

from collections.abc import Callable, Iterable, Mapping

import jax
import jax.numpy as jnp

from probjax_ais.core.packing import pack
from probjax_ais.core.pytrees import PyTree, fields_of

type Observer = Callable[[PyTree, PyTree], PyTree]
type Collect = str | Iterable[str] | Mapping[str, Observer]
type Observers = dict[str, Observer | None]
type Trace = dict[str, PyTree]


def as_observers(collect: Collect) -> Observers:
    """Map each name to its function, or to None if it names a field."""
    if isinstance(collect, Mapping):
        if all(isinstance(name, str) and callable(fn) for name, fn in collect.items()):
            return {name: pack(fn) for name, fn in collect.items()}
    elif isinstance(collect, Iterable):
        names = [collect] if isinstance(collect, str) else list(collect)
        if all(isinstance(name, str) for name in names):
            return dict.fromkeys(names)
    raise TypeError(
        "collect must be field names, or a dict from names to functions (state, info), "
        f"but got {collect!r}."
    )


def observe(observers: Observers, state: PyTree, params: PyTree, info: PyTree) -> Trace:
    """Return one row of the trace."""
    fields = {**fields_of(info), **fields_of(state), "params": params}

    def field(name: str) -> PyTree:
        if name in fields:
            return fields[name]
        for record in (state, info):
            if hasattr(record, name):
                return getattr(record, name)
        raise ValueError(
            f"collect names {name!r}, which is no field of the state or the info. "
            f"Choose from {sorted(fields)}."
        )

    row = {name: field(name) if fn is None else fn(state, info) for name, fn in observers.items()}
    return jax.tree.map(jnp.asarray, row)


def blank(shapes: PyTree) -> PyTree:
    """Return the info of a step that never ran: NaN, -1 or False, by dtype."""

    def fill(shape: jax.ShapeDtypeStruct) -> jax.Array:
        if jnp.issubdtype(shape.dtype, jnp.inexact):
            return jnp.full(shape.shape, jnp.nan, shape.dtype)
        if jnp.issubdtype(shape.dtype, jnp.signedinteger):
            return jnp.full(shape.shape, -1, shape.dtype)
        return jnp.zeros(shape.shape, shape.dtype)

    return jax.tree.map(fill, shapes)


def allocate(row: Trace, num_rows: int) -> Trace:
    """Return room for `num_rows` rows like `row`."""
    return jax.tree.map(lambda x: jnp.zeros((num_rows, *x.shape), x.dtype), row)


def write(trace: Trace, index: jax.Array, row: Trace) -> Trace:
    """Store `row` at `index`, unless that is past the end."""
    return jax.tree.map(lambda rows, x: rows.at[index].set(x, mode="drop"), trace, row)


def pad(trace: Trace, start: jax.Array, row: Trace) -> Trace:
    """Repeat `row` from index `start` on."""

    def fill(rows: jax.Array, x: jax.Array) -> jax.Array:
        index = jnp.arange(len(rows)).reshape(-1, *(1,) * x.ndim)
        return jnp.where(index < start, rows, x[None])

    return jax.tree.map(fill, trace, row)
