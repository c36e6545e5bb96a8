"""AIS for every candidate: pilots that settle the temperatures, then a fresh round."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.tree_util import Partial
from jax.typing import ArrayLike

from probjax_ais._jax.control import select
from probjax_ais._jax.vmap_axis import anywhere_in_batch
from probjax_ais.annealing.pilot import anneal
from probjax_ais.core.packing import Code
from probjax_ais.core.pytrees import PyTree, pytree_dataclass, static
from probjax_ais.core.status import Status, first_failure, or_else, unless_zero
from probjax_ais.densities.density import nan_as_zero, scalar
from probjax_ais.moves.ensemble import PopulationMove
from probjax_ais.population import weights
from probjax_ais.population.noise import fork, split
from probjax_ais.population.particles import count, draw_many, take
from probjax_ais.tempering.kernel import Sampler
from probjax_ais.tempering.samplers import ais
from probjax_ais.tempering.schedule import Schedule

_FIRST_STEPS = 8
# The final round's length is predicted from a pilot at most this many times too short.
_MAX_EXTRAPOLATION, _MARGIN = 2.0, 1.2


class Runs(NamedTuple):
    """One round for c candidates, of n runs each.

    Attributes:
        log_weights: Not normalised, and without the class sizes, shape (c, n).
        statuses: The first failure of a pilot or of this round, shape (c,). Zero weights are none.
        num_steps: The number of temperatures, shape ().
    """

    log_weights: jax.Array
    statuses: jax.Array
    num_steps: jax.Array


@pytree_dataclass
class Candidates:
    """The candidates, their energy and base, and the settings of their runs."""

    energy: Code
    sample_base: Code
    candidates: PyTree
    move: PopulationMove
    params: PyTree
    target_ess: ArrayLike
    num_runs: int = static()
    max_steps: int = static()
    num_mcmc_steps: int = static()
    batch_size: int | None = static()
    shares_noise: bool = static()
    reject_nan: bool = static()

    def play(self, key: jax.Array, is_empty: jax.Array) -> Runs:
        """Lengthen pilots until one shows what keeps `target_ess`; return the round after it.

        The final round is the loop's last turn, so that the sampler is compiled once.
        """
        params = self._first_params(key) if self.params is None else self.params

        def turn(carry: tuple[Any, ...]) -> tuple[Any, ...]:
            index, num_left, num_steps, schedule, old = carry
            # Under vmap, an input that has finished must not keep the others waiting.
            num_steps = num_steps * (num_left > 0)
            temperatures = schedule.divide(num_steps)
            new, divergences = self._send(fork(key, index), params, temperatures, num_steps)
            new = new._replace(statuses=or_else(old.statuses, new.statuses))
            counts = (
                ~is_empty & (new.statuses == Status.OK) & weights.is_live(new.log_weights).any(1)
            )
            longer, is_last = self._next_length(num_steps, new.log_weights, counts)
            is_last |= num_left < 2
            schedule = schedule.measured(
                temperatures, jnp.where(counts[:, None], divergences, jnp.nan)
            )
            return index + 1, num_left - is_last, longer, schedule, select(num_left > 0, new, old)

        size, steps = len(is_empty), jnp.int32(min(_FIRST_STEPS, self.max_steps))
        nothing = Runs(jnp.zeros((size, self.num_runs)), jnp.zeros(size, jnp.int32), steps)
        first = jnp.int32(0), jnp.int32(2), steps, Schedule.guess(self.max_steps), nothing
        return jax.lax.while_loop(lambda carry: anywhere_in_batch(carry[1] > 0), turn, first)[-1]

    def _next_length(
        self, num_steps: jax.Array, log_weights: jax.Array, counts: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """Return the next round's number of steps, and whether it is the final round."""
        # The negative log of the ESS, like the variance of the log weights, falls as 1 / steps.
        loss = -jnp.log(jnp.min(jax.vmap(weights.ess)(log_weights), where=counts, initial=1))
        variances = jnp.var(log_weights, axis=1, where=weights.is_live(log_weights))
        variance = jnp.max(variances, where=counts, initial=0)
        wanted = -jnp.log(self.target_ess)
        is_near = loss <= _MAX_EXTRAPOLATION * wanted
        growth = jnp.where(
            is_near,
            jnp.maximum(_MARGIN * loss / wanted, 1),
            jnp.clip(variance / (2 * wanted), 1.5, 4),
        )
        longer = jnp.minimum(jnp.ceil(growth * num_steps), self.max_steps).astype(jnp.int32)
        # A pilot as long as the cap would cost as much as the round, and change little.
        return longer, is_near | (longer == self.max_steps)

    def _send(
        self, key: jax.Array, params: PyTree, temperatures: jax.Array, num_steps: jax.Array
    ) -> tuple[Runs, jax.Array]:
        def solve(index: jax.Array, candidate: PyTree) -> tuple[Runs, jax.Array]:
            draw_key, run_key = split(key if self.shares_noise else fork(key, index))
            sampler, draws = self._set_up(draw_key, candidate)
            state, divergences = anneal(run_key, sampler, draws, params, temperatures, num_steps)
            status = unless_zero(state.status)
            status = or_else(
                status, first_failure({Status.INVALID_DENSITY: state.num_nan_proposals > 0})
            )
            return Runs(state.raw_log_weights, status, num_steps), divergences

        runs, divergences = jax.vmap(solve)(jnp.arange(count(self.candidates)), self.candidates)
        return runs._replace(num_steps=num_steps), divergences

    def _set_up(self, key: jax.Array, candidate: PyTree) -> tuple[Sampler, PyTree]:
        sampler = ais(
            _flat,
            Partial(_log_weight, self.energy, self.reject_nan, candidate),
            move=self.move,  # type: ignore[arg-type]
            num_mcmc_steps=self.num_mcmc_steps,
            batch_size=self.batch_size,
        )
        return sampler, draw_many(lambda key: self.sample_base(key, candidate), key, self.num_runs)

    def _first_params(self, key: jax.Array) -> PyTree:
        """Take the scales from draws of the first class that no round uses."""
        sampler, draws = self._set_up(fork(key, 2**31 - 1), take(self.candidates, 0))
        return sampler.init_params(sampler.init(key, draws), **self.move.rough_overrides(draws))


def _flat(position: PyTree) -> float:
    return 0.0


def _log_weight(energy: Code, reject_nan: bool, candidate: PyTree, position: PyTree) -> jax.Array:
    value = -scalar("energy", lambda x: energy(x, candidate))(position)
    return nan_as_zero(value) if reject_nan else value
