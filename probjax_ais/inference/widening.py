"""Carrying on in float64, where float32 is too coarse for a model."""

import dataclasses
import os
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from probjax_ais.core.packing import Code
from probjax_ais.core.precision import can_widen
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


def widened(solve: Callable[[], Inference]) -> Inference:
    """Call `solve` in float64. JAX would narrow its arrays again, so they come as NumPy's."""
    with jax.enable_x64():
        result = solve()
        traits = result.traits._replace(was_widened=np.ones(np.shape(result.status), bool))
        return jax.device_get(dataclasses.replace(result, traits=traits))


def widened_if_possible(solve: Callable[[], Inference]) -> Inference | None:
    """Like `widened`, but None for a model that insists on float32."""
    try:
        return widened(solve)
    except (TypeError, ValueError, jax.errors.JaxRuntimeError):
        return None


def retried(narrow: Inference, solve: Callable[[], Inference]) -> Inference:
    """Return a result from float32, or that of `solve` if rounding may be why it failed."""
    if not can_widen() or int(narrow.status) not in _MAY_BE_ROUNDING:
        return narrow
    if (wide := widened_if_possible(solve)) is None:
        return narrow
    total = wide.num_evaluations + np.asarray(narrow.num_evaluations)
    if wide.status == narrow.status:
        return dataclasses.replace(narrow, num_evaluations=jnp.asarray(np.float32(total)))
    return dataclasses.replace(wide, num_evaluations=total)


def wide_folder(path: Any) -> Any:
    """Return where the work in float64 is saved, given where that in float32 is, if anywhere."""
    return path and os.path.join(path, "float64")


def draw_wide(sample: Code, key: jax.Array) -> Any:
    """Call a sampler, which may insist on float32."""
    return jax.tree.map(
        lambda x: x.astype(float) if is_real(x) else x, jax.tree.map(jnp.asarray, sample(key))
    )
