"""Runs the code in the pages that have pictures, and so draws those again."""

import contextlib
import re
from pathlib import Path


def run_examples(page, scope=()):
    """Run a page's Python blocks in order, and return their variables."""
    scope = {**dict(scope), "__name__": page.stem}
    for block in re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL):
        exec(compile(block, str(page), "exec"), scope)
    return scope


if __name__ == "__main__":
    docs = Path(__file__).resolve().parents[1]
    with contextlib.chdir(docs):
        run_examples(docs / "tutorial.md")
        run_examples(docs / "nile.md")
        run_examples(docs / "nile-level.md")
