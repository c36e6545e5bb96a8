"""AIS on cases small enough to enumerate, and its error bar."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import probjax_ais as pa
from benchmarks import neal
from tests.helpers import (
    G_LOG_Z,
    KEY,
    MOVES,
    STAY,
    Spy,
    linear,
    normal_prior,
    normals,
    observe_two,
    replicate,
    sample,
)


def table_path(*densities):
    """A path through the given densities on a few states, at temperatures 0, 1, 2 and so on."""
    table = jnp.log(jnp.array(densities, float))
    return lambda state, temperature: table[temperature.astype(int), state]


def three_states():
    # The cycle keeps only the middle density, so the last step must not move.
    cycle = pa.custom_move(
        lambda key, k, target: jnp.where(target.temperature == 1, (k + 1) % 3, k)
    )
    return pa.ais(path=table_path((3, 2, 1), (1, 1, 1), (1, 2, 7)), move=cycle)


BASE_DRAWS = np.array([0, 0, 0, 1, 1, 2])  # In the base's exact proportions.


def test_three_state_weights(precision):
    result = sample(three_states(), lambda key: BASE_DRAWS, [1, 2])
    tolerance = 20 * np.finfo(precision).eps
    evidence = np.exp(result.log_evidence)
    masses = evidence * pa.expectation(result.state, lambda k: jax.nn.one_hot(k, 3))
    np.testing.assert_allclose(evidence, 5 / 3, tolerance)
    np.testing.assert_allclose(masses, [1 / 6, 1 / 3, 7 / 6], tolerance)
    np.testing.assert_array_equal(np.bincount(result.state.particles), [1, 3, 2])


@pytest.mark.parametrize(("num_runs", "expected"), [(1, 1 / 3), (2, 967 / 2025)])
def test_self_normalised_estimate_has_its_known_bias(num_runs, expected):
    kernel = three_states()

    def estimate(draws):
        return pa.expectation(sample(kernel, lambda key: draws, [1, 2]).state, lambda k: k == 2)

    every_start = jnp.array(list(itertools.product(BASE_DRAWS, repeat=num_runs)))
    np.testing.assert_allclose(jax.vmap(estimate)(every_start).mean(), expected, rtol=1e-6)


def test_nested_supports_never_divide_zero_by_zero():
    kernel = pa.ais(path=table_path((1, 1), (1, 0), (1, 0)), move=STAY)
    result = sample(kernel, lambda key: np.array([0, 1]), [1, 2], throw=False)
    np.testing.assert_allclose(np.exp(result.state.log_evidence), 0.5)
    np.testing.assert_array_equal(result.state.log_weights, [0, -np.inf])
    spy = Spy(lambda k: 3.0 / (1 - k))
    assert pa.expectation(result.state, spy) == 3
    assert not spy.points.any()


@pytest.mark.parametrize("seed", range(3))
def test_any_invariant_permutation_gives_exact_weighted_masses(seed):
    rng = np.random.default_rng(seed)
    base, final = rng.integers(1, 5, size=(2, 6))
    middle = np.repeat(rng.integers(1, 9, size=3), 2)  # Swapping neighbours keeps it.
    swap = pa.custom_move(lambda key, k, target: jnp.where(target.temperature == 1, k ^ 1, k))
    kernel = pa.ais(path=table_path(base, middle, final), move=swap)
    result = sample(kernel, lambda key: np.repeat(np.arange(6), base), [1, 2])
    shares = pa.expectation(result.state, lambda k: jax.nn.one_hot(k, 6))
    np.testing.assert_allclose(np.exp(result.log_evidence) * shares, final / base.sum(), 1e-5)


@pytest.mark.parametrize("move", [MOVES["mala"], lambda target: MOVES["mala"](target)])
def test_run_of_zero_weight_stays_where_it_is(move):
    draws = normals(256)(KEY)
    kernel = pa.ais(normal_prior, lambda x: jnp.where(x > 0, 0.0, -jnp.inf), move=move)
    state = sample(kernel, lambda key: draws, linear(30)).state
    np.testing.assert_array_equal(np.isneginf(state.log_weights), draws <= 0)
    np.testing.assert_array_equal(state.particles == draws, draws <= 0)


def test_standard_error_is_calibrated(precision):
    kernel = pa.ais(normal_prior, observe_two, move=MOVES["mala"])
    results = replicate(kernel, normals(256), linear(10), runs=1000)
    scores = (results.log_evidence - G_LOG_Z) / results.log_evidence_stderr
    assert abs(scores.mean()) < 0.15
    assert 0.9 < scores.std() < 1.1
    np.testing.assert_allclose(results.state.log_evidence_stderr, results.log_evidence_stderr, 1e-5)


def test_runs_are_independent_by_default():
    kernel = pa.ais(normal_prior, observe_two, move=MOVES["hmc"])
    draws = normals(32)(KEY)
    first, second = (
        sample(kernel, lambda key, x=x: x, linear(5), adaptor=kernel.default_adaptation()).state
        for x in (draws, draws.at[1:].mul(3))
    )
    assert first.particles[0] == second.particles[0]


@pytest.mark.extended
def test_neals_gaussian_experiment():
    found = neal.experiment(KEY, 4000)
    assert abs(found["log Z"] + 8.301879) < 5 * found["standard error"] < 0.1
    assert 0.8 < found["weight variance"] < 1.5
    assert abs(found["mean"] - 1) < 0.012
