"""Ordinary models that break samplers, written as a new user would, with their exact log Z."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.stats import beta, gamma, norm, poisson, uniform
from jax.tree_util import Partial
from scipy import stats

from tests.helpers import normal_prior, normals


def quantiles(count):
    return stats.norm.ppf((np.arange(count) + 0.5) / count)


def standard(size, loglikelihood):
    return normal_prior, loglikelihood, normals(size)


def box(low, high, size, loglikelihood):
    logprior = lambda x: uniform.logpdf(x, low, high - low).sum()
    return logprior, loglikelihood, lambda key: jax.random.uniform(key, (size,), float, low, high)


def mixture(*parts):
    """The log density of parts (share, mean, scale), each the same in every coordinate."""
    return lambda x: jax.nn.logsumexp(
        jnp.stack([np.log(share) + norm.logpdf(x, *shape).sum() for share, *shape in parts])
    )


def posterior(size, *parts):
    return standard(size, lambda x: mixture(*parts)(x) - normal_prior(x))


def dates(subtract):
    times = 2459000 + np.arange(50) / 49
    fit = lambda t, y, slope: norm.logpdf(y, slope * subtract(t, 2459000), 0.02)
    return standard(1, Partial(fit, times, 0.7 * (times - 2459000)))


def poles(mirror):
    return box(0, 1, 2, lambda x: beta.logpdf(x, *mirror(np.array([[0.7, 0.15], [1.3, 0.8]]))))


def centred(size):
    def logprior(x):
        return normal_prior(x[:2]) + norm.logpdf(x[2:], x[0], jnp.exp(x[1])).sum()

    def sample_prior(key):
        z = jax.random.normal(key, (size + 2,))
        return z.at[2:].set(z[0] + jnp.exp(z[1]) * z[2:])

    return logprior, lambda x: norm.logpdf(1.05 * quantiles(size), x[2:]), sample_prior


COUNTS = np.round(1e5 + np.sqrt(1e5) * quantiles(20))
APART = (0.5, 2, 0.3), (0.5, -2, 0.1)
NEEDLE = (0.5, 0, 1), (0.5, 1, 0.01)

NEED_FLOAT64 = {
    "dates narrowed by JAX": (dates(jnp.subtract), 144.0854),
    "large counts": (standard(1, lambda r: poisson.logpmf(COUNTS, 1e5 * jnp.exp(r))), -150.1527),
    "a sharp date": (box(2459000, 2459001, 1, lambda t: norm.logpdf(2459000.5, t, 0.001)), 0),
    "overflow": (
        (
            lambda r: norm.logpdf(r, 0, 20),
            lambda r: jnp.log(jnp.exp(r) ** 3 * jnp.exp(-jnp.exp(r)) / 6),
            lambda key: 20 * jax.random.normal(key),
        ),
        -5.0148,
    ),
    "underflow": (
        standard(1, lambda x: jnp.log(jnp.prod(norm.pdf(quantiles(60), x)))),
        stats.multivariate_normal.logpdf(quantiles(60), cov=1 + np.eye(60)),
    ),
    "a vague gamma prior": (
        (
            lambda t: gamma.logpdf(t, 0.01, scale=100),
            lambda t: norm.logpdf(quantiles(10), 0, t**-0.5),
            lambda key: 100 * jax.random.gamma(key, 0.01),
        ),
        -18.0748,
    ),
    "a pole at 1": (poles(np.flipud), 0),
}
FINE_IN_FLOAT32 = {
    "dates": (dates(np.subtract), 144.0854),
    "a pole at 0": (poles(np.asarray), 0),
    "a huge penalty": (
        standard(22, lambda x: jnp.where(jnp.abs(x[0]) < 0.001, normal_prior(x), -1e30)),
        -34.6282,
    ),
    "a narrow mode apart": (posterior(10, *APART), 0),
    "a spike inside a mode": (posterior(10, (0.01, 0, 0.1), (0.99, 0, 0.01)), 0),
    "a needle": (posterior(2, *NEEDLE), 0),
    "egg box": (box(0, 10 * np.pi, 5, lambda x: (2 + jnp.prod(jnp.cos(x / 2))) ** 5), 226.191),
    "a centred hierarchy": (centred(100), -149.7047),
}
