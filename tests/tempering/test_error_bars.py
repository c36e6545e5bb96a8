"""The error bar of one run, moving until mixed, and the statuses of runs that are far off."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import probjax_ais as pa
from benchmarks.error_bars import narrow, two_modes
from probjax_ais.population import exchange
from tests.helpers import KEY, linear, normals, replicate, sample


def test_sums_below_limits():
    for size in (1, 16, 23):
        values, limits = np.arange(size, dtype="f4") // 2, np.arange(size + 1, dtype="i4")
        sums = jax.jit(exchange.sum_below)(values, limits)
        np.testing.assert_array_equal(sums, np.cumulative_sum(values, include_initial=True))


def test_the_error_bar_counts_what_slow_moves_carry_over():
    options = {"num_mcmc_steps": 3, "resampling": pa.resampling.multinomial}
    kernel = pa.smc(*narrow(4, 0.3)[:2], move=pa.random_walk(), target_ess=0.7, **options)
    results = replicate(kernel, normals(1024, 4), runs=200)
    stderrs = results.log_evidence_stderr
    assert 0.85 < np.std(results.log_evidence) / np.sqrt(np.mean(stderrs**2)) < 1.2
    assert np.mean(stderrs**2) > 2 * np.mean(
        results.state.bookkeeping.genealogy.independent_variance
    )
    np.testing.assert_allclose(results.state.log_evidence_stderr, stderrs, rtol=1e-4)


@pytest.mark.extended
def test_a_random_walk_in_fifty_dimensions_moves_until_it_is_right(precision):
    kernel = pa.smc(*narrow(50, 0.2)[:2], move=pa.random_walk(), target_ess=0.5)
    result = sample(kernel, normals(1024, 50))
    assert abs(result.log_evidence) < 4 * result.log_evidence_stderr < 1


def test_ten_moves_of_it_are_reported():
    kernel = pa.smc(*narrow(50, 0.2)[:2], move=pa.random_walk(), target_ess=0.5, num_mcmc_steps=10)
    with pytest.raises(pa.InferenceError, match=r"POOR_MIXING.*num_mcmc_steps") as caught:
        sample(kernel, normals(1024, 50))
    result = caught.value.result
    assert np.isnan(result.log_evidence) and np.isnan(result.log_evidence_stderr)
    assert result.state.temperature == 1 and np.isfinite(result.state.log_evidence)


def test_modes_that_exchange_no_particles_do_not_prolong_the_moves():
    model = two_modes()
    kernel = pa.smc(*model[:2], move=pa.hmc(4))
    draws = jnp.sign(normals(512, 1)(KEY)) * 3 + 0.5 * normals(512, 4)(jax.random.key(1))
    state = kernel.init(KEY, draws, 1.0)
    _, info = kernel.step(KEY, state, kernel.init_params(state, step_size=0.2), 1.0)
    assert info.num_moves == 10


@pytest.mark.parametrize("sampler", [pa.smc, pa.ais])
def test_ten_even_temperatures_to_a_narrow_target_are_reported(sampler, precision):
    kernel = sampler(*narrow(20, 0.01)[:2], move=pa.hmc())
    for step_size, status in ((0.005, "WEIGHTS_COLLAPSED"), (0.2, "STUCK")):
        with pytest.raises(pa.InferenceError, match=f"{status}.*target_ess"):
            sample(kernel, normals(1024, 20), linear(10), params={"step_size": step_size})
