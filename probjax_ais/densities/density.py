"""Log densities as weighted sums of terms, so that a new temperature needs no evaluation."""

import abc
import functools
from collections.abc import Callable
from typing import ClassVar

import jax
from jax.typing import ArrayLike

from probjax_ais._jax.arrays import (
    is_host,
    xp,
)
from probjax_ais.core.packing import Code, Packed
from probjax_ais.core.pytrees import PyTree, pytree_dataclass
from probjax_ais.densities.batch import Batch, Evaluation, Term

type LogDensity = Callable[[PyTree], ArrayLike]


class Density(abc.ABC):
    """The log density `sum(coefficient * term(x))`. A coefficient of zero drops its term."""

    compares_fields: ClassVar[bool] = False  # Other libraries hash it, as they would a function.

    @property
    @abc.abstractmethod
    def coefficients(self) -> tuple[ArrayLike, ...]:
        """The weight of each term."""

    @property
    @abc.abstractmethod
    def terms(self) -> tuple[Term, ...]:
        """Functions from one position to a number."""

    @property
    def context(self) -> PyTree:
        """What differs between the n chains that target this density, with a leading axis of n."""
        return None

    @property
    def needs_one_matrix(self) -> bool:
        """Whether it can evaluate only whole, real particles."""
        return False

    def for_one(self, context: PyTree) -> "Density":
        """Return the density of the chain that has this row of `context`."""
        return self

    def __call__(self, position: PyTree) -> jax.Array:
        return self.combine(tuple(term(position) for term in self.terms))

    def evaluate(self, batch: Batch) -> Evaluation:
        """Evaluate each term at many positions."""
        return functools.reduce(Evaluation.join, map(batch.evaluate, self.terms))

    def combine(self, terms: tuple[jax.Array, ...]) -> jax.Array:
        """Return the weighted sum of the terms' values, differences or gradients."""
        first, *rest = map(scale, self.coefficients, terms)
        return sum(rest, first)


@pytree_dataclass
class PlainDensity(Density):
    """Any function of a position, as a density of one term."""

    logdensity: LogDensity

    @property
    def coefficients(self) -> tuple[ArrayLike, ...]:
        return (1.0,)

    @property
    def terms(self) -> tuple[Term, ...]:
        return (scalar("The log density", self.logdensity),)


def as_density(target: Code) -> Density | Code:
    """Return the `Density` that a sampler has packed, or else the user's function as it is."""
    return target.unpack() if isinstance(target, Packed) else target


def scale(coefficient: ArrayLike, term: jax.Array) -> jax.Array:
    """Multiply, with zero times anything equal to zero."""
    if isinstance(coefficient, float) and coefficient == 1:
        return term
    coefficient = xp.asarray(coefficient, term.dtype)
    if is_host() and coefficient.ndim == 0 and coefficient:
        return coefficient * term
    return coefficient * xp.where(coefficient == 0, 0, term)


def nan_as_zero(logdensity: jax.Array) -> jax.Array:
    """Count a log density of NaN as a density of zero."""
    return xp.where(xp.isnan(logdensity), -xp.inf, logdensity)


def as_floats(name: str, value: object) -> jax.Array:
    """Return what the function called `name` returned, in the default float dtype."""
    if value is None or isinstance(value, tuple | dict):
        raise TypeError(f"{name} must return an array, but returned a {type(value).__name__}.")
    array = xp.asarray(value)
    if array.dtype == bool or xp.iscomplexobj(array):
        raise TypeError(
            f"{name} must return the real logarithm of a density, but returned {array.dtype}. "
            "For a constraint, write jnp.where(allowed, 0.0, -jnp.inf)."
        )
    return array.astype(float)


def scalar(name: str, logdensity: LogDensity) -> Term:
    """Hold a user's function, called `name` in errors, to returning one number."""

    def checked(position: PyTree) -> jax.Array:
        value = as_floats(name, logdensity(position))
        if value.size != 1:
            raise ValueError(
                f"{name} must return one number for one particle, but returned shape "
                f"{value.shape}. Sum it over the coordinates; or if the particle is "
                "many draws, make its sampler return one."
            )
        return value.reshape(())

    return checked


def has_reverse_mode(logdensity: Term, position: PyTree) -> bool:
    """Whether JAX can compute the gradient."""
    try:
        jax.eval_shape(jax.grad(logdensity), position)
    except (NotImplementedError, TypeError, ValueError):
        return False
    return True
