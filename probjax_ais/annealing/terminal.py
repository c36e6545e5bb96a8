"""`terminal_chains`: expectations from a chain at the end of each AIS run."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from probjax_ais.annealing.checks import check_ais
from probjax_ais.core.checks import check_count, is_traced
from probjax_ais.core.packing import Code, pack_function
from probjax_ais.core.pytrees import PyTree, pytree_dataclass
from probjax_ais.core.run import run
from probjax_ais.core.status import Status
from probjax_ais.population import particles, weights
from probjax_ais.tempering.kernel import Sampler
from probjax_ais.tempering.state import SamplerState


class TerminalEstimate(NamedTuple):
    """What `terminal_chains` returns. The estimates are NaN if `state.status` is not OK.

    Attributes:
        mean: The estimate, shaped like one value of `fn`.
        standard_error: Its standard error, in which each run counts once.
        state: Where the chains ended, with the runs' weights.
    """

    mean: PyTree
    standard_error: PyTree
    state: SamplerState


def terminal_chains(
    key: jax.Array,
    kernel: Sampler,
    state: SamplerState,
    params: PyTree,
    num_steps: int,
    fn: Callable[[PyTree], PyTree],
    *,
    throw: bool = True,
) -> TerminalEstimate:
    """Estimate the mean of `fn` by going on moving each run at its last temperature.

    Each run gives one value, the average of `fn` over its end and the `num_steps` states that
    follow, and that value gets the run's weight. Chains lower the variance within a mode; they
    do not mend weights that are uneven.

    Args:
        key: A random key, other than that of the run.
        kernel: From `ais`.
        state: The end of a run of that kernel.
        params: The move's.
        num_steps: The length of each chain, in steps of the kernel.
        fn: Maps one particle to an array or pytree.
        throw: Whether to raise on failure.

    Example:
        >>> from probjax_ais import ais, mala
        >>> kernel = ais(lambda x: -x**2 / 2, lambda x: -((x - 2) ** 2) / 2, move=mala())
        >>> key, draw_key, chain_key = jax.random.split(jax.random.key(0), 3)
        >>> state = kernel.init(key, jax.random.normal(draw_key, (1024,)))
        >>> params = kernel.init_params(state, step_size=0.9)
        >>> state, _ = kernel.step(key, state, params, 1.0)
        >>> estimate = terminal_chains(chain_key, kernel, state, params, 50, lambda x: x)
        >>> bool(abs(estimate.mean - 1) < 4 * estimate.standard_error < 0.04)
        True
    """
    if not isinstance(state, SamplerState):
        raise TypeError(f"state must be a result's state, but got a {type(state).__name__}.")
    if not is_traced(state.bookkeeping) and jnp.any(state.bookkeeping.has_resampled):
        raise ValueError("state has been resampled, so its particles are not independent runs.")
    chains = _Chains(check_ais(kernel), pack_function("fn", fn))
    num_steps = check_count("num_steps", num_steps)
    last = run(
        key, chains, _Averages(state, None, jnp.int32(0)), params, num_steps, throw=throw
    ).state
    return _summarize(last)


class _Averages(NamedTuple):
    state: SamplerState
    means: PyTree
    num_states: jax.Array


@pytree_dataclass
class _Chains:
    sampler: Sampler
    fn: Code

    def refresh(self, averages: _Averages) -> _Averages:
        # A run that has failed stays failed.
        state = self.sampler.refresh(averages.state)._replace(status=averages.state.status)
        return _Averages(state, self._observe(state), jnp.int32(1))

    def step(self, key: jax.Array, averages: _Averages, params: PyTree) -> tuple[_Averages, None]:
        state, _ = self.sampler.step(key, averages.state, params, averages.state.temperature)
        size = averages.num_states + 1
        means = jax.tree.map(lambda m, x: m + (x - m) / size, averages.means, self._observe(state))
        return _Averages(state, means, size), None

    def status(self, averages: _Averages) -> jax.Array:
        return averages.state.status

    def finalize(self, averages: _Averages) -> _Averages:
        return averages._replace(state=self.sampler.finalize(averages.state))

    def _observe(self, state: SamplerState) -> PyTree:
        live = weights.without_zeros(state.particles, state.log_weights)
        values = particles.map_particles(self.fn, live, self.sampler.mutation.batch_size)
        return jax.tree.map(lambda x: x.astype(jnp.result_type(x, jnp.float32, 1.0)), values)


@jax.jit
def _summarize(averages: _Averages) -> TerminalEstimate:
    state, relative = averages.state, weights.relative(averages.state.log_weights)
    is_sound = (state.status == Status.OK) & ~state.bookkeeping.has_resampled
    mean = weights.average(averages.means, relative)
    squares = jax.tree.map(lambda x, m: jnp.abs(x - m[None]) ** 2, averages.means, mean)
    # One less than the effective number of runs, so that a single heavy run gives no bar.
    degrees = len(relative) * weights.ess(state.log_weights) - 1
    stderr = jax.tree.map(lambda v: jnp.sqrt(v / degrees), weights.average(squares, relative**2))
    mean, stderr = jax.tree.map(lambda x: jnp.where(is_sound, x, jnp.nan), (mean, stderr))
    return TerminalEstimate(mean, stderr, state)
