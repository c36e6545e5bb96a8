"""Adaptive importance sampling, which `infer` uses for a model without a gradient."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

import probjax_ais as pa
from benchmarks.black_box.targets import TARGETS, Target, log_normal
from probjax_ais.inference.importance import rounds
from probjax_ais.inference.importance.flow import Flow, fit_flow
from probjax_ais.inference.importance.layers import Affine, Circles, Cube, Geometry
from probjax_ais.inference.importance.weighted import Weighted
from tests.helpers import KEY

NORMAL, UNIT = stats.norm(), stats.uniform()
CASES = {
    "a wide prior": Target([stats.norm(0, 1e4)], lambda x: log_normal(0, x, 0.01), -10.12928),
    "a constant": Target([NORMAL] * 2, lambda x: np.full(len(x), 3.0), 3.0),
    "a wall": Target([NORMAL], lambda x: np.where(x[:, 0] > 1, 0, -np.inf), -1.84102),
    "a thin ridge": Target(
        [NORMAL] * 2, lambda x: log_normal(1, x[:, :1] + x[:, 1:], 1e-3), -1.51551
    ),
    "poles": Target([UNIT] * 2, lambda x: stats.beta.logpdf(x, [0.7, 0.15], [1.3, 0.8]).sum(1), 0),
    "a penalty": Target(
        [UNIT] * 2, lambda x: np.where(x[:, 0] < 0.002, -x[:, 1], -1e30), np.log(0.002 * 0.63212)
    ),
    "a plateau": Target([UNIT] * 2, lambda x: np.where(x.max(1) < 0.05, 0.0, -50), np.log(0.0025)),
    "far NaN": Target(
        [NORMAL], lambda x: np.where(x[:, 0] < 0, np.nan, log_normal(2, x, 0.1)), -2.90411
    ),
    **{name: TARGETS[name]() for name in ("Neal's mixture", "Rosenbrock pairs", "eight schools")},
}


def solve(target, key=KEY, **options):
    model = pa.interop.from_numpy(target.loglikelihood, target.marginals, vectorized=True)
    return pa.infer(key, *model, **options)


def assert_right(result, exact):
    assert result.log_evidence_stderr < 0.05
    assert abs(result.log_evidence - exact) < 5 * result.log_evidence_stderr


def on_host(function):
    return lambda x: jax.pure_callback(function, x, x, vmap_method="broadcast_all")


@pytest.mark.parametrize("name", CASES)
def test_exact_answers(name):
    result = solve(CASES[name])
    assert_right(result, CASES[name].log_evidence)
    assert result.num_effective_draws >= 500 and result.num_evaluations < 20_000


@pytest.mark.parametrize("seed", range(3))
def test_a_flow_draws_from_its_density(seed):
    rng = np.random.default_rng(seed)
    z = rng.standard_normal((3000, 4))
    z[:, 1], z[:, 2] = z[:, 0] ** 2 + z[:, 1] / 3, np.sign(z[:, 2]) + z[:, 2] / 5
    points = np.column_stack([z[:, 0] / 5, z[:, 1:3], z[:, 3] * np.exp(z[:, 0] / 2) / 20 % 1])
    geometry = Geometry(Circles(np.array([3]), np.zeros(1), np.ones(1)), Cube(np.array([0])))
    flow, other = (
        fit_flow(Weighted.of(x, np.ones(1500)), geometry)[0] for x in np.split(points, 2)
    )
    np.testing.assert_allclose(
        geometry.circles.wrap(flow.place(flow.latent(points)[0])), points, atol=1e-7
    )
    other = Flow((*other.layers, Affine(np.full(4, 0.5), np.eye(4))))
    chances = []  # That a draw of one passes for the other's, which is the same both ways.
    with np.errstate(all="ignore"):
        for own, rival in (flow, other), (other, flow):
            draws = own.draw(rng, 40_000, 4)
            odds = rival.logdensity(draws) - own.logdensity(draws)
            chances.append(np.nan_to_num(special.expit(odds)))
    gaps = chances[0] - chances[1]
    assert abs(gaps.mean()) < 5 * stats.sem(gaps) < 0.01 and np.mean(chances) > 0.3


@pytest.mark.parametrize(
    ("value", "status"),
    [(-np.inf, "ZERO_WEIGHTS"), (np.nan, "INVALID_DENSITY"), (np.inf, "INVALID_DENSITY")],
)
def test_a_likelihood_without_values_fails(value, status):
    with pytest.raises(pa.InferenceError, match=status):
        solve(Target([NORMAL], lambda x: np.full(len(x), value), 0), max_evaluations=3000)


@pytest.mark.extended
def test_a_saved_plan_replays_without_bias(tmp_path):
    target = CASES["Neal's mixture"]
    pa.save(tmp_path, solve(target))
    plan = pa.load(tmp_path).plan
    replays = [solve(target, key, plan=plan, throw=False) for key in jax.random.split(KEY, 30)]
    assert max(x.num_evaluations for x in replays) <= plan.num_runs
    ratios = np.exp([x.unchecked_log_evidence - target.log_evidence for x in replays])
    assert abs(ratios.mean() - 1) < 5 * stats.sem(ratios) < 0.03


def test_a_larger_budget_goes_on_from_a_checkpoint(tmp_path):
    target = CASES["a wide prior"]
    short = solve(target, max_evaluations=1100, checkpoint=tmp_path, throw=False)
    assert short.status == pa.Status.HEAVY_TAILS
    assert_right(solve(target, checkpoint=tmp_path), target.log_evidence)


@pytest.mark.parametrize("is_wide", [False, pytest.param(True, marks=pytest.mark.extended)])
def test_a_jax_model_with_bounds_a_circle_and_no_constant(is_wide):
    sizes = []
    seen = on_host(lambda x: (sizes.append(len(x)), np.asarray(x))[1])
    logprior = lambda p: jnp.where(p["rate"] > 0, -p["rate"], -jnp.inf) - p["x"] ** 2 / 2
    loglikelihood = lambda p: -100 * p["rate"] + 50 * jnp.cos(p["phase"]) + seen(p["x"])

    def sample_prior(key):
        u = jax.random.uniform(key, (3,), minval=1e-7)
        return {
            "rate": -jnp.log(u[0]),
            "phase": 2 * np.pi * u[1],
            "x": jax.scipy.special.ndtri(u[2]),
        }

    with jax.enable_x64(is_wide):
        support = {"phase": pa.support.periodic()}
        result = pa.infer(KEY, logprior, loglikelihood, sample_prior, support=support)
        assert_right(result, np.log(special.i0(50) / 101) + 0.5)
        assert result.particles["rate"].mean() == pytest.approx(1 / 101, rel=0.2)
    assert sum(sizes) == result.num_evaluations < 6000


@pytest.mark.extended
def test_a_jax_model_goes_on_in_float64():
    model = (
        lambda x: -(x**2) / 2,
        lambda x: 1e8 - jax.lax.while_loop(lambda y: y < 0, jnp.abs, x) ** 2,
    )
    result = pa.infer(KEY, *model, jax.random.normal)
    assert_right(result, 1e8 - np.log(3) / 2)


@pytest.mark.extended
def test_annealing_takes_over_when_the_rounds_stall(monkeypatch):
    monkeypatch.setattr(rounds, "_MAX_EFFORT", 0)
    result = solve(CASES["a thin ridge"])
    assert isinstance(result.plan, pa.Plan)
    assert_right(result, CASES["a thin ridge"].log_evidence)
