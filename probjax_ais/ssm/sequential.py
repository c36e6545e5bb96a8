"""`smc2`: a population of parameters, each with a filter, that takes data as they come."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from probjax_ais.core.checks import check_count, check_key
from probjax_ais.core.compilation import compiled
from probjax_ais.core.contract import Adaptor
from probjax_ais.core.packing import Code, pack_function
from probjax_ais.core.pytrees import PyTree, pytree_dataclass, static
from probjax_ais.core.status import Status, blame, first_failure, if_estimate, or_else
from probjax_ais.densities.density import LogDensity, scalar
from probjax_ais.population import moments, weights
from probjax_ais.population.genealogy import Genealogy, judge, log_evidence_stderr
from probjax_ais.population.layout import Layout
from probjax_ais.population.noise import Noise, fork
from probjax_ais.population.particles import count, probe_densities, take, where
from probjax_ais.population.resampling import systematic
from probjax_ais.population.reweighting import multiply
from probjax_ais.population.selection import Selected, Selection
from probjax_ais.population.step import Weighed, resample_and_move
from probjax_ais.ssm.model import Model, check_model
from probjax_ais.ssm.passes import plain_step
from probjax_ais.ssm.series import Series, as_arrays, check_series
from probjax_ais.ssm.state import FilterInfo, FilterState
from probjax_ais.ssm.step import first_state, probe_model

_GROWTH = 4
# Of a filter's log-likelihood. With more, the moves stick and larger filters could not take over.
_MAX_VARIANCE = 0.7


class Bookkeeping(NamedTuple):
    """Bookkeeping that steps hand on."""

    filters: tuple[FilterState, ...]  # For each size, with a leading axis of parameters.
    level: jax.Array  # Which of those is in use.
    series: Series  # Room for all the data.
    evidence_remainder: jax.Array
    offender: PyTree
    genealogy: Genealogy | None


class Smc2State(NamedTuple):
    """A weighted population of n parameters, given the observations so far.

    Attributes:
        particles: The parameters, with leaves of shape (n, ...).
        log_weights: Normalised, shape (n,).
        time: How many observations have been taken in, shape ().
        log_evidence: Theirs, shape ().
        status: A `Status` code, shape (). After a failure, steps change nothing.
        nan_share: Always 0: NaN at a particle with weight is a failure.
        bookkeeping: Internal bookkeeping.
    """

    particles: PyTree
    log_weights: jax.Array
    time: jax.Array
    log_evidence: jax.Array
    status: jax.Array
    nan_share: jax.Array
    bookkeeping: Bookkeeping

    @property
    def num_state_particles(self) -> jax.Array:
        """The size of each filter, shape ()."""
        sizes = [x.log_weights.shape[-1] for x in self.bookkeeping.filters]
        return jnp.array(sizes)[self.bookkeeping.level]

    @property
    def log_evidence_stderr(self) -> jax.Array:
        """The standard error of `log_evidence`, from the particles' genealogy."""
        return log_evidence_stderr(self.bookkeeping.genealogy, self.log_weights)


@pytree_dataclass
class Smc2:
    """See `smc2`, and `Kernel` for the methods. It has no params."""

    model: Model
    logprior: Code
    num_mcmc_steps: int
    max_length: int = static()
    sizes: tuple[int, ...] = static()

    def init(
        self,
        key: jax.Array,
        particles: PyTree,
        observation: PyTree,
        inputs: PyTree = None,
        observed: PyTree = None,
    ) -> Smc2State:
        """Start from draws of the prior. One row of the data shows its shapes, and is not used."""
        Layout.of(particles)  # Refuses values that are not real.
        return self._init(
            check_key(key), particles, as_arrays(Series(observation, inputs, observed))
        )

    def init_params(self, state: Smc2State, /) -> None:
        """Return None."""

    def default_adaptation(self) -> Adaptor:
        """Return an adaptor that changes nothing."""
        return Adaptor()

    def step(
        self,
        key: jax.Array,
        state: Smc2State,
        params: None,
        observation: PyTree,
        inputs: PyTree = None,
        observed: PyTree = None,
    ) -> tuple[Smc2State, FilterInfo]:
        """Take in one observation. If the weights have degenerated, resample and move."""
        return self._step(check_key(key), state, Series(observation, inputs, observed))

    def check_args(
        self, observations: PyTree = None, inputs: PyTree = None, observed: PyTree = None
    ) -> None:
        """Refuse NaN that is not masked, and more rows than there is room for."""
        check_series(series := Series(observations, inputs, observed))
        if series.length > self.max_length:
            raise ValueError(
                f"max_length is {self.max_length}, but there are {series.length} rows."
            )

    def status(self, state: Smc2State) -> jax.Array:
        """Return the state's `Status` code, shape ()."""
        return state.status

    def judge(self, state: Smc2State) -> jax.Array:
        """Return the `Status` code that the estimate of log Z deserves, shape ()."""
        return judge(state.bookkeeping.genealogy, state.log_weights)

    def probe_row(self, state: Smc2State, params: None, *row: PyTree) -> jax.Array:
        """Return what the model does with one row, by which a checkpoint knows it."""
        model = probe_model(self.model, take(state.particles, 0), Series(*(*row, None, None)[:3]))
        return jnp.append(model, probe_densities([self.logprior], state.particles))

    def explain(self, state: Smc2State) -> str:
        """Say how far the run came, and name a particle that is to blame."""
        details = blame(state.status, state.bookkeeping.offender)
        return f"It took in {state.time} observations, of max_length={self.max_length}. {details}"

    def _fresh(self, key: jax.Array, thetas: PyTree, size: int) -> FilterState:
        start = partial(first_state, num_particles=size, has_genealogy=False)
        return jax.vmap(start, (0, None, 0))(
            Noise.of(key, count(thetas)).keys(0), self.model, thetas
        )

    def _advanced(
        self, key: jax.Array, filters: FilterState, series: Series, start: Any, end: Any
    ) -> FilterState:
        keys = Noise.of(key, len(filters.time)).keys(1)

        def step(time: jax.Array, filters: FilterState) -> FilterState:
            row = take(series, time)
            return jax.vmap(
                lambda key, x: plain_step(key, x, self.model, x.bookkeeping.theta, row, None)[0]
            )(keys, filters)

        return jax.lax.fori_loop(start, end, step, filters)

    def _replayed(self, key: jax.Array, thetas: PyTree, state: Smc2State, size: int) -> FilterState:
        return self._advanced(
            key, self._fresh(key, thetas, size), state.bookkeeping.series, 0, state.time
        )

    @compiled
    def _init(self, key: jax.Array, particles: PyTree, row: Series) -> Smc2State:
        size, zero = count(particles), jnp.zeros((), float)
        filters = tuple(self._fresh(fork(key, -2), particles, n) for n in self.sizes)
        series = jax.tree.map(lambda x: jnp.zeros((self.max_length, *x.shape), x.dtype), row)
        bookkeeping = Bookkeeping(
            filters, jnp.int32(0), series, zero, take(particles, 0), Genealogy.start(size)
        )
        ok = jnp.int32(Status.OK)
        return Smc2State(
            particles, weights.uniform(size), jnp.int32(0), zero, ok, zero, bookkeeping
        )

    @compiled
    def _step(self, key: jax.Array, old: Smc2State, row: Series) -> tuple[Smc2State, FilterInfo]:
        key = fork(key, old.time)
        series = jax.tree.map(lambda rows, x: rows.at[old.time].set(x), old.bookkeeping.series, row)
        state = old._replace(time=old.time + 1, bookkeeping=old.bookkeeping._replace(series=series))

        def observe(level: int) -> tuple[Smc2State, jax.Array]:
            filters = state.bookkeeping.filters[level]
            new = self._advanced(fork(key, 0), filters, series, old.time, state.time)
            return _exchanged(state, level, level, new)

        def move(weighed: Smc2State, selected: Selected) -> tuple[Smc2State, None]:
            branches = [
                partial(self._moved, fork(key, 1), x, selected.parents)
                for x in range(len(self.sizes))
            ]
            index = jnp.where(selected.resampled, weighed.bookkeeping.level + 1, 0)
            return jax.lax.switch(index, [lambda x: x, *branches], weighed), None

        new, ess = jax.lax.switch(
            old.bookkeeping.level, [partial(observe, x) for x in range(len(self.sizes))]
        )
        is_full = first_failure({Status.STEP_CAP: old.time >= self.max_length})
        new = new._replace(status=or_else(is_full, new.status))
        weighed = Weighed(new, ess, lambda: new.bookkeeping.offender)
        selection, is_running = Selection.of(systematic, 0.5), old.status == Status.OK
        stepped = resample_and_move(key, old, weighed, selection, move, is_running=is_running)
        return stepped.state, FilterInfo(stepped.ess, stepped.resampled, stepped.ancestors)

    def _moved(self, key: jax.Array, level: int, parents: Any, state: Smc2State) -> Smc2State:
        """Make steps of PMMH. The first keeps the parameters, and so measures the noise."""
        filters, size = take(state.bookkeeping.filters[level], parents), self.sizes[level]
        layout, logprior = Layout.of(state.particles), jax.vmap(scalar("logprior", self.logprior))
        columns, ones = layout.to_columns(filters.bookkeeping.theta), jnp.ones(len(parents))
        root = jnp.linalg.cholesky(moments.covariance(columns, ones, jnp.ones(())))
        step_size = min(2.38 / layout.size**0.5, 1.5)

        def attempt(index: jax.Array, carry: tuple[FilterState, jax.Array]) -> Any:
            (old, variance), noise = carry, Noise.of(fork(key, index), len(parents))
            kicks = (
                (index > 0)
                * step_size
                * jnp.matmul(
                    root, noise.fork(2).normal(layout.size, layout.dtype), precision="highest"
                )
            )
            thetas = layout.from_columns(layout.to_columns(old.bookkeeping.theta) + kicks)
            gains = logprior(thetas) - logprior(old.bookkeeping.theta)
            thetas = where(gains > -jnp.inf, thetas, old.bookkeeping.theta)
            new = self._replayed(fork(key, index), thetas, state, size)
            gains += _estimates(new) - old.log_evidence
            spread = jnp.var(jnp.clip(jnp.nan_to_num(gains), -10, 10)) / 2
            accepts = jnp.log(noise.fork(3).uniform(gains.dtype)) < gains
            return where(accepts, new, old), jnp.where(index == 0, spread, variance)

        start = filters, jnp.zeros((), float)
        filters, variance = jax.lax.fori_loop(0, self.num_mcmc_steps + 1, attempt, start)
        state = _with_filters(state._replace(particles=filters.bookkeeping.theta), level, filters)
        if level + 1 == len(self.sizes):
            return state

        def enlarged() -> Smc2State:
            new = self._replayed(fork(key, -2), state.particles, state, self.sizes[level + 1])
            return _exchanged(state, level, level + 1, new)[0]

        return jax.lax.cond(variance > _MAX_VARIANCE, enlarged, lambda: state)


def _estimates(filters: FilterState) -> jax.Array:
    return if_estimate(filters.status, filters.log_evidence)


def _with_filters(state: Smc2State, level: int, new: FilterState) -> Smc2State:
    filters = tuple(new if i == level else x for i, x in enumerate(state.bookkeeping.filters))
    return state._replace(
        bookkeeping=state.bookkeeping._replace(filters=filters, level=jnp.int32(level))
    )


def _exchanged(
    state: Smc2State, old: int, level: int, new: FilterState
) -> tuple[Smc2State, jax.Array]:
    """Put new filters in place of the old, and weigh by the ratio of their estimates."""
    factors = _estimates(new) - state.bookkeeping.filters[old].log_evidence
    product = multiply(state.log_weights, factors, state.nan_share, False)
    failures = {Status.INVALID_DENSITY: product.is_invalid, Status.ZERO_WEIGHTS: product.is_zero}
    state = _with_filters(product.onto(state), level, new)
    bookkeeping = state.bookkeeping._replace(
        offender=take(state.particles, jnp.argmax(product.offends))
    )
    return state._replace(status=first_failure(failures), bookkeeping=bookkeeping), product.ess


def smc2(
    model: Model,
    logprior: LogDensity,
    max_length: int,
    *,
    num_state_particles: int = 64,
    max_state_particles: int = 1024,
    num_mcmc_steps: int = 4,
) -> Smc2:
    """SMC over real parameters, each with a bootstrap filter. A step takes in one observation.

    Start with `init(key, draws_of_the_prior, one_observation)`. A step takes `observation, inputs,
    observed`. Collect `"log_evidence"` for the evidence after each.

    Args:
        model: The model.
        logprior: Maps `theta` to a number.
        max_length: The most observations that will come, since moves filter them all again.
        num_state_particles: Of each filter at first. It grows fourfold when they get too noisy.
        max_state_particles: How far it may grow. Memory for that many is held from the start.
        num_mcmc_steps: Of PMMH, after each resampling.
    """
    sizes = [check_count("num_state_particles", num_state_particles, minimum=2)]
    while _GROWTH * sizes[-1] <= check_count("max_state_particles", max_state_particles):
        sizes.append(_GROWTH * sizes[-1])
    counts = check_count("num_mcmc_steps", num_mcmc_steps), check_count("max_length", max_length)
    return Smc2(check_model(model), pack_function("logprior", logprior), *counts, tuple(sizes))
