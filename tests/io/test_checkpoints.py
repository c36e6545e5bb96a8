"""Progress bars, checkpoints of `run`, and saved results."""

import gc
import json
import resource
import shutil
import signal
from collections import OrderedDict
from functools import partial
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.stats import norm
from jax.tree_util import Partial

import probjax_ais as pa
from probjax_ais.core import loop
from probjax_ais.io import identity
from probjax_ais.io.lock import LOCK_FILE
from probjax_ais.io.store import Store
from tests.helpers import G_LOG_Z, KEY, assert_identical, interrupted, mesh_of, normal_prior
from tests.stored import calls

# Orbax abandons its other reads and writes when one fails.
pytestmark = pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
STORED = Path(__file__).parents[1] / "stored" / "format_1"
PARTICLES = {
    "x": np.random.default_rng(0).normal(size=512).astype("f4"),
    "none": np.zeros((512, 0), "f4"),
}


def prior(p):
    return normal_prior(p["x"])


def likelihood(y, p):
    return norm.logpdf(y, p["x"])


def run(
    key=KEY, loglikelihood=None, particles=PARTICLES, settings=(), cap=50, mesh=None, **options
):
    settings = {"move": pa.mala(), "target_ess": 0.99, **dict(settings)}
    kernel = pa.smc(prior, loglikelihood or Partial(likelihood, 2.0), **settings)
    state = kernel.init(key, particles, mesh=mesh)
    params, adaptor = kernel.init_params(state), kernel.default_adaptation()
    return pa.run(key, kernel, state, params, cap, adaptor=adaptor, collect="ess", **options)


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and path.name != LOCK_FILE)
    return {path: path.read_bytes() for path in files}


@pytest.fixture
def stored(tmp_path):
    """A run that was stopped after two saves, as the first release stored it."""
    return shutil.copytree(STORED / "run", tmp_path / "run")


class TestOneProgram:
    def test_stretches_bars_and_resuming_change_no_bit(self, tmp_path, capsys):
        whole = run()
        assert_identical(run(progress=True), whole)
        bar = capsys.readouterr().err
        assert all(
            word in bar
            for word in (f"{whole.num_steps_taken} steps", "temperature 1", "ESS", "acceptance")
        )
        for _ in range(2):
            interrupted(run, 1, checkpoint=tmp_path)
        for _ in range(2):
            assert_identical(run(checkpoint=tmp_path), whole)
        assert len(list(tmp_path.glob("probjax_ais_*"))) == 1

    def test_more_steps_go_on_from_a_spent_cap(self, tmp_path):
        assert run(cap=3, checkpoint=tmp_path, throw=False).status == pa.Status.STEP_CAP
        assert_identical(run(checkpoint=tmp_path), run())

    def test_an_option_that_old_files_lack_counts_in_new_ones(self, tmp_path):
        interrupted(run, 1, checkpoint=tmp_path)
        with pytest.raises(pa.CheckpointError, match=r"differs in kernel.until_mixed\."):
            run(checkpoint=tmp_path, settings={"num_mcmc_steps": 10})

    def test_a_second_job_is_refused_until_the_first_has_gone(self, stored):
        with Store(stored, "run").locked(), pytest.raises(pa.CheckpointError, match="in use"):
            run(checkpoint=stored)
        assert run(checkpoint=stored).status == pa.Status.OK

    def test_the_callers_arrays_survive(self):
        kernel = pa.mala()(normal_prior)
        state = kernel.init(KEY, jnp.zeros(2))
        params = kernel.init_params(state)
        runs = [pa.run(KEY, kernel, state, params, 30, progress=show) for show in (True, False)]
        assert_identical(*runs)

    def test_a_stored_checkpoint_resumes(self, stored):
        (stored / "probjax_ais_3.orbax-checkpoint-tmp").mkdir()  # As a kill during a save leaves.
        (stored / "notes.txt").write_text("mine")
        result = run(checkpoint=stored, settings={"batch_size": None})
        assert abs(result.log_evidence - G_LOG_Z) < 0.15
        names = sorted(path.name for path in stored.iterdir())
        assert names == ["notes.txt", "probjax_ais.lock", "probjax_ais_3"]

    @pytest.mark.parametrize(
        ("changes", "message"),
        [
            ({"key": jax.random.key(1)}, "differs in key"),
            ({"loglikelihood": Partial(likelihood, 2.001)}, "differs in kernel.path.loglikelihood"),
            ({"settings": {"target_ess": 0.9}}, "target_ess"),
            ({"settings": {"move": pa.random_walk()}}, "move"),
            ({"settings": {"resampling": pa.resampling.residual}}, "kernel.resampling"),
            ({"cap": 49}, "num_steps of 50 or more"),
            ({"particles": jax.tree.map(np.flipud, PARTICLES)}, "state.particles.x"),
            ({"loglikelihood": Partial(lambda y, p: 1.01 * likelihood(y, p), 2.0)}, "densities"),
        ],
    )
    def test_another_problem_is_refused(self, stored, changes, message):
        before = contents(stored)
        with pytest.raises(
            pa.CheckpointError, match=f"probjax_ais_2 is of another problem.*{message}"
        ):
            run(checkpoint=stored, **changes)
        assert contents(stored) == before

    def test_damage_to_any_file_is_refused_or_harmless(self, stored, tmp_path):
        expected, num_refused = run(checkpoint=shutil.copytree(stored, tmp_path / "sound")), 0
        for index, (path, data) in enumerate(sorted(contents(stored).items())):
            copy = shutil.copytree(stored, tmp_path / str(index))
            middle = len(data) // 2
            (copy / path.relative_to(stored)).write_bytes(
                data[:middle] + b"\xff" * 9 + data[middle + 9 :]
            )
            before = contents(copy)
            try:
                assert_identical(run(checkpoint=copy), expected)
            except pa.CheckpointError as error:
                assert "damaged" in str(error) and contents(copy) == before
                num_refused += 1
        gc.collect()
        assert num_refused >= 3

    def test_a_later_format_and_another_kind_are_refused(self, stored):
        with pytest.raises(pa.CheckpointError, match="written by run"):
            pa.save(stored, 1.0)
        (record,) = stored.glob("*/record/metadata")
        record.write_text(json.dumps({**json.loads(record.read_text()), "format": 3}))
        with pytest.raises(pa.CheckpointError, match="format 3"):
            run(checkpoint=stored)

    def test_a_write_that_fails_keeps_the_last_checkpoint(self, stored):
        before, limits = contents(stored), resource.getrlimit(resource.RLIMIT_FSIZE)
        handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (2000, limits[1]))
        try:
            with pytest.raises(pa.CheckpointError, match="free space"):
                run(checkpoint=stored)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
            signal.signal(signal.SIGXFSZ, handler)
        assert contents(stored / "probjax_ais_2") == before

    def test_a_checkpoint_under_a_trace_is_refused(self, tmp_path):
        with pytest.raises(TypeError, match="under jit"):
            jax.vmap(partial(run, checkpoint=tmp_path / "new"))(jax.random.split(KEY))
        assert not any(tmp_path.iterdir())

    def test_a_saved_result_is_whole_and_goes_on(self, tmp_path):
        capped = run(cap=3, throw=False)
        pa.save(tmp_path, "older")
        pa.save(tmp_path, capped)
        assert_identical(pa.load(tmp_path), capped)


@pytest.mark.extended
def test_a_checkpoint_resumes_on_other_devices(stored):
    result = run(checkpoint=stored, mesh=mesh_of((4,)))
    assert abs(result.log_evidence - G_LOG_Z) < 0.15
    assert len(result.state.log_weights.sharding.device_set) == 4


@pytest.mark.extended
def test_a_users_move_is_the_same_on_other_devices(tmp_path):
    settings = {"move": pa.blocks({"x": calls.WALK})}
    job = partial(run, settings=settings, checkpoint=tmp_path, throw=False)
    job(cap=2)
    assert job(cap=4, mesh=mesh_of((4,))).num_steps_taken == 4


def test_one_bar_under_vmap_and_jit(capsys):
    results = jax.jit(jax.vmap(partial(run, progress=True)))(jax.random.split(KEY, 3))
    jax.effects_barrier()
    bar = capsys.readouterr().err
    assert bar.count("\n") == 1 and f"{results.num_steps_taken.max()} steps" in bar
    np.testing.assert_allclose(results.log_evidence, G_LOG_Z, atol=0.2)


def test_a_chains_target_and_observers_belong_to_its_problem(tmp_path):
    def chain(mean, shift):
        kernel = pa.custom_move(lambda key, x, target: x)(lambda x: norm.logpdf(x, mean))
        collect = {"shifted": lambda state, info: state.position + shift}
        pa.run(KEY, kernel, kernel.init(KEY, 0.0), None, 2, collect=collect, checkpoint=tmp_path)

    chain(0.0, 0.0)
    for changes in ((1.0, 0.0), (0.0, 1.0)):
        with pytest.raises(pa.CheckpointError, match="densities"):
            chain(*changes)


@pytest.mark.extended
def test_a_longer_schedule_goes_on_and_another_is_refused(tmp_path):
    job = partial(calls.run_blocks, thin=3, checkpoint=tmp_path)
    for length in (2, 4):  # The first has no row in its trace, and the second is amid one.
        job(schedule=calls.SCHEDULE[:length])
    with pytest.raises(pa.CheckpointError, match="differs in args"):
        job(schedule=calls.SCHEDULE**2)
    whole, starts, advance = job(schedule=calls.SCHEDULE, checkpoint=None), [], loop.advance

    def note_and_advance(loop, carry, allowance):
        starts.append(int(carry.step))
        return advance(loop, carry, allowance)

    with mock.patch.object(loop, "advance", note_and_advance):
        assert_identical(job(schedule=calls.SCHEDULE), whole)
    assert starts[0] == 4


class Drift:
    """A user's kernel, with no `probe`."""

    def __init__(self, speed):
        self.speed = speed

    def step(self, key, state, params):
        return state + self.speed * jax.random.normal(key, state.shape), {"gain": 1.0}


def with_move(scale, **options):
    return calls.run_blocks(move=calls.walk(scale), **options)


def with_chain(scale, **options):
    kernel = pa.cycle(pa.random_walk(), calls.walk(scale))(normal_prior)
    state = kernel.init(KEY, jnp.zeros(2))
    return pa.run(KEY, kernel, state, kernel.init_params(state), 2, **options)


def with_kernel(scale, **options):
    return pa.run(KEY, Drift(scale), jnp.ones(100), None, 2, **options)


def with_adaptor(scale, **options):
    grow = lambda memory, state, params, info: (memory, params + scale * info["gain"])
    adaptor = pa.compose_adaptors(pa.Adaptor(), pa.Adaptor(update=grow))
    return pa.run(KEY, Drift(1.0), jnp.ones(1), 1.0, 2, adaptor=adaptor, **options)


@pytest.mark.extended
@pytest.mark.parametrize("job", [with_move, with_chain, with_kernel, with_adaptor])
def test_changed_code_is_refused_but_other_rounding_is_not(job, tmp_path):
    first = job(1.0, checkpoint=tmp_path)
    with pytest.raises(pa.CheckpointError, match="does otherwise"):
        job(1.02, checkpoint=tmp_path)
    assert_identical(job(1.000001, checkpoint=tmp_path).state, first.state)


def test_any_change_to_data_shows_and_no_value_differs_from_itself():
    data = np.array([np.finfo("f4").min, np.nan, np.inf, 1000.0], "f4")
    settings = lambda data: identity.describe({"data": {"place": data}, "state": data})
    assert identity.differences(settings(data), settings(data.copy())) == []
    nudged = np.append(data[:3], np.nextafter(data[3], np.float32(0)))
    assert identity.differences(settings(data), settings(nudged)) == ["data.place"]


def test_a_trace_that_only_a_closure_holds(tmp_path):
    def job(scale, **options):
        kernel = pa.custom_move(lambda key, x, target: x + scale)(normal_prior)
        return pa.run(KEY, kernel, kernel.init(KEY, 0.0), None, 3, **options).state.position

    np.testing.assert_allclose(jax.vmap(partial(job, progress=True))(jnp.arange(2.0)), [0, 3])
    with pytest.raises(TypeError, match="under jit"):
        jax.vmap(partial(job, checkpoint=tmp_path))(jnp.arange(2.0))


class Point(NamedTuple):
    x: jax.Array


def test_save_keeps_every_kind_of_leaf(tmp_path):
    arrays = [
        np.float64(0.1),
        jnp.ones(2, jnp.bfloat16),
        np.zeros((0, 2)),
        np.array([1j]),
        np.array([True]),
    ]
    tree = {
        "a/b": Point(np.arange(3)),
        "order": OrderedDict(b=1, a=2),
        "plain": (None, "text", 2, np.inf),
        "lists": {3: arrays},
    }
    pa.save(tmp_path, {**tree, "key": jax.random.key(3, impl="rbg")})
    found = pa.load(tmp_path)
    assert found.pop("key") == jax.random.key(3, impl="rbg")
    assert_identical(found, tree)
    with pytest.raises(TypeError, match="holds <built-in function abs"):
        pa.save(tmp_path, [abs])
    with pytest.raises(FileNotFoundError):
        pa.load(tmp_path / "missing")
