"""Coordinates that are Gaussian given a scale, as the effects of a hierarchical model are.

Given w, a power of that scale, their score is `-(A + w B) x + c + sqrt(w) e + w f`, so a
regression finds all of these exactly. One change of basis makes both A and B diagonal.
"""

import math

import jax

from probjax_ais._jax import control
from probjax_ais._jax.arrays import add_at, finite_or_zero, invert_lower, product, xp
from probjax_ais._jax.control import select
from probjax_ais.core.pytrees import pytree_dataclass
from probjax_ais.population.fusion import materialise
from probjax_ais.references.coupling import best_predictors
from probjax_ais.references.pool import Pool
from probjax_ais.references.student import Gaussian
from probjax_ais.references.warp import Driven, Placing, Warp

# Beyond this many coordinates, each keeps its own axis.
MAX_BASIS_SIZE = 256
# Scales stay this many times above rounding, or draws would not follow the density.
_ROUNDING_MARGIN = 1e3
_MIN_POINTS, _POINTS_PER_COORDINATE = 1024, 8
# A weaker correlation with a driver may be the pool's noise.
_MIN_CORRELATION = 0.15
# Scales that vary less than this are no funnel, and a t law serves them better.
_MIN_LOG_SCALE_SPREAD = 0.2
_NUM_STEPS = 8
_RIDGE = 1e-5


@pytree_dataclass
class Basis(Warp):
    """The affine map of a `Gaussian`, if `is_used`."""

    gaussian: Gaussian
    is_used: jax.Array

    @classmethod
    def identity(cls, size: int) -> "Basis":
        """Return the basis that changes nothing."""
        return cls(Gaussian.standard(size), xp.array(False))

    @property
    def is_active(self) -> jax.Array:
        return self.is_used

    def apply(self, inner: jax.Array) -> jax.Array:
        return self.gaussian.place(inner)

    def undo(self, columns: jax.Array) -> tuple[jax.Array, jax.Array]:
        return self.gaussian.whiten(columns), self.gaussian.log_volume + xp.zeros_like(columns[0])

    def inner_scores(self, columns: jax.Array, scores: jax.Array) -> jax.Array:
        return product(self.gaussian.root.T, scores)

    def outer_scores(self, columns: jax.Array, inner_scores: jax.Array) -> jax.Array:
        return product(self.gaussian.inverse_root.T, inner_scores)


@pytree_dataclass
class Hierarchy(Driven):
    """With `w = exp(rate * (driver - driver_mean))`, gives a standard normal coordinate the
    precision `a + w b` and the mean `(c + sqrt(w) e + w f) / precision`.

    Attributes:
        precisions: a and b, shape (2, d, 1). The other fields have shape (d, 1).
        pulls: c, e and f, shape (3, d, 1).
    """

    drivers: jax.Array
    driver_means: jax.Array
    rates: jax.Array
    precisions: jax.Array
    pulls: jax.Array

    @classmethod
    def identity(cls, size: int) -> "Hierarchy":
        """Return the hierarchy that changes nothing."""
        zeros = xp.zeros((size, 1), float)
        precisions, pulls = xp.stack([zeros + 1, zeros]), xp.stack([zeros] * 3)
        return cls(zeros.astype(xp.int32), zeros, zeros, precisions, pulls)

    @property
    def is_active(self) -> jax.Array:
        return xp.any(self.rates != 0)

    @property
    def is_driver(self) -> jax.Array:
        """Which coordinates drive another, shape (d, 1)."""
        return add_at(xp.zeros_like(self.rates), self.drivers[:, 0], xp.abs(self.rates)) > 0

    def placing(self, driving: jax.Array) -> tuple[Placing, Placing]:
        logs = self.rates * (driving - self.driver_means)
        root = materialise(_root_of_power(logs))
        (a, b), (c, e, f), w = self.precisions, self.pulls, root**2
        variances = materialise(1 / (a + w * b))
        means, share = (c + root * e + w * f) * variances, w * b * variances
        rates = xp.where(xp.abs(logs) < _max_log_power(), self.rates, 0)
        drift = (root * e / 2 + w * f) * variances - means * share
        return Placing(means, xp.log(variances) / 2), Placing(rates * drift, -rates * share / 2)


def guess_drivers(pool: Pool) -> tuple[jax.Array, jax.Array]:
    """Return each coordinate's likeliest driver and its rate, or 0 if it has none; both (d, 1)."""
    pool = _thinned(pool)
    spreads = xp.std(pool.columns, axis=1, keepdims=True)
    points = materialise((pool.columns - xp.mean(pool.columns, axis=1, keepdims=True)) / spreads)
    logs = finite_or_zero(xp.log(xp.abs(pool.scores)))
    logs = materialise(logs - xp.mean(logs, axis=1, keepdims=True))
    drivers, slopes = best_predictors(logs, points)
    gains = finite_or_zero(slopes**2 / xp.mean(logs**2, axis=1, keepdims=True))
    gains = xp.where(gains > _MIN_CORRELATION**2, gains, 0)
    rows = drivers[:, 0]
    is_driven = gains > add_at(xp.zeros_like(gains), rows, gains)
    return drivers, xp.where(is_driven & ~is_driven[rows], 2 * slopes / spreads[rows], 0)


def fit_basis(
    pool: Pool, drivers: jax.Array, rates: jax.Array
) -> tuple[Basis, tuple[jax.Array, jax.Array]]:
    """Return axes that are independent given the commonest driver, with their drivers and rates.

    That driver becomes the first coordinate.
    """
    pool, size = _thinned(pool), len(rates)
    chosen = xp.argmax(add_at(xp.zeros_like(rates), drivers[:, 0], xp.abs(rates)))
    is_driver, is_theirs = xp.arange(size) == chosen, (drivers == chosen) & (rates != 0)
    means = xp.median(pool.columns, axis=1, keepdims=True)
    spreads = xp.median(xp.abs(pool.columns - means), axis=1, keepdims=True)
    points = (pool.columns - means) / spreads
    others, scores = (xp.where(is_driver[:, None], 0, x) for x in (points, pool.scores * spreads))
    rate = xp.mean(rates, where=is_theirs) * spreads[chosen]
    rate, precisions, _ = _regress(others[None], scores[None], points[chosen][None], rate[None])

    own = xp.diag(is_driver.astype(points.dtype))
    a, b = ((x[0] + x[0].T) / 2 for x in precisions)
    factor = xp.linalg.cholesky(a + b + own)
    inverse = invert_lower(factor)
    shares = product(product(inverse, b), inverse.T)
    # An eigenvalue below all the others, whatever the fit, sorts the driver first.
    vectors = xp.linalg.eigh(shares - own * (1 + xp.max(xp.sum(xp.abs(shares), axis=1))))[1]
    # Rounding must not let the wide coordinates leak into the driver.
    is_first = xp.arange(size) == 0
    vectors = xp.where(is_driver[:, None] | is_first, is_driver[:, None] & is_first, vectors)
    gaussian = Gaussian(
        means[:, 0],
        spreads * product(inverse.T, vectors),
        product(vectors.T, factor.T) / spreads.T,
        xp.sum(xp.log(spreads)) - xp.sum(xp.log(xp.diag(factor))),
    )
    rates = xp.where(xp.arange(size)[:, None] > 0, rate, 0)
    return Basis(gaussian, xp.array(True)), (xp.zeros_like(drivers), rates)


def fit_hierarchy(pool: Pool, drivers: jax.Array, rates: jax.Array) -> Hierarchy:
    """Fit each coordinate whose first guess at a rate is not 0."""
    pool = _thinned(pool)
    means = xp.mean(pool.columns, axis=1, keepdims=True)
    driver_means = means[drivers[:, 0]]
    driving = pool.columns[drivers[:, 0]] - driver_means
    # About the points where it is narrowest, or a neck would be lost in rounding.
    sharpness = _root_of_power(rates * driving) ** 2
    centres = xp.sum(sharpness * pool.columns, 1, keepdims=True) / sharpness.sum(1, keepdims=True)
    spreads = 1 / xp.median(xp.abs(pool.scores), axis=1, keepdims=True)
    points, scores = (pool.columns - centres) / spreads, pool.scores * spreads
    found, precisions, pulls = _regress(points[:, None], scores[:, None], driving, rates)

    a, b = (xp.maximum(x[:, 0], 0) / spreads**2 for x in precisions)
    c, e, f = (x / spreads for x in pulls)
    pulls = xp.stack([c + a * centres, e, f + b * centres])
    hierarchy = Hierarchy(drivers, driver_means, found, xp.stack([a, b]), pulls)
    is_sound = (rates != 0) & (a + b > 0) & xp.isfinite(found + a + b + c + e + f)
    log_scales = hierarchy.placing(driving + driver_means)[0].log_scales
    is_funnel = xp.any(
        is_sound & (xp.std(log_scales, axis=1, keepdims=True) > _MIN_LOG_SCALE_SPREAD)
    )
    return select(is_sound & is_funnel, hierarchy, Hierarchy.identity(len(rates)))


def _regress(
    points: jax.Array, scores: jax.Array, driving: jax.Array, rates: jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Fit k groups of m coordinates by Gauss-Newton steps.

    Takes points and scores (k, m, n), drivers (k, n) and rates (k, 1). Returns the rates, A and B
    as (2, k, m, m), and c, e and f as (3, k, m).
    """
    count, size, _ = points.shape
    driving, ones = driving[:, None], xp.ones_like(points[:, :1])
    largest_change = 0.5 / xp.std(driving, axis=2)

    def improve(index: jax.Array, fit: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        rates, coefficients = fit
        root = materialise(_root_of_power(rates[..., None] * driving))
        w = root**2
        features = xp.concatenate([-points, -w * points, ones, root, w], axis=1)
        # All points count alike at first. Then those in the neck, where errors cost most, lead.
        sizes = xp.max(xp.abs(features), axis=1, keepdims=True)
        units = xp.where(index < _NUM_STEPS // 2, 1 / sizes, 1 / xp.sqrt(sizes))
        features = materialise(units * features)
        powers = xp.asarray([0] * size + [1] * size + [0, 0.5, 1], features.dtype)
        residuals = units * scores - product(coefficients, features)
        drifts = driving * product(coefficients * powers, features)

        norms = xp.sqrt(xp.sum(features**2, axis=2, keepdims=True))
        normal = materialise(xp.where(norms > 0, features / norms, 0))
        gram = product(normal, normal.mT) + _RIDGE * xp.eye(2 * size + 3, dtype=normal.dtype)
        both = xp.concatenate([residuals, drifts], axis=1)
        solved = xp.linalg.solve(gram, product(normal, both.mT)).mT
        left = both - product(solved, normal)
        change = xp.sum(left[:, :size] * left[:, size:], (1, 2)) / xp.sum(
            left[:, size:] ** 2, (1, 2)
        )
        change = xp.clip(finite_or_zero(change)[:, None], -largest_change, largest_change)
        change = change * (index < _NUM_STEPS - 1)
        steps = (solved[:, :size] - change[..., None] * solved[:, size:]) / norms.mT
        return rates + change, coefficients + finite_or_zero(steps)

    first = rates, xp.zeros((count, size, 2 * size + 3), points.dtype)
    rates, coefficients = control.fori_loop(0, _NUM_STEPS, improve, first)
    precisions = xp.stack([coefficients[..., :size], coefficients[..., size : 2 * size]])
    return rates, precisions, xp.moveaxis(coefficients[..., 2 * size :], -1, 0)


def _root_of_power(logs: jax.Array) -> jax.Array:
    return xp.exp(xp.clip(logs, -_max_log_power(), _max_log_power()) / 2)


def _max_log_power() -> float:
    return -2 * math.log(_ROUNDING_MARGIN * xp.finfo(xp.result_type(float)).eps)


def _thinned(pool: Pool) -> Pool:
    size, count = pool.columns.shape
    stride = math.ceil(count / max(_MIN_POINTS, _POINTS_PER_COORDINATE * size))
    return jax.tree.map(lambda x: x[..., ::stride], pool)
