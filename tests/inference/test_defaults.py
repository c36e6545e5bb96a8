"""`infer` and `update` on defaults, against rounding, hidden modes, edges and funnels."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.stats import norm
from scipy import stats

import probjax_ais as pa
from tests.helpers import KEY, normal_prior, normals, sample
from tests.inference import hard_cases
from tests.inference.hard_cases import FINE_IN_FLOAT32, NEED_FLOAT64, box, standard

SLOW = (
    "egg box",
    "dates narrowed by JAX",
    "underflow",
    "a centred hierarchy",
    "a vague gamma prior",
    "a pole at 1",
)


def cases(table):
    return [pytest.param(x, marks=[pytest.mark.extended] * (x in SLOW)) for x in table]


def assert_right(result, exact):
    assert result.status == pa.Status.OK
    # The exact values have four decimals.
    assert abs(result.log_evidence - exact) < 4 * result.log_evidence_stderr + 1e-4 < 0.21


@pytest.mark.parametrize("name", cases(FINE_IN_FLOAT32))
def test_hard_cases_that_stay_in_float32(name):
    model, exact = FINE_IN_FLOAT32[name]
    result = pa.infer(KEY, *model)
    assert_right(result, exact)
    assert result.log_evidence.dtype == np.float32 and "float64" not in result.summary()


@pytest.mark.parametrize("name", cases(NEED_FLOAT64))
def test_hard_cases_that_go_on_in_float64(name):
    model, exact = NEED_FLOAT64[name]
    result = pa.infer(KEY, *model)
    assert_right(result, exact)
    assert result.particles.dtype == np.float64 and "float64" in result.summary()
    assert jnp.zeros(()).dtype == np.float32


def test_a_result_in_float64_keeps_its_digits_wherever_it_goes(tmp_path):
    (logprior, loglikelihood, sample_prior), _ = NEED_FLOAT64["a sharp date"]
    model = logprior, loglikelihood, sample_prior
    result = pa.infer(KEY, *model, checkpoint=tmp_path / "run")
    assert pa.infer(KEY, *model, checkpoint=tmp_path / "run").log_evidence == result.log_evidence
    pa.save(tmp_path / "result", result)
    loaded = pa.load(tmp_path / "result")
    np.testing.assert_array_equal(loaded.particles, result.particles)
    assert 0.8e-3 < loaded.particles.std() < 1.2e-3
    assert_right(pa.infer(jax.random.key(1), *model, plan=loaded.plan), 0)
    twice = pa.update(KEY, loaded, logprior, loglikelihood, lambda t: 2 * loglikelihood(t))
    assert_right(twice, stats.norm.logpdf(0, 0, 0.001 * 2**0.5))
    assert pa.interop.to_arviz(loaded).posterior.to_dataset().to_dataarray().std() < 1.2e-3


def test_a_model_that_insists_on_float32_gets_a_status():
    def loglikelihood(x):
        add = lambda total, term: (total + term, None)
        return jax.lax.scan(add, jnp.float32(1e8), norm.logpdf(2.0, x))[0]

    with pytest.raises(pa.InferenceError, match="PRECISION_LOST"):
        pa.infer(KEY, *standard(1, loglikelihood))


def test_run_reports_rounding_that_is_far_below_a_nat_of_the_total(precision):
    kernel = pa.smc(*NEED_FLOAT64["large counts"][0][:2], move=pa.random_walk(), target_ess=0.5)
    result = sample(kernel, normals(256, 1), throw=False)
    assert pa.Status(int(result.status)).name == (
        "OK" if precision == "float64" else "PRECISION_LOST"
    )


def test_the_search_finds_a_mode_at_its_reach_and_says_what_that_is():
    # The needle outweighs the rest on 5e-5 of the prior.
    model = hard_cases.posterior(2, (0.5, 0, 1), (0.5, 1, 0.0035))
    results = [pa.infer(key, *model) for key in jax.random.split(KEY, 10)]
    assert sum(abs(result.log_evidence) < 0.1 for result in results) >= 9
    assert results[0].search_reach < 5e-5 and "3e-05 of the prior" in results[0].summary()


def test_update_finds_a_narrow_new_mode():
    old = lambda x: norm.logpdf(x, 1, 0.3).sum()
    new = lambda x: jnp.logaddexp(old(x), norm.logpdf(x, -1, 0.01).sum())
    result = pa.update(KEY, pa.infer(KEY, *standard(2, old)), normal_prior, old, new)
    assert_right(result, -2.1465)
    assert abs(np.mean(result.particles[:, 0] < -0.9) - 0.5) < 0.07
    np.testing.assert_allclose(result.loglikelihoods, jax.vmap(new)(result.particles), atol=1e-3)


def test_only_walls_that_hold_whatever_the_other_coordinates_become_bounds():
    def logprior(x):
        is_inside = (x[0] > 0) & (x[0] < x[1]) & (x[1] <= 3) & (x[2] > 1)
        return jnp.where(is_inside, -1.5 * jnp.log(x[2]) - x[3] ** 2 / 2, -jnp.inf)

    def sample_prior(key):
        u = jax.random.uniform(key, (4,))
        return jnp.hstack([3 * jnp.sort(u[:2]), (1 - u[2]) ** -2.0, norm.ppf(u[3])])

    result = pa.infer(KEY, logprior, lambda x: norm.logpdf(2.0, x[3], 0.1), sample_prior)
    assert_right(result, stats.norm.logpdf(2, 0, 1.01**0.5))
    expected = [[0, -np.inf, 1, -np.inf], [np.inf, 3, np.inf, np.inf]]
    np.testing.assert_allclose(result.plan.bounds, expected, atol=1e-6)


def test_a_rare_part_of_the_prior_beyond_a_wall_is_not_cut_off():
    def logprior(x):
        is_rare = (x > 3) & (x < 6)
        return jnp.log(((x > 0) & (x < 1)) * (1 - 1e-4) + is_rare * 1e-4 / 3)

    def sample_prior(key):
        u = jax.random.uniform(key, (2,))
        return jnp.where(u[0] < 1e-4, 3 + 3 * u[1], u[1])

    bounds = pa.infer(KEY, logprior, lambda x: -x, sample_prior, throw=False).plan.bounds
    assert abs(bounds[0, 0]) < 1e-30 and bounds[1, 0] >= 6


@pytest.mark.parametrize("level", [-1e6, -1e10])
def test_a_penalty_is_told_from_a_constant(level):
    slab = box(0, 1, 1, lambda x: jnp.where(jnp.abs(x[0] - 0.5) < 2e-4, 0.0, level))
    assert_right(pa.infer(KEY, *slab), np.log(4e-4))
    assert_right(pa.infer(KEY, *box(0, 1, 1, lambda x: level + x[0])), level + np.log(np.e - 1))


def test_no_budget_ends_in_a_round_of_no_runs():
    model, _ = FINE_IN_FLOAT32["egg box"]
    for budget in (3e5, 4.3e5, 6e5):
        result = pa.infer(KEY, *model, max_evaluations=budget, throw=False)
        assert result.plan.num_runs > 0 and result.num_evaluations <= budget


def test_the_bound_of_a_scale_is_found_though_the_density_overflows_before_it():
    def logprior(x):
        return jnp.where(x[0] > 0, norm.logpdf(x[0]) + norm.logpdf(x[1], 0, 1e3 * x[0]), -jnp.inf)

    def sample_prior(key):
        z = jax.random.normal(key, (2,))
        return jnp.abs(z[0]) * jnp.stack([1.0, 1e3 * z[1]])

    for key in jax.random.split(KEY, 5):
        result = pa.infer(key, logprior, lambda x: -x[0], sample_prior)
        assert abs(result.plan.bounds[0, 0]) < 1e-30
