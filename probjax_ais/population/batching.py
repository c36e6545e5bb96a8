"""Choosing how many particles a model may see at once."""

import math
from collections.abc import Callable

import jax
from jax.extend.core import Jaxpr, jaxprs_in_params

from probjax_ais.core.pytrees import PyTree

# Of the largest array that one batch makes. A gradient keeps a few such alive.
_MAX_ENTRIES = 2**23
# A CPU differentiates arrays of this size up to twice as fast as those that outgrow its cache.
_CACHED_ENTRIES, _MIN_BATCH_SIZE = 2**20, 32
# Batches copy each particle, which pays only if the model makes many times more entries of it.
_MIN_EXPANSION = 16
# Beside an operation on one entry: a term of a matrix product, and a turn of an open-ended loop.
_COST_OF_TERM, _NUM_TURNS = 1 / 8, 100
# For each entry of a matrix, beside the terms.
_COST_OF_FACTORING, _FACTORISATIONS = 8, ("cholesky", "eigh", "lu", "qr", "svd", "triangular_solve")
_LAYOUT_ONLY = "broadcast_in_dim", "convert_element_type", "reshape", "squeeze", "transpose"
# An accelerator is idle in a call of fewer operations than this, whatever its batch.
_WORK_OF_ACCELERATOR, _MAX_GROWTH = 2**26, 16


def cost_of(function: Callable[[PyTree], jax.Array], position: PyTree) -> tuple[int, int]:
    """Return, for each particle, the entries of the largest array and the operations in all."""
    # Only arrays with this odd length on some axis grow with the batch.
    marker = 10_007
    batch = jax.tree.map(lambda x: jax.ShapeDtypeStruct((marker, *x.shape), x.dtype), position)
    program = jax.make_jaxpr(jax.vmap(function))(batch).jaxpr
    return _largest(program, marker) // marker, int(_count_operations(program, marker) / marker)


def size_for_device(size: int, num_operations: int) -> int:
    """Enlarge a batch that suits a CPU, by a power of 2, if it would leave an accelerator idle."""
    if jax.default_backend() == "cpu":
        return size
    growth = min(max(_WORK_OF_ACCELERATOR // (size * max(num_operations, 1)), 1), _MAX_GROWTH)
    return size * 2 ** int(math.log2(growth))


def safe_batch_size(entries: int, num_particles: int) -> int | None:
    """Return a batch size that bounds the memory of such arrays; None if all particles fit."""
    if entries * num_particles <= _MAX_ENTRIES:
        return None
    return 2 ** int(math.log2(max(_MAX_ENTRIES // entries, 1)))


def cached_batch_size(program: Jaxpr, num_particles: int, num_coordinates: int) -> int | None:
    """Return a batch size that would speed up a gradient's `program`, which maps all particles."""
    entries = _largest(program, num_particles) // num_particles
    size = max(2 ** int(math.log2(max(_CACHED_ENTRIES // max(entries, 1), 1))), _MIN_BATCH_SIZE)
    pays = num_particles >= 4 * size and entries >= _MIN_EXPANSION * num_coordinates
    return size if pays and not _has_loop(program) else None


def _has_loop(program: Jaxpr) -> bool:
    """Each turn of a loop has a fixed cost, which batches would multiply."""
    return any(
        equation.primitive.name in ("scan", "while")
        or any(map(_has_loop, jaxprs_in_params(equation.params)))
        for equation in program.eqns
    )


def _largest(program: Jaxpr, marker: int) -> int:
    sizes = [0]
    for equation in program.eqns:
        shapes = [getattr(var.aval, "shape", ()) for var in equation.outvars]
        sizes += [math.prod(shape) for shape in shapes if marker in shape]
        # The backward pass of a scan keeps what every one of its steps computed.
        repeats = equation.params["length"] if equation.primitive.name == "scan" else 1
        sizes += [repeats * _largest(inner, marker) for inner in jaxprs_in_params(equation.params)]
    return max(sizes)


def _count_operations(program: Jaxpr, marker: int) -> float:
    total = 0.0
    for equation in program.eqns:
        name, inner = equation.primitive.name, list(jaxprs_in_params(equation.params))
        shapes = [getattr(var.aval, "shape", ()) for var in (*equation.invars, *equation.outvars)]
        sizes = [math.prod(shape) for shape in shapes if marker in shape]
        if inner:
            repeats = _NUM_TURNS if name == "while" else equation.params.get("length", 1)
            total += repeats * sum(_count_operations(x, marker) for x in inner)
        elif sizes and name == "dot_general":
            contracted = equation.params["dimension_numbers"][0][0]
            total += sizes[-1] * max(_COST_OF_TERM * math.prod(shapes[0][i] for i in contracted), 1)
        elif sizes and name in _FACTORISATIONS:
            total += max(sizes) * (_COST_OF_FACTORING + _COST_OF_TERM * sum(shapes[0][-1:]))
        elif sizes and name not in _LAYOUT_ONLY:
            total += max(sizes)
    return total
