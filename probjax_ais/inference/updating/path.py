"""The path from one posterior to another."""

import jax
import jax.numpy as jnp
from jax.tree_util import Partial

from probjax_ais.core.packing import Code, pack
from probjax_ais.core.pytrees import PyTree, pytree_dataclass
from probjax_ais.densities.batch import Batch, Evaluation
from probjax_ais.densities.density import nan_as_zero, scalar
from probjax_ais.densities.paths import GeometricPath, GeometricTarget, Target
from probjax_ais.densities.posterior import PosteriorPath
from probjax_ais.densities.supports import Support
from probjax_ais.inference.model import Model


@pytree_dataclass
class Declared:
    """A log prior, cut to the supports that `infer` was given."""

    logprior: Code
    supports: tuple[Support | None, ...]

    def __call__(self, position: PyTree) -> jax.Array:
        value = scalar("logprior", self.logprior)(position)
        leaves = (leaf for leaf in jax.tree.leaves(position) if leaf.size)
        for support, leaf in zip(self.supports, leaves, strict=True):
            if support is not None:
                value = jnp.where(jnp.all(support.contains(leaf)), value, -jnp.inf)
        return value


@pytree_dataclass
class Change(GeometricPath):
    """From the old posterior, or from the prior if there is no old model, to the new."""

    old: Model | None
    new: Model
    anchor: PyTree

    @classmethod
    def of(cls, old: Model | None, new: Model, anchor: PyTree) -> "Change":
        """Return the path. `anchor` is a particle inside the prior's support."""
        base = new.path.logprior if old is None else Partial(_old_logposterior, old.path, anchor)
        target = Partial(PosteriorPath.logposterior, new.path, anchor)
        return cls(pack(base), pack(target), old, new, anchor)

    def at(self, temperature: jax.Array, anchor: PyTree) -> Target:
        return _ChangeTarget(temperature, self)


@pytree_dataclass
class _ChangeTarget(GeometricTarget):
    path: Change

    def evaluate(self, batch: Batch) -> Evaluation:
        path = self.path
        new = path.new.evaluate(batch, path.anchor, True)
        if path.old is None:
            return new.first().join(new.total())
        (values,), gradients = path.old.evaluate(batch, path.anchor, True).total()
        return Evaluation((nan_as_zero(values),), gradients).join(new.total())


def _old_logposterior(path: PosteriorPath, anchor: PyTree, position: PyTree) -> jax.Array:
    """The old result has no mass where this was NaN, and the check on the support must know."""
    return nan_as_zero(path.logposterior(anchor, position))
