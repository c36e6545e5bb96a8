"""Small state-space models, and their exact answers."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy import stats

from benchmarks.state_space_models import grid_filter
from probjax_ais.ssm import Gaussian, Model

RNG = np.random.default_rng(0)

# A position and a velocity, with irregular gaps and correlated noise.
GAPS, TRACK = RNG.uniform(0.5, 2, 30), RNG.normal(size=(30, 2)).cumsum(axis=0)
SEEN = RNG.random((30, 2)) > 0.25
ROOT, NOISE = np.array([[0.5, 0], [0.3, 0.4]]), np.array([[1.0, 0], [0.5, 0.8]])
TRACKING = Model(
    lambda _: Gaussian(np.zeros(2), 2.0),
    lambda _, x, gap: Gaussian(jnp.stack([x[0] + gap * x[1], 0.8 * x[1]]), jnp.sqrt(gap) * ROOT),
    lambda _, x, gap: Gaussian(x, NOISE),
)


def tracking_posterior(last):
    """Return the log-likelihood and the moments of all states, given the rows up to `last`."""
    loadings = np.zeros((30, 2, 60))
    loadings[0, :, :2] = 2 * np.eye(2)
    for t in range(1, 30):
        loadings[t] = np.array([[1, GAPS[t]], [0, 0.8]]) @ loadings[t - 1]
        loadings[t, :, 2 * t : 2 * t + 2] = np.sqrt(GAPS[t]) * ROOT
    prior = loadings.reshape(60, 60) @ loadings.reshape(60, 60).T
    rows = np.flatnonzero(SEEN & (np.arange(30) <= last)[:, None])
    joint = (prior + np.kron(np.eye(30), NOISE @ NOISE.T))[np.ix_(rows, rows)]
    gain, y = np.linalg.solve(joint, prior[rows]).T, TRACK.ravel()[rows]
    moments = gain @ y, np.diag(prior - gain @ prior[rows])
    return stats.multivariate_normal.logpdf(y, cov=joint), *(x.reshape(30, 2) for x in moments)


class Poisson(NamedTuple):
    log_rate: jax.Array

    def sample(self, key):
        return jax.random.poisson(key, jnp.exp(self.log_rate))

    def log_prob(self, y):
        return y * self.log_rate - jnp.exp(self.log_rate) - jax.scipy.special.gammaln(y + 1.0)


# Counts whose log rate has a mean, which is the parameter, and a nonlinear pull towards it.
COUNTS, GRID = np.array([1, 0, 3, 5, 2, 0, 0, 1, 4, 7, 3, 2]), np.linspace(-8, 8, 401)
COUNTING = Model(
    lambda level: Gaussian(level, 1.0),
    lambda level, x, u: Gaussian(x - 0.5 * jnp.tanh(x - level), 0.5),
    lambda level, x, u: Poisson(x),
)


def counting_posterior(level, length=12):
    means = GRID - 0.5 * np.tanh(GRID - level)
    first, transition = (
        0.04 * stats.norm.pdf(GRID, *x) for x in ((level, 1), (means[:, None], 0.5))
    )
    return grid_filter(first, transition, stats.poisson.pmf(COUNTS[:length, None], np.exp(GRID)))


def level_posterior(length=12):
    """Return log Z, and the means of the level and of the path, under a standard normal prior."""
    levels = np.linspace(-4, 4, 41)
    found = [counting_posterior(level, length) for level in levels]
    masses = 0.2 * stats.norm.pdf(levels) * np.exp([x[0] for x in found])
    shares = masses / masses.sum()
    return np.log(masses.sum()), shares @ levels, shares @ [x[2] @ GRID for x in found]


class Switch(NamedTuple):
    """A regime that can only be simulated."""

    chance: jax.Array

    def sample(self, key):
        return jax.random.bernoulli(key, self.chance).astype(jnp.int32)


SIGNALS = np.array([0.1, -0.5, 2.2, 1.7, 2.5, 0.3, 1.1, -0.2])
SWITCHING = Model(
    lambda _: {"regime": Switch(0.3), "blur": Gaussian(0.0, 0.6)},
    lambda _, x, u: {"regime": Switch(0.2 + 0.7 * x["regime"]), "blur": Gaussian(0.0, 0.6)},
    lambda _, x, u: Gaussian(2 * x["regime"] + x["blur"], 0.8),
)
SWITCHING_POSTERIOR = grid_filter(
    np.array([0.7, 0.3]),
    np.array([[0.8, 0.2], [0.1, 0.9]]),
    stats.norm.pdf(SIGNALS[:, None], [0, 2]),
)
