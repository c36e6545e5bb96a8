"""Gibbs and Metropolis sweeps over the sites of integer particles."""

import abc
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from probjax_ais.core.checks import check_count
from probjax_ais.core.pytrees import PyTree, pytree_dataclass, select, static
from probjax_ais.moves.batch import Evaluation
from probjax_ais.moves.discrete import DiscreteMove, Sites, shifted, with_site
from probjax_ais.moves.landscape import Landscape, Points
from probjax_ais.moves.metropolis import MoveInfo, accept, is_invalid
from probjax_ais.population.fusion import materialise
from probjax_ais.population.noise import Noise
from probjax_ais.population.particles import num_coordinates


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
    """One site's values in n chains, the density's terms with them, and a count of NaN."""

    values: jax.Array
    evaluation: Evaluation
    num_invalid: jax.Array


class _Sweep(DiscreteMove):
    @abc.abstractmethod
    def choose(
        self, noise: Noise, old: _Choice, evaluate: Any, landscape: Landscape, live: jax.Array
    ) -> _Choice:
        """Update a site, using `num_categories` rows. `evaluate` maps its values to the terms."""

    def transition(
        self, noise: Noise, current: Sites, landscape: Landscape, live: jax.Array
    ) -> tuple[Sites, MoveInfo]:
        def update(site: jax.Array, carry: tuple[Points, MoveInfo]) -> tuple[Points, MoveInfo]:
            (columns, evaluation), (num_changed, num_invalid) = carry
            old = _Choice(materialise(columns[site]), evaluation, num_invalid)

            def evaluate(values: jax.Array) -> Evaluation:
                return landscape.visit(with_site(columns, site, values)).evaluation

            rows = noise.for_turn(site, self.num_categories)
            new = self.choose(rows, old, evaluate, landscape, live)
            points = Points(with_site(columns, site, new.values), new.evaluation)
            return points, MoveInfo(num_changed + (new.values != old.values), new.num_invalid)

        size, zeros = landscape.layout.size, jnp.zeros(len(live), float)
        carry = current[0], MoveInfo(zeros, zeros)
        points, info = jax.lax.fori_loop(0, size, update, carry) if size else carry
        return (points, None), info._replace(acceptance_rate=info.acceptance_rate / max(size, 1))


@pytree_dataclass
class Gibbs(_Sweep):
    """See `discrete_gibbs`."""

    num_categories: int = static()

    def num_evaluations(self, params: None, particle: PyTree) -> int:
        return num_coordinates(particle) * (self.num_categories - 1)

    def choose(
        self, noise: Noise, old: _Choice, evaluate: Any, landscape: Landscape, live: jax.Array
    ) -> _Choice:
        # The highest log density plus Gumbel noise is an exact draw, found in constant memory.
        def challenge(shift: int | jax.Array, best: tuple[jax.Array, _Choice]) -> Any:
            values = shifted(old.values, shift, self.num_categories)
            evaluation = evaluate(values)
            rise = landscape.rise(old.evaluation, evaluation)
            score = rise + noise.skip(values).gumbel(rise.dtype)
            wins = materialise(live & ~is_invalid(rise) & (score > best[0]))
            score, new = select(wins, (score, _Choice(values, evaluation, best[1][2])), best)
            return score, new._replace(num_invalid=new.num_invalid + is_invalid(rise))

        first = noise.skip(old.values).gumbel(old.num_invalid.dtype), old
        if self.num_categories == 2:
            return challenge(1, first)[1]
        return jax.lax.fori_loop(1, self.num_categories, challenge, first)[1]


@pytree_dataclass
class SiteMetropolis(_Sweep):
    """See `discrete_metropolis`."""

    num_categories: int = static()

    def num_evaluations(self, params: None, particle: PyTree) -> int:
        return num_coordinates(particle)

    def choose(
        self, noise: Noise, old: _Choice, evaluate: Any, landscape: Landscape, live: jax.Array
    ) -> _Choice:
        # The present value may come up too, or a flat target would only flip back and forth.
        values = noise.skip(1).integers(1, self.num_categories)[0].astype(old.values.dtype)
        evaluation = evaluate(values)
        rise = landscape.rise(old.evaluation, evaluation)
        kept = select(accept(noise, rise, live)[0], (values, evaluation), old[:2])
        return _Choice(*kept, old.num_invalid + is_invalid(rise))
