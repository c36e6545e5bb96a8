"""Derived quantities: between a list with an entry for each point, and one pytree of arrays."""

from collections.abc import Sequence

import jax
import numpy as np

from probjax_ais.core.pytrees import PyTree


def stacked(entries: Sequence[PyTree]) -> PyTree:
    """Stack entries of one structure. Zeros stand for None, which comes with no likelihood."""
    model = next((entry for entry in entries if entry is not None), None)
    if model is None:
        return None
    blank = jax.tree.map(np.zeros_like, model)
    filled = (blank if entry is None else entry for entry in entries)
    return jax.tree.map(lambda *leaves: np.stack(leaves), *filled)


def unstacked(tree: PyTree, count: int) -> list[PyTree]:
    """Undo `stacked`."""
    leaves, structure = jax.tree.flatten(tree)
    return [jax.tree.unflatten(structure, [x[index] for x in leaves]) for index in range(count)]
