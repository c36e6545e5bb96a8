"""Discrete latent sites, against sums over all their values."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro import plate, sample
from numpyro.contrib.control_flow import scan
from scipy import special, stats

import probjax_ais as pa
from probjax_ais.interop import from_numpyro

KEY = jax.random.key(0)
Y = np.array([0.3, -1.2, 2.0, 0.9])
ROWS = jnp.array([[0.7, 0.3, 0.0], [0.1, 0.5, 0.4], [0.3, 0.3, 0.4]])


def mixture():
    shift = sample("shift", dist.Normal())
    with plate("rows", 4):
        sample("y", dist.Normal(shift * sample("z", dist.Categorical(ROWS[1]))), obs=Y)


def nested_plates():
    shift = sample("shift", dist.Normal()) + sample("top", dist.DiscreteUniform(-1, 1))
    with plate("groups", 2, dim=-1):
        group = sample("group", dist.Bernoulli(0.3))
        with plate("rows", 2, dim=-2):
            z = sample("z", dist.Bernoulli(0.2 + 0.5 * group))
            sample("y", dist.Normal(shift * z - group), obs=Y.reshape(2, 2))


def chain():
    shift = sample("shift", dist.Normal()) * (1 + sample("top", dist.Bernoulli(0.4)))

    def step(state, y):
        new = sample("z", dist.Categorical(ROWS[state]))
        sample("y", dist.Normal(shift * new - state), obs=y)
        return new, None

    scan(step, 0, Y)


def chains_in_a_plate():
    shift = sample("shift", dist.Normal())

    def step(state, y):
        with plate("series", 2):
            new = sample("z", dist.Bernoulli(0.2 + 0.6 * state))
            sample("y", dist.Normal(shift * new), obs=y)
        return new, None

    scan(step, jnp.zeros(2, int), np.append(Y, [1.0, -0.5]).reshape(3, 2))


def mixed_prior():
    with plate("rows", 4):
        x = sample("x", dist.Normal(2.0 * sample("z", dist.Bernoulli(0.3))))
        sample("y", dist.Normal(x), obs=Y)


def selection():
    with plate("inputs", 4):
        z = sample("z", dist.Bernoulli(0.4))
    sample("y", dist.Normal(sample("shift", dist.Normal()) * jnp.dot(z, Y)), obs=2.5)


def long_memory():
    shift = sample("shift", dist.Normal())

    def step(total, y):
        total += sample("z", dist.Bernoulli(0.5))
        sample("y", dist.Normal(shift * total), obs=y)
        return total, None

    scan(step, 0, Y)


def collapse(model):
    return model.advise_infer(model.loglikelihood, model.sample_prior).collapse()


def all_values(model, particle):
    """Return every whole particle that has these continuous sites, and its log density."""
    first = model.sample_prior(KEY)
    names = [name for name in first if name not in particle]
    ranges = [
        range(-1, 3) if name == "top" else range(3) for name in names for _ in first[name].ravel()
    ]
    table = np.array(list(itertools.product(*ranges)))
    parts = np.split(table, np.cumsum([first[name].size for name in names])[:-1], axis=1)
    values = {name: x.reshape(-1, *first[name].shape) for name, x in zip(names, parts, strict=True)}

    def densities(row):
        return model.logprior(particle | row), model.loglikelihood(particle | row)

    priors, likelihoods = map(np.asarray, jax.jit(jax.vmap(densities))(values))
    return values, priors, np.where(priors > -np.inf, priors + likelihoods, -np.inf)


@pytest.mark.parametrize(
    "function", [mixture, nested_plates, chain, chains_in_a_plate, mixed_prior]
)
def test_sums_and_draws_are_exact(function):
    model = from_numpyro(function)
    (logprior, loglikelihood, sample_prior), complete = collapse(model)
    particle = jax.jit(sample_prior)(KEY)
    values, priors, joints = all_values(model, particle)
    found = jax.jit(lambda x: (logprior(x), loglikelihood(x)))(particle)
    np.testing.assert_allclose(found[0], special.logsumexp(priors), atol=1e-4)
    np.testing.assert_allclose(sum(found), special.logsumexp(joints), atol=1e-4)

    draws = jax.jit(jax.vmap(lambda key: complete(key, particle, True)[0]))(
        jax.random.split(KEY, 8000)
    )
    exact, drawn = (
        np.hstack([x[name].reshape(len(x[name]), -1) for name in values]) for x in (values, draws)
    )
    products = np.einsum("n,ni,nj->ij", special.softmax(joints), exact, exact)
    np.testing.assert_allclose(drawn.T @ drawn / len(drawn), products, atol=0.1)


@pytest.mark.parametrize("function", [selection, long_memory])
def test_sites_whose_entries_meet_are_not_summed(function):
    assert collapse(from_numpyro(function)) is None


def assert_right(result, exact):
    assert abs(result.log_evidence - exact) < 4 * result.log_evidence_stderr + 1e-4


def test_infer_sums_out_and_gives_whole_particles():
    model = from_numpyro(mixture)
    result = pa.infer(KEY, *model)
    grid = np.linspace(-8, 8, 801)
    terms = np.array(ROWS[1]) * stats.norm.pdf(Y[:, None], grid[:, None, None] * np.arange(3))
    posterior = stats.norm.pdf(grid) * terms.sum(axis=2).prod(axis=1)
    assert_right(result, np.log(posterior.sum() * 0.02))
    means = np.average(terms @ np.arange(3) / terms.sum(axis=2), 0, posterior)
    np.testing.assert_allclose(
        model.constrain(result.particles)["z"].mean(axis=0), means, atol=0.12
    )
    np.testing.assert_allclose(
        result.loglikelihoods, jax.vmap(model.loglikelihood)(result.particles), atol=1e-4
    )


def test_a_model_of_discrete_sites_alone_is_summed_exactly():
    model = from_numpyro(
        lambda: sample("y", dist.Normal(sample("z", dist.Bernoulli(0.3))), obs=1.0)
    )
    chances = np.array([0.7, 0.3]) * stats.norm.pdf(1, [0, 1])
    result = pa.infer(KEY, *model)
    assert_right(result, np.log(chances.sum()))
    assert abs(result.particles["z"].mean() - chances[1] / chances.sum()) < 0.06


@pytest.mark.extended
def test_other_discrete_sites_get_moves():
    def model():
        with plate("inputs", 4):
            z = sample("z", dist.Bernoulli(0.4))
        sample("y", dist.Normal(sample("shift", dist.Normal()) + jnp.dot(z, Y), 0.1), obs=2.5)
        sample("seen", dist.Normal(sample("count", dist.Poisson(300.0)), 2), obs=350.0)

    z, counts = np.array(list(itertools.product(range(2), repeat=4))), np.arange(1000)
    first = stats.bernoulli.pmf(z, 0.4).prod(axis=1) @ stats.norm.pdf(2.5, z @ Y, 1.01**0.5)
    second = stats.poisson.pmf(counts, 300) * stats.norm.pdf(350, counts, 2)
    result = pa.infer(KEY, *from_numpyro(model))
    assert_right(result, np.log(first * second.sum()))
    assert abs(result.particles["count"].mean() - np.average(counts, weights=second)) < 0.4
