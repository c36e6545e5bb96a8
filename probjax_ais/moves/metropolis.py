"""The Metropolis-Hastings step, on any number of chains at once."""

import abc
from typing import Any, NamedTuple

import jax
from jax.typing import ArrayLike

from probjax_ais._jax.arrays import (
    as_float,
    xp,
)
from probjax_ais._jax.control import select
from probjax_ais.densities.batched import BatchedDensity, Points
from probjax_ais.moves.continuous import ContinuousMove
from probjax_ais.population.fusion import materialise
from probjax_ais.population.noise import Noise


class MoveInfo(NamedTuple):
    """What one step of a built-in move did. Each field has shape ().

    Attributes:
        acceptance_rate: The probability with which the proposal was accepted. For a discrete
            move, the share of updates that changed a site.
        nan_rate: How many proposals were rejected for a density of NaN or +inf.
    """

    acceptance_rate: jax.Array
    nan_rate: jax.Array


def is_invalid(rise: jax.Array) -> jax.Array:
    """Whether a change in log density is NaN or +inf."""
    return ~(rise < xp.inf)


def accept(noise: Noise, log_ratio: jax.Array, live: ArrayLike) -> tuple[jax.Array, jax.Array]:
    """Return which live chains accept, by the first row of noise, and with what probability."""
    probability = xp.where(live & ~is_invalid(log_ratio), xp.exp(xp.minimum(log_ratio, 0)), 0)
    return materialise(noise.uniform(probability.dtype) <= probability), probability


class MetropolisMove(ContinuousMove):
    """A proposal for real particles, accepted or rejected."""

    @abc.abstractmethod
    def propose(
        self, noise: Noise, current: Points, prepared: Any, batched: BatchedDensity
    ) -> tuple[Points, jax.Array | float]:
        """Return proposals, and the log ratio of reverse to forward proposal density.

        A proposal may use `d + spare_rows` rows of `noise`.
        """

    def report(self, probability: jax.Array, rise: jax.Array) -> Any:
        """Return the info, given the chance of accepting and the change in log density."""
        return MoveInfo(probability, as_float(is_invalid(rise)))

    def transition(
        self, noise: Noise, current: Points, prepared: Any, batched: BatchedDensity, live: jax.Array
    ) -> tuple[Points, Any]:
        proposed, log_correction = self.propose(noise.skip(1), current, prepared, batched)
        rise = batched.rise(current.evaluation, proposed.evaluation)
        accepted, probability = accept(noise, rise + log_correction, live)
        return select(accepted, proposed, current), self.report(probability, rise)
