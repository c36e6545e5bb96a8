"""Adaptors made of other adaptors."""

from jax.tree_util import Partial

from probjax_ais.core.contract import Adaptor, as_adaptor
from probjax_ais.core.pytrees import PyTree


def compose_adaptors(*adaptors: Adaptor) -> Adaptor:
    """Apply adaptors in order, each to the params that the one before returned.

    The adaptor state is the tuple of their states.

    Example:
        >>> from probjax_ais import acceptance_rate_adaptor, particle_adaptor
        >>> adaptor = compose_adaptors(particle_adaptor(), acceptance_rate_adaptor(0.8))
        >>> isinstance(adaptor, Adaptor)
        True
    """
    for adaptor in adaptors:
        if not hasattr(adaptor, "update"):
            raise TypeError(f"Each argument must be one adaptor, but got {adaptor!r}.")
    adaptors = tuple(map(as_adaptor, adaptors))
    return Adaptor(*(Partial(method, adaptors) for method in (_init, _update, _finalize)))


def _init(adaptors: tuple[Adaptor, ...], state: PyTree, params: PyTree) -> tuple[PyTree, ...]:
    return tuple(adaptor.init(state, params) for adaptor in adaptors)


def _update(
    adaptors: tuple[Adaptor, ...], states: PyTree, state: PyTree, params: PyTree, info: PyTree
) -> tuple[PyTree, PyTree]:
    new_states = []
    for adaptor, adaptor_state in zip(adaptors, states, strict=True):
        new_state, params = adaptor.update(adaptor_state, state, params, info)
        new_states.append(new_state)
    return tuple(new_states), params


def _finalize(adaptors: tuple[Adaptor, ...], states: PyTree, params: PyTree) -> PyTree:
    for adaptor, adaptor_state in zip(adaptors, states, strict=True):
        params = adaptor.finalize(adaptor_state, params)
    return params
