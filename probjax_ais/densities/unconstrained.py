"""A user's model, seen in coordinates that are free of its declared bounds."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.typing import ArrayLike

from probjax_ais._jax.arrays import (
    is_host,
    xp,
)
from probjax_ais.core.compilation import call_often, compile_ahead
from probjax_ais.core.packing import Code
from probjax_ais.core.pytrees import PyTree, pytree_dataclass, static
from probjax_ais.densities.density import scalar
from probjax_ais.densities.supports import Support
from probjax_ais.population.layout import Layout
from probjax_ais.population.noise import Noise, as_keys
from probjax_ais.population.particles import is_real
from probjax_ais.population.quick_gamma import with_quick_gamma


class Reference(NamedTuple):
    """A density of your own to anneal from, for `infer(..., reference=...)`.

    Attributes:
        logdensity: Maps one particle to a number. A missing constant is measured.
        sample: Maps a key to one particle, shaped like the prior's.
    """

    logdensity: Callable[[PyTree], ArrayLike]
    sample: Callable[[jax.Array], PyTree]


class Skeleton(NamedTuple):
    """A particle's structure and leaves, for leaving out those of size zero.

    They would fill the program with empty operations, which JAX 0.12 can fail to compile.
    """

    structure: Any
    leaves: tuple[jax.ShapeDtypeStruct, ...]

    def strip(self, leaves: Sequence[Any]) -> list[Any]:
        """Return the entries that belong to leaves with values."""
        return [x for x, leaf in zip(leaves, self.leaves, strict=True) if leaf.size]

    def shapes(self) -> PyTree:
        """Return a particle of shapes and dtypes."""
        return jax.tree.unflatten(self.structure, self.leaves)

    def restore(self, leaves: Sequence[jax.Array], *count: int) -> PyTree:
        """Return the particle, or the `count` of them, that has these leaves with values."""
        given = iter(leaves)
        full = [
            next(given) if x.size else xp.zeros((*count, *x.shape), x.dtype) for x in self.leaves
        ]
        return jax.tree.unflatten(self.structure, full)


@pytree_dataclass
class Law:
    """A density and its sampler in unconstrained coordinates.

    With a `skeleton`, a free particle is the list of its leaves that have values. `supports`
    has an entry for each free leaf.
    """

    user_logdensity: Code
    user_sample: Code
    supports: tuple[Support | None, ...]
    skeleton: Skeleton | None = static()
    # For the sampler. With more, its generators compile ten times as long and run no faster.
    effort: int = static(default=1)

    def __call__(self, free: PyTree) -> jax.Array:
        position, log_volume = self.constrain(free)
        return scalar("logprior", self.user_logdensity)(position) + log_volume

    def sample(self, noise: Noise) -> PyTree:
        """Return an independent draw for each column of `noise`, in the user's coordinates."""
        words = noise.bits(2)
        if not is_host():
            return _sample(self.user_sample, words)
        return call_often(_sample_soon, self.user_sample, words, effort=self.effort)

    def compile_ahead(self, width: int) -> None:
        """Start compiling what `sample` needs on the host."""
        compile_ahead(
            _sample_soon, self.user_sample, np.zeros((2, width), np.uint32), effort=self.effort
        )

    def draw(self, noise: Noise) -> PyTree:
        """Likewise, unconstrained: NaN where they lie outside a declared support."""
        return self.unconstrain(self.sample(noise))

    def strip(self, particles: PyTree) -> PyTree:
        """Return particles with the structure of free ones."""
        return (
            particles if self.skeleton is None else self.skeleton.strip(jax.tree.leaves(particles))
        )

    def unconstrain(self, particles: PyTree) -> PyTree:
        """Return particles in free coordinates."""
        leaves, structure = jax.tree.flatten(self.strip(particles))
        pairs = zip(leaves, self.supports, strict=True)
        return jax.tree.unflatten(
            structure, [x if s is None else s.unconstrain(x) for x, s in pairs]
        )

    def constrain(self, free: PyTree, *count: int) -> tuple[PyTree, ArrayLike]:
        """Return one particle, or `count`, in the user's coordinates, and the log Jacobian."""
        leaves, structure = jax.tree.flatten(free)
        log_slopes = []
        for index, support in enumerate(self.supports):
            if support is not None:
                leaves[index], log_slope = support.constrain(leaves[index])
                log_slopes.append(xp.sum(log_slope.reshape(*count, -1), axis=-1))
        if self.skeleton is None:
            return jax.tree.unflatten(structure, leaves), sum(log_slopes)
        return self.skeleton.restore(leaves, *count), sum(log_slopes)

    def circles(self, layout: Layout) -> tuple[jax.Array, jax.Array] | None:
        """Return each coordinate's middle and period (inf for none), if any has a period."""
        supports = [s if s is not None and s.kind == "periodic" else None for s in self.supports]
        if not any(supports):
            return None

        def vector(read: Callable[[Any], ArrayLike], default: float) -> jax.Array:
            pairs = zip(supports, layout.leaves, strict=True)
            rows = [xp.full(x.shape, default if s is None else read(s), float) for s, x in pairs]
            return xp.concatenate([row.ravel() for row in rows])

        return vector(lambda s: (s.low + s.high) / 2, 0), vector(lambda s: s.high - s.low, np.inf)


@pytree_dataclass
class Likelihood:
    """A user's log-likelihood as a function of free coordinates."""

    function: Code
    prior: Law

    def __call__(self, free: PyTree) -> ArrayLike:
        return self.function(self.prior.constrain(free)[0])


def _sample_soon(sample: Code, words: jax.Array) -> PyTree:
    return _sample(with_quick_gamma(sample.__call__), words)


def _sample(sample: Callable[[jax.Array], PyTree], words: jax.Array) -> PyTree:
    draws = jax.vmap(partial(sample))(as_keys(words))
    return jax.tree.map(lambda leaf: xp.asarray(leaf, leaf.dtype), draws)  # Not weak.


def wrap(columns: jax.Array, middles: jax.Array, periods: jax.Array) -> jax.Array:
    """Shift each row by whole periods, to within half of one of its middle."""
    turns = xp.round((columns - middles[:, None]) / periods[:, None])
    return xp.where(turns == 0, columns, columns - turns * periods[:, None]).astype(columns.dtype)


def supports_of_leaves(support: Any, particle: PyTree, where: str = "") -> list[Support | None]:
    """Spread a declaration over the leaves of a particle. A dict may leave keys out."""
    if support is None or isinstance(support, Support):
        leaves = jax.tree.leaves(particle)
        if support is not None:
            for leaf in leaves:
                _check_fits(support, leaf, where)
        return [support] * len(leaves)
    children, structure = jax.tree.flatten_with_path(particle, lambda node: node is not particle)
    if isinstance(support, Mapping) and isinstance(particle, Mapping):
        if unknown := set(support) - set(particle):
            raise ValueError(
                f"support{where} names {sorted(unknown)}, but the particle has {list(particle)}."
            )
        parts = [support.get(path[0].key) for path, _ in children]
    else:
        parts, found = jax.tree.flatten(support, lambda node: node is not support)
        expected: Any = structure
        if expected != found or jax.tree_util.treedef_is_leaf(structure):
            raise TypeError(
                f"support{where} must be None, come from probjax_ais.support, or be structured "
                f"like the particle, but got {support!r}."
            )
    return [
        leaf_support
        for part, (path, child) in zip(parts, children, strict=True)
        for leaf_support in supports_of_leaves(part, child, where + jax.tree_util.keystr(path))
    ]


def _check_fits(support: Support, leaf: Any, where: str) -> None:
    if not is_real(leaf) or leaf.dtype.itemsize < 4:
        raise TypeError(f"support{where} needs float32 or float64, but they are {leaf.dtype}.")
    for shape in map(np.shape, (support.low, support.high)):
        pairs = zip(shape[::-1], leaf.shape[::-1], strict=False)
        if len(shape) > leaf.ndim or any(ours not in (1, theirs) for ours, theirs in pairs):
            raise ValueError(
                f"support{where} has bounds of shape {shape}, which do not broadcast to the "
                f"parameter's shape, {leaf.shape}."
            )
