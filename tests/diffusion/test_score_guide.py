"""`score_guide` against exact answers."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.stats import norm
from jax.tree_util import Partial

import probjax_ais as pa
from probjax_ais.diffusion.inner import Belief
from probjax_ais.diffusion.mixture import GaussianMixture
from tests.helpers import KEY, TOO_FEW, Spy, assert_estimates, assert_evidence, means
from tests.inference import hard_cases

pytestmark = pytest.mark.extended
VP = pa.VPNoiseSchedule()


def sample(log_target, key=KEY, *, shape=(2,), size=1024, schedule=VP, guide=(), **options):
    guide = pa.score_guide(log_target, schedule, shape, **{"num_inner": 8, **dict(guide)})
    sampler = pa.diffusion_smc(guide, schedule.times(20), **options)
    return pa.run(key, sampler, sampler.init(key, size), None, 20, throw=False)


def mixture(shares, centres, scales, x):
    return jax.nn.logsumexp(jnp.log(shares) + norm.logpdf(x, centres, scales).sum(axis=1))


def test_mode_weights_in_ten_dimensions():
    target = Partial(mixture, np.array([0.1, 0.9]), np.array([[-2.0], [2.0]]), 0.5)
    for seed in range(3):
        result = sample(target, jax.random.key(seed), shape=(10,), size=4096)
        assert abs(pa.expectation(result.state, lambda x: x[0] < 0) - 0.1) < 0.02
        assert abs(result.log_evidence) < 0.05


@pytest.mark.parametrize(("size", "parts"), [(10, hard_cases.APART), (2, hard_cases.NEEDLE)])
def test_narrow_modes_are_found(size, parts):
    for seed in range(3):
        result = sample(hard_cases.mixture(*parts), jax.random.key(seed), shape=(size,))
        assert abs(result.log_evidence) < 0.1


def triangle(x):
    """It rises linearly to a corner, with mass 1/6 and mean (1/2, 1/4)."""
    return jnp.where((x.min() > 0) & (x.sum() < 1), jnp.log(x[0]), -jnp.inf)


def test_one_inner_draw_from_a_poor_fit_is_unbiased_on_a_bounded_target(precision):
    guide = {"num_inner": 1, "num_components": 2, "num_warmup_rounds": 4, "scale": 0.5}
    one_run = partial(sample, triangle, size=32, guide=guide, schedule=pa.VENoiseSchedule())
    results = jax.jit(jax.vmap(one_run))(jax.random.split(KEY, 500))
    assert set(np.asarray(results.status)) <= {pa.Status.OK, pa.Status.ZERO_WEIGHTS, *TOO_FEW}
    results = results._replace(log_evidence=results.state.log_evidence)
    assert results.state.particles.dtype == results.log_evidence.dtype == precision
    assert_evidence(results, -np.log(6), max_stderr=0.03)
    integrals = np.exp(results.log_evidence)[:, None] * np.nan_to_num(means(results))
    assert_estimates(6 * integrals, [0.5, 0.25], max_stderr=0.02)


def ring(count):
    angles = 2 * np.pi * (np.arange(24) % count) / count
    return 6 * np.column_stack([np.cos(angles), np.sin(angles)])


def pmember(kind, centres, x):
    """One program for many targets."""
    normal = norm.logpdf(x).sum()
    return jax.lax.switch(
        kind,
        [
            lambda: mixture(1 / 24, centres, 0.05, x),
            lambda: norm.logpdf(x, np.array([300.0, 0.0]), np.array([20.0, 1e-5])).sum(),
            lambda: norm.logpdf(x[0]) + norm.logpdf(x[1], x[0], 1e-3),
            lambda: triangle(x) + np.log(6),
            lambda: jax.scipy.stats.t.logpdf(x, 3).sum(),
            lambda: -jnp.inf * jnp.ones(()),
            lambda: jnp.where(x[0] > 1, jnp.nan, normal),
            lambda: jnp.where(x[0] > 1, jnp.inf, normal),
            lambda: normal + 1e9,
        ],
    )


class TestOneProgram:
    @pytest.mark.parametrize("kind", range(5), ids=["ring", "scales", "ridge", "bounded", "tails"])
    def test_normalised_targets(self, kind):
        keys = jax.random.split(KEY, 8)
        log_evidences = [sample(Partial(pmember, kind, ring(8)), key).log_evidence for key in keys]
        assert_estimates(np.exp(log_evidences), 1.0, max_stderr=0.02)

    @pytest.mark.parametrize(
        ("kind", "status"),
        [
            (0, "TOO_MANY_MODES"),
            (5, "ZERO_WEIGHTS"),
            (6, "INVALID_DENSITY"),
            (7, "INVALID_DENSITY"),
            (8, "PRECISION_LOST"),
        ],
    )
    def test_failures(self, kind, status):
        result = sample(Partial(pmember, kind, ring(24)))
        assert result.status == pa.Status[status] and not np.isfinite(result.log_evidence)
        assert status != "INVALID_DENSITY" or result.state.bookkeeping.offender[0] > 1


def test_batches_of_scalars_and_nan_as_zero():
    spy = Spy(lambda x: jnp.log(x) - x)
    guide = {"num_components": 2, "num_warmup_rounds": 10}
    result = sample(spy, shape=(), size=500, guide=guide, batch_size=300, on_nan="reject")
    assert max(batch.size for batch in spy.batches) == 300
    for_search = len(spy.points) - (500 * 20 * 8 + 10 * 2 * 128 + 6 * 4 * 128)
    assert 200 * 512 < for_search < 260 * 512
    assert abs(result.log_evidence) < 0.05
    assert abs(pa.expectation(result.state, lambda x: x) - 2) < 0.3


def test_a_belief_has_the_moments_of_its_draws():
    rng = np.random.default_rng(0)
    parts = np.log([0.2, 0.5, 0.3]), rng.normal(size=(2, 3)), rng.uniform(0.2, 1, (2, 3))
    noisy = jnp.asarray(rng.normal(size=(2, 4)))
    belief = Belief.of(GaussianMixture(*map(jnp.asarray, parts)), noisy, jnp.ones((2, 1)))
    uniforms, normals = rng.uniform(size=(40_000, 4)), rng.normal(size=(40_000, 2, 4))
    draws = jax.vmap(belief.draw, (0, 0, None), 1)(
        uniforms, normals, jnp.cumsum(belief.shares, axis=0)
    )
    np.testing.assert_allclose(belief.moments(), [draws.mean(1), draws.var(1)], atol=0.02)


@pytest.mark.parametrize(
    "options", [{"num_inner": 0}, {"scale": 0.0}, {"location": np.zeros(3)}, {"location": np.nan}]
)
def test_bad_arguments_are_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        pa.score_guide(jnp.sum, VP, (2,), **options)
