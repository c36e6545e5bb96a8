"""Fitting an `Autoregression`, by Newton's steps on the evidence lower bound at its own draws."""

import jax
import numpy as np

from probjax_ais._jax.arrays import as_float
from probjax_ais.references.ascent import Evaluate
from probjax_ais.references.autoregression import Autoregression
from probjax_ais.references.conditional import DEGREES_PER_LOCAL
from probjax_ais.references.student import Gaussian, log_t_constant

_NUM_DRAWS, _MAX_STEPS, _DAMPING, _MAX_RESIDUAL = 512, 8, 0.9, 3.0
# Of the variance of the log weights. A step that leaves more of it than this is the last.
_LAST_RATIO = 0.55


def fit_autoregression(
    rng: np.random.Generator, evaluate: Evaluate, gaussian: Gaussian
) -> Autoregression:
    """Begin with `gaussian`, and move only its mean in the first step."""
    size = len(gaussian.mean)
    frame = Gaussian.with_moments(gaussian.mean, gaussian.root @ gaussian.root.T)
    log_peak = log_t_constant(DEGREES_PER_LOCAL * size, size) - frame.log_volume
    fit = jax.tree.map(as_float, Autoregression(frame, np.zeros((3, 3, size, 1)), log_peak))
    before, last = fit, np.inf
    for index in range(_MAX_STEPS):
        misfit, steps = _probe(rng, evaluate, fit)
        if not misfit < 2 * last:
            return before
        mean = fit.frame.mean + fit.frame.root @ steps[0, 0, :, 0]
        steps[0, 0] = 0
        before, is_last, last = fit, index > 1 and misfit > _LAST_RATIO * last, misfit
        coefficients = fit.coefficients + steps * (index > 0)
        fit = fit._replace(frame=fit.frame._replace(mean=mean), coefficients=coefficients)
        if is_last:
            break
    return fit


def _probe(
    rng: np.random.Generator, evaluate: Evaluate, fit: Autoregression
) -> tuple[float, np.ndarray]:
    """Return the variance of the log weights, and a step for each coefficient.

    The features are nearly orthonormal, so each step is one mean of the residual scores.
    """
    z = as_float(rng.standard_normal((len(fit.frame.mean), _NUM_DRAWS), np.float32))
    columns = fit.place(z)
    points, (values, scores) = evaluate(columns), fit.evaluate(columns)
    log_weights = points.logdensities - values
    is_sound = np.isfinite(log_weights)
    residuals = np.where(is_sound, fit.frame.root.T @ (points.scores - scores), 0)
    residuals = np.clip(residuals, -_MAX_RESIDUAL, _MAX_RESIDUAL)
    responses = np.stack([residuals, residuals * z / 2, residuals * (z * z - 1)], axis=1)
    features = np.stack([np.ones_like(z), *fit.features(columns)], axis=1)
    steps = np.moveaxis(responses @ features.mT, 0, -1)[..., None] * (_DAMPING / _NUM_DRAWS)
    return np.var(log_weights[is_sound]) if is_sound.mean() > 0.75 else np.inf, steps
