"""Replacing the equations of a jaxpr, at any depth."""

from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn

# Maps an equation to its replacement, or to itself.
type Rule = Callable[[JaxprEqn], JaxprEqn]


def rewrite(value: Any, rule: Rule) -> Any:
    """Rewrite the programs in `value`, and return the very same object if nothing changes."""
    if isinstance(value, Jaxpr):
        equations = list(map(rule, value.eqns))
        return value if _are_same(equations, value.eqns) else value.replace(eqns=equations)
    if isinstance(value, ClosedJaxpr):
        inner = rewrite(value.jaxpr, rule)
        return value if inner is value.jaxpr else ClosedJaxpr(inner, value.consts)
    if type(value) is tuple:
        entries = tuple(rewrite(entry, rule) for entry in value)
        return value if _are_same(entries, value) else entries
    return value


def rewrite_inside(equation: JaxprEqn, rule: Rule) -> JaxprEqn:
    """Rewrite the programs that an equation calls."""
    params = {name: rewrite(value, rule) for name, value in equation.params.items()}
    is_same = _are_same(params.values(), equation.params.values())
    return equation if is_same else equation.replace(params=params)


def calling(equation: JaxprEqn, fn: Callable[..., jax.Array]) -> JaxprEqn:
    """Return an equation that calls `fn`, which must make one call of a jitted function."""
    (call,) = jax.make_jaxpr(fn)(*(operand.aval for operand in equation.invars)).jaxpr.eqns
    return call.replace(invars=equation.invars, outvars=equation.outvars)


def _are_same(new: Any, old: Any) -> bool:
    return all(a is b for a, b in zip(new, old, strict=True))
