"""The integral of a prior that may lack its constant, by bridge sampling."""

import numpy as np
import scipy

from probjax_ais.inference.importance.flow import fit_flow
from probjax_ais.inference.importance.target import Target
from probjax_ais.inference.importance.weighted import Weighted

_NUM_FITTED, _NUM_BRIDGED = 2048, 16384


def log_mass(rng: np.random.Generator, target: Target) -> tuple[float, float]:
    """Return the log of the integral of `exp(target.logprior)`, and its standard error."""
    fitted, own = np.split(target.sample_prior(rng, _NUM_FITTED + _NUM_BRIDGED), [_NUM_FITTED])
    radii = np.abs(fitted - np.median(fitted, axis=0))
    # A Cauchy's outliers would set the scale.
    is_usual = np.all(radii <= 20 * np.median(radii, axis=0), axis=1)
    if is_usual.mean() < 0.2:
        return 0.0, np.inf
    flow = fit_flow(Weighted.of(fitted, 1.0 * is_usual), target.geometry)[0]
    points = target.geometry.circles.wrap(
        np.concatenate([own, flow.draw(rng, _NUM_BRIDGED, target.size)])
    )
    log_ratios = np.nan_to_num(target.logprior(points) - flow.logdensity(points), nan=-np.inf)
    centre = np.median(log_ratios[:_NUM_BRIDGED])

    def chances(log_mass: float) -> np.ndarray:
        """Return the probability that each point came from the prior."""
        return scipy.special.expit(log_ratios - centre - log_mass)

    def excess(log_mass: float) -> float:
        return chances(log_mass).mean() - 0.5

    if not excess(-50) > 0 > excess(50):
        return 0.0, np.inf
    root = scipy.optimize.brentq(excess, -50, 50)
    information = np.sum(chances(root) * (1 - chances(root)))
    return centre + root, np.sqrt(max(1 / information - 2 / _NUM_BRIDGED, 0))
