"""`infer` on models with exact answers.

The models here are branches of one function, so that they share their compiled programs.
"""

import warnings
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.stats import cauchy, norm
from jax.tree_util import Partial
from scipy import integrate, special, stats

import probjax_ais as pa
from tests.helpers import G_LOG_Z, KEY, assert_estimates, compilations, normal_prior, observe_two

NUM_ON_HOST = 4
SCALES = np.array([1e-6, 1.0, 1e4], np.float32)


class Case(NamedTuple):
    """A model in three coordinates. `transform` turns standard normal draws into the prior's."""

    loglikelihood: Callable
    log_evidence: float = np.nan
    logprior: Callable = normal_prior
    transform: Callable = lambda z: z


def first_only(logprior, transform):
    return {
        "logprior": lambda x: logprior(x[0]) + normal_prior(x[1:]),
        "transform": lambda z: z.at[0].set(transform(z[0])),
    }


def sharp(x):
    """Far too narrow for plain draws of the prior, so pilots and a reference must do the work."""
    return norm.logpdf(0.5, x, 0.02).sum()


def two_modes(x):
    wide, narrow = norm.logpdf(x, 1, 0.1).sum(), norm.logpdf(x, -1, 0.03).sum()
    return jnp.logaddexp(wide, np.log(2) + narrow) - normal_prior(x)


def funnel(x):
    return (
        norm.logpdf(x[0], 0, 3) + norm.logpdf(x[1:], 0, jnp.exp(x[0] / 2)).sum() - normal_prior(x)
    )


def double_wells(x):
    return jnp.sum(-(x**4) + 6 * x**2 + x / 2)


def swappable(x):
    """Either of two coordinates is pinned. Moves tuned to one mode are too wide for the other."""
    modes = norm.logpdf(x[:2], 1.5, 0.001) - norm.logpdf(x[:2])
    return jnp.logaddexp(*modes)


def with_nan_gradient(x):
    return sharp(x) + jnp.where(x[0] > 100, jnp.sqrt(x[0] - 100), 0)


def quadrature(density, low=-np.inf, high=np.inf):
    return np.log(integrate.quad(density, low, high)[0])


EXPONENTIAL = first_only(lambda x: jnp.where(x > 0, -x, -jnp.inf), lambda z: -norm.logcdf(z))
SHARP_ONE = stats.norm.logpdf(0.5, 0, np.hypot(1, 0.02))
SHARP = 3 * SHARP_ONE
CASES = {
    "G": Case(lambda x: observe_two(x[0]), G_LOG_Z),
    "sharp": Case(sharp, SHARP),
    "piled at a bound": Case(lambda x: -100 * x[0], -4.61512, **EXPONENTIAL),
    "vague prior": Case(
        lambda x: norm.logpdf(0.0, x[0], 0.01),
        -10.12928,
        **first_only(lambda x: norm.logpdf(x, 0, 1e4), lambda z: 1e4 * z),
    ),
    "constant": Case(lambda x: -7.5, -7.5),
    "indicator": Case(lambda x: jnp.where(x[0] > 1, 0.0, -jnp.inf), -1.84102),
    "rare event": Case(lambda x: jnp.where(x[0] > 3.5, 0.0, -jnp.inf), stats.norm.logsf(3.5)),
    "NaN outside": Case(lambda x: 3 * jnp.log(x[0]) - x[0] - np.log(6), -2.77259, **EXPONENTIAL),
    "rescaled": Case(
        lambda x: observe_two(x / SCALES),
        3 * G_LOG_Z,
        lambda x: normal_prior(x / SCALES),
        lambda z: z * SCALES,
    ),
    "ridge": Case(lambda x: norm.logpdf(1.0, x[0] + x[1], 0.001), -1.51551),
    "shifted": Case(lambda x: sharp(x) + 1e4, SHARP + 1e4),
    "no constant": Case(sharp, SHARP, lambda x: -jnp.sum(x**2) / 2),
    "nearly normalised": Case(sharp, SHARP, lambda x: normal_prior(x) + 0.01),
    "half normal": Case(
        sharp,
        SHARP + np.log(2),
        **first_only(lambda x: jnp.where(x > 0, norm.logpdf(x), -jnp.inf), jnp.abs),
    ),
    "sorted": Case(
        lambda x: norm.logpdf(np.array([0.2, 0.5, 0.8]), x, 0.01).sum(),
        np.log(6),
        lambda x: jnp.where(jnp.all(jnp.diff(x, prepend=0, append=1) >= 0), 0.0, -jnp.inf),
        lambda z: jnp.sort(norm.cdf(z)),
    ),
    "two modes": Case(two_modes, np.log(3)),
    "swappable": Case(swappable, np.log(2)),
    "funnel": Case(funnel, 0.0),
    "double wells": Case(
        double_wells,
        3 * quadrature(lambda x: np.exp(-(x**4) + 6 * x**2 + x / 2) * stats.norm.pdf(x)),
    ),
    "parabola": Case(
        lambda x: norm.logpdf(x[1] - x[0] ** 2, -1, 0.02),
        quadrature(lambda a: stats.norm.pdf(a) * stats.norm.pdf(a**2 - 1, 0, np.hypot(1, 0.02))),
    ),
    "heavy tails": Case(
        lambda x: sharp(x[1:]),
        2 * SHARP_ONE,
        **first_only(cauchy.logpdf, lambda z: jnp.tan(np.pi / 2 * jax.lax.erf(z / 2**0.5))),
    ),
}
SOUND = list(CASES)
CASES |= {
    "nowhere": Case(lambda x: -jnp.inf),
    "NaN": Case(lambda x: jnp.where(x[0] < 2, jnp.nan, sharp(x))),
    "NaN far away": Case(
        lambda x: jnp.where(x[0] < stats.norm.ppf(0.02), jnp.nan, sharp(x)), SHARP
    ),
    "infinite": Case(lambda x: jnp.where(x[0] > 1, jnp.inf, 0.0)),
    "rounded away": Case(lambda x: observe_two(x[0]) + 1e8),
    "shifted sampler": Case(sharp, transform=lambda z: z + 1),
    "wide sampler": Case(sharp, transform=lambda z: 2 * z),
    "slightly wide sampler": Case(sharp, transform=lambda z: z.at[1].multiply(1.2)),
    "not logged": Case(lambda x: norm.pdf(2.0, x[0])),
    "narrow sampler": Case(sharp, transform=lambda z: z / 2),
    "folded sampler": Case(sharp, transform=jnp.abs),
    "unbounded sampler": Case(sharp, logprior=EXPONENTIAL["logprior"]),
    "NaN gradient": Case(with_nan_gradient, SHARP),
    "infinite evidence": Case(lambda x: 0.5 * x[0] ** 2),
}


def logprior(index, x):
    return jax.lax.switch(index, [case.logprior for case in CASES.values()], x)


def loglikelihood(index, x):
    return jax.lax.switch(index, [case.loglikelihood for case in CASES.values()], x)


def sample_prior(index, key):
    z = jax.random.normal(key, (3,))
    return jax.lax.switch(index, [case.transform for case in CASES.values()], z)


def infer(name, seed=0, **options):
    model = (Partial(f, list(CASES).index(name)) for f in (logprior, loglikelihood, sample_prior))
    return pa.infer(jax.random.key(seed), *model, **options)


@jax.jit
def _compiled(index, key, plan=None, max_evaluations=1e8):
    model = (Partial(f, index) for f in (logprior, loglikelihood, sample_prior))
    return pa.infer(key, *model, plan=plan, max_evaluations=max_evaluations)


def replicates(name, count):
    """Return that many results: the first few from the host, and the rest from one program."""
    index, seeds = list(CASES).index(name), range(NUM_ON_HOST, count)
    on_host = [infer(name, seed) for seed in range(NUM_ON_HOST)]
    results = on_host + [_compiled(index, jax.random.key(seed), None, 1e8) for seed in seeds]
    assert all(result.status == pa.Status.OK for result in results)
    return results


def assert_right(result, name):
    error = float(result.log_evidence) - CASES[name].log_evidence
    assert abs(error) <= 4 * result.log_evidence_stderr < 0.2, (name, result)


@pytest.mark.parametrize("name", SOUND)
def test_a_plain_call_is_right(name):
    assert_right(infer(name), name)


@pytest.mark.extended
@pytest.mark.parametrize("name", SOUND)
def test_evidence_and_error_bar_are_right(name):
    results = replicates(name, 24)
    errors = np.array([result.log_evidence for result in results], float) - CASES[name].log_evidence
    stderrs = np.array([result.log_evidence_stderr for result in results])
    assert stderrs.max() <= 0.05
    if name == "constant":
        assert not errors.any()
    elif name == "shifted":  # Its only error is the rounding of the result.
        assert np.all(np.abs(errors) < stderrs)
    elif name == "ridge":  # Its reference is exact, so the bar is mostly that of rounding.
        assert np.all(np.abs(errors) < 3 * stderrs) and stderrs.max() < 1e-3
    else:
        assert_estimates(errors, 0.0, 0.012)
        assert 0.5 < np.sqrt(np.mean((errors / stderrs) ** 2)) < 1.5


@pytest.mark.extended
@pytest.mark.parametrize(
    ("name", "statistic", "exact"),
    [
        ("G", lambda x: (x[:, 0] - 1) ** 2, 0.5),
        ("indicator", lambda x: x[:, 0], 1.52514),
        ("NaN outside", lambda x: x[:, 0], 2.0),
        ("rescaled", lambda x: (x / SCALES).mean(axis=1), 1.0),
        ("ridge", lambda x: (x[:, 0] - x[:, 1]) ** 2, 2.0),
        ("shifted", lambda x: ((x[:, 0] - 0.5) / 0.02) ** 2, 1.0),
        ("two modes", lambda x: x[:, 0] < 0, 2 / 3),
        ("funnel", lambda x: x[:, 0] ** 2 / 9, 1.0),
    ],
)
def test_draws_are_right_and_worth_what_they_claim(name, statistic, exact):
    results = replicates(name, 40)
    values = np.array([statistic(np.asarray(result.particles, float)) for result in results])
    assert_estimates(values.mean(axis=1), exact, 0.03)
    assert_estimates(values[:, :100].mean(axis=1), exact, 0.08)  # Their order carries nothing.
    claimed = np.mean([result.num_effective_draws for result in results])
    assert 400 < claimed < 2 * values.var() / values.mean(axis=1).var()


def test_loglikelihoods_belong_to_the_draws():
    for name in ("G", "sharp", "ridge"):
        result = infer(name)
        expected = jax.vmap(CASES[name].loglikelihood)(result.particles)
        np.testing.assert_allclose(result.loglikelihoods, expected, atol=1e-3)


def test_easy_model_needs_no_pilot_and_a_sharp_one_gets_a_reference():
    easy, hard = infer("G"), infer("sharp")
    assert (easy.plan.origin, easy.plan.num_steps) == (pa.Origin.PRIOR, 0)
    assert easy.num_evaluations - 3 / easy.search_reach < 10_000
    assert hard.plan.origin == pa.Origin.FITTED


def test_new_data_and_numbers_do_not_recompile():
    infer("G")
    with compilations() as compiled:
        infer("sharp", 1, tolerance=1, max_evaluations=10**6)
        result = infer("sharp", max_evaluations=np.inf)
    assert_right(result, "sharp")
    assert not compiled


@pytest.mark.parametrize("name", ["G", "piled at a bound", "half normal"])
def test_tighter_tolerance_is_met(name):
    result = infer(name, tolerance=0.002)
    assert result.log_evidence_stderr <= 0.002
    assert_right(result, name)


@pytest.mark.extended
@pytest.mark.parametrize(("name", "budget"), [("G", 5000), ("piled at a bound", 300_000)])
def test_spent_budget_warns_and_gives_a_wider_bar(name, budget):
    with pytest.warns(UserWarning, match="raise max_evaluations"):
        result = infer(name, tolerance=1e-4, max_evaluations=budget)
    assert 0.8 * budget < result.num_evaluations <= budget
    assert_right(result, name)


@pytest.mark.extended
@pytest.mark.parametrize("name", ["G", "sharp", "two modes", "funnel", "ridge", "rare event"])
def test_any_budget_is_kept_and_gives_no_wrong_answer(name):
    for seed, budget in enumerate(np.geomspace(1100, 1e6, 24)):
        with warnings.catch_warnings(action="ignore"):
            result = infer(name, seed, max_evaluations=budget, throw=False)
        assert result.num_evaluations <= budget
        if result.status == pa.Status.OK:
            error = result.log_evidence - CASES[name].log_evidence
            assert abs(error) < 4.5 * result.log_evidence_stderr, (budget, result)
    assert result.status == pa.Status.OK


@pytest.mark.parametrize(
    ("name", "status"),
    [
        ("nowhere", "ZERO_WEIGHTS"),
        ("NaN", "INVALID_DENSITY"),
        ("infinite", "INVALID_DENSITY"),
        ("shifted sampler", "PRIOR_MISMATCH"),
        ("wide sampler", "PRIOR_MISMATCH"),
        ("narrow sampler", "PRIOR_MISMATCH"),
        ("folded sampler", "PRIOR_MISMATCH"),
        ("unbounded sampler", "OUTSIDE_SUPPORT|PRIOR_MISMATCH"),
    ],
)
def test_failure_is_quick_and_named(name, status):
    with pytest.raises(pa.InferenceError, match=status) as caught:
        infer(name)
    result = caught.value.result
    assert result.num_evaluations < 2 * (
        100_000 if name == "nowhere" else 2000
    )  # In both precisions.
    assert np.isnan(result.log_evidence_stderr)
    assert np.isneginf(result.log_evidence) if name == "nowhere" else np.isnan(result.log_evidence)
    assert result.summary().startswith(caught.value.status.name)
    with pytest.raises(ValueError, match=f"'bad'. failed with ({status})"):
        pa.compare({"good": infer("G"), "bad": result})


@pytest.mark.extended
def test_a_posterior_that_is_rounded_away_is_found_in_float64_or_else_reported():
    result = infer("rounded away")
    assert abs(result.particles[:, 0].mean() - 1) < 0.15 and result.particles.dtype == np.float64
    index = list(CASES).index("rounded away")
    assert _compiled(index, KEY, None, 1e8).status == pa.Status.PRECISION_LOST


def test_a_sampler_that_is_a_fifth_too_wide_in_one_coordinate_never_passes():
    for seed in range(20):
        assert infer("slightly wide sampler", seed, throw=False).status == pa.Status.PRIOR_MISMATCH


def test_a_likelihood_that_was_not_logged_gets_a_warning():
    with pytest.warns(UserWarning, match="must return the logarithm") as caught:
        infer("not logged")
    assert caught[0].filename == __file__


def test_a_first_call_compiles_only_the_model():
    model = normal_prior, sharp, lambda key: jax.random.normal(key, (2,))
    with compilations() as compiled:
        result = pa.infer(KEY, *model)
    assert result.plan.origin == pa.Origin.FITTED and len(compiled) == 3, compiled


@pytest.mark.extended
def test_the_host_and_a_compiled_program_return_the_same_types():
    types = [jax.tree.map(lambda x: (x.shape, x.dtype), r) for r in replicates("sharp", 5)]
    assert types[0] == types[-1]


@pytest.mark.extended
def test_infinite_evidence_gets_no_error_bar():
    for seed in range(40):  # A few runs settle where rounding makes a peak.
        result = _compiled(list(CASES).index("infinite evidence"), jax.random.key(seed), None, 2e6)
        assert result.status != pa.Status.OK


def test_nan_shows_a_particle_or_counts_as_zero():
    with pytest.raises(pa.InferenceError, match="One such particle") as caught:
        infer("NaN")
    assert caught.value.result.offender[0] < 2
    for on_nan, dtype in ("reject", "float32"), ("raise", "float64"):
        result = infer("NaN far away", on_nan=on_nan)
        assert_right(result, "NaN far away")
        assert 0.005 < result.nan_share < 0.04 and result.particles.dtype == dtype
        assert "NaN counted as zero" in result.summary()


def test_nan_gradient_switches_to_pcn_and_says_so():
    with pytest.warns(UserWarning, match="no usable gradient"):
        result = infer("NaN gradient")
    assert_right(result, "NaN gradient")
    assert "pcn" in result.summary()


@pytest.mark.extended
@pytest.mark.parametrize("name", ["G", "half normal", "heavy tails"])
def test_replay_is_unbiased_and_has_no_pilot(name):
    plan = infer(name).plan
    seeds, index = range(1, 201), list(CASES).index(name)
    results = [infer(name, seed, plan=plan, throw=False) for seed in seeds[:NUM_ON_HOST]]
    results += [_compiled(index, jax.random.key(seed), plan) for seed in seeds[NUM_ON_HOST:]]
    ratios = np.exp([float(r.unchecked_log_evidence) - CASES[name].log_evidence for r in results])
    assert_estimates(ratios, 1.0, 0.003)
    if plan.num_steps == 0:
        assert (
            results[0].num_evaluations == plan.num_runs + plan.num_particles
        )  # With rounding's test.


def test_replay_that_fails_a_check_still_corrects_for_the_mass():
    plan = infer("no constant").plan
    mixture = plan.prior_mass.route.source.fitted.mixture
    # A reference far too narrow for the prior gives its mass heavy tails.
    parts = mixture.parts._replace(
        root=mixture.parts.root / 2,
        inverse_root=mixture.parts.inverse_root * 2,
        log_peak=mixture.parts.log_peak + np.log(8, dtype=np.float32),
    )
    spoiled = jax.tree.map(
        lambda x: parts if x is mixture.parts else x, plan, is_leaf=lambda x: x is mixture.parts
    )
    results = [infer("no constant", seed, plan=spoiled, throw=False) for seed in range(20)]
    failed = [r.unchecked_log_evidence for r in results if r.status == pa.Status.HEAVY_TAILS]
    assert len(failed) > 10 and abs(np.median(failed) - SHARP) < 1


def test_plan_of_another_model_is_refused():
    with pytest.raises(ValueError, match="plan does not fit"):
        pa.infer(KEY, normal_prior, observe_two, jax.random.normal, plan=infer("G").plan)


def test_summary_and_repr():
    result = infer("rescaled")
    lines = result.summary(max_rows=2).splitlines()
    assert float(lines[0].split()[3]) == pytest.approx(float(result.log_evidence), abs=1e-3)
    assert lines[-3].startswith("x[0]") and lines[-1] == "... and 1 more"
    assert float(lines[-3].split()[1]) == pytest.approx(
        float(result.particles[:, 0].mean()), rel=0.01
    )
    assert "status=OK" in repr(result)
    batch = jax.tree.map(lambda leaf: leaf[None], result)
    assert "log_evidence" in repr(batch)
    with pytest.raises(ValueError, match="batch of results"):
        batch.summary()


def test_compare_has_the_errors_that_simulation_gives():
    results = {name: infer(name, seed) for seed, name in enumerate(["G", "indicator", "ridge"])}
    odds = {"G": 4.0, "indicator": 1.0, "ridge": 2.0}
    comparison = pa.compare(results, prior_odds=odds)
    means, stderrs = np.array([[r.log_evidence, r.log_evidence_stderr] for r in results.values()]).T
    logs = np.random.default_rng(0).normal(means, stderrs, (200_000, 3))
    probabilities = special.softmax(logs + np.log(list(odds.values())), axis=1)
    factors = logs - logs[:, 2:]
    expected = factors.mean(0), factors.std(0), probabilities.mean(0), probabilities.std(0)
    for field, values in zip(comparison, expected, strict=True):
        np.testing.assert_allclose(list(field.values()), values, rtol=0.01)
    traced = jax.jit(pa.compare)({**results, "bad": infer("nowhere", throw=False)})
    assert np.isnan(list(traced.probability.values())).all()
