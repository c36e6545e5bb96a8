"""A series of observations, with its inputs and its mask, and their checks."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from probjax_ais.core.checks import check_narrowing, is_traced
from probjax_ais.core.pytrees import PyTree


class Series(NamedTuple):
    """Pytrees with a row for each time, or one such row. The last two may be None."""

    observations: PyTree
    inputs: PyTree
    observed: PyTree

    @classmethod
    def of(cls, observations: Any, inputs: Any, observed: Any) -> "Series":
        """Check a user's arguments. Lists, columns of tables and masked arrays become arrays."""
        if observed is None and np.ma.isMaskedArray(observations):
            observed = ~np.ma.getmaskarray(observations)
        series = cls(*map(as_arrays, (observations, inputs, observed)))
        check_series(series)
        return series

    @property
    def length(self) -> int:
        """The number of times."""
        return len(jax.tree.leaves(self.observations)[0])

    def filled(self) -> "Series":
        """Put zeros in place of NaN that is not observed, which would spoil a gradient."""
        if self.observed is None:
            return self

        def fill(values: jax.Array, mask: jax.Array) -> jax.Array:
            return jnp.where(jnp.isnan(values) & ~_spread(mask, values), 0, values)

        return self._replace(observations=jax.tree.map(fill, self.observations, self.masks()))

    def masks(self) -> PyTree:
        """Return a mask for each leaf of the observations."""
        if jax.tree_util.all_leaves([self.observed]):
            return jax.tree.map(lambda _: self.observed, self.observations)
        return self.observed


def as_arrays(tree: Any) -> PyTree:
    """Turn lists and columns into arrays, and tables into matrices."""

    def convert(leaf: Any) -> Any:
        return (
            jnp.asarray(leaf)
            if is_traced(leaf) or isinstance(leaf, jax.Array)
            else np.asarray(leaf)
        )

    return jax.tree.map(convert, tree, is_leaf=lambda node: isinstance(node, list))


def check_series(series: Series) -> None:
    """Refuse rows that do not match, and NaN that is not masked."""
    leaves = jax.tree.leaves(series.observations)
    if not leaves or not np.ndim(leaves[0]) or not len(leaves[0]):
        raise ValueError(f"observations must have a row for each time, but got {series[0]!r}.")
    for name, tree in series._asdict().items():
        for path, leaf in jax.tree.leaves_with_path(tree):
            label, rows = name + jax.tree_util.keystr(path), len(leaf) if np.ndim(leaf) else 0
            if leaf.dtype.kind not in ("b" if name == "observed" else "biufV"):
                wanted = "True or False" if name == "observed" else "numbers"
                raise TypeError(f"{label} must hold {wanted}, but has dtype {leaf.dtype}.")
            if rows != series.length:
                raise ValueError(
                    f"{label} has {rows} rows and observations has {series.length}, so row "
                    f"{min(rows, series.length)} is in only one of them."
                )
    masks = [None] * len(leaves) if series.observed is None else jax.tree.leaves(series.masks())
    for values, mask in zip(leaves, masks, strict=True):
        if mask is not None and mask.shape not in (values.shape[:1], values.shape):
            raise ValueError(
                f"observed must have shape {values.shape[:1]} or {values.shape}, but has "
                f"{mask.shape}."
            )
        if not is_traced((values, mask)):
            is_nan = np.isnan(values) & (
                True if mask is None else _spread(np.asarray(mask), values)
            )
            if is_nan.any():
                raise ValueError(
                    f"observations has NaN in row {np.argwhere(is_nan)[0, 0]}. If it is missing, "
                    "pass observed=~numpy.isnan(observations)."
                )
    for values in () if is_traced(series.inputs) else jax.tree.leaves(series.inputs):
        if (is_nan := np.isnan(values[1:])).any():  # The first time has no gap before it.
            raise ValueError(f"inputs has NaN in row {np.argwhere(is_nan)[0, 0] + 1}.")
    check_narrowing("observations", series.observations)
    check_narrowing("inputs", series.inputs)


def _spread(mask: Any, values: Any) -> Any:
    return mask.reshape(mask.shape + (1,) * (values.ndim - mask.ndim))
