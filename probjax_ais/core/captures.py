"""Noticing that a function's outside variables have been rebound.

A compiled program keeps the values that it read when it was traced. Were functions compared
by identity alone, a kernel built after `data = new_data` would run on the old data.
"""

import contextlib
import dis
import functools
import inspect
from collections.abc import Hashable, Iterator
from types import CodeType, FunctionType
from typing import Any

import jax


class _Identity:
    """Equal to another that holds the very same object, which it keeps alive."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other.value is self.value


def captures(function: Any) -> tuple[Hashable, ...]:
    """Return the globals, closure variables and attributes of `self` that `function` reads.

    Its helpers in the same module count too. A change made in place, as to an entry of an
    array or dict, does not show.
    """
    found: list[Hashable] = []
    visited = set()

    def visit(value: Any, home: dict[str, Any] | None) -> None:
        plain, owner = _unwrap(value)
        if plain is None or (plain, id(owner)) in visited:
            return
        if home is None or plain.__globals__ is home:
            visited.add((plain, id(owner)))
            for outside in _outside_values(plain, owner):
                found.append(outside if type(outside) in (int, float) else _Identity(outside))
                visit(outside, plain.__globals__)
            for name in _only_read(plain.__code__, "ATTR"):
                if inspect.isfunction(method := getattr(type(owner), name, None)):
                    visit(method.__get__(owner), plain.__globals__)

    visit(function, None)
    return tuple(found)


def opaque_methods(owner: Any, *names: str) -> list[Any]:
    """Return these methods, if `owner` is no pytree and so has its numbers compiled in."""
    return [getattr(owner, name) for name in names] if jax.tree_util.all_leaves([owner]) else []


def _unwrap(function: Any) -> tuple[FunctionType | None, Any]:
    """Return the Python function that a call reaches, and its `self` unless that is traced."""
    while isinstance(function, functools.partial):
        function = function.func
    if inspect.ismethod(function):
        plain, owner = function.__func__, function.__self__
    elif inspect.isfunction(function) or not callable(function):
        plain, owner = function, None
    else:
        plain, owner = (
            type(function).__call__,
            function if jax.tree_util.all_leaves([function]) else None,
        )
    return plain if inspect.isfunction(plain) else None, owner


def _outside_values(function: FunctionType, owner: Any) -> Iterator[Any]:
    code = function.__code__
    yield from (function.__globals__.get(name) for name in _only_read(code, "GLOBAL"))
    yield from (getattr(owner, "__dict__", {}).get(name) for name in _only_read(code, "ATTR"))
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        if name in _only_read(code, "DEREF"):
            with contextlib.suppress(ValueError):  # Not bound yet.
                yield cell.cell_contents


@functools.lru_cache(maxsize=1024)
def _only_read(code: CodeType, kind: str) -> tuple[str, ...]:
    """Return the names of this kind that `code` reads; one that it also sets is no input."""
    read, written, pending = set(), set(), [code]
    while pending:
        block = pending.pop()
        pending += (inner for inner in block.co_consts if isinstance(inner, CodeType))
        for instruction in dis.get_instructions(block):
            name = instruction.opname.replace("METHOD", "ATTR")
            if name == f"LOAD_{kind}":
                read.add(instruction.argval)
            elif name == f"STORE_{kind}":
                written.add(instruction.argval)
    return tuple(sorted(read - written))
