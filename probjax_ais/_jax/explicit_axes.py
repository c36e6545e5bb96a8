"""Arrays on Explicit axes, and functions that close over them.

JAX refuses such an array once its axes are Auto or Manual. So the function is traced off the mesh,
and its equations are bound again without their shardings, on whole copies of the arrays.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
from jax.extend.core import Jaxpr, JaxprEqn, Literal, jaxpr_as_fun
from jax.sharding import AbstractMesh, NamedSharding
from jax.sharding import PartitionSpec as P


def is_explicit(leaf: Any) -> bool:
    """Whether `leaf` is an array on a mesh with Explicit axes."""
    return isinstance(leaf, jax.Array) and bool(jax.typeof(leaf).sharding.mesh.explicit_axes)


def is_divided(leaf: Any) -> bool:
    """Whether such axes share out its entries."""
    return is_explicit(leaf) and any(jax.typeof(leaf).sharding.spec)


def replicate[T](tree: T) -> T:
    """Give every device all of each array that `is_divided`, for code that must gather."""

    def whole(leaf: Any) -> Any:
        mesh = (jax.typeof(leaf) if isinstance(leaf, jax.core.Tracer) else leaf).sharding.mesh
        with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
            return jax.sharding.reshard(leaf, NamedSharding(mesh, P()))

    return jax.tree.map(lambda leaf: whole(leaf) if is_divided(leaf) else leaf, tree)


def call_with_copies(function: Callable[..., Any], *arrays: Any) -> Any:
    """Call `function`, as if all that it closes over were on every device."""
    program, shapes = _trace_off_mesh(function, list(map(_bare_type, arrays)))
    return jax.tree.unflatten(jax.tree.structure(shapes), _evaluate(program, *arrays))


def _trace_off_mesh(function: Callable[..., Any], types: Sequence[Any]) -> tuple[Jaxpr, Any]:
    with jax.sharding.use_abstract_mesh(AbstractMesh((), ())):
        return jax.make_jaxpr(partial(function), return_shape=True)(*types)


def _bare_type(array: Any) -> Any:
    aval = getattr(array, "aval", None) or jax.typeof(array)
    return jax.ShapeDtypeStruct(aval.shape, aval.dtype, weak_type=aval.weak_type)


def _whole(array: Any) -> Any:
    if not is_explicit(array):
        return array
    mesh = jax.sharding.get_abstract_mesh()
    own = jax.typeof(array).sharding.mesh
    return jax.sharding.reshard(array, NamedSharding(own if mesh.empty else mesh, P()))


def _evaluate(program: Jaxpr, *arrays: Any) -> list[Any]:
    variables, given = (*program.constvars, *program.invars), (*program.consts, *arrays)
    values = dict(zip(variables, map(_whole, given), strict=True))

    def read(atoms: Sequence[Any]) -> list[Any]:
        return [_whole(x.val) if isinstance(x, Literal) else values[x] for x in atoms]

    for equation in program.eqns:
        values.update(zip(equation.outvars, _bind(equation, read(equation.invars)), strict=True))
    return read(program.outvars)


def _bind(equation: JaxprEqn, operands: list[Any]) -> list[Any]:
    primitive, params = equation.primitive, equation.params
    if primitive.name == "reshard":
        return operands
    if primitive.name == "jit":
        return _evaluate(params["jaxpr"], *operands)
    if primitive.name == "custom_jvp_call":
        call = jax.custom_jvp(partial(_evaluate, params["call_jaxpr"]))
        call.defjvp(partial(_push_forward, equation))
        return call(*operands)
    results = primitive.bind(*operands, **{name: _retraced(x) for name, x in params.items()})
    return results if primitive.multiple_results else [results]


def _push_forward(equation: JaxprEqn, primals: Any, tangents: Any) -> Any:
    """Apply a custom derivative, whose rule expects the types that it first met."""
    inner = equation.params["call_jaxpr"]
    alone = [equation.replace(invars=inner.invars)]
    function = jaxpr_as_fun(inner.replace(eqns=alone, outvars=equation.outvars))
    types = tuple(x.aval for x in inner.invars)
    both = types, tuple(x.to_tangent_aval() for x in types)
    program, shapes = _trace_off_mesh(partial(jax.jvp, function), both)
    return jax.tree.unflatten(jax.tree.structure(shapes), _evaluate(program, *primals, *tangents))


def _retraced(param: Any) -> Any:
    if isinstance(param, Jaxpr):
        return jax.make_jaxpr(partial(_evaluate, param))(*map(_bare_type, param.invars))
    if isinstance(param, tuple) and any(isinstance(x, Jaxpr) for x in param):
        return getattr(param, "_make", tuple)(map(_retraced, param))
    return None if isinstance(param, NamedSharding) else param
