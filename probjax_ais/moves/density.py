"""Log densities as weighted sums of terms, so that a new temperature needs no evaluation."""

import abc
import dataclasses
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from probjax_ais.core.pytrees import PyTree
from probjax_ais.population.layout import Layout
from probjax_ais.population.particles import map_particles

LogDensity: TypeAlias = Callable[[PyTree], ArrayLike]


class Evaluation(NamedTuple):
    """The value of each term, and its gradient if that was asked for.

    For a population, values have shape (n,) and gradients (d, n).
    """

    values: tuple[jax.Array, ...]
    gradients: tuple[PyTree, ...] = ()


class Density(abc.ABC):
    """The log density `sum(coefficient * term(x))`. A coefficient of zero drops its term."""

    @property
    @abc.abstractmethod
    def coefficients(self) -> tuple[ArrayLike, ...]:
        """The weight of each term."""

    @abc.abstractmethod
    def evaluate(self, position: PyTree, with_gradients: bool) -> Evaluation:
        """Evaluate the terms at one position."""

    def __call__(self, position: PyTree) -> jax.Array:
        return self.combine(self.evaluate(position, with_gradients=False).values)

    def combine(self, terms: tuple[jax.Array, ...]) -> jax.Array:
        """Return the weighted sum of the terms' values, differences or gradients."""
        first, *rest = map(scale, self.coefficients, terms)
        return sum(rest, first)

    def evaluate_columns(
        self, columns: jax.Array, layout: Layout, with_gradients: bool, batch_size: int | None
    ) -> Evaluation:
        """Evaluate a population given as a (d, n) matrix."""

        def evaluate_vector(vector: jax.Array) -> Evaluation:
            values, gradients = self.evaluate(layout.from_vector(vector), with_gradients)
            return Evaluation(values, tuple(map(layout.to_vector, gradients)))

        return map_particles(evaluate_vector, columns, batch_size, axis=-1)


@dataclasses.dataclass(frozen=True)
class PlainDensity(Density):
    """Any function of a position, as a density of one term."""

    logdensity: LogDensity

    @property
    def coefficients(self) -> tuple[ArrayLike, ...]:
        return (1.0,)

    def evaluate(self, position: PyTree, with_gradients: bool) -> Evaluation:
        return evaluate_term(scalar("The log density", self.logdensity), position, with_gradients)


def scale(coefficient: ArrayLike, term: jax.Array) -> jax.Array:
    """Multiply, with zero times anything equal to zero."""
    if isinstance(coefficient, float) and coefficient == 1:
        return term
    coefficient = jnp.asarray(coefficient, term.dtype)
    return coefficient * jnp.where(coefficient == 0, 0, term)


def evaluate_term(term: LogDensity, position: PyTree, with_gradients: bool) -> Evaluation:
    """Evaluate a single term."""
    if not with_gradients:
        return Evaluation((jnp.asarray(term(position)),))
    value, gradient = jax.value_and_grad(term)(position)
    return Evaluation((value,), (gradient,))


def concatenate(first: Evaluation, second: Evaluation) -> Evaluation:
    """Return the terms of both evaluations."""
    return Evaluation(first.values + second.values, first.gradients + second.gradients)


def as_floats(name: str, value: object) -> jax.Array:
    """Return what the function called `name` returned, in the default float dtype."""
    if value is None or isinstance(value, tuple | dict):
        raise TypeError(f"{name} must return an array, but returned a {type(value).__name__}.")
    array = jnp.asarray(value)
    if array.dtype == bool or jnp.iscomplexobj(array):
        raise TypeError(
            f"{name} must return the real logarithm of a density, but returned {array.dtype}. "
            "For a constraint, write jnp.where(allowed, 0.0, -jnp.inf)."
        )
    return array.astype(float)


def scalar(name: str, logdensity: LogDensity) -> Callable[[PyTree], jax.Array]:
    """Hold a user's function, called `name` in errors, to returning one number."""

    def checked(position: PyTree) -> jax.Array:
        value = as_floats(name, logdensity(position))
        if value.size != 1:
            raise ValueError(
                f"{name} must return one number for one particle, but returned shape "
                f"{value.shape}. Sum it over the coordinates."
            )
        return value.reshape(())

    return checked
