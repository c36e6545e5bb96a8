"""Targets by which no setting was chosen. Each is drawn from a seed."""

from collections.abc import Callable

import numpy as np
from scipy import special, stats

from benchmarks.black_box.targets import Target, log_normal


def _box(size: int, half_width: float) -> tuple[list, float]:
    return [stats.uniform(-half_width, 2 * half_width)] * size, -size * np.log(2 * half_width)


def _root(rng: np.random.Generator, size: int, low: float, high: float) -> np.ndarray:
    return stats.ortho_group.rvs(size, random_state=rng) * np.exp(rng.uniform(low, high, size))


def _whitened(x: np.ndarray, root: np.ndarray) -> tuple[np.ndarray, float]:
    return np.linalg.solve(root, x.T).T, -np.linalg.slogdet(root)[1]


def modes(size: int, count: int, rng: np.random.Generator) -> Target:
    """Tilted Gaussians of unequal widths and weights."""
    means, shares = rng.uniform(-6, 6, (count, size)), rng.dirichlet(np.full(count, 4))
    roots = [_root(rng, size, scale - 0.5, scale + 0.5) for scale in rng.uniform(-1.5, -1, count)]

    def loglikelihood(x: np.ndarray) -> np.ndarray:
        parts = map(_whitened, x - means[:, None], roots)
        return special.logsumexp([log_normal(z, 0, 1) + v for z, v in parts], 0, shares[:, None])

    marginals, exact = _box(size, 10)
    return Target(marginals, loglikelihood, exact)


def ridge(size: int, rng: np.random.Generator) -> Target:
    """A Gaussian in which up to three coordinates follow a sine of another."""
    root, count = _root(rng, size, -1, 0), min(size // 2, 3)
    scales = np.exp(rng.uniform(-2, -1, count))

    def loglikelihood(x: np.ndarray) -> np.ndarray:
        x = x.copy()
        x[:, -count:] = (x[:, -count:] - 2 * np.sin(1.5 * x[:, :count])) / scales
        z, log_volume = _whitened(x, root)
        return log_normal(z, 0, 1) + log_volume - np.log(scales).sum()

    marginals, exact = _box(size, 8)
    return Target(marginals, loglikelihood, exact)


def student(size: int, rng: np.random.Generator) -> Target:
    """A tilted t law of five degrees of freedom."""
    root = _root(rng, size, -3, -1)
    law = stats.multivariate_t(rng.uniform(-3, 3, size), root @ root.T, df=5)
    marginals, exact = _box(size, 10)
    return Target(marginals, lambda x: np.atleast_1d(law.logpdf(x)), exact)


def counts(size: int, rng: np.random.Generator) -> Target:
    """Poisson rates with few counts, under gamma priors."""
    shapes = rng.uniform(0.5, 2, size)
    seen = rng.poisson(5 * rng.gamma(shapes))
    exact = stats.nbinom.logpmf(seen, shapes, 1 / 6).sum()
    marginals = list(map(stats.gamma, shapes))
    return Target(marginals, lambda x: stats.poisson.logpmf(seen, 5 * x).sum(-1), exact)


def decay(rng: np.random.Generator) -> Target:
    """Two decays whose rates can swap. Given the rates, the amplitudes are Gaussian."""
    times = np.linspace(0, 5, 25)
    y = rng.normal(np.exp(-0.4 * times) + np.exp(-rng.uniform(1.5, 4) * times), 0.03)

    def loglikelihood(x: np.ndarray) -> np.ndarray:
        return log_normal(y, np.sum(x[:, :2, None] * np.exp(-x[:, 2:, None] * times), 1), 0.03)

    rate = stats.loguniform(0.05, 20)
    curves = np.exp(-rate.ppf((np.arange(1500) + 0.5) / 1500)[:, None] * times) / 0.03
    cross, pulls = curves @ curves.T, curves @ y / 0.03
    own = np.diag(cross) + 1
    determinants = np.outer(own, own) - cross**2
    fits = np.outer(pulls**2, own) + np.outer(own, pulls**2) - 2 * cross * np.outer(pulls, pulls)
    logs = (fits / determinants - np.log(determinants)) / 2 + log_normal(y, 0, 0.03)
    marginals = [stats.norm(), stats.norm(), rate, rate]
    return Target(marginals, loglikelihood, special.logsumexp(logs) - np.log(logs.size))


FAMILIES: dict[str, Callable[[np.random.Generator], Target]] = {
    "5 modes in 2": lambda rng: modes(2, 5, rng),
    "3 modes in 8": lambda rng: modes(8, 3, rng),
    "2 modes in 16": lambda rng: modes(16, 2, rng),
    "a ridge in 2": lambda rng: ridge(2, rng),
    "ridges in 12": lambda rng: ridge(12, rng),
    "two decays in 4": decay,
    "a t law in 12": lambda rng: student(12, rng),
    "counts in 30": lambda rng: counts(30, rng),
}
