"""`diffusion_smc` with a model: exact answers, kinds of network, and failures."""

import dataclasses
from functools import partial

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.stats import norm
from jax.tree_util import Partial

import probjax_ais as pa
from benchmarks import mixture_prior as prior
from probjax_ais.neural import DiffusionModel, diffusion_guide
from tests.helpers import KEY, TOO_FEW, Spy, assert_estimates, assert_evidence, compilations, means

VP = pa.VPNoiseSchedule()
SCHEDULES = {"VP": VP, "VE": pa.VENoiseSchedule(), "discrete": pa.DiscreteNoiseSchedule.cosine()}
TIMES = np.asarray(VP.times(12))
LIKELIHOOD = Partial(prior.loglikelihood, 0.5)


def sample(guide, key=KEY, *, times=TIMES, size=256, params=None, throw=True, **options):
    sampler, fields = pa.diffusion_smc(guide, times, **options), ("ess", "resampled", "ancestors")
    state = sampler.init(key, size)
    return pa.run(key, sampler, state, params, len(times) - 1, collect=fields, throw=throw)


def replicate(guide, runs=64, allowed=(), **options):
    results = jax.jit(jax.vmap(partial(sample, guide, **options)))(jax.random.split(KEY, runs))
    assert set(np.asarray(results.status)) <= {pa.Status.OK, pa.Status.ZERO_WEIGHTS, *allowed}
    return results


def assert_exact(results, law, likelihood, size=1):
    log_evidence, mean = prior.answer(*law, likelihood)
    assert_evidence(results, size * log_evidence, max_stderr=0.03)
    assert_estimates(means(results), mean, max_stderr=0.015)


@pytest.mark.extended
@pytest.mark.parametrize("twist", ["exact", "no gradient", "plug-in", "absent", "bad"])
def test_every_twist_has_the_same_answer(twist):
    results = replicate(
        prior.guides(VP, 2, 0.5)[twist], runs=160, size=512, allowed=TOO_FEW * (twist == "plug-in")
    )
    results = results._replace(log_evidence=results.state.log_evidence)
    assert_exact(results, prior.sampled_law(VP, TIMES), prior.reading(0.5), size=2)


@pytest.mark.extended
@pytest.mark.parametrize(
    ("name", "step"), [("VE", {"multistep": False}), ("discrete", {"variance": "forward"})]
)
def test_schedules_and_steps(name, step, precision):
    schedule = SCHEDULES[name]
    times, model = schedule.times(12), prior.model(schedule, 1, **step)
    results = replicate(diffusion_guide(model, LIKELIHOOD), times=times)
    assert results.state.particles.dtype == results.log_evidence.dtype == precision
    assert_exact(results, prior.sampled_law(schedule, times, **step), prior.reading(0.5))


def test_two_particles_are_unbiased_though_the_twist_depends_on_both():
    guide = diffusion_guide(prior.model(VP, 1), LIKELIHOOD)
    results = replicate(guide, runs=4000, size=2, resampling_threshold=1.0, allowed=TOO_FEW)
    assert_evidence(
        results.state, prior.answer(*prior.sampled_law(VP, TIMES), prior.reading(0.5))[0]
    )


@pytest.mark.extended
def test_a_sharp_likelihood():
    times = VP.times(50)
    results = replicate(prior.guides(VP, 2, 0.05)["default"], runs=32, times=times, size=1024)
    assert_exact(results, prior.sampled_law(VP, times), prior.reading(0.05), size=2)
    assert 0.6 < np.std(results.log_evidence) / np.mean(results.log_evidence_stderr) < 1.4


def test_a_hard_constraint_that_no_early_estimate_meets():
    barrier = lambda x: jnp.where(x[0] > 0.9, jnp.log(x[0] - 0.9), -jnp.inf)
    results = replicate(diffusion_guide(prior.model(VP, 1), barrier))
    assert_exact(results, prior.sampled_law(VP, TIMES), lambda x: np.maximum(x - 0.9, 0))
    assert np.all(results.state.particles[results.state.log_weights > -np.inf] > 0.9)


def test_a_huge_penalty_is_a_hard_constraint():
    window = lambda x: jnp.where(jnp.abs(x[0] - 1.5) < 0.3, 0.0, -1e9)
    results = replicate(diffusion_guide(prior.model(VP, 1), window), size=1024)
    assert_exact(results, prior.sampled_law(VP, TIMES), lambda x: abs(x - 1.5) < 0.3)


class Slowed(pa.NoiseSchedule):
    """No pytree, and its network has a clock of its own."""

    t_min, t_max = 1e-3, 1.0

    def __init__(self, power):
        self.power = power

    def scales(self, t):
        return jnp.ones_like(t), 100 * t**self.power

    def network_time(self, t):
        return 999 * t


@pytest.mark.extended
def test_a_schedule_of_ones_own_and_its_changes():
    schedule = Slowed(None)
    network = Partial(lambda clock, _, x, t: prior.denoise(schedule, None, x, t / clock), 999.0)
    model = dataclasses.replace(
        DiffusionModel(network, schedule, (1,)), predicts="denoised", multistep=False
    )
    for schedule.power in (1.5, 2.0):
        result = sample(diffusion_guide(model, LIKELIHOOD, soften=False), size=16_384)
        exact, _ = prior.answer(
            *prior.sampled_law(schedule, TIMES, multistep=False), prior.reading(0.5)
        )
        assert abs(result.log_evidence - exact) < 0.05


@pytest.mark.extended
@pytest.mark.parametrize(("multistep", "low", "high"), [(False, 3, 5), (True, 10, np.inf)])
def test_the_grid_error_falls_with_the_step_or_its_square(multistep, low, high):
    truth = prior.answer(*prior.true_law(), prior.reading(0.5))[1]
    laws = (prior.sampled_law(VP, VP.times(count), multistep=multistep) for count in (20, 80))
    coarse, fine = (prior.answer(*law, prior.reading(0.5))[1] - truth for law in laws)
    assert low < abs(coarse / fine) < high


def test_a_reading_three_deviations_out_of_data_of_any_scale(precision):
    def network(scale, x, t):
        signal, noise = VP.scales(t)
        return noise * x / ((signal * scale) ** 2 + noise**2)

    for scale in (1.0, 0.3, 3.0):
        reading = Partial(lambda s, x: norm.logpdf(3.0, x / s, 0.1).sum(), scale)
        guide = diffusion_guide(DiffusionModel(network, VP, (20,)), reading)
        result = sample(guide, times=VP.times(50), size=1024, params=scale)
        assert abs(result.log_evidence + 20 * 5.3794) < 4 * result.log_evidence_stderr < 20 * 0.05


@pytest.mark.parametrize("schedule", SCHEDULES.values(), ids=SCHEDULES)
def test_every_kind_of_prediction_gives_the_same_clean_point(schedule):
    clean, z, t = jnp.array([0.3, -2.0]), jnp.array([1.0, 0.5]), schedule.times(4)[2]
    signal, noise = schedule.scales(t)
    outputs = {"noise": z, "score": -z / noise, "denoised": clean}
    for kind, output in {**outputs, "velocity": signal * z - noise * clean}.items():
        model = DiffusionModel(lambda params, x, t: params, schedule, (2,), predicts=kind, clip=1.5)
        denoised = model.denoise(output, signal * clean + noise * z, t)
        np.testing.assert_allclose(denoised, [0.3, -1.5], atol=1e-5)


@pytest.mark.parametrize("count", [1, 7, 999])
def test_a_schedule_makes_grids_that_the_sampler_takes(count):
    for schedule in (*SCHEDULES.values(), pa.DiscreteNoiseSchedule.scaled_linear()):
        times = pa.diffusion_smc(pa.Guide(abs, abs, schedule, ()), schedule.times(count)).times
        assert len(times) == count + 1
        np.testing.assert_allclose(times[::count], [schedule.t_max, schedule.t_min])


class LinenNet(nn.Module):
    @nn.compact
    def __call__(self, x, t):
        assert t.shape == x.shape[:1] and t.dtype == jnp.int32
        return jnp.tanh(nn.Dense(2)(x))


class EquinoxNet(eqx.Module):
    layer: eqx.nn.Linear
    activation: object
    size: int

    def __call__(self, x, t):
        return self.activation(self.layer(x)).reshape(self.size)


@pytest.mark.extended
def test_functions_and_modules_agree_and_their_weights_are_params():
    schedule, layer = SCHEDULES["discrete"], eqx.nn.Linear(2, 2, key=KEY)

    def plain(params, x, t):
        return jnp.tanh(params[0] @ x + params[1])

    def run(model, params=None):
        guide = diffusion_guide(model, LIKELIHOOD, soften=False)
        return sample(guide, times=schedule.times(5), params=params, throw=False).state.particles

    make = partial(DiffusionModel, schedule=schedule, shape=(2,), predicts="denoised")
    variables = {"params": {"Dense_0": {"kernel": layer.weight.T, "bias": layer.bias}}}
    module = make(EquinoxNet(layer, jnp.tanh, 2))
    expected = run(make(plain), (layer.weight, layer.bias))
    np.testing.assert_allclose(run(module), expected, atol=1e-4)
    linen = make(LinenNet(), params=variables, batched=True)
    np.testing.assert_allclose(run(linen), expected, atol=1e-4)

    weights = 2 * layer.weight, 2 * layer.bias
    with compilations() as compiled:
        doubled = run(make(plain), weights)
    assert not compiled and not np.allclose(doubled, expected, atol=0.1)
    params = jax.tree.map(lambda leaf: 2 * leaf, module.params)
    np.testing.assert_allclose(run(module, params), doubled, atol=1e-4)


class Convolution(eqx.Module):
    layer: eqx.nn.Conv1d

    def __call__(self, x, t):
        return self.layer(x)


def test_a_module_gets_inputs_of_its_own_dtype():
    module = Convolution(eqx.nn.Conv1d(1, 1, 3, padding=1, dtype=jnp.bfloat16, key=KEY))
    model = DiffusionModel(module, VP, (1, 4), predicts="denoised")
    assert model.denoise(model.params, jnp.ones((1, 4)), 0.5).dtype == jnp.float32


def test_one_evaluation_for_each_particle_and_step_in_batches_that_change_nothing():
    spy = Spy(lambda x: x)
    network = lambda params, x, t: prior.denoise(VP, params, spy(x), t)
    guide = diffusion_guide(DiffusionModel(network, VP, (1,), predicts="denoised"), LIKELIHOOD)
    batched = sample(guide, size=50, batch_size=16)
    assert len(spy.points) == 50 * 12 and max(map(len, spy.batches)) == 16
    whole = sample(diffusion_guide(prior.model(VP, 1), LIKELIHOOD), size=50)
    np.testing.assert_allclose(batched.state.particles, whole.state.particles, atol=1e-4)


def potential(kind, x):
    """By `kind`: a likelihood, 3, zero, NaN or +inf above 1, one lost to rounding, or a spike."""
    above = lambda value: jnp.where(x[0] > 1, value, 0.0)
    choices = LIKELIHOOD(x), 3.0, -jnp.inf, above(jnp.nan), above(jnp.inf), LIKELIHOOD(x) + 1e8
    return jnp.array([*choices, 1e5 * LIKELIHOOD(x) - 1e5 * LIKELIHOOD(1.0)])[kind]


class TestOneProgram:
    network = staticmethod(
        lambda params, x, t: prior.denoise(VP, None, x, t) + jnp.where(t < 0.3, params, 0)
    )

    def guide(self, kind):
        model = DiffusionModel(self.network, VP, (1,), predicts="denoised", params=0.0)
        return diffusion_guide(model, Partial(potential, kind))

    def test_the_trace(self):
        result = sample(self.guide(0), resampling_threshold=0.9)
        ess, resampled = result.trace["ess"], result.trace["resampled"]
        assert resampled.any() and not resampled[-1] and result.state.time == TIMES[-1]
        np.testing.assert_array_equal(resampled[:-1], ess[:-1] < 0.9)
        np.testing.assert_array_equal(
            resampled, np.any(result.trace["ancestors"] != np.arange(256), axis=1)
        )
        weights = np.exp(result.state.log_weights)
        np.testing.assert_allclose([weights.sum(), 256 * ess[-1] * weights @ weights], 1, rtol=1e-4)

    def test_a_constant_potential_is_the_evidence(self):
        np.testing.assert_allclose(sample(self.guide(1)).log_evidence, 3.0, atol=1e-5)

    def test_collapsed_weights_leave_the_estimate_in_the_state(self):
        with pytest.raises(pa.InferenceError, match="WEIGHTS_COLLAPSED") as error:
            sample(self.guide(6))
        result = error.value.result
        assert np.isnan(result.log_evidence) and np.isfinite(result.state.log_evidence)

    def test_zero_weights(self):
        result = sample(self.guide(2), throw=False)
        assert result.status == pa.Status.ZERO_WEIGHTS and result.log_evidence == -np.inf

    @pytest.mark.parametrize(
        ("kind", "message"),
        [(3, r"INVALID_DENSITY.*particle is \[[12]\."), (4, "INVALID_DENSITY")],
    )
    def test_a_bad_potential_keeps_the_last_good_state(self, kind, message):
        with pytest.raises(pa.InferenceError, match=message) as error:
            sample(self.guide(kind))
        result = error.value.result
        assert np.isnan(result.log_evidence) and result.state.time == TIMES[-2]

    def test_a_potential_that_is_rounded_away(self):
        result = sample(self.guide(5), throw=False)
        assert result.status == pa.Status.PRECISION_LOST and np.isnan(result.log_evidence)

    def test_nan_can_count_as_zero(self):
        result = sample(self.guide(3), on_nan="reject", size=8192)
        exact, _ = prior.answer(*prior.sampled_law(VP, TIMES), lambda x: x <= 1)
        assert abs(result.log_evidence - exact) < 0.04
        assert result.state.nan_share > 0

    def test_a_run_goes_on_after_its_network_is_mended_or_its_cap_is_raised(self):
        with pytest.raises(pa.InferenceError, match="INVALID_PREDICTION") as error:
            sample(self.guide(0), params=np.nan)
        state, sampler = error.value.result.state, pa.diffusion_smc(self.guide(0), TIMES)
        assert state.time == TIMES[TIMES < 0.3][0] and np.isfinite(state.particles).all()
        capped = pa.run(KEY, sampler, state, sampler.init_params(state), 2, throw=False)
        assert capped.status == pa.Status.STEP_CAP and np.isnan(capped.log_evidence)
        done = pa.run(jax.random.key(1), sampler, capped.state, 0.0, 100)
        assert abs(done.log_evidence - sample(self.guide(0)).log_evidence) < 0.3
        again, _ = sampler.step(KEY, done.state, 0.0)
        jax.tree.map(np.testing.assert_array_equal, again, done.state)

    def test_a_run_in_pieces_reuses_no_noise(self):
        sampler = pa.diffusion_smc(self.guide(0), TIMES)
        state = sampler.init(KEY, 256)
        for _ in range(12):
            state = pa.run(KEY, sampler, state, None, 1, throw=False).state
        variances = [
            np.cov(x.particles[:, 0], aweights=np.exp(x.log_weights))
            for x in (state, sample(self.guide(0)).state)
        ]
        assert state.finished and 0.6 < variances[0] / variances[1] < 1.6

    def test_traced_times_that_rise_fail_in_their_own_member(self):
        grids = jnp.stack([TIMES, TIMES[::-1]])
        results = jax.vmap(lambda times: sample(self.guide(0), times=times))(grids)
        assert results.status.tolist() == [pa.Status.OK, pa.Status.INVALID_TIMES]
        np.testing.assert_allclose(
            results.log_evidence, [sample(self.guide(0)).log_evidence, np.nan], rtol=1e-3
        )

    def test_derivatives_are_refused(self):
        with pytest.raises(TypeError, match="differentiated"):
            jax.grad(lambda params: sample(self.guide(0), params=params).log_evidence)(0.0)
        bounded = lambda edge: lambda x: jnp.where(x[0] > edge, 0.0, -jnp.inf)
        guide = lambda edge: diffusion_guide(prior.model(VP, 1), bounded(edge))
        with pytest.raises(TypeError, match="differentiated"):
            jax.grad(lambda edge: sample(guide(edge)).log_evidence)(0.0)


def halve_until_small(x):
    return jax.lax.while_loop(lambda y: y > 1, lambda y: y / 2, x[0])


PLAIN = pa.Guide(lambda key, params, x, t: (x, 0.0), jnp.sum, VP, (2,))
DISCRETE = dataclasses.replace(PLAIN, schedule=SCHEDULES["discrete"])
MISTAKES = {
    "fall strictly, from": lambda: sample(PLAIN, times=TIMES[::-1]),
    "fall strictly": lambda: sample(PLAIN, times=[1.0, 0.5, 0.5, 0.1]),
    "must fall": lambda: sample(PLAIN, times=[1.0, np.nan]),
    "t_min=0.001": lambda: sample(PLAIN, times=[1.0, 0.0]),
    "t_max=1.0": lambda: sample(PLAIN, times=[1.1, 0.1]),
    "whole numbers": lambda: sample(DISCRETE, times=TIMES),
    "start near": lambda: sample(PLAIN, times=[0.4, 0.01]),
    "end near": lambda: sample(PLAIN, times=[1.0, 0.5]),
    "positive and falling": lambda: sample(dataclasses.replace(PLAIN, schedule=Slowed(-1.0))),
    "use_gradient=False": lambda: sample(diffusion_guide(prior.model(VP, 1), halve_until_small)),
    "equinox.filter": lambda: sample(PLAIN, params=eqx.nn.MLP(2, 2, 2, 1, key=KEY)),
    "needs its variables": lambda: sample(
        diffusion_guide(DiffusionModel(LinenNet(), VP, (2,)), jnp.sum)
    ),
    "vector of 2 or more": lambda: sample(PLAIN, times=[1.0]),
    "must be a Guide": lambda: sample(prior.model(VP, 1)),
    "must be a DiffusionModel": lambda: diffusion_guide(prior.denoise, jnp.sum),
    "must be a NoiseSchedule": lambda: DiffusionModel(abs, TIMES, (2,)),
    "predicts must be": lambda: DiffusionModel(abs, VP, (2,), predicts="epsilon"),
    "variance must be": lambda: dataclasses.replace(PLAIN, variance="large"),
    "t_max must be": lambda: pa.VPNoiseSchedule(1.0, 0.1),
    "betas must be": lambda: pa.DiscreteNoiseSchedule([0.1, 1.0]),
    "num_particles must be": lambda: sample(PLAIN, size=jnp.zeros((5, 2))),
    "predict must return": lambda: sample(dataclasses.replace(PLAIN, predict=lambda *a: a[2])),
    "V must return one number": lambda: sample(diffusion_guide(prior.model(VP, 2), abs)),
    "shaped like its input": lambda: pa.diffusion_smc(
        diffusion_guide(DiffusionModel(lambda w, x, t: w @ x, VP, (2,)), jnp.sum), TIMES
    ).init(KEY, 4, jnp.ones((3, 2))),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_mistakes_are_named(message):
    with pytest.raises((TypeError, ValueError), match=message):
        MISTAKES[message]()
