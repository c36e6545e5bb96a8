"""A triangular map: each coordinate's mean and log scale are sparse polynomials of earlier ones.

It straightens correlations, curved ridges and funnels.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from probjax_ais.inference.importance.weighted import Weighted

_MAX_TERMS, _MAX_SCALE_TERMS = 8, 3
# Polynomials follow a coordinate this far beyond its fitted range, in standard deviations.
_REACH = 2.0
_MAX_LOG_SCALE = 20.0


class Conditional(NamedTuple):
    """The law of one coordinate, given the latent values and the factors of those before it.

    Attributes:
        slopes: Of its mean on the latent values.
        terms: The three factors of each further term of its mean, shape (3, k); 0 stands for 1.
        coefficients: Of those terms.
        rates: Of its log scale on the factors.
    """

    slopes: np.ndarray
    terms: np.ndarray
    coefficients: np.ndarray
    rates: np.ndarray

    def locate(self, latent: np.ndarray, factors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the mean and the log scale, given rows of shape (d, n) and (d + 1, n)."""
        mean = self.slopes @ latent[: len(self.slopes)]
        mean += self.coefficients @ factors[self.terms].prod(axis=0)
        log_scale = self.rates @ factors[: len(self.rates)]
        return mean, np.clip(log_scale, -2 * _MAX_LOG_SCALE, _MAX_LOG_SCALE)


class Triangular(NamedTuple):
    """Standardises the coordinates, takes them in `order`, and undoes each one's conditional.

    A factor is a standardised coordinate, held within its `limits` of shape (d, 2).
    """

    means: np.ndarray
    spreads: np.ndarray
    order: np.ndarray
    limits: np.ndarray
    conditionals: tuple[Conditional, ...]

    def forward(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        rows = ((points - self.means) / self.spreads).T[self.order]
        factors, latent = _factors(rows, self.limits), np.empty_like(rows)
        log_volume = np.full(len(points), -np.log(self.spreads).sum())
        for index, conditional in enumerate(self.conditionals):
            mean, log_scale = conditional.locate(latent, factors)
            latent[index] = (rows[index] - mean) * np.exp(-log_scale)
            log_volume -= log_scale
        return latent.T, log_volume

    def inverse(self, points: np.ndarray) -> np.ndarray:
        latent = np.ascontiguousarray(points.T)
        rows, factors = np.empty_like(latent), np.ones((len(latent) + 1, len(points)))
        for index, conditional in enumerate(self.conditionals):
            mean, log_scale = conditional.locate(latent, factors)
            rows[self.order[index]] = row = mean + latent[index] * np.exp(log_scale)
            factors[index + 1] = np.clip(row, *self.limits[index])
        return self.means + self.spreads * rows.T


def fit_triangular(data: Weighted, keeps_order: bool) -> tuple[Triangular, float]:
    """Fit by weighted least squares, term by term; also return the cost in nats."""
    rows = data.standardised().T
    order = np.arange(len(rows)) if keeps_order else _drivers_first(rows, data)
    rows = rows[order]
    limits = np.stack([rows.min(axis=1) - _REACH, rows.max(axis=1) + _REACH], axis=1)
    factors, latent = _factors(rows, limits), np.empty_like(rows)
    terms = np.array(list(_terms(len(rows)))).T
    products = factors[terms[0]] * factors[terms[1]] * factors[terms[2]]
    conditionals, cost = [], 0.0
    for index, row in enumerate(rows):
        known = np.searchsorted(terms[0], index, "right")
        earlier = latent[:index], factors[: index + 1], terms[:, :known], products[:known]
        conditional, own_cost = _fit_conditional(row, data, *earlier)
        mean, log_scale = conditional.locate(latent, factors)
        latent[index] = (row - mean) * np.exp(-log_scale)
        conditionals.append(conditional)
        cost += own_cost
    return Triangular(*data.moments(), order, limits, tuple(conditionals)), cost


def _factors(rows: np.ndarray, limits: np.ndarray) -> np.ndarray:
    return np.vstack([np.ones_like(rows[:1]), np.clip(rows, limits[:, :1], limits[:, 1:])])


def _terms(size: int) -> Iterator[tuple[int, int, int]]:
    """Yield the constant, then each factor with its cube and its products with those before."""
    yield 0, 0, 0
    for last in range(1, size):
        yield from ((last, other, 0) for other in range(last + 1))
        yield last, last, last


def _drivers_first(rows: np.ndarray, data: Weighted) -> np.ndarray:
    """Order the coordinates so that those which bend or scale others come before them."""
    weighted = rows * data.weights
    correlations = weighted @ rows.T  # Here and below, [i, j] is for i given j.
    curves = rows**2 - np.sum(weighted * rows**2, axis=1, keepdims=True) * rows - 1
    curves /= np.sqrt(curves**2 @ data.weights + 1e-12)[:, None]
    bends = (weighted @ curves.T) ** 2 / np.maximum(1 - correlations**2, 1e-12)
    gains = -np.log(np.maximum(1 - bends, 1e-6)) / 2
    logs = np.log(np.abs(rows) + 1e-3)
    gains += ((logs * data.weights) @ rows.T) ** 2 / 2
    gains = np.maximum(gains - 2 / data.num_effective, 0) * (1 - np.eye(len(rows)))
    left, order = list(range(len(rows))), []
    while left:
        among = gains[np.ix_(left, left)]
        lost = np.maximum(among - among.T, 0).max(axis=1)
        order.append(left.pop(np.argmin(lost - 1e-3 * among.sum(axis=0))))
    return np.array(order)


def _fit_conditional(
    row: np.ndarray,
    data: Weighted,
    latent: np.ndarray,
    factors: np.ndarray,
    terms: np.ndarray,
    products: np.ndarray,
) -> tuple[Conditional, float]:
    def fit_mean(weights: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray, float]:
        count = min(data.num_effective, weights.sum() ** 2 / np.sum(weights**2) * 2)
        return _sparse_regression(row, weights / weights.sum(), count, latent, products)

    slopes, chosen, coefficients, cost = fit_mean(data.weights)
    rates, scale_cost = _fit_rates(
        row - slopes @ latent - coefficients @ products[chosen], data, factors
    )
    if scale_cost:  # The points where the scale is least say most about the mean.
        log_scales = rates @ factors
        slopes, chosen, coefficients, cost = fit_mean(
            data.weights * np.exp(-2 * (log_scales - log_scales.min()))
        )
        residuals = row - slopes @ latent - coefficients @ products[chosen]
        rates, scale_cost = _fit_rates(residuals, data, factors)
    cost += scale_cost + 1
    rates[0] += min(cost / data.num_effective, 1)  # Fresh points lie further out than fitted ones.
    return Conditional(slopes, terms[:, chosen], coefficients, rates), cost


def _sparse_regression(
    row: np.ndarray, weights: np.ndarray, count: float, latent: np.ndarray, products: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray, float]:
    """Regress on all of `latent`, shrunk, and on the `products` that pay for themselves."""
    threshold = 2 * np.log(len(products)) + 3
    chosen, roots = [0], np.sqrt(weights)
    basis = np.linalg.qr((np.vstack([products[:1], latent]) * roots).T)[0].T
    residuals = row * roots - (basis @ (row * roots)) @ basis
    # Centred only: what the latent values explain of a product is taken off once it is tried.
    sizes = np.einsum("kn,kn,n->k", products, products, weights) - (products @ weights) ** 2
    is_open = (np.arange(len(products)) > 0) & (sizes > 1e-12)
    while len(chosen) <= _MAX_TERMS and len(basis) + 10 < count and is_open.any():
        overlaps = (products @ (residuals * roots)) ** 2 / np.maximum(sizes, 1e-12)
        tried = np.argsort(np.where(is_open, -overlaps, np.inf))[: min(6, is_open.sum())]
        news = products[tried] * roots
        news -= (news @ basis.T) @ basis
        news /= np.linalg.norm(news, axis=1, keepdims=True) + 1e-9
        # With the sandwich variance, since a few heavy points can fake a curve.
        changes = news @ residuals
        lefts = residuals - changes[:, None] * news
        noise = np.maximum(np.sum((news * lefts) ** 2, axis=1), np.sum(lefts**2, axis=1) / count)
        best = np.argmax(np.where(changes**2 > threshold * noise, np.abs(changes), -1))
        if not changes[best] ** 2 > threshold * noise[best]:
            break
        chosen.append(tried[best])
        is_open[tried[best]], basis, residuals = False, np.vstack([basis, news[best]]), lefts[best]

    design = np.vstack([latent, products[chosen]]) * roots
    gram, variance = design @ design.T, max(residuals @ residuals, 1e-24)
    gram += 1e-12 * np.diag(np.diag(gram) + 1e-12)
    pulls, num_slopes = design @ (row * roots), len(latent)
    inverse = np.linalg.inv(gram)
    # A ridge on each slope that is as strong as its own estimate is weak.
    strengths = (inverse @ pulls) ** 2 * max(count - len(gram), 1) / (variance * np.diag(inverse))
    kept = np.clip(1 - 1.5 / (strengths[:num_slopes] + 1e-9), 1e-9, 1)
    ridge = np.append((1 / kept - 1) / np.diag(inverse)[:num_slopes], np.zeros(len(chosen)))
    solution = np.linalg.solve(gram + np.diag(ridge), pulls)
    cost = 1.5 * kept.sum() + 1 + threshold / 2 * (len(chosen) - 1)
    return solution[:num_slopes], np.array(chosen), solution[num_slopes:], cost


def _fit_rates(
    residuals: np.ndarray, data: Weighted, factors: np.ndarray
) -> tuple[np.ndarray, float]:
    """Fit the log scale by scoring, on the factors that pay for themselves."""
    squares, weights = residuals**2 + 1e-24, data.weights
    threshold, chosen = np.log(len(factors)) + 3, [0]
    rates = np.log([weights @ squares]) / 2
    while len(chosen) < min(_MAX_SCALE_TERMS + 1, len(factors), data.num_effective / 15):
        log_scales = rates @ factors[chosen]
        distances = np.sqrt(squares) * np.exp(-log_scales)
        excesses = weights * (distances - weights @ distances)
        evidence = (factors @ excesses) ** 2 / (factors**2 @ excesses**2 + 1e-300)
        evidence[chosen] = 0
        if not evidence.max() > 1.5 * threshold:
            break
        chosen.append(int(np.argmax(evidence)))
        design = factors[chosen]
        projection = np.linalg.pinv((design * weights) @ design.T) @ (design * weights)
        rates = projection @ np.log(squares) / 2 + 0.6 * np.eye(len(chosen))[0]
        for _ in range(4):
            ratios = squares * np.exp(-2 * rates @ design)
            rates += projection @ (np.minimum(ratios, 25) - 1) / 2.5
        rates[0] += np.log(weights @ (squares * np.exp(-2 * rates @ design))) / 2
    spread = np.zeros(len(factors))
    spread[chosen] = rates
    return spread, threshold * (len(chosen) - 1)
