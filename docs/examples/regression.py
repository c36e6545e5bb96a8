"""Does a line or a parabola explain the data? Compare their evidence, and read the posterior."""

import jax
import jax.numpy as jnp
from jax.scipy.stats import multivariate_normal, norm
from jax.tree_util import Partial

import probjax_ais as pa

NOISE = 0.3
inputs = jnp.linspace(-1, 1, 40)
outputs = 0.5 - inputs + 0.8 * inputs**2 + NOISE * jax.random.normal(jax.random.key(0), (40,))


def logprior(weights):
    return norm.logpdf(weights).sum()


def loglikelihood(design, weights):
    return norm.logpdf(outputs, design @ weights, NOISE).sum()


def sample_prior(key):
    return jax.random.normal(key, (3,))


results = {}
for name, degree in [("line", 1), ("parabola", 2)]:
    # The line ignores its third weight. With one shape of data, both share a compiled program.
    design = jnp.vander(inputs, 3, increasing=True) * (jnp.arange(3) <= degree)
    model = logprior, Partial(loglikelihood, design), sample_prior
    results[name] = pa.infer(jax.random.key(degree), *model, tolerance=0.01)
    covariance = design @ design.T + NOISE**2 * jnp.eye(len(inputs))
    exact = multivariate_normal.logpdf(outputs, jnp.zeros_like(outputs), covariance)
    print(f"The {name}, whose exact log Z is {exact:.4f}:\n{results[name].summary()}\n")

print(pa.compare(results))
