"""Measuring how far rounding moves a log density, by evaluating it with its last bits changed.

Rounding errors grow where numbers cancel or wrap round. So the operands of those operations get
an error of one unit in the last place, and so do the particles.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Var, jaxpr_as_fun, primitives

from probjax_ais._jax.arrays import xp
from probjax_ais._jax.rewriting import calling, rewrite, rewrite_inside
from probjax_ais.core.pytrees import PyTree
from probjax_ais.core.status import Status, first_failure
from probjax_ais.densities.noisy import is_noisy
from probjax_ais.population.particles import count, map_particles, take, where

# In nats. With more, the density is not the user's, whatever the accuracy that was asked for.
MAX_ROUNDING = 0.1
# The root mean square of a real rounding error, in units in the last place.
_REAL_ERROR = 0.3
# Numbers within this factor of the smallest show that others underflow.
_UNDERFLOW_MARGIN = 1e4
_NUM_PROBES = 32
_AMPLIFIERS = "add", "sub", "rem", "sin", "cos", "tan", "log", "log1p"


def evaluate_perturbed(
    logdensity: Callable[[PyTree], jax.Array], particles: PyTree, batch_size: int | None
) -> jax.Array | None:
    """Return the log density at n particles under other rounding errors, shape (n,).

    A noisy one gives None: its last bits choose its noise, which the weights show anyway.
    """

    def perturbed(position: PyTree) -> jax.Array | None:
        # Traced here, since a program keeps the types that a mesh's axes had.
        program = jax.make_jaxpr(logdensity)(position)
        if is_noisy(program.jaxpr):
            return None
        program = rewrite(program, partial(_perturb_if_telling, set(program.jaxpr.invars)))
        return jaxpr_as_fun(program)(*jax.tree.leaves(position))[0]

    def neighbours(direction: float) -> PyTree:
        return jax.tree.map(
            lambda x: jnp.nextafter(x, x * direction) if _is_rounded(x) else x, particles
        )

    is_even = jnp.arange(count(particles)) % 2 == 0
    return map_particles(perturbed, where(is_even, neighbours(0), neighbours(2)), batch_size)


def rounding_error(terms: tuple[jax.Array, ...], perturbed: jax.Array | None) -> jax.Array:
    """Return the typical error of a log density, from both evaluations at its own draws."""
    values, largest = sum(terms[1:], terms[0]), xp.max(xp.abs(xp.stack(terms)), axis=0)
    perturbed = values if perturbed is None else perturbed
    # Two flips may cancel, but no sum is finer than the last bit of its largest term.
    errors = xp.maximum(xp.abs(perturbed - values), xp.finfo(values.dtype).eps * largest)
    errors = xp.where(xp.isfinite(values), xp.fmin(errors, 1), 0)
    return _REAL_ERROR * xp.sqrt(xp.mean(errors**2))


def judge_rounding(
    logdensity: Callable[[PyTree], jax.Array],
    particles: PyTree,
    log_weights: jax.Array,
    batch_size: int | None,
) -> jax.Array:
    """Return `PRECISION_LOST` if rounding matters at a few heavy particles, or else OK."""
    size = len(log_weights)
    groups = np.arange(max(size // _NUM_PROBES, 1) * _NUM_PROBES).reshape(_NUM_PROBES, -1) % size
    heaviest = jnp.argmax(take(log_weights, groups.ravel()).reshape(groups.shape), axis=1)
    few = take(particles, (groups[:, 0] + heaviest) % size)
    values = map_particles(logdensity, few, batch_size)
    error = rounding_error((values,), evaluate_perturbed(logdensity, few, batch_size))
    return first_failure({Status.PRECISION_LOST: error > MAX_ROUNDING})


def _perturb_if_telling(varying: set[Var], equation: JaxprEqn) -> JaxprEqn:
    """Of the work on data alone, which special functions make long, only differences count."""
    if any(isinstance(x, Var) and x in varying for x in equation.invars):
        varying.update(equation.outvars)
        return _perturb(equation)
    return _perturb(equation) if equation.primitive is primitives.sub_p else equation


def _perturb(equation: JaxprEqn) -> JaxprEqn:
    if equation.primitive is primitives.while_p:  # It might never end.
        return equation
    if _is_widening(equation):  # Part of the model works in a lower precision.
        return calling(equation, partial(_widen_with_error, equation.params["new_dtype"]))
    if equation.primitive.name in _AMPLIFIERS and _is_rounded(equation.outvars[0].aval):
        params = tuple(equation.params.items())
        return calling(equation, partial(_with_errors, equation.primitive, params))
    return rewrite_inside(equation, _perturb)


def _is_widening(equation: JaxprEqn) -> bool:
    if equation.primitive is not primitives.convert_element_type_p:
        return False
    old, new = cast(Any, (equation.invars[0].aval, equation.outvars[0].aval))
    return _is_rounded(old) and _is_rounded(new) and old.dtype.itemsize < new.dtype.itemsize


@partial(jax.jit, static_argnums=0)
def _widen_with_error(dtype: Any, x: jax.Array) -> jax.Array:
    """A second flip of the last bit would undo that of the operation before."""
    return x.astype(dtype) * (1 + 2 * float(jnp.finfo(x.dtype).eps))


def _is_rounded(array: Any) -> bool:
    return jnp.issubdtype(array.dtype, jnp.floating) and array.dtype.itemsize > 1


@partial(jax.jit, static_argnums=(0, 1))
def _with_errors(primitive: Any, params: tuple[Any, ...], *operands: jax.Array) -> jax.Array:
    first, *rest = map(_flip_last_bit, operands)
    if primitive.name == "log":
        first += _UNDERFLOW_MARGIN * jnp.finfo(first.dtype).tiny
    return primitive.bind(first, *rest, **dict(params))


@jax.jit
def _flip_last_bit(x: jax.Array) -> jax.Array:
    """Small whole numbers are taken to be exact, and so are those whose last 12 bits are zero."""
    unsigned = np.dtype(f"uint{8 * x.dtype.itemsize}").type
    bits, largest = (
        lax.bitcast_convert_type(x, unsigned),
        x.dtype.type(0.5 / jnp.finfo(x.dtype).eps),
    )
    is_fraction = lax.bitwise_or(lax.ne(x, lax.floor(x)), lax.ge(lax.abs(x), largest))
    is_long = lax.ne(lax.bitwise_and(bits, unsigned(0xFFF)), unsigned(0))
    flips = lax.convert_element_type(lax.bitwise_and(is_fraction, is_long), unsigned)
    return lax.bitcast_convert_type(lax.bitwise_xor(bits, flips), x.dtype)
