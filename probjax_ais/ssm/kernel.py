"""`particle_filter`: the kernel that takes in one observation in each step."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from probjax_ais.core import placement
from probjax_ais.core.checks import check_count, check_fraction, check_key, check_narrowing
from probjax_ais.core.compilation import compiled
from probjax_ais.core.contract import Adaptor
from probjax_ais.core.derivatives import refuse_derivatives
from probjax_ais.core.packing import Code, pack_function
from probjax_ais.core.placement import Placement
from probjax_ais.core.pytrees import PyTree, pytree_dataclass, replace_params
from probjax_ais.core.status import Status, blame, first_failure
from probjax_ais.population.resampling import Scheme, systematic
from probjax_ais.population.selection import Selection
from probjax_ais.ssm.model import Model, check_model
from probjax_ais.ssm.series import Series, as_arrays, check_series
from probjax_ais.ssm.state import FilterInfo, FilterState
from probjax_ais.ssm.step import Guided, Twisted, first_state, probe_model, take_step
from probjax_ais.ssm.twist import Twist


@pytree_dataclass
class ParticleFilter:
    """See `particle_filter`, and `Kernel` for the methods. Its params are `theta`."""

    model: Model
    proposal: Code | None
    lookahead: Code | None
    selection: Selection

    def init(
        self, key: jax.Array, theta: PyTree, num_particles: int, *, mesh: Mesh | None = None
    ) -> FilterState:
        """Draw the first state. The devices of a `mesh` share the population."""
        size = check_count("num_particles", num_particles)
        check_narrowing("theta", theta)
        place = placement.choose(mesh, size)
        return self._init(placement.spread(place, check_key(key)), place, size, as_arrays(theta))

    def init_params(self, state: FilterState, /, **overrides: Any) -> PyTree:
        """Return the `theta` that the state began with, with some entries overridden."""
        return replace_params(state.bookkeeping.theta, **overrides)

    def default_adaptation(self) -> Adaptor:
        """Return an adaptor that changes nothing."""
        return Adaptor()

    def step(
        self,
        key: jax.Array,
        state: FilterState,
        params: PyTree,
        observation: PyTree,
        inputs: PyTree = None,
        observed: PyTree = None,
        twist: Twist | None = None,
    ) -> tuple[FilterState, FilterInfo]:
        """Take in one observation, with its row of the inputs, of the mask and of `fit_twist`."""
        arguments = (
            self,
            check_key(key),
            state,
            params,
            Series(observation, inputs, observed),
            twist,
        )
        return placement.jit_at(state.bookkeeping.placement, ParticleFilter._step, *arguments)

    def check_args(
        self, observations: PyTree = None, inputs: PyTree = None, observed: PyTree = None, *_: Any
    ) -> None:
        """Refuse NaN that is not masked."""
        check_series(Series(observations, inputs, observed))

    def status(self, state: FilterState) -> jax.Array:
        """Return the state's `Status` code, shape ()."""
        return state.status

    def judge(self, state: FilterState) -> jax.Array:
        """Return `WEIGHTS_COLLAPSED` if the weights ever fell on a few particles."""
        assert state.bookkeeping.genealogy is not None
        last = state.bookkeeping.genealogy.weighed(state.log_weights, 1)
        return first_failure({Status.WEIGHTS_COLLAPSED: last.has_collapsed})

    def probe_row(self, state: FilterState, params: PyTree, *row: PyTree) -> jax.Array:
        """Return what the model does with one row, by which a checkpoint knows it."""
        return probe_model(self.model, params, Series(*(*row, None, None)[:3]))

    def explain(self, state: FilterState) -> str:
        """Name the time at which the filter failed."""
        details = blame(state.status, state.bookkeeping.offender)
        return f"It happened at row {failed_at(state)} of the observations. {details}"

    @compiled
    def _step(
        self, key: jax.Array, state: FilterState, theta: PyTree, row: Series, twist: Twist | None
    ) -> tuple[FilterState, FilterInfo]:
        if twist is not None and (self.proposal or self.lookahead):
            raise ValueError("A twist takes the place of proposal and lookahead. Give only one.")
        state, theta = refuse_derivatives((state, theta))
        proposer = Guided(self.proposal, self.lookahead) if twist is None else Twisted(twist)
        row = jax.tree.map(jnp.asarray, row)
        return take_step(key, state, self.model, theta, row, proposer, self.selection)

    @partial(compiled, static_argnums=3)
    def _init(
        self, key: jax.Array, place: Placement | None, size: int, theta: PyTree
    ) -> FilterState:
        start = partial(first_state, num_particles=size, has_genealogy=True)
        return placement.call_at(place, start, key, self.model, theta)


def failed_at(state: FilterState) -> jax.Array:
    """Return the row at which a filter stopped, or else that at which its weights collapsed."""
    genealogy = state.bookkeeping.genealogy
    assert genealogy is not None
    collapsed = jnp.where(genealogy.has_collapsed, state.bookkeeping.sound_until, state.time - 1)
    stopped = state.time - (state.status == Status.ZERO_WEIGHTS)
    return jnp.where(state.status == Status.OK, collapsed, stopped)


def particle_filter(
    model: Model,
    *,
    proposal: Callable[..., Any] | None = None,
    lookahead: Callable[..., jax.Array] | None = None,
    resampling_threshold: float = 0.5,
    resampling: Scheme = systematic,
) -> ParticleFilter:
    """A particle filter, for `run` or for one observation at a time. By default, the bootstrap.

    Its params are `theta`, and a step takes `observation, inputs, observed, twist`, of which the
    last three may be left out. `log_evidence` is the log of an unbiased estimate of the likelihood.

    Args:
        model: The model.
        proposal: Maps `(theta, x, y, u)` to a law to draw from, in place of the transition.
        lookahead: Maps the same to a guess at the log density of y, given the state before.
            That makes it an auxiliary filter. Neither acts at the first time, or if y has gaps.
        resampling_threshold: Resample when the ESS fraction is below this.
        resampling: A scheme from `probjax_ais.resampling`, or a function like them.

    Example:
        >>> from probjax_ais.ssm import Gaussian
        >>> near = lambda theta, x, u: Gaussian(x, theta)
        >>> kernel = particle_filter(Model(lambda theta: Gaussian(0.0, 1.0), near, near))
        >>> state = kernel.init(jax.random.key(0), 1.0, 10_000)
        >>> state, info = kernel.step(jax.random.key(1), state, 1.0, 2.0)
        >>> print(f"{state.log_evidence:.1f}")
        -2.3
    """
    check_fraction("resampling_threshold", resampling_threshold, allow_one=True)
    return ParticleFilter(
        check_model(model),
        None if proposal is None else pack_function("proposal", proposal),
        None if lookahead is None else pack_function("lookahead", lookahead),
        Selection.of(resampling, resampling_threshold),
    )
