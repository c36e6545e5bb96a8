"""Small models that break samplers of this kind, each against its exact answer."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.stats import norm
from jax.tree_util import Partial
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
    compilations,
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

pytestmark = pytest.mark.extended
HMC = MOVES["hmc"]


def above_one(x):
    return jnp.where(x > 1, 0.0, -jnp.inf)


def test_steep_likelihood_gets_the_target_ess(precision):
    kernel = pa.smc(exponential_prior, lambda x: -100 * x, move=HMC, target_ess=0.5)
    results = replicate(kernel, exponentials(2048), collect=("temperature", "ess"))
    assert_evidence(results, -np.log(101))
    assert_estimates(results.trace["temperature"][:, 0], (1 + 2**0.5) / 100, 3e-4)
    before_the_last = np.arange(200) < results.num_steps_taken[:, None] - 1
    np.testing.assert_allclose(results.trace["ess"][before_the_last], 0.5, atol=2e-4)


def test_tiny_first_temperature_in_float32():
    kernel = pa.smc(
        lambda x: norm.logpdf(x, 0, 1e4),
        lambda x: norm.logpdf(0, x, 0.01),
        move=HMC,
        target_ess=0.5,
    )
    results = replicate(kernel, lambda k: 1e4 * normals(2048)(k), collect=("temperature",))
    assert_evidence(results, -10.12928)
    assert_estimates(results.trace["temperature"][:, 0] * 1e12, 3 + 12**0.5, 0.1)


@pytest.mark.parametrize("size", [1, 999])
@pytest.mark.parametrize(
    ("sampler", "options", "schedule"),
    [
        (pa.ais, {}, linear(3000)),
        (pa.smc, {"num_mcmc_steps": 1}, [0.0, 0.7, 0.2, 0.2, 1.5, 1.0]),
        (pa.smc, {"target_ess": 0.9, "resampling_threshold": 0.5}, None),
    ],
)
def test_constant_likelihood_is_the_evidence(sampler, options, schedule, size):
    for constant in (-1234.5, 0.0, 3.25):
        likelihood = Partial(jnp.full_like, fill_value=constant)
        kernel = sampler(normal_prior, likelihood, move=MOVES["random_walk"], **options)
        result = sample(kernel, normals(size), schedule)
        np.testing.assert_allclose(result.log_evidence, constant, rtol=3e-6)


@pytest.mark.parametrize(
    "model",
    [
        {"logprior": normal_prior, "loglikelihood": above_one},
        {"path": lambda x, t: normal_prior(x) + jnp.where(t > 0, above_one(x), 0)},
    ],
)
def test_hard_constraint_advances_though_no_step_keeps_the_ess(model):
    results = replicate(pa.smc(**model, move=HMC, target_ess=0.5), normals(2048))
    assert_evidence(results, -1.84102)
    assert_estimates(means(results), 1.52514, 0.005)


@pytest.mark.parametrize("schedule", [None, linear(5)])
@pytest.mark.parametrize(
    ("value", "edge", "status", "cause"),
    [
        (-np.inf, -np.inf, pa.Status.ZERO_WEIGHTS, "zero weight"),
        (np.nan, 2.0, pa.Status.INVALID_DENSITY, "NaN or .inf"),
        (np.inf, 2.0, pa.Status.INVALID_DENSITY, "NaN or .inf"),
    ],
)
def test_unusable_likelihood_stops_at_once(value, edge, status, cause, schedule):
    def loglikelihood(value, edge, x):
        return jnp.where(x > edge, value, 0.0)

    options = {"target_ess": 0.5} if schedule is None else {}
    kernel = pa.smc(normal_prior, Partial(loglikelihood, value, edge), move=HMC, **options)
    with pytest.raises(pa.InferenceError, match=cause) as caught:
        sample(kernel, normals(256), schedule)
    result = caught.value.result
    assert (result.status, result.num_steps_taken) == (status, 0)
    if status == pa.Status.ZERO_WEIGHTS:
        assert result.log_evidence == result.state.log_evidence == -np.inf
    else:
        assert np.isnan(result.log_evidence)
        assert result.state.temperature == result.state.log_evidence == 0
        assert np.isfinite(result.state.log_weights).all()


@pytest.mark.parametrize("missing", [np.nan, np.inf])
@pytest.mark.parametrize("where", ["response", "input"])
def test_switched_off_observation_changes_nothing(missing, where):
    def run_with(value):
        inputs, responses = np.array([1.0, 0.5, 1.0]), np.array([2.0, 0.3, 0.0])
        (inputs if where == "input" else responses)[1] = value
        kernel = pa.smc(normal_prior, lambda x: norm.logpdf(responses, inputs * x), move=HMC)
        return sample(kernel, normals(512), [[1, 0, 0], [1, 0, 1]], start=jnp.zeros(3))

    spoilt, clean = run_with(missing), run_with(0.7)
    np.testing.assert_allclose(spoilt.log_evidence, clean.log_evidence, rtol=1e-5)
    np.testing.assert_allclose(spoilt.state.particles, clean.state.particles, atol=1e-3)


@pytest.mark.parametrize("move", [HMC, lambda target: HMC(target)], ids=["built-in", "wrapped"])
def test_moves_at_temperature_zero_ignore_the_likelihood(move):
    # Below 1 the value is -inf and the gradient NaN.
    kernel = pa.smc(normal_prior, lambda x: jnp.log(jnp.maximum(x - 1, 0)), move=move)
    result = sample(kernel, normals(4096), [0.0], collect=("acceptance_rate",))
    assert result.trace["acceptance_rate"][0] > 0.8
    assert result.log_evidence == 0
    assert stats.kstest(result.state.particles, "norm").pvalue > 1e-3


@pytest.mark.parametrize("move", [*MOVES.values(), lambda target: HMC(target)])
def test_likelihood_never_sees_a_point_outside_the_prior(move):
    def poisson(rate):
        return 3 * jnp.log(rate) - rate - np.log(6)

    results = replicate(
        pa.smc(exponential_prior, poisson, move=move), exponentials(1024), linear(5)
    )
    assert_evidence(results, -2.77259)
    assert_estimates(means(results), 2.0, 0.01)
    assert not results.state.num_nan_proposals.any()

    spy = Spy(poisson)
    sample(pa.smc(exponential_prior, spy, move=move), exponentials(64), linear(2))
    assert spy.points.min() > 0


@pytest.mark.parametrize("masks", [[[1, 0], [1, 1]], [[0, 1], [1, 1]], [[0.3, 0.6], [1, 1]]])
def test_data_tempering_in_any_order(masks):
    kernel = pa.smc(normal_prior, Partial(norm.logpdf, jnp.array([2.0, 0.0])), move=HMC)
    results = replicate(kernel, normals(2048), masks, start=jnp.zeros(2), params={"step_size": 0.4})
    assert_evidence(results, -3.72052)
    assert_estimates(means(results), 2 / 3, 0.005)
    assert_estimates(means(results, lambda x: (x - 2 / 3) ** 2), 1 / 3, 0.005)


@pytest.mark.parametrize(
    ("sampler", "options"), [(pa.ais, {}), (pa.smc, {"resampling_threshold": 1e-3})]
)
def test_no_resampling_and_no_moves_is_importance_sampling(sampler, options, precision):
    draws = normals(500)(KEY)
    kernel = sampler(normal_prior, observe_two, move=HMC, num_mcmc_steps=0, **options)
    result = sample(kernel, lambda key: draws, linear(7))
    log_weights, tolerance = norm.logpdf(2.0, draws), 100 * np.finfo(precision).eps
    np.testing.assert_array_equal(result.state.particles, draws)
    np.testing.assert_allclose(result.log_evidence, jax.nn.logmeanexp(log_weights), tolerance)
    np.testing.assert_allclose(result.state.log_weights, jax.nn.log_softmax(log_weights), tolerance)


@pytest.mark.parametrize("dense", [False, True])
def test_coordinates_of_very_different_scales(dense):
    scales = np.array([1e-6, 1.0, 1e4])
    kernel = pa.smc(
        lambda x: normal_prior(x / scales),
        lambda x: observe_two(x / scales),
        move=pa.hmc(4, dense=dense),
        target_ess=0.5,
    )
    results = replicate(kernel, lambda key: scales * normals(2048, 3)(key))
    assert_evidence(results, 3 * G_LOG_Z)
    assert_estimates(means(results) / scales, 1.0, 0.005)
    assert_estimates(means(results, lambda x: (x / scales - 1) ** 2), 0.5, 0.005)


def test_dense_metric_mixes_along_a_narrow_ridge():
    kernel = pa.smc(
        normal_prior,
        lambda x: norm.logpdf(1.0, x.sum(), 0.001),
        move=pa.hmc(4, dense=True),
        target_ess=0.5,
    )
    results = replicate(kernel, normals(2048, 2))
    assert_evidence(results, -1.51551)
    assert_estimates(means(results, lambda x: (x[0] - x[1]) ** 2), 2.0, 0.02)


@pytest.mark.parametrize("dense", [False, True])
@pytest.mark.parametrize(
    "draw",
    [normals(32, 50), normals(1, 3), lambda key: normals(33, 3)(key).at[:, 1].set(0.1)],
    ids=["more coordinates than particles", "one particle", "constant coordinate"],
)
def test_degenerate_populations_give_no_nan(draw, dense):
    kernel = pa.smc(normal_prior, observe_two, move=pa.hmc(4, dense=dense), target_ess=0.5)
    result = sample(kernel, draw)
    assert all(np.isfinite(x).all() for x in jax.tree.leaves((result.state, result.params)))
    assert result.state.num_nan_proposals == 0


def test_integer_particles_stay_integers(precision):
    prior, likelihood = jnp.log(jnp.array([0.2, 0.3, 0.5])), jnp.log(jnp.array([1.0, 2.0, 7.0]))
    gibbs = pa.custom_move(
        lambda key, k, target: jax.random.categorical(key, jax.vmap(target)(jnp.arange(3)))
    )
    kernel = pa.smc(lambda k: prior[k], lambda k: likelihood[k], move=gibbs, num_mcmc_steps=1)
    results = replicate(
        kernel,
        lambda key: jax.random.categorical(key, prior, shape=(256,)).astype("int8"),
        linear(3),
    )
    assert results.state.particles.dtype == "int8"
    assert_evidence(results, np.log(4.3))
    assert_estimates(means(results, lambda k: k == 2), 3.5 / 4.3, 0.01)


def test_large_constant_in_the_likelihood():
    def kernel(constant):
        likelihood = Partial(lambda c, x: observe_two(x) + c, constant)
        return pa.smc(normal_prior, likelihood, move=HMC, target_ess=0.7)

    results = replicate(kernel(1e4), normals(2048))
    assert_evidence(results, G_LOG_Z + 1e4)
    assert_estimates(means(results), 1.0, 0.005)
    with pytest.raises(pa.InferenceError, match="PRECISION_LOST"):
        sample(kernel(1e8), normals(2048))


def test_new_data_does_not_recompile():
    errors, counts = [], []
    for seed, y in enumerate(np.linspace(-3, 3, 100).tolist()):
        kernel = pa.smc(normal_prior, Partial(norm.logpdf, y), move=pa.hmc(4), target_ess=0.8)
        with compilations() as compiled:
            result = sample(kernel, normals(2048), key=jax.random.key(seed), cap=50 + seed)
        errors.append(result.log_evidence + np.log(4 * np.pi) / 2 + y**2 / 4)
        counts.append(len(compiled))
    assert counts[0] and not any(counts[1:])
    assert_estimates(np.exp(errors), 1.0, 0.003)


def test_vmap_member_that_finishes_first_stays_unchanged():
    def solve(noise, key):
        likelihood = Partial(lambda s, x: norm.logpdf(2.0, x, s), noise)
        kernel = pa.smc(normal_prior, likelihood, move=HMC, target_ess=0.5)
        return sample(kernel, normals(2048), key=key, collect=("temperature", "log_evidence"))

    members = jax.jit(jax.vmap(jax.vmap(solve, (None, 0)), (0, None)))
    keys = jax.random.split(KEY, 16)
    mixed, alike = members(jnp.array([1.0, 1e-4]), keys), members(jnp.array([1.0, 1.0]), keys)
    for member, noise in enumerate([1.0, 1e-4]):
        results = jax.tree.map(lambda x, member=member: x[member], mixed)
        assert_evidence(results, stats.norm.logpdf(2, 0, np.hypot(1, noise)), 0.03)
    assert mixed.num_steps_taken[0].max() < mixed.num_steps_taken[1].min()
    jax.tree.map(lambda a, b: np.testing.assert_array_equal(a[0], b[0]), mixed, alike)


@pytest.mark.parametrize(
    ("form", "options"),
    [
        ("scalar", {"move": HMC}),
        ("scalar", {"move": lambda target: HMC(target), "num_mcmc_steps": 1}),
        ("vector", {"move": pa.mala(dense=True), "waste_free": 2}),
        ("path", {"move": HMC}),
    ],
)
def test_every_likelihood_call_is_batched(form, options):
    spy = Spy(lambda x: norm.logpdf(jnp.array([2.0, 1.0]), x))
    model = {"logprior": normal_prior, "loglikelihood": spy}
    if form == "path":
        model = {"path": lambda x, t: normal_prior(x) + t * spy(x).sum()}
    kernel = pa.smc(**model, **options, target_ess=0.5, batch_size=16)
    sample(kernel, normals(100), start=jnp.zeros(2) if form == "vector" else 0.0)
    assert max(batch.size for batch in spy.batches) == 16


def test_exact_custom_move(precision):
    kernel = pa.smc(normal_prior, observe_two, move=pa.custom_move(exact_g_draw), num_mcmc_steps=1)
    results = replicate(kernel, normals(1024), linear(4))
    assert_evidence(results, G_LOG_Z)
    assert_estimates(means(results, lambda x: (x - 1) ** 2), 0.5, 0.006)


def test_spent_step_cap_never_looks_like_success():
    kernel = pa.smc(normal_prior, observe_two, move=HMC, target_ess=0.95)
    with pytest.raises(pa.InferenceError, match="num_steps") as caught:
        sample(kernel, normals(4096), cap=2)
    traced = jax.jit(lambda: sample(kernel, normals(4096), cap=2))()
    for result in (caught.value.result, traced, sample(kernel, normals(4096), cap=2, throw=False)):
        assert result.status == pa.Status.STEP_CAP
        assert np.isnan(result.log_evidence)
        assert 0 < result.state.temperature < 1

    resumed = pa.run(jax.random.key(1), kernel, traced.state, traced.params, 100)
    assert abs(resumed.log_evidence - G_LOG_Z) < 0.05


def fails_above(x):
    return jnp.where(x > stats.norm.isf(0.02), jnp.nan, observe_two(x))


def test_nan_on_part_of_the_prior_shows_such_a_particle():
    with pytest.raises(pa.InferenceError, match="on_nan='reject'") as caught:
        sample(pa.smc(normal_prior, fails_above, move=STAY, target_ess=0.5), normals(1024))
    shown = float(str(caught.value).split("particle is ")[1].rstrip("."))
    assert np.isnan(fails_above(shown))


@pytest.mark.parametrize(
    ("sampler", "options", "schedule"),
    [(pa.smc, {"target_ess": 0.7}, None), (pa.ais, {}, linear(20)), (pa.smc, {}, [0.0, 0.5, 1.0])],
)
def test_nan_rejected_counts_as_zero_likelihood(sampler, options, schedule):
    kernel = sampler(normal_prior, fails_above, move=HMC, on_nan="reject", **options)
    results = replicate(kernel, normals(2048), schedule, params={"step_size": 0.5})
    kept = stats.norm.cdf(stats.norm.isf(0.02), 1, 0.5**0.5)
    assert_evidence(results, G_LOG_Z + np.log(kept))
    assert_estimates(results.state.nan_share, 0.02, 0.001)
    assert (results.state.num_nan_proposals > 0).all()
