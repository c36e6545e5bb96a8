"""Judging a reference by the weights of its own draws, and refitting it to them."""

from typing import Any, NamedTuple

import jax
import numpy as np

from probjax_ais._jax.arrays import as_float
from probjax_ais.population import weights
from probjax_ais.population.noise import Noise
from probjax_ais.references.ascent import Evaluate
from probjax_ais.references.fitted import FittedReference
from probjax_ais.references.fitting import fit_reference
from probjax_ais.references.pool import Pool
from probjax_ais.references.student import Gaussian, Student

MAX_REFITS, _NUM_DRAWS, _MIN_DISTINCT = 2, 512, 32
# In nats: a reference that diverges less than this from the target needs no more work.
GOOD_DIVERGENCE = 0.15


class Basin(NamedTuple):
    """The positions `centre + root @ z`. Only these `rows` vary, and any globals stay fixed."""

    centre: np.ndarray
    root: np.ndarray
    rows: np.ndarray

    @classmethod
    def of(cls, gaussian: Gaussian) -> "Basin":
        """Return that in which all the coordinates vary."""
        return cls(gaussian.mean, gaussian.root, np.arange(len(gaussian.mean)))


class Approximation(NamedTuple):
    """A reference, and its divergence from the target as its own draws show it.

    If it `is_rough`, the target may have mass where those draws never go. `pool` holds
    weighted draws, resampled. `basin` is the linear map of Laplace's method.
    """

    reference: FittedReference
    divergence: float
    is_rough: bool
    pool: Pool | None = None
    basin: Basin | None = None


def student_reference(gaussian: Gaussian, degrees: float) -> FittedReference:
    """Return the t law that has the Gaussian's mean and root."""
    blank = FittedReference.blank(len(gaussian.mean))
    assert blank.mixture is not None
    part = Student.like(jax.tree.map(as_float, gaussian), degrees)
    return blank._replace(mixture=blank.mixture.with_part(part, as_float(1)))


def refitted(
    rng: np.random.Generator,
    evaluate: Evaluate,
    reference: FittedReference,
    good: float,
    num_refits: int = MAX_REFITS,
) -> Approximation:
    """Fit richer references to the weighted draws of all before, until the divergence is `good`."""
    tried, drawn, spares = list[Approximation](), list[Pool](), reference.modes
    while True:
        points, divergence = _weigh(rng, evaluate, reference)
        tried.append(Approximation(reference, divergence, divergence > 2 * GOOD_DIVERGENCE))
        drawn.append(points)
        points = jax.tree.map(lambda *x: np.concatenate(x, axis=-1), *drawn)
        mixed = weights.log_sum(np.stack([x.reference.evaluate(points.columns)[0] for x in tried]))
        log_weights = _finite(points.logdensities - mixed[0])
        # Clipped, the few heaviest cannot fill the pool with their copies.
        clipped = np.minimum(log_weights, np.sort(log_weights)[-_MIN_DISTINCT])
        pool = points.blend(key_from(rng), points, clipped, as_float(1))
        if len(tried) > num_refits or not good < divergence < np.inf:
            # Chance flatters a reference whose tails are too light.
            best = min(tried[::-1], key=lambda x: x.divergence / (1.5 if x is tried[-1] else 1))
            return best._replace(pool=pool)
        reference = fit_reference(pool).reference._replace(modes=spares)


def _finite(log_weights: Any) -> Any:
    return np.where(np.isfinite(log_weights), log_weights, -np.inf)


def _weigh(
    rng: np.random.Generator, evaluate: Evaluate, reference: FittedReference
) -> tuple[Pool, float]:
    """Return draws of the reference, and the divergence of the target from it."""
    columns = reference.draw(Noise.of(key_from(rng), _NUM_DRAWS))
    points = jax.tree.map(as_float, evaluate(columns))
    log_weights = _finite(points.logdensities - reference.evaluate(columns)[0])
    logs = log_weights - weights.log_sum(log_weights)
    divergence = np.sum(np.exp(logs) * logs, where=np.isfinite(logs)) + np.log(_NUM_DRAWS)
    return points, divergence if np.isfinite(logs).any() else np.inf


def key_from(rng: np.random.Generator) -> Any:
    """Return a key for `Noise`."""
    return rng.integers(2**32, size=2, dtype=np.uint32)
