"""Saving a job's carry as it goes, and resuming from it if it is of the same problem."""

import os
import time
from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from probjax_ais.core import identity
from probjax_ais.core.checks import check_values, is_traced
from probjax_ais.core.pytrees import PyTree, is_key
from probjax_ais.core.store import Store

Directory: TypeAlias = str | os.PathLike[str]


class Checkpoints:
    """The checkpoints of one call.

    Args:
        directory: Where they are kept.
        kind: The function that was called.
        seconds: The least time between saves.
        settings: All that the call was given.
        probe: Maps a carry to the model's densities at some of its particles.
    """

    def __init__(
        self,
        directory: Directory,
        kind: str,
        seconds: float,
        settings: PyTree,
        probe: Callable[[PyTree], jax.Array],
    ) -> None:
        if not isinstance(directory, str | os.PathLike):
            raise TypeError(f"checkpoint must be the path of a folder, but got {directory!r}.")
        check_values("checkpoint_seconds", seconds, lambda v: v.ndim == 0 and v >= 0, "0 or more")
        self._arguments = directory, kind
        self._seconds, self._settings, self._probe = seconds, settings, probe
        self._due = 0.0  # The first save shows at once whether the folder can be written.

    def resume(self, fresh: PyTree) -> PyTree:
        """Return the stored carry, placed like `fresh`; or `fresh`, if there is none."""
        self._store, self._description = Store(*self._arguments), identity.describe(self._settings)
        if self._store.is_empty:
            return fresh
        record, templates = self._store.read_record(), _arrays(fresh)
        changed = identity.differences(record.get("settings", {}), self._description)
        if changed or record.get("types") != _types(templates):
            names = ", ".join(changed[:5]) or "its shapes or dtypes"
            raise self._store.refusal(f"is of another problem: it differs in {names}")
        shardings = {name: array.sharding for name, array in templates.items()}
        stored = iter(map(self._store.read_arrays(record, shardings).get, templates))
        carry = jax.tree.map(lambda leaf: _like(leaf, next(stored)) if leaf.size else leaf, fresh)
        if not identity.are_close(record.get("densities"), self._densities(carry)):
            raise self._store.refusal(
                "is of another problem: at its particles the model gives other densities, or "
                "collect other values"
            )
        self._due = time.monotonic() + self._seconds
        return carry

    def is_due(self) -> bool:
        """Whether it is time to save."""
        return time.monotonic() >= self._due

    def save(self, carry: PyTree) -> None:
        """Replace the stored carry."""
        arrays, densities = _arrays(carry), self._densities(carry).tolist()
        record = {"settings": self._description, "types": _types(arrays), "densities": densities}
        self._store.write(arrays, record)
        self._due = time.monotonic() + self._seconds

    def _densities(self, carry: PyTree) -> np.ndarray:
        refuse_trace(densities := self._probe(carry))
        return np.asarray(densities, float)


def refuse_trace(tree: PyTree) -> None:
    """Raise if any of `tree` is traced."""
    if is_traced(tree):
        raise TypeError(
            "checkpoint= writes files, so it cannot be used under jit, vmap or grad. The call "
            "compiles by itself; for many data sets, use map_problems."
        )


def _arrays(carry: PyTree) -> dict[str, jax.Array]:
    """Name the leaves that have entries. Orbax refuses the others."""
    leaves = [(path, leaf) for path, leaf in jax.tree.leaves_with_path(carry) if leaf.size]
    return {
        f"{index}_{jax.tree_util.keystr(path, simple=True, separator='_')}".translate(_SAFE): (
            jax.random.key_data(leaf) if is_key(leaf) else leaf
        )
        for index, (path, leaf) in enumerate(leaves)
    }


_SAFE = str.maketrans("./", "__")


def _types(arrays: dict[str, jax.Array]) -> dict[str, str]:
    return {name: f"{array.dtype}{list(array.shape)}" for name, array in arrays.items()}


def _like(template: jax.Array, array: Any) -> jax.Array:
    """Give `array` all that JAX tells arrays apart by, so that no program is compiled again."""
    if not is_key(template) and template.weak_type and not template.ndim:
        array = jnp.asarray(array.item())
        return jax.device_put(array, template.sharding) if template.committed else array
    if not template.committed:
        array = jnp.asarray(np.asarray(array))
    if is_key(template):
        return jax.random.wrap_key_data(array, impl=jax.random.key_impl(template))
    return array
