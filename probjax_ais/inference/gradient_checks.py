"""Whether a model has a gradient that can guide a move."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from probjax_ais.core.pytrees import PyTree
from probjax_ais.moves.batch import Columns
from probjax_ais.moves.density import Density
from probjax_ais.population.layout import Layout


def has_reverse_mode(function: Callable[[PyTree], jax.Array], position: PyTree) -> bool:
    """Whether JAX can differentiate `function`, which it must be able to evaluate."""
    jax.eval_shape(function, position)
    try:
        jax.eval_shape(jax.grad(function), position)
    except (NotImplementedError, TypeError, ValueError):
        return False
    return True


def has_usable_gradient(density: Density, draws: PyTree, batch_size: int | None) -> jax.Array:
    """Whether the gradient is finite at most of the draws where the density is."""
    layout = Layout.of(draws)
    evaluation = density.evaluate(Columns(layout.to_columns(draws), layout, True, batch_size))
    live = jnp.isfinite(sum(evaluation.values))
    is_finite = jnp.isfinite(sum(evaluation.gradients)).all(axis=0)
    return 2 * jnp.sum(live & is_finite) >= jnp.sum(live)
