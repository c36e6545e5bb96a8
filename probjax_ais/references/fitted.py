"""The reference that `infer` fits: a mixture or marginals behind some warps, and added modes."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, cast

import jax
import numpy as np

from probjax_ais._jax import control
from probjax_ais._jax.arrays import (
    is_host,
    xp,
)
from probjax_ais.population.noise import Noise
from probjax_ais.population.particles import take
from probjax_ais.references.autoregression import Autoregression
from probjax_ais.references.conditional import Conditional
from probjax_ais.references.coupling import Coupling
from probjax_ais.references.hierarchy import (
    MAX_BASIS_SIZE,
    Basis,
    Hierarchy,
)
from probjax_ais.references.marginals import FEW_PARTS, MANY_PARTS, Marginals
from probjax_ais.references.mixture import Mixture
from probjax_ais.references.modes import no_modes
from probjax_ais.references.search import MAX_SEARCH_SIZE
from probjax_ais.references.warp import Warp

# Beyond this many coordinates, no (d, d) matrix is formed.
MAX_DENSE_SIZE = 2048
_MAX_FINE_SIZE = 16
# A mode is covered if the rest is at most this many nats lower at its centre.
_COVER_MARGIN, _LOG_SPARE_SHARE = 1.0, -4.5
# No part of a reference reads this far down its table of noise.
_SPARE_ROWS = 2**20
# In standard deviations, for a slope.
_STEP = 0.5


class FittedReference(NamedTuple):
    """A normalised density on (d, n) matrices.

    A draw comes from the first that was fitted of `mixture`, `fine_marginals`, `marginals` and
    `conditional`, and passes through `coupling`, `hierarchy` and `basis`. Or, with the chance of
    their shares, it comes from `modes`. A field is None if there are too many coordinates for it,
    and `conditional` unless it is used.
    """

    coupling: Coupling
    mixture: Mixture | None
    marginals: Marginals
    fine_marginals: Marginals | None
    hierarchy: Hierarchy | None
    basis: Basis | None
    modes: Mixture | None
    conditional: Conditional | Autoregression | None = None

    @classmethod
    def blank(cls, size: int) -> "FittedReference":
        """Return a reference to be overwritten."""
        room, is_dense = max(1, min(8, 512 // size)), size <= MAX_DENSE_SIZE
        return cls(
            Coupling.identity(size),
            Mixture.blank(size, room) if is_dense else None,
            Marginals.blank(size, FEW_PARTS),
            Marginals.blank(size, MANY_PARTS) if size <= _MAX_FINE_SIZE else None,
            Hierarchy.identity(size) if is_dense else None,
            Basis.identity(size) if size <= MAX_BASIS_SIZE else None,
            no_modes(size) if size <= MAX_SEARCH_SIZE else None,
        )

    @property
    def has_modes(self) -> Any:
        """Whether a search has added any."""
        return np.False_ if self.modes is None else self.modes.num_parts > 0

    def evaluate(self, columns: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Return the log density (n,) and its gradient (d, n)."""

        def add_modes(rest: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            assert self.modes is not None
            return self.modes.evaluate(columns, (rest[0] + xp.log1p(-self._mode_share), rest[1]))

        rest = self._evaluate_inside(self._warps, columns)
        return control.when(self.modes is not None and self.has_modes, add_modes, rest)

    def draw(self, noise: Noise) -> jax.Array:
        """Return independent draws, shape (d, n)."""

        def add_modes(rest: jax.Array) -> jax.Array:
            assert self.modes is not None
            own, share = noise.fork(_SPARE_ROWS), self._mode_share
            modes = self.modes._replace(log_shares=self.modes.log_shares - xp.log(share))
            return xp.where(own.uniform(share.dtype) < share, modes.draw(own.skip(1)), rest)

        columns = self._call("draw", noise)
        for warp in reversed(self._warps):
            columns = control.when(warp.is_active, warp.apply, columns)
        return control.when(self.modes is not None and self.has_modes, add_modes, columns)

    def linear_root(self) -> jax.Array | None:
        """Return a root of the covariance near the centre, on the host, unless it has none."""
        mixture, size = self.mixture, len(self.coupling.drivers)
        if mixture is not None and mixture.num_parts:
            part = take(mixture.parts, xp.argmax(mixture.log_shares))
            centre, steps = part.mean[:, None], _STEP * part.root
        elif self.conditional is not None and not self.marginals.is_fitted:
            return self.conditional.linear_root(size)
        else:
            return None
        points = xp.concatenate([centre, centre + steps], axis=1)
        for warp in reversed(self._warps):
            points = control.when(warp.is_active, warp.apply, points)
        return (points[:, 1:] - points[:, :1]) / _STEP

    def with_modes(self, modes: Mixture | None) -> "FittedReference":
        """Add the modes of an earlier reference. Those that this one covers keep little share."""
        if modes is None:
            return self

        def reweigh(log_shares: jax.Array) -> jax.Array:
            own = self._evaluate_inside(self._warps, modes.parts.mean.T)[0]
            is_covered = own > log_shares + modes.parts.log_peak - _COVER_MARGIN
            return xp.where(is_covered, xp.minimum(log_shares, _LOG_SPARE_SHARE), log_shares)

        log_shares = control.when(modes.num_parts > 0, reweigh, modes.log_shares)
        return self._replace(modes=modes._replace(log_shares=log_shares))

    @property
    def _warps(self) -> list[Warp]:
        return [x for x in (self.basis, self.hierarchy, self.coupling) if x is not None]

    @property
    def _mode_share(self) -> jax.Array:
        assert self.modes is not None
        return xp.sum(xp.exp(self.modes.log_shares))

    def _evaluate_inside(
        self, warps: list[Warp], columns: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        if not warps:
            return self._call("evaluate", columns)
        warp, unchanged = warps[0], (columns, xp.zeros_like(columns[0]))
        inner, log_volume = control.when(warp.is_active, lambda _: warp.undo(columns), unchanged)
        values, scores = self._evaluate_inside(warps[1:], inner)
        scores = control.when(warp.is_active, partial(warp.outer_scores, columns), scores)
        return values - log_volume, scores

    def _call(self, method: str, argument: Any) -> Any:
        fine, mixture = self.fine_marginals, self.mixture
        options: list[Any] = [x for x in (self.marginals, fine, mixture) if x is not None]
        index = xp.int32(0 if fine is None else fine.is_fitted)
        if mixture is not None:
            index = xp.where(mixture.num_parts > 0, xp.int32(len(options) - 1), index)
        branches = [partial(getattr(x, method), argument) for x in options]
        if self.conditional is not None:
            index = xp.where((index > 0) | self.marginals.is_fitted, index, xp.int32(len(options)))
            size = (len(self.coupling.drivers),) if method == "draw" else ()
            branches.append(partial(getattr(self.conditional, method), argument, *size))
        return control.switch(index, branches)


def completed[T](tree: T) -> T:
    """Give the references in a pytree blanks for the parts that they lack, as old ones do."""

    def complete(reference: FittedReference) -> FittedReference:
        blank = reference.blank(len(reference.coupling.drivers))
        pairs = zip(reference, blank, strict=True)
        return FittedReference(*(cast(Any, spare if x is None else x) for x, spare in pairs))

    return _map_references(complete, tree)


def pruned[T](tree: T) -> T:
    """On the host, drop the rarer parts that are not in use, which need then not be compiled."""

    def prune(reference: FittedReference) -> FittedReference:
        _, _, _, fine, hierarchy, basis, modes, _ = reference
        return reference._replace(
            fine_marginals=fine if fine and fine.is_fitted else None,
            hierarchy=hierarchy if hierarchy and hierarchy.is_active else None,
            basis=basis if basis and basis.is_active else None,
            modes=modes if reference.has_modes else None,
        )

    return _map_references(prune, tree) if is_host() else tree


def with_conditional[T](tree: T, conditional: Conditional | Autoregression | None) -> T:
    """Give the references in a pytree one structure. Those with another fit do not use it."""
    return _map_references(lambda x: x._replace(conditional=conditional), tree)


def conditional_of(reference: FittedReference | None) -> Conditional | Autoregression | None:
    """Return the one part whose shapes depend on more than the number of coordinates."""
    return None if reference is None else reference.conditional


def _map_references[T](change: Callable[[FittedReference], FittedReference], tree: T) -> T:
    def is_reference(node: Any) -> bool:
        return isinstance(node, FittedReference)

    return jax.tree.map(lambda x: change(x) if is_reference(x) else x, tree, is_leaf=is_reference)
