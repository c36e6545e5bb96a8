"""Every example in the README and the docs runs, and says what is true."""

import re
import runpy
from pathlib import Path

import numpy as np
import pytest
from scipy import integrate, stats

import probjax_ais as pa

ROOT = Path(__file__).parents[1]
PAGES = [page for page in sorted(ROOT.glob("docs/*.md")) if "```python" in page.read_text("utf-8")]
PAGES.remove(ROOT / "docs/infer.md")  # It goes on from the README.


def run_examples(page, scope=()):
    scope = {**dict(scope), "__name__": page.stem}
    for block in re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL):
        exec(compile(block, str(page), "exec"), scope)
    return scope


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page(page):
    run_examples(page)  # The examples hold their own assertions.


def test_readme_and_the_page_that_goes_on_from_it():
    scope = run_examples(ROOT / "README.md")
    result, x, y = scope["result"], np.array(scope["x"]), np.array(scope["y"])

    def joint(noise):
        covariance = np.outer(x, x) + noise**2 * np.eye(len(x))
        return np.exp(-noise) * stats.multivariate_normal.pdf(y, cov=covariance)

    exact = np.log(integrate.quad(joint, 0.01, 10, points=[0.2], epsabs=0)[0])
    assert abs(result.log_evidence - exact) < 4 * result.log_evidence_stderr < 0.2
    run_examples(ROOT / "docs/infer.md", scope)


def test_regression_example(capsys):
    runpy.run_path(str(ROOT / "docs/examples/regression.py"))
    rows = re.findall(r"exact log Z is (\S+):\nlog Z = (\S+) \+- (\S+)", capsys.readouterr().out)
    assert len(rows) == 2
    for exact, estimate, stderr in np.array(rows, float):
        assert abs(estimate - exact) < 5 * stderr + 1e-3 < 0.1


def test_every_status_is_documented():
    page = (ROOT / "docs/contract.md").read_text("utf-8")
    assert all(status.name in page and status.message for status in pa.Status)
