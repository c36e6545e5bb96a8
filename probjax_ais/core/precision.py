"""When float64 can stand in for float32."""

import jax
import numpy as np

from probjax_ais.core.checks import is_tracing
from probjax_ais.core.pytrees import PyTree


class NeedsFloat64(ValueError):
    """Raised by a model that knows float32 to be too coarse for it. `infer` then uses float64."""


def is_narrow() -> bool:
    """Whether JAX is set to float32."""
    return not jax.config.values["jax_enable_x64"]


def can_widen() -> bool:
    """Whether the work is in float32, outside any trace, and on a device that has float64."""
    return is_narrow() and jax.default_backend() in ("cpu", "gpu") and not is_tracing()


def is_wide(tree: PyTree) -> bool:
    """Whether a pytree holds float64."""
    return any(getattr(leaf, "dtype", None) == np.float64 for leaf in jax.tree.leaves(tree))
