"""Schedules, bidirectional bounds, terminal chains and the tail diagnostic."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.stats import norm
from jax.tree_util import Partial
from scipy import stats

import probjax_ais as pa
from tests.helpers import KEY, STAY, assert_estimates, linear, normal_prior


def exponential_prior(x):
    return jnp.where(x >= 0, -x, -jnp.inf)


def redraw(key, x, target):
    """An exact draw, when the prior is Exp(1) and the log-likelihood is linear."""
    slope = target.loglikelihood(jnp.ones_like(x))
    return jax.random.exponential(key, dtype=x.dtype) / (1 - target.temperature * slope)


def decay(rate):
    """Z is 1 / (1 + rate), and the length of the path is log(1 + rate)."""
    return pa.ais(
        exponential_prior, Partial(lambda r, x: -r * x, rate), move=pa.custom_move(redraw)
    )


@pytest.mark.parametrize(("rate", "num_steps"), [(1e9, 100), (3.0, 5), (0.01, 2000)])
def test_schedule_is_the_known_optimum(rate, num_steps):
    found = pa.optimize_schedule(
        KEY, decay(rate), jax.random.exponential, None, num_steps, num_particles=1024
    )
    progress = np.log1p(rate * np.asarray(found.temperatures, float)) / np.log1p(rate)
    np.testing.assert_allclose(progress, linear(num_steps), atol=0.04)
    assert found.temperatures[-1] == 1 and np.all(np.diff(progress) > 0)
    assert 0.65 < found.length / np.log1p(rate) < 1.2


def test_one_schedule_pools_many_problems_and_survives_one_without_weight():
    def optimize(rates):
        draw = lambda key, rate: jax.random.exponential(key)
        return pa.optimize_schedule(KEY, decay, draw, None, 200, problems=jnp.array(rates))

    with jax.enable_x64():
        found = jax.device_get(optimize([10.0, 1000.0, np.inf]))
        with pytest.raises(pa.InferenceError, match="INVALID_DENSITY"):
            optimize([10.0, np.nan, 1.0])
        with pytest.raises(pa.InferenceError, match="ZERO_WEIGHTS"):
            optimize([np.inf] * 3)
    grid = np.geomspace(1e-8, 1, 10_000)
    speeds = np.sqrt(np.mean([(rate / (1 + rate * grid)) ** 2 for rate in (10, 1000)], axis=0))
    lengths = np.cumsum(speeds * np.gradient(grid))
    progress = np.interp(found.temperatures, grid, lengths / lengths[-1])
    np.testing.assert_allclose(progress, linear(200), atol=0.02)


def test_bounds_have_their_closed_forms_and_close_as_the_schedule_grows():
    rate, gaps = 20.0, []
    first, second = jax.random.exponential(jax.random.key(1), (2, 8192))
    for num_steps in (4, 64):
        rates = (1 + rate) ** np.linspace(0, 1, num_steps + 1)
        bounds = pa.bidirectional_bounds(
            KEY, decay(rate), first, second / (1 + rate), None, (rates[1:] - 1) / rate
        )
        lower, upper = (-np.sum(np.diff(rates) / ends) for ends in (rates[:-1], rates[1:]))
        assert abs(bounds.lower - lower) < 4 * bounds.lower_stderr < 0.12
        assert abs(bounds.upper - upper) < 4 * bounds.upper_stderr < 0.12
        assert bounds.lower < -np.log(1 + rate) < bounds.upper
        gaps.append(bounds.upper - bounds.lower)
    assert gaps[1] < gaps[0] / 12


def test_bounds_from_one_draw_hold_where_the_likelihood_has_zeros():
    kernel = pa.ais(normal_prior, lambda x: jnp.where(x > 0, 0.0, -jnp.inf), move=pa.random_walk())
    draws = jax.random.normal(jax.random.key(1), (256,))
    params = kernel.init_params(kernel.init(KEY, draws))
    rows = jax.tree.map(lambda x: jnp.stack([x, x]), params)
    bounds = pa.bidirectional_bounds(KEY, kernel, draws, 0.5, None, [0.5, 1], params_schedule=rows)
    assert bounds.lower == -np.inf and abs(bounds.upper) < 1e-5
    with pytest.raises(pa.InferenceError, match="OUTSIDE_SUPPORT"):
        pa.bidirectional_bounds(KEY, kernel, draws, -0.5, None, [0.5, 1], params_schedule=rows)


@pytest.mark.parametrize("move", [pa.random_walk(), STAY], ids=["mixing", "frozen"])
def test_terminal_chains_count_each_run_once(move):
    kernel = pa.ais(exponential_prior, lambda x: jnp.where(x < 3, -x, -jnp.inf), move=move)

    def solve(key):
        keys = jax.random.split(key, 3)
        state = kernel.init(key, jax.random.exponential(keys[0], (256,)))
        params = kernel.init_params(state, **({} if move is STAY else {"step_size": 1.0}))
        state, _ = kernel.step(keys[1], state, params, 1.0)
        fn = lambda x: {"x": x, "nan outside": jnp.sqrt(3 - x) > 0}
        return pa.terminal_chains(keys[2], kernel, state, params, 60, fn)[:2]

    mean, stderr = jax.jit(jax.vmap(solve))(jax.random.split(KEY, 200))
    assert_estimates(mean["x"], stats.truncexpon.mean(6, scale=0.5), 0.003)
    assert 0.85 < mean["x"].std() / stderr["x"].mean() < 1.15
    assert (stderr["x"].mean() < 0.015) == (move is not STAY)
    np.testing.assert_allclose(mean["nan outside"], 1, rtol=1e-5)


def test_ais_gives_the_likelihoods_of_a_latent_model_with_weights_as_data():
    traces = []

    def loglikelihood(weights, point, z):
        traces.append(None)
        return norm.logpdf(point, weights @ z, 0.5).sum()

    @jax.jit
    def estimate(weights, points):
        def solve(key, point):
            kernel = pa.ais(normal_prior, Partial(loglikelihood, weights, point), move=pa.hmc(2))
            draw_key, key = jax.random.split(key)
            state = kernel.init(key, jax.random.normal(draw_key, (256, 2)))
            params = kernel.init_params(state, step_size=0.2)
            return pa.run(key, kernel, state, params, 100, args=(linear(100) ** 3,))[-2:]

        return jax.vmap(solve)(jax.random.split(KEY, len(points)), points)

    rng, counts = np.random.default_rng(0), []
    for _ in range(2):
        weights = rng.normal(size=(4, 2))
        law = stats.multivariate_normal(cov=weights @ weights.T + np.eye(4) / 4)
        points = law.rvs(24, rng)
        estimates, stderrs = estimate(weights, points)
        assert_estimates(np.exp(estimates - law.logpdf(points)), 1.0, 0.02)
        assert np.all(np.abs(estimates - law.logpdf(points)) < 5 * stderrs)
        counts.append(len(traces))
    assert counts[0] == counts[1]


def test_pareto_shape_is_recovered(precision):
    exponentials = np.random.default_rng(0).exponential(size=(30, 4000))
    diagnose = jax.vmap(pa.tail_diagnostics)
    for shape in (0.25, 0.8, 3.0):
        report = diagnose(shape * exponentials + 300)
        assert_estimates(report.pareto_k, shape, 0.03 * (1 + shape))
        assert abs(report.is_reliable.mean() - (shape < 0.5)) < 0.1
    odd = np.zeros((30, 4000))
    odd[1], odd[2, 1:], odd[3, 0], odd[4, ::2] = -np.inf, -np.inf, 20, -np.inf
    assert diagnose(odd).is_reliable[:5].tolist() == [True, False, False, False, True]


def test_bad_arguments_are_named():
    kernel, draws = decay(1.0), jnp.ones(8)
    resampler = pa.smc(exponential_prior, lambda x: -x, move=STAY)
    state = kernel.init(KEY, draws)
    resampled = state._replace(bookkeeping=state.bookkeeping._replace(has_resampled=True))
    calls = {
        "smc, which resamples": lambda: pa.terminal_chains(KEY, resampler, state, None, 1, abs),
        "has been resampled": lambda: pa.terminal_chains(KEY, kernel, resampled, None, 1, abs),
        "kernel must come from ais": lambda: pa.optimize_schedule(KEY, decay, abs, None, 8),
        "With problems, kernel": lambda: pa.optimize_schedule(
            KEY, kernel, abs, None, 8, problems=draws
        ),
        "shaped like prior_draws": lambda: pa.bidirectional_bounds(
            KEY, kernel, draws, draws[:3], None, [1]
        ),
        "schedule must have shape": lambda: pa.bidirectional_bounds(
            KEY, kernel, draws, draws, None, 1
        ),
        "at least 25": lambda: pa.tail_diagnostics(draws),
    }
    for message, call in calls.items():
        with pytest.raises((TypeError, ValueError), match=message):
            call()
