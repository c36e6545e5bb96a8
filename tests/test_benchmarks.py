"""The benchmark for accelerators runs from a plain checkout, with no data files."""

import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.extended
def test_the_quick_mode_finds_right_answers_and_prints_every_table(tmp_path):
    output = subprocess.run(
        [sys.executable, "-m", "benchmarks.accelerator", "--quick"],
        cwd=Path(__file__).parents[1],
        env=os.environ | {"JAX_PLATFORMS": "cpu", "PROBJAX_AIS_DATA": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert output.returncode == 0, output.stdout + output.stderr
    assert output.stdout.count("\n|---|") == 4 and "nan" not in output.stdout
