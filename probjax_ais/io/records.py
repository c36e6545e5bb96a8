"""The package's objects under their stored names, as `probjax_ais.schema` declares them."""

import dataclasses
import functools
import importlib
from typing import Any, NamedTuple

PACKAGE = "probjax_ais"


class Record(NamedTuple):
    """An object as it is stored: a tag, and values by their stored names."""

    tag: str
    fields: dict[str, Any]


class Entry(NamedTuple):
    """A line of the schema.

    Attributes:
        tag: The stored name of the class.
        address: Where the class is now, as `module:Class` within the package.
        attributes: For each stored field, the attribute that holds it now.
        optional: The stored fields that older files lack.
        is_storable: Whether it can be rebuilt, and not only described.
    """

    tag: str
    address: str
    attributes: dict[str, str]
    optional: frozenset[str]
    is_storable: bool

    def resolve(self) -> Any:
        """Import the class."""
        module, name = self.address.split(":")
        return getattr(importlib.import_module(f"{PACKAGE}.{module}"), name)

    def read(self, node: Any) -> Record:
        """Return an instance's values by their stored names."""

        def follow(path: str) -> Any:
            value = node
            for name in path.split("."):
                value = None if value is None else getattr(value, name)
            return value

        return Record(self.tag, {name: follow(path) for name, path in self.attributes.items()})

    def build(self, fields: dict[str, Any]) -> Any:
        """Undo `read`."""
        return instantiate(self.resolve(), {self.attributes[name]: x for name, x in fields.items()})


def _schema() -> Any:
    # It names every algorithm, so it stands above them, and out of reach of an import statement.
    return importlib.import_module(f"{PACKAGE}.schema")


@functools.cache
def entries() -> dict[str, Entry]:
    """Return the schema by tag."""

    def parse(tag: str, address: str, fields: str) -> Entry:
        pairs = [field.removesuffix("?").split("=") for field in fields.split()]
        marked = zip(pairs, fields.split(), strict=True)
        optional = frozenset(pair[0] for pair, field in marked if field.endswith("?"))
        attributes = {pair[0]: pair[-1] for pair in pairs}
        return Entry(tag, address, attributes, optional, tag in _schema().TYPES)

    return {tag: parse(tag, *line) for tag, line in (_schema().TYPES | _schema().DESCRIBED).items()}


def entry_of(node: Any) -> Entry | None:
    """Return the schema's line for an instance or a function, if it has one."""
    address = address_of(node)
    return next((entry for entry in entries().values() if entry.address == address), None)


def wrapped_attribute(node: Any) -> str | None:
    """Return the attribute that stands for `node` in a description, if it is a mere wrapper."""
    return _schema().WRAPPERS.get(address_of(node))


def address_of(node: Any) -> str | None:
    """Return where the package defines this function, or this instance's class; else None."""
    named = node if hasattr(node, "__qualname__") else type(node)
    package, _, module = str(getattr(named, "__module__", None)).partition(".")
    return f"{module}:{named.__qualname__}" if package == PACKAGE else None


def field_names(kind: type) -> tuple[str, ...]:
    """Return the fields of a named tuple or dataclass, in order; else nothing."""
    if issubclass(kind, tuple):
        return getattr(kind, "_fields", ())
    return tuple(x.name for x in dataclasses.fields(kind)) if dataclasses.is_dataclass(kind) else ()


def instantiate(kind: type, values: dict[str, Any]) -> Any:
    """Fill a named tuple or dataclass without running its code. Other fields are None."""
    if issubclass(kind, tuple):
        return tuple.__new__(kind, map(values.get, field_names(kind)))
    instance: Any = object.__new__(kind)
    for name in field_names(kind):
        object.__setattr__(instance, name, values.get(name))
    return instance
