"""The sampler's options, alone and together."""

import dataclasses
import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.stats import norm
from scipy import special

import probjax_ais as pa
from benchmarks import models
from probjax_ais.core.pytrees import pytree_dataclass
from probjax_ais.tempering.mutation import Mutation
from tests.helpers import (
    G_LOG_Z,
    KEY,
    MOVES,
    STAY,
    TOO_FEW,
    Spy,
    assert_estimates,
    assert_evidence,
    exact_g_draw,
    exponential_prior,
    exponentials,
    linear,
    means,
    normal_prior,
    normals,
    observe_two,
    replicate,
    sample,
)

HMC, MALA, WALK = MOVES.values()

# Poisson counts with an Exp(1) prior on their rate: the posterior is Gamma(13, rate 4).
COUNTS = np.array([3.0, 5.0, 4.0])
POISSON_LOG_Z = special.gammaln(13) - 13 * np.log(4) - special.gammaln(COUNTS + 1).sum()
MASKS = np.array([[0.4, 0, 0], [1, 0, 0], [1, 0.5, 0.2], [1, 1, 1]])


def poisson_terms(rate):
    return jax.scipy.stats.poisson.logpmf(jnp.array(COUNTS.tolist()), rate)


def poisson_posterior(rate):
    return exponential_prior(rate) + jnp.where(rate > 0, poisson_terms(rate).sum(), 0)


def curved_path(rate, t):
    return exponential_prior(rate) + jnp.where(rate > 0, t**2 * poisson_terms(rate).sum(), 0)


FORMS = {
    "scalar": {"logprior": exponential_prior, "loglikelihood": poisson_terms},
    "vector": {"logprior": exponential_prior, "loglikelihood": poisson_terms},
    "geometric": {"path": pa.geometric_path(exponential_prior, poisson_posterior)},
    "curved": {"path": curved_path},
}


OPTIONS = {
    "fixed": {"move": HMC, "resampling": pa.resampling.multinomial},
    "adaptive": {
        "move": MALA,
        "target_ess": 0.7,
        "batch_size": 100,
        "resampling": pa.resampling.residual,
    },
    "waste-free": {"move": WALK, "waste_free": 16, "resampling": pa.resampling.stratified},
    "adaptive waste-free": {"move": pa.hmc(2, dense=True), "waste_free": 8, "target_ess": 0.6},
    "threshold": {"move": MALA, "target_ess": 0.9, "resampling_threshold": 0.6},
}


@pytest.mark.extended
# Each set of options meets a path that carries its evaluations, and one that does not.
@pytest.mark.parametrize(
    ("name", "form"),
    [
        ("fixed", "geometric"),
        ("fixed", "vector"),
        ("adaptive", "geometric"),
        ("adaptive", "curved"),
        ("waste-free", "scalar"),
        ("waste-free", "curved"),
        ("adaptive waste-free", "scalar"),
        ("adaptive waste-free", "vector"),
        ("threshold", "scalar"),
        ("threshold", "vector"),
    ],
)
def test_options_combine_on_a_skewed_bounded_target(name, form):
    options = OPTIONS[name]
    schedule, start = (MASKS, jnp.zeros(3)) if form == "vector" else (linear(6), 0.0)
    schedule = None if "target_ess" in options else schedule
    results = replicate(pa.smc(**FORMS[form], **options), exponentials(2048), schedule, start=start)
    assert (results.state.temperature == 1).all()
    assert_evidence(results, POISSON_LOG_Z, 0.03)
    assert_estimates(means(results), 13 / 4, 0.015)
    assert_estimates(means(results, lambda x: (x - 13 / 4) ** 2), 13 / 16, 0.02)


@pytest.mark.extended
@pytest.mark.parametrize("form", FORMS)
@jax.enable_x64()
def test_ais_takes_every_form_of_path_in_float64(form):
    schedule, start = (MASKS, jnp.zeros(3)) if form == "vector" else (linear(20), 0.0)
    results = replicate(pa.ais(**FORMS[form], move=HMC), exponentials(2048), schedule, start=start)
    assert_evidence(results, POISSON_LOG_Z)
    assert_estimates(means(results), 13 / 4, 0.02)


@pytest.mark.parametrize(
    "options",
    [
        {"num_mcmc_steps": 10},
        {"waste_free": 2},
        {"num_mcmc_steps": 10, "resampling_threshold": 0.7},
        {"num_mcmc_steps": 10, "resampling": pa.resampling.residual},
    ],
)
def test_fixed_run_is_unbiased_with_four_particles(options):
    kernel = pa.smc(normal_prior, observe_two, move=WALK, **options)
    options = {"params": {"step_size": 2.0}, "allowed": TOO_FEW}
    results = replicate(kernel, normals(4), linear(3), runs=40_000, **options)
    assert_evidence(results.state, G_LOG_Z, 0.005)


@pytest.mark.extended
def test_eight_schools():
    model = models.eight_schools()
    kernel = pa.smc(*model[:2], move=HMC, target_ess=0.7)
    results = replicate(kernel, lambda key: model.sample_prior(key, 2048), runs=16)
    assert_evidence(results, model.log_evidence)
    assert_estimates(means(results, lambda x: x["tau"]), 3.5977, 0.05)


@pytest.mark.extended
def test_two_modes_get_their_weights():
    def mixture(x):
        return jnp.logaddexp(
            np.log(0.2) + norm.logpdf(x, -3, 0.3), np.log(0.8) + norm.logpdf(x, 4, 0.1)
        )

    path = pa.geometric_path(lambda x: norm.logpdf(x, 0, 5), mixture)
    kernel = pa.smc(path=path, move=WALK, target_ess=0.7)
    results = replicate(kernel, lambda key: 5 * normals(2048)(key))
    assert_evidence(results, 0.0)
    assert_estimates(means(results, lambda x: x < 0), 0.2, 0.005)


@pytest.mark.extended
@pytest.mark.parametrize(
    "options", [{"move": HMC}, {"move": WALK, "waste_free": 4}, {"move": lambda t: MALA(t)}]
)
def test_batch_size_changes_no_result(options):
    with jax.enable_x64():
        whole, batched = (
            sample(
                pa.smc(normal_prior, observe_two, batch_size=size, **options),
                normals(100, 3),
                linear(3),
            )
            for size in (None, 17)
        )
        chex.assert_trees_all_close(whole.state, batched.state, atol=1e-10)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"move": HMC, "num_mcmc_steps": 2}, 64 * (1 + 3 * 2 * 4)),
        ({"move": WALK, "waste_free": 8}, 64 + 3 * 8 * 7),
    ],
)
def test_reweighting_costs_no_evaluation(options, expected):
    spy = Spy(observe_two)
    sample(pa.smc(normal_prior, spy, **options), normals(64), linear(3))
    assert len(spy.points) == expected + 2 * 32  # With the test for rounding.


@pytest.mark.parametrize("options", [{}, {"waste_free": 4}, {"resampling_threshold": 0.01}])
def test_ancestors_name_each_particles_parent(options):
    kernel = pa.smc(normal_prior, observe_two, move=STAY, **options)
    state = kernel.init(KEY, normals(64)(KEY))
    new, info = kernel.step(KEY, state, None, 1.0)
    np.testing.assert_array_equal(new.particles, state.particles[info.ancestors])
    assert info.resampled == ("resampling_threshold" not in options)
    assert info.acceptance_rate == 0


def test_own_resampling_scheme_keeps_families_together():
    def scheme(key, log_weights, num_samples):
        return jax.random.categorical(key, log_weights, shape=(num_samples,))

    kernel = pa.smc(normal_prior, observe_two, move=MALA, resampling=scheme)
    results = replicate(kernel, normals(256), linear(3), collect="ancestors")
    assert_evidence(results, G_LOG_Z)
    assert (np.diff(results.trace["ancestors"]) >= 0).all()


def test_threshold_resamples_exactly_when_the_ess_is_below_it():
    kernel = pa.smc(normal_prior, observe_two, move=MALA, resampling_threshold=0.8)
    trace = sample(kernel, normals(256, 3), linear(20), collect=("ess", "resampled")).trace
    np.testing.assert_array_equal(trace["resampled"], trace["ess"] < 0.8)
    assert 0 < trace["resampled"].sum() < 10


@pytest.mark.parametrize("refresh", [False, True])
def test_stepping_by_hand_equals_run_and_then_stops(refresh):
    kernel = pa.smc(normal_prior, observe_two, move=MALA, target_ess=0.8, num_mcmc_steps=2)
    state = kernel.init(KEY, normals(64)(KEY))
    params = kernel.init_params(state)
    result = pa.run(KEY, kernel, state, params, 8)

    def step(state, index):
        state, info = kernel.step(jax.random.fold_in(KEY, index), state, params)
        return state, (state.particles, info.ancestors)

    _, (particles, ancestors) = jax.lax.scan(
        step, kernel.refresh(state) if refresh else state, np.arange(8)
    )
    np.testing.assert_allclose(particles[-1], result.state.particles, atol=1e-4)
    np.testing.assert_array_equal(particles[-1], particles[result.num_steps_taken - 1])
    np.testing.assert_array_equal(ancestors[-1], np.arange(64))


def test_state_of_another_kernel_brings_no_stale_likelihood():
    other = pa.smc(normal_prior, lambda x: 50 * x, move=HMC)
    state = sample(other, normals(4096), [0.0]).state
    kernel = pa.smc(normal_prior, observe_two, move=WALK)
    params = kernel.init_params(state)
    by_hand, _ = kernel.step(KEY, state, params, 1.0)
    by_run = pa.run(KEY, kernel, other.refresh(state), params, 1, args=([1.0],))
    assert by_hand.log_evidence == pytest.approx(by_run.log_evidence)
    assert abs(by_run.log_evidence - G_LOG_Z) < 0.08


@pytest.mark.parametrize(("start", "final"), [(0.0, 7.0), (1.0, 0.6), (0.0, 1e-3)])
def test_adaptive_run_ends_exactly_at_any_final_temperature(start, final):
    def log_z(b):
        return -b * np.log(2 * np.pi) / 2 - np.log1p(b) / 2 - 2 * b / (1 + b)

    def draw(key):
        return 2 * start / (1 + start) + normals(1024)(key) / np.sqrt(1 + start)

    move = pa.custom_move(exact_g_draw)
    kernel = pa.smc(normal_prior, observe_two, move=move, target_ess=0.9, final_temperature=final)
    results = replicate(kernel, draw, start=start)
    assert (results.state.temperature == np.float32(final)).all()
    assert_evidence(results, log_z(final) - log_z(start))


@pytest.mark.parametrize("target_ess", [0.05, 0.5, 0.99])
def test_search_hits_the_target_on_any_scale(target_ess, precision):
    def first_ess(scale, power, key):
        likelihood = jax.tree_util.Partial(lambda s, p, x: -s * jnp.abs(x) ** p, scale, power)
        kernel = pa.smc(normal_prior, likelihood, move=STAY, target_ess=target_ess)
        return kernel.step(key, kernel.init(key, normals(512)(key)), None)[1].ess

    rng = np.random.default_rng(0)
    scales, powers = 10 ** rng.uniform(8, 25, 50), rng.uniform(0.3, 4, 50)
    found = jax.vmap(first_ess)(scales, powers, jax.random.split(KEY, 50))
    np.testing.assert_allclose(found, target_ess, rtol=2e-3)


@pytest.mark.parametrize(("scale", "schedule"), [(1e-8, [1.0]), (1e8, linear(10))])
def test_default_params_suit_any_scale_without_an_adaptor(scale, schedule):
    def scaled(logdensity):
        return jax.tree_util.Partial(lambda s, x: logdensity(x / s), scale)

    kernel = pa.smc(scaled(normal_prior), scaled(observe_two), move=HMC)
    results = replicate(kernel, lambda key: scale * normals(4096, 3)(key), schedule)
    assert_evidence(results, 3 * G_LOG_Z)
    assert_estimates(means(results, lambda x: (x / scale - 1) ** 2), 0.5, 0.005)


def test_waste_free_error_bar_is_calibrated_though_chains_are_short():
    kernel = pa.smc(normal_prior, observe_two, move=pa.random_walk(), waste_free=256)

    @jax.jit
    @functools.partial(jax.vmap, in_axes=(0, None))
    def estimate(key, step_size):
        result = sample(
            kernel, normals(4096, 3), linear(5), key=key, params={"step_size": step_size}
        )
        state = result.state
        return state.log_evidence, state.log_evidence_stderr, state.effective_chain_length

    keys = jax.random.split(KEY, 200)
    estimates, stderrs, lengths = estimate(keys, 1.0)
    assert lengths.min() > 8
    assert 0.85 < np.std(estimates) / np.sqrt(np.mean(stderrs**2)) < 1.2
    estimates, stderrs, lengths = estimate(keys, 0.1)
    assert lengths.max() < 8
    assert 0.85 < np.std(estimates) / np.sqrt(np.mean(stderrs**2)) < 1.2


@pytest.mark.parametrize("options", [{"num_mcmc_steps": 2}, {"waste_free": 3}])
def test_moving_in_blocks_changes_nothing(options):
    kernel = pa.smc(normal_prior, observe_two, move=pa.mala(), **options)
    state = kernel.init(KEY, np.random.default_rng(0).normal(size=(3 * 1001, 2)).astype("f4"))
    params = kernel.init_params(state)
    state = kernel.refresh(state)
    whole = kernel.step(KEY, state, params, 0.5)[0]
    in_blocks = dataclasses.replace(kernel, mutation=InBlocks(**vars(kernel.mutation)))
    found = in_blocks.step(KEY, state, params, 0.5)[0]
    np.testing.assert_allclose(found.particles, whole.particles, atol=1e-5)
    np.testing.assert_allclose(found.cache.evaluation.values, whole.cache.evaluation.values, 1e-3)


@pytree_dataclass
class InBlocks(Mutation):
    def _block_size(self, starts):
        return 400
