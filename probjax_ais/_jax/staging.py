"""Splitting a function into a jaxpr and the data that it read while it was traced."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var

from probjax_ais._jax.fingerprints import Fingerprint, fingerprint

# On integers, XLA runs these much faster if it knows the operands.
_NEED_KNOWN_INTEGERS = frozenset(
    """div dynamic_slice dynamic_update_slice rem shift_left shift_right_arithmetic
    shift_right_logical""".split()  # noqa: SIM905
)
# XLA turns these powers into products and roots.
_SIMPLE_EXPONENTS = -1, -0.5, 0, 0.5, 1, 2, 3


@dataclasses.dataclass(frozen=True)
class Staged:
    """A traced function. `program` takes `data`, then the function's own arguments."""

    program: Jaxpr
    data: list[Any]
    outputs: jax.tree_util.PyTreeDef

    @property
    def fingerprint(self) -> tuple[Fingerprint, jax.tree_util.PyTreeDef]:
        """Equal for two functions that differ only in their data."""
        return fingerprint(self.program), self.outputs

    def evaluate(self, data: Sequence[Any], arguments: Sequence[Any]) -> Any:
        """Apply the function to `arguments`, with `data` in place of its own."""
        return self.outputs.unflatten(jax.core.eval_jaxpr(self.program, (), *data, *arguments))


def stage(function: Callable[..., Any], types: Sequence[Any]) -> Staged:
    """Trace `function` at arrays of these abstract `types`. It must be a new function object."""
    traced, outputs = trace(function, types)
    variables, data = list(traced.constvars), list(map(_copy, traced.consts))

    def hoist(atom: Any, is_data: bool = True) -> Any:
        if not (is_data and isinstance(atom, Literal)):
            return atom
        variables.append(Var(atom.aval))
        data.append(_copy(atom.val))
        return variables[-1]

    def hoist_operands(equation: JaxprEqn) -> JaxprEqn:
        if not any(isinstance(atom, Literal) for atom in equation.invars):
            return equation
        operands = enumerate(equation.invars)
        return equation.replace(invars=[hoist(x, _is_data(equation, i)) for i, x in operands])

    equations, results = list(map(hoist_operands, traced.eqns)), list(map(hoist, traced.outvars))
    program = traced.replace(
        constvars=[], invars=[*variables, *traced.invars], eqns=equations, outvars=results
    )
    return Staged(program, data, outputs)


def trace(
    function: Callable[..., Any], types: Sequence[Any]
) -> tuple[Jaxpr, jax.tree_util.PyTreeDef]:
    """Return the jaxpr of a new function object, and the structure of its result."""
    structures = []

    def flat(*arrays: Any) -> list[Any]:
        leaves, structure = jax.tree.flatten(function(*arrays))
        structures.append(structure)
        return leaves

    return jax.make_jaxpr(flat)(*types), structures[0]


def _is_data(equation: JaxprEqn, index: int) -> bool:
    """Whether an operand, if it is a literal, may as well be an input."""
    atom: Any = equation.invars[index]
    if not isinstance(atom, Literal):
        return False
    if equation.primitive.name == "pow":
        return index == 0 or atom.val not in _SIMPLE_EXPONENTS
    is_integer = np.issubdtype(atom.aval.dtype, np.integer)  # type: ignore[attr-defined]
    return not (is_integer and equation.primitive.name in _NEED_KNOWN_INTEGERS)


def _copy(value: Any) -> Any:
    """JAX may read a NumPy array late, and reuses its 32-bit form for as long as that lives."""
    if not isinstance(value, np.ndarray):
        return value
    return value.copy() if jax.typeof(value).weak_type else np.array(value)
