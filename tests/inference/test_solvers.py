"""Likelihoods with a solver that crawls or fails on part of the prior."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.ode import odeint
from jax.scipy.stats import norm
from scipy import stats

import probjax_ais as pa
from probjax_ais._jax import solvers
from tests.helpers import normal_prior

KEY = jax.random.key(0)
SHARP = stats.norm.logpdf(-1, 0, np.hypot(1, 0.1))


def infer(loglikelihood):
    return pa.infer(KEY, normal_prior, loglikelihood, jax.random.normal)


def assert_right(result, exact):
    assert abs(result.log_evidence - exact) < 4 * result.log_evidence_stderr + 1e-3


def counted(x, num_turns):
    """Return x, after a loop."""
    last = jax.lax.while_loop(lambda t: t < jax.lax.stop_gradient(num_turns), lambda t: t + 1, 0.0)
    return x + 0 * last


def test_a_limit_spoils_only_the_members_that_reach_it():
    def nested(x):
        solve = lambda x: counted(x, x)
        return jax.lax.scan(
            lambda c, _: (jax.lax.cond(c > 0, jax.jit(solve), jnp.abs, c),) * 2, x, length=2
        )[1]

    found = jax.vmap(solvers.with_limit(nested, 10))(jnp.array([-3.0, 10.0, 10.5, jnp.inf]))
    np.testing.assert_array_equal(found[:, 1], [3, 10, np.nan, np.nan])


@pytest.mark.extended
def test_a_solver_that_never_ends_far_from_the_posterior_counts_as_zero():
    result = infer(lambda x: norm.logpdf(-1, counted(x, jnp.where(x > 1.5, jnp.inf, 5.0)), 0.1))
    assert_right(result, SHARP)
    assert 0.03 < result.nan_share < 0.11 and "NaN counted as zero" in result.summary()


@pytest.mark.extended
@pytest.mark.parametrize("elsewhere", [5.0, 3000.0], ids=["near the posterior", "everywhere"])
def test_a_slow_solver_gets_its_time(elsewhere):
    turns = lambda x: jnp.where(abs(x + 1) < 0.4, 3000.0, elsewhere)
    result = infer(lambda x: norm.logpdf(-1, counted(x, turns(x)), 0.1))
    assert_right(result, SHARP)
    assert result.nan_share == 0


def test_nan_is_an_error_only_near_the_posterior():
    cut_at = lambda edge: lambda x: jnp.where(x > edge, jnp.nan, norm.logpdf(-1, x, 0.1))
    assert_right(infer(cut_at(1.0)), SHARP)
    with pytest.raises(pa.InferenceError, match=r"INVALID_DENSITY.*One such particle"):
        infer(cut_at(-0.9))


def with_odeint(rate):
    return odeint(
        lambda y, _, rate: rate * y**2, 1.0, jnp.array([0.0, 1.0]), rate, rtol=1e-5, atol=1e-6
    )[1]


def with_diffrax(rate):
    import diffrax

    term, control = (
        diffrax.ODETerm(lambda _, y, rate: rate * y**2),
        diffrax.PIDController(1e-5, 1e-6),
    )
    return diffrax.diffeqsolve(
        term, diffrax.Tsit5(), 0, 1, 0.1, 1.0, rate, stepsize_controller=control
    ).ys[0]


@pytest.mark.extended
@pytest.mark.parametrize("solve", [with_odeint, with_diffrax])
def test_an_ode_that_blows_up_on_part_of_the_prior(solve):
    grid = np.linspace(-8, 0.9, 4001)  # The solution is 1 / (1 - rate).
    exact = np.trapezoid(stats.norm.pdf(grid) * stats.norm.pdf(0.5, 1 / (1 - grid), 0.02), grid)
    assert_right(infer(lambda rate: norm.logpdf(0.5, solve(rate), 0.02)), np.log(exact))
