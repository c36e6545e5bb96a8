"""Gradients are right, or refused."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.tree_util import Partial

import probjax_ais as pa
from tests.helpers import KEY, assert_estimates, linear, normal_prior, normals, sample, walk


def smc_by_closure(value):
    kernel = pa.smc(normal_prior, lambda x: -value * x**2, move=pa.mala(), target_ess=0.5)
    return sample(kernel, normals(8)).log_evidence


def discrete_prior(value):
    """No weight depends on the value, so plain differentiation would give exactly zero."""
    kernel = pa.ais(lambda k: value * k, lambda k: 1.0 * k, move=pa.discrete_gibbs(2))
    return kernel.step(KEY, kernel.init(KEY, jnp.array([0, 1])), None, 1.0)[0].log_evidence


def threshold(value):
    kernel = pa.ais(normal_prior, lambda x: jnp.where(x < value, 0.0, -jnp.inf), move=pa.mala())
    return sample(kernel, normals(8), linear(2)).log_evidence


def second_derivative(value):
    state = pa.ais(normal_prior, normal_prior, move=pa.mala()).init(KEY, jnp.ones(8))
    result = pa.Result(state, *[None] * 4, pa.Status.OK, None, None)
    return pa.evidence_gradient(KEY, result, *MODEL, {"rate": value, "gain": 1.0})["rate"]


def initial_draws(value):
    kernel = pa.ais(normal_prior, normal_prior, move=pa.random_walk())
    return sample(kernel, lambda key: value * jnp.ones(8), linear(2)).log_evidence


def one_step(move):
    def position(value):
        chain = move(lambda x: -value * x**2)
        state = chain.init(KEY, 0.5)
        return chain.step(KEY, state, chain.init_params(state))[0].position

    return position


@pytest.mark.parametrize(
    "function",
    [
        smc_by_closure,
        discrete_prior,
        threshold,
        second_derivative,
        initial_draws,
        one_step(pa.random_walk()),
        one_step(pa.custom_move(walk, params={"step_size": 1.0})),
    ],
    ids=["smc", "discrete", "threshold", "hessian", "draws", "chain", "custom chain"],
)
def test_derivative_of_a_sampler_is_refused(function):
    for transform in (jax.grad, jax.jacfwd):
        with pytest.raises(TypeError, match="use evidence_gradient"):
            jax.eval_shape(transform(function), 1.0)
    jax.eval_shape(jax.grad(lambda value: value * function(jax.lax.stop_gradient(value))), 1.0)


def bound_in_closed_form(annealing, centre):
    """For the log target -2 (x - centre)**2, each step is linear in standard normal draws."""
    scale, kept = jnp.exp(annealing.log_scale), jax.nn.sigmoid(annealing.persistence)
    one, *draws = jnp.eye(3 + len(annealing.step_sizes))
    x, momentum = annealing.mean * one + scale * draws[0], draws[1]
    bound = annealing.log_scale + (1 + np.log(2 * np.pi)) / 2
    for b, step, draw in zip(annealing.temperatures, annealing.step_sizes, draws[2:], strict=True):

        def force(x, b=b):
            return -(1 - b) * (x - annealing.mean * one) / scale**2 - 4 * b * (x - centre * one)

        first = kept * momentum + jnp.sqrt(1 - kept**2) * draw
        halfway = first + step * scale * force(x) / 2
        x = x + step * scale * halfway
        momentum = halfway + step * scale * force(x) / 2
        bound += (first @ first - momentum @ momentum) / 2
    return bound - 2 * jnp.sum((x - centre * one) ** 2)


def test_lower_bound_and_its_gradient_match_the_closed_form(precision):
    def bound(annealing, centre, key):
        return pa.evidence_lower_bound(
            key, lambda x: -2 * (x - centre) ** 2, annealing, num_particles=1024
        )

    annealing = pa.Annealing.start(0.0, 3, scale=0.8, step_size=0.5)
    differentiate = jax.vmap(jax.value_and_grad(bound, (0, 1)), (None, None, 0))
    found = jax.jit(differentiate)(annealing, 1.0, jax.random.split(KEY, 64))
    exact = jax.jit(jax.value_and_grad(bound_in_closed_form, (0, 1)))(annealing, 1.0)
    assert found[0].dtype == precision and exact[0] < np.log(np.pi / 2) / 2
    for estimates, value in zip(*map(jax.tree.leaves, (found, exact)), strict=True):
        assert_estimates(estimates, np.asarray(value), 0.02)


def test_tuning_closes_the_gap_on_a_skewed_bounded_target_and_weights_are_unbiased():
    def logtarget(p):  # Z is sqrt(2 pi).
        return jnp.log(p["rate"]) * 1.5 - p["rate"] - p["rate"] * (p["x"] - 20) ** 2 / 2

    options = {"support": {"rate": pa.support.positive()}}
    start = pa.Annealing.start({"rate": 3.0, "x": 15.0}, 8, step_size=1.0)
    tuned = pa.tune_annealing(KEY, logtarget, start, num_iterations=1500, **options)
    exact = np.log(2 * np.pi) / 2
    assert np.isnan(tuned.bounds[0])  # The first steps diverge.
    assert exact - 0.12 < tuned.bounds[-200:].mean() < exact
    draws = pa.annealed_draws(KEY, logtarget, tuned.annealing, num_particles=50_000, **options)
    assert abs(np.mean(np.exp(draws.log_weights - exact)) - 1) < 0.02
    assert abs(pa.expectation(draws, lambda p: p["rate"]) - 2) < 0.05


def test_any_optimizer_serves_and_an_undeclared_bound_is_named():
    def logtarget(low, x):
        return jnp.where(x > low, -((x - 1) ** 2) / 2, -jnp.inf)

    options = {"optimizer": optax.polyak_sgd(0.1, f_min=-1.0), "num_iterations": 300}
    start = pa.Annealing.start(0.0, 0)
    tuned = pa.tune_annealing(KEY, Partial(logtarget, -np.inf), start, **options)
    assert abs(tuned.annealing.mean - 1) < 0.2
    with pytest.raises(ValueError, match="declare its bounds"):
        pa.tune_annealing(KEY, Partial(logtarget, 0.0), start, **options)


# x ~ Exp(rate), with no constant, and 3 ~ Poisson(gain x). Z = rate gain**3 / (rate + gain)**4.
MODEL = (
    lambda h, x: jnp.where(x > 0, -h["rate"] * x, -jnp.inf),
    lambda h, x: 3 * jnp.log(h["gain"] * x) - h["gain"] * x - np.log(6),
    lambda h, key: jax.random.exponential(key) / h["rate"],
)


def gradient(key, values, model=MODEL):
    draw_key, run_key, key = jax.random.split(key, 3)
    logprior, loglikelihood, sample_prior = (Partial(f, values) for f in model)
    kernel = pa.ais(logprior, loglikelihood, move=pa.random_walk())
    draws = jax.vmap(sample_prior)(jax.random.split(draw_key, 4096))
    result = sample(kernel, lambda _: draws, linear(4), key=run_key)
    return pa.evidence_gradient(key, result, *model, values, batch_size=1000)


def test_evidence_gradient_matches_the_closed_form_though_the_prior_lacks_its_constant():
    found = jax.jit(jax.vmap(gradient, (0, None)))(
        jax.random.split(KEY, 32), {"rate": 0.5, "gain": 2.0}
    )
    assert_estimates(found["rate"], 1 / 0.5 - 4 / 2.5, 0.01)
    assert_estimates(found["gain"], 3 / 2 - 4 / 2.5, 0.01)


def test_edge_that_moves_with_a_hyperparameter_is_refused():
    model = (
        lambda middle, x: jnp.where(jnp.abs(x - middle) <= 0.5, 0.0, -jnp.inf),
        lambda middle, x: jnp.sin(x),
        lambda middle, key: middle + jax.random.uniform(key, minval=-0.49, maxval=0.49),
    )
    for middle in (0.0, 1e-4, 50.0):
        with pytest.raises(ValueError, match="move an edge of the support"):
            gradient(KEY, middle, model)
