"""`infer` with supports, batches, users' moves and references, and bad arguments."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.stats import norm
from jax.tree_util import Partial
from scipy import special, stats

import probjax_ais as pa
from probjax_ais.population.batching import cost_of, safe_batch_size
from probjax_ais.population.weight_moments import WeightMoments
from tests.helpers import G_LOG_Z, KEY, assert_estimates, normal_prior, normals, observe_two, walk

pytestmark = pytest.mark.extended

SUPPORT = {
    "rate": pa.support.positive(),
    "shares": [pa.support.interval(0, 1), pa.support.log_scaled(1, 100)],
    "phase": pa.support.periodic(),
}


def bounded_prior(x):
    """It checks no bound, so it is right only if no point outside is ever proposed."""
    return -x["rate"] - jnp.log(x["shares"][1]) + normal_prior(x["nothing"])


def draw_bounded(key):
    u = jax.random.uniform(key, (4,), jnp.float32)
    return {
        "rate": -jnp.log1p(-u[0]),
        "shares": [u[1].astype(float), 100.0 ** u[2].astype(float)],
        "phase": 2 * np.pi * u[3].astype(float),
        "nothing": jnp.zeros((0, 2)),
    }


def bounded_likelihood(strength, x):
    share, scale = x["shares"]
    terms = -x["rate"], jnp.log(share), jnp.cos(x["phase"]) - 1, -jnp.log(scale)
    return strength * jnp.array(terms)


def test_declared_supports_in_float64_under_jit_and_vmap():
    def fit(key, strength):
        likelihood = Partial(bounded_likelihood, strength)
        return pa.infer(
            key, bounded_prior, likelihood, draw_bounded, support=SUPPORT, num_particles=128
        )

    strengths = np.repeat([0.5, 200.0], 12)
    with jax.enable_x64():
        results = jax.device_get(jax.jit(jax.vmap(fit))(jax.random.split(KEY, 24), strengths))
    exact = special.i0e(strengths) * (1 - 100**-strengths) / (strengths * np.log(100))
    errors = results.log_evidence - np.log(exact / (1 + strengths) ** 2)
    assert_estimates(errors / results.log_evidence_stderr, 0.0, 0.3)
    assert list(results.plan.origin) == [pa.Origin.PRIOR] * 12 + [pa.Origin.FITTED] * 12

    draws = results.particles
    assert (draws["rate"].dtype, draws["phase"].dtype) == (np.float32, np.float64)
    assert draws["nothing"].shape == (24, 1000, 0, 2)
    assert_estimates(draws["rate"].mean(axis=1) * (1 + strengths), 1.0, 0.02)
    assert draws["phase"].min() >= 0 and draws["phase"].max() <= 2 * np.pi
    assert_estimates((draws["phase"] < np.pi).mean(axis=1), 0.5, 0.01)


def test_likelihood_without_reverse_mode_is_batched_counted_and_kept_inside_the_prior():
    batches = []

    def on_host(x):
        batches.append(np.array(x))
        return -2000 * x

    def loglikelihood(x):
        return jax.pure_callback(on_host, x, x, vmap_method="broadcast_all")

    model = lambda x: jnp.where(x > 0, -x, -jnp.inf), loglikelihood, jax.random.exponential
    result = pa.infer(KEY, *model, batch_size=16)
    assert abs(result.log_evidence + np.log(2001)) < 4 * result.log_evidence_stderr < 0.2
    assert {batch.size for batch in batches} == {16}
    assert min(batch.min() for batch in batches) > 0
    assert 16 * len(batches) == result.num_evaluations


def test_users_move_anneals_from_the_prior_with_discrete_particles():
    def gibbs(key, spins, target):
        return jax.random.bernoulli(key, jax.nn.sigmoid(3 * target.temperature), spins.shape)

    def draw(key):
        return jax.random.bernoulli(key, 0.5, (30,))

    model = lambda spins: 0.0, lambda spins: 3.0 * spins.sum(), draw
    result = pa.infer(KEY, *model, move=pa.custom_move(gibbs))
    exact = 30 * np.log((1 + np.exp(3)) / 2)
    assert abs(result.log_evidence - exact) < 4 * result.log_evidence_stderr < 0.2
    assert result.plan.origin == pa.Origin.PRIOR and result.plan.num_steps > 0
    assert result.particles.dtype == bool
    assert abs(result.particles.mean() - special.expit(3)) < 0.01


def test_own_reference_finds_what_the_prior_never_reaches_with_blocks():
    def loglikelihood(floor, pair):
        x, y = pair
        spike = jnp.where(x > 6, norm.logpdf(x, 7.0, 0.01) - norm.logpdf(x), -jnp.inf)
        return jnp.logaddexp(floor, spike) + observe_two(y)

    def logdensity(pair):  # It lacks its constant.
        x, y = pair
        return jnp.logaddexp(norm.logpdf(x, 7.0, 0.012), norm.logpdf(x)) + norm.logpdf(y) + 5

    def draw(key):
        z = jax.random.normal(key, (3,))
        return jnp.where(z[0] > 0, 7 + 0.012 * z[1], z[1]), z[2]

    adaptor = pa.acceptance_rate_adaptor(0.4)
    own = pa.custom_move(walk, params={"step_size": 1.0}, adaptor=adaptor, any_path=True)
    options = {
        "reference": pa.Reference(logdensity, draw),
        "move": pa.blocks({0: own, 1: pa.mala()}),
    }
    logprior, sample_prior = (
        lambda p: normal_prior(jnp.stack(p)),
        lambda key: tuple(normals(2)(key)),
    )
    for floor, evidence in [(0.0, 2), (-np.inf, 1)]:
        result = pa.infer(KEY, logprior, Partial(loglikelihood, floor), sample_prior, **options)
        error = result.log_evidence - np.log(evidence) - G_LOG_Z
        assert abs(error) < 4 * result.log_evidence_stderr < 0.2
        assert abs((result.particles[0] > 6).mean() - 1 / evidence) < 0.1
        assert abs(result.particles[1].mean() - 1) < 0.15


def test_batch_size_follows_the_largest_array():
    def batch_size(num_rows):
        rows = jax.ShapeDtypeStruct((num_rows, 3), jnp.float32)
        found = []
        jax.eval_shape(
            lambda rows: found.append(
                safe_batch_size(cost_of(lambda x: jnp.sum(rows @ x), jnp.ones(3))[0], 512)
            ),
            rows,
        )
        return found[0]

    assert [batch_size(n) for n in (1000, 10**6, 10**8)] == [None, 8, 1]


@pytest.mark.parametrize(
    ("support", "values"),
    [
        (pa.support.interval([-2, 1, -np.inf, -np.inf], [3, np.inf, 5, np.inf]), [2.5, 7, -3, 1]),
        (pa.support.log_scaled(1e-3, 1e3), [2e-3, 1, 30, 900]),
        (pa.support.positive(), [1e-20, 1, 3, 1e20]),
        (pa.support.periodic(-1, 1), [-0.9, 0, 0.3, 0.9]),
    ],
)
def test_support_maps_invert_and_know_their_slope(support, values):
    @jax.jit
    def round_trip(values):
        free = support.unconstrain(values)
        return *support.constrain(free), jax.grad(lambda y: support.constrain(y)[0].sum())(free)

    back, log_slopes, slopes = round_trip(np.float32(values))
    np.testing.assert_allclose(back, values, rtol=1e-5)
    np.testing.assert_allclose(log_slopes, np.log(np.abs(slopes)), atol=1e-4)


def test_edges_of_a_support_are_inside_and_beyond_them_is_not():
    for support in (pa.support.interval(0, 2), pa.support.log_scaled(0, 2)):
        free = jax.jit(support.unconstrain)(np.float32([0, 2, -1, 3]))
        assert list(np.isfinite(free)) == [True, True, False, False]
        assert list(jax.jit(support.is_on_edge)(np.float32([0, 2, 1e-9]))) == [True, True, False]


def test_count_of_runs_does_not_drift():
    many = WeightMoments.empty()._replace(num_batches=jnp.int32(10**6), num_runs=jnp.float32(1e8))
    more = jax.lax.fori_loop(0, 1000, lambda _, sums: sums.add(jnp.zeros(100))[0], many)
    assert more.num_runs == 1e8 + 1e5


def draw_dict(key):
    return {"a": jax.random.normal(key, (2,))}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"key": 0}, "key must be a random key"),
        ({"tolerance": 0}, "tolerance must be one positive"),
        ({"max_evaluations": 100}, "at least 1024 for num_particles=512"),
        ({"num_draws": 0}, "num_draws must be at least 1"),
        ({"move": pa.pcn}, "needs parentheses"),
        ({"plan": {}}, "plan must be"),
        ({"on_nan": "ignore"}, "on_nan must be"),
        ({"sample_prior": jnp.zeros(3)}, "sample_prior must be callable"),
        ({"sample_prior": lambda key: None}, "must return one particle"),
        ({"sample_prior": jax.random.bernoulli}, "needs real floating-point"),
        ({"logprior": lambda x: x}, "logprior must return one number"),
        ({"loglikelihood": lambda x: jnp.ones((2, 2))}, "loglikelihood returned shape"),
        ({"support": "positive"}, "come from probjax_ais.support"),
        ({"support": pa.support.positive}, "come from probjax_ais.support"),
        ({"support": pa.support.interval(np.zeros(3), 1)}, "do not broadcast"),
        ({"sample_prior": draw_dict, "support": {"b": None}}, r"names \['b'\]"),
        ({"reference": stats.norm()}, "must be a Reference"),
        ({"reference": pa.Reference(normal_prior, normals(3))}, "a particle like the prior's"),
        (
            {"reference": pa.Reference(normal_prior, normals(2)), "move": pa.custom_move(walk)},
            "any_path=True",
        ),
    ],
)
def test_bad_argument_is_named(options, message):
    model = {"logprior": normal_prior, "loglikelihood": observe_two, "sample_prior": normals(2)}
    with pytest.raises((TypeError, ValueError), match=message):
        pa.infer(**{"key": KEY, **model, **options})


def test_bad_bounds_are_refused():
    with pytest.raises(ValueError, match="high must be above low"):
        pa.support.interval(1, 1)
    with pytest.raises(ValueError, match="low must be at least 0"):
        pa.support.log_scaled(-1, 1)
