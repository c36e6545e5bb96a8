"""`from_numpy`: a likelihood outside JAX, with a nested sampler's kind of prior."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from probjax_ais.core.checks import check_count
from probjax_ais.inference.advice import Advice
from probjax_ais.inference.errors import LikelihoodError
from probjax_ais.inference.importance.layers import Circles, Cube, Geometry
from probjax_ais.inference.importance.target import Answer, Target
from probjax_ais.interop.numpy_prior import CubePrior, cube_prior
from probjax_ais.interop.numpy_task import Likelihood
from probjax_ais.interop.numpy_workers import Workers

# In standard deviations: draws this near a limit of the prior show mass beyond it.
_EDGE = 0.7


def from_numpy(
    loglikelihood: Callable[[Any], Any],
    prior: Any,
    ndim: int | None = None,
    *,
    vectorized: bool = False,
    pool: Any = None,
    periodic: Sequence[int | str] = (),
) -> "NumpyModel":
    """Wrap a likelihood in NumPy, SciPy or any other code, for `infer(key, *model)`.

    Args:
        loglikelihood: Maps parameters, in float64, to a number. It may return a tuple of that
            and derived quantities: numbers, arrays or a dict of them.
        prior: A transform from the unit cube, shape (ndim,), to the parameters. Or a dict of
            frozen SciPy distributions and fixed numbers, and the parameters are then a dict; a
            list of them gives an array.
        ndim: The size of a transform's cube.
        vectorized: Whether the likelihood and the transform take n points at once, along a
            leading axis.
        pool: A number of processes, or an executor or pool with a `map`.
        periodic: The names or indices of the parameters whose two ends are the same point.

    Example:
        >>> from scipy import stats
        >>> from probjax_ais import infer
        >>> model = from_numpy(lambda p: -((2 - p["x"]) ** 2) / 2, {"x": stats.norm(0, 1)})
        >>> result = infer(jax.random.key(0), *model)
        >>> print(f"{model.constrain(result.particles)['x'].mean():.0f}")
        1
    """
    if not callable(loglikelihood):
        raise TypeError(f"loglikelihood must be a function, but got {loglikelihood!r}.")
    if isinstance(pool, int | np.integer):
        pool = check_count("pool", pool)
    elif not (pool is None or hasattr(pool, "map")):
        raise TypeError(f"pool must be a number of processes or have a map, but got {pool!r}.")
    workers = Workers(Likelihood(loglikelihood, vectorized), pool)
    return NumpyModel(cube_prior(prior, ndim, vectorized, periodic), workers)


class NumpyModel:
    """What `from_numpy` returns. It unpacks into `logprior, loglikelihood, sample_prior`.

    A particle has shape (d,), and is standard normal under the prior; a periodic coordinate is
    uniform from 0 to 1. The three are JAX functions, so `smc` and `ais` take them too.
    """

    def __init__(self, prior: CubePrior, workers: Workers) -> None:
        self._prior, self._workers = prior, workers
        self._error: LikelihoodError | None = None

    def __iter__(self) -> Iterator[Any]:
        return iter((self.logprior, self.loglikelihood, self.sample_prior))

    def constrain(self, particles: Any) -> Any:
        """Return the user's parameters for particles of shape (..., d), with those leading axes."""
        points, size = np.asarray(particles, float), len(self._prior.is_periodic)
        if points.shape[-1:] != (size,):
            raise ValueError(f"particles must have shape (..., {size}), but have {points.shape}.")
        parameters = self._prior.parameters(points.reshape(-1, size))
        return jax.tree.map(lambda x: x.reshape(points.shape[:-1] + x.shape[1:]), parameters)

    def logprior(self, particle: jax.Array) -> jax.Array:
        """Return the normalised log density of one particle."""
        return self._logprior(jnp, particle)

    def sample_prior(self, key: jax.Array) -> jax.Array:
        """Return one particle."""
        normal = jax.random.normal(key, self._prior.is_periodic.shape)
        return jnp.where(self._prior.is_periodic, jax.scipy.special.ndtr(normal), normal)

    def loglikelihood(self, particle: jax.Array) -> jax.Array:
        """Return the log-likelihood of one particle. Under `vmap` the workers share the batch."""
        self._workers.is_stale = True  # Each new call of a sampler traces this, and sees new data.
        # As words, since JAX would narrow float64 in the thread that calls back.
        words = jax.lax.bitcast_convert_type(particle[:, None], jnp.uint16).reshape(-1)
        shape = jax.ShapeDtypeStruct((particle.dtype.itemsize // 2,), jnp.uint16)
        words = jax.pure_callback(self._call_back, shape, words, vmap_method="expand_dims")
        return jax.lax.bitcast_convert_type(words, particle.dtype)

    def advise_infer(self, loglikelihood: Any, sample_prior: Any) -> Advice:
        """Let `infer` call the likelihood directly."""
        is_own = sample_prior == self.sample_prior
        external = self if is_own and loglikelihood == self.loglikelihood else None
        return Advice(is_normalised=is_own, external=external)

    @property
    def target(self) -> Target:
        """Internal: the model in NumPy."""
        is_periodic = self._prior.is_periodic

        def sample(rng: np.random.Generator, count: int) -> np.ndarray:
            shape = count, len(is_periodic)
            return np.where(is_periodic, rng.random(shape), rng.standard_normal(shape))

        indices = np.flatnonzero(is_periodic)
        circles = Circles(indices, np.zeros(len(indices)), np.ones(len(indices)))
        geometry = Geometry(circles, Cube(np.flatnonzero(self._prior.is_bounded() & ~is_periodic)))
        return Target(
            len(is_periodic), sample, lambda x: self._logprior(np, x), self._answers, geometry
        )

    @property
    def num_calls(self) -> int:
        """How often the likelihood has been called."""
        return self._workers.num_calls

    def is_unresolved(self, points: np.ndarray) -> np.ndarray:
        """Internal: which points (n, d) lie where the prior's quantiles run out."""
        low, high = self._prior.limits
        return np.any((points < low + _EDGE) | (points > high - _EDGE), axis=1)

    @contextlib.contextmanager
    def working(self) -> Iterator[None]:
        """Internal: start with fresh workers, stop them after, and raise the likelihood's error."""
        self._workers.close()
        self._error = None
        try:
            yield
        except Exception:
            if self._error is None:
                raise
            raise self._error from self._error.__cause__
        finally:
            self._workers.close()

    def _logprior(self, xp: Any, points: Any) -> Any:
        uniform = xp.where((points >= 0) & (points <= 1), 0, -xp.inf)
        normal = -(points**2 + math.log(2 * math.pi)) / 2
        return xp.sum(xp.where(self._prior.is_periodic, uniform, normal), axis=-1)

    def _answers(self, points: np.ndarray) -> Iterator[Answer]:
        return self._workers.evaluate(self._prior.parameters(points))

    def _call_back(self, words: Any) -> np.ndarray:
        words, size = np.ascontiguousarray(words), len(self._prior.is_periodic)
        dtype = f"float{16 * words.shape[-1] // size}"
        # Samplers put one good particle in place of all that are outside the prior.
        points, places = np.unique(words.view(dtype).reshape(-1, size), axis=0, return_inverse=True)
        values = np.empty(len(points))
        try:
            for row, value, _ in self._answers(points.astype(float)):
                values[row] = value
        except LikelihoodError as error:
            self._error = error
            raise
        with np.errstate(over="ignore"):
            return values[places].astype(dtype).reshape(*words.shape[:-1], 1).view(np.uint16)
