"""Running a sampler on a target, while counting its calls and its own work."""

import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.special import ndtr, ndtri
from threadpoolctl import threadpool_limits

from benchmarks.black_box.targets import Target

NUM_EFFECTIVE = 1000

# Maps a target, a size of population and a seed to log Z and its standard error.
type Sampler = Callable[[Target, int, int], tuple[float, float]]


class Outcome(NamedTuple):
    """One run. `seconds` of the processor leave out the likelihood's. NaN means out of time."""

    error: float
    stderr: float
    calls: int
    seconds: float


def measure(sampler: Sampler, target: Target, size: int, seed: int, limit: float) -> Outcome:
    """Run on one thread, for up to `limit` seconds of the sampler's own work."""
    calls, start = 0, time.process_time()

    def counted(rows: np.ndarray) -> np.ndarray:
        nonlocal calls, start
        if (before := time.process_time()) - start > limit:
            raise TimeoutError
        values = target.loglikelihood(rows)
        calls, start = calls + len(rows), start + time.process_time() - before
        return values

    try:
        with threadpool_limits(1):
            log_evidence, stderr = sampler(target._replace(loglikelihood=counted), size, seed)
    except TimeoutError:
        log_evidence = stderr = np.nan
    error = float(log_evidence - target.log_evidence)
    return Outcome(error, float(stderr), calls, time.process_time() - start)


def nautilus(target: Target, size: int, seed: int) -> tuple[float, float]:
    from nautilus import Sampler

    model = target.transform, target.loglikelihood, len(target.marginals)
    sampler = Sampler(*model, n_live=size, vectorized=True, seed=seed)
    sampler.run(n_eff=NUM_EFFECTIVE)
    return sampler.log_z, sampler.n_eff**-0.5


def pocomc(target: Target, size: int, seed: int) -> tuple[float, float]:
    from pocomc import Prior, Sampler

    np.random.seed(seed)
    sizes = {"n_effective": size, "n_active": size // 2}
    model = Prior(target.marginals), target.loglikelihood
    sampler = Sampler(*model, **sizes, vectorize=True, random_state=seed)
    sampler.run(n_total=NUM_EFFECTIVE, n_evidence=2 * NUM_EFFECTIVE, progress=False)
    return sampler.evidence()


def dynesty(target: Target, size: int, seed: int) -> tuple[float, float]:
    from dynesty import NestedSampler

    # It takes one point at a time, and SciPy's quantiles would then cost more than all the rest.
    normal = np.linspace(-8, 8, 16001)
    table = target.transform(np.tile(ndtr(normal)[:, None], len(target.marginals)))

    def transform(cube: np.ndarray) -> np.ndarray:
        places = np.clip((ndtri(cube) + 8) * 1000, 0, 15999.99)
        rows, columns = places.astype(int), np.arange(len(cube))
        below, above = table[rows, columns], table[rows + 1, columns]
        return below + (places - rows) * (above - below)

    model = lambda x: target.loglikelihood(x[None])[0], transform, len(target.marginals)
    sampler = NestedSampler(*model, nlive=size, rstate=np.random.default_rng(seed))
    sampler.run_nested(dlogz=0.1, print_progress=False)
    return sampler.results.logz[-1], sampler.results.logzerr[-1]


# Each peer's sizes of population, cheapest first.
PEERS: dict[str, tuple[Sampler, tuple[int, ...]]] = {
    "nautilus": (nautilus, (250, 500, 1000)),
    "pocoMC": (pocomc, (128, 512)),
    "dynesty": (dynesty, (250,)),
}
