"""Functions and objects as arguments of compiled programs.

This package's own are pure, so a program can be found by their identity. A user's may read
anything, so they are `UserCode`, which `compiled` traces again in every call.
"""

import contextlib
import functools
import inspect
import reprlib
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import jax
import numpy as np
from jax.tree_util import Partial

from probjax_ais._jax.fingerprints import Identity
from probjax_ais.core.explaining import noting
from probjax_ais.core.pytrees import PyTree, pytree_dataclass, static

_PACKAGE = __name__.partition(".")[0] + "."
_NUMBERS = (float, int, np.ndarray, np.number, np.bool_, complex, jax.Array)


class Code:
    """A callable that can be an argument of a compiled program."""

    def __call__(self, *args: Any) -> Any:
        with full_precision(), noting():
            return self.apply(_call, *args)

    def apply(self, function: Callable[..., Any], *args: Any) -> Any:
        """Return `function(the object, *args)`, for a module-level function and pytrees."""
        return function(self.unpack(), *args)

    def unpack(self) -> Any:
        """Return the object itself. Inside a compiled program, use `apply` for a user's."""
        raise NotImplementedError


@pytree_dataclass
class Packed(Code):
    """A pytree split into its numbers and code, which are inputs, and the rest."""

    inputs: tuple[Any, ...]
    others: tuple[Hashable, ...] = static()
    structure: Any = static()

    @classmethod
    def of(cls, value: PyTree) -> "Packed":
        """Split a pytree whose functions are pure, or are already `Code`."""
        leaves, structure = jax.tree.flatten(value, lambda node: isinstance(node, Code))
        pairs = [(leaf, isinstance(leaf, Code) or is_number(leaf)) for leaf in leaves]
        inputs = tuple(leaf if is_input else None for leaf, is_input in pairs)
        others = tuple(None if is_input else _hashable(leaf) for leaf, is_input in pairs)
        return cls(inputs, others, structure)

    def unpack(self) -> Any:
        return self._value

    @functools.cached_property
    def _value(self) -> Any:
        others = (x.value if isinstance(x, Identity) else x for x in self.others)
        pairs = zip(self.inputs, others, strict=True)
        return self.structure.unflatten(x if other is None else other for x, other in pairs)


@jax.tree_util.register_pytree_node_class
class UserCode(Code):
    """A user's function or object, untouched. To their own `jit` or `vmap` it is a pytree."""

    def __init__(self, value: Any) -> None:
        self._value = value

    def unpack(self) -> Any:
        return self._value.unpack() if isinstance(self._value, Packed) else self._value

    def tree_flatten(self) -> tuple[tuple[Packed], None]:
        return (self._value if isinstance(self._value, Packed) else Packed.of(self._value),), None

    @classmethod
    def tree_unflatten(cls, _: None, children: tuple[Packed]) -> "UserCode":
        return cls(*children)


def pack(value: Any) -> Code:
    """Wrap any object. This package's own share a program if they differ only in numbers."""
    if isinstance(value, Code):
        return value
    packed = Packed.of(value)
    is_ours = _is_ours(value.func if isinstance(value, Partial) else value)
    return packed if is_ours and all(map(_is_constant, packed.others)) else UserCode(value)


def pack_function(name: str, function: Any) -> Code:
    """Pack the argument called `name`, which must be callable."""
    if not callable(function):
        raise TypeError(f"{name} must be callable, but got {reprlib.repr(function)}.")
    return pack(function)


@pytree_dataclass
class Methods:
    """Stands in for an object, with those of its methods that a program may call."""

    functions: dict[str, Code]

    @classmethod
    def of(cls, owner: Any, *names: str) -> Any:
        """Return `owner` if it is this package's own, and otherwise its methods among `names`."""
        code = pack(owner)
        if isinstance(code, Packed):
            return owner
        found = (name for name in names if hasattr(owner, name))
        return cls({name: pack(Partial(call_method, code, name)) for name in found})

    def __getattr__(self, name: str) -> Code:
        try:
            return vars(self)["functions"][name]
        except KeyError:
            raise AttributeError(name) from None


def call_method(owner: Code, name: str, *args: Any) -> Any:
    """Call a method of a packed object."""
    return owner.apply(_call_method, name, *args)


@contextlib.contextmanager
def full_precision() -> Iterator[None]:
    """An accelerator's default keeps 10 bits, which can move a log-likelihood by many nats."""
    with jax.default_matmul_precision(jax.default_matmul_precision.value or "highest"):
        yield


def is_number(leaf: Any) -> bool:
    """Whether a leaf is an input of a program. Python's flags steer control flow, so are not."""
    return isinstance(leaf, _NUMBERS) and not isinstance(leaf, bool)


def keep_order(tree: PyTree) -> PyTree:
    """Return `tree` with dicts whose keys JAX will not sort."""

    def convert(node: Any) -> Any:
        if type(node) is not dict:
            return node
        return OrderedDict((key, keep_order(child)) for key, child in node.items())

    return jax.tree.map(convert, tree, is_leaf=lambda node: type(node) is dict)


def _hashable(leaf: Any) -> Hashable:
    try:
        hash(leaf)
    except TypeError:
        return Identity(leaf)
    return leaf


def _is_ours(value: Any) -> bool:
    if inspect.isfunction(value):
        return str(value.__module__).startswith(_PACKAGE) and value.__closure__ is None
    return type(value).__module__.startswith(_PACKAGE) and not jax.tree_util.all_leaves([value])


def _is_constant(leaf: Any) -> bool:
    return leaf is None or isinstance(leaf, str | bool) or _is_ours(leaf)


def _call(function: Callable[..., Any], *args: Any) -> Any:
    return function(*args)


def _call_method(owner: Any, name: str, *args: Any) -> Any:
    return getattr(owner, name)(*args)
