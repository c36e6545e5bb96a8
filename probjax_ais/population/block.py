"""Named parts of a particle."""

import dataclasses
from typing import Any

import jax

from probjax_ais.core.pytrees import PyTree

Name = str | int


@dataclasses.dataclass(frozen=True)
class Block:
    """One entry of a particle or population, or several as a dict."""

    names: Name | tuple[Name, ...]

    @property
    def label(self) -> str:
        """Its key in params and info."""
        return ",".join(map(str, self.names)) if isinstance(self.names, tuple) else str(self.names)

    def pick(self, whole: PyTree) -> PyTree:
        """Return this part of `whole`."""
        entries, _ = self._open(whole)
        if isinstance(self.names, tuple):
            return {name: entries[name] for name in self.names}
        return entries[self.names]

    def put(self, whole: PyTree, part: PyTree) -> PyTree:
        """Return `whole` with this part replaced."""
        entries, structure = self._open(whole)
        entries.update(part if isinstance(self.names, tuple) else {self.names: part})
        return jax.tree.unflatten(structure, entries.values())

    def _open(self, whole: PyTree) -> tuple[dict[Any, PyTree], Any]:
        children, structure = jax.tree.flatten_with_path(whole, lambda node: node is not whole)
        entries = {_name(path[0]): child for path, child in children if path}
        for name in self.names if isinstance(self.names, tuple) else (self.names,):
            if name not in entries:
                raise ValueError(
                    f"blocks names {name!r}, but the particle's entries are {list(entries)}. It "
                    "must be a dict, tuple or dataclass, with an entry for each block."
                )
        return entries, structure


def _name(key: Any) -> Name:
    if isinstance(key, jax.tree_util.SequenceKey):
        return key.idx
    return key.name if isinstance(key, jax.tree_util.GetAttrKey) else key.key
