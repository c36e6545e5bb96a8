"""Giving a mixture the narrow modes that only the gradient of its target shows."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from probjax_ais._jax import control
from probjax_ais.diffusion.mixture import GaussianMixture
from probjax_ais.diffusion.refitting import Warmup
from probjax_ais.population import weights
from probjax_ais.population.noise import Noise, fork
from probjax_ais.population.particles import take
from probjax_ais.references.ascent import Evaluate
from probjax_ais.references.pool import Pool
from probjax_ais.references.search import Known, Target, effort_for, find_modes
from probjax_ais.references.student import Gaussian

_WIDTH = 512

# Maps a key and a fit to a fit with more modes.
type Search = Callable[[jax.Array, Warmup], Warmup]


def add_hidden_modes(
    evaluate: Evaluate,
    num_operations: int,
    location: jax.Array,
    scale: jax.Array,
    key: jax.Array,
    fit: Warmup,
) -> Warmup:
    """Search about `location`, and move the lightest components to the modes that it finds."""
    frame, mixture = fit.frame, fit.mixture

    def compare(columns: jax.Array) -> tuple[Pool, jax.Array]:
        points = evaluate(columns)
        return points, points.logdensities - mixture.logdensity(frame.to_inner(columns))

    def draw(key: jax.Array, count: int) -> jax.Array:
        return location + scale * Noise.of(key, count).normal(len(scale), scale.dtype)

    points, log_ratios = compare(frame.to_outer(mixture.draw(Noise.of(fork(key, 0), _WIDTH))))
    shape = Gaussian.of(points.columns, jnp.ones(_WIDTH), scale[:, 0] ** 2)
    known = Known(shape, jnp.nanmax(points.logdensities), fit.log_mass, jnp.nanmax(log_ratios))
    num_batches, group = effort_for(num_operations, _WIDTH)
    target = Target(evaluate, compare, draw, _WIDTH, group)
    modes = find_modes(fork(key, 1), target, known, jnp.int32(num_batches)).modes

    def add(index: jax.Array, old: GaussianMixture) -> GaussianMixture:
        part, place = take(modes.parts, index), lightest[index]
        mean = frame.to_inner(part.mean[:, None])
        root = frame._replace(origin=jnp.zeros_like(frame.origin)).to_inner(part.root)
        log_shares = old.log_shares.at[place].set(modes.log_shares[index])
        return GaussianMixture(
            log_shares - weights.log_sum(log_shares),
            old.means.at[:, place].set(mean[:, 0]),
            old.scales.at[:, place].set(jnp.linalg.norm(root, axis=1)),
        )

    lightest, count = jnp.argsort(mixture.log_shares), len(mixture.log_shares) // 2
    return fit._replace(
        mixture=control.fori_loop(0, jnp.minimum(modes.num_parts, count), add, mixture)
    )
