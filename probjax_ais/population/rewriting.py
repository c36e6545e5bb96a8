"""Rewriting a model's operations into equal ones that XLA runs faster on a CPU."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, jaxpr_as_fun, primitives

from probjax_ais._jax.rewriting import calling, rewrite, rewrite_inside
from probjax_ais.core.pytrees import PyTree
from probjax_ais.population import exchange
from probjax_ais.population.batching import cached_batch_size
from probjax_ais.population.fusion import MAX_UNROLLED_TERMS, materialise, unrolled_sum
from probjax_ais.population.particles import map_particles, num_coordinates

# A longer sum is faster with its arithmetic fused into it, and a shorter one without.
_MAX_STORED_TERMS, _MAX_STORED_ENTRIES = 256, 2**23


def map_model(
    fn: Callable[[PyTree], Any],
    particles: PyTree,
    batch_size: int | None,
    axis: int = 0,
    is_gradient: bool = False,
) -> Any:
    """`map_particles` for a user's function, with short sums and convolutions rewritten."""

    def map_block(batch_size: int | None, block: PyTree) -> Any:
        mapped = partial(map_particles, fn, batch_size=batch_size, axis=axis)
        if jax.config.values["jax_disable_jit"] or jax.default_backend() != "cpu":
            return mapped(block)
        program, shapes = jax.make_jaxpr(mapped, return_shape=True)(block)
        leaves = jax.tree.leaves(block)
        count = leaves[0].shape[axis]
        size = num_coordinates(block) // count
        may_be_faster = is_gradient and batch_size is None
        if may_be_faster and (faster := cached_batch_size(program.jaxpr, count, size)):
            return map_block(faster, block)
        rule = partial(_for_cpu, count if axis == -1 else 0)
        outputs = jaxpr_as_fun(rewrite(program, rule))(*leaves)
        return jax.tree.unflatten(jax.tree.structure(shapes), outputs)

    return exchange.map_blocks(partial(map_block, batch_size), particles, axis)


def _for_cpu(count: int | None, equation: JaxprEqn) -> JaxprEqn:
    """`count` is that of the particles, if they come last. With None, as in loops, sums stay."""
    if equation.primitive is primitives.conv_general_dilated_p:
        return calling(equation, lambda x, kernel: _channels_last(x, kernel, **equation.params))
    if equation.primitive is primitives.reduce_sum_p and count is not None:
        return _faster_sum(count, equation)
    inner = count if equation.primitive is primitives.jit_p else None
    return rewrite_inside(equation, partial(_for_cpu, inner))


def _faster_sum(count: int, equation: JaxprEqn) -> JaxprEqn:
    """A sum of a few terms is a slow pass through memory; additions fuse with what feeds them."""
    operand: Any = equation.invars[0].aval
    axes = tuple(equation.params["axes"])
    num_terms = math.prod(operand.shape[axis] for axis in axes)
    # In half precision a plain sum may accumulate more accurately than additions do.
    if num_terms <= 1 or operand.dtype.itemsize < 4:
        return equation
    ours = [axis for axis, size in enumerate(operand.shape) if size == count and axis not in axes]
    is_stored = num_terms <= _MAX_STORED_TERMS or operand.ndim > 2
    if ours and is_stored and operand.size <= _MAX_STORED_ENTRIES:
        return calling(equation, lambda x: _sum_with_last(x, axes, ours[-1]))
    if num_terms <= MAX_UNROLLED_TERMS:
        return calling(equation, lambda x: unrolled_sum(x, axes))
    return equation


@partial(jax.jit, static_argnums=(1, 2))
def _sum_with_last(array: jax.Array, axes: tuple[int, ...], last: int) -> jax.Array:
    """`vmap` moves the particles to the front, where the model's short axes spoil vectorising."""
    kept, leading = [x for x in range(array.ndim) if x not in axes], tuple(range(len(axes)))
    array = jnp.transpose(array, [*axes, *(x for x in kept if x != last), last])
    if math.prod(array.shape[: len(axes)]) <= MAX_UNROLLED_TERMS:
        total = unrolled_sum(array, leading)
    else:
        total = jax.lax.reduce_sum(materialise(array), leading)
    return jnp.moveaxis(total, -1, kept.index(last))


def _channels_last(x: Any, kernel: Any, *, dimension_numbers: Any, **options: Any) -> jax.Array:
    """Inside a loop, any other layout is up to 150 times slower, and every gradient has one."""
    inputs, taps, outputs = dimension_numbers
    last, spatial = len(inputs) - 1, tuple(range(1, len(inputs) - 1))
    images = 0, last, *spatial
    layout = jax.lax.ConvDimensionNumbers(images, (last, last - 1, *range(last - 1)), images)

    @jax.jit
    def convolve(x: jax.Array, kernel: jax.Array) -> jax.Array:
        y = primitives.conv_general_dilated_p.bind(
            jnp.transpose(x, (inputs[0], *inputs[2:], inputs[1])),
            jnp.transpose(kernel, (*taps[2:], taps[1], taps[0])),
            dimension_numbers=layout,
            **options,
        )
        return jnp.transpose(y, np.argsort((outputs[0], *outputs[2:], outputs[1])).tolist())

    return convolve(x, kernel)
