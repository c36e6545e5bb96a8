"""Recompute the suite's least certain log Z values in float64, with NumPy and SciPy alone."""

import argparse

import numpy as np
from scipy import linalg, special, stats

from benchmarks import models, suite

RNG = np.random.default_rng(0)


def summarise(log_weights: np.ndarray) -> str:
    """Return the log of the mean weight, with its standard error."""
    weights = np.exp(log_weights - log_weights.max())
    stderr = weights.std() / weights.mean() / len(weights) ** 0.5
    return f"{log_weights.max() + np.log(weights.mean()):.4f} +- {stderr:.4f}"


def logistic(inputs: np.ndarray, labels: np.ndarray) -> str:
    """Importance sampling from a t law, moved from the mode to the weighted moments."""
    signed = np.where(labels, 1, -1)[:, None] * np.column_stack([np.ones(len(inputs)), inputs])
    mean = np.zeros(size := signed.shape[1])
    for _ in range(30):
        misses = special.expit(-signed @ mean)
        covariance = np.linalg.inv(np.eye(size) + signed.T * (misses * (1 - misses)) @ signed)
        mean += covariance @ (signed.T @ misses - mean)

    def weigh() -> tuple[np.ndarray, np.ndarray]:
        law = stats.multivariate_t(mean, covariance, df=50, seed=RNG)
        x = law.rvs(100_000)
        logs = stats.norm.logpdf(x).sum(axis=1) + special.log_expit(x @ signed.T).sum(axis=1)
        return x, logs - law.logpdf(x)

    for _ in range(3):
        x, log_weights = weigh()
        shares = special.softmax(log_weights)
        mean, covariance = shares @ x, np.cov(x.T, aweights=shares)
    return summarise(np.concatenate([weigh()[1] for _ in range(10)]))


def pines(num_runs: int = 512, num_steps: int = 300, angle: float = 0.8) -> str:
    """AIS from the variational Gaussian, by HMC that follows that Gaussian exactly."""
    counts, prior_mean, prior_covariance = suite.pines_data()
    precision = np.linalg.inv(prior_covariance)
    mean, variances = np.full(1600, prior_mean), np.zeros(1600)
    for _ in range(20):
        rates = np.exp(mean + variances / 2) / 1600
        covariance = np.linalg.inv(precision + np.diag(rates))
        mean += 0.5 * covariance @ (counts - rates - precision @ (mean - prior_mean))
        variances = np.diag(covariance)
    root, pull = linalg.cholesky(covariance, lower=True), precision @ (mean - prior_mean)
    constant = np.log(np.diag(root)).sum() + np.linalg.slogdet(precision)[1] / 2
    constant += counts @ mean - pull @ (mean - prior_mean) / 2

    def log_ratio(z: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the posterior over the Gaussian at `mean + root z`, with its gradient."""
        shift = z @ root.T
        expected = np.exp(mean + shift) / 1600
        terms = (counts - pull) * shift + rates * shift**2 / 2 - expected
        return constant + terms.sum(axis=1), (counts - pull + rates * shift - expected) @ root

    z, log_weights = RNG.normal(size=(num_runs, 1600)), np.zeros(num_runs)
    value, gradient = log_ratio(z)
    for temperature in np.arange(1, num_steps + 1) / num_steps:
        log_weights += value / num_steps
        momenta = RNG.normal(size=z.shape)
        turned = (z + 1j * (momenta + angle / 2 * temperature * gradient)) * np.exp(-1j * angle)
        new_value, new_gradient = log_ratio(turned.real.copy())
        new_momenta = turned.imag + angle / 2 * temperature * new_gradient
        energy = (z**2 + momenta**2 - turned.real**2 - new_momenta**2).sum(axis=1) / 2
        moves = np.log(RNG.uniform(size=num_runs)) < energy + temperature * (new_value - value)
        z[moves], value[moves], gradient[moves] = (
            turned.real[moves],
            new_value[moves],
            new_gradient[moves],
        )
    return summarise(log_weights)


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__).parse_args()
    print("ionosphere", logistic(*suite.ionosphere_data()), flush=True)
    print("pines", pines(), flush=True)
    for shape in models.LOGISTIC_LOG_EVIDENCES:
        print("logistic", shape, logistic(*models.logistic_data(*shape)), flush=True)
