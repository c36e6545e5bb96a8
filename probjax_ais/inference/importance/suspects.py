"""Choosing the points that may lie on the slope of an unknown mode.

Such a point is higher than its neighbours, or than the known modes would make it, or rises too
little towards them. It is kept if the way from it to a known mode has a valley, or sags.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import scipy

from probjax_ais.inference.importance.known import Peaks

# Maps points (n, d) to the log posterior (n,), which is -inf where it is NaN.
type LogPosterior = Callable[[np.ndarray], np.ndarray]

_NUM_OF_EACH_SIGN, _MAX_COMPARED = 10, 1024
_STOPS = np.array([0.0, 0.12, 0.3, 0.55, 0.8])  # Shares of the way.
_VALLEY = 0.5  # In nats.
_SAG, _NUM_SAGGING = 0.03, 3


class History(NamedTuple):
    """All the draws so far.

    Attributes:
        heights: The log posterior.
        ends: Where each batch ends. The first is of the prior.
        is_open: Which are neither covered by the proposal, nor tested before.
    """

    points: np.ndarray
    heights: np.ndarray
    ends: np.ndarray
    is_open: np.ndarray


def find_starts(
    logposterior: LogPosterior, peaks: Peaks, history: History, num_blind: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return points to climb from, the likeliest first, and the indices of those tested."""
    points, heights, ends, is_open = history
    batches = (np.split(field, ends[:-1]) for field in (points, heights))
    isolations, size = np.concatenate(list(map(_isolations, *batches))), points.shape[1]
    falls = np.maximum(peaks.top - heights, 0) + size
    surprises = (peaks.depths(points).min(axis=0) + size) / falls
    signs = np.array([isolations, surprises, isolations * surprises]) * is_open
    suspects = np.unique(np.argsort(-signs)[:, :_NUM_OF_EACH_SIGN])
    suspects = suspects[is_open[suspects]]

    others = np.setdiff1d(np.flatnonzero(is_open[: ends[0]]), suspects)[:num_blind]
    rises = logposterior(points[others] + _STOPS[1] * peaks.ways(points[others])) - heights[others]
    flattest = others[np.argsort(rises / falls[others])[:_NUM_OF_EACH_SIGN]]
    tested = np.concatenate([suspects, flattest])
    return _behind_valleys(logposterior, peaks, points[tested], heights[tested]), tested


def _isolations(points: np.ndarray, heights: np.ndarray) -> np.ndarray:
    """Count the points that are nearer than any higher one, which high points have by right."""
    isolations = np.zeros(len(points))
    places = np.flatnonzero(heights > -np.inf)[:_MAX_COMPARED]
    if len(places) < 2:
        return isolations
    places = places[np.argsort(-heights[places])]
    spreads = np.subtract(*np.quantile(points[places], [0.8, 0.2], axis=0)) + 1e-150
    scaled = points[places] / spreads
    gaps = scipy.spatial.distance.cdist(scaled, scaled, "sqeuclidean")
    nearest = np.where(np.tri(len(places), k=-1, dtype=bool), gaps, np.inf).min(axis=1)
    num_nearer = np.sum(gaps < nearest[:, None], axis=1)
    isolations[places] = num_nearer * np.sqrt(np.arange(1, len(places) + 1) / len(places))
    return isolations


def _behind_valleys(
    logposterior: LogPosterior, peaks: Peaks, points: np.ndarray, heights: np.ndarray
) -> np.ndarray:
    """Return the top before each valley, deepest first, and then the starts of sagging ways."""
    stops = points[:, None] + _STOPS[:, None] * peaks.ways(points)[:, None]
    found = logposterior(stops[:, 1:].reshape(-1, points.shape[1])).reshape(-1, len(_STOPS) - 1)
    profiles = np.column_stack([heights, found])
    depths = np.maximum.accumulate(profiles, axis=1) - profiles
    is_before = np.arange(len(_STOPS)) <= np.argmax(depths, axis=1)[:, None]
    tops = np.arange(len(stops)), np.argmax(np.where(is_before, profiles, -np.inf), axis=1)
    valleys = depths.max(axis=1) / (np.maximum(peaks.top - profiles[tops], 0) + 10)
    valleys[depths.max(axis=1) <= _VALLEY] = 0
    order = np.argsort(-valleys)[: np.count_nonzero(valleys)]
    # The way from another mode's slope may rise all along, but it sags where the two meet.
    falls = np.maximum(peaks.top - heights[:, None], 0)
    sags = np.max((heights[:, None] + _STOPS * falls - profiles) / (falls + 100), axis=1)
    sags[order] = 0
    sagging = np.argsort(-sags)[: min(np.sum(sags > _SAG), _NUM_SAGGING)]
    return np.concatenate([stops[tops][order], points[sagging]])
