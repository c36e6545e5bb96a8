"""The density of one block of a particle, with the rest held fixed."""

from typing import Any

import jax
from jax.typing import ArrayLike

from probjax_ais.core.pytrees import PyTree, pytree_dataclass, static
from probjax_ais.densities.batch import Batch, Columns, Embedded, Evaluation, Term
from probjax_ais.densities.density import Density, LogDensity
from probjax_ais.population.block import Block
from probjax_ais.population.layout import Layout
from probjax_ais.population.particles import lift, lower


@pytree_dataclass
class Conditional(Density):
    """`joint` as a function of `block`, in each of the n particles `wholes`.

    A user's move sees it for one particle, with the attributes of the joint target.
    """

    joint: Any
    block: Block = static()
    wholes: PyTree

    @property
    def particle(self) -> PyTree:
        """The whole particle, as it was before this block's move."""
        return lower(self.wholes)

    @property
    def temperature(self) -> jax.Array:
        """The joint target's."""
        return self.joint.temperature

    @property
    def logprior(self) -> LogDensity:
        """The joint target's, as a function of the block."""
        return self._of_block(self.joint.logprior)

    @property
    def loglikelihood(self) -> LogDensity:
        """Likewise."""
        return self._of_block(self.joint.loglikelihood)

    @property
    def coefficients(self) -> tuple[ArrayLike, ...]:
        return self.joint.coefficients

    @property
    def terms(self) -> tuple[Term, ...]:
        return tuple(map(self._of_block, self.joint.terms))

    @property
    def context(self) -> PyTree:
        return self.joint.context, self.wholes

    @property
    def needs_one_matrix(self) -> bool:
        return self.joint.needs_one_matrix

    def for_one(self, context: PyTree) -> Density:
        return Conditional(self.joint.for_one(context[0]), self.block, lift(context[1]))

    def __call__(self, position: PyTree) -> jax.Array:
        return self._of_block(self.joint)(position)

    def evaluate(self, batch: Batch) -> Evaluation:
        if not self.needs_one_matrix:
            return self.joint.evaluate(Embedded(batch, self.block, self.wholes))
        assert not isinstance(batch, Embedded)
        with_gradients = isinstance(batch, Columns) and batch.with_gradients
        layout = Layout.of(self.wholes)
        matrix = layout.to_columns(self.block.put(self.wholes, batch.particles))
        values, gradients = self.joint.evaluate(
            Columns(matrix, layout, with_gradients, batch.batch_size)
        )
        parts = (self.block.pick(layout.from_columns(gradient)) for gradient in gradients)
        return Evaluation(values, tuple(Layout.of(part).to_columns(part) for part in parts))

    def _of_block(self, function: Any) -> Term:
        return lambda part: function(self.block.put(self.particle, part))
