"""How much of a population still counts."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from probjax_ais.core import placement
from probjax_ais.core.pytrees import PyTree, is_key
from probjax_ais.population import weights
from probjax_ais.population.particles import count


class PopulationDiagnostics(NamedTuple):
    """The health of one population. Each field has shape ().

    Attributes:
        ess: The effective sample size of the weights, as a fraction of the population.
        max_weight: The largest normalised weight.
        num_distinct: The exact number of different particles, whatever their weights.
        num_ancestors: The number of different ancestry labels; None if none were given.
    """

    ess: jax.Array
    max_weight: jax.Array
    num_distinct: jax.Array
    num_ancestors: jax.Array | None


def population_diagnostics(
    particles: PyTree, log_weights: ArrayLike | None = None, ancestors: ArrayLike | None = None
) -> PopulationDiagnostics:
    """Measure the weights and diversity of a population.

    Args:
        particles: A pytree whose leaves have shape (n, ...).
        log_weights: Shape (n,), normalised or not. Equal by default.
        ancestors: Integer labels of shape (n,), such as `info.ancestors`.

    Example:
        >>> report = population_diagnostics(jnp.array([[1, 2], [1, 3], [1, 2]]))
        >>> int(report.num_distinct), float(report.ess)
        (2, 1.0)
    """
    size = count(particles)

    def per_particle(name: str, values: ArrayLike) -> jax.Array:
        array = jnp.asarray(values)
        if array.shape != (size,):
            raise ValueError(f"{name} must have shape ({size},), but got {array.shape}.")
        return array

    return placement.jit_at(
        placement.choose(None, size, particles),
        _diagnose,
        particles,
        weights.uniform(size) if log_weights is None else per_particle("log_weights", log_weights),
        None if ancestors is None else per_particle("ancestors", ancestors),
    )


@jax.jit
def _diagnose(
    particles: PyTree, log_weights: jax.Array, ancestors: jax.Array | None
) -> PopulationDiagnostics:
    relative = weights.relative(log_weights)
    return PopulationDiagnostics(
        ess=weights.ess(log_weights),
        max_weight=jnp.max(relative) / jnp.maximum(jnp.sum(relative), 1),
        num_distinct=_count_distinct(particles),
        num_ancestors=None if ancestors is None else _count_distinct(ancestors),
    )


def _count_distinct(particles: PyTree) -> jax.Array:
    """Refine groups of equal particles one coordinate at a time."""
    size = count(particles)
    groups = jnp.zeros(size, jnp.int32)
    for leaf in jax.tree.leaves(particles):
        if is_key(leaf):
            leaf = jax.random.key_data(leaf)
        groups, _ = jax.lax.scan(_refine, groups, leaf.reshape(size, -1).T)
    return jnp.max(groups) + 1


def _refine(groups: jax.Array, coordinate: jax.Array) -> tuple[jax.Array, None]:
    """Label each group by one of its members' ranks, splitting it where `coordinate` differs."""
    order = jnp.lexsort((coordinate, groups))
    group, value = groups[order], coordinate[order]
    both_nan = jnp.isnan(value[1:]) & jnp.isnan(value[:-1])
    is_new = (group[1:] != group[:-1]) | ((value[1:] != value[:-1]) & ~both_nan)
    ranks = jnp.cumsum(jnp.pad(is_new, (1, 0)), dtype=jnp.int32)
    return groups.at[order].set(ranks), None
