"""The folder that holds a result or a checkpoint."""

import subprocess
import sys
from pathlib import Path
from unittest import mock

import jax.numpy as jnp
import numpy as np
import pytest

import probjax_ais as pa
from probjax_ais.io.store import Store
from tests.helpers import assert_identical


@pytest.mark.parametrize("name", ["run[1]", "[a-z]/inner", "what?*"])
def test_any_name_serves(tmp_path, name):
    for value in (jnp.zeros(2), jnp.arange(3)):
        pa.save(tmp_path / name, value)
        assert_identical(pa.load(tmp_path / name), value)


def test_folders_of_the_users_are_left_alone(tmp_path):
    theirs = [tmp_path / f"probjax_ais_{serial}" / "notes.txt" for serial in (0, 2, 9)]
    for path in theirs:
        path.parent.mkdir()
        path.write_text("mine")
    for value in range(3):
        pa.save(tmp_path, value)
        assert pa.load(tmp_path) == value
    assert all(path.read_text() == "mine" for path in theirs)
    assert len(list(tmp_path.glob("probjax_ais_*"))) == len(theirs) + 1


@pytest.mark.parametrize("kind", [str, Path, lambda url: Path(url).absolute()])
def test_a_url_never_becomes_a_local_path(kind, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # Should the guard fail, nothing may reach for the network.
    with mock.patch("orbax.checkpoint.Checkpointer", side_effect=AssertionError):
        for call in (pa.load, lambda path: pa.save(path, 1.0)):
            with pytest.raises(ValueError, match="URL"):
                call(kind("gs://bucket/run"))
    assert not any(tmp_path.iterdir())


def test_big_endian_arrays_come_back(tmp_path):
    arrays = [np.arange(3).astype(dtype) for dtype in (">f8", ">i2", ">c8")] + [np.zeros(0, ">f4")]
    pa.save(tmp_path, arrays)
    assert_identical(pa.load(tmp_path), arrays)


def test_a_job_holds_its_folder_until_it_is_killed(tmp_path):
    pa.save(tmp_path, "first")
    code = (
        "import sys, pathlib; from probjax_ais.io.lock import locked\n"
        "with locked(pathlib.Path(sys.argv[1])): print('held', flush=True); input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", code, tmp_path], **pipes) as job:
        try:
            assert job.stdout.readline() == "held\n"
            with pytest.raises(pa.CheckpointError, match="in use by another job"):
                pa.save(tmp_path, "second")
            assert pa.load(tmp_path) == "first"
        finally:
            job.kill()
    pa.save(tmp_path, "third")
    assert pa.load(tmp_path) == "third"


def test_a_load_follows_a_save_that_overtakes_it(tmp_path):
    pa.save(tmp_path, np.zeros(2))
    read, news = Store.read_arrays, [np.ones(2)]

    def overtaken(*args):
        if news:
            pa.save(tmp_path, news.pop())
        return read(*args)

    with mock.patch.object(Store, "read_arrays", overtaken):
        assert_identical(pa.load(tmp_path), np.ones(2))
