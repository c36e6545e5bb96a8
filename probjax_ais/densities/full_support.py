"""Recognising priors that are positive everywhere, such as Gaussians."""

from collections.abc import Callable, Sequence

import jax
from jax.extend.core import Jaxpr, JaxprEqn, Var

from probjax_ais.core.pytrees import PyTree

_ALWAYS_FINITE = frozenset(
    """abs add broadcast_in_dim concatenate convert_element_type dot_general mul neg reduce_sum
    reshape slice split square squeeze sub transpose""".split()  # noqa: SIM905
)


def has_full_support(logdensity: Callable[[PyTree], jax.Array], position: PyTree) -> bool:
    """Whether `logdensity` provably rules out no finite position. False means unknown.

    If so, a gradient step needs no value of the prior to know that it is inside.
    """
    program = jax.make_jaxpr(logdensity)(position).jaxpr
    return _stays_finite(program, [True] * len(program.invars))


def _stays_finite(program: Jaxpr, inputs_vary: Sequence[bool]) -> bool:
    varying = {var for var, varies in zip(program.invars, inputs_vary, strict=True) if varies}
    for equation in program.eqns:
        varies = [isinstance(var, Var) and var in varying for var in equation.invars]
        if any(varies):
            if not _keeps_finite(equation, varies):
                return False
            varying.update(equation.outvars)
    return True


def _keeps_finite(equation: JaxprEqn, varies: Sequence[bool]) -> bool:
    match equation.primitive.name:
        case "jit":
            return _stays_finite(equation.params["jaxpr"].jaxpr, varies)
        case "div":
            return not varies[1]
        case "integer_pow":
            return equation.params["y"] >= 0
        case name:
            return name in _ALWAYS_FINITE
