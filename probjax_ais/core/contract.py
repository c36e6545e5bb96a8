"""What `run` asks of kernels and adaptors."""

from collections.abc import Callable
from typing import Any, Protocol

import jax

from probjax_ais.core.packing import pack_function
from probjax_ais.core.pytrees import PyTree, pytree_dataclass


def _no_state(state: PyTree, params: PyTree) -> None:
    return None


def _no_update(
    adaptor_state: PyTree, state: PyTree, params: PyTree, info: PyTree
) -> tuple[PyTree, PyTree]:
    return adaptor_state, params


def _last_params(adaptor_state: PyTree, params: PyTree) -> PyTree:
    return params


@pytree_dataclass
class Adaptor:
    """Three pure functions that tune a kernel's params. Those left out change nothing.

    Attributes:
        init: `(state, params) -> adaptor_state`, called before the first step.
        update: `(adaptor_state, state, params, info) -> (adaptor_state, params)`, called
            after each step. Shapes and dtypes must stay the same.
        finalize: `(adaptor_state, params) -> params`, called after the last step.

    Example:
        >>> def halve(adaptor_state, state, params, info):
        ...     return adaptor_state, params / 2
        >>> Adaptor(update=halve).update(None, None, 3.0, None)
        (None, 1.5)
    """

    init: Callable[[PyTree, PyTree], PyTree] = _no_state
    update: Callable[[PyTree, PyTree, PyTree, PyTree], tuple[PyTree, PyTree]] = _no_update
    finalize: Callable[[PyTree, PyTree], PyTree] = _last_params

    def __post_init__(self) -> None:
        for name in ("init", "update", "finalize"):
            object.__setattr__(self, name, pack_function(name, getattr(self, name)))


def as_adaptor(adaptor: Any) -> Adaptor:
    """Return an `Adaptor`, given one, any object with its three methods, or None."""
    if adaptor is None or isinstance(adaptor, Adaptor):
        return adaptor or Adaptor()
    if not all(hasattr(adaptor, name) for name in ("init", "update", "finalize")):
        raise TypeError(
            "adaptor must have init, update and finalize, as the result of "
            f"kernel.default_adaptation() does, but got {adaptor!r}."
        )
    return Adaptor(adaptor.init, adaptor.update, adaptor.finalize)


class Kernel(Protocol):
    """An algorithm that `run` can drive. State, params and info are immutable pytrees.

    `run` also uses these methods of a kernel that has them:

    - `check_args(*args)`: raise if the per-step arguments, all rows at once, are unusable.
    - `refresh(state) -> state`: recompute caches, once before the first step.
    - `status(state) -> Status`: anything but `Status.OK` stops the run.
    - `is_done(state) -> bool | None`: true stops the run; None if there is no end to reach.
    - `finalize(state) -> state`: make last checks and drop caches, once after the last step.
    - `judge(state) -> Status`: what the last state's estimate deserves. It fails the result, and
      leaves the state as it is.
    - `probe(state, params) -> array`: the model's densities at some of the state, by which a
      checkpoint of another problem is recognised.
    - `explain(state) -> str`: details of a failure, for the error message.
    """

    def init(self, key: jax.Array, *args: Any, **kwargs: Any) -> PyTree:
        """Return the first state."""

    def init_params(self, state: PyTree, /, **overrides: Any) -> PyTree:
        """Return params that suit `state`, with some fields overridden."""

    def step(
        self, key: jax.Array, state: PyTree, params: PyTree, *args: Any
    ) -> tuple[PyTree, PyTree]:
        """Return the next state and info about the step. Must be pure."""

    def default_adaptation(self) -> Adaptor:
        """Return the adaptor that suits this kernel."""
