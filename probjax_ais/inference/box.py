"""Bounds that `infer` has found for itself, applied around a model and not inside it.

So the model compiles once, before they are known, and one that has none pays nothing.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax

from probjax_ais._jax import control
from probjax_ais._jax.arrays import as_float, is_host, xp
from probjax_ais.core.pytrees import PyTree
from probjax_ais.densities.batch import Columns, Evaluation
from probjax_ais.densities.supports import Support
from probjax_ais.population.fusion import materialise, sum_rows
from probjax_ais.population.layout import Layout


class Box(NamedTuple):
    """Each coordinate's `bounds`, shape (2, d), and a particle inside the prior's support."""

    bounds: jax.Array
    anchor: PyTree

    @property
    def is_active(self) -> jax.Array:
        """Whether any bound is finite."""
        return xp.any(xp.isfinite(self.bounds))

    def supports(self) -> list[Support | None]:
        """Return the bounds as a declaration for each leaf. The host skips those that have none."""
        ends = jax.tree.leaves(Layout.of_one(self.anchor).unstack(self.bounds.T))
        return [
            None
            if is_host() and xp.isinf(end).all()
            else Support(end[..., 0], end[..., 1], "interval")
            for end in ends
        ]

    def constrain(self, free: PyTree) -> PyTree:
        """Map a population into the box."""
        layout = Layout.of(free)
        return layout.from_columns(self._support.constrain(layout.to_columns(free))[0])

    def evaluate(
        self, inside: Callable[[Columns, PyTree], Evaluation], batch: Columns
    ) -> Evaluation:
        """Evaluate a log prior and a log-likelihood as functions of free coordinates."""
        (low, high), free = xp.isfinite(self.bounds)[..., None], batch.matrix

        def constrain(_: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            return self._support.constrain(free)

        def pull_back(evaluation: Evaluation) -> Evaluation:
            (logprior, loglikelihood), gradients = evaluation
            if gradients:
                slopes = xp.where(high & ~low, -1, 1).astype(free.dtype) * xp.exp(log_slopes)
                bends = xp.where(low & high, -xp.tanh(free / 2), (low | high).astype(free.dtype))
                gradients = slopes * gradients[0] + bends, slopes * gradients[1]
            return Evaluation((logprior + as_float(sum_rows(log_slopes)), loglikelihood), gradients)

        columns, log_slopes = control.when(self.is_active, constrain, (free, xp.zeros_like(free)))
        evaluation = inside(batch.at(materialise(columns)), self.anchor)
        return control.when(self.is_active, pull_back, evaluation)

    @property
    def _support(self) -> Support:
        return Support(self.bounds[0, :, None], self.bounds[1, :, None], "interval")
