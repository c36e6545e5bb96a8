"""Linear algebra on the small matrices of one time step. XLA fuses these, and not its own."""

import jax
import jax.numpy as jnp


def times(left: jax.Array, right: jax.Array) -> jax.Array:
    """Multiply a matrix by a matrix or a vector."""
    if right.ndim == 1:
        return sum((left[:, i] * right[i] for i in range(1, len(right))), left[:, 0] * right[0])
    return jnp.sum(left[:, :, None] * right, axis=1)


def dot(left: jax.Array, right: jax.Array) -> jax.Array:
    """Multiply two vectors."""
    return times(left[None], right)[0]


def cholesky(matrix: jax.Array) -> jax.Array:
    """Return the lower root of a positive definite matrix."""
    return jnp.sqrt(matrix) if len(matrix) == 1 else jnp.linalg.cholesky(matrix)


def invert_lower(root: jax.Array) -> jax.Array:
    """Invert a lower triangular matrix."""
    if len(root) == 1:
        return 1 / root
    return jax.scipy.linalg.solve_triangular(root, jnp.eye(len(root), dtype=root.dtype), lower=True)


def eigh(matrix: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Return the rising eigenvalues and the eigenvectors of a matrix's symmetric part."""
    return (matrix[0], jnp.ones_like(matrix)) if len(matrix) == 1 else jnp.linalg.eigh(matrix)
