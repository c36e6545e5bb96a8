"""Telling one problem from another, by its arguments, its densities and what its code does."""

import inspect
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from probjax_ais.core.packing import Code
from probjax_ais.core.pytrees import fields_of
from probjax_ais.core.trials import ROUNDINGS
from probjax_ais.io import leaves, records
from probjax_ais.io.digests import digests
from probjax_ais.io.records import Record

type Description = dict[str, Any]

# These are computed, so another machine may round them differently. All else must match exactly.
_COMPUTED = "state", "params"
# Ends the path of an option that older files lack.
_ADDED = "?"
# Rounding may tip one trial's choice between accepting and rejecting.
_MAX_ODD_TRIALS = 1


class Described(NamedTuple):
    """A value of which only its entry in a description is left."""

    entry: Any


class Opaque(NamedTuple):
    """An object of the package's that has no tag. It is known by the data that it holds."""

    values: list[Any]


class _Fact(NamedTuple):
    path: str
    value: Any
    is_unordered: bool = False


def describe(arguments: dict[str, Any]) -> Description:
    """Return a JSON entry for each option and array, by its path in public and stored names."""
    facts = [fact for name, value in arguments.items() for fact in _facts(name, value, name)]
    arrays = [fact for fact in facts if not isinstance(fact.value, Described)]
    are_exact = [fact.is_unordered or not fact.path.startswith(_COMPUTED) for fact in arrays]
    computed = iter(digests([fact.value for fact in arrays], are_exact))
    description, sets = {}, defaultdict(set)
    for path, value, is_unordered in facts:
        entry = value.entry if isinstance(value, Described) else next(computed)
        if is_unordered:
            sets[path].add(str(entry))
        else:
            description[path] = entry
    return description | {path: " ".join(sorted(entries)) for path, entries in sets.items()}


def differences(stored: Description, given: Description) -> list[str]:
    """Return the paths at which two descriptions differ."""

    def agree(first: Any, second: Any) -> bool:
        if not (isinstance(first, list) and isinstance(second, list)):
            return first == second
        return first[0] == second[0] and bool(_sums_agree(first[1:], second[1:]))

    names = (name for name in stored | given if name in stored or not name.endswith(_ADDED))
    changed = (name for name in names if not agree(stored.get(name), given.get(name)))
    return [name.removesuffix(_ADDED) for name in changed]


def are_close(stored: Any, found: Any) -> bool:
    """Whether two evaluations of a density agree to within rounding."""
    found = np.asarray(found, float)
    slack = ROUNDINGS * np.finfo(np.float32).eps
    return np.shape(stored) == found.shape and np.allclose(found, stored, slack, slack, True)


def behave_alike(stored: dict[str, Any], found: dict[str, Any]) -> bool:
    """Whether two sets of `trials.changes`, by leaf, agree wherever both have a leaf."""
    odd = [~_sums_agree(stored[name], found[name]) for name in stored.keys() & found.keys()]
    return not odd or int(np.any(odd, axis=0).sum()) <= _MAX_ODD_TRIALS


def _sums_agree(first: Any, second: Any) -> Any:
    """Compare rows of a slack and some sums."""
    first, second = np.asarray(first, float), np.asarray(second, float)
    slack = np.maximum(first[..., :1], second[..., :1])
    return np.isclose(first[..., 1:], second[..., 1:], 0, slack, equal_nan=True).all(axis=-1)


def _facts(path: str, node: Any, slot: str) -> Iterator[_Fact]:
    """Walk `node`. `slot` is the path of the last argument or stored field on the way to it."""
    node = _simplified(node)
    if isinstance(node, Opaque):
        inside = (fact for value in node.values for fact in _facts(path, value, slot))
        yield from (_Fact(f"{slot} (its data)", x.value, True) for x in inside if _is_data(x.value))
    elif isinstance(node, Record):
        kind = _Fact(f"{path} (its kind)", Described(node.tag))
        paths = {f"{path}.{name}": value for name, value in node.fields.items()}
        facts = [kind, *(fact for at, value in paths.items() for fact in _facts(at, value, at))]
        if node.tag == "adaptor":  # How its functions nest is no user's choice.
            facts = [_Fact(slot, fact.value, True) for fact in facts]
        yield from facts
    elif isinstance(node, Described | jax.Array | np.ndarray | np.generic | float | complex):
        yield _Fact(path, node)
    else:  # The user's own functions and classes are known by their values, and may be renamed.
        for key, child in leaves.children(node) or ():
            yield from _facts(f"{path}.{key}", child, slot)


def _simplified(node: Any) -> Any:
    """Take off what is particular to this release."""
    if isinstance(node, Record | Opaque | Described | np.generic):
        return node
    if isinstance(node, Code):
        return _simplified(node.unpack())
    if inspect.ismethod(node) and records.address_of(node.__self__):
        return _simplified(node.__self__)
    if hasattr(node, "to_numpy") and np.ndim(node) == 1 and node.to_numpy().dtype.kind in "biufc":
        return node.to_numpy()  # A column of a data frame.
    if isinstance(node, str | int):
        return Described(repr(node))
    if attribute := records.wrapped_attribute(node):
        return _simplified(getattr(node, attribute))
    if entry := records.entry_of(node):
        fields = entry.read(node).fields
        added = {name: fields.pop(name) for name in sorted(entry.optional)}
        options = {} if entry.is_storable else {name + _ADDED: x for name, x in added.items()}
        return Record(entry.tag, fields | options)
    return Opaque(list(fields_of(node).values())) if records.address_of(node) else node


def _is_data(value: Any) -> bool:
    if isinstance(value, Described):
        return isinstance(value.entry, list) and value.entry[0] != "()"
    return np.ndim(value) > 0
