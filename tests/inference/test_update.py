"""`update` on models with exact answers, and with another model than was fitted."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.stats import norm
from jax.tree_util import Partial

import probjax_ais as pa
from tests.helpers import KEY, assert_estimates, normal_prior, normals


def observe(y, x):
    return norm.logpdf(y, x, 0.5).sum()


def box(high):
    return lambda x: jnp.where((x > 0) & (x < high), 0.0, -jnp.inf)


def test_another_prior_is_refused():
    old, new = Partial(observe, 1.0), Partial(observe, 1.5)
    result = pa.infer(KEY, normal_prior, old, jax.random.normal)
    assert pa.update(KEY, result, normal_prior, old, new).status == pa.Status.OK
    for logprior in (lambda x: norm.logpdf(x, 0, 1.05), lambda x: norm.logpdf(x, 0.05)):
        with pytest.raises(pa.InferenceError, match="OTHER_PRIOR"):
            pa.update(KEY, result, logprior, old, new)
    # A result of format 1 has only its draws to go by.
    traits = result.traits._replace(prior_logdensities=None)
    with pytest.raises(pa.InferenceError, match="OTHER_PRIOR"):
        shifted = lambda x: norm.logpdf(x, 2.0)
        pa.update(KEY, dataclasses.replace(result, traits=traits), shifted, old, new)


def test_a_prior_that_differs_only_where_no_draw_lies_is_refused():
    old, new = Partial(observe, 1.0), Partial(observe, 1.5)
    result = pa.infer(KEY, box(1), old, jax.random.uniform)
    assert pa.update(KEY, result, box(1), old, new).status == pa.Status.OK
    assert pa.update(KEY, result, box(3), old, new, throw=False).status == pa.Status.OTHER_PRIOR


@pytest.mark.extended
def test_a_dense_metric_does_not_bias_the_evidence():
    old, new = (Partial(observe, np.full(20, y, "f4")) for y in (0.0, 0.4))
    result = pa.infer(KEY, normal_prior, old, normals(20), num_draws=400)
    keys = jax.random.split(KEY, 8)
    gains = [pa.update(key, result, normal_prior, old, new).log_evidence for key in keys]
    assert_estimates(np.array(gains) - result.log_evidence, -20 * 0.4**2 / 2.5, 0.03)


@pytest.mark.extended
def test_it_works_under_jit_where_the_gradient_is_nan():
    def spoiled(y, x):
        return observe(y, x) + jnp.where(x > 100, jnp.sqrt(x - 100), 0)

    old = Partial(spoiled, 1.0)
    result = pa.infer(KEY, normal_prior, old, jax.random.normal)
    change = lambda result, y: pa.update(KEY, result, normal_prior, old, Partial(spoiled, y))
    moved = jax.jit(change)(result, 2.0)
    error = moved.log_evidence - norm.logpdf(2.0, 0, 1.25**0.5)
    assert abs(error) < 4 * moved.log_evidence_stderr < 0.4
