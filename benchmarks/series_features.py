"""The jobs of `benchmarks.features` for state-space models, on a level with Student t readings."""

import io
from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax.scipy.stats import norm
from matplotlib import pyplot

import probjax_ais as pa
from benchmarks.timing import Job
from probjax_ais import ssm

KEY, THETA, NUM_STEPS = jax.random.key(0), np.float32(-1), 20
MODEL = ssm.Model(
    lambda theta: ssm.Gaussian(0.0, 1.0),
    lambda theta, x, u: ssm.Gaussian(0.9 * x, jnp.exp(theta)),
    lambda theta, x, u: dist.StudentT(4, x),
)


class SeriesBench:
    """The jobs for a series of one length. Each method that has no underscore returns a `Job`."""

    def __init__(self, length: int) -> None:
        rng = np.random.default_rng(0)
        steps = np.exp(THETA) * rng.normal(size=length)
        levels = np.convolve(steps, 0.9 ** np.arange(length))[:length]
        self._y = (levels + rng.standard_t(4, length)).astype("f4")

    @cached_property
    def _filtered(self) -> ssm.Filtering:
        return ssm.filter(KEY, MODEL, THETA, self._y)

    def _chain(self, make: Any) -> Job:
        def call() -> pa.Result:
            chain = make(MODEL, norm.logpdf, self._y)
            state = chain.init(KEY, THETA)
            return pa.run(KEY, chain, state, chain.init_params(state), NUM_STEPS)

        return Job(call)

    def ssm_filter(self) -> Job:
        return Job(partial(ssm.filter, KEY, MODEL, THETA, self._y))

    def particle_filter(self) -> Job:
        kernel, y = ssm.particle_filter(MODEL), self._y
        return Job(
            lambda: pa.run(KEY, kernel, kernel.init(KEY, THETA, 1024), THETA, len(y), args=(y,))
        )

    def smooth(self) -> Job:
        return Job(partial(ssm.smooth, KEY, MODEL, THETA, self._y))

    def forecast(self) -> Job:
        return Job(partial(ssm.forecast, KEY, MODEL, THETA, self._filtered, len(self._y)))

    def pmmh(self) -> Job:
        return self._chain(ssm.pmmh)

    def particle_gibbs(self) -> Job:
        return self._chain(ssm.particle_gibbs)

    def smc2(self) -> Job:
        kernel, y = ssm.smc2(MODEL, norm.logpdf, len(self._y)), self._y
        draws = np.random.default_rng(0).normal(size=256).astype("f4")

        def call() -> pa.Result:
            state = kernel.init(KEY, draws, y[0])
            return pa.run(KEY, kernel, state, kernel.init_params(state), len(y), args=(y,))

        return Job(call)

    def ssm_infer(self) -> Job:
        return Job(partial(ssm.infer, KEY, MODEL, norm.logpdf, jax.random.normal, self._y))

    def bands(self) -> Job:
        paths = self._y + np.random.default_rng(0).normal(size=(256, 1))

        def call() -> None:
            pa.plot.bands(paths).savefig(io.BytesIO())
            pyplot.close("all")

        return Job(call)
