"""Newton's method for Gaussians, with curvature from scores a standard deviation from the mean.

The log density at the mean plus the log volume approximates the log of the target's integral. To
allow for skew, a Gaussian maximises that sum. Where it has no maximum, as along a funnel, the
steps do not settle.
"""

from typing import NamedTuple

import numpy as np

from probjax_ais._jax.arrays import as_float, invert_lower
from probjax_ais.references.ascent import Evaluate
from probjax_ais.references.laplace.structure import Structure
from probjax_ais.references.student import Gaussian

_LENGTHS = np.array([1, 0.5, 0.2, 0.05, 0.01, 1e-3])
# A step widens a Gaussian at most by the inverse root of this.
_LEAST_CURVATURE = 0.02
# In nats: a smaller change needs no line search, and one this much smaller is the last.
_SMALL_CHANGE, _LAST_CHANGE = 0.5, 0.02
_PAIRS_PER_COORDINATE, _DAMPING = 5, 0.8
_DAMPED_SHARE = 0.5


class Local(NamedTuple):
    """A Gaussian for each of m blocks of b coordinates, with the globals held fixed.

    Attributes:
        point: The globals and the means, shape (d,).
        root: Shape (m, b, b).
        log_mass: Of the target over the locals, up to a constant; -inf if nothing was learned.
        scores: The gradient of that in all the coordinates, shape (d,).
        skew: The part of `scores` that comes from the log volume.
        change: The divergence from the Gaussian one step before.
    """

    point: np.ndarray
    root: np.ndarray
    log_volume: float
    log_mass: float
    scores: np.ndarray
    skew: np.ndarray
    change: float

    @classmethod
    def of(cls, structure: Structure, point: np.ndarray, scales: np.ndarray) -> "Local":
        """Return independent coordinates."""
        widths = np.append(scales, 1)[structure.blocks]
        root = widths[..., None] * np.eye(widths.shape[1])
        return cls(point, root, np.log(widths).sum(), -np.inf, 0 * point, 0 * point, np.inf)


def settle(
    evaluate: Evaluate,
    structure: Structure,
    local: Local,
    max_steps: int,
    allows_skew: bool = True,
    last_change: float = _LAST_CHANGE,
) -> Local:
    """Take steps until one changes next to nothing, damped once they go round in circles."""
    changes, share = [np.inf, np.inf], 1.0
    for _ in range(max_steps):
        local = _step(evaluate, structure.blocks, local, allows_skew, share)
        if local.change < max(last_change, _LAST_CHANGE):
            break
        share = _DAMPED_SHARE if changes[-2] < 2 * local.change < np.inf else share
        changes.append(local.change)
    return local


def average_over(
    rng: np.random.Generator, evaluate: Evaluate, gaussian: Gaussian, max_steps: int
) -> Gaussian:
    """Take damped steps by the gradient and curvature over the Gaussian's own draws.

    That maximises the evidence lower bound.
    """
    size = len(gaussian.mean)
    count = _PAIRS_PER_COORDINATE * size
    for _ in range(max_steps):
        z = as_float(rng.standard_normal((size, count)))
        points = evaluate(gaussian.place(np.hstack([z, -z])))
        forth, back = np.split(as_float(gaussian.root.T) @ points.scores / 2, 2, axis=1)
        is_sound = np.isfinite(points.logdensities).reshape(2, count).all(axis=0)
        if is_sound.mean() < 0.75:
            break
        move, z = np.mean((forth + back)[:, is_sound], axis=1), z[:, is_sound]
        curvature = np.linalg.solve(z @ z.T, z @ (back - forth)[:, is_sound].T)
        (factor,), log_factor = _inverse_root(
            (curvature + curvature.T + 2 * np.eye(size))[None] / 4
        )
        shift = _DAMPING * factor @ (factor.T @ move)
        gaussian = gaussian.around(Gaussian(shift, factor, np.linalg.inv(factor), log_factor))
        if move @ move / 2 < 2 * _LAST_CHANGE:
            break
    return gaussian


def _step(
    evaluate: Evaluate, blocks: np.ndarray, old: Local, allows_skew: bool, share: float
) -> Local:
    """Blocks do not meet, so one pair of points probes an axis of each."""
    size, width = len(old.point), blocks.shape[1]
    failed = old._replace(log_mass=-np.inf, skew=0 * old.skew, change=np.inf)

    def spread(entries: np.ndarray) -> np.ndarray:
        columns = np.zeros((size + 1, entries.shape[-1]))
        columns[blocks] = entries
        return columns[:size]

    def whitened(scores: np.ndarray) -> np.ndarray:
        return old.root.mT @ (scores[np.minimum(blocks, size - 1)] * (blocks < size)[..., None])

    axes = spread(old.root)
    points = evaluate(old.point[:, None] + np.hstack([axes, -axes, np.zeros((size, 1))]))
    height, centre = points.logdensities[-1], points.scores[:, -1:].astype(float)
    is_lost = ~np.isfinite(points.logdensities[:-1]).reshape(2, width).all(axis=0)
    if is_lost.any() or not np.isfinite(height):
        shrinks = np.where(is_lost, 0.25, 1)
        root = np.where((blocks < size)[..., None], old.root * shrinks, old.root)
        log_volume = old.log_volume + np.sum((blocks < size) * np.log(shrinks))
        return failed._replace(root=root, log_volume=log_volume)

    forth, back = np.split(points.scores[:, :-1].astype(float), 2, axis=1)
    curvature = whitened(back - forth) / 2 + (blocks == size)[..., None] * np.eye(width)
    curvature = (curvature + curvature.mT) / 2
    misfit = np.sum((curvature - np.eye(width)) ** 2, axis=1)
    # How the log volume changes with the point. It is known only along axes that were right.
    skew = np.sum(forth + back - 2 * centre, axis=1, keepdims=True) / 2
    skew = old.skew[:, None] + share * (allows_skew and misfit.max() < 0.25) * (
        skew - old.skew[:, None]
    )
    factor, log_factor = _inverse_root(share * curvature + (1 - share) * np.eye(width))
    root, direction = old.root @ factor, factor.mT @ whitened(centre + skew)
    move, gain = spread(root @ direction), np.sum(direction**2) / 2

    lengths = _LENGTHS[: 1 if gain < _SMALL_CHANGE else None]
    ends = evaluate(old.point[:, None] + move * lengths)
    heights = np.nan_to_num(ends.logdensities + lengths * np.sum(skew * move), nan=-np.inf)
    best = np.argmax(heights)
    if not heights[best] > height - _SMALL_CHANGE:
        return failed._replace(root=root, log_volume=old.log_volume + log_factor)
    return Local(
        point=old.point + lengths[best] * move[:, 0],
        root=root,
        log_volume=old.log_volume + log_factor,
        log_mass=heights[best] + old.log_volume + log_factor,
        scores=ends.scores[:, best] + skew[:, 0],
        skew=skew[:, 0],
        change=gain + misfit.sum() / 4,
    )


def _inverse_root(curvature: np.ndarray) -> tuple[np.ndarray, float]:
    """Return factors F for which `F.T @ curvature @ F` is the identity, and their log volume."""
    try:
        np.linalg.cholesky(curvature - _LEAST_CURVATURE * np.eye(curvature.shape[-1]))
    except np.linalg.LinAlgError:
        values, vectors = np.linalg.eigh(curvature)
        widths = np.maximum(np.abs(values), _LEAST_CURVATURE) ** -0.5
        return (vectors * widths[:, None]) @ vectors.mT, np.log(widths).sum()
    root = np.linalg.cholesky(curvature)
    return np.asarray(invert_lower(root)).mT, -np.log(np.linalg.diagonal(root)).sum()
