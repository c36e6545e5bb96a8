"""Notes on the errors that a user's function raises while it is traced."""

import contextlib
from collections.abc import Iterator

import jax
import jax.numpy as jnp

from probjax_ais.core.pytrees import PyTree

_NOT_JAX = (
    "A model's functions are traced by JAX. Use jax.numpy and jax.scipy.stats in place of NumPy, "
    "SciPy and math, and jnp.where in place of if. Convert pandas data with .to_numpy()."
)
_ON_A_MESH = (
    "The model closes over an array that lives on a mesh with Explicit axes. Pass it as "
    "jax.tree_util.Partial(function, array), or close over a NumPy array."
)


@contextlib.contextmanager
def noting(context: str = "") -> Iterator[None]:
    """Add the likely remedy, and any `context`, to an error raised inside."""
    try:
        yield
    except Exception as error:
        is_not_jax = isinstance(error, jax.errors.JAXTypeError | jax.errors.JAXIndexError)
        for note in (_NOT_JAX * is_not_jax, _ON_A_MESH * ("aval mesh" in str(error)), context):
            if note and note not in getattr(error, "__notes__", ()):
                error.add_note(note)
        raise


def describe(tree: PyTree) -> PyTree:
    """Return the dtype and shape of each leaf, as text."""
    return jax.tree.map(lambda leaf: f"{jnp.result_type(leaf)}{list(jnp.shape(leaf))}", tree)
