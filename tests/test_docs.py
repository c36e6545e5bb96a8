"""Every example in the README and the docs runs, and says what is true."""

import re
import runpy
from pathlib import Path

import numpy as np
import pytest
from scipy import integrate, stats

from docs.examples.pages import run_examples

ROOT = Path(__file__).parents[1]
PAGES = [page for page in sorted(ROOT.glob("docs/*.md")) if "```python" in page.read_text("utf-8")]
SEQUELS = [ROOT / "docs/infer.md", ROOT / "docs/interop.md"]  # They go on from the README.
pytestmark = pytest.mark.extended


@pytest.mark.parametrize("page", [p for p in PAGES if p not in SEQUELS], ids=lambda page: page.name)
def test_page(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # Some draw pictures.
    run_examples(page)  # The examples hold their own assertions.


def test_readme_and_the_pages_that_go_on_from_it():
    scope = run_examples(ROOT / "README.md")
    result, x, y = scope["result"], np.array(scope["x"]), np.array(scope["y"])

    def joint(noise):
        covariance = np.outer(x, x) + noise**2 * np.eye(len(x))
        return np.exp(-noise) * stats.multivariate_normal.pdf(y, cov=covariance)

    exact = np.log(integrate.quad(joint, 0.01, 10, points=[0.2], epsabs=0)[0])
    for found in (result, scope["fit"]):
        assert abs(found.log_evidence - exact) < 4 * found.log_evidence_stderr < 0.2
    for page in SEQUELS:
        run_examples(page, scope)


def test_regression_example(capsys):
    runpy.run_path(str(ROOT / "docs/examples/regression.py"))
    rows = re.findall(r"exact log Z is (\S+):\nlog Z = (\S+) \+- (\S+)", capsys.readouterr().out)
    assert len(rows) == 2
    for exact, estimate, stderr in np.array(rows, float):
        assert abs(estimate - exact) < 5 * stderr + 1e-3 < 0.1
