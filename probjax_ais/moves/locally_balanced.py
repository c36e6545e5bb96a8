"""Changing one site, chosen by how much the change would raise the density."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp

from probjax_ais._jax.control import select
from probjax_ais.core.checks import check_count
from probjax_ais.core.pytrees import PyTree, pytree_dataclass, static
from probjax_ais.densities.batched import BatchedDensity, Points
from probjax_ais.moves.discrete import DiscreteMove, Sites, shifted, with_site
from probjax_ais.moves.metropolis import MoveInfo, accept, is_invalid
from probjax_ais.population.noise import Noise
from probjax_ais.population.particles import num_coordinates


def locally_balanced(num_categories: int, *, use_gradient: bool = False) -> DiscreteMove:
    """Propose a change of one site, in proportion to the square root of its density ratio.

    Staying is an option too, with a ratio of 1. The move is exact either way, and has no params.

    Args:
        num_categories: As for `discrete_gibbs`.
        use_gradient: Estimate all the ratios from one gradient, in place of
            `d * (num_categories - 1)` evaluations. The model must then accept the sites as
            floats, and should be nearly linear in each one, as Boltzmann machines are.

    Example:
        >>> chain = locally_balanced(2, use_gradient=True)(lambda x: 40.0 * x[1])
        >>> key = jax.random.key(0)
        >>> chain.step(key, chain.init(key, jnp.zeros(3, int)), None)[0].position
        Array([0, 1, 0], dtype=int32)
    """
    return LocallyBalanced(check_count("num_categories", num_categories, minimum=2), use_gradient)


class _Surroundings(NamedTuple):
    """Half of each change's rise, shape (d, K - 1, n), and their log total with that of staying."""

    scores: jax.Array
    log_total: jax.Array
    num_invalid: jax.Array


@pytree_dataclass
class LocallyBalanced(DiscreteMove):
    """See `locally_balanced`."""

    num_categories: int = static()
    use_gradient: bool = static()

    def num_evaluations(self, params: None, particle: PyTree) -> int:
        # The first move at each temperature looks around twice.
        return 1 + 2 * (1 if self.use_gradient else num_coordinates(particle) * len(self._shifts))

    def look_around(self, points: Points, batched: BatchedDensity) -> _Surroundings:
        rises = (self._estimate if self.use_gradient else self._measure)(points, batched)
        scores = jnp.where(is_invalid(rises), -jnp.inf, rises / 2)
        log_total = jnp.logaddexp(jax.nn.logsumexp(scores, axis=(0, 1)), 0)
        return _Surroundings(scores, log_total, is_invalid(rises).sum(axis=(0, 1), dtype=float))

    def transition(
        self, noise: Noise, current: Sites, batched: BatchedDensity, live: jax.Array
    ) -> tuple[Sites, MoveInfo]:
        points, (scores, log_total, num_invalid) = current
        sites, chains = jnp.arange(len(scores))[:, None], jnp.arange(len(live))
        options = self._options(points.columns)
        rows = 2 + self.num_categories * sites[:, None] + options
        bids = (scores + noise.skip(rows).gumbel(scores.dtype)).reshape(-1, len(live))
        site, shift = jnp.divmod(jnp.argmax(bids, axis=0), len(self._shifts))
        changes = live & (jnp.max(bids, axis=0) > noise.skip(1).gumbel(scores.dtype))

        new = jnp.where(changes & (sites == site), options[site, shift, chains], points.columns)
        proposed = batched.visit(new)
        new_scores, new_log_total, _ = surroundings = self.look_around(proposed, batched)
        there = scores[site, shift, chains] - log_total
        back = new_scores[site, len(self._shifts) - 1 - shift, chains] - new_log_total
        rise = batched.rise(points.evaluation, proposed.evaluation)
        accepted, probability = accept(noise, rise + back - there, changes)
        info = MoveInfo(probability, num_invalid + is_invalid(rise))
        return select(accepted, (proposed, surroundings), current), info

    @property
    def _shifts(self) -> range:
        return range(1, self.num_categories)

    def _options(self, columns: jax.Array) -> jax.Array:
        shifts = jnp.array(self._shifts, columns.dtype)[:, None]
        return shifted(columns[:, None], shifts, self.num_categories)

    def _measure(self, points: Points, batched: BatchedDensity) -> jax.Array:
        options = self._options(points.columns)

        def rise(change: tuple[jax.Array, jax.Array]) -> jax.Array:
            neighbour = batched.visit(with_site(points.columns, *change))
            return batched.rise(points.evaluation, neighbour.evaluation)

        sites = jnp.repeat(jnp.arange(len(options)), len(self._shifts))
        return jax.lax.map(rise, (sites, jax.lax.collapse(options, 0, 2))).reshape(options.shape)

    def _estimate(self, points: Points, batched: BatchedDensity) -> jax.Array:
        relaxed = dataclasses.replace(batched, layout=batched.layout.as_real(), with_gradients=True)
        try:
            gradients = relaxed.force(relaxed.visit(points.columns.astype(float)))
        except (IndexError, TypeError, ValueError) as error:
            raise TypeError(
                "use_gradient=True needs a model that accepts its sites as floats and has a "
                "gradient in them, which one that indexes by them cannot. Leave it out."
            ) from error
        return gradients[:, None] * (self._options(points.columns) - points.columns[:, None])
