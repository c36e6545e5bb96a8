"""Gibbs and Metropolis sweeps over the sites of integer particles."""

import abc
import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from probjax_ais._jax.control import select
from probjax_ais.core.checks import check_count
from probjax_ais.core.pytrees import PyTree, pytree_dataclass, static
from probjax_ais.densities.batch import Evaluation
from probjax_ais.densities.batched import BatchedDensity, Points
from probjax_ais.moves.discrete import DiscreteMove, Sites, shifted, with_site
from probjax_ais.moves.metropolis import MoveInfo, accept, is_invalid
from probjax_ais.population.fusion import materialise
from probjax_ais.population.noise import Noise
from probjax_ais.population.particles import count, num_coordinates


def discrete_gibbs(num_categories: int) -> DiscreteMove:
    """Draw each site in turn from its exact law given the others. It has no params.

    A move is one sweep over all d sites, which takes `d * (num_categories - 1)` evaluations.

    Args:
        num_categories: Every leaf is an integer or Boolean array, with values from 0 to one
            less than this.

    Example:
        >>> chain = discrete_gibbs(3)(lambda x: jnp.where(x == 2, 0.0, -50.0).sum())
        >>> key = jax.random.key(0)
        >>> chain.step(key, chain.init(key, jnp.array([0, 1, 2])), None)[0].position
        Array([2, 2, 2], dtype=int32)
    """
    return Gibbs(check_count("num_categories", num_categories, minimum=2))


def discrete_metropolis(num_categories: int) -> DiscreteMove:
    """Propose a uniform value for each site in turn, and accept or reject. It has no params.

    A move is one sweep over all d sites, which takes d evaluations however many categories
    there are. With two, `discrete_gibbs` mixes faster at the same cost.

    Args:
        num_categories: As for `discrete_gibbs`.
    """
    return SiteMetropolis(check_count("num_categories", num_categories, minimum=2))


class _Choice(NamedTuple):
    """One site's values in n chains, and the density's terms with them."""

    values: jax.Array
    evaluation: Evaluation


class _Trials(NamedTuple):
    """The chains with the last value that was tried, and a count of those that were invalid.

    Each trial overwrites the last, so that no update copies the matrix.
    """

    columns: jax.Array
    num_invalid: jax.Array


@dataclasses.dataclass(frozen=True)
class _Site:
    index: jax.Array
    old: _Choice
    batched: BatchedDensity

    def attempt(self, trials: _Trials, values: jax.Array) -> tuple[_Trials, _Choice, jax.Array]:
        """Evaluate these values; also return the rise in log density from the old ones."""
        columns, evaluation = self.batched.visit(with_site(trials.columns, self.index, values))
        rise = self.batched.rise(self.old.evaluation, evaluation)
        return (
            _Trials(columns, trials.num_invalid + is_invalid(rise)),
            _Choice(values, evaluation),
            rise,
        )


class _Sweep(DiscreteMove):
    @abc.abstractmethod
    def choose(
        self, noise: Noise, site: _Site, trials: _Trials, live: jax.Array
    ) -> tuple[_Trials, _Choice]:
        """Update a site, using `num_categories` rows of noise."""

    def transition(
        self, noise: Noise, current: Sites, batched: BatchedDensity, live: jax.Array
    ) -> tuple[Sites, MoveInfo]:
        def update(index: jax.Array, carry: tuple[_Trials, Evaluation]) -> Any:
            trials, evaluation = carry
            # Read from the start of the sweep, which leaves the matrix free to be overwritten.
            site = _Site(index, _Choice(first[index], evaluation), batched)
            trials, new = self.choose(
                noise.for_turn(index, self.num_categories), site, trials, live
            )
            return trials._replace(
                columns=with_site(trials.columns, index, new.values)
            ), new.evaluation

        first, evaluation = current[0]
        carry = _Trials(first, jnp.zeros(len(live), float)), evaluation
        trials, evaluation = (
            jax.lax.fori_loop(0, len(first), update, carry) if len(first) else carry
        )
        share_changed = jnp.sum(trials.columns != first, axis=0, dtype=float) / max(len(first), 1)
        return (Points(trials.columns, evaluation), None), MoveInfo(
            share_changed, trials.num_invalid
        )


@pytree_dataclass
class Gibbs(_Sweep):
    """See `discrete_gibbs`."""

    num_categories: int = static()

    def num_evaluations(self, params: None, particle: PyTree) -> int:
        return num_coordinates(particle) * (self.num_categories - 1)

    def choose(
        self, noise: Noise, site: _Site, trials: _Trials, live: jax.Array
    ) -> tuple[_Trials, _Choice]:
        # The highest log density plus Gumbel noise is an exact draw, found in constant memory.
        def challenge(shift: int | jax.Array, carry: tuple[_Trials, _Choice, jax.Array]) -> Any:
            values = shifted(site.old.values, shift, self.num_categories)
            trials, choice, rise = site.attempt(carry[0], values)
            score = rise + noise.skip(values).gumbel(rise.dtype)
            wins = materialise(live & ~is_invalid(rise) & (score > carry[2]))
            return trials, *select(wins, (choice, score), carry[1:])

        first = trials, site.old, noise.skip(site.old.values).gumbel(trials.num_invalid.dtype)
        if self.num_categories == 2:
            return challenge(1, first)[:2]
        return jax.lax.fori_loop(1, self.num_categories, challenge, first)[:2]


@pytree_dataclass
class SiteMetropolis(_Sweep):
    """See `discrete_metropolis`."""

    num_categories: int = static()

    def num_evaluations(self, params: None, particle: PyTree) -> int:
        return num_coordinates(particle)

    def choose(
        self, noise: Noise, site: _Site, trials: _Trials, live: jax.Array
    ) -> tuple[_Trials, _Choice]:
        # The present value may come up too, or a flat target would only flip back and forth.
        values = noise.skip(1).integers(1, self.num_categories)[0].astype(site.old.values.dtype)
        trials, choice, rise = site.attempt(trials, values)
        return trials, select(accept(noise, rise, live)[0], choice, site.old)


@pytree_dataclass
class IntegerWalk(_Sweep):
    """Metropolis steps for counts with no known range. Their lengths follow a power law."""

    num_categories = 3  # Rows of noise.

    def num_evaluations(self, params: None, particle: PyTree) -> int:
        return num_coordinates(particle)

    def is_in_range(self, particles: PyTree) -> jax.Array:
        return jnp.ones(count(particles), bool)

    def choose(
        self, noise: Noise, site: _Site, trials: _Trials, live: jax.Array
    ) -> tuple[_Trials, _Choice]:
        lengths = jnp.minimum(noise.skip(1).uniform(jnp.float32) ** -1.5, 2**20)
        steps = lengths.astype(site.old.values.dtype) * (2 * noise.skip(2).integers(1, 2)[0] - 1)
        trials, choice, rise = site.attempt(trials, site.old.values + steps)
        return trials, select(accept(noise, rise, live)[0], choice, site.old)
