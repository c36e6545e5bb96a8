"""Steering how XLA fuses array operations. Nothing here changes a result beyond rounding."""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import jax
from jax.experimental.layout import Layout, with_layout_constraint
from jax.extend.core import ClosedJaxpr, JaxprEqn, jaxpr_as_fun, primitives

# Longer sums gain little, and each term is another copy of its code to compile.
_MAX_UNROLLED_TERMS = 16


def materialise(array: jax.Array) -> jax.Array:
    """Compute `array` once, where XLA would compute it afresh inside each of its uses."""
    # On a CPU, JAX 0.10 drops an optimization_barrier before it fuses. A layout survives.
    return with_layout_constraint(array, Layout(tuple(range(array.ndim))))


def sum_rows(array: jax.Array) -> jax.Array:
    """Sum a (d, n) matrix over its first axis."""
    if 0 < len(array) <= _MAX_UNROLLED_TERMS:
        return _unrolled_sum(array, (0,))
    return materialise(array).sum(axis=0)


def call_with_unrolled_sums(fn: Callable[..., Any], *args: Any) -> Any:
    """Call `fn`, with its sums of a few terms written out as additions.

    A sum over a particle's few coordinates is a pass of its own through memory, and on a
    CPU a slow one. Additions fuse with what feeds them and vectorise over the particles.
    """
    program, shapes = jax.make_jaxpr(fn, return_shape=True)(*args)
    outputs = jaxpr_as_fun(_rewrite(program))(*jax.tree.leaves(args))
    return jax.tree.unflatten(jax.tree.structure(shapes), outputs)


def _rewrite(program: ClosedJaxpr) -> ClosedJaxpr:
    equations = [_rewrite_equation(equation) for equation in program.jaxpr.eqns]
    return ClosedJaxpr(program.jaxpr.replace(eqns=equations), program.consts)


def _rewrite_equation(equation: JaxprEqn) -> JaxprEqn:
    if equation.primitive is primitives.jit_p:
        return equation.replace(
            params={**equation.params, "jaxpr": _rewrite(equation.params["jaxpr"])}
        )
    if equation.primitive is not primitives.reduce_sum_p:
        return equation
    operand: Any = equation.invars[0].aval
    axes = tuple(equation.params["axes"])
    num_terms = math.prod(operand.shape[axis] for axis in axes)
    # In half precision a plain sum may accumulate more accurately than additions do.
    if not 1 < num_terms <= _MAX_UNROLLED_TERMS or operand.dtype.itemsize < 4:
        return equation
    (call,) = jax.make_jaxpr(lambda x: _unrolled_sum(x, axes))(operand).jaxpr.eqns
    return call.replace(invars=equation.invars, outvars=equation.outvars)


@functools.partial(jax.jit, static_argnums=1)
def _unrolled_sum(array: jax.Array, axes: tuple[int, ...]) -> jax.Array:
    terms = [array]
    for axis in axes:
        pairs = itertools.product(terms, range(array.shape[axis]))
        terms = [jax.lax.index_in_dim(term, index, axis) for term, index in pairs]
    return materialise(jax.lax.squeeze(functools.reduce(jax.lax.add, terms), axes))
