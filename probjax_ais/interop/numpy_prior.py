"""A nested sampler's kind of prior, as a map from standard normal coordinates.

A periodic parameter's coordinate is its quantile instead, which is uniform on a circle.
"""

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from scipy import special

from probjax_ais.core.checks import check_count
from probjax_ais.core.explaining import noting
from probjax_ais.inference.importance.derived import stacked
from probjax_ais.interop.numpy_task import rows_of

# In standard deviations: where float64 runs out of quantiles near 0, and near 1.
_FAR, _NEAR = 37.0, 8.2


class CubePrior(NamedTuple):
    """A prior of `len(is_periodic)` coordinates.

    Attributes:
        place: Maps standard normal rows (n, d) to the user's parameters: an array or a dict.
        limits: The least and the largest normal values that it tells apart, shape (2, d).
    """

    place: Callable[[np.ndarray], Any]
    is_periodic: np.ndarray
    limits: np.ndarray

    def parameters(self, points: np.ndarray) -> Any:
        """Return the user's parameters for rows of coordinates."""
        normal = np.where(self.is_periodic, special.ndtri(np.clip(points, 0, 1)), points)
        return self.place(np.clip(normal, *self.limits))

    def is_bounded(self) -> np.ndarray:
        """Which coordinates hardly move the parameters far out on both sides."""
        size = len(self.is_periodic)
        steps = np.array([-6.0, -3.0, 3.0, 6.0])[:, None, None] * np.eye(size)
        leaves = jax.tree.leaves(self.place(steps.reshape(-1, size)))
        values = np.concatenate([x.reshape(4, size, -1).astype(float) for x in leaves], axis=2)
        low, middle, high = np.abs(np.diff(values, axis=0))
        return np.all(low + high <= 0.05 * middle, axis=1)


def cube_prior(prior: Any, ndim: int | None, is_vectorized: bool, periodic: Any) -> CubePrior:
    """Check the arguments of `from_numpy`, and return their prior."""
    if isinstance(prior, Mapping | list | tuple):
        place, names, limits = _from_distributions(prior)
        if ndim not in (None, len(names)):
            raise ValueError(f"ndim is {ndim}, but the prior has {len(names)} coordinates.")
    elif callable(prior) and not _quantiles(prior):
        if ndim is None:
            raise TypeError("A prior transform needs ndim, the size of its unit cube.")
        names = list(range(check_count("ndim", ndim)))
        place = _from_transform(prior, ndim, is_vectorized)
        limits = np.repeat([[-_FAR], [_NEAR]], ndim, axis=1)
    else:
        raise TypeError(
            "prior must be a transform of the unit cube, or a dict or list of frozen SciPy "
            f"distributions, but got {prior!r}."
        )
    periodic = [periodic] if isinstance(periodic, str | int) else list(periodic)
    if unknown := [
        name for name in periodic if name not in names or np.asarray(name).dtype == bool
    ]:
        raise ValueError(
            f"periodic names {unknown}, but the prior has {list(dict.fromkeys(names))}."
        )
    return CubePrior(place, np.array([name in periodic for name in names]), limits)


def _from_transform(transform: Any, size: int, is_vectorized: bool) -> Callable[[np.ndarray], Any]:
    def read(returned: Any) -> Any:
        if returned is None:
            raise TypeError("The prior transform must return the parameters, but returned None.")
        if isinstance(returned, Mapping):
            return {name: np.array(value) for name, value in returned.items()}
        return np.array(returned, float, ndmin=1)

    def place(normal: np.ndarray) -> Any:
        cube = np.minimum(special.ndtr(normal), 1 - 2**-53)
        takes = f"rows of shape (n, {size})" if is_vectorized else f"an array of shape ({size},)"
        with noting(f"This happened in the prior transform, which must take {takes}."):
            return (
                read(transform(cube))
                if is_vectorized
                else stacked([read(transform(x)) for x in cube])
            )

    trial = np.random.default_rng(0).standard_normal((size + 2, size))
    leaves = jax.tree.leaves(together := place(trial))
    if is_vectorized:
        is_batched = all(np.shape(leaf)[:1] == (size + 2,) for leaf in leaves)
        backwards = is_batched and jax.tree.leaves(rows_of(together, slice(None, None, -1)))
        if not (
            backwards and all(map(np.allclose, backwards, jax.tree.leaves(place(trial[::-1]))))
        ):
            raise ValueError(
                "With vectorized=True, the prior transform must map each row of an array of shape "
                f"(n, {size}) by itself. Write u[..., 0] in place of u[0]."
            )
    if any(leaf.dtype.kind == "f" and np.isnan(leaf).any() for leaf in leaves):
        raise ValueError(f"The prior transform gives NaN inside the unit cube: {together!r}.")
    return place


def _quantiles(distribution: Any) -> tuple[Any, Any] | None:
    """Return the quantile functions from below and from above, of either of SciPy's interfaces."""
    for names in (("ppf", "isf"), ("icdf", "iccdf")):
        if all(hasattr(distribution, name) for name in names):
            return getattr(distribution, names[0]), getattr(distribution, names[1])
    return None


def _from_distributions(prior: Mapping | Sequence) -> tuple[Any, list[Any], np.ndarray]:
    named = dict(prior) if isinstance(prior, Mapping) else dict(enumerate(prior))
    parts = {name: _marginal(name, distribution) for name, distribution in named.items()}
    names = [name for name, part in parts.items() for _ in range(part.size)]
    if not names:
        raise ValueError(f"prior needs at least one distribution, but got {prior!r}.")

    def place(normal: np.ndarray) -> Any:
        pieces = np.split(normal, np.cumsum([part.size for part in parts.values()])[:-1], axis=1)
        values = {
            name: x.place(piece) for (name, x), piece in zip(parts.items(), pieces, strict=True)
        }
        if isinstance(prior, Mapping):
            return values
        return np.column_stack([value.reshape(len(normal), -1) for value in values.values()])

    limits = np.array([parts[name].limit for name in names])
    return place, names, np.stack([-limits, limits])


class _Marginal(NamedTuple):
    place: Callable[[np.ndarray], np.ndarray]
    size: int
    limit: float


def _marginal(name: Any, distribution: Any) -> _Marginal:
    if isinstance(distribution, int | float | np.number | np.ndarray):
        return _Marginal(lambda normal: np.array([distribution] * len(normal)), 0, 0)
    if (quantiles := _quantiles(distribution)) is None:
        raise TypeError(
            f"prior[{name!r}] must be a number or a frozen SciPy distribution with quantiles, such "
            f"as scipy.stats.norm(0, 1), but got {distribution!r}. For dependent parameters, write "
            "a transform of the unit cube."
        )
    below, above = quantiles
    with noting(f"This happened in prior[{name!r}], which must be frozen, as norm(0, 1) is."):
        median = np.asarray(below(0.5))
    if not np.isfinite(median).all():
        raise ValueError(f"prior[{name!r}] has invalid parameters: its median is {median}.")
    family = getattr(distribution, "dist", distribution)
    is_normal = type(family).__name__ in ("norm_gen", "Normal", "StandardNormal")
    spread, low, high = above(special.ndtr(-1)) - median, -np.inf, np.inf
    if not np.all(below(0.4321) % 1 == 0):  # A continuous one's ends may be poles.
        low, high = np.nextafter(below(0.0), np.inf), np.nextafter(above(0.0), -np.inf)

    def place(normal: np.ndarray) -> np.ndarray:
        normal = normal.reshape(len(normal), *median.shape)
        if is_normal:  # Its tails never run out.
            return median + spread * normal
        tails = special.ndtr(-np.abs(normal))
        return np.clip(np.where(normal < 0, below(tails), above(tails)), low, high)

    # Some families only know 1 - tail, and others overflow.
    stops = np.array([_NEAR, 12, 20, _FAR])
    with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
        known = [x for x in stops if np.isfinite([f(special.ndtr(-x)) for f in quantiles]).all()]
    return _Marginal(place, median.size, 1e300 if is_normal else max(known, default=_NEAR))
