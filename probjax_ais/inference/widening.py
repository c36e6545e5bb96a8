"""Carrying on in float64, where float32 is too coarse for a model."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from probjax_ais.core.checks import is_tracing
from probjax_ais.core.packing import Code
from probjax_ais.core.pytrees import PyTree
from probjax_ais.core.status import Status
from probjax_ais.inference.result import Inference
from probjax_ais.population.particles import is_real

# Rounding, overflow or underflow can cause each of these in a sound model.
_MAY_BE_ROUNDING = (
    Status.PRECISION_LOST,
    Status.INVALID_DENSITY,
    Status.INVALID_GRADIENT,
    Status.OUTSIDE_SUPPORT,
    Status.ZERO_WEIGHTS,
    Status.STALLED,
    Status.STUCK,
    Status.PRIOR_MISMATCH,
)


def can_widen() -> bool:
    """Whether the work is in float32, outside any trace, and on a device that has float64."""
    has_float64 = jax.default_backend() in ("cpu", "gpu")
    return has_float64 and not jax.config.values["jax_enable_x64"] and not is_tracing()


def is_wide(tree: PyTree) -> bool:
    """Whether a result or a plan holds float64."""
    return any(getattr(leaf, "dtype", None) == np.float64 for leaf in jax.tree.leaves(tree))


def widened(solve: Callable[[], Inference]) -> Inference:
    """Call `solve` in float64. JAX would narrow its arrays again, so they come as NumPy's."""
    with jax.enable_x64():
        result = solve()
        traits = result.traits._replace(was_widened=np.True_)
        return jax.device_get(dataclasses.replace(result, traits=traits))


def retried(narrow: Inference, solve: Callable[[], Inference]) -> Inference:
    """Return a result from float32, or that of `solve` if rounding may be why it failed."""
    if not can_widen() or int(narrow.status) not in _MAY_BE_ROUNDING:
        return narrow
    try:
        wide = widened(solve)
    except (TypeError, ValueError, jax.errors.JaxRuntimeError):  # The model insists on float32.
        return narrow
    total = wide.num_evaluations + np.asarray(narrow.num_evaluations)
    return dataclasses.replace(wide, num_evaluations=total)


def draw_wide(sample: Code, key: jax.Array) -> Any:
    """Call a sampler, which may insist on float32."""
    return jax.tree.map(
        lambda x: x.astype(float) if is_real(x) else x, jax.tree.map(jnp.asarray, sample(key))
    )
