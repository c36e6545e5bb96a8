"""What importing loads, and that every public name is documented."""

import inspect
import subprocess
import sys
from pathlib import Path

import probjax_ais as pa

DOCS = Path(__file__).parents[1] / "docs"
OPTIONAL = {"arviz", "blackjax", "matplotlib", "numpyro", "orbax", "xarray"}


def test_no_name_outside_interop_loads_an_optional_dependency():
    code = "import sys; from probjax_ais import *; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "probjax_ais.plot" in loaded and not OPTIONAL & set(loaded)


def test_every_name_has_a_docstring_and_a_place_in_the_reference():
    page = (DOCS / "api.md").read_text("utf-8")
    for name in pa.__all__:
        value = getattr(pa, name)
        members = [getattr(value, x) for x in value.__all__] if inspect.ismodule(value) else []
        assert all(x.__doc__ for x in (value, *members)) and f":: probjax_ais.{name}\n" in page


def test_every_status_is_documented():
    page = (DOCS / "statuses.md").read_text("utf-8")
    assert all(f"`{status.name}`" in page and status.message for status in pa.Status)
