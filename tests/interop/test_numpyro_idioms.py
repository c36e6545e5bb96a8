"""NumPyro's ways to write a prior that is no plain sample statement."""

import jax
import jax.flatten_util
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro import factor, handlers, sample
from numpyro.distributions import constraints
from numpyro.infer.reparam import CircularReparam
from scipy import special, stats

import probjax_ais as pa
from probjax_ais.inference.numpyro_distributions import _NORMALISED, family, is_normalised
from probjax_ais.interop import from_numpyro

KEY = jax.random.key(0)
X, Y = np.array([0.5, np.nan, -1.0]), np.array([1.0, 2.0, -0.5])


def imputed():
    x = jnp.asarray(X).at[1].set(sample("missing", dist.Normal(5, 3).mask(False)))
    sample("x", dist.Normal(), obs=x)
    sample("y", dist.Normal(x, 0.5), obs=Y)


def cut_points():
    cuts = sample("cuts", dist.ImproperUniform(constraints.ordered_vector, (), (2,)))
    factor("prior", dist.Normal().log_prob(cuts).sum() + np.log(2))
    sample("y", dist.Normal(cuts[1] - cuts[0], 0.5), obs=2.0)


def far_location():
    x = sample("x", dist.ImproperUniform(constraints.real, (), ()))
    sample("prior", dist.Normal(1000, 10), obs=x)
    sample("y", dist.Normal(x, 5), obs=1010.0)


def vague_precision():
    sample("y", dist.Normal(0, sample("precision", dist.Gamma(0.001, 0.001)) ** -0.5), obs=Y)


@handlers.reparam(config={"angle": CircularReparam()})
def direction():
    sample("y", dist.VonMises(sample("angle", dist.VonMises(3.0, 2.0)), 30.0), obs=-3.0)


GAPS = np.linspace(0, 12, 2401)
IDIOMS = {
    imputed: stats.norm.logpdf([0.5, -1]).sum()
    + stats.norm.logpdf([1, -0.5], [0.5, -1], 0.5).sum()
    + stats.norm.logpdf(2, 0, 1.25**0.5),
    cut_points: np.log(
        np.trapezoid(stats.halfnorm.pdf(GAPS, 0, 2**0.5) * stats.norm.pdf(2, GAPS, 0.5), GAPS)
    ),
    vague_precision: stats.multivariate_t.logpdf(Y, shape=np.eye(3), df=0.002),
    far_location: stats.norm.logpdf(10, 0, 125**0.5),
    direction: np.log(special.i0(abs(2 * np.exp(3j) + 30 * np.exp(-3j))) / (2 * np.pi))
    - np.log(special.i0(2) * special.i0(30)),
}


@pytest.mark.parametrize("function", IDIOMS, ids=lambda x: getattr(x, "__name__", "direction"))
def test_the_evidence_is_the_integral_of_the_joint_density(function):
    result = pa.infer(KEY, *from_numpyro(function))
    assert abs(result.log_evidence - IDIOMS[function]) < 4 * result.log_evidence_stderr


@pytest.mark.parametrize(
    ("support", "prior"),
    [
        (constraints.positive, lambda x: -jnp.log(x).sum()),
        (constraints.real, lambda x: -((x[0] - x[1]) ** 2)),
        (constraints.real, lambda x: -(x[0] ** 2)),
    ],
    ids=["Jeffreys", "differences alone", "one entry of two"],
)
def test_a_factor_that_leaves_infinite_mass_is_refused(support, prior):
    def model():
        x = sample("s", dist.ImproperUniform(support, (2,), ()))
        factor("prior", prior(x))
        sample("y", dist.Normal(x), obs=Y[:2])

    with pytest.raises(ValueError, match="'s' is improper"):
        from_numpyro(model)


@pytest.mark.extended
def test_a_posterior_beyond_floating_point_gets_a_status():
    model = from_numpyro(
        lambda: sample("y", dist.Normal(sample("x", dist.Gamma(0.001, 0.001))), obs=0.0)
    )
    assert pa.infer(KEY, *model, throw=False).status != pa.Status.OK


@pytest.mark.extended
def test_priors_that_skip_the_measurement_of_their_mass_have_a_mass_of_one():
    laws = [
        dist.Beta(2, 3), dist.Cauchy(1, 2), dist.Dirichlet(np.array([1.0, 2, 3])),
        dist.Exponential(2), dist.Gamma(2, 3), dist.GaussianRandomWalk(2, 3), dist.HalfCauchy(2),
        dist.HalfNormal(2), dist.InverseGamma(3, 2), dist.LKJCholesky(3, 2.0), dist.Laplace(1, 2),
        dist.TruncatedNormal(1, 2, low=0.0), dist.LogNormal(1, 0.5), dist.Logistic(1, 2),
        dist.MultivariateNormal(0, np.eye(2) + 1), dist.Normal(1, 2), dist.StudentT(4, 1, 2),
        dist.TruncatedNormal(1, 2, low=0.0, high=2.0), dist.Uniform(1, 3),
    ]  # fmt: skip
    assert all(map(is_normalised, laws))
    untested = _NORMALISED - set(map(family, laws))
    assert all(x.startswith(("Bernoulli", "Binomial", "Categorical", "Discrete")) for x in untested)

    def function():
        for index, law in enumerate(laws):
            sample(f"x{index}", law)
        factor("nothing", 0.0)

    model = from_numpyro(function)
    flat, rebuild = jax.flatten_util.ravel_pytree(jax.jit(model.sample_prior)(KEY))
    normal = lambda x: jax.scipy.stats.norm.logpdf(x).sum()
    ratio = lambda x: model.logprior(rebuild(x)) - normal(x)
    result = pa.infer(KEY, normal, ratio, lambda key: jax.random.normal(key, flat.shape))
    assert abs(result.log_evidence) < 4 * result.log_evidence_stderr < 0.2
