"""Time the built-in moves' noise beside JAX's, and test its bits if dieharder is installed."""

import argparse
import collections
import contextlib
import itertools
import shutil
import subprocess
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from benchmarks.timing import interleave
from probjax_ais.population.noise import Noise

# The Diehard, STS and DAB tests that dieharder rates as good, and two of its RGB tests.
TESTS = [*range(5), *range(8, 14), 15, 16, 100, 101, 102, 202, *range(204, 210)]
# Each key's table of (rows, particles), and the axes of (keys, rows, particles) to read last.
ORDERS = {"across particles": (0, 1, 2), "along a stream": (0, 2, 1), "across steps": (1, 2, 0)}


GENERATORS = "philox4x32", "philox2x32", "threefry2x32"


def race(size: int, count: int, num_steps: int = 200) -> None:
    """Print what a normal draw costs in a compiled loop, and how many times that JAX's cost."""

    def walk(draw: Callable[[jax.Array, jax.Array], jax.Array], impl: str) -> Callable[[int], Any]:
        @jax.jit
        def loop(key: jax.Array) -> jax.Array:
            start = np.zeros((size, count), np.float32)
            return jax.lax.fori_loop(0, num_steps, lambda i, x: x / 2 + draw(key, i), start)

        key = jax.random.key(0, impl=impl)
        loop(key)
        return lambda _: loop(key)

    def ours(key: jax.Array, index: jax.Array) -> jax.Array:
        return Noise.of(key, count).for_turn(index, size).normal(size, np.float32)

    def theirs(key: jax.Array, index: jax.Array) -> jax.Array:
        return jax.random.normal(jax.random.fold_in(key, index), (size, count), np.float32)

    calls = [walk(ours, "threefry2x32"), *(walk(theirs, impl) for impl in GENERATORS)]
    own, *others = np.median(interleave(calls, 3.0)[0], axis=0)
    ratios = " | ".join(f"{x / own:.1f}x" for x in others)
    print(f"| {size} by {count} | {1e9 * own / (num_steps * size * count):.2f} | {ratios} |")


def block_maker(order: tuple[int, ...]) -> Callable[[int], jax.Array]:
    """Return a function from a block's number to 64 steps' worth of bits."""

    def table(step: jax.Array) -> jax.Array:
        return Noise.of(jax.random.fold_in(jax.random.key(0), step), 256).bits(128)

    return jax.jit(lambda block: jax.vmap(table)(64 * block + np.arange(64)).transpose(order))


def verdicts(test: int, make_block: Callable[[int], jax.Array]) -> list[str]:
    """Feed one test until it has had enough; return PASSED, WEAK or FAILED for each statistic."""
    command = ["dieharder", "-g", "200", "-d", str(test)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as job:
        with contextlib.suppress(BrokenPipeError):
            for block in itertools.count():
                job.stdin.write(np.asarray(make_block(block)).tobytes())
        words = job.stdout.read().decode().replace("|", " ").split()
    return [word for word in words if word in ("PASSED", "WEAK", "FAILED")]


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    print(f"| Shape | Ours, ns a draw | {' | '.join(GENERATORS)} |\n|---|" + "--:|" * 4)
    for shape in (2, 512), (32, 2048):
        race(*shape)
    if shutil.which("dieharder") is None:
        print("Install dieharder to test the bits.")
        return
    for name, order in ORDERS.items():
        make_block = block_maker(order)
        counts = collections.Counter(word for test in TESTS for word in verdicts(test, make_block))
        print(f"{name}: {dict(counts)}", flush=True)


if __name__ == "__main__":
    main()
