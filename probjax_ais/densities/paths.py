"""Paths: families of log densities indexed by a temperature."""

import abc
from collections.abc import Callable
from typing import ClassVar

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from probjax_ais.core.packing import Code, pack_function
from probjax_ais.core.pytrees import PyTree, pytree_dataclass
from probjax_ais.densities.batch import Evaluation, Rows, Term
from probjax_ais.densities.density import Density, LogDensity, scalar, scale
from probjax_ais.densities.segment import Segment

# Maps a fraction of a segment to each particle's gain in log density, shape (n,).
Increments = Callable[[jax.Array], jax.Array]


@pytree_dataclass
class Target(Density):
    """What a move sees inside a sampler: `target(x)` is the current log density.

    Attributes:
        temperature: The current temperature, shape () or that of the likelihood's terms.
        logprior: The log prior of one particle. Only on the path from prior to posterior.
        loglikelihood: The log-likelihood of one particle, shaped like the temperature; -inf
            outside the prior's support. Only on the path from prior to posterior.
    """

    temperature: jax.Array

    # Whether the terms are the same at every temperature, and only coefficients change.
    has_fixed_terms: ClassVar[bool] = False

    @property
    def logprior(self) -> LogDensity:
        raise AttributeError(_PRIOR_PATH_ONLY.format("logprior"))

    @property
    def loglikelihood(self) -> LogDensity:
        raise AttributeError(_PRIOR_PATH_ONLY.format("loglikelihood"))

    @abc.abstractmethod
    def increments(self, segment: Segment, rows: Rows, known: Evaluation) -> Increments:
        """Prepare to reweight along `segment`, from this temperature, where terms are `known`."""


_PRIOR_PATH_ONLY = (
    "target.{} exists only in a sampler that was given logprior and loglikelihood, not path."
)


class Path(abc.ABC):
    """A family of log densities."""

    @abc.abstractmethod
    def at(self, temperature: jax.Array, anchor: PyTree) -> Target:
        """Return the density at one temperature. `anchor` comes from `find_anchor`."""

    def find_anchor(self, rows: Rows) -> PyTree:
        """Return a point at which the model may safely be evaluated, if one is needed."""
        return None


def geometric_path(logbase: LogDensity, logtarget: LogDensity) -> "GeometricPath":
    """Return the path `(1 - t) * logbase(x) + t * logtarget(x)`, for `path=` of a sampler.

    Starting from draws of the base, a sampler estimates the log of the target's normalising
    constant over the base's. The base must be positive wherever the target is.

    Args:
        logbase: Maps one particle to a log density of shape ().
        logtarget: Likewise.

    Example:
        >>> path = geometric_path(lambda x: -x**2, lambda x: -jnp.abs(x))
        >>> float(path(2.0, 0.5))
        -3.0
    """
    return GeometricPath(pack_function("logbase", logbase), pack_function("logtarget", logtarget))


@pytree_dataclass
class GeometricPath(Path):
    """See `geometric_path`."""

    logbase: Code
    logtarget: Code

    def __call__(self, position: PyTree, temperature: ArrayLike) -> jax.Array:
        return self.at(jnp.asarray(temperature), None)(position)

    def at(self, temperature: jax.Array, anchor: PyTree) -> Target:
        if temperature.ndim:
            raise ValueError(
                f"A geometric_path takes a scalar temperature, but got shape {temperature.shape}."
                " For data tempering, pass logprior and loglikelihood."
            )
        return GeometricTarget(temperature, self)


@pytree_dataclass
class GeometricTarget(Target):
    """A density on a `GeometricPath`."""

    path: GeometricPath
    has_fixed_terms: ClassVar[bool] = True

    @property
    def coefficients(self) -> tuple[ArrayLike, ...]:
        return 1 - self.temperature, self.temperature

    @property
    def terms(self) -> tuple[Term, ...]:
        return scalar("logbase", self.path.logbase), scalar("logtarget", self.path.logtarget)

    def increments(self, segment: Segment, rows: Rows, known: Evaluation) -> Increments:
        logbase, logtarget = known.values
        return lambda fraction: scale(segment.at(fraction) - segment.start, logtarget - logbase)


@pytree_dataclass
class FunctionPath(Path):
    """Any function `(position, temperature) -> log density`."""

    function: Code

    def at(self, temperature: jax.Array, anchor: PyTree) -> Target:
        return _FunctionTarget(temperature, self)


@pytree_dataclass
class _FunctionTarget(Target):
    path: FunctionPath

    @property
    def coefficients(self) -> tuple[ArrayLike, ...]:
        return (1.0,)

    @property
    def terms(self) -> tuple[Term, ...]:
        return (scalar("path", lambda x: self.path.function(x, self.temperature)),)

    def increments(self, segment: Segment, rows: Rows, known: Evaluation) -> Increments:
        def gain(fraction: jax.Array) -> jax.Array:
            ahead = self.path.at(segment.at(fraction), None)
            return ahead.evaluate(rows).values[0] - known.values[0]

        return gain
