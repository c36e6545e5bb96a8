"""Unusual input works, and wrong input is refused by name."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.stats import norm

import probjax_ais as pa
from tests.helpers import G_LOG_Z, KEY, MOVES, linear, normal_prior, normals, observe_two, sample

HMC = MOVES["hmc"]
G = pa.smc(normal_prior, observe_two, move=HMC)


def test_equivalent_inputs_give_the_same_result():
    draws = np.random.default_rng(0).normal(size=(512, 1))
    expected = sample(G, lambda key: jnp.asarray(draws), jnp.array([0.5, 1.0]))
    one_element = pa.smc(norm.logpdf, lambda x: norm.logpdf(2.0, x), move=HMC)
    for result in (
        sample(one_element, lambda key: draws, jnp.array([0.5, 1.0])),
        sample(G, lambda key: draws, [0.5, 1]),
        sample(G, lambda key: draws, (0.5, 1)),
        sample(G, lambda key: draws, np.array([0.5, 1.0]), start=0, key=jax.random.PRNGKey(0)),
    ):
        chex.assert_trees_all_close(result.state, expected.state, atol=1e-4)


@pytest.mark.parametrize("impl", ["rbg", "unsafe_rbg"])
def test_other_kinds_of_key(impl):
    result = sample(G, normals(4096), linear(4), key=jax.random.key(0, impl=impl))
    assert abs(result.log_evidence - G_LOG_Z) < 0.06


@pytest.mark.parametrize("dense", [False, True])
def test_particles_keep_their_structure_and_dtypes(dense, precision):
    def draw(key):
        x = normals(2048, 6)(key)
        return {
            "matrix": x[:, :4].reshape(-1, 2, 2).astype("float32"),
            "nested": (x[:, 4], x[:, 5].astype("float16")),
            "empty": x[:, :0],
        }

    def flat(x):
        return jnp.concatenate([leaf.ravel().astype(float) for leaf in jax.tree.leaves(x)])

    kernel = pa.smc(
        lambda x: normal_prior(flat(x)),
        lambda x: observe_two(flat(x)),
        move=pa.hmc(4, dense=dense),
        target_ess=0.7,
    )
    result = sample(kernel, draw)
    chex.assert_trees_all_equal_shapes_and_dtypes(result.state.particles, draw(KEY))
    assert abs(result.log_evidence - 6 * G_LOG_Z) < 0.2
    assert result.log_evidence.dtype == precision


@pytest.mark.parametrize("move", [HMC, pa.random_walk(dense=True)])
def test_float32_particles_in_float64_mode(move):
    with jax.enable_x64():
        kernel = pa.smc(normal_prior, observe_two, move=move, target_ess=0.7)
        result = sample(kernel, lambda key: jax.random.normal(key, (4096,), "float32"))
        assert result.state.particles.dtype == "float32"
        assert abs(result.log_evidence - G_LOG_Z) < 0.08


@pytest.mark.parametrize(
    ("logprior", "loglikelihood", "message"),
    [
        (norm.logpdf, observe_two, r"logprior .* shape \(3,\). Sum it"),
        (normal_prior, lambda x: x[:, None] - x, r"loglikelihood returned shape \(3, 3\)"),
        (lambda x: x[0] > 0, observe_two, "logprior .* returned bool"),
        (normal_prior, lambda x: None, "loglikelihood must return an array"),
    ],
)
def test_malformed_density(logprior, loglikelihood, message):
    with pytest.raises((TypeError, ValueError), match=message):
        pa.smc(logprior, loglikelihood, move=HMC).init(KEY, jnp.zeros((8, 3)))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target_ess": 1.0}, "target_ess must be .* below 1"),
        ({"target_ess": 256}, "target_ess"),
        ({"waste_free": 1}, "waste_free must be at least 2"),
        ({"waste_free": True}, "waste_free must be a Python int"),
        ({"waste_free": 4, "num_mcmc_steps": 3}, "already sets the number of moves"),
        ({"waste_free": 4, "resampling_threshold": 0.5}, "no meaning"),
        ({"waste_free": 3}, "must divide"),
        ({"batch_size": 0}, "batch_size"),
        ({"num_mcmc_steps": -1}, "num_mcmc_steps"),
        ({"on_nan": "ignore"}, "on_nan"),
        ({"resampling": "systematic"}, "resampling must be callable"),
        ({"resampling": lambda key, weights, n: weights}, "integer indices"),
        ({"final_temperature": np.nan}, "final_temperature"),
        ({"path": lambda x, t: 0.0}, "path= alone"),
        ({"move": pa.hmc}, r"hmc\(\.\.\.\)"),
        ({"move": lambda target: target}, "custom_move"),
        ({"target_ess": 0.5}, "takes no schedule"),
    ],
)
def test_bad_sampler_options(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        sample(pa.smc(normal_prior, observe_two, **{"move": HMC, **options}), normals(8), [1.0])


@pytest.mark.parametrize(
    ("particles", "message"),
    [
        (jnp.zeros(()), "leading axis"),
        (jnp.zeros((0, 2)), "at least one"),
        ([0.1, 0.2], "leading axis"),
        ({"a": jnp.zeros(3), "b": jnp.zeros(4)}, r"\(3,\), \(4,\)"),
        (jnp.zeros(4, int), "dtype int32"),
    ],
)
def test_bad_particles(particles, message):
    with pytest.raises((TypeError, ValueError), match=message):
        G.init(KEY, particles)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"stepsize": 0.1}, "no field 'stepsize'"),
        ({"step_size": 0.0}, "step_size must be positive"),
        ({"step_size": [0.1, 0.1]}, "step_size must be one number"),
        ({"inverse_mass_matrix": np.ones(3)}, r"shape \(2,\) or \(2, 2\)"),
        ({"inverse_mass_matrix": [1.0, -1.0]}, "positive"),
        ({"inverse_mass_matrix": [[1.0, 2.0], [2.0, 1.0]]}, "positive definite"),
    ],
)
def test_bad_params(overrides, message):
    with pytest.raises(ValueError, match=message):
        G.init_params(G.init(KEY, jnp.zeros((4, 2))), **overrides)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"args": ([0.5, np.nan],)}, "schedule .* finite"),
        ({"args": ([0.2, 0.5, 1.0],)}, r"shape \(3,\).* num_steps=2"),
        ({"args": jnp.ones(2)}, r"args=\(schedule,\)"),
        ({"args": ()}, "one temperature for each step"),
        ({"args": (np.ones((2, 3)),)}, "data tempering"),
        ({"collect": ("temp",)}, "'temp'.*'temperature'"),
        ({"collect": (len,)}, "collect must be"),
        ({"thin": 0}, "thin"),
        ({"adaptor": G.default_adaptation}, "adaptor must have"),
        ({"adaptor": pa.Adaptor(), "params_schedule": np.ones(2)}, "pass one"),
        ({"params_schedule": np.ones(3)}, "params_schedule has shape"),
        ({"kernel": HMC}, "kernel must have a step"),
        ({"key": 0}, "key must be"),
        ({"state": jnp.zeros(4)}, "state must come from"),
        ({"params": None}, "init_params"),
        ({"num_steps": 2.0}, "num_steps must be a Python int"),
    ],
)
def test_bad_run_arguments(options, message):
    state = G.init(KEY, jnp.zeros(4))
    arguments = {"kernel": G, "params": G.init_params(state), "num_steps": 2, "args": ([0.5, 1],)}
    with pytest.raises((TypeError, ValueError), match=message):
        pa.run(**{"key": KEY, "state": state, **arguments, **options})


def test_traced_schedule_with_nan_stops_at_the_last_good_temperature():
    result = jax.jit(lambda s: sample(G, normals(64), s))(jnp.array([0.0, 0.5, jnp.nan, 1.0]))
    assert result.status == pa.Status.INVALID_TEMPERATURE
    assert (result.num_steps_taken, result.state.temperature) == (2, 0.5)
    assert np.isnan(result.log_evidence)


def survive(p):
    return -p["rate"] * jnp.arange(4.0)


PRIOR = (lambda p: -p["rate"]), (lambda key: {"rate": jax.random.exponential(key)})
MISTAKES = {
    "infer\\(key, \\*model\\)": (PRIOR, survive),
    "happened in sample_prior.*The order": (*PRIOR, survive),
    "(?s)Sum it.*happened in logprior.*The order": (survive, *PRIOR),
    "(?s)jax.numpy.*happened in loglikelihood": (PRIOR[0], lambda p: np.log(p["rate"]), PRIOR[1]),
    "here {'rate': 'float32": (PRIOR[0], lambda p: p["scale"], PRIOR[1]),
    "have not broadcast": (PRIOR[0], lambda p: survive(p)[:, None] - jnp.ones(4), PRIOR[1]),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_usual_mistakes_with_infer_are_explained(message):
    with pytest.raises((TypeError, ValueError, KeyError), match=message):
        pa.infer(KEY, *MISTAKES[message])


def test_a_prior_on_a_simplex_fails_before_the_rounds_are_compiled(monkeypatch):
    monkeypatch.delattr("probjax_ais.inference.driver.advance")
    draw = lambda key: jax.nn.softmax(jax.random.gumbel(key, (3,)))
    with pytest.raises(pa.InferenceError, match=r"PRIOR_MISMATCH.*such as a simplex"):
        pa.infer(KEY, lambda p: jnp.log(p).sum(), lambda p: p[0], draw)
