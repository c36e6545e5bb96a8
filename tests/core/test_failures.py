"""Failures that depend on values are reported, and near misses are not."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import probjax_ais as pa
from tests.helpers import (
    G_LOG_Z,
    KEY,
    MOVES,
    STAY,
    Spy,
    assert_estimates,
    assert_evidence,
    exponential_prior,
    exponentials,
    linear,
    means,
    normal_prior,
    normals,
    observe_two,
    replicate,
    sample,
    walk,
)

HMC, MALA, WALK = MOVES.values()


OWN_WALK = pa.custom_move(walk, params={"step_size": 1.0})


def test_temperature_that_cannot_rise_is_reported():
    kernel = pa.smc(normal_prior, lambda x: 1e12 * x, move=STAY, target_ess=0.5)
    with pytest.raises(pa.InferenceError, match="STALLED after 0 steps"):
        sample(kernel, normals(64), start=0.5)


@pytest.mark.parametrize(
    ("step_size", "schedule"), [(1e6, [1.0]), (1e6, linear(10)), (1e-5, [1.0])]
)
@pytest.mark.parametrize("move", [WALK, lambda target: WALK(target), OWN_WALK])
def test_move_that_cannot_move_is_reported(move, step_size, schedule):
    kernel = pa.smc(normal_prior, observe_two, move=move)
    with pytest.raises(pa.InferenceError, match=r"STUCK.*step_size"):
        sample(kernel, normals(256), schedule, params={"step_size": step_size})


def test_gradient_that_is_nan_everywhere_is_reported():
    def likelihood(x):
        return observe_two(x) + jnp.where(x < 100, 0, jnp.sqrt(x - 100))

    with pytest.raises(pa.InferenceError, match=r"INVALID_GRADIENT.*random_walk"):
        sample(pa.smc(normal_prior, likelihood, move=HMC), normals(64), linear(3))


def test_gradient_that_is_nan_in_places_does_no_harm():
    def likelihood(x):
        return observe_two(x) + 0 * jnp.where(x < 1, 0, jnp.sqrt(x - 1))

    results = replicate(pa.smc(normal_prior, likelihood, move=HMC), normals(1024), linear(3))
    assert_evidence(results, G_LOG_Z)
    assert_estimates(means(results), 1.0, 0.006)


def test_diverging_trajectory_never_reaches_the_likelihood():
    spy = Spy(lambda x: -(x**4))
    kernel = pa.smc(normal_prior, spy, move=pa.hmc(8), num_mcmc_steps=1)
    sample(kernel, normals(64), [1.0], params={"step_size": 1e10})
    assert np.isfinite(spy.points).all()


def test_move_that_leaves_the_support_is_reported_and_undone():
    kernel = pa.smc(exponential_prior, lambda x: -x, move=pa.custom_move(lambda k, x, t: x - 0.05))
    with pytest.raises(pa.InferenceError, match=r"INVALID_MOVE.*particle is -") as caught:
        sample(kernel, exponentials(64), linear(3))
    assert (caught.value.result.state.particles > 0).all()


def test_draws_outside_the_prior_are_refused_unless_rounding_explains_them():
    spy = Spy(lambda x: -x)
    kernel = pa.smc(exponential_prior, spy, move=WALK)
    with pytest.raises(pa.InferenceError, match=r"OUTSIDE_SUPPORT.*particle is -"):
        sample(kernel, normals(4096), [1.0])
    result = sample(kernel, lambda key: exponentials(4096)(key).at[0].set(0), [1.0])
    assert abs(result.log_evidence + np.log(2)) < 0.04
    assert spy.points.min() > 0


def test_run_continues_after_a_failure():
    draws = normals(4096)(KEY)

    def likelihood(x):
        return jnp.where(x > 2, jnp.nan, observe_two(x))

    failed = sample(
        pa.smc(normal_prior, likelihood, move=WALK), lambda k: draws, [1.0], throw=False
    )
    kernel = pa.smc(normal_prior, likelihood, move=WALK, on_nan="reject")
    result = pa.run(KEY, kernel, failed.state, failed.params, 1, args=([1.0],))
    assert abs(result.log_evidence - G_LOG_Z - stats.norm.logcdf(2, 1, 0.5**0.5)) < 0.08


def test_retrying_a_finished_run_does_not_hide_its_failure():
    kernel = pa.smc(normal_prior, observe_two, move=WALK, target_ess=0.1)
    failed = sample(kernel, normals(256), params={"step_size": 1e6}, throw=False)
    with pytest.raises(pa.InferenceError, match="STUCK"):
        pa.run(KEY, kernel, failed.state, failed.params, 5)


def test_draws_that_round_onto_a_pole_of_the_prior_are_dropped():
    kernel = pa.smc(lambda p: -jnp.log(p * (1 - p)) / 2, lambda p: jnp.log(p * (1 - p)), move=WALK)
    result = sample(kernel, lambda key: jax.random.beta(key, 0.5, 0.5, (500,)).at[0].set(1), [1.0])
    assert abs(result.log_evidence - np.log(1 / 8)) < 0.15


def test_support_that_grows_is_reported():
    path = pa.geometric_path(lambda x: jax.scipy.stats.uniform.logpdf(x), normal_prior)
    with pytest.raises(pa.InferenceError, match="SUPPORT_GREW"):
        sample(pa.ais(path=path, move=WALK), lambda key: jax.random.uniform(key, (256,)), linear(3))
    constrained = pa.smc(normal_prior, lambda x: jnp.where(x > 1, 0, -jnp.inf), move=WALK)
    with pytest.raises(pa.InferenceError, match="SUPPORT_GREW"):
        sample(constrained, normals(256), [1.0, 0.5, 0.0])


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_precision_is_judged_by_what_the_model_computes_in(dtype):
    with jax.enable_x64():
        kernel = pa.smc(normal_prior, lambda x: observe_two(x).astype(dtype) + 1e8, move=WALK)
        result = sample(kernel, normals(1024), linear(3), throw=False)
    assert result.status == (pa.Status.PRECISION_LOST if dtype == "float32" else pa.Status.OK)


def test_rounding_in_half_precision_is_reported():
    kernel = pa.smc(normal_prior, lambda x: (observe_two(x) - 300).astype("bfloat16"), move=WALK)
    assert sample(kernel, normals(1024), linear(3), throw=False).status == pa.Status.PRECISION_LOST
