"""The path from prior to posterior, by one temperature or by one for each observation."""

import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from probjax_ais._jax.control import select
from probjax_ais.core.packing import Code
from probjax_ais.core.pytrees import PyTree, pytree_dataclass
from probjax_ais.densities.batch import Batch, Evaluation, Rows, Term
from probjax_ais.densities.density import LogDensity, as_floats, scalar, scale
from probjax_ais.densities.full_support import has_full_support
from probjax_ais.densities.paths import Increments, Path, Target
from probjax_ais.densities.segment import Segment
from probjax_ais.population.particles import take


@pytree_dataclass
class PosteriorPath(Path):
    """`logprior(x) + sum(temperature * loglikelihood(x))`."""

    logprior: Code
    loglikelihood: Code

    def at(self, temperature: jax.Array, anchor: PyTree) -> Target:
        kind = _DataTarget if temperature.ndim else PowerTarget
        return kind(temperature, self, anchor)

    def logposterior(self, anchor: PyTree, position: PyTree) -> jax.Array:
        """Return the log density at temperature 1."""
        return self.at(jnp.ones(()), anchor)(position)

    def find_anchor(self, rows: Rows) -> PyTree:
        (logpriors,) = rows.evaluate(scalar("logprior", self.logprior)).values
        return take(rows.particles, jnp.argmax(jnp.isfinite(logpriors)))


@pytree_dataclass
class _PosteriorTarget(Target):
    """Evaluates the likelihood at `anchor` in place of any point outside the prior's support."""

    path: PosteriorPath
    anchor: PyTree

    @property
    def logprior(self) -> Term:
        return scalar("logprior", self.path.logprior)

    @property
    def loglikelihood(self) -> LogDensity:
        def guarded(position: PyTree) -> jax.Array:
            inside = jnp.isfinite(self.logprior(position))
            return jnp.where(
                inside, self._unguarded(select(inside, position, self.anchor)), -jnp.inf
            )

        return guarded

    def __call__(self, position: PyTree) -> jax.Array:
        # Choosing the input keeps an unused likelihood's NaN out of a user's jax.grad too.
        logprior = self.logprior(position)
        used = jnp.isfinite(logprior) & jnp.any(self.temperature != 0)
        term = self.terms[1](select(used, position, self.anchor))
        return self.combine((logprior, jnp.where(used, term, 0)))

    def evaluate(self, batch: Batch) -> Evaluation:
        prior = batch.evaluate(self.logprior)
        if has_full_support(self.logprior, self.anchor):
            return prior.join(self._evaluate_likelihood(batch.without_overflow(self.anchor)))
        inside = jnp.isfinite(prior.values[0])
        likelihood = self._evaluate_likelihood(batch.where(inside, self.anchor))
        return prior.join(jax.tree.map(lambda x: jnp.where(inside, x, 0), likelihood))

    def _evaluate_likelihood(self, batch: Batch) -> Evaluation:
        return batch.evaluate(self.terms[1])

    def _unguarded(self, position: PyTree) -> jax.Array:
        """Return the log-likelihood, shaped like the temperature."""
        terms = as_floats("loglikelihood", self.path.loglikelihood(position))
        shape = self.temperature.shape
        if terms.shape == shape:
            return terms
        if shape == () and terms.squeeze().ndim <= 1:
            return jnp.sum(terms)
        if shape == ():
            raise ValueError(
                f"loglikelihood returned shape {terms.shape} for one particle, and not a number or "
                "a vector of terms. Sum a table of terms yourself; but first check that data of "
                "shape (n, 1) have not broadcast against (n,)."
            )
        raise ValueError(
            f"loglikelihood returned shape {terms.shape} for one particle, but the temperature "
            f"has shape {shape}. Return one term for each entry of the temperature."
        )


@pytree_dataclass
class PowerTarget(_PosteriorTarget):
    """The prior times a power of the likelihood."""

    has_fixed_terms: ClassVar[bool] = True

    @property
    def coefficients(self) -> tuple[ArrayLike, ...]:
        return 1.0, self.temperature

    @property
    def terms(self) -> tuple[Term, ...]:
        return self.logprior, self._unguarded

    def increments(self, segment: Segment, rows: Rows, known: Evaluation) -> Increments:
        return lambda fraction: scale(segment.at(fraction) - segment.start, known.values[1])


@pytree_dataclass
class _DataTarget(_PosteriorTarget):
    """Keeps only the weighted sum of the terms: all of them would take n times the data."""

    @property
    def coefficients(self) -> tuple[ArrayLike, ...]:
        return 1.0, 1.0

    @property
    def terms(self) -> tuple[Term, ...]:
        return self.logprior, lambda x: jnp.sum(scale(self.temperature, self._unguarded(x)))

    def increments(self, segment: Segment, rows: Rows, known: Evaluation) -> Increments:
        change = dataclasses.replace(self, temperature=segment.end - segment.start)
        inside = rows.where(jnp.isfinite(known.values[0]), self.anchor)
        (whole_segment,) = inside.evaluate(change.terms[1]).values
        return lambda fraction: fraction * whole_segment

    def _evaluate_likelihood(self, batch: Batch) -> Evaluation:
        return batch.evaluate(self.terms[1], _differentiate_past_missing_data)


def _differentiate_past_missing_data(term: Term) -> Callable[[PyTree], tuple[jax.Array, PyTree]]:
    """Like `jax.value_and_grad`, but NaN in a switched-off observation does no harm.

    That NaN is among the values saved for the backward pass, where it meets a factor of
    zero. With any finite number in its place, the product is the zero that was meant.
    """

    def made_finite(saved: Any) -> Any:
        is_real = jnp.issubdtype(jnp.result_type(saved), jnp.floating)
        return jnp.nan_to_num(saved, nan=1.0) if is_real else saved

    def value_and_gradient(position: PyTree) -> tuple[jax.Array, PyTree]:
        value, pull_back = jax.vjp(term, position)
        return value, jax.tree.map(made_finite, pull_back)(jnp.ones_like(value))[0]

    return value_and_gradient
