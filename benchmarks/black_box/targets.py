"""The targets on which calls are compared with those of nested samplers."""

import json
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy import integrate, special, stats

from benchmarks.models import data_file, read_table
from benchmarks.suite import ionosphere_data


class Target(NamedTuple):
    """A SciPy distribution for each coordinate, a likelihood of rows (n, d), and log Z."""

    marginals: list[Any]
    loglikelihood: Callable[[np.ndarray], np.ndarray]
    log_evidence: float
    periodic: tuple[int, ...] = ()

    def transform(self, cube: np.ndarray) -> np.ndarray:
        """Map rows of the unit cube to the prior."""
        return np.stack([x.ppf(u) for x, u in zip(self.marginals, cube.T, strict=True)], axis=-1)


def log_normal(x: Any, mean: Any, scale: Any) -> np.ndarray:
    """Return the log density of independent normals, summed over the last axis."""
    return np.sum(-(((x - mean) / scale) ** 2) / 2 - np.log(scale) - np.log(2 * np.pi) / 2, -1)


def logistic(inputs: np.ndarray, labels: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
    """Return the likelihood of a logistic regression, whose first weight is the intercept."""
    signed = np.column_stack([np.ones(len(inputs)), inputs]) * np.where(labels, 1, -1)[:, None]
    return lambda x: special.log_expit(x @ signed.T).sum(-1)


def rosenbrock_pairs() -> Target:
    def loglikelihood(x: np.ndarray) -> np.ndarray:
        a, b = x[:, ::2], x[:, 1::2]
        return -np.sum(10 * (a**2 - b) ** 2 + (a - 1) ** 2, -1)

    return Target([stats.norm(0, 3)] * 10, loglikelihood, -21.4021)


def rosenbrock_chain(size: int = 10) -> Target:
    """Each coordinate is tied to the next, so the integral is a product of matrices."""

    def link(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return -100 * (b - a**2) ** 2 - (1 - a) ** 2

    grid = (np.arange(1000) + 0.5) / 100 - 5
    kernel = np.exp(link(grid[:, None], grid)) / len(grid)
    exact = np.log(np.linalg.matrix_power(kernel, size - 1).sum() / len(grid))
    marginals = [stats.uniform(-5, 10)] * size
    return Target(marginals, lambda x: link(x[:, :-1], x[:, 1:]).sum(-1), exact)


def log_gamma(size: int) -> Target:
    """Four modes, in which half the coordinates are skewed."""

    def skewed(x: np.ndarray, mean: float) -> np.ndarray:
        return 30 * (x - mean) - np.exp(30 * (x - mean)) + np.log(30)

    def loglikelihood(x: np.ndarray) -> np.ndarray:
        first = np.logaddexp(skewed(x[:, 0], 1 / 3), skewed(x[:, 0], 2 / 3))
        second = np.logaddexp(*(log_normal(x[:, 1:2], mean, 1 / 30) for mean in (1 / 3, 2 / 3)))
        rest = skewed(x[:, 2 : size // 2 + 1], 2 / 3).sum(-1)
        return first + second + rest + log_normal(x[:, size // 2 + 1 :], 2 / 3, 1 / 30) - np.log(4)

    return Target([stats.uniform()] * size, loglikelihood, 0.0)


def pima() -> Target:
    table = read_table("pima532.csv", "the R package MASS, as Pima.tr and Pima.te")
    inputs = table[1:, [list(table[0]).index(x) for x in ("npreg", "glu", "bmi", "ped")]]
    inputs = stats.zscore(inputs.astype(float), ddof=1)
    return Target([stats.norm(0, 10)] * 5, logistic(inputs, table[1:, -1] == "1"), -257.233)


def ionosphere() -> Target:
    return Target([stats.norm()] * 35, logistic(*ionosphere_data()), -111.610)


def radiata() -> Target:
    table = read_table("radiata_pine.csv", "Williams (1959), Regression Analysis")[1:].astype(float)

    def loglikelihood(x: np.ndarray) -> np.ndarray:
        noise = x[:, 2:] ** -0.5
        a, b = 3000 + x[:, :1] * noise / 0.06**0.5, 185 + x[:, 1:2] * noise / 6**0.5
        return log_normal(table[:, 0], a + b * (table[:, 1] - table[:, 1].mean()), noise)

    marginals = [stats.norm(), stats.norm(), stats.gamma(3, scale=1 / 180_000)]
    return Target(marginals, loglikelihood, -310.128286)


def eight_schools() -> Target:
    y, sd = np.array([[28, 8, -3, 7, -1, 1, 18, 12], [15, 10, 16, 11, 9, 11, 10, 18]])
    marginals = [stats.norm(0, 5), stats.halfcauchy(scale=5), *[stats.norm()] * 8]
    return Target(marginals, lambda x: log_normal(y, x[:, :1] + x[:, 1:2] * x[:, 2:], sd), -31.3113)


def neal_mixture() -> Target:
    def loglikelihood(x: np.ndarray) -> np.ndarray:
        wide, narrow = np.sum((x - 1) ** 2, -1) / 0.02, np.sum((x + 1) ** 2, -1) / 0.005
        return np.logaddexp(-wide, np.log(128) - narrow) - log_normal(x, 0, 1)

    return Target([stats.norm()] * 6, loglikelihood, -7.203267)


def funnel() -> Target:
    def loglikelihood(x: np.ndarray) -> np.ndarray:
        v, rest = x[:, :1], x[:, 1:]
        return log_normal(v, 0, 3) + log_normal(rest, 0, np.exp(v / 2)) - log_normal(x, 0, 1)

    return Target([stats.norm()] * 10, loglikelihood, 0.0)


def lynx_hare() -> Target:
    data = json.loads(data_file("posteriordb/lynx_hare.json", "posteriordb").read_bytes())["data"]
    times, logs = np.append(0.0, data["ts"]), np.log(np.vstack([data["y_init"], data["y"]]))

    def rates(z: np.ndarray, time: float, a: float, b: float, c: float, d: float) -> Any:
        return a - b * np.exp(z[1]), d * np.exp(z[0]) - c

    def loglikelihood(x: np.ndarray) -> float:
        path = integrate.odeint(rates, np.log(x[4:6]), times, tuple(x[:4]), rtol=1e-6, atol=1e-6)
        return np.nan_to_num(log_normal(logs, path, x[6:]).sum() - logs.sum(), nan=-np.inf)

    growth, meeting = stats.truncnorm(-2, np.inf, 1, 0.5), stats.truncnorm(-1, np.inf, 0.05, 0.05)
    start, noise = stats.lognorm(1, scale=10), stats.lognorm(1, scale=np.exp(-1))
    marginals = [growth, meeting, growth, meeting, start, start, noise, noise]
    return Target(marginals, lambda rows: np.array(list(map(loglikelihood, rows))), -146.685)


TARGETS: dict[str, Callable[[], Target]] = {
    "radiata": radiata,
    "pima": pima,
    "Neal's mixture": neal_mixture,
    "lynx and hare": lynx_hare,
    "eight schools": eight_schools,
    "funnel": funnel,
    "Rosenbrock pairs": rosenbrock_pairs,
    "Rosenbrock chain": rosenbrock_chain,
    "LogGamma 10": lambda: log_gamma(10),
    "LogGamma 30": lambda: log_gamma(30),
    "ionosphere": ionosphere,
}
