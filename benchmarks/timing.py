"""Measuring time and memory."""

import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np


class Job(NamedTuple):
    """A call, and what maps its output to another call to time beside it."""

    call: Callable[[], Any]
    beside: str = ""
    floor: Callable[[Any], Callable[[], Any]] | None = None


def seconds(fn: Callable[..., Any], *args: Any) -> tuple[float, Any]:
    """Return the wall time of one call, results computed, and the results."""
    start = time.perf_counter()
    output = jax.block_until_ready(fn(*args))
    return time.perf_counter() - start, output


def interleave(
    calls: Sequence[Callable[[int], Any]], budget: float, min_rounds: int = 3, max_rounds: int = 51
) -> tuple[np.ndarray, list[list[Any]]]:
    """Time warm calls in turn, each given the round's number, for about `budget` seconds.

    Returns seconds of shape (rounds, calls), and the results arranged likewise.
    """
    times: list[list[float]] = []
    outputs = []
    while len(times) < min_rounds or (len(times) < max_rounds and np.sum(times) < budget):
        measured = [seconds(call, len(times)) for call in calls]
        times.append([elapsed for elapsed, _ in measured])
        outputs.append([output for _, output in measured])
    return np.array(times), outputs


def ratio(first: Any, second: Any, budget: float = 6.0) -> str:
    """Time two warm calls in turn; give their medians and the quartiles of their ratio."""
    jax.block_until_ready((first(), second()))
    times, _ = interleave([lambda _: first(), lambda _: second()], budget, min_rounds=5)
    low, middle, high = np.quantile(times[:, 0] / times[:, 1], [0.25, 0.5, 0.75])
    return (
        "{:.3g} | {:.3g}".format(*np.median(times, 0))
        + f" | {middle:.2f} ({low:.2f} to {high:.2f})"
    )


def compile_cold(fn: Callable[..., Any], *args: Any) -> tuple[Any, float, int]:
    """Compile from empty caches; return the program, the seconds taken and XLA's peak bytes."""
    jax.clear_caches()
    elapsed, compiled = seconds(lambda: jax.jit(fn).lower(*args).compile())
    memory = compiled.memory_analysis()
    parts = memory.argument_size_in_bytes, memory.output_size_in_bytes, memory.temp_size_in_bytes
    return compiled, elapsed, sum(parts)


def geometric_mean(values: Sequence[float]) -> float:
    """Return the geometric mean."""
    return float(np.exp(np.mean(np.log(values))))
