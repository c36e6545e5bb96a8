"""What each format stored, opened by this release."""

import dataclasses
import json
import shutil
from functools import partial
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import pytest
from jax.tree_util import Partial

import probjax_ais as pa
from probjax_ais.inference import driver, resuming
from probjax_ais.io import codec
from probjax_ais.io.store import Store
from tests.helpers import KEY, assert_identical
from tests.stored import calls

STORED = Path(__file__).parents[1] / "stored"


@pytest.fixture(params=["format_1", "format_2"])
def stored(request, tmp_path):
    """Maps a name to a copy of what was stored under it."""
    return lambda name: shutil.copytree(STORED / request.param / name, tmp_path / name)


def assert_close(found, expected):
    """Equal up to the last bits, in which NumPy and XLA, or two machines, may differ."""
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(np.asarray(a), b, rtol=1e-6, strict=True)


def assert_same_result(found, expected):
    """A checkpoint of format 1 lacks the draws of the prior, which are made again."""
    if expected.traits.prior_logdensities is None:
        like = jax.tree.map(np.shape, (found.traits.prior_draws, expected.traits.prior_draws))
        assert like[0] == like[1]
        draws = expected.traits.prior_draws
        traits = found.traits._replace(prior_draws=draws, prior_logdensities=None)
        found = dataclasses.replace(found, traits=traits)
    assert_close(found, expected)


def assert_right(result):
    assert abs(result.log_evidence - calls.LOG_Z) < 4 * result.log_evidence_stderr < 0.04


@pytest.mark.parametrize("name", ["other_results", "infer_result"])
def test_a_result_opens_with_every_value(stored, name):
    store = Store(stored(name), "save")
    record = store.read_record()
    tree, arrays = codec.encode(pa.load(store.directory))
    assert '"class"' not in json.dumps(tree)
    on_disk = store.read_arrays(record)
    assert arrays.keys() == on_disk.keys()
    for key, array in arrays.items():
        np.testing.assert_array_equal(array, on_disk[key])


def test_results_come_back_as_their_classes(stored):
    found = pa.load(stored("other_results"))
    assert_identical(found["reranking"], pa.Reranking(*calls.DRAWS[:11]))
    assert_identical(found["big_endian"], np.arange(3, dtype=">f4"))
    assert found["settings"][0] == pa.hmc(3) and found["support"].kind == "periodic"
    assert (
        found["step"][0].raw_log_weights.shape == (64,)
        and found["tuned"].annealing.temperatures.size == 2
    )
    assert_identical(pa.load(stored("from_brackets")), {"draws": calls.DRAWS})


def test_a_result_serves_summary_and_compare(stored):
    result = pa.load(stored("infer_result"))
    assert_right(result)
    assert "from a fitted reference" in result.summary()
    assert pa.compare({"a": result, "b": result}).probability["a"] == pytest.approx(0.5)


@pytest.mark.extended
def test_a_run_goes_on(stored):
    folder = stored("run_blocks")
    for changes, path in [
        ({"readings": calls.READINGS + 1e-6}, "kernel.path.logprior"),
        ({"move": pa.mala()}, "kernel.move.moves.0"),
        ({"adaptor": pa.particle_adaptor()}, "adaptor"),
    ]:
        with pytest.raises(pa.CheckpointError, match=f"differs in.*{path}"):
            calls.run_blocks(checkpoint=folder, **changes)
    resumed = calls.run_blocks(checkpoint=folder, schedule=calls.SCHEDULE)
    begun = pa.load(stored("other_results"))["blocks"].trace
    assert resumed.status == pa.Status.OK and resumed.state.temperature == 1
    first_rows = partial(jax.tree.map, lambda rows: rows[:1])
    assert_close(first_rows(resumed.trace), first_rows(begun))


@pytest.mark.extended
def test_a_diffusion_goes_on(stored):
    folder = stored("run_diffusion")
    with pytest.raises(pa.CheckpointError, match=r"differs in kernel.guide.schedule.t_max"):
        calls.run_diffusion(1.1, checkpoint=folder)
    result = calls.run_diffusion(checkpoint=folder)
    assert result.state.finished and result.num_steps_taken == 4


@pytest.mark.extended
class TestMapProblems:
    def test_it_goes_on(self, stored):
        folder = stored("map_problems")
        with pytest.raises(pa.CheckpointError, match="differs in datasets"):
            calls.map_problems(calls.READINGS + 1, checkpoint=folder)
        results = calls.map_problems(checkpoint=folder)
        errors = results.log_evidence - jax.scipy.stats.norm.logpdf(calls.READINGS, 0, 2**0.5)
        assert np.all(abs(errors) < 4 * results.log_evidence_stderr)
        with pytest.raises(pa.CheckpointError, match="does otherwise"):
            calls.map_problems(move=calls.walk(1.1), checkpoint=folder)

    def test_a_larger_budget_goes_on(self, tmp_path):
        solve = partial(calls.map_problems, checkpoint=tmp_path, tolerance=0.02)
        assert not np.all(solve(max_evaluations=500.0).log_evidence_stderr <= 0.02)
        assert np.all(solve(max_evaluations=1e6).log_evidence_stderr <= 0.02)


@pytest.mark.extended
class TestInfer:
    def test_a_finished_checkpoint_gives_its_result_without_sampling(self, stored):
        folder, expected = stored("infer_finished"), pa.load(stored("infer_result"))
        with pytest.raises(pa.CheckpointError, match="differs in loglikelihood"):
            calls.infer(1.5, checkpoint=folder)
        with mock.patch.object(driver, "advance", side_effect=AssertionError):
            for budget in (1e8, 1e9):
                result = calls.infer(checkpoint=folder, max_evaluations=budget)
                assert_same_result(result, expected)

    @pytest.mark.parametrize("part", calls.OWN_PARTS)
    def test_so_does_one_with_a_part_of_the_users(self, stored, part):
        folder = stored(f"own_{part}_finished")
        with mock.patch.object(driver, "advance", side_effect=AssertionError):
            result = calls.infer_narrow(checkpoint=folder, **calls.OWN_PARTS[part])
        assert_same_result(result, pa.load(stored(f"own_{part}_result")))

    def test_a_plan_replays_and_a_result_updates(self, stored):
        result = pa.load(stored("infer_result"))
        replayed = calls.infer(plan=result.plan)
        assert abs(replayed.log_evidence - calls.LOG_Z) < 4 * replayed.log_evidence_stderr < 0.06
        old, new = (Partial(calls.loglikelihood, reading) for reading in (1.0, 1.1))
        moved = pa.update(KEY, result, calls.logprior, old, new)
        error = moved.log_evidence - calls.LOG_Z + (1.1**2 - 1) / 2.02
        assert abs(error) < 4 * moved.log_evidence_stderr < 1

    def test_what_was_learned_outlives_the_layout(self, stored, monkeypatch):
        monkeypatch.setattr(resuming, "_LAYOUT", -1)
        folder = stored("infer_from_reference")
        with mock.patch.object(driver, "advance", wraps=driver.advance) as advance:
            result = calls.infer(checkpoint=folder)
        assert_right(result)
        start = advance.call_args_list[0].args[1].waiting
        assert start.route.source.origin == pa.Origin.FITTED and start.spent > 4000
        assert_identical(calls.infer(checkpoint=folder), result)

    def test_a_larger_budget_goes_on(self, stored):
        folder = stored("infer_budget_spent")
        short = calls.infer(checkpoint=folder, max_evaluations=calls.SMALL_BUDGET, throw=False)
        assert not short.log_evidence_stderr < 0.01
        with pytest.raises(pa.CheckpointError, match="needs a max_evaluations of"):
            calls.infer(checkpoint=folder, max_evaluations=1000)
        assert_right(calls.infer(checkpoint=folder))


@pytest.mark.extended
def test_infer_refuses_a_changed_move(tmp_path):
    model = jax.scipy.stats.norm.logpdf, Partial(calls.observe, 1.0), jax.random.normal
    solve = partial(pa.infer, KEY, *model, num_particles=64, checkpoint=tmp_path)
    first = solve(move=calls.WALK)
    assert_identical(solve(move=calls.walk(1.0)), first)
    with pytest.raises(pa.CheckpointError, match="does otherwise"):
        solve(move=calls.walk(1.1))
