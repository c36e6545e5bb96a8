"""Every example in the README and the docs runs, and says what is true."""

import re
import runpy
from pathlib import Path

import numpy as np
import pytest

import probjax_ais as pa

ROOT = Path(__file__).parents[1]
PAGES = [page for page in sorted(ROOT.glob("docs/*.md")) if "```python" in page.read_text("utf-8")]


def run_examples(page):
    scope = {"__name__": page.stem}
    for block in re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL):
        exec(compile(block, str(page), "exec"), scope)
    return scope


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page(page):
    run_examples(page)  # The examples hold their own assertions.


def test_readme():
    result = run_examples(ROOT / "README.md")["result"]
    assert abs(result.log_evidence + 6.797) < 0.1
    np.testing.assert_allclose(result.state.particles.mean(axis=0), 1, atol=0.06)


def test_regression_example(capsys):
    runpy.run_path(str(ROOT / "docs/examples/regression.py"))
    rows = re.findall(r"log Z = (\S+) \+- (\S+), exact (\S+)", capsys.readouterr().out)
    assert len(rows) == 2
    for estimate, stderr, exact in np.array(rows, float):
        assert abs(estimate - exact) < 5 * stderr < 0.1


def test_every_status_is_documented():
    page = (ROOT / "docs/contract.md").read_text("utf-8")
    assert all(status.name in page and status.message for status in pa.Status)
