"""Making each coordinate normal, through a mixture of Gaussians that is fitted to it."""

import numpy as np
import scipy

from probjax_ais.inference.importance.layers import Monotone
from probjax_ais.inference.importance.weighted import Weighted

_NUM_PARTS, _NUM_BINS, _NUM_STEPS = (2, 3, 5, 8, 12, 18), 128, 16
# In nats for each point: what a part must gain.
_COST_OF_PART = 4.5
_NUM_KNOTS = 128
# A wide part keeps the gaps between modes, and the tails, from being empty.
_WIDE_SHARE, _WIDE_SCALE = 0.01, 1.5

type _Parts = tuple[np.ndarray, np.ndarray, np.ndarray]  # Shares, means and scales.


def fit_monotone(data: Weighted) -> tuple[Monotone, float]:
    """Fit the standardised coordinates that are not normal; also return the cost in nats."""
    centres, masses = _binned(data)
    best = np.sum(masses * -(centres**2) / 2, axis=1)
    chosen: dict[int, _Parts] = {}
    rows, hoped = np.arange(len(best)), best + _histogram_gains(data)
    for count in _NUM_PARTS:
        if not len(rows) or 10 * count > data.num_effective:
            break
        labels = _first_labels(centres[rows], masses[rows], count)
        memberships = (labels[:, None] == np.arange(count)[:, None]) * masses[rows, None]
        parts, heights = _fit_parts(centres[rows], masses[rows], memberships, data.num_effective)
        heights -= _COST_OF_PART * (count - 1) / data.num_effective
        gains = heights > best[rows]
        chosen |= {
            int(rows[i]): (parts[0][i], parts[1][i], parts[2][i]) for i in np.flatnonzero(gains)
        }
        best[rows] = np.fmax(best[rows], heights)
        # A comb of modes gains nothing until there are enough parts, but a histogram shows it.
        rows = rows[gains | (hoped[rows] > best[rows])]
    tables = np.reshape([_table(*parts) for parts in chosen.values()], (-1, 2, _NUM_KNOTS + 2))
    cost = sum(_COST_OF_PART * (len(parts[0]) - 1) for parts in chosen.values())
    return Monotone(np.array(list(chosen), int), tables[:, 0], tables[:, 1]), cost


def _histogram_gains(data: Weighted) -> np.ndarray:
    """Return by how many nats a point a histogram beats the normal law, beyond chance."""
    count = int(np.clip(data.num_effective / 8, 2, 48))
    bins = np.minimum((count * scipy.special.ndtr(data.points.T)).astype(int), count - 1)
    masses = np.array([np.bincount(row, data.weights, count) for row in bins])
    return np.sum(scipy.special.xlogy(masses, count * masses), axis=1) - count / data.num_effective


def _binned(data: Weighted) -> tuple[np.ndarray, np.ndarray]:
    """Return the means and masses, shape (d, bins), of runs of neighbouring points."""
    order = np.argsort(data.points.T, axis=1)
    points, weights = np.take_along_axis(data.points.T, order, 1), data.weights[order]
    # The runs are shortest in the tails.
    shares = scipy.special.ndtr(np.linspace(-3, 3, _NUM_BINS))
    starts = np.unique((len(data.weights) * np.append(0, shares)).astype(int))
    masses = np.add.reduceat(weights, starts, axis=1)
    return np.add.reduceat(weights * points, starts, axis=1) / masses, masses


def _first_labels(centres: np.ndarray, masses: np.ndarray, count: int) -> np.ndarray:
    """Cut each row into parts at even quantiles, and move each cut to the widest gap near it."""
    below = np.cumsum(masses, axis=1)[:, :-1, None]
    is_near = np.abs(count * below - np.arange(1, count)) <= 0.5
    gaps = (np.diff(centres) / (masses[:, 1:] + masses[:, :-1]))[..., None]
    is_wide = gaps > 8 * np.median(gaps, axis=1, keepdims=True)
    merits = np.where(is_near & is_wide, gaps, -np.abs(count * below - np.arange(1, count)))
    return np.sum(np.arange(centres.shape[1])[:, None] > np.argmax(merits, axis=1)[:, None], axis=2)


def _fit_parts(
    centres: np.ndarray, masses: np.ndarray, memberships: np.ndarray, num_points: float
) -> tuple[_Parts, np.ndarray]:
    """Run expectation maximisation on each row, from `memberships` (d, k, bins)."""
    centres, imagined, count = centres[:, None], 1 / num_points, memberships.shape[1]
    for _ in range(_NUM_STEPS):
        shares = memberships.sum(2, keepdims=True) + 1e-12
        means = np.sum(memberships * centres, 2, keepdims=True) / shares
        squares = (centres - means) ** 2
        scatter = np.sum(memberships * squares, 2, keepdims=True)
        # One imagined point keeps a part from collapsing onto a few real ones.
        variances = (scatter + imagined / count**3) / (shares + imagined)
        densities = shares / np.sqrt(variances) * np.exp(-squares / variances / 2) + 1e-30
        totals = densities.sum(1, keepdims=True)
        memberships = densities / totals * masses[:, None]
    parts = shares[..., 0], means[..., 0], np.sqrt(variances[..., 0])
    return parts, np.sum(masses * np.log(totals[:, 0]), axis=1)


def _table(shares: np.ndarray, means: np.ndarray, scales: np.ndarray) -> np.ndarray:
    """Return knots, and the normal quantiles of the mixture's distribution function there."""
    shares = np.append((1 - _WIDE_SHARE) * shares / shares.sum(), _WIDE_SHARE)
    means, scales = np.append(means, 0), np.append(scales, _WIDE_SCALE)
    spread = np.sort(np.ravel(means[:, None] + scales[:, None] * np.linspace(-3, 3, _NUM_KNOTS)))
    knots = np.interp(np.linspace(0, len(spread) - 1, _NUM_KNOTS), np.arange(len(spread)), spread)
    knots += 1e-9 * np.arange(_NUM_KNOTS)
    values = scipy.special.ndtri(scipy.special.ndtr((knots[:, None] - means) / scales) @ shares)
    values = np.clip(values, -7, 7) + 1e-9 * np.arange(_NUM_KNOTS)
    table = np.stack([knots, values])
    tail = np.array([[max(scales.max(), _WIDE_SCALE)], [1]])
    return np.concatenate([table[:, :1] - tail, table, table[:, -1:] + tail], axis=1)
