"""Filters, smoothing and forecasts, against the Kalman filter, the forward algorithm and grids."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import probjax_ais as pa
from benchmarks.state_space_models import squared
from probjax_ais import ssm
from probjax_ais.ssm import Gaussian, Model
from tests.helpers import KEY
from tests.ssm import exact
from tests.ssm.exact import COUNTING, COUNTS, GRID

EXTENDED = pytest.mark.extended
GAPPY = np.where(exact.SEEN, exact.TRACK, np.nan)
TRACKED = {"inputs": exact.GAPS, "observed": exact.SEEN}


def assert_right(result, log_likelihood, largest):
    error = abs(result.log_likelihood - log_likelihood)
    assert error < 5 * result.log_likelihood_stderr < 5 * largest


@pytest.mark.parametrize("is_wide", [False, pytest.param(True, marks=EXTENDED)])
def test_a_linear_gaussian_model_gets_the_kalman_filter(is_wide):
    with jax.enable_x64(is_wide):
        result = jax.device_get(
            ssm.filter(KEY, exact.TRACKING, None, GAPPY, **TRACKED, num_particles=16)
        )
    tolerance = 1e-9 if is_wide else 1e-3
    assert result.log_likelihood == pytest.approx(exact.tracking_posterior(29)[0], abs=tolerance)
    for time in (0, 11, 29):
        _, means, variances = exact.tracking_posterior(time)
        np.testing.assert_allclose(result.means[time], means[time], atol=tolerance)
        np.testing.assert_allclose(result.variances[time], variances[time], atol=tolerance)


@EXTENDED
def test_counts_are_twisted_and_agree_with_a_grid(tmp_path):
    result = ssm.filter(KEY, COUNTING, 0.5, list(COUNTS), num_particles=4096)
    log_likelihood, filtered, _ = exact.counting_posterior(0.5)
    assert result.is_twisted
    assert_right(result, log_likelihood, 0.01)
    np.testing.assert_allclose(result.means, filtered @ GRID, atol=0.05)
    pa.save(tmp_path, result)
    assert pa.load(tmp_path).log_likelihood == result.log_likelihood


def test_a_discrete_pytree_that_can_only_be_simulated():
    result = ssm.filter(KEY, exact.SWITCHING, None, exact.SIGNALS, num_particles=8192)
    assert_right(result, exact.SWITCHING_POSTERIOR[0], 0.05)
    np.testing.assert_allclose(
        result.means["regime"], exact.SWITCHING_POSTERIOR[1][:, 1], atol=0.04
    )
    assert not result.is_twisted and result.state.particles["regime"].dtype == np.int32


@EXTENDED
def test_a_filter_with_two_modes_is_not_twisted():
    case = squared()
    result = ssm.filter(KEY, case.model, None, case.observations, num_particles=2**15)
    assert_right(result, case.log_likelihood, 0.2)
    assert not result.is_twisted


GUESSES = {
    "proposal": lambda level, x, y, u: Gaussian((x + jnp.log(y + 0.5)) / 2, 0.7),
    "lookahead": lambda level, x, y, u: -((x - jnp.log(y + 0.5)) ** 2) / 3,
}


@EXTENDED
@pytest.mark.parametrize("kind", ["bootstrap", "proposal", "lookahead", "both", "twisted"])
def test_five_particles_are_unbiased(kind):
    options = {name: fn for name, fn in GUESSES.items() if kind in (name, "both")}
    kernel, counts = ssm.particle_filter(COUNTING, **options), COUNTS[:6]
    twist = ssm.fit_twist(COUNTING, 0.5, counts) if kind == "twisted" else None

    def estimate(key):
        state = kernel.init(key, 0.5, 5)
        return pa.run(
            key, kernel, state, 0.5, 6, args=(counts, None, None, twist)
        ).state.log_evidence

    logs = jax.jit(jax.vmap(estimate))(jax.random.split(KEY, 100_000))
    ratios = np.exp(np.asarray(logs, float) - exact.counting_posterior(0.5, 6)[0])
    assert abs(ratios.mean() - 1) < 5 * stats.sem(ratios) < 0.05


@EXTENDED
def test_one_observation_at_a_time_compiles_once(caplog):
    kernel = ssm.particle_filter(COUNTING)
    state = kernel.step(KEY, kernel.init(KEY, 0.5, 8192), 0.5, COUNTS[0])[0]
    keys = list(jax.random.split(KEY, 11))
    with jax.log_compiles():
        for key, count in zip(keys, COUNTS[1:], strict=True):
            state, _ = kernel.step(key, state, 0.5, count)
    assert "Compiling" not in caplog.text
    assert (
        abs(state.log_evidence - exact.counting_posterior(0.5)[0])
        < 5 * state.log_evidence_stderr
        < 0.3
    )


@EXTENDED
def test_numpyro_normals_are_twisted_under_vmap():
    import numpyro.distributions as dist

    model = Model(
        lambda level: dist.Normal(level, 1),
        lambda level, x, u: dist.Normal(x - 0.5 * jnp.tanh(x - level), 0.5),
        lambda level, x, u: dist.Poisson(jnp.exp(x)),
    )
    levels = np.array([0.0, 1.0])
    results = jax.vmap(lambda level: ssm.filter(KEY, model, level, COUNTS, moments=False))(levels)
    assert results.is_twisted.all()
    expected = [exact.counting_posterior(level)[0] for level in levels]
    np.testing.assert_allclose(results.log_likelihood, expected, atol=0.06)


@EXTENDED
@pytest.mark.parametrize(
    ("reading", "status"), [(9.0, "WEIGHTS_COLLAPSED"), (np.inf, "ZERO_WEIGHTS")]
)
def test_a_failure_names_its_row(reading, status):
    model = Model(
        exact.SWITCHING.initial,
        exact.SWITCHING.transition,
        lambda _, x, u: Gaussian(x["blur"], 0.2),
    )
    readings = np.where(np.arange(8) == 5, reading, 0)
    with pytest.raises(pa.InferenceError, match=f"{status}.*row 5 ") as caught:
        ssm.filter(KEY, model, None, readings)
    assert caught.value.result.failed_at == 5


@pytest.mark.parametrize(
    ("observations", "options", "words"),
    [
        ([1.0, 2.0, np.nan], {}, "NaN in row 2"),
        ([1.0, np.nan, np.nan], {"observed": [True, False, True]}, "NaN in row 2"),
        ([1.0, 2.0, 3.0], {"inputs": np.zeros(2)}, "row 2 is in only one"),
        ([1.0, 2.0], {"inputs": [0, np.nan]}, "inputs has NaN in row 1"),
        ([1.0, 2.0], {"observed": [1, 0]}, "True or False"),
        (["1", "2"], {}, "must hold numbers"),
        ([], {}, "a row for each time"),
    ],
)
def test_bad_data_are_named(observations, options, words):
    with pytest.raises((TypeError, ValueError), match=words):
        ssm.filter(KEY, COUNTING, 0.5, observations, **options)


@EXTENDED
def test_paths_and_forecasts_follow_the_kalman_smoother():
    paths = ssm.smooth(
        KEY, exact.TRACKING, None, GAPPY, **TRACKED, num_particles=8192, num_draws=4096
    )
    _, means, variances = exact.tracking_posterior(29)
    assert np.abs((paths.mean(0) - means) / np.sqrt(variances)).max() < 0.2
    np.testing.assert_allclose(paths.var(0), variances, rtol=0.25)

    early = {name: rows[:20] for name, rows in TRACKED.items()}
    result = ssm.filter(KEY, exact.TRACKING, None, GAPPY[:20], **early, num_particles=8192)
    future = ssm.forecast(
        KEY, exact.TRACKING, None, result, 10, inputs=exact.GAPS[20:], num_draws=8192
    )
    means, variances = (x[20:] for x in exact.tracking_posterior(19)[1:])
    assert np.abs((future.states.mean(0) - means) / np.sqrt(variances)).max() < 0.1
    noise = np.sum(exact.NOISE**2, axis=1)
    np.testing.assert_allclose(future.observations.var(0), variances + noise, rtol=0.1)


@EXTENDED
def test_checkpoints_and_a_mesh_change_nothing(tmp_path):
    plain = ssm.filter(KEY, COUNTING, 0.5, COUNTS)
    mesh = jax.make_mesh((jax.device_count(),), ("particles",))
    for options in {"checkpoint": tmp_path}, {"checkpoint": tmp_path}, {"mesh": mesh}:
        result = ssm.filter(KEY, COUNTING, 0.5, COUNTS, **options)
        assert result.log_likelihood == pytest.approx(float(plain.log_likelihood), abs=1e-4)


@EXTENDED
def test_a_checkpoint_notices_another_model(tmp_path):
    model, arguments = exact.SWITCHING, (None, exact.SIGNALS)
    ssm.filter(KEY, model, *arguments, moments=False, checkpoint=tmp_path)
    wider = lambda _, x, u: {"regime": exact.Switch(0.5), "blur": Gaussian(0.0, 2.0)}
    for functions in (
        (wider, model.observation),
        (model.transition, lambda _, x, u: Gaussian(x["blur"], 1.0)),
    ):
        with pytest.raises(pa.CheckpointError, match="other densities"):
            ssm.filter(
                KEY,
                Model(model.initial, *functions),
                *arguments,
                moments=False,
                checkpoint=tmp_path,
            )
