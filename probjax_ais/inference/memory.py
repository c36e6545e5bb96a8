"""Choosing how many particles a model may see at once."""

import math
from collections.abc import Callable

import jax
from jax.extend.core import Jaxpr, jaxprs_in_params

from probjax_ais.core.pytrees import PyTree

# Of the largest array that one batch makes. A gradient keeps a few such alive.
_MAX_ENTRIES = 2**23


def safe_batch_size(
    function: Callable[[PyTree], jax.Array], position: PyTree, num_particles: int
) -> int | None:
    """Return a batch size that bounds the memory of `function`; None if all particles fit."""
    # Only arrays with this odd length on some axis grow with the batch.
    marker = 10_007
    batch = jax.tree.map(lambda x: jax.ShapeDtypeStruct((marker, *x.shape), x.dtype), position)
    entries = _largest(jax.make_jaxpr(jax.vmap(function))(batch).jaxpr, marker) // marker
    if entries * num_particles <= _MAX_ENTRIES:
        return None
    return 2 ** int(math.log2(max(_MAX_ENTRIES // entries, 1)))


def _largest(program: Jaxpr, marker: int) -> int:
    sizes = [0]
    for equation in program.eqns:
        shapes = [getattr(var.aval, "shape", ()) for var in equation.outvars]
        sizes += [math.prod(shape) for shape in shapes if marker in shape]
        # The backward pass of a scan keeps what every one of its steps computed.
        repeats = equation.params["length"] if equation.primitive.name == "scan" else 1
        sizes += [repeats * _largest(inner, marker) for inner in jaxprs_in_params(equation.params)]
    return max(sizes)
