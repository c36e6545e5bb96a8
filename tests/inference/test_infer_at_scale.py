"""`infer` with checkpoints and on a mesh; `update`; `map_problems`."""

import dataclasses
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.stats import norm
from jax.tree_util import Partial
from scipy import special

import probjax_ais as pa
from probjax_ais.core import pacing
from probjax_ais.inference import resuming
from probjax_ais.references.fitted import completed
from tests.helpers import KEY, assert_identical, exponential_prior, interrupted, mesh_of

pytestmark = pytest.mark.extended
STORED = Path(__file__).parents[1] / "stored" / "format_1"
COUNTS = np.random.default_rng(0).poisson(7.0, 60).astype("f4")


def poisson(counts, rate):
    """Negative counts are left out."""
    return jnp.sum(jax.scipy.stats.poisson.logpmf(counts, rate), where=counts >= 0)


def exact(counts):
    """Return log Z and the posterior mean."""
    counts = counts[counts >= 0].astype(float)
    shape, rate = 1 + counts.sum(), 1 + len(counts)
    return special.gammaln(shape) - shape * np.log(rate) - special.gammaln(
        counts + 1
    ).sum(), shape / rate


def data_at(turn):
    """Each turn appends a count; every fifth also revises one, and every seventh drops one."""
    counts = np.where(np.arange(60) < 10 + turn, COUNTS, -1)
    counts[: turn // 5] += 2
    counts[10 : 10 + turn // 7] = -1
    return counts


def infer(**options):
    model = exponential_prior, Partial(poisson, data_at(0)), jax.random.exponential
    return pa.infer(KEY, *model, num_particles=128, tolerance=0.01, **options)


def update(result, turn):
    old, new = (Partial(poisson, data_at(t)) for t in (turn - 1, turn))
    return pa.update(jax.random.key(turn), result, exponential_prior, old, new)


def update_in_place(folder, turns):
    for turn in turns:
        pa.save(folder, update(pa.load(folder), turn))


def assert_right(result, counts, max_stderr):
    log_evidence, mean = exact(counts)
    assert abs(result.log_evidence - log_evidence) < 4 * result.log_evidence_stderr < 4 * max_stderr
    assert (
        abs(result.particles.mean() - mean)
        < 5 * result.particles.std() / result.num_effective_draws**0.5
    )


class TestOneProgram:
    def test_pausing_after_every_batch_changes_no_bit(self, monkeypatch, capsys, tmp_path):
        whole = infer()
        assert_right(whole, data_at(0), 0.01)
        monkeypatch.setattr(pacing, "_SECONDS_PER_STRETCH", 0)
        assert_identical(infer(progress=True), whole)
        assert "evaluations" in capsys.readouterr().err
        for num_saves in (1, 3, 4):
            interrupted(infer, num_saves, checkpoint=tmp_path)
        assert_identical(infer(checkpoint=tmp_path), whole)

    def test_a_stored_checkpoint_resumes(self, tmp_path):
        folder = shutil.copytree(STORED / "infer", tmp_path / "infer")
        with pytest.raises(pa.CheckpointError, match="num_draws"):
            infer(checkpoint=folder, num_draws=10)
        assert_right(infer(checkpoint=folder), data_at(0), 0.01)

    def test_a_stored_result_opens_whole(self):
        stored = pa.load(STORED / "result")
        fresh = infer()
        traits = fresh.traits._replace(prior_logdensities=None, was_widened=None)
        plan = dataclasses.replace(fresh.plan, bounds=None)
        older = dataclasses.replace(fresh, traits=traits, plan=plan, search_reach=None)
        assert jax.tree.structure(completed(stored)) == jax.tree.structure(older)
        assert_right(stored, data_at(0), 0.01)
        assert "log Z" in stored.summary()

    def test_forty_updates_across_processes(self, tmp_path):
        folder = shutil.copytree(STORED / "result", tmp_path / "result")
        update_in_place(folder, range(1, 11))
        call = f"from {__name__} import *; update_in_place({str(folder)!r}, [11, 12])"
        subprocess.run([sys.executable, "-c", call], check=True)
        result = pa.load(folder)
        for turn in range(13, 41):
            result = update(result, turn)
        assert_right(result, data_at(40), 0.1)
        assert "evaluations in all" in result.summary()
        with pytest.raises(pa.InferenceError, match="OTHER_LIKELIHOOD"):
            update(result, 3)


def test_dropping_a_constraint_is_weighed_afresh():
    result, data = pa.load(STORED / "result"), data_at(0)
    edge = float(result.particles.max())
    cut = lambda limit, rate: jnp.where(rate <= limit, poisson(data, rate), jnp.nan)
    change = lambda result, old, new: pa.update(
        KEY,
        result,
        exponential_prior,
        Partial(cut, old),
        Partial(cut, new),
        move=pa.random_walk(),
        on_nan="reject",
    )
    narrowed = change(result, 100 * edge, 6.0)
    assert narrowed.particles.max() <= 6 and narrowed.log_evidence < result.log_evidence
    with pytest.raises(pa.InferenceError, match="SUPPORT_GREW"):
        change(narrowed, 6.0, 100 * edge)


def mirrored(weight, x):
    """Modes at -2 and 2, of which a datum of this weight rules out the first."""
    return norm.logpdf(4.0, x**2, 0.2) + weight * jnp.where(x > 0, 0, -50.0)


def test_a_revived_mode_is_a_failure_and_no_wrong_answer():
    stored, rng = pa.load(STORED / "result"), np.random.default_rng(0)
    draws = np.sqrt(rng.normal(4, 0.2, 1000)).astype("f4")
    traits = stored.traits._replace(prior_draws=rng.normal(size=256).astype("f4"))
    old = dataclasses.replace(
        stored, particles=draws, loglikelihoods=mirrored(1.0, draws), traits=traits
    )
    change = lambda weight, old=old, before=1.0: pa.update(
        KEY, old, norm.logpdf, Partial(mirrored, before), Partial(mirrored, weight), throw=False
    )
    signs = rng.choice([-1, 1], 1000).astype("f4")
    halved = change(0.02, dataclasses.replace(old, particles=signs * draws), 0.0)
    gain = np.log(np.mean(np.where(signs > 0, 1, np.exp(-1))))
    assert abs(halved.log_evidence - old.log_evidence - gain) < 0.03  # It had both modes.
    assert change(0.5).status == pa.Status.OK
    for weight in (0.03, 0.0, -1.0):  # The revived mode holds 18%, half, and all.
        revived = change(weight)
        grid = np.linspace(-6, 6, 12_001)
        exact = np.log(np.sum(np.exp(norm.logpdf(grid) + mirrored(weight, grid))) / 1000)
        assert abs(revived.log_evidence - exact) < 4 * revived.log_evidence_stderr < 0.2


def test_declared_supports_outlast_an_update():
    result = pa.load(STORED / "result")
    low, high = float(result.particles.min()), float(result.particles.max())
    traits = result.traits._replace(supports=(pa.support.interval(low, high),))
    model = (
        exponential_prior,
        Partial(poisson, data_at(0)),
        Partial(poisson, np.minimum(data_at(0), 4)),
    )
    moved = pa.update(
        KEY, dataclasses.replace(result, traits=traits), *model, move=pa.random_walk()
    )
    assert low <= moved.particles.min() < low + 0.1


def redraw(key, x, target):
    """A Metropolis move with the prior as its proposal, which keeps `infer`'s program small."""
    first, second = jax.random.split(key)
    proposal = jax.random.normal(first)
    gain = target.temperature * (target.loglikelihood(proposal) - target.loglikelihood(x))
    return jnp.where(jnp.log(jax.random.uniform(second)) < gain, proposal, x)


def reading(scale, y, x):
    return norm.logpdf(y, x, scale)


def test_map_problems_on_a_mesh_with_a_failure_and_an_interruption(tmp_path, capsys):
    readings = np.linspace(-2, 2, 11).astype("f4")
    readings[4] = np.nan
    model = norm.logpdf, Partial(reading, 1.0), jax.random.normal
    options = {"move": pa.custom_move(redraw), "num_draws": 50, "mesh": mesh_of((2,))}
    solve = partial(pa.map_problems, KEY, *model, chunk_size=2, checkpoint=tmp_path, **options)
    with pytest.raises(ValueError, match="tolerance"):
        solve(readings, tolerance=0)
    interrupted(partial(solve, readings), 1)
    with pytest.raises(pa.CheckpointError, match="datasets"):
        solve(readings + 1)
    results = jax.device_get(solve(readings, progress=True))
    assert "11/11" in capsys.readouterr().err and results.particles.shape == (11, 50)
    is_sound = np.isfinite(readings)
    np.testing.assert_array_equal(results.status, ~is_sound * pa.Status.INVALID_DENSITY)
    errors = results.log_evidence - norm.logpdf(readings, 0, 2**0.5)
    assert np.all((abs(errors) < 4 * results.log_evidence_stderr)[is_sound])


def test_infer_on_a_mesh(tmp_path, monkeypatch):
    model, mesh = (
        (norm.logpdf, Partial(reading, 0.01, 2.0), jax.random.normal),
        mesh_of((2,)),
    )
    solve = partial(pa.infer, KEY, *model, move=pa.custom_move(redraw), mesh=mesh)
    interrupted(solve, 2, checkpoint=tmp_path)
    interrupted(solve, 1, checkpoint=tmp_path)  # From the exact carry.
    monkeypatch.setattr(resuming, "_LAYOUT", -1)
    result = solve(checkpoint=tmp_path)
    assert_identical(solve(checkpoint=tmp_path), result)
    assert len(result.particles.sharding.device_set) == 2
    assert (
        abs(result.log_evidence - norm.logpdf(2.0, 0, 1.0001**0.5)) < 4 * result.log_evidence_stderr
    )
