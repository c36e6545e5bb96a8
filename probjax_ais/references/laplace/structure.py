"""Finding the few coordinates that change the curvature of the rest, and which of the rest meet."""

from typing import NamedTuple

import numpy as np

from probjax_ais.references.ascent import Evaluate
from probjax_ais.references.student import Gaussian

_MAX_DRIVERS = 6
_MIN_SQUARED_SKEW = 0.004
_NUM_PAIRS, _MAX_ROUNDS = 16, 12
# In nats. Log weights that spread no more than this need no further driver.
_GOOD_SPREAD, _MAX_CANDIDATES = 0.5, 40
# Globals cost a solve each, and pay only if they leave blocks that are much smaller than the whole.
_MAX_GLOBALS, _MIN_BLOCKS = 32, 8


class Structure(NamedTuple):
    """Which coordinates are global, the drivers first, and the blocks of the others.

    Attributes:
        blocks: Shape (m, b), with d in the spare places.
    """

    global_rows: np.ndarray
    num_drivers: int
    blocks: np.ndarray

    @classmethod
    def dense(cls, size: int) -> "Structure":
        """Return one block of all the coordinates."""
        return cls(np.arange(0), 0, np.arange(size)[None])


def local_scales(
    rng: np.random.Generator, evaluate: Evaluate, point: np.ndarray, guess: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return each coordinate's width given all the others, and its squared skew.

    That is the change in its score, beyond the linear one, when all coordinates move. It is large
    if the coordinate changes the curvature of many.
    """
    scales, skews = guess, np.zeros_like(guess)
    centre = evaluate(point[:, None]).scores
    for _ in range(_MAX_ROUNDS):
        offsets = scales[:, None] * rng.standard_normal((len(point), _NUM_PAIRS))
        points = evaluate(point[:, None] + np.hstack([offsets, -offsets]))
        is_sound = np.isfinite(points.logdensities).reshape(2, -1).all(axis=0)
        if is_sound.mean() < 0.75:
            scales = scales / 8
            continue
        changes = scales[:, None] * (points.scores - centre)
        forth, back = (x[:, is_sound] for x in np.split(changes, 2, axis=1))
        odd, even = np.mean((forth - back) ** 2, axis=1) / 4, (forth + back) / 2
        factors = np.clip((odd + np.var(even, axis=1)) ** -0.25, 1e-3, 4)
        scales, skews = (
            np.minimum(scales * factors, 10 * guess),
            np.mean(even**2, axis=1) / (1 + odd),
        )
        if np.all(np.abs(np.log(factors)) < 0.5):
            break
    return scales, np.nan_to_num(skews)


def outstanding(skews: np.ndarray) -> np.ndarray:
    """Put 0 in place of the skews that are ordinary."""
    return np.where(skews > max(_MIN_SQUARED_SKEW, 6 * np.median(skews)), skews, 0)


def find_structure(
    rng: np.random.Generator,
    evaluate: Evaluate,
    points: list[np.ndarray],
    scales: np.ndarray,
    skews: np.ndarray,
) -> Structure:
    """Make globals of the drivers, and of any few others that join the rest into one block.

    Two coordinates meet if moving one changes any bit of the other's score at one of `points`.
    A driver meets many, and has one of the largest `skews` above 0, and not by its own curve alone.
    """
    size = len(scales)
    meets, steps = np.eye(size, dtype=bool), np.hstack([np.diag(scales), np.zeros((size, 1))])
    for point in points:
        scores = evaluate(point[:, None] + steps).scores
        meets |= scores[:, :-1] != scores[:, -1:]
    meets |= meets.T
    degrees = meets.sum(axis=0).astype(float)
    merits = np.where(3 * degrees >= size, skews, 0)
    drivers = np.argsort(-merits)[: min(_MAX_DRIVERS, size // 3)]
    drivers = drivers[merits[drivers] > merits.max() / 40]
    if not any(_is_bent_by_others(rng, evaluate, x, scales, i) for i in drivers for x in points):
        # Where all are skewed none stands out, but few meet all the rest.
        hubs = _hubs(degrees)
        drivers = hubs if len(hubs) <= _MAX_DRIVERS else hubs[:0]
    if not len(drivers):
        return Structure.dense(size)
    degrees[drivers] = np.inf
    order = np.concatenate([drivers, np.argsort(-degrees, kind="stable")[len(drivers) :]])
    for count in range(len(drivers), min(_MAX_GLOBALS, size // 4) + 1):
        rest = order[count:]
        if _MIN_BLOCKS * (degrees[rest[0]] - count) <= len(rest):
            groups = _components(meets[np.ix_(rest, rest)])
            if _MIN_BLOCKS * max(map(len, groups)) <= len(rest):
                return Structure(
                    order[:count], len(drivers), _packed([rest[x] for x in groups], size)
                )
    # In a time series the few that meet all the states are the parameters, whatever their skew.
    count = min(len(_hubs(degrees)), _MAX_DRIVERS)
    return Structure(order[:count], count, np.sort(order[count:])[None])


def _hubs(degrees: np.ndarray) -> np.ndarray:
    """Return the coordinates that meet many others, and far more than most do."""
    return np.flatnonzero(degrees > max(len(degrees) / 3, _MIN_BLOCKS * np.median(degrees)))


def _is_bent_by_others(
    rng: np.random.Generator, evaluate: Evaluate, point: np.ndarray, scales: np.ndarray, row: int
) -> bool:
    """Whether one coordinate's score is other than linear in the rest."""
    offsets = scales[:, None] * rng.standard_normal((len(point), _NUM_PAIRS - 1))
    offsets[row] = 0
    columns = point[:, None] + np.hstack([offsets, -offsets, 0 * offsets[:, :1]])
    scores = scales[row] * evaluate(columns).scores[row]
    even = scores[:-1].reshape(2, -1).mean(axis=0) - scores[-1]
    return not np.mean(even**2) < _MIN_SQUARED_SKEW / 4


def drivers_given(
    rng: np.random.Generator, evaluate: Evaluate, gaussian: Gaussian, skews: np.ndarray
) -> Structure:
    """Fix coordinates one by one, each time that which leaves the rest most like `gaussian`.

    This sees curved ridges, which no step along one coordinate follows. Those with the largest
    `skews` are tried.
    """
    size, drivers = len(gaussian.mean), list[int]()
    normals = rng.standard_normal((size, _NUM_PAIRS))
    normals = np.hstack([normals, -normals])

    def misfit(fixed: list[int]) -> float:
        axes = np.linalg.qr(gaussian.root[fixed].T)[0]
        z = normals - axes @ (axes.T @ normals)
        ratios = evaluate(gaussian.place(z)).logdensities + np.sum(z**2, axis=0) / 2
        return np.nan_to_num(np.ptp(np.quantile(ratios, [0.2, 0.8])), nan=np.inf)

    left = [misfit([])]
    candidates = np.argsort(-skews)[: size if size <= _MAX_CANDIDATES else _MAX_CANDIDATES // 4]
    while len(drivers) < max(min(_MAX_DRIVERS, size // 3), 1) and left[-1] > _GOOD_SPREAD:
        misfits = np.array([misfit([*drivers, x]) for x in candidates])
        # Either factor of a product would do, but a scale, with its larger skew, is the smoother.
        best = np.argmax(misfits <= 1.5 * misfits.min())
        drivers.append(candidates[best])
        left.append(misfits[best])
        candidates = np.delete(candidates, best)
    drivers = drivers[: np.argmax(np.array(left) <= 2 * min(left))]
    if not drivers or not min(left) < left[0] / 3:
        return Structure.dense(size)
    return Structure(np.array(drivers), len(drivers), np.delete(np.arange(size), drivers)[None])


def _components(meets: np.ndarray) -> list[np.ndarray]:
    """Return the connected sets of a symmetric graph."""
    is_left, groups = np.ones(len(meets), bool), []
    while is_left.any():
        members = newest = np.array([np.argmax(is_left)])
        while len(newest):
            is_left[newest] = False
            newest = np.flatnonzero(meets[newest].any(axis=0) & is_left)
            members = np.append(members, newest)
        groups.append(members)
    return groups


def _packed(groups: list[np.ndarray], spare: int) -> np.ndarray:
    """Fill rows as long as the largest group with whole groups."""
    width, rows = max(map(len, groups)), [np.arange(0)]
    for group in sorted(groups, key=len):
        if len(rows[-1]) + len(group) > width:
            rows.append(np.arange(0))
        rows[-1] = np.append(rows[-1], group)
    return np.array([np.append(row, np.full(width - len(row), spare)) for row in rows])
