"""Tracing a program while noting each call that it makes to a user's code.

The data that such a call reads become inputs of the program. To know later whether the program
still serves, it is enough to trace those calls again.
"""

import contextlib
import dataclasses
import math
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import Primitive, set_current_trace, take_current_trace

from probjax_ais._jax.explicit_axes import call_with_copies, is_divided, is_explicit, replicate
from probjax_ais._jax.staging import Staged, stage
from probjax_ais.core.packing import Code, UserCode, is_number, keep_order
from probjax_ais.core.pytrees import PyTree, pytree_dataclass, static

# Where the population lives. JAX makes it part of the key of every jitted function's cache.
placement_context = jax.make_user_context()

# Formulas are full of these, and XLA can make a model 1.6 times as fast if it sees them. A program
# serves only while they stay the same.
_SIMPLIFYING_VALUES = 0, 1, -1, -2, math.inf, -math.inf

# Stands for one array of data until the trace ends, and then becomes an input.
data_p = Primitive("user_data")
data_p.def_abstract_eval(lambda aval, source: aval)


class _Active(threading.local):
    recording: "Recording | None" = None


_active = _Active()


class Signature(NamedTuple):
    """A pytree with the abstract type of each number, and every other leaf as it is."""

    structure: Any
    types: tuple[Any, ...]
    others: tuple[Hashable, ...]

    @classmethod
    def of(cls, tree: PyTree) -> tuple["Signature", list[Any]]:
        """Return the signature of `tree`, and its numbers."""
        leaves, structure = jax.tree.flatten(tree, lambda node: isinstance(node, UserCode))
        numbers = list(filter(is_number, leaves))
        others = tuple(None if is_number(leaf) else leaf for leaf in leaves)
        return cls(structure, tuple(map(jax.typeof, numbers)), others), numbers

    def fill(self, numbers: Sequence[Any]) -> PyTree:
        """Return the pytree that has these numbers."""
        given = iter(numbers)
        return self.structure.unflatten(next(given) if x is None else x for x in self.others)


@pytree_dataclass
class Slot(Code):
    """Stands for the user's object number `index`, inside a program that is being traced.

    Any arrays on Explicit axes among its leaves travel as `arrays`, and so change type with them.
    """

    arrays: list[jax.Array]
    index: int = static()

    def apply(self, function: Callable[..., Any], *args: Any) -> Any:
        assert _active.recording is not None
        return _active.recording.call(function, (self, *args))


class Call(NamedTuple):
    """A call of a module-level function with slots among its arguments, and where it was made."""

    function: Callable[..., Any]
    arguments: Signature
    precision: str | None
    mesh: Any
    placement: Any

    def stage(self, codes: Sequence[UserCode]) -> Staged:
        """Trace the call, with the user's objects in their slots."""

        def fill(node: Any) -> Any:
            return _with_arrays(codes[node.index], node.arrays) if is_slot(node) else node

        def call(*numbers: Any) -> Any:
            # Only slots are replaced, so whatever else holds the user's code stays as it is.
            owner, *rest = jax.tree.map(fill, self.arguments.fill(numbers), is_leaf=_is_code_leaf)
            return self.function(owner.unpack(), *rest)

        with (
            activate(None),
            jax.default_matmul_precision(self.precision),
            jax.sharding.use_abstract_mesh(self.mesh),
            placement_context(self.placement),
        ):
            try:
                staged = stage(call, self.arguments.types)
                if not any(map(is_divided, staged.data)):
                    return staged
            except (ValueError, NotImplementedError):
                if self.mesh.empty:  # Otherwise it may have met an array on Explicit axes.
                    raise
            return stage(partial(call_with_copies, call), self.arguments.types)


@dataclasses.dataclass
class Recording:
    """The calls that one program has made so far. `stage` traces one of them.

    Attributes:
        precision: That of matrix products, as the user has it.
        assumed: The data, by call and position, that the program holds as constants.
        jits: The compiled functions that the program calls, which must not outlive it.
    """

    stage: Callable[[Call], Staged]
    precision: str | None
    trace: Any = None
    calls: dict[Call, tuple[Staged, list[Any]]] = dataclasses.field(default_factory=dict)
    assumed: dict[tuple[int, int], Any] = dataclasses.field(default_factory=dict)
    jits: dict[Any, Any] = dataclasses.field(default_factory=dict)

    @contextlib.contextmanager
    def begun(self) -> Iterator[None]:
        """Record the program whose trace has just begun."""
        with take_current_trace() as trace:
            self.trace = trace
        with activate(self):
            yield

    def call(self, function: Callable[..., Any], args: tuple[Any, ...]) -> Any:
        """Add `function(*args)` to the program."""
        signature, numbers = Signature.of(args)
        if any(isinstance(other, UserCode) for other in signature.others):
            raise TypeError("A function that was made inside a program cannot reach a user's code.")
        contexts = jax.default_matmul_precision.value, jax.sharding.get_abstract_mesh()
        call = Call(function, signature, *contexts, placement_context.value)
        if call not in self.calls:
            staged = self.stage(call)
            self.calls[call] = staged, self._inputs_for(staged)
        staged, data = self.calls[call]
        return staged.evaluate(data, numbers)

    def _inputs_for(self, staged: Staged) -> list[Any]:
        def input_for(index: int, value: Any) -> Any:
            source = len(self.calls), index
            if is_known_scalar(value) and value in _SIMPLIFYING_VALUES:
                self.assumed[source] = value
                return value
            return replicate(data_p.bind(aval=staged.program.invars[index].aval, source=source))

        with set_current_trace(self.trace):
            return [input_for(*pair) for pair in enumerate(staged.data)]


def current() -> Recording | None:
    """Return the recording under way, unless a user's code is being traced."""
    return _active.recording


@contextlib.contextmanager
def activate(recording: Recording | None) -> Iterator[None]:
    """Make `recording` the current one."""
    before, _active.recording = _active.recording, recording
    try:
        yield
    finally:
        _active.recording = before


@contextlib.contextmanager
def users_precision() -> Iterator[None]:
    """Multiply matrices as the user would outside this package."""
    setting = jax.default_matmul_precision
    with setting(setting.value if _active.recording is None else _active.recording.precision):
        yield


def with_slots(tree: PyTree) -> tuple[PyTree, list[UserCode]]:
    """Return `tree` with a slot in place of each of the user's objects, and those objects."""
    codes: list[UserCode] = []

    def replace(node: Any) -> Any:
        if not isinstance(node, UserCode):
            return node
        if node not in codes:
            codes.append(node)
        return Slot(list(filter(is_explicit, jax.tree.leaves(node.unpack()))), codes.index(node))

    return jax.tree.map(replace, tree, is_leaf=_is_code_leaf), codes


def without_slots(tree: PyTree, codes: Sequence[UserCode]) -> PyTree:
    """Undo `with_slots`."""
    return jax.tree.map(lambda x: codes[x.index] if is_slot(x) else x, tree, is_leaf=is_slot)


def is_known_scalar(value: Any) -> bool:
    """Whether `value` is one number on the host."""
    return not isinstance(value, jax.Array) and np.ndim(value) == 0


def is_slot(node: Any) -> bool:
    """Whether `node` stands for a user's object."""
    return isinstance(node, Slot)


def _is_code_leaf(node: Any) -> bool:
    return isinstance(node, Slot | UserCode)


def _with_arrays(code: UserCode, arrays: list[jax.Array]) -> UserCode:
    if not arrays:
        return code
    old = filter(is_explicit, jax.tree.leaves(code.unpack()))
    new = dict(zip(map(id, old), arrays, strict=True))
    return UserCode(jax.tree.map(lambda x: new.get(id(x), x), keep_order(code.unpack())))
