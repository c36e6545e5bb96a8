"""`map_problems` on a few data sets, which it solves one by one."""

from functools import partial

import jax
import numpy as np
import pytest
from jax.scipy.stats import norm

import probjax_ais as pa
from tests.helpers import KEY, assert_identical, compilations, interrupted


def reading(data, x):
    y, scale = data.values()  # In the order that they were written.
    return norm.logpdf(y, x, scale)


def test_each_data_set_gets_its_answer_or_its_status_and_a_checkpoint_resumes(tmp_path):
    data = {"y": np.array([0.5, np.nan, -2.0, 1.0]), "scale": np.array([1.0, 1.0, 0.5, 0.01])}
    solve = partial(pa.map_problems, KEY, norm.logpdf, reading, jax.random.normal, data)
    results = solve()
    is_sound = np.isfinite(data["y"])
    np.testing.assert_array_equal(results.status, ~is_sound * pa.Status.INVALID_DENSITY)
    errors = results.log_evidence - norm.logpdf(data["y"], 0, np.hypot(1, data["scale"]))
    assert np.all((abs(errors) < 4 * results.log_evidence_stderr)[is_sound])
    interrupted(solve, 1, checkpoint=tmp_path)
    assert_identical(solve(checkpoint=tmp_path), results)


def test_one_data_set_that_needs_float64_takes_all_there():
    counts = np.array([3.0, 1e7])
    loglikelihood = lambda count, x: jax.scipy.stats.poisson.logpmf(count, count * jax.numpy.exp(x))
    results = pa.map_problems(KEY, norm.logpdf, loglikelihood, jax.random.normal, counts)
    assert results.particles.dtype == np.float64 and not results.status.any()
    assert abs(results.log_evidence[1] - norm.logpdf(0.0) + np.log(1e7)) < 0.01


def test_a_model_that_insists_on_float32_keeps_its_statuses():
    def loglikelihood(offset, x):
        add = lambda total, term: (total + term, None)
        return jax.lax.scan(add, offset.astype("float32"), norm.logpdf(2.0, x[None]))[0]

    offsets = np.array([0.0, 1e8])
    results = pa.map_problems(KEY, norm.logpdf, loglikelihood, jax.random.normal, offsets)
    assert results.status.tolist() == [pa.Status.OK, pa.Status.PRECISION_LOST]


@pytest.mark.extended
def test_a_vmap_of_infer_compiles_once_and_refuses_a_derivative():
    def fit(y):
        return pa.infer(
            KEY, norm.logpdf, lambda x: norm.logpdf(y, x), jax.random.normal
        ).log_evidence

    data = np.array([0.0, 2.0], "f4")
    np.testing.assert_allclose(jax.vmap(fit)(data), norm.logpdf(data, 0, 2**0.5), atol=0.15)
    with compilations() as names:
        jax.vmap(fit)(data + 1)
    assert names == []
    with pytest.raises(TypeError, match="evidence_gradient"):
        jax.grad(fit)(1.0)
