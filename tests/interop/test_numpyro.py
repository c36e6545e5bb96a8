"""`from_numpyro` against NumPyro's own densities and exact answers; and `prior`."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro import handlers, sample
from numpyro.contrib.control_flow import cond, scan
from numpyro.infer.reparam import LocScaleReparam
from numpyro.infer.util import log_density
from scipy import special, stats
from tensorflow_probability.substrates.jax import distributions as tfd

import probjax_ais as pa
from probjax_ais.inference.numpyro_distributions import is_ordinary
from probjax_ais.interop import from_numpyro, numpyro_checks
from tests.helpers import KEY
from tests.inference.hard_cases import quantiles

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


@pytest.mark.extended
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


def test_data_may_be_traced():
    groups, particle = np.array([0, 1, 1]), {"means": jnp.zeros(2)}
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

    own = Own()
    for scale, settings.shift, own.rate in ((1.0, 0.0, 1.0), (2.0, 0.0, 2.0), (2.0, 1.0, 2.0)):
        for given, shift in ((None, 0), (settings, settings.shift)):
            found = from_numpyro(model, given, 3.0).loglikelihood({"a/x": 0.0})
            np.testing.assert_allclose(found, stats.norm.logpdf(3, shift, scale), 1e-6)
        assert pa.prior(own).logprior(1.0) == -own.rate


def test_arguments_reach_the_model_as_they_are():
    seen, given = [], (np.array([2**40]), 0.1, {"b": 1.0, "a": 2.0})

    def line(t, y, *others):
        seen.append(others)
        sample("y", dist.Normal(sample("b", dist.Normal()) * (t - 2459000), 0.02), obs=y)

    days = np.arange(50) / 49
    model = from_numpyro(line, 2459000 + days, 0.7 * days, *given)
    slopes = np.linspace(0.6, 0.8, 201)
    logs = jax.jit(jax.vmap(lambda x: model.logprior(x) + model.loglikelihood(x)))({"b": slopes})
    assert abs(special.logsumexp(logs, b=0.001) - 144.0854) < 1e-3
    assert all(a is b for others in seen for a, b in zip(others, given, strict=True))


def standardised(x):
    return (x - x.mean()) / x.std()


def in_scan(b, d):
    return scan(lambda carry, x: (carry, b * x), 0.0, d["x"])[1]


# Each gives a mean from a slope and the data, and here is that mean at a slope of 2.
X = np.array([1.0, 2.0, 4.0])
WITH_PANDAS = {
    "as in a direct call": (
        lambda b, d: b * standardised(d["x"]).to_numpy(),
        stats.zscore(X, ddof=1),
    ),
    "on the right": (lambda b, d: b * standardised(d["x"]), stats.zscore(X, ddof=1)),
    "on the left": (lambda b, d: standardised(d["x"]) * b, stats.zscore(X, ddof=1)),
    "in jax.numpy": (lambda b, d: b * jnp.log(d["x"]), np.log(X)),
    "as an index": (lambda b, d: (b * jnp.arange(3))[d["group"]], [2, 0, 2]),
    "with a new axis": (lambda b, d: (d["x"][:, None] * b).sum(1), X),
    "in scan": (in_scan, X),
    "by attribute": (
        lambda b, d: b * np.exp(d["x"]).rank().values / d["x"].var(),
        [3 / 7, 6 / 7, 9 / 7],
    ),
    "by label": (lambda b, d: b * d["x"] * d["x"][5], 2 * X),
    "aligned": (lambda b, d: b * (d["x"].iloc[::-1] + d["x"]).sort_index(), [4, 8, 2]),
    "dates": (lambda b, d: b * (d["t"] - 2459000), X / 49),
}


@pytest.mark.parametrize("case", WITH_PANDAS)
def test_pandas_data_keep_their_meaning(case):
    pandas = pytest.importorskip("pandas")
    mean, expected = WITH_PANDAS[case]

    def model(data):
        sample("y", dist.Normal(mean(sample("b", dist.Normal()), data), data["x"]), obs=data["y"])

    columns = {"x": X, "y": Y, "group": [2, 0, 2], "t": 2459000 + X / 49}
    frame = pandas.DataFrame(columns, index=[7, 5, 6])
    for data in (frame, dict(frame.items())):
        found = jax.jit(from_numpyro(model, data).pointwise_loglikelihood)({"b": 2.0})
        np.testing.assert_allclose(found, stats.norm.logpdf(Y, 2 * np.array(expected), X), 1e-5)


def test_a_latent_site_may_index_numpy_data():
    def model(means):
        sample("y", dist.Normal(means[sample("k", dist.Bernoulli(0.5))] - 1.0), obs=0.0)

    found = jax.vmap(from_numpyro(model, X).loglikelihood)({"k": jnp.arange(2)})
    np.testing.assert_allclose(found, stats.norm.logpdf([0, 1]), 1e-6)


def waiting(data):
    sample("y", dist.Exponential(sample("rate", dist.Gamma(2, 1))), obs=data["y"])


def test_data_changed_in_place_are_seen_and_checked():
    data = {"y": np.ones(2)}
    model = from_numpyro(waiting, data)
    evaluate = lambda: jax.jit(lambda x: model.loglikelihood(x))({"rate (unconstrained)": 0.0})
    assert evaluate() == -2
    data["y"] += 3
    assert evaluate() == -8
    assert model.loglikelihoods_by_site({"rate (unconstrained)": 0.0})["y"].sum() == -8
    for impossible in (np.nan, -1.0):
        data["y"][0] = impossible
        with pytest.raises(ValueError, match="'y' hold NaN, or lie outside"):
            evaluate()


@contextlib.contextmanager
def compilations():
    seen = []

    def note(event, seconds, **_):
        seen.extend([event] * event.endswith("backend_compile_duration"))

    jax.monitoring.register_event_duration_secs_listener(note)
    try:
        yield seen
    finally:
        jax.monitoring.unregister_event_duration_listener(note)


def anneal(model):
    kernel = pa.ais(model.logprior, model.loglikelihood, move=pa.random_walk())
    state = kernel.init(KEY, {"rate (unconstrained)": np.zeros(8, "f4")})
    return pa.run(KEY, kernel, state, kernel.init_params(state), 1, args=([1.0],)).log_evidence


def test_a_sampler_sees_data_changed_in_place():
    data = {"y": np.ones(2)}
    model = from_numpyro(waiting, data)
    np.testing.assert_allclose(anneal(model), -2, 1e-6)
    data["y"] += 3
    np.testing.assert_allclose(anneal(model), -8, 1e-6)


def test_new_data_compile_nothing():
    def use(y):
        model = from_numpyro(waiting, {"y": y})
        model.loglikelihoods_by_site({"rate (unconstrained)": np.zeros(8, "f4")})
        return anneal(model)

    use(np.array([1.0, 2.0]))
    with compilations() as seen:
        found = use(np.array([3.0, 5.0]))
    np.testing.assert_allclose(found, -8, 1e-6)
    assert not seen


def test_ordinary_priors_are_checked_in_one_trace_with_no_compilation():
    calls = []

    def model(y):
        calls.append(None)
        with numpyro.plate("rows", 3), handlers.mask(mask=True):
            sample(
                "y", dist.Normal(sample("x", dist.Normal()), sample("s", dist.HalfCauchy())), obs=y
            )

    parts = {"a": dist.Normal(0, 3).expand([4]), "b": dist.Exponential(2.0)}
    jax.clear_caches()
    with compilations() as seen:
        pa.prior(parts)
        from_numpyro(model, Y)
    assert len(calls) == 1 and not seen


def test_the_most_extreme_ordinary_priors_pass_the_check_that_they_skip(monkeypatch):
    corners = [
        dist.HalfCauchy(1e10),
        dist.Gamma(0.5, 1e10),
        dist.InverseGamma(0.5, 1e10),
        dist.LogNormal(20, 5),
        dist.Uniform(10, 11).expand([32]),
        dist.Beta(20, 1).expand([32]),
        dist.Dirichlet(np.full(32, 0.5)),
    ]

    def model():
        for index, corner in enumerate(corners):
            sample(f"x{index}", corner)
        numpyro.factor("y", 0.0)

    assert all(map(is_ordinary, corners))
    monkeypatch.setattr(numpyro_checks, "is_ordinary", lambda _: False)
    from_numpyro(model)


def repeated(body, count=3, **options):
    return scan(lambda carry, _: (carry, body()), 0.0, None, length=count, **options)[1]


def branched(body):
    return cond(True, lambda _: body(), lambda _: body(), None)


def scoped(body):
    return jnp.stack([handlers.scope(repeated, prefix)(body) for prefix in "ab"])


NESTINGS = {
    "cond in scan": lambda body: repeated(lambda: branched(body)),
    "scan in cond": lambda body: branched(lambda: repeated(body)),
    "scan in scan": lambda body: repeated(lambda: repeated(body, 2)),
    "scan in scope": scoped,
    "scope in scan": lambda body: repeated(lambda: scoped(body), 2),
    "reversed scan": lambda body: repeated(body, reverse=True),
    "exposed in a block": lambda body: handlers.block(repeated, expose=["x"])(body),
}


@pytest.mark.filterwarnings("ignore:scan.reverse")
@pytest.mark.parametrize("nesting", NESTINGS)
def test_nested_sites_are_independent_and_read_from_the_particle(nesting):
    def nested():
        values = NESTINGS[nesting](lambda: sample("x", dist.Exponential(1.0)))
        numpyro.deterministic("all", values)
        numpyro.factor("y", -values.sum())

    model = from_numpyro(nested)
    particles = draws(model, 4000)
    free = np.hstack([x.reshape(4000, -1) for x in particles.values()])
    np.testing.assert_allclose(np.corrcoef(free.T), np.eye(free.shape[1]), atol=0.08)
    both = jax.jit(jax.vmap(lambda x: (model.logprior(x), model.loglikelihood(x))))(particles)
    expected = stats.gumbel_l.logpdf(free).sum(1), -np.exp(free).sum(1)
    np.testing.assert_allclose(both, expected, 1e-5)
    if nesting == "reversed scan":
        values = model.constrain(particles)
        np.testing.assert_allclose(values["all"], values["x"][:, ::-1])


@pytest.mark.parametrize(("nest", "count"), [(repeated, 3), (branched, 1)])
def test_validation_survives_control_flow(nest, count):
    def model():
        scale = sample("scale", dist.Uniform(0, 4))
        nest(lambda: sample("y", dist.Pareto(scale, 2.0), obs=jnp.array(2.0)))

    found = jax.vmap(from_numpyro(model).loglikelihood)(
        {"scale (unconstrained)": special.logit(np.array([0.25, 0.75]))}
    )
    np.testing.assert_allclose(found, [count * np.log(0.25), -np.inf], 1e-5)


def test_prior_keeps_the_validation_of_inner_distributions():
    folded = dist.FoldedDistribution(dist.Uniform(0.0, 2.0))  # Nothing comes from -x.
    density = lambda given, x: pa.prior(given).logprior(x)
    for found in (jax.jit(lambda x: density(folded, x))(1.0), jax.jit(density)(folded, 1.0)):
        np.testing.assert_allclose(found, np.log(0.5), 1e-6)


def test_a_block_may_hide_what_is_not_random():
    def model():
        x = sample("x", dist.Normal())
        with handlers.block():
            fixed = handlers.substitute(lambda: sample("a", dist.Normal()), {"a": 2.0})()
            sample("unseen", dist.Normal(x), obs=9.0)
            total = repeated(lambda: x).sum()
        numpyro.param("weights", lambda key: jax.random.normal(key))
        sample("y", dist.Normal(total + fixed), obs=0.0)

    found = from_numpyro(model).loglikelihood({"x": 1.0})
    np.testing.assert_allclose(found, stats.norm.logpdf(5), 1e-6)


def scaled(y):
    with handlers.scale(scale=0.5):
        sample("y", dist.Normal(sample("s", dist.Normal())), obs=y)


def subsampled(y):
    mean = sample("mean", dist.Normal())
    with numpyro.plate("s", 3, subsample_size=2) as rows:
        sample("y", dist.Normal(mean), obs=jnp.asarray(y)[rows])


def hidden(nest=lambda body: body(), **options):
    def model(y):
        with handlers.block(**options):
            shift = nest(lambda: sample("s", dist.Normal()))
        sample("y", dist.Normal(sample("x", dist.Normal()) + shift), obs=y)

    return model


def with_prior(make):
    return lambda y: sample("y", dist.Normal(jnp.sum(sample("s", make()))), obs=y)


def with_likelihood(make):
    return lambda y: sample("s", make(sample("x", dist.Exponential(1))), obs=y)


REFUSED = {
    "'s' is improper": (
        with_prior(lambda: dist.ImproperUniform(dist.constraints.real, (), ())),
        Y,
    ),
    "'s' is improper: it": (with_prior(lambda: dist.Normal().expand([2]).mask(False)), Y),
    "'s' is improper: it is": (with_prior(lambda: dist.Normal().mask(SEEN).to_event(1)), Y),
    "'s' is scaled": (scaled, Y),
    "'s' subsamples": (subsampled, Y),
    "Plate 's' subsamples": (lambda y: repeated(lambda: subsampled(y)), Y),
    "'s' subsamples, but": (lambda y: repeated(lambda: branched(lambda: subsampled(y))), Y),
    "'s' is random": (hidden(), Y),
    "'s' is random, but": (hidden(repeated), Y),
    "'s' is random, but handlers": (hidden(repeated, hide=["s"]), Y),
    "'s' is random, but handlers.block": (lambda y: repeated(lambda: hidden()(y)), Y),
    "'s' hold NaN, or": (
        lambda y: repeated(lambda: with_likelihood(dist.Normal)(y)),
        np.array(np.nan),
    ),
    "'s' is a Delta": (with_prior(dist.Delta), Y),
    "'s' lives on": (with_prior(lambda: dist.ProjectedNormal(jnp.ones(2))), Y),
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


def test_a_prior_that_needs_float64_gets_it_from_infer():
    def vague(y):
        precision = numpyro.sample("precision", dist.Gamma(0.01, 0.01))
        numpyro.sample("y", dist.Normal(0, precision**-0.5), obs=y)

    model = from_numpyro(vague, quantiles(10))
    result = pa.infer(KEY, *model)
    assert abs(result.log_evidence + 18.0748) < 4 * result.log_evidence_stderr
    assert model.constrain(result.particles)["precision"].dtype == np.float64
    with pytest.raises(ValueError, match="'precision' needs float64"):
        model.sample_prior(KEY)
