"""Pass any object to a jitted function: its numbers as input, the rest as program."""

import dataclasses
import reprlib
from collections.abc import Hashable, Iterable
from typing import Any

import jax
import numpy as np

from probjax_ais.core.captures import captures
from probjax_ais.core.explaining import noting

_NUMBERS = (float, int, np.ndarray, np.number, complex, jax.Array)


class _Unhashable:
    """Stands in for an object that cannot be compared, so it equals nothing else."""

    def __init__(self, value: Any) -> None:
        self.value = value


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Packed:
    """A pytree whose leaves are the numbers of another object. Calls reach that object."""

    numbers: tuple[Any, ...]
    others: tuple[Hashable, ...] = dataclasses.field(metadata={"static": True})
    structure: Any = dataclasses.field(metadata={"static": True})
    fingerprint: Hashable = dataclasses.field(metadata={"static": True})

    def unpack(self) -> Any:
        """Rebuild the object around the numbers as they are now."""
        others = (o.value if isinstance(o, _Unhashable) else o for o in self.others)
        leaves = [n if o is None else o for n, o in zip(self.numbers, others, strict=True)]
        return jax.tree.unflatten(self.structure, leaves)

    def __call__(self, *args: Any) -> Any:
        # An accelerator's default keeps 10 bits, which can move a log-likelihood by many nats.
        precision = jax.default_matmul_precision.value or "highest"
        with jax.default_matmul_precision(precision), noting():
            return self.unpack()(*args)


def pack(value: Any, calls: Iterable[Any] = ()) -> Packed:
    """Wrap `value`, so that equal objects that differ in their numbers share a program.

    The program is renewed when a function in it, or one of `calls`, reads other outside values.
    """
    if isinstance(value, Packed):
        return value
    leaves, structure = jax.tree.flatten(value)
    numbers = tuple(leaf if _is_number(leaf) else None for leaf in leaves)
    others = tuple(None if _is_number(leaf) else _hashable(leaf) for leaf in leaves)
    functions = filter(callable, (value, *(x for x in leaves if x is not value), *calls))
    # Structures of unlike registered dataclasses can compare equal; their hashes differ.
    return Packed(numbers, others, structure, (hash(structure), *map(captures, functions)))


def pack_function(name: str, function: Any) -> Packed:
    """Pack the argument called `name`, which must be callable."""
    if not callable(function):
        raise TypeError(f"{name} must be callable, but got {reprlib.repr(function)}.")
    return pack(function)


def _is_number(leaf: Any) -> bool:
    # Python flags steer control flow, so they stay in the program.
    return isinstance(leaf, _NUMBERS) and not isinstance(leaf, bool)


def _hashable(leaf: Any) -> Hashable:
    try:
        hash(leaf)
    except TypeError:
        return _Unhashable(leaf)
    return leaf
