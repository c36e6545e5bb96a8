"""A normalising flow that is fitted in closed form, layer by layer."""

import math
from typing import NamedTuple

import numpy as np

from probjax_ais.inference.importance.layers import Affine, Circles, Cube, Geometry, Monotone
from probjax_ais.inference.importance.marginals import fit_monotone
from probjax_ais.inference.importance.triangular import Triangular, fit_triangular
from probjax_ais.inference.importance.weighted import Weighted
from probjax_ais.references.student import log_t_constant

type Layer = Affine | Circles | Cube | Monotone | Triangular

# Some draws come from a t law, and others stray in one coordinate, so that no weight is huge.
_T_SHARE, _T_DEGREES = 0.07, 4
_STRAY_SHARE, _STRAY_SCALE = 0.08, 3.0


class Flow(NamedTuple):
    """The law of points that `layers` map to standard normal ones, with longer tails."""

    layers: tuple[Layer, ...]

    def latent(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the images of points (n, d), and the log Jacobian (n,)."""
        total = np.zeros(len(points))
        for layer in self.layers:
            points, log_volume = layer.forward(points)
            total += log_volume
        return points, total

    def place(self, latent: np.ndarray) -> np.ndarray:
        """Invert `latent`."""
        for layer in reversed(self.layers):
            latent = layer.inverse(latent)
        return latent

    def logdensity(self, points: np.ndarray, has_tails: bool = True) -> np.ndarray:
        """Return the log density (n,), or that of its Gaussian core."""
        latent, log_volume = self.latent(points)
        size, squares = latent.shape[1], latent**2
        radii = squares.sum(axis=1)
        logs = -(radii + size * math.log(2 * math.pi)) / 2
        if has_tails:
            strays = squares * (1 - _STRAY_SCALE**-2) / 2
            peak = strays.max(axis=1)
            stray = np.exp(strays - peak[:, None]).mean(axis=1) * _STRAY_SHARE / _STRAY_SCALE
            logs += peak + np.log(stray + (1 - _T_SHARE - _STRAY_SHARE) * np.exp(-peak))
            t = (_T_DEGREES + size) / 2 * np.log1p(radii / _T_DEGREES)
            logs = np.logaddexp(logs, math.log(_T_SHARE) + log_t_constant(_T_DEGREES, size) - t)
        return np.nan_to_num(logs + log_volume, nan=-np.inf, posinf=-np.inf, neginf=-np.inf)

    def draw(self, rng: np.random.Generator, count: int, size: int) -> np.ndarray:
        """Return `count` independent points of `size` coordinates."""
        latent, kinds = rng.standard_normal((count, size)), rng.random(count)
        is_t, strays = kinds < _T_SHARE, np.flatnonzero(kinds > 1 - _STRAY_SHARE)
        latent[is_t] /= np.sqrt(rng.chisquare(_T_DEGREES, (is_t.sum(), 1)) / _T_DEGREES)
        latent[strays, rng.integers(size, size=len(strays))] *= _STRAY_SCALE
        return self.place(latent)

    def reaching(self, data: Weighted) -> "Flow":
        """Return the flow, widened along the axes on which some latent points lie far out."""
        size = data.points.shape[1]
        values, axes = np.linalg.eigh((data.points.T * data.weights) @ data.points)
        chance = (
            1 + math.sqrt(size / data.num_effective)
        ) ** 2  # The most that normal points would show.
        is_far = values > chance
        mean = axes @ (data.weights @ data.points @ axes * is_far)
        scales = np.where(is_far, np.sqrt(np.clip(values / 2, 2, 9)), 1)
        return Flow((*self.layers, Affine(mean, (axes / scales) @ axes.T)))


def fit_flow(data: Weighted, geometry: Geometry) -> tuple[Flow, float]:
    """Return the best of the flows along the given and the principal axes, in the cube or not.

    Its cost is by how many nats in all it flatters the points, as in Akaike's criterion.
    """
    circles, cube, size = (
        geometry.circles.recut(data),
        geometry.cube.within(data),
        len(data.points.T),
    )
    plain: tuple[Layer, ...] = (circles,) if len(circles.indices) else ()
    fits = []
    for first in [plain, (*plain, cube)] if len(cube.indices) else [plain]:
        inner = data.at(Flow(first).latent(data.points)[0])
        for axes in (
            [None, Affine.principal(inner)] if 1 < size < data.num_effective / 4 else [None]
        ):
            flow, cost = _fit_along(inner, axes)
            fits.append((Flow(first + flow.layers), cost))
    return max(fits, key=lambda fit: _merit(data, *fit))


def _merit(data: Weighted, flow: Flow, cost: float) -> float:
    return data.weights @ flow.logdensity(data.points) - cost / data.num_effective


def _fit_along(data: Weighted, axes: Affine | None) -> tuple[Flow, float]:
    size = data.points.shape[1]
    layers: list[Layer] = []
    if axes is not None:
        layers, data = [axes], data.at(axes.forward(data.points)[0])
    triangular, cost = fit_triangular(data, keeps_order=axes is not None)
    monotone, more = fit_monotone(data.at(triangular.forward(data.points)[0]))
    layers += [triangular, monotone] if more else [triangular]
    return Flow(tuple(layers)), cost + more + (0 if axes is None else size * (size - 1) / 2)
