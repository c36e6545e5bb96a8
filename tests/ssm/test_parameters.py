"""Inference of a state-space model's parameters, against a grid; and noisy likelihoods."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import probjax_ais as pa
from probjax_ais import ssm
from tests.helpers import KEY
from tests.ssm import exact
from tests.ssm.exact import COUNTING, COUNTS

pytestmark = pytest.mark.extended
logprior = lambda x: -(x**2) / 2


@pytest.mark.parametrize("make", [ssm.pmmh, ssm.particle_gibbs])
def test_chains_of_three_particles_reach_the_posterior(make):
    kernel, (_, level, path) = (
        make(COUNTING, logprior, COUNTS[:4], num_particles=3),
        exact.level_posterior(4),
    )

    def last(key):
        state = kernel.init(key, 2.0)
        return pa.run(
            key,
            kernel,
            state,
            kernel.init_params(state, step_size=1.0, inverse_mass_matrix=1.0),
            100,
        ).state

    ends = jax.jit(jax.vmap(last))(jax.random.split(KEY, 3000))
    draws = np.column_stack([ends.position, ends.path])
    assert np.all(np.abs(draws.mean(0) - np.append(level, path)) < 5 * stats.sem(draws))
    assert stats.sem(draws).max() < 0.02


def test_particle_gibbs_takes_a_gradient_move_and_its_adaptor():
    kernel = ssm.particle_gibbs(COUNTING, logprior, COUNTS, move=pa.mala())
    state, adaptor = kernel.init(KEY, 0.0), kernel.default_adaptation()
    result = pa.run(
        KEY, kernel, state, kernel.init_params(state), 4000, adaptor=adaptor, collect=("position",)
    )
    assert result.trace["position"].mean() == pytest.approx(exact.level_posterior()[1], abs=0.1)


def test_smc2_gives_each_evidence_and_enlarges_its_filters():
    kernel = ssm.smc2(COUNTING, logprior, 12, num_state_particles=2, max_state_particles=32)
    state = kernel.init(KEY, jax.random.normal(KEY, (8192,)), COUNTS[0])
    result = pa.run(KEY, kernel, state, None, 12, args=(COUNTS,), collect=("log_evidence",))
    log_evidence, level, _ = exact.level_posterior()
    assert abs(result.log_evidence - log_evidence) < 5 * result.log_evidence_stderr < 0.5
    assert result.trace["log_evidence"][3] == pytest.approx(exact.level_posterior(4)[0], abs=0.3)
    assert pa.expectation(result.state, lambda x: x) == pytest.approx(level, abs=0.1)
    assert result.state.num_state_particles > 2
    assert kernel.step(KEY, result.state, None, COUNTS[0])[0].status == pa.Status.STEP_CAP


def test_infer_gives_parameters_paths_forecasts_and_evidence(tmp_path):
    result = ssm.infer(KEY, COUNTING, logprior, jax.random.normal, COUNTS, horizon=2)
    log_evidence, level, path = exact.level_posterior()
    assert abs(result.log_evidence - log_evidence) < 5 * result.log_evidence_stderr < 0.25
    assert result.particles.mean() == pytest.approx(level, abs=0.1)
    np.testing.assert_allclose(result.derived["states"].mean(0), path, atol=0.1)
    pa.save(tmp_path, result)
    loaded = pa.load(tmp_path)
    assert pa.interop.to_arviz(loaded).posterior["forecast_observations"].shape == (1, 1000, 2)
    assert pa.compare({"one": result, "same": loaded}).probability["one"] == pytest.approx(0.5)
    assert pa.plot.bands(result.derived["states"], COUNTS).axes[0].collections


def test_infer_raises_the_particles_of_a_bootstrap_filter():
    model = ssm.Model(
        exact.SWITCHING.initial,
        exact.SWITCHING.transition,
        lambda shift, x, u: ssm.Gaussian(x["blur"] + shift, 0.05),
    )
    readings = np.random.default_rng(0).normal(0, 0.6, 20)
    result = ssm.infer(KEY, model, logprior, jax.random.normal, readings)
    expected = stats.multivariate_normal.logpdf(readings, cov=1 + 0.3625 * np.eye(20))
    assert abs(result.log_evidence - expected) < 5 * result.log_evidence_stderr < 0.25


# The noise is larger on one side, so a sampler that recomputed it would lean to the other.
estimate = pa.noisy(
    lambda key, x: jax.scipy.stats.norm.logpdf(2, x) + (x > 1) * (jax.random.normal(key) - 0.5)
)


@pytest.mark.parametrize("sampler", ["smc", "ais", "infer", "annealing"])
def test_a_noisy_likelihood_gives_the_exact_answer(sampler):
    if sampler in ("infer", "annealing"):
        move = pa.pcn() if sampler == "annealing" else None
        result = pa.infer(KEY, logprior, estimate, jax.random.normal, move=move, tolerance=0.02)
        mean = result.particles.mean()
    else:
        kernel = getattr(pa, sampler)(logprior, estimate, move=pa.random_walk(), num_mcmc_steps=5)
        state = kernel.init(KEY, jax.random.normal(KEY, (20_000,)))
        result = pa.run(
            KEY, kernel, state, kernel.init_params(state), 8, args=(np.linspace(0.125, 1, 8),)
        )
        mean = pa.expectation(result.state, lambda x: x)
    assert abs(result.log_evidence + 2.26551) < 5 * result.log_evidence_stderr < 0.1
    assert mean == pytest.approx(1, abs=0.1)


def test_a_noisy_likelihood_refuses_gradients_and_discrete_particles():
    with pytest.raises(TypeError, match="no gradient"):
        jax.grad(estimate)(1.0)
    with pytest.raises(TypeError, match="real particles"):
        estimate(jnp.int32(1))
