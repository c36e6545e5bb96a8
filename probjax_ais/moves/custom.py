"""Moves made from a user's function."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from probjax_ais.core.contract import Adaptor, as_adaptor
from probjax_ais.core.derivatives import refuse_derivatives, refuse_derivatives_in
from probjax_ais.core.explaining import describe
from probjax_ais.core.packing import Code, pack_function
from probjax_ais.core.pytrees import PyTree, pytree_dataclass, replace_params, static
from probjax_ais.densities.density import Density, LogDensity, as_density


def custom_move(
    fn: Callable[..., Any],
    *,
    params: PyTree = None,
    adaptor: Adaptor | None = None,
    any_path: bool = False,
) -> "CustomMove":
    """Make a move from a function that updates one particle and keeps `target` invariant.

    Args:
        fn: `fn(key, position, target) -> position`, or with `params`,
            `fn(key, position, target, params) -> (position, info)`. The position keeps its
            structure and shapes. Samplers average the info over particles and moves.
        params: Tunable values shared by all particles: a dict, named tuple or dataclass.
        adaptor: What `default_adaptation` returns. By default it changes nothing.
        any_path: Declares that `fn` uses only `target(x)`, and not the prior, likelihood or
            temperature. Only then may `infer` anneal from a reference with it.

    Example:
        >>> def reflect(key, x, target):
        ...     accept = jnp.log(jax.random.uniform(key)) < target(-x) - target(x)
        ...     return jnp.where(accept, -x, x)
        >>> chain = custom_move(reflect)(lambda x: -x**2)
        >>> key = jax.random.key(0)
        >>> state, _ = chain.step(key, chain.init(key, 2.0), None)
        >>> float(state.position)
        -2.0
    """
    if adaptor is not None and params is None:
        raise ValueError("adaptor has nothing to tune: give custom_move params too.")
    return CustomMove(pack_function("fn", fn), params, as_adaptor(adaptor), bool(any_path))


class PositionState(NamedTuple):
    """The state of a chain that caches nothing."""

    position: PyTree


@pytree_dataclass
class CustomMove:
    """See `custom_move`."""

    fn: Code
    params: PyTree
    adaptor: Adaptor
    any_path: bool = static()

    def __call__(self, target: LogDensity) -> "CustomChain":
        """Return the kernel of a single chain that targets the log density `target`."""
        return CustomChain(self, pack_function("target", target))


@pytree_dataclass
class CustomChain:
    """One chain of a `custom_move`. See `Kernel` for the methods."""

    move: CustomMove
    target: Code

    def init(self, key: jax.Array, position: PyTree) -> PositionState:
        """Start the chain at `position`."""
        return PositionState(jax.tree.map(jnp.asarray, position))

    def init_params(self, state: PositionState, /, **overrides: Any) -> PyTree:
        """Return the move's params, with some fields overridden."""
        params = replace_params(self.move.params, **overrides)
        return jax.tree.map(lambda leaf: jnp.asarray(leaf, jnp.result_type(leaf)), params)

    def probe(self, state: PositionState, params: PyTree) -> jax.Array:
        """Return the log density at the position."""
        return jnp.sum(self.target(state.position))

    def step(
        self, key: jax.Array, state: PositionState, params: PyTree
    ) -> tuple[PositionState, PyTree]:
        """Apply the user's function once."""
        target = as_density(self.target)
        if not isinstance(target, Density):  # A sampler guards its own.
            refuse_derivatives_in(target, state.position)
        if self.move.params is None:
            output = self.move.fn(key, state.position, target), None
        else:
            output = self.move.fn(key, state.position, target, params)
        if not (isinstance(output, tuple) and len(output) == 2):
            raise TypeError(
                "A custom_move with params must return (position, info), but returned "
                f"{describe(output)}."
            )
        return PositionState(refuse_derivatives(conform(output[0], state.position))), output[1]

    def default_adaptation(self) -> Adaptor:
        """Return the move's adaptor."""
        return self.move.adaptor


def conform(new: PyTree, old: PyTree) -> PyTree:
    """Give a moved position the dtypes of the old one, if nothing but precision differs."""

    def fits(a: jax.Array, b: jax.Array) -> bool:
        truncates = jnp.issubdtype(jnp.result_type(a), jnp.inexact) and not jnp.issubdtype(
            b.dtype, jnp.inexact
        )
        return jnp.shape(a) == b.shape and not truncates

    structure: Any = jax.tree.structure(old)
    if not (structure == jax.tree.structure(new) and jax.tree.all(jax.tree.map(fits, new, old))):
        raise TypeError(
            f"The move must return a position like the one it was given, {describe(old)}, "
            f"but returned {describe(new)}."
        )
    return jax.tree.map(lambda a, b: jnp.asarray(a).astype(b.dtype), new, old)
