"""Discrete and composed moves in samplers and as single chains."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.stats import norm
from scipy import special, stats

import probjax_ais as pa
from tests.helpers import (
    KEY,
    assert_estimates,
    assert_evidence,
    linear,
    means,
    normals,
    replicate,
    sample,
    walk,
)

# A label picks the centre of x, which is observed with little noise.
CENTRES = np.array([-1.0, 0.0, 2.0], np.float32)
LOG_JOINTS = np.log([0.2, 0.3, 0.5]) + stats.norm.logpdf(0.7, CENTRES, np.hypot(1, 0.05))
MIXED = pa.blocks({"label": pa.discrete_gibbs(3), "x": pa.hmc(3)})


def logprior(p):
    return jnp.log(jnp.array([0.2, 0.3, 0.5]))[p["label"]] + norm.logpdf(
        p["x"], jnp.asarray(CENTRES)[p["label"]]
    )


def loglikelihood(p):
    return norm.logpdf(0.7, p["x"], 0.05)


def draw(key, shape=()):
    first, second = jax.random.split(key)
    label = jax.random.choice(first, 3, shape, p=jnp.array([0.2, 0.3, 0.5]))
    return {"label": label, "x": jnp.asarray(CENTRES)[label] + jax.random.normal(second, shape)}


def test_smc_tunes_the_continuous_block_of_a_mixed_particle():
    kernel = pa.smc(logprior, loglikelihood, move=MIXED, target_ess=0.7, num_mcmc_steps=3)
    results = replicate(kernel, lambda key: draw(key, (1024,)), collect=("parts",))
    assert_evidence(results, special.logsumexp(LOG_JOINTS))
    shares = means(results, lambda p: jax.nn.one_hot(p["label"], 3))
    assert_estimates(shares, special.softmax(LOG_JOINTS), 0.01)
    assert results.params["label"] is None
    np.testing.assert_allclose(results.params["x"].inverse_mass_matrix, 0.05**2, rtol=0.25)
    assert np.all(results.trace["parts"]["x"].acceptance_rate[:, 0] > 0.3)


@pytest.mark.extended
def test_infer_takes_a_mixed_particle():
    result = pa.infer(KEY, logprior, loglikelihood, draw, move=MIXED, tolerance=0.005)
    error = result.log_evidence - special.logsumexp(LOG_JOINTS)
    assert abs(error) < 4 * result.log_evidence_stderr <= 0.02
    assert result.plan.num_steps > 0
    shares = np.bincount(result.particles["label"]) / 1000
    np.testing.assert_allclose(shares, special.softmax(LOG_JOINTS), atol=0.07)

    model = (
        lambda logits, p: logits[p["label"]] + logprior(p),
        lambda logits, p: loglikelihood(p),
        lambda logits, key: draw(key),
    )
    gradient = pa.evidence_gradient(KEY, result, *model, jnp.zeros(3))
    np.testing.assert_allclose(gradient, special.softmax(LOG_JOINTS) - [0.2, 0.3, 0.5], atol=0.07)


@pytest.mark.parametrize("make", [pa.discrete_gibbs, pa.discrete_metropolis, pa.locally_balanced])
def test_ais_matches_enumeration_and_batches_change_nothing(make):
    couplings = np.triu(np.random.default_rng(1).normal(size=(6, 6)), 1).astype(np.float32)
    states = (np.arange(64)[:, None] >> np.arange(6)) & 1
    exact = special.logsumexp(np.sum(states @ couplings * states, axis=1)) - np.log(64)

    def solve(**options):
        kernel = pa.ais(lambda x: 0.0, lambda x: x @ couplings @ x, move=make(2), **options)
        return sample(kernel, lambda key: jax.random.bernoulli(key, 0.5, (4096, 6)), linear(30))

    result = solve()
    assert abs(result.log_evidence - exact) < 4 * result.log_evidence_stderr < 0.06
    assert result.state.particles.dtype == bool
    if make is pa.discrete_gibbs:
        np.testing.assert_array_equal(
            solve(batch_size=1000).state.particles, result.state.particles
        )


def test_chains_that_share_a_key_coalesce():
    chain = pa.discrete_gibbs(5)(lambda x: jnp.sum(jnp.sin(x) + 0.2 * (x == jnp.roll(x, 1))))
    ends = [
        pa.run(KEY, chain, chain.init(KEY, jnp.full(12, start)), None, 6).state.position
        for start in (0, 3)
    ]
    np.testing.assert_array_equal(*ends)
    assert len(set(ends[0].tolist())) > 1


def test_single_chain_of_a_cycle_tunes_each_part_by_its_own_rate():
    own = pa.custom_move(walk, params={"step_size": 1.0})
    move = pa.cycle(pa.random_walk(), own, pa.slice_sampler())
    chain = move(lambda x: norm.logpdf(x, 0, 0.1))
    state = chain.init(KEY, 0.0)
    adaptor = move.adapt_parts(
        [pa.acceptance_rate_adaptor(0.8), pa.acceptance_rate_adaptor(0.2), None]
    )
    params = chain.init_params(state, parts=[{}, {}, {"step_size": 0.5}])
    result = pa.run(KEY, chain, state, params, 4000, adaptor=adaptor, collect=("parts", "position"))
    rates = [part.acceptance_rate[2000:].mean() for part in result.trace["parts"]]
    np.testing.assert_allclose(rates[:2], [0.8, 0.2], atol=0.04)
    assert result.params[2].step_size == 0.5
    assert abs(result.trace["position"].std() - 0.1) < 0.006


def test_stuck_block_is_reported_though_another_moves():
    kernel = pa.smc(logprior, loglikelihood, move=MIXED, num_mcmc_steps=2)
    with pytest.raises(pa.InferenceError, match="STUCK"):
        sample(kernel, lambda key: draw(key, (512,)), linear(5), params={"x": {"step_size": 1e4}})


def test_values_outside_the_categories_are_reported_and_nan_is_counted():
    kernel = pa.ais(
        lambda x: 0.0, lambda x: jnp.where(x[0] == 2, jnp.nan, 0), move=pa.discrete_gibbs(3)
    )
    spins = np.array([[1, 1], [1, -1]], np.int32)
    with pytest.raises(pa.InferenceError, match="UNKNOWN_CATEGORY") as caught:
        sample(kernel, lambda key: spins, linear(2))
    np.testing.assert_array_equal(caught.value.result.state.particles[1], spins[1])
    state = sample(kernel, lambda key: abs(spins), linear(2)).state
    assert state.num_nan_proposals == 4 and np.all(state.particles[:, 0] < 2)


def pair(key):
    return {"a": jnp.zeros(4), "b": jnp.zeros(4, bool)}


@pytest.mark.parametrize(
    ("make", "particles", "overrides", "message"),
    [
        (lambda: pa.discrete_gibbs, pair, {}, "needs parentheses"),
        (lambda: pa.cycle(pa.mala), pair, {}, "needs parentheses"),
        (lambda: pa.discrete_gibbs(1), pair, {}, "num_categories must be at least 2"),
        (lambda: pa.discrete_gibbs(2), pair, {}, r"\['a'\] has dtype float32.*blocks"),
        (lambda: pa.blocks({"b": pa.discrete_gibbs(3)}), pair, {}, "integers from 0 to 2"),
        (lambda: pa.blocks({"b": pa.mala()}), pair, {}, "needs real floating-point"),
        (lambda: pa.blocks({"c": pa.mala()}), pair, {}, r"names 'c'.*\['a', 'b'\]"),
        (lambda: pa.blocks({"a": pa.mala()}), normals(4), {}, "must be a dict, tuple"),
        (lambda: pa.blocks([pa.mala()]), pair, {}, "takes a dict"),
        (lambda: pa.blocks({"a": pa.mala()}), pair, {"step_size": 1}, "dict by the blocks"),
        (lambda: pa.blocks({"b": pa.discrete_gibbs(2)}), pair, {"b": {"x": 1}}, "no params"),
        (lambda: pa.cycle(pa.mala()), normals(4), {"step_size": 1}, "Pass parts="),
        (lambda: pa.cycle(pa.mala()), normals(4), {"parts": [{}, {}]}, "entry for each"),
        (pa.cycle, pair, {}, "at least one move"),
    ],
)
def test_bad_move_is_named(make, particles, overrides, message):
    with pytest.raises((TypeError, ValueError), match=message):
        kernel = pa.ais(lambda x: 0.0, lambda x: 0.0, move=make())
        kernel.init_params(kernel.init(KEY, particles(KEY)), **overrides)
