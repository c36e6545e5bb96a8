"""`from_numpyro` against NumPyro's own densities and exact answers; and `prior`."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro import handlers, sample
from numpyro.contrib.control_flow import scan
from numpyro.infer.reparam import LocScaleReparam
from numpyro.infer.util import log_density
from scipy import special, stats
from tensorflow_probability.substrates.jax import distributions as tfd

import probjax_ais as pa
from probjax_ais.core.packing import pack
from probjax_ais.interop import from_numpyro
from tests.helpers import KEY

Y = np.array([0.3, -0.4, 1.2], "f4")
SEEN = np.array([True, False, True])


def draws(model, count):
    return jax.jit(jax.vmap(model.sample_prior))(jax.random.split(KEY, count))


def assert_evidence(model, exact, max_stderr=0.02):
    """By the mean likelihood over the prior."""
    likelihoods = np.exp(jax.jit(jax.vmap(model.loglikelihood))(draws(model, 50_000)) - exact)
    assert abs(likelihoods.mean() - 1) < 5 * stats.sem(likelihoods) < 5 * max_stderr


def everything(y):
    top = sample("top", dist.LogNormal(0, 0.5))
    below = sample("below", dist.Uniform(-top, top))  # Its support depends on another site.
    shares = sample("shares", dist.Dirichlet(jnp.ones(3)).expand([2]).to_event(1))
    with handlers.reparam(config={"effect": LocScaleReparam(0)}), numpyro.plate("rows", 3):
        effect = sample("effect", dist.Normal(below, top))

    def turn(level, _):
        level = sample("level", dist.Uniform(level - 1, level + 1))
        return level, level

    _, levels = scan(turn, below, None, length=3)
    mean = numpyro.deterministic("mean", effect * shares[0] + levels)
    with numpyro.plate("data", 3), handlers.mask(mask=SEEN), handlers.scale(scale=2.0):
        sample("y", dist.StudentT(4, mean, 1), obs=y)
    numpyro.factor("penalty", -(below**2))


def test_the_density_is_numpyros_with_the_jacobian_of_the_constraints(precision):
    y = np.where(SEEN, Y, np.nan)
    model = from_numpyro(everything, y)
    particle = model.sample_prior(KEY)
    flat, unravel = jax.flatten_util.ravel_pytree(particle)
    values = model.constrain(particle)
    assert list(values) == [
        "top",
        "below",
        "shares",
        "effect_decentered",
        "effect",
        "level",
        "mean",
    ]
    assert "top (unconstrained)" in particle and "effect_decentered" in particle

    def coordinates(flat):
        found = model.constrain(unravel(flat))
        names = "top", "below", "effect_decentered", "level"
        return jnp.hstack([found["shares"][:, :2].ravel(), *map(found.get, names)])

    @jax.jit
    def expected(flat, values):
        latent = {name: x for name, x in values.items() if name not in ("mean", "effect")}
        log_volume = jnp.linalg.slogdet(jax.jacfwd(coordinates)(flat))[1]
        return log_density(everything, (y,), {}, latent)[0] + log_volume

    found, terms = model.logprior(particle), model.pointwise_loglikelihood(particle)
    assert found.dtype == precision and terms.shape == (4,) and terms[1] == 0
    np.testing.assert_allclose(terms[3], -(values["below"] ** 2), 1e-5)
    np.testing.assert_allclose(terms.sum(), model.loglikelihood(particle), 1e-5)
    np.testing.assert_allclose(found + terms.sum(), expected(flat, values), 1e-4)
    steps = np.diff(model.constrain(draws(model, 2000))["level"])
    assert (
        abs(np.corrcoef(steps.T)[0, 1]) < 0.1
        and stats.kstest(steps[:, 0], "uniform", (-1, 2)).pvalue > 1e-4
    )


def test_a_sparse_dirichlet_keeps_its_small_shares():
    def counts(y):
        sample("y", dist.Multinomial(3, sample("p", dist.Dirichlet(jnp.full(4, 0.1)))), obs=y)

    model = from_numpyro(counts, np.array([3, 0, 0, 0]))
    assert_evidence(model, np.log(special.poch(0.1, 3) / special.poch(0.4, 3)))
    assert np.isfinite(jax.vmap(model.logprior)(draws(model, 50_000))).all()
    pa.testing.check_invariance(
        KEY, pa.hmc(2), model.logprior, model.sample_prior, num_chains=20_000
    )


def with_gaps(y):
    mean = sample("mean", dist.Normal(0, 1))
    with numpyro.plate("rows", 3):
        sample("y", dist.Normal(mean, 1), obs=y, obs_mask=SEEN)


def test_masked_latent_entries_integrate_to_one():
    model = from_numpyro(with_gaps, np.where(SEEN, Y, np.nan))
    assert_evidence(model, stats.multivariate_normal.logpdf(Y[SEEN], cov=1 + np.eye(2)))
    particle = {"mean": jnp.zeros(()), "y_unobserved": jnp.ones(3)}
    np.testing.assert_allclose(
        model.logprior(particle), stats.norm.logpdf([0, 1, 1, 1]).sum(), 1e-6
    )


def test_a_discrete_site_under_blocks():
    def switch(y):
        on = sample("on", dist.Bernoulli(0.3))
        sample("y", dist.Normal(on * sample("size", dist.HalfNormal(2)), 1), obs=y)

    model = from_numpyro(switch, 2.5)
    move = pa.blocks({"on": pa.discrete_gibbs(2), "size (unconstrained)": pa.random_walk()})
    kernel = pa.smc(model.logprior, model.loglikelihood, move=move, target_ess=0.8)
    state = kernel.init(KEY, draws(model, 8192))
    result = pa.run(jax.random.key(1), kernel, state, kernel.init_params(state), 50)
    exact = 0.7 * stats.norm.pdf(2.5) + 0.3 * stats.skewnorm.pdf(2.5, 2, scale=5**0.5)
    assert abs(result.log_evidence - np.log(exact)) < 0.06


def grouped(size, groups, y):
    size = len(np.unique(groups)) if size is None else size
    with numpyro.plate("groups", size):
        means = sample("means", dist.Normal(0, 1))
    sample("y", dist.Normal(means[groups], 1), obs=y)


def test_data_are_inputs_unless_the_model_needs_their_values():
    groups, particle = np.array([0, 1, 1]), {"means": jnp.zeros(2)}
    program = lambda size, y: jax.tree.structure(
        pack(from_numpyro(grouped, size, groups, y).loglikelihood)
    )
    assert program(2, Y) == program(2, Y + 1) and program(None, Y) != program(None, Y + 1)
    for size in (2, None):
        at_zero = lambda y, size=size: from_numpyro(grouped, size, groups, y).loglikelihood(
            particle
        )
        found = jax.vmap(at_zero)(np.stack([Y, Y + 1, np.nan * Y]))
        np.testing.assert_allclose(found, stats.norm.logpdf([Y, Y + 1, np.nan * Y]).sum(1), 1e-5)


def test_outside_values_that_change_are_never_stale():
    scale, settings = 1.0, type("Settings", (), {})()

    @handlers.scope(prefix="a")
    def model(settings, y):
        mean = sample("x", dist.Normal()) + getattr(settings, "shift", 0)
        sample("y", dist.Normal(mean, scale), obs=y)

    class Own:
        sample = staticmethod(jax.random.normal)

        def log_prob(self, x):
            return -self.rate * x**2

    own, density = Own(), jax.jit(lambda packed: packed(1.0))
    for scale, settings.shift, own.rate in ((1.0, 0.0, 1.0), (2.0, 0.0, 2.0), (2.0, 1.0, 2.0)):
        for given, shift in ((None, 0), (settings, settings.shift)):
            found = from_numpyro(model, given, 3.0).loglikelihood({"a/x": 0.0})
            np.testing.assert_allclose(found, stats.norm.logpdf(3, shift, scale), 1e-6)
        assert density(pack(pa.prior(own).logprior)) == -own.rate


def scaled(y):
    with handlers.scale(scale=0.5):
        sample("y", dist.Normal(sample("s", dist.Normal())), obs=y)


def subsampled(y):
    mean = sample("mean", dist.Normal())
    with numpyro.plate("s", 3, subsample_size=2) as rows:
        sample("y", dist.Normal(mean), obs=jnp.asarray(y)[rows])


def with_prior(make):
    return lambda y: sample("y", dist.Normal(jnp.sum(sample("s", make()))), obs=y)


def with_likelihood(make):
    return lambda y: sample("s", make(sample("x", dist.Exponential(1))), obs=y)


REFUSED = {
    "'s' is improper, or": (
        with_prior(lambda: dist.ImproperUniform(dist.constraints.real, (), ())),
        Y,
    ),
    "'s' is improper: a": (with_prior(lambda: dist.Normal().expand([2]).mask(False)), Y),
    "'s' is improper: a mask": (with_prior(lambda: dist.Normal().mask(SEEN).to_event(1)), Y),
    "'s' is scaled": (scaled, Y),
    "'s' subsamples": (subsampled, Y),
    "'s' is a Delta": (with_prior(dist.Delta), Y),
    "'s' lives on": (with_prior(lambda: dist.ProjectedNormal(jnp.ones(2))), Y),
    "'s' lies too near an edge": (with_prior(lambda: dist.Gamma(0.001, 0.001)), Y),
    "observes nothing": (with_prior(dist.Normal), None),
    "'s' has data of shape": (with_likelihood(lambda x: dist.Normal(x * Y)), Y[:, None]),
    "'s' hold NaN": (with_likelihood(dist.Normal), np.array([1, np.nan])),
    "'s' hold NaN, or lie outside": (with_likelihood(dist.Exponential), Y),
}


@pytest.mark.filterwarnings("ignore:Out-of-support")
@pytest.mark.parametrize("message", REFUSED)
def test_refusals_name_the_site(message):
    with pytest.raises(ValueError, match=message):
        from_numpyro(*REFUSED[message])


def test_prior_draws_follow_its_density(precision):
    parts = {
        "rate": dist.Gamma(2, 3, validate_args=False),
        "nested": [
            dist.Uniform(np.zeros(2), np.array([1.0, 4.0])),
            tfd.Exponential(np.array(1, precision)),
        ],
        "phase": dist.VonMises(0, 1),
        "count": dist.Poisson(2.0),
    }
    logprior, sample_prior = pa.prior(parts)
    drawn = jax.jit(jax.vmap(sample_prior))(jax.random.split(KEY, 4000))
    assert stats.kstest(drawn["rate"], "gamma", (2, 0, 1 / 3)).pvalue > 1e-4
    assert abs(np.corrcoef(drawn["nested"][0][:, 0], drawn["nested"][1])[0, 1]) < 0.08
    point = {"rate": 0.5, "nested": [np.array([0.5, 3.0]), 2.0], "phase": 1.0, "count": 3}
    exact = stats.gamma.logpdf(0.5, 2, 0, 1 / 3) - np.log(4) - 2 + stats.vonmises.logpdf(1, 1)
    density = jax.jit(logprior.__call__)
    np.testing.assert_allclose(density(point), exact + stats.poisson.logpmf(3, 2), 1e-5)
    for change in ({"rate": -0.5}, {"nested": [np.array([0.5, 3.0]), -2.0]}):
        assert density(point | change) == -np.inf
    support = logprior.support
    assert support["phase"].kind == "periodic" and support["rate"].low == 0
    assert list(support["nested"][0].high) == [1, 4] and support["count"] is None


@pytest.mark.parametrize(
    ("part", "message"),
    [
        (dist.Dirichlet(np.ones(3)), "lie on a surface"),
        (dist.LKJCholesky(2), "lie on a surface"),
        (dist.ProjectedNormal(np.ones(3)), "lie on a surface"),
        (dist.Delta(2.0), "all the same"),
        (tfd.Bernoulli(0.0, dtype="float32"), "whole numbers"),
        (stats.norm(), "must have sample and log_prob"),
        (dist.Normal, "must have sample and log_prob"),
    ],
)
def test_prior_refuses_by_name(part, message):
    with pytest.raises((TypeError, ValueError), match=rf"\['x'\].*{message}"):
        pa.prior({"x": part})
