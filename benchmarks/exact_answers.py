"""Every sampler and move on a problem whose log Z is known."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.stats import norm

import probjax_ais as pa
from benchmarks import models, suite
from benchmarks.models import Model

_NUM_PARTICLES = 4096
_MAX_STDERR, _ROUNDING = 0.1, 1e-3


class Answer(NamedTuple):
    """How far an estimate of log Z is off, and how far it may be."""

    error: float
    allowed: float

    @classmethod
    def of(cls, result: Any, exact: float) -> "Answer":
        """Allow five of the result's own standard errors, as long as those are small."""
        stderr = np.minimum(float(result.log_evidence_stderr), _MAX_STDERR)
        return cls(float(result.log_evidence) - float(exact), 5 * stderr + _ROUNDING)

    @property
    def is_right(self) -> bool:
        return bool(abs(self.error) <= self.allowed)


def _correlated() -> Model:
    return models.gaussian(4, correlation=0.5)


def _sites() -> Model:
    """Twelve independent sites of three values each."""
    fields = np.random.default_rng(0).normal(size=(12, 3))
    return Model(
        lambda x: -12 * jnp.log(3.0),
        lambda x: jnp.sum(fields * jax.nn.one_hot(x, 3)),
        lambda key, n: jax.random.randint(key, (n, 12), 0, 3),
        1.0,
        np.log(np.exp(fields).mean(axis=1)).sum(),
    )


def _smc(make_model: Callable[[], Model], move: Any, key: jax.Array, **options: Any) -> Answer:
    model, (draw_key, key) = make_model(), jax.random.split(key)
    kernel = pa.smc(*model[:2], move=move, target_ess=0.7, **options)
    state = kernel.init(key, model.sample_prior(draw_key, _NUM_PARTICLES))
    adaptor = kernel.default_adaptation()
    result = pa.run(key, kernel, state, kernel.init_params(state), 500, adaptor=adaptor)
    return Answer.of(result, model.log_evidence)


def _ais(key: jax.Array) -> Answer:
    model, (draw_key, key) = _correlated(), jax.random.split(key)
    kernel = pa.ais(*model[:2], move=pa.hmc(4))
    state = kernel.init(key, model.sample_prior(draw_key, _NUM_PARTICLES))
    params = kernel.init_params(state, step_size=model.step_size)
    result = pa.run(key, kernel, state, params, 50, args=(np.linspace(0.02, 1, 50),))
    return Answer.of(result, model.log_evidence)


def _infer(make_model: Callable[[], Model], key: jax.Array) -> Answer:
    model = make_model()
    return Answer.of(pa.infer(key, *model[:2], model.sample_one), model.log_evidence)


def _sharp(key: jax.Array) -> Answer:
    return _infer(models.sharp_regression, key)._replace(allowed=0.2)


def _sharp_by_smc(key: jax.Array) -> Answer:
    """Unlike `infer`, it cannot go on in float64, where every product is exact enough."""
    return _smc(models.sharp_regression, pa.hmc(4, dense=True), key, num_mcmc_steps=5)


def _update(key: jax.Array) -> Answer:
    old, new, keys = _correlated(), models.gaussian(4), jax.random.split(key)
    first = pa.infer(keys[0], *old[:2], old.sample_one)
    return Answer.of(pa.update(keys[1], first, *old[:2], new.loglikelihood), new.log_evidence)


def _map_problems(key: jax.Array) -> Answer:
    data = jnp.array([-1.0, 0.5, 2.0])
    likelihood = partial(norm.logpdf, scale=0.1)
    results = pa.map_problems(key, norm.logpdf, likelihood, jax.random.normal, data)
    rows = (jax.tree.map(lambda x, row=row: x[row], results) for row in range(len(data)))
    answers = map(Answer.of, rows, norm.logpdf(data, 0, 1.01**0.5))
    return max(answers, key=lambda answer: (not answer.is_right, abs(answer.error)))


def _diffuse(guide: Any, weights: Any, exact: float, key: jax.Array) -> Answer:
    sampler, keys = pa.diffusion_smc(guide, pa.VPNoiseSchedule().times(50)), jax.random.split(key)
    result = pa.run(keys[0], sampler, sampler.init(keys[1], _NUM_PARTICLES), weights, 50)
    return Answer.of(result, exact)


def _steer(key: jax.Array) -> Answer:
    schedule = pa.VPNoiseSchedule()

    def predict_noise(mean: jax.Array, x: jax.Array, t: jax.Array) -> jax.Array:
        signal, noise = schedule.scales(t)
        return noise * (x - signal * mean)

    model = pa.neural.DiffusionModel(predict_noise, schedule, (2,), predicts="noise")
    guide = pa.neural.diffusion_guide(model, lambda x: norm.logpdf(2.0, x[0], 0.1))
    return _diffuse(guide, jnp.ones(2), norm.logpdf(2.0, 1.0, 1.01**0.5), key)


def _score_guide(key: jax.Array) -> Answer:
    def two_modes(x: jax.Array) -> jax.Array:
        modes = norm.logpdf(x, jnp.array([[-2.0], [2.0]]), 0.5).sum(axis=1)
        return jax.nn.logsumexp(modes, b=jnp.array([0.1, 0.9]))

    return _diffuse(pa.score_guide(two_modes, pa.VPNoiseSchedule(), (2,)), None, 0.0, key)


def _annealed_draws(key: jax.Array) -> Answer:
    model, start = _correlated(), pa.Annealing.start(jnp.zeros(4), num_steps=8)
    draws = pa.annealed_draws(key, lambda x: model.logprior(x) + model.loglikelihood(x), start)
    weights = np.exp(np.asarray(draws.log_weights, float) - model.log_evidence)
    stderr = weights.std() / weights.mean() / len(weights) ** 0.5
    return Answer(np.log(weights.mean()), 5 * min(stderr, _MAX_STDERR))


_continuous = partial(_smc, _correlated)
CHECKS: dict[str, Callable[[jax.Array], Answer]] = {
    "`infer`, eight schools": partial(_infer, models.eight_schools),
    "`infer`, Neal's mixture": partial(_infer, suite.neal_mixture),
    "`infer`, logistic regression": partial(_infer, models.logistic),
    "`infer`, sharp regression": _sharp,
    "`update`": _update,
    "`map_problems`": _map_problems,
    "`smc`, sharp regression": _sharp_by_smc,
    "`smc`, `hmc`": partial(_continuous, pa.hmc(4)),
    "`smc`, `mala`, stratified": partial(
        _continuous, pa.mala(), resampling=pa.resampling.stratified
    ),
    "`smc`, `pcn`, residual": partial(_continuous, pa.pcn(), resampling=pa.resampling.residual),
    "`smc`, `slice_sampler`, multinomial": partial(
        _continuous, pa.slice_sampler(), resampling=pa.resampling.multinomial
    ),
    "`smc`, `random_walk`, waste-free": partial(_continuous, pa.random_walk(), waste_free=16),
    "`smc`, `discrete_gibbs`": partial(_smc, _sites, pa.discrete_gibbs(3)),
    "`smc`, `discrete_metropolis`": partial(_smc, _sites, pa.discrete_metropolis(3)),
    "`smc`, `locally_balanced`": partial(_smc, _sites, pa.locally_balanced(3)),
    "`ais`": _ais,
    "`annealed_draws`": _annealed_draws,
    "`diffusion_smc`, `diffusion_guide`": _steer,
    "`diffusion_smc`, `score_guide`": _score_guide,
}
SLOW_ON_CPU = {"`smc`, sharp regression"}
