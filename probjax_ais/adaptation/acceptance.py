"""Tuning a step size by the acceptance rate."""

import jax
import jax.numpy as jnp
from jax.tree_util import Partial

from probjax_ais.core.checks import check_fraction
from probjax_ais.core.contract import Adaptor
from probjax_ais.core.pytrees import PyTree, get_field, replace_params

_CHAIN_DECAY = 0.6


def acceptance_rate_adaptor(target: float = 0.65, *, parameter: str = "step_size") -> Adaptor:
    """Scale a param by `exp(info.acceptance_rate - target)` after each step.

    A single chain (a state with a `position`) reports the rate of one proposal, which is
    noisy, so there the exponent shrinks by `step**-0.6` and the param settles.

    Args:
        target: The acceptance rate to aim for, between 0 and 1.
        parameter: The field of the params to scale, of any shape. Raising it must lower the
            acceptance rate.

    Example:
        >>> adaptor = acceptance_rate_adaptor(0.5, parameter="scale")
        >>> params, info = {"scale": 2.0}, {"acceptance_rate": 1.0}
        >>> _, params = adaptor.update(adaptor.init(None, params), None, params, info)
        >>> print(f"{params['scale']:.3f}")
        3.297
    """
    check_fraction("target", target)
    return Adaptor(init=_no_steps, update=Partial(_rescale, target, parameter))


def _no_steps(state: PyTree, params: PyTree) -> jax.Array:
    return jnp.int32(0)


def _rescale(
    target: float, parameter: str, steps: jax.Array, state: PyTree, params: PyTree, info: PyTree
) -> tuple[jax.Array, PyTree]:
    value = get_field(params, parameter, "params")
    rate = get_field(info, "acceptance_rate", "info")
    gain = (steps + 1.0) ** -_CHAIN_DECAY if hasattr(state, "position") else 1.0
    # A step that proposed nothing has no rate.
    factor = jnp.where(jnp.isnan(rate), 1, jnp.exp(gain * (rate - target)))
    scaled = jax.tree.map(lambda x: (x * factor).astype(jnp.result_type(x, 1.0)), value)
    return steps + 1, replace_params(params, **{parameter: scaled})
