"""Differentiable AIS: leapfrog steps that are never rejected, with weights that allow for it."""

import dataclasses
import math
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp

from probjax_ais.core.checks import check_count, check_key
from probjax_ais.core.compilation import compiled
from probjax_ais.core.packing import Code, Packed, pack, pack_function
from probjax_ais.core.pytrees import PyTree
from probjax_ais.densities.batch import Batch, Columns, Evaluation, Term
from probjax_ais.densities.batched import BatchedDensity, Points
from probjax_ais.densities.density import Density, LogDensity, scalar
from probjax_ais.densities.unconstrained import Law, supports_of_leaves
from probjax_ais.gradients.annealing import Annealing
from probjax_ais.moves.hamiltonian import Leapfrog
from probjax_ais.moves.params import Metric
from probjax_ais.population.fusion import materialise, sum_rows
from probjax_ais.population.layout import Layout
from probjax_ais.population.noise import Noise


class WeightedDraws(NamedTuple):
    """The ends of n independent runs, which `expectation` and `tail_diagnostics` take.

    Attributes:
        particles: A pytree whose leaves have shape (n, ...).
        log_weights: Shape (n,), not normalised: the mean of their exponentials estimates Z.
    """

    particles: PyTree
    log_weights: jax.Array


def evidence_lower_bound(
    key: jax.Array,
    logtarget: LogDensity,
    annealing: Annealing,
    *,
    num_particles: int = 32,
    support: PyTree = None,
) -> jax.Array:
    """Return a mean log weight, shape (), whose expectation is at most log Z.

    Its gradient, in `annealing` and in anything that `logtarget` depends on, is unbiased for
    that of the expectation, provided that the target's own gradient is continuous. At a kink,
    as from `abs` or a ReLU, it is not, and can be far off. The arguments are those of
    `annealed_draws`.

    Example:
        >>> bound = partial(evidence_lower_bound, jax.random.key(0), lambda x: -2 * (x - 3) ** 2)
        >>> bool(jax.grad(bound)(Annealing.start(0.0, 4)).mean > 0)
        True
    """
    draws = annealed_draws(key, logtarget, annealing, num_particles=num_particles, support=support)
    return jnp.mean(draws.log_weights)


def annealed_draws(
    key: jax.Array,
    logtarget: LogDensity,
    annealing: Annealing,
    *,
    num_particles: int = 1024,
    support: PyTree = None,
) -> WeightedDraws:
    """Anneal from a Gaussian base by one leapfrog step at each temperature. Differentiable.

    Args:
        key: A random key.
        logtarget: Maps one real particle to a number. Z is the integral of its exponential, so
            for an evidence pass the sum of a normalised log prior and the log-likelihood.
        annealing: From `Annealing.start` or `tune_annealing`.
        num_particles: The number of independent runs.
        support: As for `infer`, but not periodic. Bounds must be declared, since no step is
            rejected: a run that ends outside the support, or diverges, has a weight of zero.
    """
    key = check_key(key)
    if not isinstance(annealing, Annealing):
        raise TypeError(f"annealing must come from Annealing.start, but got {annealing!r}.")
    count = check_count("num_particles", num_particles)
    return _anneal(key, pack_function("logtarget", logtarget), annealing, Packed.of(support), count)


@dataclasses.dataclass(frozen=True, eq=False)
class _Tempered(Density):
    """The geometric path from a diagonal Gaussian, whose `mean` and `scale` have shape (d, 1)."""

    mean: jax.Array
    scale: jax.Array
    logtarget: Term
    temperature: jax.Array

    @property
    def coefficients(self) -> tuple[jax.Array, jax.Array]:
        return 1 - self.temperature, self.temperature

    @property
    def terms(self) -> tuple[Term, ...]:
        raise NotImplementedError("Only whole matrices are evaluated.")

    def evaluate(self, batch: Batch) -> Evaluation:
        assert isinstance(batch, Columns)
        standard = (batch.matrix - self.mean) / self.scale
        constant = jnp.sum(jnp.log(self.scale)) + len(standard) * math.log(2 * math.pi) / 2
        base = Evaluation((-sum_rows(standard**2) / 2 - constant,), (-standard / self.scale,))
        return base.join(batch.evaluate(self.logtarget))


@partial(compiled, static_argnums=4)
def _anneal(
    key: jax.Array, logtarget: Code, annealing: Annealing, support: Code, num_particles: int
) -> WeightedDraws:
    law = _in_free_coordinates(logtarget, support.unpack(), annealing.mean)
    layout = Layout.of_one(annealing.mean)
    mean, scale = layout.to_column(annealing.mean), jnp.exp(layout.to_column(annealing.log_scale))
    noise, kept = Noise.of(key, num_particles), jax.nn.sigmoid(annealing.persistence)
    renewed = jnp.sqrt(jax.nn.sigmoid(-annealing.persistence) * (1 + kept))

    def batched_at(temperature: jax.Array) -> BatchedDensity:
        return BatchedDensity(_Tempered(mean, scale, law, temperature), layout, True, None)

    def normals(turn: int | jax.Array) -> jax.Array:
        return materialise(noise.for_turn(turn, layout.size).normal(layout.size, layout.dtype))

    @jax.checkpoint  # The backward pass then keeps positions, and not the model's intermediates.
    def step(carry: tuple[Points, jax.Array, jax.Array], inputs: PyTree) -> PyTree:
        (points, momenta, gain), (turn, temperature, step_size) = carry, inputs
        leapfrog = Leapfrog(Metric(step_size * scale[:, 0]), batched_at(temperature), 1.0)
        trajectory = leapfrog.integrate(kept * momenta + renewed * normals(turn), points, 1)
        points, kinetic_fall = leapfrog.finish(trajectory)
        return (points, leapfrog.last_momenta(trajectory, points), gain + kinetic_fall), None

    first = batched_at(jnp.zeros(())).visit(mean + scale * normals(0))
    carry = first, normals(1), jnp.zeros(num_particles, layout.dtype)
    turns = 2 + jnp.arange(len(annealing.log_step_sizes))
    (last, _, gain), _ = jax.lax.scan(
        step, carry, (turns, annealing.temperatures, annealing.step_sizes)
    )
    log_weights = last.evaluation.values[1] - first.evaluation.values[0] + gain
    has_diverged = ~jnp.isfinite(gain + sum_rows(last.columns))
    particles = jax.vmap(lambda free: law.constrain(free)[0])(layout.from_columns(last.columns))
    return WeightedDraws(particles, jnp.where(has_diverged, -jnp.inf, log_weights))


def _in_free_coordinates(logtarget: Code, support: PyTree, particle: PyTree) -> Law:
    supports = tuple(supports_of_leaves(support, particle))
    if any(s is not None and s.kind == "periodic" for s in supports):
        raise ValueError("support cannot be periodic here. Declare one turn as an interval.")
    return Law(pack(scalar("logtarget", logtarget)), Packed.of(None), supports, None)
