"""Correcting a flow by the values of the target, which say far more than the weights do.

A quadratic surrogate of the log ratio, in the flow's latent coordinates, shows what is wrong with
its mean and covariance. That needs about as many points as it has terms, however light they are.
"""

import numpy as np
import scipy

from probjax_ais.inference.importance.flow import Flow
from probjax_ais.inference.importance.layers import Affine
from probjax_ais.inference.importance.weighted import Weighted

_MIN_EXPLAINED = 0.4
_MAX_STRETCH = 2.0


def corrected(flow: Flow, data: Weighted, log_ratios: np.ndarray, num_fitted: float) -> Flow:
    """Add a layer to a flow that was fitted to `num_fitted` points, if the surrogate fits."""
    latent, weights = flow.latent(data.points)[0], data.weights
    size = latent.shape[1]
    rows, columns = np.triu_indices(size)
    squares = latent[:, rows] * latent[:, columns] / np.where(rows == columns, np.sqrt(2), 1)
    design = np.concatenate([latent, squares], axis=1)
    if data.num_effective < 0.7 * design.shape[1] + 10:
        return flow
    roots = np.sqrt(weights)
    design = (design - weights @ design) * roots[:, None]
    values = (log_ratios - weights @ log_ratios) * roots
    gram, pulls, total = design.T @ design, values @ design, values @ values
    noise = total / 2
    for _ in range(2):  # The flow's own error in each term has a variance of 1 / num_fitted.
        ridge = noise * num_fitted / data.num_effective + 1e-9
        factor = scipy.linalg.cho_factor(gram + ridge * np.eye(len(gram)), check_finite=False)
        solution = scipy.linalg.cho_solve(factor, pulls, check_finite=False)
        freedom = max(1 - len(gram) / (1 + ridge) / len(values), 0.1)
        noise = np.sum((values - design @ solution) ** 2) / freedom**2
    if not noise < (1 - _MIN_EXPLAINED) * total:
        return flow
    curvature = np.zeros((size, size))
    curvature[rows, columns] = solution[size:] / np.where(rows == columns, np.sqrt(2), 1)
    precisions, axes = np.linalg.eigh(np.eye(size) - curvature - curvature.T)
    precisions = np.clip(precisions, _MAX_STRETCH**-2, _MAX_STRETCH**2)
    mean = axes @ (solution[:size] @ axes / precisions)
    # What the surrogate does not explain lengthens the tails.
    widening = 1 + min(noise / size, 0.2)
    return Flow((*flow.layers, Affine(mean, (axes * np.sqrt(precisions / widening)) @ axes.T)))
