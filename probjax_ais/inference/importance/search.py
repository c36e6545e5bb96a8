"""The search for modes that the proposal lacks: climbs by finite differences, from suspects."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from probjax_ais.inference.importance.flow import Flow
from probjax_ais.inference.importance.known import UNCOVERED, Known, Peaks
from probjax_ais.inference.importance.layers import Affine, Circles, Geometry
from probjax_ais.inference.importance.mixture import Sample
from probjax_ais.inference.importance.suspects import History, LogPosterior, find_starts
from probjax_ais.references.ascent import climb
from probjax_ais.references.pool import Pool

_NUM_CLIMBS, _MAX_STEPS = 6, 30
_DIFFERENCE = 0.02  # In standard deviations of the posterior.
_LEAST_LOG_MASS = -7.0


class Modes(NamedTuple):
    """Flows for the peaks that were found, and the indices of all points that have been tested."""

    flows: list[Flow]
    tested: np.ndarray


def find_modes(
    logposterior: LogPosterior,
    known: Known,
    batches: Sequence[tuple[np.ndarray, np.ndarray]],
    tested: np.ndarray,
    geometry: Geometry,
    num_blind: int,
) -> Modes:
    """Search from batches of points and their log posteriors, passing over those `tested`."""
    points, heights = map(np.concatenate, zip(*batches, strict=True))
    is_open = ~known.covers(points, heights) & (heights > -np.inf)
    is_open[tested] = False
    history = History(points, heights, np.cumsum([len(x) for x, _ in batches]), is_open)
    starts, newly_tested = _starts(logposterior, known, history, geometry, num_blind)
    # A spike may stand on the known peak.
    starts = np.concatenate([points[np.argmax(heights), None], starts[:_NUM_CLIMBS]])
    frame = Peaks.of(known.sample, known.labels, geometry.circles).frames[0]
    ends = _climbed(logposterior, known, frame, starts)
    flows: list[Flow] = []
    for peak, height, variance in sorted(zip(*ends, strict=True), key=lambda end: -end[1]):
        excess = height - known.sample.log_mass
        logs = [known.mixture.logdensity(peak[None]), *(x.logdensity(peak[None]) for x in flows)]
        if excess - max(logs) > UNCOVERED:
            flow = _laplace(logposterior, frame, peak, height, variance, geometry.circles)
            if excess - flow.logdensity(peak[None]) > _LEAST_LOG_MASS:
                flows.append(flow)
    return Modes(flows, np.concatenate([tested, newly_tested]))


def _starts(
    logposterior: LogPosterior, known: Known, history: History, geometry: Geometry, num_blind: int
) -> tuple[np.ndarray, np.ndarray]:
    """Call `find_starts` in the cube, where far points of a bounded prior are not bent away."""
    circles, cube = geometry

    def moved(points: np.ndarray, heights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        points, log_volumes = cube.forward(points)
        return points, heights - log_volumes

    def in_cube(points: np.ndarray) -> np.ndarray:
        points = cube.inverse(points)
        return np.fmax(moved(points, logposterior(points))[1], -np.inf)

    sample = Sample(*moved(*known.sample[:2]), known.sample.log_weights)
    history = History(*moved(*history[:2]), *history[2:])
    starts, tested = find_starts(
        in_cube, Peaks.of(sample, known.labels, circles), history, num_blind
    )
    starts = cube.inverse(starts)
    return starts[np.isfinite(starts).all(axis=1)], tested


def _climbed(
    logposterior: LogPosterior, known: Known, frame: Affine, starts: np.ndarray
) -> tuple[np.ndarray, Any, Any]:
    """Climb from each start; return where it ended, how high, and its whitened variance there."""
    size = starts.shape[1]
    best, is_open = np.full(len(starts), -np.inf), np.ones(len(starts), bool)

    def evaluate(columns: np.ndarray) -> Pool:
        """Call only for climbs that go on, and take differences only where they have risen."""
        points, heights = frame.inverse(columns.T), np.full(len(starts), -np.inf)
        heights[is_open] = logposterior(points[is_open])
        rises, scores = heights > best, np.zeros_like(columns)
        is_home = known.covers(points, heights) & (np.arange(len(starts)) > 0)
        is_open[rises & (is_home | (heights < best + 0.05))] = False
        best[rises], rises = heights[rises], rises & is_open
        steps = columns.T[rises, None] + _DIFFERENCE * np.eye(size)
        beside = logposterior(frame.inverse(steps.reshape(-1, size))).reshape(-1, size)
        scores[:, rises] = np.nan_to_num(beside - heights[rises, None], neginf=0).T / _DIFFERENCE
        return Pool(columns, heights, scores)

    first = evaluate(frame.forward(starts)[0].T)
    ends = climb(evaluate, first, best[0], _MAX_STEPS, memory=6)
    return frame.inverse(ends.points.columns.T), ends.points.logdensities, ends.variances


def _laplace(
    logposterior: LogPosterior,
    frame: Affine,
    peak: np.ndarray,
    height: float,
    variance: float,
    circles: Circles,
) -> Flow:
    """Return a Gaussian with the curvature at a peak, from steps of about its own width."""
    size = len(peak)
    steps = np.linalg.inv(frame.matrix) * np.sqrt(np.clip(variance, 1e-8, 1e4))
    for _ in range(4):
        sides = logposterior(np.concatenate([peak + steps, peak - steps])).reshape(2, size)
        falls = np.clip(2 * height - sides.sum(axis=0), 1e-2, 1e2)
        if np.all((falls > 0.1) & (falls < 4)):
            break
        steps, sides = steps / np.sqrt(falls)[:, None], np.full((2, size), height - 0.5)
    else:
        falls = np.ones(size)
    rows, columns = np.triu_indices(size, 1)
    curvature = np.diag(falls / 2)
    corners = logposterior(peak + steps[rows] + steps[columns])
    mixed = sides[0, rows] + sides[0, columns] - corners - height
    curvature[rows, columns] = np.where(np.isfinite(mixed), mixed, 0)
    precisions, axes = np.linalg.eigh(curvature + curvature.T)
    if precisions[0] < -0.1:  # It is not shaped like a Gaussian.
        precisions, axes = falls, np.eye(size)
    matrix = np.linalg.inv(steps) @ axes * np.sqrt(np.maximum(precisions, 0.01))
    # Half a turn from its seam, a circle is stretched evenly.
    cut = circles._replace(seams=peak[circles.indices] - circles.periods / 2)
    matrix[cut.indices] *= cut.periods[:, None] / np.sqrt(2 * np.pi)
    return Flow((cut, Affine(cut.forward(peak[None])[0][0], matrix)))
