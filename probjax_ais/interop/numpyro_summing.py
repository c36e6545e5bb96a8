"""Summing out the discrete sites of a NumPyro model, and drawing them again afterwards.

The entries of a site are taken to be independent given those of smaller sites, or in a `scan` to
form a Markov chain. Then a few runs of the model, in which all the entries of a site have one value
(in a chain, one for even and one for odd turns), show every factor. `is_misread` tests that.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.distributions import constraints

from probjax_ais.core.checks import is_traced
from probjax_ais.interop.numpyro_handler import Site, Sites
from probjax_ais.interop.numpyro_sites import Values, latent

# Maps the values of the discrete sites to terms of a log density, each with its site.
type Terms = Callable[[Values], Iterable[tuple[Site, jax.Array]]]

_MAX_RUNS = 4096


class Variable(NamedTuple):
    """A discrete site, whose entries take `num_values` values from `low` on."""

    name: str
    low: int
    num_values: int
    shape: tuple[int, ...]
    dtype: Any

    @classmethod
    def of(cls, site: Site) -> "Variable | None":
        """Return None for a site with no known, finite range."""
        support = site["fn"].support
        while isinstance(support, constraints.independent):
            support = support.base_constraint
        if isinstance(support, type(constraints.boolean)):
            ends = 0, 1
        elif isinstance(support, constraints.integer_interval):
            ends = support.lower_bound, support.upper_bound
        else:
            return None
        if is_traced(ends):
            return None
        low, value = int(np.min(ends[0])), site["value"]
        return cls(site["name"], low, int(np.max(ends[1])) - low + 1, value.shape, value.dtype)


class _Level(NamedTuple):
    """The discrete sites of one shape. Each entry has one state for all of them."""

    shape: tuple[int, ...]
    variables: list[Variable]
    is_chain: bool

    @property
    def num_states(self) -> int:
        return math.prod(x.num_values for x in self.variables)

    def values(self, states: jax.Array) -> Values:
        digits = jnp.unravel_index(states, [x.num_values for x in self.variables] or [1])
        pairs = zip(self.variables, digits, strict=False)
        return {x.name: (x.low + digit).reshape(x.shape).astype(x.dtype) for x, digit in pairs}


@dataclasses.dataclass(frozen=True)
class Summation:
    """Levels from the smallest to the largest. The first has one entry, and maybe no site.

    A level's table has two axes for each level, for its states a turn ago and now; then an axis of
    turns, and NumPyro's batch axes.
    """

    levels: list[_Level]

    @classmethod
    def of(cls, sites: Sites) -> "Summation | None":
        """Return None unless there are discrete sites, with few enough values."""
        samples = [x for x in sites.values() if x["type"] == "sample"]
        discrete = [x for x in latent(sites) if x["fn"].support.is_discrete]
        variables = list(map(Variable.of, discrete))
        if not discrete or None in variables or any(x["fn"].event_dim for x in discrete):
            return None
        rank = 1 + max(max(jnp.ndim(x["value"]), len(x["fn"].batch_shape)) for x in samples)
        by_shape: dict[tuple[int, ...], list[Any]] = {(1,) * rank: []}
        for site, variable in zip(discrete, variables, strict=True):
            by_shape.setdefault(_aligned(site, site["value"].shape, rank), []).append(variable)
        levels: list[_Level] = []
        for shape in sorted(by_shape, key=math.prod):
            is_chain = shape[0] > 1 and not any(
                x.is_chain and _covers(shape, x.shape) for x in levels
            )
            levels.append(_Level(shape, by_shape[shape], is_chain))
        num_runs = math.prod(x.num_states ** (1 + x.is_chain) for x in levels)
        return cls(levels) if num_runs <= _MAX_RUNS else None

    @property
    def names(self) -> list[str]:
        """Those of the sites that are summed out."""
        return [x.name for level in self.levels for x in level.variables]

    def first_values(self) -> Values:
        """Return the lowest value of each."""
        return self._values([jnp.zeros(x.shape, jnp.int32) for x in self.levels])

    def total(self, terms: Terms) -> jax.Array:
        """Return the log of the sum of the density over all their values."""
        return jnp.sum(self._sum_out(0, self._with_inner_sums(terms)[0]))

    def draw(self, key: jax.Array, terms: Terms) -> Values:
        """Draw them from their exact law."""
        states: list[jax.Array] = []
        for index, table in enumerate(self._with_inner_sums(terms)):
            logs, own_key = self._select(table, states, index), jax.random.fold_in(key, index)
            if self.levels[index].is_chain:
                states.append(_draw_chain(own_key, logs))
            else:
                states.append(jax.random.categorical(own_key, logs[0], axis=0))
        return self._values(states)

    def is_misread(self, key: jax.Array, terms: Terms) -> jax.Array:
        """Whether the tables miss any term at random values."""
        keys = jax.random.split(key, len(self.levels))
        pairs = zip(keys, self.levels, strict=True)
        states = [jax.random.randint(key, x.shape, 0, x.num_states) for key, x in pairs]
        truths, agree = self._by_level(terms, states), []
        for index, (table, truth) in enumerate(zip(self._tables(terms), truths, strict=True)):
            logs = self._select(table, states[:index], index)
            found = _pick(logs, self._now_and_before(index, states[index]))
            agree.append(jnp.allclose(found, truth, rtol=1e-4, atol=1e-3, equal_nan=True))
        return ~jnp.all(jnp.array(agree))

    def _values(self, states: list[jax.Array]) -> Values:
        pairs = zip(self.levels, states, strict=True)
        return {name: x for level, state in pairs for name, x in level.values(state).items()}

    def _owner(self, shape: tuple[int, ...], among: int) -> int:
        """Return the largest of the first levels that an array of this shape has entries for."""
        return max(i for i, x in enumerate(self.levels[:among]) if _covers(shape, x.shape))

    def _ancestors(self, index: int) -> list[int]:
        if index == 0:
            return []
        parent = self._owner(self.levels[index].shape, index)
        return [*self._ancestors(parent), parent]

    def _by_level(self, terms: Terms, states: list[jax.Array]) -> list[jax.Array]:
        sums = [jnp.zeros(x.shape) for x in self.levels]
        for site, logs in terms(self._values(states)):
            logs = logs.reshape(_aligned(site, logs.shape, len(self.levels[0].shape)))
            index = self._owner(logs.shape, len(sums))
            sums[index] += _summed_to(logs, self.levels[index].shape)
        return sums

    def _tables(self, terms: Terms) -> list[jax.Array]:
        """Axes of the levels that are not a table's own or its ancestors' have length 1."""

        def run(*choices: jax.Array) -> list[jax.Array]:
            triples = zip(self.levels, choices[::2], choices[1::2], strict=True)
            states = [
                jnp.where(_is_odd(x.shape) & x.is_chain, odd, even) for x, odd, even in triples
            ]
            return self._by_level(terms, states)

        sizes = [n for x in self.levels for n in (x.num_states if x.is_chain else 1, x.num_states)]
        mapped: Any = run
        for axis in reversed(range(len(sizes))):
            mapped = jax.vmap(mapped, tuple(0 if x == axis else None for x in range(len(sizes))))
        tables = []
        for index, table in enumerate(mapped(*map(jnp.arange, sizes))):
            related = [*self._ancestors(index), index]
            table = table[*(slice(None if x // 2 in related else 1) for x in range(len(sizes)))]
            for chain in (x for x in related if self.levels[x].is_chain):
                swapped = table.swapaxes(2 * chain, 2 * chain + 1)
                table = jnp.where(_is_odd(self.levels[chain].shape), swapped, table)
            tables.append(table)
        return tables

    def _with_inner_sums(self, terms: Terms) -> list[jax.Array]:
        tables = self._tables(terms)
        for index in reversed(range(1, len(tables))):
            parent = self._ancestors(index)[-1]
            tables[parent] += _summed_to(
                self._sum_out(index, tables[index]), self.levels[parent].shape
            )
        return tables

    def _sum_out(self, index: int, table: jax.Array) -> jax.Array:
        axes, turns = (2 * index, 2 * index + 1), 2 * len(self.levels)
        if not self.levels[index].is_chain:
            return jnp.expand_dims(_log_sum(jnp.moveaxis(table, axes, (0, 1))[0]), axes)
        last = _filter(jnp.moveaxis(table, (turns, *axes), (0, 1, 2)))[-1]
        return jnp.expand_dims(_log_sum(last), (*axes, turns))

    def _now_and_before(self, index: int, states: jax.Array) -> list[jax.Array]:
        return [jnp.roll(states, 1, axis=0) * self.levels[index].is_chain, states]

    def _select(self, table: jax.Array, states: list[jax.Array], index: int) -> jax.Array:
        """Return a level's table given its ancestors' states, with its own two axes first."""
        table = jnp.moveaxis(table, (2 * index, 2 * index + 1), (0, 1))
        choices = [jnp.zeros((), jnp.int32)] * (2 * len(self.levels) - 2)
        for ancestor in self._ancestors(index):
            choices[2 * ancestor : 2 * ancestor + 2] = self._now_and_before(
                ancestor, states[ancestor]
            )
        return jax.vmap(jax.vmap(functools.partial(_pick, choices=choices)))(table)


def _aligned(site: Site, shape: tuple[int, ...], rank: int) -> tuple[int, ...]:
    """Put the turns of a `scan` on the first axis, and batch axes last."""
    turns, rest = (shape[:1], shape[1:]) if site["num_scans"] and shape else ((1,), shape)
    return *turns, *(1,) * (rank - 1 - len(rest)), *rest


def _covers(shape: tuple[int, ...], smaller: tuple[int, ...]) -> bool:
    return all(theirs in (1, ours) for ours, theirs in zip(shape, smaller, strict=True))


def _summed_to(array: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    axes = tuple(axis - len(shape) for axis, size in enumerate(shape) if size == 1)
    return jnp.sum(array, axes, keepdims=True)


def _is_odd(shape: tuple[int, ...]) -> np.ndarray:
    return np.broadcast_to(np.arange(shape[0]).reshape(-1, *[1] * (len(shape) - 1)) % 2 == 1, shape)


def _pick(table: jax.Array, choices: list[jax.Array]) -> jax.Array:
    """Index the leading axes of `table`, entry by entry of the others."""
    return table[*choices, *np.indices(table.shape[len(choices) :], sparse=True)]


def _log_sum(logs: jax.Array) -> jax.Array:
    """Over the first axis. A state that cannot be reached must not make the gradient NaN."""
    is_zero = jnp.all(logs == -jnp.inf, axis=0)
    return jnp.where(is_zero, -jnp.inf, jax.nn.logsumexp(jnp.where(is_zero, 0, logs), axis=0))


def _filter(factors: jax.Array) -> jax.Array:
    """The forward algorithm, from shape (turns, before, now, ...) to (turns, now, ...)."""

    def step(logs: jax.Array, factor: jax.Array) -> tuple[jax.Array, jax.Array]:
        logs = _log_sum(logs[:, None] + factor)
        return logs, logs

    return jnp.concatenate([factors[:1, 0], jax.lax.scan(step, factors[0, 0], factors[1:])[1]])


def _draw_chain(key: jax.Array, table: jax.Array) -> jax.Array:
    """Filter forwards and sample backwards, from a table of shape (before, now, turns, ...)."""
    factors = jnp.moveaxis(table, 2, 0)
    filtered = _filter(factors)
    noisy = filtered + jax.random.gumbel(key, filtered.shape)

    def step(later: jax.Array, row: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        onward = jnp.take_along_axis(row[1], later[None, None], axis=1)[:, 0]
        return (jnp.argmax(row[0] + onward, axis=0),) * 2

    last = jnp.argmax(noisy[-1], axis=0)
    earlier = jax.lax.scan(step, last, (noisy[:-1], factors[1:]), reverse=True)[1]
    return jnp.concatenate([earlier, last[None]])
