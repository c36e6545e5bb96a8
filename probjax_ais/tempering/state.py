"""The state and info of `smc` and `ais`."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from probjax_ais._jax.arrays import (
    xp,
)
from probjax_ais.core import placement
from probjax_ais.core.placement import Placement
from probjax_ais.core.pytrees import PyTree, fields_of, pytree_dataclass
from probjax_ais.core.status import Status
from probjax_ais.densities.batch import Evaluation
from probjax_ais.population import weights
from probjax_ais.population.genealogy import Genealogy, log_evidence_stderr
from probjax_ais.population.particles import count, take
from probjax_ais.tempering import chain_variance


class Cache(NamedTuple):
    """What one kernel knows about the particles. `run` never lets it reach another."""

    evaluation: Evaluation
    anchor: PyTree


class Bookkeeping(NamedTuple):
    """Bookkeeping that steps hand on."""

    evidence_remainder: jax.Array  # What rounding has dropped from the log evidence.
    has_resampled: jax.Array
    idle_steps: jax.Array  # Steps in a row in which the move accepted nothing.
    chain_variances: jax.Array  # See `chain_variance.add_step`.
    offender: PyTree  # The particle to blame for a failure.
    genealogy: Genealogy | None  # None where nobody reads the error bar, as in a pilot.
    placement: Placement | None


class SamplerState(NamedTuple):
    """A weighted population of n particles at one temperature.

    Attributes:
        particles: A pytree whose leaves have shape (n, ...).
        log_weights: Normalised, shape (n,).
        temperature: Shape (), or (num_observations,) for data tempering.
        log_evidence: The estimate of log Z at `temperature` over Z at the first, shape ().
        status: A `Status` code, shape (). After a failure, steps change nothing.
        nan_share: The share of weight that `on_nan="reject"` has set to zero, shape ().
        num_nan_proposals: How many proposals the built-in moves have rejected for a density
            of NaN or +inf, as a float of shape ().
        bookkeeping: Internal bookkeeping.
        cache: Internal; None unless the state comes from `refresh`.
    """

    particles: PyTree
    log_weights: jax.Array
    temperature: jax.Array
    log_evidence: jax.Array
    status: jax.Array
    nan_share: jax.Array
    num_nan_proposals: jax.Array
    bookkeeping: Bookkeeping
    cache: Cache | None

    @property
    def raw_log_weights(self) -> jax.Array:
        """Log weights whose mean weight is the estimate of Z, shape (n,): in `ais`, each run's."""
        size = self.log_weights.shape[-1]
        return (self.log_weights + math.log(size)) + self.log_evidence[..., None]

    @property
    def log_evidence_stderr(self) -> jax.Array:
        """The standard error of `log_evidence`: from the genealogy, once the run has resampled."""
        stderr = jnp.apply_along_axis(weights.log_mean_stderr, -1, self.log_weights)
        from_families = log_evidence_stderr(self.bookkeeping.genealogy, self.log_weights)
        return jnp.where(self.bookkeeping.has_resampled, from_families, stderr)

    @property
    def effective_chain_length(self) -> jax.Array:
        """How many independent states each waste-free chain was worth; otherwise NaN."""
        return chain_variance.effective_length(self.bookkeeping.chain_variances)


def initial_state(particles: PyTree, temperature: Any) -> SamplerState:
    """Return the state of equally weighted draws from the path at `temperature`."""
    particles = jax.tree.map(lambda leaf: xp.asarray(leaf, leaf.dtype), particles)  # Not weak.
    zero = xp.zeros((), float)
    return SamplerState(
        particles=particles,
        log_weights=weights.uniform(count(particles)),
        temperature=xp.asarray(temperature, float),
        log_evidence=zero,
        status=xp.int32(Status.OK),
        nan_share=zero,
        num_nan_proposals=zero,
        bookkeeping=Bookkeeping(
            zero,
            xp.array(False),
            xp.int32(0),
            xp.zeros(2, float),
            take(particles, 0),
            None,
            placement.current(),
        ),
        cache=None,
    )


@pytree_dataclass
class SamplerInfo:
    """What one step did. Read fields, the move's own too, as `info.name` or `info["name"]`.

    Attributes:
        ess: The effective sample size after reweighting, as a fraction of n, shape ().
        resampled: Whether the step resampled, shape ().
        ancestors: Each particle's parent in the previous state, int32 of shape (n,).
        num_moves: How many moves each chain made, as a float of shape ().
        acceptance_rate: The mean over live particles and moves, shape (); NaN without moves.
            For a move that reports none, the share of moves that changed the particle.
        move: The move's own info, averaged likewise.
    """

    ess: jax.Array
    resampled: jax.Array
    ancestors: jax.Array
    num_moves: jax.Array
    acceptance_rate: jax.Array
    move: PyTree

    def __getattr__(self, name: str) -> Any:
        fields = fields_of(self.__dict__.get("move"))
        if name not in fields:
            raise AttributeError(f"Neither the sampler's info nor the move's has {name!r}.")
        return fields[name]

    def __getitem__(self, name: str) -> Any:
        return getattr(self, name)
