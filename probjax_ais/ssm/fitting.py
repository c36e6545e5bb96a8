"""Fitting twists: a linear Gaussian model that is near the true one where the states will be.

Each observation gets a Gaussian factor with its expected gradient and curvature under the
smoothing marginals, and each transition is regressed likewise. Nothing here is random.
"""

from functools import partial
from statistics import NormalDist
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from probjax_ais._jax.control import select
from probjax_ais.core.compilation import compiled
from probjax_ais.core.pytrees import PyTree
from probjax_ais.densities.density import has_reverse_mode
from probjax_ais.population.particles import draw_many, lower
from probjax_ais.ssm import model as calls
from probjax_ais.ssm.model import Model
from probjax_ais.ssm.series import Series
from probjax_ais.ssm.small import cholesky, eigh, invert_lower, times
from probjax_ais.ssm.step import Scene
from probjax_ais.ssm.twist import Twist

_MAX_SIZE, _MAX_ITERATIONS = 32, 20
_NUM_GUESSES = 16
# In predicted standard deviations: the longest change of a mean, and one that ends the fit.
_MAX_CHANGE, _CONVERGED = 3.0, 0.02
# A twist could hide a mode if over this share of times have a convex likelihood or a bent mean.
_MAX_UNSUITED = 0.02
_EXACT = 1e-6


class Normal(NamedTuple):
    """A mean (d,) and a lower root of the covariance (d, d)."""

    mean: jax.Array
    root: jax.Array


class Linear(NamedTuple):
    """A transition to a normal law of mean `mean + matrix @ (x - origin)` and this root.

    Attributes:
        bend: The variance that the line leaves out, in units of the noise's.
    """

    origin: jax.Array
    mean: jax.Array
    matrix: jax.Array
    root: jax.Array
    bend: jax.Array

    def mean_at(self, x: jax.Array) -> jax.Array:
        return self.mean + times(self.matrix, x - self.origin)


class Fit(NamedTuple):
    """The factors for each time, which are constant unless `is_usable`.

    Attributes:
        twists: Of that observation and all later ones.
        sites: Of that observation alone.
        is_exact: Whether the model is linear and Gaussian.
    """

    twists: Twist
    sites: Twist
    lines: Linear
    is_usable: jax.Array
    is_exact: jax.Array


@compiled
def fit_if_possible(model: Model, theta: PyTree, series: Series) -> Fit | None:
    """Return the twists of a model that allows them."""
    return fit(model, theta, series) if can_twist(model, theta, series) else None


def can_twist(model: Model, theta: PyTree, series: Series) -> bool:
    """Whether the state is a small array with a Gaussian transition, and a gradient to follow."""
    row = lower(series)
    x = calls.draw(model.initial, jax.random.key(0), theta)
    law = calls.gaussian(model.transition, theta, x, row.inputs)
    if law is None or not isinstance(x, jax.Array) or x.shape != jnp.shape(law.mean):
        return False
    scene = Scene(model, theta, row, jnp.array(True))
    return x.size <= _MAX_SIZE and has_reverse_mode(scene.loglikelihood, x)


def fit(model: Model, theta: PyTree, series: Series) -> Fit:
    """Fit a model that `can_twist`."""
    draws = draw_many(lambda key: calls.draw(model.initial, key, theta), jax.random.key(0), 64)
    shape, law = draws.shape[1:], calls.gaussian(model.initial, theta)
    first = Normal(*law.flat()) if law else _moments(draws.reshape(64, -1), jnp.full(64, 1 / 64))
    scenes = jax.tree.map(jnp.asarray, series).filled(), jnp.arange(series.length) == 0

    def site(scene: PyTree, at: Normal) -> tuple[Twist, jax.Array, jax.Array]:
        return _site(Scene(model, theta, *scene), shape, at)

    def line(scene: PyTree, before: Normal) -> Linear:
        return _line(Scene(model, theta, *scene), shape, before, first)

    def guess(before: Normal, scene: PyTree) -> tuple[Normal, tuple[Normal, Normal, jax.Array]]:
        linear = line(scene, before)
        predicted = _predicted(linear, before)
        now = _weighed(Scene(model, theta, *scene), shape, predicted)
        return now, (now, predicted, linear.bend)

    filtered, predicted, bends = jax.lax.scan(guess, first, scenes)[1]
    is_convex = jax.vmap(site)(scenes, predicted)[1] > 1
    units = jnp.linalg.norm(predicted.root, axis=2)

    def improve(carry: PyTree) -> PyTree:
        index, _, at, _ = carry
        sites, _, misfits = jax.vmap(site)(scenes, at)
        sites = jax.vmap(Twist.unless)(sites, is_convex)._replace(centre=at.mean)
        lines = jax.vmap(line)(scenes, jax.tree.map(partial(jnp.roll, shift=1, axis=0), at))
        twists = _backwards(sites, lines)
        new = _smoothed(twists, lines)
        changes = jnp.max(jnp.abs(new.mean - at.mean) / units, axis=1, keepdims=True)
        means = at.mean + (new.mean - at.mean) / jnp.maximum(changes / _MAX_CHANGE, 1)
        return index + 1, jnp.max(changes), Normal(means, new.root), (twists, sites, lines, misfits)

    def is_open(carry: PyTree) -> jax.Array:
        return (carry[0] < _MAX_ITERATIONS) & (carry[1] > _CONVERGED)

    start = jnp.int32(0), jnp.array(jnp.inf, units.dtype), filtered, None
    blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(improve, start)[3])
    _, change, _, found = jax.lax.while_loop(is_open, improve, (*start[:3], blank))
    twists, sites, lines, misfits = found
    is_finite = jnp.all(jnp.array([jnp.isfinite(x).all() for x in twists]))
    is_suited = jnp.mean(is_convex | (bends > 1)) <= _MAX_UNSUITED
    is_exact = is_finite & (jnp.max(misfits + lines.bend) < _EXACT) & (law is not None)
    is_usable = is_exact | (is_finite & is_suited & (change < 1))
    return Fit(twists.unless(~is_usable), sites.unless(~is_usable), lines, is_usable, is_exact)


def kalman_moments(found: Fit) -> tuple[jax.Array, jax.Array]:
    """Return the linear model's filtering means and variances, shape (T, d)."""

    def step(before: Normal, row: tuple[Twist, Linear]) -> tuple[Normal, Normal]:
        now = Normal(*row[0].tilt(*_predicted(row[1], before))[:2])
        return now, now

    laws = jax.lax.scan(step, _nowhere(found.lines), (found.sites, found.lines))[1]
    return laws.mean, jnp.sum(laws.root**2, axis=2)


def _nodes(size: int) -> tuple[Any, np.ndarray]:
    """Return points (k, d) and weights for a standard normal: its centre, and two on each axis."""
    radius = np.sqrt(max(size, 3))
    axes = radius * np.concatenate([np.zeros((1, size)), np.eye(size), -np.eye(size)])
    return axes, np.append(1 - size / radius**2, np.full(2 * size, 0.5 / radius**2))


def _average(weights: np.ndarray, values: jax.Array) -> jax.Array:
    return sum(
        (float(w) * x for w, x in zip(weights[1:], values[1:], strict=True)),
        float(weights[0]) * values[0],
    )


def _site(scene: Scene, shape: tuple[int, ...], at: Normal) -> tuple[Twist, jax.Array, jax.Array]:
    """Return the observation's factor, and its convexity and misfit in units of the marginal's."""
    nodes, weights = _nodes(len(at.mean))
    gradient = jax.grad(lambda x: scene.loglikelihood(x.reshape(shape)))
    slopes = jax.vmap(lambda z: times(at.root.T, gradient(at.mean + times(at.root, z))))(nodes)
    slopes = jnp.where(jnp.isfinite(slopes).all(), slopes, 0)
    slope = _average(weights, slopes)
    curvature = _average(weights, slopes[:, :, None] * nodes[:, None])  # By Stein's identity.
    errors = slopes - slope - jax.vmap(partial(times, curvature))(nodes)
    values, axes = eigh(-(curvature + curvature.T) / 2)
    inverse = invert_lower(at.root)
    basis = times(inverse.T, axes)
    precision = times(basis * jnp.maximum(values, 0), basis.T)
    # Between the centre and one node, as a fold in the likelihood would not show on average.
    convexity = jnp.max(jnp.sum((slopes - slopes[0]) * nodes, axis=1)) / np.sum(nodes[1] ** 2)
    misfit = jnp.sum(errors**2) / (1 + jnp.sum(slopes**2)) + jnp.maximum(-values[0], 0) ** 2
    return Twist(at.mean, times(inverse.T, slope), precision), convexity, misfit


def _line(scene: Scene, shape: tuple[int, ...], before: Normal, first: Normal) -> Linear:
    """Regress the transition's mean on the state before."""
    nodes, weights = _nodes(len(before.mean))

    def law(z: jax.Array) -> tuple[jax.Array, jax.Array]:
        x = (before.mean + times(before.root, z)).reshape(shape)
        return calls.gaussian(scene.model.transition, scene.theta, x, scene.row.inputs).flat()  # type: ignore[union-attr]

    means, roots = jax.vmap(law)(nodes)
    mean = _average(weights, means)
    slopes = _average(weights, (means - mean)[:, :, None] * nodes[:, None])
    errors = means - mean - jax.vmap(partial(times, slopes))(nodes)
    noises = jax.vmap(lambda root: times(root, root.T))(roots)
    noise, left = _average(weights, noises), _average(weights, errors[:, :, None] * errors[:, None])
    # A coordinate without noise, such as a lag, is measured against its own spread.
    floor = 1e-6 * (jnp.diag(noise) + jnp.sum(slopes**2, axis=1)) + 1e-30
    unevenness = jnp.diag(_average(weights, jnp.abs(noises - noise)))
    bend = jnp.max((jnp.diag(left) + unevenness / 2) / (jnp.diag(noise) + 1e3 * floor))
    root = cholesky(noise + left + jnp.diag(jnp.maximum(floor - jnp.diag(noise), 0)))
    later = Linear(before.mean, mean, times(slopes, invert_lower(before.root)), root, bend)
    start = Linear(before.mean, first.mean, jnp.zeros_like(root), first.root, jnp.zeros_like(bend))
    return select(scene.is_first, start, later)


def _predicted(line: Linear, before: Normal) -> Normal:
    spread = times(line.matrix, before.root)
    covariance = times(spread, spread.T) + times(line.root, line.root.T)
    return Normal(line.mean_at(before.mean), cholesky(covariance))


def _weighed(scene: Scene, shape: tuple[int, ...], predicted: Normal) -> Normal:
    """Return a rough filtering law, from fixed points that the observation weighs."""
    size, count = len(predicted.mean), _NUM_GUESSES * min(len(predicted.mean), 4) // 2
    quantiles = [NormalDist().inv_cdf(0.5 + (i + 0.5) / count / 2) for i in range(count)]
    rng = np.random.default_rng(0)
    half = np.array(
        [rng.permutation(quantiles) * rng.choice([-1, 1], count) for _ in range(size)]
    ).T
    nodes = jnp.asarray(np.concatenate([half, -half]), predicted.mean.dtype)
    logs = jax.vmap(
        lambda z: scene.loglikelihood((predicted.mean + times(predicted.root, z)).reshape(shape))
    )(nodes)
    inner = _moments(nodes, jax.nn.softmax(jnp.nan_to_num(logs, nan=-1e30, neginf=-1e30)), 0.1)
    return Normal(
        predicted.mean + times(predicted.root, inner.mean), times(predicted.root, inner.root)
    )


def _moments(points: jax.Array, weights: jax.Array, least: float = 0.0) -> Normal:
    mean = jnp.sum(weights[:, None] * points, axis=0)
    covariance = times((points - mean).T * weights, points - mean)
    return Normal(mean, cholesky((1 - least) * covariance + least * jnp.eye(len(mean))))


def _backwards(sites: Twist, lines: Linear) -> Twist:
    """Run the backward information filter."""

    def step(later: tuple[jax.Array, jax.Array], row: tuple[Twist, Linear]) -> PyTree:
        site, line = row
        twist = Twist(site.centre, site.slope + later[0], site.precision + later[1])
        tilted = twist.tilt(line.mean, line.root)
        reach = times(twist.precision, tilted.root)
        precision = times(
            line.matrix.T, times(twist.precision - times(reach, reach.T), line.matrix)
        )
        return (times(line.matrix.T, twist.slope_at(tilted.mean)), precision), twist

    nothing = jnp.zeros_like(sites.slope[0]), jnp.zeros_like(sites.precision[0])
    return jax.lax.scan(step, nothing, (sites, lines), reverse=True)[1]


def _smoothed(twists: Twist, lines: Linear) -> Normal:
    """Return the marginals of the twisted linear model."""

    def step(before: Normal, row: tuple[Twist, Linear]) -> tuple[Normal, Normal]:
        twist, line = row
        mean, root, _ = twist.tilt(line.mean_at(before.mean), line.root)
        matrix = line.matrix - times(times(root, root.T), times(twist.precision, line.matrix))
        now = _predicted(Linear(before.mean, mean, matrix, root, line.bend), before)
        return now, now

    return jax.lax.scan(step, _nowhere(lines), (twists, lines))[1]


def _nowhere(lines: Linear) -> Normal:
    """Return a state before the first, which that ignores."""
    return Normal(lines.origin[0], jnp.zeros_like(lines.root[0]))
