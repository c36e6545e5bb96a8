import os

import jax
import pytest

# The tests spend most of their time compiling.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=1")


@pytest.fixture(params=[False, True], ids=["float32", "float64"])
def precision(request):
    """Run a test in both of JAX's modes; gives the default float dtype."""
    with jax.enable_x64(request.param):
        yield "float64" if request.param else "float32"


@pytest.fixture(autouse=True, scope="module")
def release_programs():
    """Thousands of compiled programs would exhaust the process's memory maps."""
    yield
    jax.clear_caches()
