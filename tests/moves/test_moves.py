"""Each move keeps its target, and moves; users' moves fit in."""

from typing import NamedTuple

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
    assert_estimates,
    assert_evidence,
    linear,
    means,
    normal_prior,
    normals,
    observe_two,
    replicate,
    sample,
    walk,
)

METRICS = {"diagonal": np.array([2.0, 0.7]), "dense": np.array([[2.0, 0.9], [0.9, 0.8]])}


def skewed(x):
    """x[0] is Gamma(3), and x[1] is logistic around its logarithm."""
    shape = 2 * jnp.log(x[0]) - x[0] + jax.scipy.stats.logistic.logpdf(x[1] - jnp.log(x[0]))
    return jnp.where(x[0] > 0, shape, -jnp.inf)


def draw_skewed(size):
    rng = np.random.default_rng(0)
    first = rng.gamma(3, size=size)
    return np.column_stack([first, np.log(first) + rng.logistic(size=size)])


def fit_to_skewed(x):
    x = np.asarray(x, float)
    return min(
        stats.kstest(x[:, 0], stats.gamma(3).cdf).pvalue,
        stats.kstest(x[:, 1] - np.log(x[:, 0]), stats.logistic.cdf).pvalue,
    )


def move_skewed(move, **params):
    kernel = pa.ais(skewed, lambda x: 0.0, move=move, num_mcmc_steps=20)
    return sample(kernel, lambda key: draw_skewed(50_000), [1.0], params=params).state.particles


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("move", MOVES)
def test_move_keeps_its_target_and_moves(move, metric, precision):
    moved = move_skewed(MOVES[move], step_size=1.1, inverse_mass_matrix=METRICS[metric])
    assert fit_to_skewed(moved) > 1e-3
    assert np.corrcoef(moved[:, 0], draw_skewed(50_000)[:, 0])[0, 1] < 0.3


def test_the_invariance_check_catches_a_slightly_wrong_move():
    assert fit_to_skewed(move_skewed(lambda t: pa.mala()(lambda x: 1.1 * t(x)))) < 1e-6


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize(("move", "drift"), [("random_walk", 0.0), ("mala", 0.5)])
def test_proposal_has_the_documented_law(move, drift, metric):
    slope = np.array([1.0, -2.0]) * drift  # On such a target, every proposal is accepted.
    kernel = pa.ais(lambda x: slope @ x, lambda x: 0.0, move=MOVES[move])
    params = {"step_size": 0.5, "inverse_mass_matrix": METRICS[metric]}
    steps = sample(
        kernel, lambda key: jnp.zeros((200_000, 2)), [1.0], params=params
    ).state.particles
    covariance = 0.25 * (METRICS[metric] if metric == "dense" else np.diag(METRICS[metric]))
    np.testing.assert_allclose(np.cov(steps.T), covariance, atol=0.008)
    assert_estimates(steps, covariance @ slope / 2, 0.002)


@pytest.mark.parametrize("half_periods", [1, 2])
def test_hmc_does_not_resonate(half_periods):
    # Leapfrog with this step size would take x exactly to -x, or back to x.
    step_size = 2 * np.sin(half_periods * np.pi / 16)
    kernel = pa.ais(normal_prior, lambda x: 0.0, move=pa.hmc(8), num_mcmc_steps=3)
    draws = normals(10_000)(KEY)
    moved = sample(kernel, lambda key: draws, [1.0], params={"step_size": step_size}).state
    assert np.corrcoef(moved.particles**2, draws**2)[0, 1] < 0.25


@pytest.mark.parametrize(("move", "rate"), [("hmc", 0.65), ("mala", 0.574), ("random_walk", 0.234)])
def test_single_chain_tunes_itself_and_samples(move, rate):
    chain = MOVES[move](lambda x: skewed(jnp.stack([x["a"], x["b"]])))
    state = chain.init(KEY, {"a": 1.0, "b": 0.0})
    params = chain.init_params(state, step_size=0.01)
    tuned = pa.run(KEY, chain, state, params, 4000, adaptor=chain.default_adaptation())

    def average(key):
        names = ("position", "acceptance_rate")
        trace = pa.run(key, chain, tuned.state, tuned.params, 3000, collect=names).trace
        return trace["position"]["a"][100:].mean(), trace["acceptance_rate"].mean()

    estimates, rates = jax.vmap(average)(jax.random.split(KEY, 32))
    assert_estimates(estimates, 3.0, 0.03)
    assert abs(rates.mean() - rate) < 0.06
    assert tuned.state.logdensity == pytest.approx(float(chain.target(tuned.state.position)), 1e-5)


@pytest.mark.parametrize(("value", "status"), [(np.nan, "INVALID_DENSITY"), (-np.inf, "OUTSIDE")])
def test_chain_refuses_an_impossible_start(value, status):
    chain = pa.random_walk()(lambda x: jnp.where(x < 0, value, -x))
    state = chain.init(KEY, -1.0)
    with pytest.raises(pa.InferenceError, match=f"{status}.* at -1"):
        pa.run(KEY, chain, state, chain.init_params(state), 5)


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_invalid_proposals_are_rejected_and_counted(value):
    kernel = pa.ais(lambda x: jnp.where(x > 0, value, 0.0), lambda x: 0.0, move=pa.random_walk())
    state = sample(kernel, lambda key: jnp.zeros(1000), [1.0]).state
    assert state.particles.max() == 0
    assert state.num_nan_proposals == np.sum(state.particles == 0) > 400


def test_custom_params_are_tuned_and_info_is_averaged(precision):
    adaptor = pa.acceptance_rate_adaptor(0.44, parameter="step_size")
    move = pa.custom_move(walk, params={"step_size": 1.0}, adaptor=adaptor)
    kernel = pa.smc(normal_prior, observe_two, move=move)
    result = sample(
        kernel, normals(1024), np.minimum(2 * linear(60), 1), params={"step_size": 20.0},
        adaptor=kernel.default_adaptation(), collect=("accepted", "acceptance_rate"),
    )  # fmt: skip
    assert abs(result.params["step_size"] - 2.42 * 0.5**0.5) < 0.1
    np.testing.assert_allclose(result.trace["accepted"], result.trace["acceptance_rate"], atol=0.02)


class Slice(NamedTuple):
    position: jax.Array
    loglikelihood: jax.Array


class PriorProposals:
    """A user's kernel, with a cache of its own, that needs the likelihood alone."""

    def __init__(self, target):
        self.target = target

    def init(self, key, position):
        return Slice(position, self.target.loglikelihood(position))

    def init_params(self, state):
        return None

    def step(self, key, state, params):
        draw_key, accept_key = jax.random.split(key)
        new = self.init(key, jax.random.normal(draw_key))
        gain = self.target.temperature * (new.loglikelihood - state.loglikelihood)
        accepted = jax.random.exponential(accept_key) > -gain
        return jax.tree.map(lambda a, b: jnp.where(accepted, a, b), new, state), None

    def default_adaptation(self):
        return pa.Adaptor()


@pytest.mark.parametrize("options", [{}, {"waste_free": 8, "batch_size": 50}])
def test_any_kernel_that_keeps_the_contract(options):
    kernel = pa.smc(normal_prior, observe_two, move=PriorProposals, target_ess=0.7, **options)
    results = replicate(kernel, normals(1024))
    assert_evidence(results, G_LOG_Z)
    assert_estimates(means(results), 1.0, 0.015)


def test_other_paths_have_no_likelihood():
    kernel = pa.smc(path=pa.geometric_path(normal_prior, observe_two), move=PriorProposals)
    with pytest.raises(AttributeError, match=r"target\.loglikelihood exists only"):
        sample(kernel, normals(8), [1.0])


@pytest.mark.parametrize(
    ("move", "message"),
    [
        (pa.custom_move(lambda key, x, target: x + 0.5), r"int32\[\].* float32\[\]"),
        (pa.custom_move(lambda key, x, target: jnp.stack([x, x])), r"int32\[2\]"),
        (pa.custom_move(lambda key, x, target: (x, {})), "position like"),
        (pa.custom_move(lambda key, x, target, p: x, params={"a": 1}), r"\(position, info\)"),
    ],
)
def test_malformed_custom_move(move, message):
    with pytest.raises(TypeError, match=message):
        sample(pa.smc(lambda k: 0.0, lambda k: 0.0, move=move), lambda key: jnp.arange(4), [1.0])


def test_pcn_keeps_its_target_and_moves(precision):
    params = {"step_size": 0.8, "inverse_mass_matrix": METRICS["dense"], "mean": np.array([2, 0.5])}
    moved = move_skewed(pa.pcn(degrees_of_freedom=3), **params)
    assert fit_to_skewed(moved) > 1e-3
    assert np.corrcoef(moved[:, 0], draw_skewed(50_000)[:, 0])[0, 1] < 0.3


def test_pcn_draws_its_own_t_law_at_a_full_step():
    chain = pa.pcn(degrees_of_freedom=1)(lambda x: jax.scipy.stats.cauchy.logpdf(x, 3, 2))
    state = chain.init(KEY, 0.0)
    params = chain.init_params(state, step_size=1.0, mean=3.0, inverse_mass_matrix=4.0)
    trace = pa.run(KEY, chain, state, params, 20_000, collect=("position", "acceptance_rate")).trace
    assert np.quantile(trace["acceptance_rate"], 0.01) > 0.999
    assert stats.kstest(trace["position"], stats.cauchy(3, 2).cdf).pvalue > 1e-3


def test_pcn_is_tuned_without_bias_far_from_the_origin():
    model = lambda x: normal_prior(x - 1000), lambda x: observe_two(x - 1000)
    kernel = pa.smc(*model, move=pa.pcn(), target_ess=0.7)
    results = replicate(kernel, lambda key: 1000 + jax.random.normal(key, (1024, 16)), runs=16)
    assert_evidence(results, 16 * G_LOG_Z, max_stderr=0.04)
    assert np.all(results.params.step_size <= 1)


def test_number_of_moves_adapts_to_how_slowly_they_mix():
    kernel = pa.smc(normal_prior, lambda x: 0.0, move=pa.mala(), target_correlation=0.3)
    draws = normals(8192, 2)(KEY)
    for step_size in (0.25, 0.5, 0.02):
        options = {"params": {"step_size": step_size}, "collect": ("num_moves",), "throw": False}
        result = sample(kernel, lambda key: draws, [1.0], **options)
        # Each move keeps a share 1 - step_size**2 / 2 of the position.
        expected = min(np.log(0.3) / np.log(1 - step_size**2 / 2), 100)
        assert result.trace["num_moves"][0] == pytest.approx(expected, rel=0.1, abs=1)
