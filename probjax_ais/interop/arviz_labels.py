"""Naming the variables, axes and entries of the arrays that go to ArviZ."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
import xarray

from probjax_ais.core.pytrees import PyTree

_OF_DRAWS = "chain", "draw"


class Labels(NamedTuple):
    """The names that a model's `plates` give to axes, and a user's `dims` and `coords`."""

    plates: Mapping[str, Sequence[str | None]]
    dims: Mapping[str, Sequence[str]]
    coords: Mapping[str, Any]

    def dataset(
        self,
        tree: PyTree,
        leading: tuple[str, ...] = _OF_DRAWS,
        kept: Mapping[str, np.ndarray] | None = None,
    ) -> xarray.Dataset:
        """Label the leaves. One with `kept` entries holds those alone, by their flat index."""
        variables: dict[str, Any] = {}
        coords = dict(self.coords)
        for label, leaf in _named_leaves(tree):
            name = _for_netcdf(label)
            if name in variables or name in _OF_DRAWS:
                raise ValueError(f"ArviZ already has a variable called {name!r}. Rename yours.")
            axes = self._axes(label, leaf.ndim - len(leading))
            if kept and label in kept:
                leaf, axes = leaf[:, :, kept[label]], [f"{name}_kept"]
                coords[axes[0]] = np.flatnonzero(kept[label])
            variables[name] = (*leading, *axes), leaf
        dataset = xarray.Dataset(variables)
        for axis, size in dataset.sizes.items():
            if len(coords.setdefault(str(axis), np.arange(size))) != size:
                raise ValueError(
                    f"coords[{axis!r}] must have {size} labels, but got {coords[str(axis)]!r}."
                )
        return dataset.assign_coords(
            {axis: np.asarray(coords[str(axis)]) for axis in dataset.sizes}
        )

    def check_all_are_used(self, groups: Mapping[str, xarray.Dataset]) -> None:
        """Refuse a name in `dims` or `coords` that no group has."""
        for option, given, found in (
            ("dims", map(_for_netcdf, self.dims), {x for group in groups.values() for x in group}),
            ("coords", self.coords, {x for group in groups.values() for x in group.sizes}),
        ):
            if unknown := sorted(set(given) - found):
                raise ValueError(
                    f"{option} names {unknown}, but there are only {sorted(map(str, found))}."
                )

    def _axes(self, label: str, count: int) -> list[str]:
        own, plates = self.dims.get(label, ()), self.plates.get(label, ())
        names: list[str | None] = [*([own] if isinstance(own, str) else own)]
        names += [*plates, *[None] * count][len(names) :]
        return [_for_netcdf(names[axis] or f"{label}_dim_{axis}") for axis in range(count)]


def _named_leaves(tree: PyTree) -> Iterator[tuple[str, np.ndarray]]:
    entries = tree.items() if isinstance(tree, dict) else [("", tree)]  # In the model's order.
    for top, branch in entries:
        for path, leaf in jax.tree.leaves_with_path(branch):
            parts = str(top), jax.tree_util.keystr(path, simple=True, separator=".")
            yield ".".join(filter(None, parts)) or "x", np.asarray(leaf)


def _for_netcdf(name: str) -> str:
    return name.replace("/", ".")  # A slash would begin a group.
