"""Running a function so that a solver in it gives NaN, where it would crawl or raise an error.

Under `vmap` a loop runs until its slowest member ends, and an error of Equinox or diffrax ends all.
"""

import dataclasses
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Jaxpr, JaxprEqn, Literal, jaxprs_in_params
from jax.typing import ArrayLike

_CALLS = "closed_call", "custom_jvp_call", "custom_vjp_call", "jit", "remat2"
_ERROR = "branched_error_if_impl"


def has_solver(program: Jaxpr) -> bool:
    """Whether `program` has a loop whose length may depend on real numbers."""
    return any(
        _is_solver(equation) or any(map(has_solver, jaxprs_in_params(equation.params)))
        for equation in program.eqns
    )


def with_limit(function: Callable[[Any], Any], max_turns: ArrayLike) -> Callable[[Any], Any]:
    """Stop each solver after `max_turns`. Differentiate first, and apply `vmap` afterwards."""

    def limited(argument: Any) -> Any:
        program, shapes = jax.make_jaxpr(function, return_shape=True)(argument)
        outputs = _Interpreter(max_turns).run(program, *jax.tree.leaves(argument))
        return jax.tree.unflatten(jax.tree.structure(shapes), outputs)

    return limited


def _is_solver(equation: JaxprEqn) -> bool:
    if equation.primitive.name != "while":
        return False
    test = equation.params["cond_jaxpr"]
    read = {id(x) for inner in test.eqns for x in inner.invars} | set(map(id, test.outvars))
    return any(id(x) in read and not jnp.issubdtype(x.aval.dtype, jnp.integer) for x in test.invars)


@dataclasses.dataclass
class _Interpreter:
    """With `is_private`, it undoes the operations by which Equinox looks at a whole batch."""

    max_turns: ArrayLike
    is_private: bool = False
    has_solved: bool = False  # An error before any solver has run is no failure of one.

    def run(self, program: Jaxpr, *inputs: Any) -> list[Any]:
        values = dict(
            zip((*program.constvars, *program.invars), (*program.consts, *inputs), strict=True)
        )

        def read(atoms: Sequence[Any]) -> list[Any]:
            return [x.val if isinstance(x, Literal) else values[x] for x in atoms]

        for equation in program.eqns:
            values.update(
                zip(equation.outvars, self._apply(equation, read(equation.invars)), strict=True)
            )
        return read(program.outvars)

    def _apply(self, equation: JaxprEqn, operands: list[Any]) -> Sequence[Any]:
        name, params = equation.primitive.name, equation.params
        inner = list(jaxprs_in_params(params))
        if _is_solver(equation):
            return self._solve(params, operands)
        if params.get("name") == _ERROR and self.has_solved:
            return _Interpreter(self.max_turns, is_private=True).run(inner[0], *operands)
        if self.is_private and name in ("unvmap_any", "unvmap_max"):
            return [jnp.max(operands[0])]
        if self.is_private and name == "nonbatchable":
            return operands
        if self.is_private and name == "pure_callback":
            return [_spoiled(True, jnp.zeros(x.shape, x.dtype)) for x in params["result_avals"]]
        if self.is_private or any(map(has_solver, inner)):
            if name in _CALLS:
                return self.run(inner[0], *operands)
            if name == "cond":
                return jax.lax.switch(
                    operands[0], [partial(self.run, x) for x in inner], *operands[1:]
                )
            if name == "scan":
                return self._scan(equation, operands)
        with equation.ctx.manager:
            outputs = equation.primitive.bind(
                *operands, **equation.primitive.get_bind_params(params)
            )
        return outputs if equation.primitive.multiple_results else [outputs]

    def _solve(self, params: dict[str, Any], operands: list[Any]) -> list[Any]:
        middle = params["cond_nconsts"]
        end, test, body = (
            middle + params["body_nconsts"],
            params["cond_jaxpr"],
            params["body_jaxpr"],
        )

        def is_open(carry: tuple[Any, list[Any]]) -> Any:
            (flag,) = jax.core.eval_jaxpr(test, test.consts, *operands[:middle], *carry[1])
            return flag & (carry[0] < self.max_turns)

        def turn(carry: tuple[Any, list[Any]]) -> tuple[Any, list[Any]]:
            return carry[0] + 1, jax.core.eval_jaxpr(
                body, body.consts, *operands[middle:end], *carry[1]
            )

        _, last = jax.lax.while_loop(is_open, turn, (jnp.int32(0), operands[end:]))
        (is_cut,) = _Interpreter(self.max_turns, is_private=True).run(
            test, *operands[:middle], *last
        )
        self.has_solved = True
        return [_spoiled(is_cut, x) for x in last]

    def _scan(self, equation: JaxprEqn, operands: list[Any]) -> list[Any]:
        def count_whole(outer: Sequence[Any], inner: Sequence[Any]) -> int:
            return sum(a.aval.ndim == b.aval.ndim for a, b in zip(outer, inner, strict=True))

        body, options = (
            equation.params["jaxpr"],
            {x: equation.params[x] for x in ("length", "reverse")},
        )
        end, size = (
            count_whole(equation.invars, body.invars),
            count_whole(equation.outvars, body.outvars),
        )

        def turn(carry: list[Any], row: list[Any]) -> tuple[list[Any], list[Any]]:
            outputs = self.run(body, *operands[: end - size], *carry, *row)
            return outputs[:size], outputs[size:]

        last, rows = jax.lax.scan(turn, operands[end - size : end], operands[end:], **options)
        return [*last, *rows]


def _spoiled(flag: ArrayLike, value: Any) -> Any:
    is_real = jnp.issubdtype(jax.typeof(value).dtype, jnp.inexact)
    return jnp.where(flag, jnp.nan, value) if is_real else value
