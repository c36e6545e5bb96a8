"""`from_numpy`: priors, derived quantities, workers, failures, checkpoints and bilby."""

import concurrent.futures
import multiprocessing
import os
import signal
import subprocess
import sys
import threading

import jax
import numpy as np
import pytest
from scipy import special, stats

import probjax_ais as pa
from probjax_ais.interop import from_numpy, to_arviz
from tests.helpers import KEY

# Of x ~ N(0, 1) and 2 ~ N(x, 1).
LOG_Z = -2.26551
NORMAL = {"x": stats.norm()}


def log_normal(x, mean, scale=1.0):
    return -(((x - mean) / scale) ** 2) / 2 - np.log(scale * np.sqrt(2 * np.pi))


def observed(p):
    return log_normal(2, p["x"])


class Counted:
    def __init__(self, function=observed, fails_at=None):
        self.function, self.fails_at, self.seen = function, fails_at, []

    def __call__(self, p):
        if len(self.seen) == self.fails_at:
            raise ArithmeticError("the solver diverged")
        self.seen.append(float(p["x"]))
        return self.function(p)


def assert_right(result, exact=LOG_Z):
    assert result.status == pa.Status.OK and result.log_evidence_stderr < 0.05
    assert abs(result.log_evidence - exact) < 5 * result.log_evidence_stderr


def test_a_transform_keeps_the_digits_of_dates():
    def transform(cube):
        cube[0] += 2459000  # In place, as many are.
        return cube

    model = from_numpy(lambda t: log_normal(2459000.5, t[0], 1e-3), transform, 1)
    result = pa.infer(KEY, *model)
    assert_right(result, 0)
    dates = model.constrain(result.particles)
    assert dates.dtype == np.float64 and dates.std() == pytest.approx(1e-3, rel=0.15)
    assert "2459000.5" in result.summary(model)
    assert to_arviz(result, model).posterior["x"].shape == (1, 1000, 1)


def test_distributions_may_be_arrays_discrete_fixed_or_of_either_interface():
    def loglikelihood(p):
        assert p["fixed"] == 2 and p["k"] in (0, 1)
        return log_normal(p["fixed"], p["v"]).sum() + log_normal(2, p["x"]) + p["k"] - 100 * p["r"]

    prior = {"v": stats.norm(np.zeros(2)), "x": stats.Normal(), "k": stats.randint(0, 2)}
    model = from_numpy(loglikelihood, prior | {"fixed": 2, "r": stats.expon()})
    result = pa.infer(KEY, *model)
    assert_right(result, 3 * LOG_Z + np.log((1 + np.e) / 2 / 101))
    assert model.constrain(result.particles)["k"].mean() == pytest.approx(special.expit(1), abs=0.1)


@pytest.mark.parametrize("vectorized", [False, True])
def test_derived_quantities_belong_to_their_draws(vectorized):
    def loglikelihood(p):
        if not vectorized and p["x"] < -1:
            return -np.inf
        return observed(p), {"square": p["x"] ** 2, "pair": np.stack([p["x"], -p["x"]], -1)}

    model = from_numpy(loglikelihood, NORMAL, vectorized=vectorized)
    result = pa.infer(KEY, *model)
    draws = model.constrain(result.particles)
    np.testing.assert_allclose(result.derived["square"], draws["x"] ** 2)
    np.testing.assert_allclose(result.derived["pair"][:, 1], -draws["x"])
    np.testing.assert_allclose(result.loglikelihoods, observed(draws))


def test_calls_are_counted_and_within_the_budget():
    counted = Counted()
    result = pa.infer(KEY, *from_numpy(counted, NORMAL))
    assert result.num_evaluations == len(counted.seen)
    for budget in (600, 900):
        counted = Counted(lambda p: log_normal(2, p["x"], 1e-9))
        options = {"max_evaluations": budget, "num_particles": 256, "throw": False}
        result = pa.infer(KEY, *from_numpy(counted, NORMAL), **options)
        assert result.status == pa.Status.HEAVY_TAILS and np.isnan(result.log_evidence)
        assert budget - 3 <= result.num_evaluations == len(counted.seen) <= budget


def test_a_posterior_across_the_seam_is_one_mode():
    prior = {"phase": stats.uniform(0, 2 * np.pi)}
    model = from_numpy(lambda p: 50 * np.cos(p["phase"]), prior, periodic=["phase"])
    result = pa.infer(KEY, *model)
    assert_right(result, np.log(special.i0(50)))
    assert np.mean(model.constrain(result.particles)["phase"] > 3) == pytest.approx(0.5, abs=0.1)


def test_a_posterior_beyond_the_cube_is_refused_and_distributions_reach_it():
    with pytest.raises(pa.InferenceError, match="BEYOND_PRIOR"):
        pa.infer(KEY, *from_numpy(lambda x: log_normal(24, x[0]), special.ndtri, 1))
    result = pa.infer(KEY, *from_numpy(lambda x: log_normal(24, x[0]), [stats.norm()]))
    assert_right(result, log_normal(24, 0, 2**0.5))


def test_nan_near_the_posterior_shows_the_parameters():
    model = from_numpy(lambda p: np.nan if p["x"] > 101 else 0.0, {"x": stats.norm(100)})
    with pytest.raises(pa.InferenceError, match=r"(?s)INVALID_DENSITY.*'x': array\(101\."):
        pa.infer(KEY, *model)
    result = pa.infer(KEY, *model, on_nan="reject")
    assert_right(result, special.log_ndtr(1))
    assert result.nan_share == pytest.approx(special.ndtr(-1), abs=0.07)


@pytest.mark.parametrize(
    ("arguments", "options", "words"),
    [
        ((observed, special.ndtri), {}, "needs ndim"),
        ((observed, {"x": stats.multivariate_normal()}), {}, "with quantiles"),
        ((observed, {"x": stats.norm(0, -1)}), {}, "invalid parameters"),
        ((observed, lambda u: None, 2), {}, "returned None"),
        ((observed, lambda u: np.array([u[0], u[1]]), 2), {"vectorized": True}, "by itself"),
        ((observed, NORMAL), {"periodic": ["y"]}, "periodic names"),
        ((observed, NORMAL), {"pool": 0}, "pool"),
        ((NORMAL, observed), {}, "must be a function"),
    ],
)
def test_bad_arguments_are_named(arguments, options, words):
    with pytest.raises((TypeError, ValueError), match=words):
        from_numpy(*arguments, **options)


@pytest.mark.parametrize(
    ("function", "vectorized", "words"),
    [
        (lambda p: None, False, "must be real numbers"),
        (lambda p: (0.0, "text"), False, "Derived quantities"),
        (lambda p: observed(p).sum(), True, "one number for each"),
    ],
)
def test_bad_returns_are_named(function, vectorized, words):
    with pytest.raises(pa.LikelihoodError, match=words):
        pa.infer(KEY, *from_numpy(function, NORMAL, vectorized=vectorized))


@pytest.mark.extended
def test_every_kind_of_pool_gives_the_serial_result():
    data, parent = {"y": 0.0}, (os.getpid(), threading.get_ident())
    loglikelihood = lambda p: (
        log_normal(data["y"], p["x"]),
        (os.getpid(), threading.get_ident()) != parent,
    )
    own = from_numpy(loglikelihood, NORMAL, pool=2)
    pa.infer(KEY, *own)
    data["y"] = 2.0  # The workers must not keep the old data.
    serial = pa.infer(KEY, *from_numpy(loglikelihood, NORMAL))
    spawn = multiprocessing.get_context("spawn")
    with concurrent.futures.ThreadPoolExecutor(2) as threads, spawn.Pool(2) as processes:
        for model in (
            own,
            *(from_numpy(loglikelihood, NORMAL, pool=x) for x in (threads, processes)),
        ):
            result = pa.infer(KEY, *model)
            assert result.log_evidence == serial.log_evidence and result.derived.all()


@pytest.mark.parametrize("options", [{}, {"vectorized": True}, {"pool": 2}])
def test_an_exception_comes_with_its_traceback_and_parameters(options):
    def fragile_solver(p):
        if np.any(p["x"] > 2.5):
            raise ArithmeticError("diverged")
        return -(p["x"] ** 2)

    with pytest.raises(pa.LikelihoodError, match=r"(?s)fragile_solver.*diverged") as caught:
        pa.infer(KEY, *from_numpy(fragile_solver, NORMAL, **options))
    assert caught.value.parameters["x"] > 2.5


@pytest.mark.extended
def test_a_dead_worker_is_traced_to_its_parameters():
    crashes = lambda p: os._exit(3) if p["x"] > 2.5 else 0.0
    with pytest.raises(pa.LikelihoodError, match="A worker failed") as caught:
        pa.infer(KEY, *from_numpy(crashes, NORMAL, pool=2))
    assert caught.value.parameters["x"] > 2.5


@pytest.mark.parametrize(("fails_at", "has_folder"), [(100, True), (1400, True), (700, False)])
def test_no_finished_call_is_lost(tmp_path, fails_at, has_folder):
    function = lambda p: (observed(p), p["x"])
    whole, first, second = Counted(function), Counted(function, fails_at), Counted(function)
    expected = pa.infer(KEY, *from_numpy(whole, NORMAL))
    with pytest.raises(pa.LikelihoodError) as caught:
        pa.infer(KEY, *from_numpy(first, NORMAL), checkpoint=tmp_path if has_folder else None)
    if not has_folder:
        caught.value.save(tmp_path)
    result = pa.infer(KEY, *from_numpy(second, NORMAL), checkpoint=tmp_path)
    assert first.seen + second.seen[2:] == whole.seen  # Two calls recognise the problem.
    assert result.num_evaluations == len(first.seen) + len(second.seen)
    assert result.log_evidence == expected.log_evidence
    np.testing.assert_array_equal(result.derived, expected.derived)
    with pytest.raises(pa.CheckpointError, match="other densities"):
        pa.infer(KEY, *from_numpy(lambda p: p["x"], NORMAL), checkpoint=tmp_path)


KILLED = """
import os, sys, jax, probjax_ais as pa
from scipy import stats
count = 0
def loglikelihood(p):
    global count
    if (count := count + 1) == 1200:
        os.kill(os.getpid(), 9)
    return stats.norm.logpdf(2, p["x"], 1e-3)
model = pa.interop.from_numpy(loglikelihood, {"x": stats.norm()})
pa.infer(jax.random.key(0), *model, checkpoint=sys.argv[1])
"""


@pytest.mark.extended
def test_a_killed_job_repeats_less_than_a_batch(tmp_path):
    assert subprocess.run([sys.executable, "-c", KILLED, tmp_path]).returncode == -signal.SIGKILL
    counted = Counted(lambda p: log_normal(2, p["x"], 1e-3))
    result = pa.infer(jax.random.key(0), *from_numpy(counted, NORMAL), checkpoint=tmp_path)
    assert_right(result, log_normal(2, 0))
    assert 0 <= 1200 + len(counted.seen) - result.num_evaluations < 200


@pytest.mark.extended
def test_annealing_takes_the_model_too():
    counted = Counted(lambda p: (observed(p), p["x"]))
    model = from_numpy(counted, NORMAL)
    result = pa.infer(KEY, *model, move=pa.pcn())
    assert_right(result)
    assert result.num_evaluations == len(counted.seen)
    np.testing.assert_array_equal(result.derived, model.constrain(result.particles)["x"])
    with pytest.raises(pa.LikelihoodError, match="the solver diverged"):
        pa.infer(KEY, *from_numpy(Counted(fails_at=600), NORMAL), move=pa.pcn())

    kernel = pa.smc(model.logprior, model.loglikelihood, move=pa.pcn(), target_ess=0.5)
    state = kernel.init(KEY, jax.vmap(model.sample_prior)(jax.random.split(KEY, 1000)))
    run = pa.run(KEY, kernel, state, kernel.init_params(state), 10)
    assert run.log_evidence == pytest.approx(LOG_Z, abs=0.2)


@pytest.mark.extended
@pytest.mark.parametrize("npool", [1, 2])
def test_bilby_finds_the_sampler(tmp_path, npool):
    bilby = pytest.importorskip("bilby")
    from bilby.core.prior import Constraint, PriorDict, Uniform

    class Likelihood(bilby.Likelihood):
        def log_likelihood(self, parameters):
            p = parameters
            return log_normal(p["a"], 2, 0.1) + log_normal(p["b"], p["c"], 0.1) + np.cos(p["phase"])

    priors = {"a": Uniform(-5, 5), "b": Uniform(-5, 5), "c": 1.0, "gap": Constraint(0, 10)}
    priors["phase"] = Uniform(0, 2 * np.pi, boundary="periodic")
    priors = PriorDict(priors, conversion_function=lambda p: p | {"gap": p["a"] - p["b"]})
    options = {"sampler": "probjax_ais", "outdir": str(tmp_path), "npool": npool, "seed": 0}
    result = bilby.run_sampler(Likelihood(), priors, **options)
    assert result.log_evidence == pytest.approx(np.log(special.i0(1) / 50), abs=0.1)
    assert result.posterior["b"].mean() == pytest.approx(1, abs=0.03)
    stored = bilby.read_in_result(outdir=str(tmp_path), label="label")
    assert (stored.sampler, stored.log_evidence) == ("probjax_ais", result.log_evidence)


def test_a_replay_fails_on_nan_near_the_posterior():
    prior = {"x": stats.norm(0, 10)}
    plan = pa.infer(KEY, *from_numpy(observed, prior)).plan
    model = from_numpy(lambda p: np.nan if p["x"] > 3 else observed(p), prior)
    assert pa.infer(KEY, *model, plan=plan, throw=False).status == pa.Status.INVALID_DENSITY


def test_a_likelihood_that_was_not_logged_gets_a_warning():
    with pytest.warns(UserWarning, match="before its log"):
        pa.infer(KEY, *from_numpy(lambda p: np.exp(observed(p)), NORMAL))
