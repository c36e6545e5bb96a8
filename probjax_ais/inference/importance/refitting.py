"""Making a mixture of flows follow a target from round to round, by splitting and merging."""

import itertools
import math
from typing import NamedTuple

import numpy as np
import scipy

from probjax_ais.inference.importance.flow import Flow, fit_flow
from probjax_ais.inference.importance.layers import Geometry
from probjax_ais.inference.importance.mixture import FlowMixture, Sample
from probjax_ais.inference.importance.surrogate import corrected
from probjax_ais.inference.importance.weighted import Weighted, capped, num_effective, relative

_MAX_PARTS, _MAX_SPLITS = 48, 3
_LEAST_MASS, _LEAST_MEMBERSHIP = 1e-4, 0.01
# In nats for all the points: what a part must gain, beyond the cost of its flow.
_COST_OF_PART = 6.0
_LEAST_GAIN = 0.1  # In nats for each point, from twice the parts.
_NUM_SPLIT_STEPS = 8
_MAX_FITTED_POINTS = 6000


class _Part(NamedTuple):
    flow: Flow
    cost: float
    weights: np.ndarray  # Of all the points.
    logs: np.ndarray  # Of its density at them.

    @property
    def mass(self) -> float:
        return self.weights.sum()


class _Fitter(NamedTuple):
    rng: np.random.Generator
    points: np.ndarray
    geometry: Geometry

    @property
    def least_count(self) -> int:
        """How many points a flow needs."""
        return 2 * self.points.shape[1] + 8

    def data(self, weights: np.ndarray) -> Weighted:
        """Return the weighted points, thinned at random if they are many."""
        chances = np.minimum(weights / weights.sum() * _MAX_FITTED_POINTS, 1)
        is_kept = self.rng.random(len(weights)) < chances
        return Weighted.of(self.points[is_kept], weights[is_kept] / chances[is_kept])

    def part(self, weights: np.ndarray, flow: Flow | None = None) -> _Part:
        """Fit a flow, unless one is given."""
        cost = 0.0
        if flow is None:
            flow, cost = fit_flow(self.data(weights), self.geometry)
        return _Part(flow, cost + _COST_OF_PART, weights, flow.logdensity(self.points))


def refit(
    rng: np.random.Generator, old: FlowMixture, sample: Sample, geometry: Geometry, count: float
) -> FlowMixture:
    """Fit to a sample, whose largest weights are cut down until they are worth `count`."""
    fitter = _Fitter(rng, sample.points, geometry)
    memberships = scipy.special.softmax(np.maximum(old.log_parts(sample.points), -1e300), axis=0)
    weights = capped(sample.log_weights, count)
    parts = []
    for flow, own in zip(old.flows, memberships, strict=True):
        logs = np.where(own > _LEAST_MEMBERSHIP, sample.log_weights + np.log(own), -np.inf)
        mass = max(weights @ own / weights.sum(), np.exp(logs - sample.log_mass).sum())
        if mass < _LEAST_MASS:
            continue
        own_weights = capped(logs, max(fitter.least_count, mass * count))
        is_fittable = num_effective(own_weights) >= fitter.least_count
        parts.append(
            fitter.part(own_weights * mass / own_weights.sum(), None if is_fittable else flow)
        )
    parts = _split_some(fitter, _merge_some(fitter, parts))
    masses = np.array([part.mass for part in parts])
    mixture = FlowMixture(tuple(part.flow for part in parts), masses / masses.sum())
    return _corrected(mixture, sample, [num_effective(part.weights) for part in parts])


def _merit(parts: list[_Part], weights: np.ndarray) -> float:
    """Return the log-likelihood of the weighted points under some parts, less their cost."""
    is_live = weights > 0
    logs = np.logaddexp.reduce([part.logs[is_live] + np.log(part.mass) for part in parts])
    height = np.average(np.maximum(logs, -1e6), weights=weights[is_live])
    height -= _LEAST_GAIN * math.log2(len(parts))
    return num_effective(weights) * height - sum(part.cost for part in parts)


def _merge_some(fitter: _Fitter, parts: list[_Part]) -> list[_Part]:
    """Merge the two parts that overlap most, for as long as one flow serves them as well."""
    if len(parts) > 2:
        parts = _merged(fitter, parts) or parts
    while len(parts) > 1:
        roots = np.sqrt([part.weights / part.mass for part in parts])
        overlaps = roots @ roots.T + 0.05 * fitter.rng.random((len(parts), len(parts)))
        pair = max(itertools.combinations(range(len(parts)), 2), key=lambda ij: overlaps[ij])
        if not (one := _merged(fitter, [parts[index] for index in pair])):
            break
        parts = [part for index, part in enumerate(parts) if index not in pair] + one
    return parts


def _merged(fitter: _Fitter, parts: list[_Part]) -> list[_Part]:
    """Return one part that serves as well as these, or none."""
    weights = np.sum([part.weights for part in parts], axis=0)
    if num_effective(weights) < fitter.least_count:
        return []
    one = fitter.part(weights)
    for part in parts:  # A light mode adds little to the likelihood, but must keep its flow.
        losses = (part.logs + np.log(part.mass / one.mass) - one.logs)[part.weights > 0]
        if not np.average(losses, weights=part.weights[part.weights > 0]) < 1:
            return []
    return [one] if _merit([one], weights) > _merit(parts, weights) else []


def _split_some(fitter: _Fitter, parts: list[_Part]) -> list[_Part]:
    """Try to split a few parts, the heavier the likelier, and then their halves."""
    closed: list[_Part] = []
    misses = 0
    while parts and misses < _MAX_SPLITS and len(parts) + len(closed) < _MAX_PARTS:
        masses = np.array([part.mass for part in parts])
        whole = parts.pop(fitter.rng.choice(len(parts), p=masses / masses.sum()))
        halves = [fitter.part(weights) for weights in _halves(fitter, whole)]
        if halves and _merit(halves, whole.weights) > _merit([whole], whole.weights):
            parts += halves
        else:
            closed.append(whole)
            misses += 1
    return closed + parts


def _halves(fitter: _Fitter, whole: _Part) -> list[np.ndarray]:
    """Return the weights of the best of a few pairs of Gaussians, if both halves can be fitted."""
    is_live = whole.weights > 0
    weights = whole.weights[is_live] / whole.mass
    count = num_effective(weights)
    if count < 3 * fitter.least_count:
        return []
    data = Weighted(fitter.points[is_live], weights, count)
    data = data.at(fitter.geometry.circles.recut(data).forward(data.points)[0])
    points = data.standardised()
    widest = np.linalg.eigh(data.correlation())[1][:, -1]
    flattest = np.argmin(weights @ points**4 - (weights @ points**3) ** 2)
    radii = np.sum(points**2, axis=1)
    outlier = points[np.argmax(weights * radii**2)]
    sides = [points @ widest > 0, points[:, flattest] > 0, radii > weights @ radii]
    sides.append(points @ outlier > outlier @ outlier / 2)
    _, memberships = max((_two_gaussians(data.at(points), x) for x in sides), key=lambda x: x[0])
    halves = np.zeros((2, len(is_live)))
    halves[:, is_live] = whole.weights[is_live] * memberships
    return list(halves) if min(map(num_effective, halves)) >= fitter.least_count else []


def _two_gaussians(data: Weighted, side: np.ndarray) -> tuple[float, np.ndarray]:
    """Run expectation maximisation; return the mean log-likelihood and the memberships."""
    points, size = data.points, data.points.shape[1]
    memberships, logs = np.array([side, ~side], float), np.empty((2, len(points)))
    for _ in range(_NUM_SPLIT_STEPS):
        for index, weights in enumerate(memberships * data.weights):
            if (count := num_effective(weights)) < 3:
                return -np.inf, memberships
            centred = points - weights @ points / weights.sum()
            covariance = (centred.T * weights) @ centred / weights.sum()
            covariance += np.diag(np.diag(covariance) * (size / count) ** 2 + 1e-12)
            root = np.linalg.cholesky(covariance)
            squares = np.sum((centred @ np.linalg.inv(root).T) ** 2, axis=1)
            logs[index] = np.log(weights.sum()) - np.log(np.diag(root)).sum() - squares / 2
        totals = np.logaddexp(*logs)
        memberships = np.exp(logs - totals)
    return data.weights @ totals, memberships


def _corrected(mixture: FlowMixture, sample: Sample, counts: list[float]) -> FlowMixture:
    log_parts = np.maximum(mixture.log_parts(sample.points, has_tails=False), -1e300)
    core = np.logaddexp.reduce(log_parts)
    # Where either density has mass. The root spreads the weight over more points.
    log_ratios = sample.logdensities - core
    flows = []
    for flow, logs, count in zip(mixture.flows, log_parts, counts, strict=True):
        weights = np.sqrt(relative(sample.log_weights + logs - core)) * np.exp(logs - core)
        data = Weighted.of(np.column_stack([sample.points, log_ratios]), weights + 1e-300)
        flows.append(corrected(flow, data.at(data.points[:, :-1]), data.points[:, -1], count))
    return mixture._replace(flows=tuple(flows))
