"""Reaching the posterior by optimisation, against exact answers."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.stats import norm, poisson
from scipy import special, stats

import probjax_ais as pa
from probjax_ais._jax.arrays import on_host
from probjax_ais.inference import problem
from probjax_ais.population.noise import Noise
from probjax_ais.references.autoregression import Autoregression
from probjax_ais.references.student import Gaussian, log_t_constant
from tests.helpers import assert_identical, interrupted
from tests.inference import hard_cases
from tests.inference.hard_cases import standard

KEY = jax.random.key(0)


def effects(design):
    """y = design @ (scale * z) + noise, with both log scales unknown. The evidence is a 2-d sum."""
    rng, (rows, size) = np.random.default_rng(0), design.shape
    y = design @ rng.normal(0, 0.7, size) + rng.normal(0, 0.5, rows)
    values, vectors = np.linalg.eigh(design @ design.T)
    a, b = np.meshgrid(np.linspace(-3, 2, 151), np.linspace(-1.5, 0, 151))
    variances = np.exp(2 * a[..., None]) * np.abs(values) + np.exp(2 * b[..., None])
    logs = stats.norm.logpdf(vectors.T @ y, 0, variances**0.5).sum(-1) + stats.norm.logpdf(
        [a, b]
    ).sum(0)
    loglikelihood = lambda x: norm.logpdf(y, jnp.dot(design, jnp.exp(x[0]) * x[2:]), jnp.exp(x[1]))
    exact = special.logsumexp(logs) + np.log(5 / 150 * 1.5 / 150)
    return standard(size + 2, loglikelihood), exact, np.sum(special.softmax(logs) * a)


GROUPS = effects(np.repeat(np.eye(60), 3, axis=0))
WALK = effects(np.repeat(np.tri(50), 3, axis=0))


def assert_right(result, exact):
    assert abs(result.log_evidence - exact) < 4 * result.log_evidence_stderr + 1e-3


def conditional_of(result):
    return result.plan.posterior.route.source.fitted.conditional


@pytest.fixture(scope="module")
def fitted():
    return pa.infer(KEY, *GROUPS[0])


@pytest.mark.parametrize(
    ("case", "blocks"),
    [(GROUPS, (60, 1)), pytest.param(WALK, (1, 50), marks=pytest.mark.extended)],
    ids=["groups", "walk"],
)
def test_a_hierarchy_takes_few_runs(case, blocks, precision):
    model, exact, mean = case
    result = pa.infer(KEY, *model)
    assert_right(result, exact)
    assert abs(result.particles[:, 0].mean() - mean) < 0.2 * result.particles[:, 0].std()
    assert conditional_of(result).root.shape[:2] == blocks and result.plan.num_runs < 5000


def test_the_skews_of_many_groups_do_not_add_up():
    rng, grid = np.random.default_rng(0), np.linspace(-6, 6, 121)
    y, scales = rng.poisson(3 * np.exp(rng.normal(0, 0.7, 300))), np.linspace(-1.2, 0.4, 81)
    terms = stats.poisson.pmf(y[:, None, None], 3 * np.exp(np.exp(scales)[:, None] * grid))
    logs = np.log(terms @ stats.norm.pdf(grid) * 0.1).sum(axis=0) + stats.norm.logpdf(scales)
    model = standard(301, lambda x: poisson.logpmf(y, 3 * jnp.exp(jnp.exp(x[0]) * x[1:])))
    for seed in range(8):  # The scale's width at the first peak varies widely.
        result = pa.infer(jax.random.key(seed), *model)
        assert_right(result, special.logsumexp(logs) + np.log(0.02))
        assert result.plan.num_steps == 0 and result.plan.num_runs < 5000


def test_the_conditional_reference_has_the_gradient_and_the_draws_of_its_density(fitted):
    reference = conditional_of(fitted)
    reference = reference._replace(
        skews=np.linspace(-0.6, 0.6, 60, dtype=np.float32).reshape(60, 1, 1)
    )
    with on_host():
        draws = jax.device_get(reference).draw(Noise.of(np.uint32([1, 2]), 20_000), 62)
    values, scores = jax.jit(lambda x: reference.evaluate(x))(draws)
    slopes = jax.jit(jax.grad(lambda x: reference._replace(marginal=None).evaluate(x)[0].sum()))
    near = draws[:, np.argsort(-values)[:50]]
    np.testing.assert_allclose(
        reference._replace(marginal=None).evaluate(near)[1], slopes(near), 2e-3, 2e-2
    )
    # By Stein's identity, these have a mean of zero.
    terms = np.asarray(scores * (draws - draws.mean(axis=1, keepdims=True)) + 1)
    assert np.max(np.abs(terms.mean(axis=1)) / stats.sem(terms, axis=1)) < 4.5


@pytest.mark.extended
def test_its_plan_is_saved_and_replayed(fitted, tmp_path):
    pa.save(tmp_path / "result", fitted)
    assert_right(
        pa.infer(jax.random.key(1), *GROUPS[0], plan=pa.load(tmp_path / "result").plan), GROUPS[1]
    )


@pytest.mark.extended
def test_its_plan_is_replayed_under_jit(fitted):
    assert_right(jax.jit(lambda key: pa.infer(key, *GROUPS[0], plan=fitted.plan))(KEY), GROUPS[1])


@pytest.mark.extended
def test_a_checkpoint_resumes_after_the_ascent(fitted, tmp_path, monkeypatch):
    monkeypatch.setattr("probjax_ais.core.pacing._MAX_GROWTH", 1e-9)
    call = lambda **options: pa.infer(KEY, *GROUPS[0], checkpoint=tmp_path, **options)
    interrupted(call, 6)
    assert_identical(call(), fitted)


def wells(size):
    """Each coordinate has two modes, so the climbs all end at different peaks."""
    one = lambda x: jnp.logaddexp(
        np.log(0.8) + norm.logpdf(x, 1, 0.2), np.log(0.2) + norm.logpdf(x, -1, 0.2)
    )
    return standard(size, lambda x: one(x) - norm.logpdf(x))


MISLEADING = {
    "a slab round the peak": hard_cases.posterior(10, (0.9, 0, 0.2), (0.1, 0, 0.02)),
    "a slab beside the peak": hard_cases.posterior(4, (0.5, 0.5, 0.1), (0.5, 0.55, 0.015)),
    "two modes": hard_cases.posterior(10, *hard_cases.APART),
    "many modes": wells(12),
}


@pytest.mark.parametrize("name", MISLEADING)
def test_the_best_peak_is_not_taken_for_the_whole(name, monkeypatch):
    monkeypatch.setattr(problem, "CHEAP_OPERATIONS", 0)
    assert_right(pa.infer(KEY, *MISLEADING[name]), 0)


def test_an_ascent_keeps_to_the_budget():
    result = pa.infer(KEY, *WALK[0], max_evaluations=8000, throw=False)
    assert result.num_evaluations <= 8000


def skewed_pairs(count):
    """Correlated pairs of log rates, each with a Poisson count. The evidence is a 2-d sum."""
    y, root = np.array([0, 1]), np.array([[1.0, 0], [0.6, 0.8]])
    z = np.stack(np.meshgrid(*[np.linspace(-7, 7, 281)] * 2), axis=-1)
    logs = stats.norm.logpdf(z).sum(-1) + stats.poisson.logpmf(y, np.exp(z @ root.T - 1)).sum(-1)
    model = (
        lambda x: norm.logpdf(x @ np.linalg.inv(root).T).sum(),
        lambda x: poisson.logpmf(y, jnp.exp(x - 1)).sum(),
        lambda key: jax.random.normal(key, (count, 2)) @ root.T,
    )
    mean = np.tensordot(special.softmax(logs), z @ root.T, 2)
    return model, count * (special.logsumexp(logs) + 2 * np.log(0.05)), mean


def test_many_skewed_coordinates_need_no_annealing(tmp_path):
    model, exact, mean = skewed_pairs(100)
    result = pa.infer(KEY, *model)
    assert_right(result, exact)
    assert result.plan.num_steps == 0 and isinstance(conditional_of(result), Autoregression)
    np.testing.assert_allclose(result.particles.mean(axis=(0, 1)), mean, atol=0.03)
    pa.save(tmp_path, result)
    assert_right(pa.infer(jax.random.key(1), *model, plan=pa.load(tmp_path).plan), exact)


def test_an_autoregression_has_the_density_of_its_draws_and_its_gradient():
    rng = np.random.default_rng(0)
    root = np.tril(rng.normal(size=(3, 3)), -1) + np.eye(3)
    frame = Gaussian(rng.normal(size=3), root, np.linalg.inv(root), 0.0)
    law = Autoregression(frame, 0.1 * rng.normal(size=(3, 3, 3, 1)), log_t_constant(24, 3))
    law = jax.tree.map(jnp.float32, law)
    columns = jax.jit(lambda: law.draw(Noise.of(KEY, 100_000), 3))()
    values, scores = jax.jit(law.evaluate)(columns)
    ratios = np.exp(frame.scaled(np.log(0.7)).logdensities(columns) - values)
    assert ratios.mean() == pytest.approx(1, abs=4 * float(ratios.std()) / len(ratios) ** 0.5)
    slopes = jax.jit(jax.grad(lambda x: law.evaluate(x)[0].sum()))(columns[:, :100])
    np.testing.assert_allclose(scores[:, :100], slopes, atol=1e-4, rtol=1e-4)
