"""Hashable summaries of jaxprs, which are equal only if the jaxprs compute the same."""

import dataclasses
import functools
import hashlib
import inspect
import weakref
from collections.abc import Hashable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal, jaxprs_in_params

_CUSTOM_DERIVATIVES = "custom_jvp_call", "custom_vjp_call"
# The derivative rules of JAX and of this package read no data of their own.
_TRUSTED_FOLDERS = str(Path(jax.__file__).parent), str(Path(__file__).parents[1])
_MAX_CLOSURE_DEPTH = 8


class Fingerprint(NamedTuple):
    """What a jaxpr computes, and whether a derivative rule in it holds a copy of NumPy data.

    While such a copy lives, JAX uses it in place of the array, even after that has changed.
    """

    summary: Hashable
    pins_data: bool


_known: weakref.WeakKeyDictionary[Jaxpr, Fingerprint] = weakref.WeakKeyDictionary()


def fingerprint(program: Jaxpr) -> Fingerprint:
    """Summarise `program`, with the values of its literals and constants."""
    if program in _known:
        return _known[program]
    inputs = [*program.constvars, *program.invars]
    numbers: dict[Any, Hashable] = {var: index for index, var in enumerate(inputs)}
    parts: list[Hashable] = [var.aval for var in inputs]
    parts += map(_of_array, program.consts)
    pins_data = False

    def name(atom: Any) -> Hashable:
        return (atom.aval, _of_array(atom.val)) if isinstance(atom, Literal) else numbers[atom]

    for equation in program.eqns:
        params = equation.params
        if equation.primitive.name in _CUSTOM_DERIVATIVES:
            rule = _of_rule(equation)
            params = {"function": params["call_jaxpr"], "rule": rule.summary}
            pins_data |= rule.pins_data
        if equation.primitive.name != "jit":  # JAX's own cache keeps what a jit has read.
            pins_data |= any(fingerprint(inner).pins_data for inner in jaxprs_in_params(params))
        settings = tuple((key, _of_param(value)) for key, value in params.items())
        parts.append((equation.primitive, equation.ctx, settings, *map(name, equation.invars)))
        numbers |= {var: (len(parts), index) for index, var in enumerate(equation.outvars)}
    _known[program] = Fingerprint((*parts, *map(name, program.outvars)), pins_data)
    return _known[program]


class Identity:
    """Equal to another that holds the very same object, which it keeps alive."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Identity) and other.value is self.value


def _of_array(array: Any) -> Hashable:
    if isinstance(array, jax.Array):
        return Identity(array)  # It cannot change, and may be traced or on other hosts.
    values = np.ascontiguousarray(array)
    return values.dtype, values.shape, hashlib.blake2b(values.tobytes()).digest()


def _of_param(value: Any) -> Hashable:
    if isinstance(value, Jaxpr):
        return fingerprint(value).summary
    if isinstance(value, tuple):
        return tuple(map(_of_param, value))
    if isinstance(value, np.ndarray):
        return _of_array(value)
    return _of_callback(value) if callable(value) else value


def _of_callback(value: Any, depth: int = 0) -> Hashable:
    """A callback reads its data while the program runs, so it need only reach the same objects."""
    if value is None or isinstance(value, str | int | float | type | jax.tree_util.PyTreeDef):
        return type(value), value
    if depth > _MAX_CLOSURE_DEPTH:
        return Identity(value)
    kind: Any
    if inspect.isfunction(value):
        cells = [cell.cell_contents for cell in value.__closure__ or ()]
        defaults = value.__defaults__, *(value.__kwdefaults__ or {}).values()
        kind, parts = (value.__code__, Identity(value.__globals__)), [*cells, *defaults]
    elif inspect.ismethod(value):
        kind, parts = Identity(value.__self__), [value.__func__]
    elif isinstance(value, functools.partial):
        kind, parts = type(value), [value.func, value.args, *value.keywords.items()]
    elif isinstance(value, tuple):
        kind, parts = type(value), list(value)
    elif dataclasses.is_dataclass(value) and value.__dataclass_params__.frozen:  # type: ignore[union-attr]
        kind, parts = type(value), [getattr(value, f.name) for f in dataclasses.fields(value)]
    else:
        return Identity(value)
    return kind, *(_of_callback(part, depth + 1) for part in parts)


_tracing_rules: list[JaxprEqn] = []


def _of_rule(equation: JaxprEqn) -> Fingerprint:
    """A custom derivative is Python code that a jaxpr does not show, so trace it."""
    num_constants = equation.params["num_consts"]
    source = equation.params["call_jaxpr"].debug_info.func_filename or ""
    # A rule usually calls its own function again.
    if _tracing_rules or (source.startswith(_TRUSTED_FOLDERS) and not num_constants):
        return Fingerprint(equation.params["call_jaxpr"].debug_info.func_src_info, False)
    _tracing_rules.append(equation)
    try:
        shapes = (var.aval for var in equation.invars)
        rule = jax.make_jaxpr(functools.partial(_pull_back, equation))(*shapes)
        pins_data = any(isinstance(constant, np.ndarray) for constant in rule.consts)
        return Fingerprint(fingerprint(rule).summary, pins_data)
    except Exception:  # Whatever the rule objects to, it then equals no other.
        return Fingerprint(object(), False)
    finally:
        _tracing_rules.pop()


def _pull_back(equation: JaxprEqn, *inputs: jax.Array) -> Any:
    def is_real(x: jax.Array) -> bool:
        return jnp.issubdtype(x.dtype, jnp.inexact)

    def call(varied: dict[int, jax.Array]) -> list[jax.Array]:
        operands = (varied.get(index, x) for index, x in enumerate(inputs))
        outputs = primitive.bind(*operands, **primitive.get_bind_params(equation.params))
        return list(filter(is_real, outputs))

    primitive, first = equation.primitive, equation.params["num_consts"]
    outputs, pull_back = jax.vjp(
        call, {index: x for index, x in enumerate(inputs) if index >= first and is_real(x)}
    )
    return outputs, pull_back(outputs)
