"""One round of AIS on a schedule of any length up to a cap."""

import jax
import jax.numpy as jnp
from jax.tree_util import Partial

from probjax_ais.core.pytrees import PyTree
from probjax_ais.core.run import run
from probjax_ais.tempering.kernel import Sampler
from probjax_ais.tempering.scheduled import Scheduled
from probjax_ais.tempering.state import SamplerState


def anneal(
    key: jax.Array,
    sampler: Sampler,
    draws: PyTree,
    params: PyTree,
    temperatures: jax.Array,
    num_steps: jax.Array,
) -> tuple[SamplerState, jax.Array]:
    """Take the first `num_steps` temperatures; return the end, and each step's divergence."""
    kernel = Scheduled(sampler, Partial(_row, temperatures, params), num_steps)
    first = jnp.int32(0), sampler.refresh(sampler.init(key, draws))
    result = run(key, kernel, first, None, len(temperatures), collect="divergence")
    return sampler.finalize(result.state[1]), result.trace["divergence"]


def _row(temperatures: jax.Array, params: PyTree, step: jax.Array) -> tuple[jax.Array, PyTree]:
    return temperatures[step - 1], params
