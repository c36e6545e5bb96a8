import jax
import jax.numpy as jnp
import numpy as np
import pytest

import probjax_ais as pa
from benchmarks import models
from probjax_ais.population import cross_fitting
from tests.helpers import KEY, assert_evidence, normal_prior, replicate


def fit(particles, log_weights=None, **overrides):
    kernel = pa.smc(normal_prior, lambda x: 0.0, move=pa.mala())
    state = kernel.init(KEY, particles)
    if log_weights is not None:
        state = state._replace(log_weights=jnp.asarray(log_weights))
    return pa.particle_adaptor().update(None, state, kernel.init_params(state, **overrides), None)[
        1
    ]


def test_diagonal_metric_is_the_weighted_variance():
    rng = np.random.default_rng(0)
    particles, weights = rng.normal(1000, [1, 30, 1], size=(100, 3)), rng.random(100)
    particles[:, 2] = 0.1
    expected = np.diag(np.cov(particles.T, aweights=weights, ddof=0))
    spoilt = np.vstack([np.full(3, np.nan), particles])
    params = fit(spoilt, np.append(-np.inf, np.log(weights)), inverse_mass_matrix=7.0)
    np.testing.assert_allclose(params.inverse_mass_matrix, [*expected[:2], 7.0], rtol=1e-4)


def test_each_half_gets_the_other_halfs_covariance():
    rng = np.random.default_rng(0)
    first, second = rng.normal(size=(2, 501, 3)) @ rng.normal(size=(2, 3, 3))
    params = fit(np.vstack([first, second[:-1]]), inverse_mass_matrix=np.eye(3))
    for half, other in enumerate([second[:-1], first]):
        used = cross_fitting.params_for(params, half).inverse_mass_matrix
        np.testing.assert_allclose(used, np.cov(other.T, ddof=0), rtol=1e-3)


@pytest.mark.extended
@pytest.mark.parametrize("wrap", [lambda move: move, lambda move: lambda target: move(target)])
def test_dense_metric_leaves_the_evidence_unbiased(wrap):
    # Fitted to the very particles that it moves, the metric makes Z about twice too large.
    model = models.gaussian(32)
    kernel = pa.smc(*model[:2], move=wrap(pa.hmc(4, dense=True)), target_ess=0.5, num_mcmc_steps=5)
    results = replicate(kernel, lambda key: model.sample_prior(key, 1024), runs=16)
    assert_evidence(results, model.log_evidence, 0.04)


def test_dense_params_that_cannot_be_split_are_refused():
    state = pa.smc(normal_prior, lambda x: 0.0, move=pa.mala()).init(KEY, jnp.eye(2))
    with pytest.raises(ValueError, match="half_factors"):
        pa.particle_adaptor().update(None, state, {"inverse_mass_matrix": jnp.eye(2)}, None)


def test_default_adaptation_follows_its_formulas():
    kernel = pa.smc(normal_prior, normal_prior, move=pa.hmc(4))
    state = kernel.init(KEY, jax.random.normal(KEY, (256, 2)))
    params, adaptor = kernel.init_params(state, step_size=0.3), kernel.default_adaptation()
    names = ("acceptance_rate", "particles")
    result = pa.run(KEY, kernel, state, params, 2, args=([0.5, 1],), adaptor=adaptor, collect=names)
    step_size = 0.3 * np.exp(np.sum(result.trace["acceptance_rate"] - 0.65))
    np.testing.assert_allclose(result.params.step_size, step_size, rtol=1e-5)
    np.testing.assert_allclose(
        result.params.inverse_mass_matrix, result.state.particles.var(0), 1e-5
    )


def test_step_without_proposals_leaves_the_step_size():
    adaptor = pa.acceptance_rate_adaptor()
    _, params = adaptor.update(0, None, {"step_size": 0.5}, {"acceptance_rate": jnp.nan})
    assert params == {"step_size": 0.5}


def test_composition_keeps_order_and_each_state():
    add = pa.Adaptor(lambda s, p: 1, lambda a, s, p, i: (a + 1, p + a), lambda a, p: p + a)
    scale = pa.Adaptor(lambda s, p: 10, lambda a, s, p, i: (a, p * a))
    both = pa.compose_adaptors(add, pa.compose_adaptors(scale))
    states, params = both.update(both.init(None, 2), None, 2, None)
    assert (states, params, both.finalize(states, params)) == ((2, (10,)), 30, 32)
