import gc
import os

import jax
import pytest

# The tests spend most of their time compiling.
FLAGS = "--xla_backend_optimization_level=1 --xla_cpu_parallel_codegen_split_count=1"
os.environ.setdefault("XLA_FLAGS", FLAGS)
jax.config.update("jax_num_cpu_devices", 8)
jax.config.update("jax_traceback_in_locations_limit", 0)
gc.set_threshold(200_000, 20, 100)  # Tracing makes many objects, and few cycles.
# Unoptimised programs compile twice as fast, and run too slowly only for these.
HEAVY = {"test_infer", "test_reranking", "test_resampling"}


@pytest.fixture(params=[False, True], ids=["float32", "float64"])
def precision(request):
    """Run a test in both of JAX's modes; gives the default float dtype."""
    with jax.enable_x64(request.param):
        yield "float64" if request.param else "float32"


@pytest.fixture(autouse=True, scope="module")
def compilation(request):
    """Optimise as little as will do."""
    jax.config.update("jax_disable_most_optimizations", request.path.stem not in HEAVY)
