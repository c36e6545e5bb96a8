"""Put the bits behind the built-in moves through the dieharder battery, which must be installed."""

import argparse
import collections
import contextlib
import itertools
import subprocess
from collections.abc import Callable

import jax
import numpy as np

from probjax_ais.population.noise import Noise

# The Diehard, STS and DAB tests that dieharder rates as good, and two of its RGB tests.
TESTS = [*range(5), *range(8, 14), 15, 16, 100, 101, 102, 202, *range(204, 210)]
# Each key's table of (rows, particles), and the axes of (keys, rows, particles) to read last.
ORDERS = {"across particles": (0, 1, 2), "along a stream": (0, 2, 1), "across steps": (1, 2, 0)}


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
    for name, order in ORDERS.items():
        make_block = block_maker(order)
        counts = collections.Counter(word for test in TESTS for word in verdicts(test, make_block))
        print(f"{name}: {dict(counts)}", flush=True)


if __name__ == "__main__":
    main()
