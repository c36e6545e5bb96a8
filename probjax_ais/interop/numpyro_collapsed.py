"""A NumPyro model without its discrete sites, as `infer` takes it."""

import dataclasses
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
from jax.extend.core import Var

from probjax_ais.inference.advice import Collapsed
from probjax_ais.interop import numpyro_sites as reading
from probjax_ais.interop.numpyro_handler import Site, Sites
from probjax_ais.interop.numpyro_sites import Program, Values
from probjax_ais.interop.numpyro_summing import Summation, Terms

# A particle must have a leaf, even if no site is left.
_NO_SITE = "(nothing)"


@dataclasses.dataclass(frozen=True, eq=False)
class CollapsedModel:
    """A particle holds the continuous sites alone.

    Attributes:
        likelihood_terms: Maps the sites and the whole particle to the likelihood's terms.
        sample_whole: Maps a key to a whole particle.
        fault: Is added to the log-likelihood; see `Verdict`.
    """

    program: Program
    summation: Summation
    likelihood_terms: Callable[[Sites, Values], Iterator[tuple[Site, jax.Array]]]
    sample_whole: Callable[[jax.Array], Values]
    fault: jax.Array | float

    def for_infer(self) -> Collapsed:
        """Return its functions."""
        return Collapsed((self.logprior, self.loglikelihood, self.sample_prior), self.complete)

    def logprior(self, particle: Values) -> jax.Array:
        """Return the marginal log prior density, shape ()."""
        if self._has_mixed_prior(particle):
            return self.summation.total(self._terms(particle, with_data=False))
        return self._continuous_prior(particle, self.summation.first_values())

    def loglikelihood(self, particle: Values) -> jax.Array:
        """Return the marginal log-likelihood, shape ()."""
        if self._has_mixed_prior(particle):
            return (
                self.summation.total(self._terms(particle)) - self.logprior(particle) + self.fault
            )
        return self.summation.total(self._terms(particle, with_continuous=False)) + self.fault

    def sample_prior(self, key: jax.Array) -> Values:
        """Return one particle drawn from the prior."""
        kept = {x: v for x, v in self.sample_whole(key).items() if x not in self.summation.names}
        return kept or {_NO_SITE: jnp.zeros(0)}

    def complete(
        self, key: jax.Array, particle: Values, with_data: jax.Array
    ) -> tuple[Values, jax.Array, jax.Array]:
        """See `Collapsed`."""
        whole = particle | self.summation.draw(key, self._terms(particle, with_data=with_data))
        whole.pop(_NO_SITE, None)
        sites = self.program.at(whole)
        total = sum(
            (jnp.sum(logs) for _, logs in self.likelihood_terms(sites, whole)), jnp.zeros(())
        )
        return whole, reading.logprior(sites, whole), total

    def is_misread(
        self, program: Program, names: list[str], key: jax.Array
    ) -> dict[str, jax.Array]:
        """A test for a `DrawCheck`: whether the sums would be wrong."""
        first, second = jax.random.split(key)
        whole = reading.release(program.draw(first))
        return dict.fromkeys(names, self.summation.is_misread(second, self._terms(whole)))

    def _terms(
        self, particle: Values, with_data: jax.Array | bool = True, with_continuous: bool = True
    ) -> Terms:
        def terms(values: Values) -> Iterator[tuple[Site, jax.Array]]:
            sites = self.program.at(whole := particle | values)
            for site in reading.latent(sites):
                if with_continuous or site["name"] in values:
                    yield site, reading.prior_terms(site, whole)
            for site, logs in self.likelihood_terms(sites, whole):
                yield site, logs if with_data is True else jnp.where(with_data, logs, 0)

        return terms

    def _continuous_prior(self, particle: Values, values: Values) -> jax.Array:
        sites = self.program.at(particle | values)
        return reading.logprior({x: site for x, site in sites.items() if x not in values}, particle)

    def _has_mixed_prior(self, particle: Values) -> bool:
        """Whether the prior of a continuous site may depend on a discrete one."""
        prior = jax.make_jaxpr(lambda values: self._continuous_prior(particle, values))
        program = prior(self.summation.first_values())
        reached = set(program.invars)
        for equation in program.eqns:
            if any(isinstance(x, Var) and x in reached for x in equation.invars):
                reached.update(equation.outvars)
        return any(isinstance(x, Var) and x in reached for x in program.outvars)
