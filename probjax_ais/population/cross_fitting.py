"""Two halves of a population, each moved with a dense metric fitted to the other.

A metric fitted to the particles that it then moves depends on each of them, which breaks
invariance and biases log Z. Resampling keeps offspring in their parents' order, so the
first and second halves of a population stay nearly unrelated.

The params hold the pooled matrix `L L'` as `inverse_mass_matrix`, and the matrix for half
`h` as `half_factors[h] = T`, meaning `(L T) (L T)'`. Being relative, the factors stay
valid when a user or another adaptor replaces the pooled matrix.
"""

import jax
import jax.numpy as jnp
from jax.scipy.linalg import solve_triangular

from probjax_ais.core.pytrees import PyTree, fields_of, replace_params
from probjax_ais.population import exchange


def split(leaf: jax.Array, axis: int = 0) -> jax.Array:
    """Stack the halves along a new first axis. An odd count repeats the last particle."""
    axis %= leaf.ndim
    size = leaf.shape[axis]
    if size % 2 == 0 and (place := exchange.shared_by(size // 2)):
        return exchange.deal_halves(place, leaf, axis)
    if size % 2:
        leaf = jnp.concatenate([leaf, jax.lax.slice_in_dim(leaf, size - 1, size, 1, axis)], axis)
    return jnp.stack(jnp.split(leaf, 2, axis))


def split_weights(weights: jax.Array) -> jax.Array:
    """Like `split`, but a repeated particle gets no weight."""
    return split(jnp.pad(weights, (0, len(weights) % 2)))


def join(halves: jax.Array, num_chains: int, axis: int = 0) -> jax.Array:
    """Undo `split` for `num_chains` particles, each of which may since have become several."""
    if num_chains % 2 == 0 and (place := exchange.shared_by(num_chains // 2)):
        return exchange.join_halves(place, halves, axis % (halves.ndim - 1))
    whole = jnp.concatenate(list(halves), axis)
    size = whole.shape[axis] // (num_chains + num_chains % 2) * num_chains
    return jax.lax.slice_in_dim(whole, 0, size, 1, axis)


def cross_fit(params: PyTree, covariances: jax.Array) -> PyTree:
    """Give each half the other's covariance; `covariances` has shape (2, d, d)."""
    pooled = jnp.mean(covariances, axis=0)
    roots = jnp.linalg.cholesky(jnp.stack([pooled, covariances[1], covariances[0]]))
    factors = jax.vmap(lambda root: solve_triangular(roots[0], root, lower=True))(roots[1:])
    return replace_params(params, inverse_mass_matrix=pooled, half_factors=factors)


def cross_fit_means(params: PyTree, means: jax.Array) -> PyTree:
    """Give each half the other's mean; `means` has shape (2, d). An empty half has NaN."""
    pooled = jnp.nanmean(means, axis=0)
    return replace_params(params, mean=pooled, half_shifts=jnp.nan_to_num(means[::-1] - pooled))


def _has_halves(node: PyTree) -> bool:
    return fields_of(node).get("half_factors") is not None


def differ(params: PyTree) -> bool:
    """Whether any part of `params` holds a metric for each half."""
    return any(_has_halves(node) for node in jax.tree.leaves(params, is_leaf=_has_halves))


def params_for(params: PyTree, half: jax.Array) -> PyTree:
    """Return `params` as half 0 or 1 uses them."""

    def specialise(node: PyTree) -> PyTree:
        if not _has_halves(node):
            return node
        fields = fields_of(node)
        if "half_shifts" in fields:
            node = replace_params(node, mean=fields["mean"] + fields["half_shifts"][half])
        with jax.default_matmul_precision("highest"):
            root = jnp.linalg.cholesky(fields["inverse_mass_matrix"]) @ fields["half_factors"][half]
            return replace_params(node, inverse_mass_matrix=root @ root.T)

    return jax.tree.map(specialise, params, is_leaf=_has_halves)
