"""The path from prior to posterior, by one temperature or by one for each observation."""

import dataclasses
from typing import ClassVar

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from probjax_ais.core.packing import Packed
from probjax_ais.core.pytrees import PyTree, pytree_dataclass, select
from probjax_ais.moves.density import (
    Evaluation,
    LogDensity,
    as_floats,
    concatenate,
    evaluate_term,
    scalar,
    scale,
)
from probjax_ais.population.particles import map_particles, take
from probjax_ais.tempering.leg import Leg
from probjax_ais.tempering.paths import Increments, Path, Target


@pytree_dataclass
class PosteriorPath(Path):
    """`logprior(x) + sum(temperature * loglikelihood(x))`."""

    logprior: Packed
    loglikelihood: Packed

    def at(self, temperature: jax.Array, anchor: PyTree) -> Target:
        kind = _DataTarget if temperature.ndim else _PowerTarget
        return kind(temperature, self, anchor)

    def find_anchor(self, particles: PyTree, batch_size: int | None) -> PyTree:
        logpriors = map_particles(scalar("logprior", self.logprior), particles, batch_size)
        return take(particles, jnp.argmax(jnp.isfinite(logpriors)))


@dataclasses.dataclass(frozen=True, eq=False)
class _PosteriorTarget(Target):
    """Evaluates the likelihood at `anchor` in place of any point outside the prior's support."""

    path: PosteriorPath
    anchor: PyTree

    @property
    def logprior(self) -> LogDensity:
        return scalar("logprior", self.path.logprior)

    @property
    def loglikelihood(self) -> LogDensity:
        def guarded(position: PyTree) -> jax.Array:
            inside = jnp.isfinite(self.logprior(position))
            return jnp.where(inside, self._terms(select(inside, position, self.anchor)), -jnp.inf)

        return guarded

    def __call__(self, position: PyTree) -> jax.Array:
        # Choosing the input keeps an unused likelihood's NaN out of a user's jax.grad too.
        logprior = jnp.asarray(self.logprior(position))
        used = jnp.isfinite(logprior) & jnp.any(self.temperature != 0)
        terms = self._terms(select(used, position, self.anchor))
        return logprior + jnp.where(used, jnp.sum(scale(self.temperature, terms)), 0)

    def evaluate(self, position: PyTree, with_gradients: bool) -> Evaluation:
        prior = evaluate_term(self.logprior, position, with_gradients)
        inside = jnp.isfinite(prior.values[0])
        likelihood = self._evaluate_likelihood(
            select(inside, position, self.anchor), with_gradients
        )
        return concatenate(prior, jax.tree.map(lambda x: jnp.where(inside, x, 0), likelihood))

    def _evaluate_likelihood(self, position: PyTree, with_gradients: bool) -> Evaluation:
        return evaluate_term(self._terms, position, with_gradients)

    def _terms(self, position: PyTree) -> jax.Array:
        """Return the log-likelihood, shaped like the temperature."""
        terms = as_floats("loglikelihood", self.path.loglikelihood(position))
        shape = self.temperature.shape
        if terms.shape == shape:
            return terms
        if shape == () and terms.squeeze().ndim <= 1:
            return jnp.sum(terms)
        raise ValueError(
            f"loglikelihood returned shape {terms.shape} for one particle, but the temperature "
            f"has shape {shape}. Return one term for each entry of the temperature; a scalar "
            "temperature takes one number, or a vector of terms to sum."
        )


@dataclasses.dataclass(frozen=True, eq=False)
class _PowerTarget(_PosteriorTarget):
    has_fixed_terms: ClassVar[bool] = True

    @property
    def coefficients(self) -> tuple[ArrayLike, ...]:
        return 1.0, self.temperature

    def increments(
        self, leg: Leg, particles: PyTree, known: Evaluation, batch_size: int | None
    ) -> Increments:
        return lambda fraction: scale(leg.at(fraction) - leg.start, known.values[1])


@dataclasses.dataclass(frozen=True, eq=False)
class _DataTarget(_PosteriorTarget):
    """Keeps only the weighted sum of the terms: all of them would take n times the data."""

    @property
    def coefficients(self) -> tuple[ArrayLike, ...]:
        return 1.0, 1.0

    def increments(
        self, leg: Leg, particles: PyTree, known: Evaluation, batch_size: int | None
    ) -> Increments:
        def gain(position: PyTree) -> jax.Array:
            return jnp.sum(scale(leg.end - leg.start, jnp.asarray(self.loglikelihood(position))))

        whole_leg = map_particles(gain, particles, batch_size)
        return lambda fraction: fraction * whole_leg

    def _evaluate_likelihood(self, position: PyTree, with_gradients: bool) -> Evaluation:
        if not with_gradients:
            return Evaluation((jnp.sum(scale(self.temperature, self._terms(position))),))
        terms, pull_back = jax.vjp(self._terms, position)
        # A missing observation leaves NaN among the values saved for the backward pass, and
        # its temperature of zero times NaN would spoil the whole gradient.
        pull_back = jax.tree.map(_made_finite, pull_back)
        return Evaluation((jnp.sum(scale(self.temperature, terms)),), pull_back(self.temperature))


def _made_finite(saved: PyTree) -> PyTree:
    if isinstance(saved, ArrayLike) and jnp.issubdtype(jnp.result_type(saved), jnp.floating):
        return jnp.nan_to_num(saved, nan=1.0)  # Safe both to multiply and to divide by.
    return saved
