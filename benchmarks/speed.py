"""Same work: SMC beside BlackJAX and AIS beside TensorFlow Probability, in one process."""

import argparse
import itertools
import re
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

from benchmarks import models
from benchmarks.contestants import Program, Work, blackjax_smc, ours, tfp_ais
from benchmarks.floor import bare_evaluations
from benchmarks.timing import compile_cold, geometric_mean, interleave

# Name, model, particles, whether the likelihood is costly, and whether AIS runs on it too.
PROBLEMS = [
    ("gaussian-2", partial(models.gaussian, 2), 512, False, True),
    ("gaussian-32", partial(models.gaussian, 32), 4096, False, True),
    ("schools-10", models.eight_schools, 16_384, False, False),
    ("gaussian-2", partial(models.gaussian, 2), 1_000_000, False, False),
    ("logistic-9", models.logistic, 2048, True, True),
    ("sonar-61", models.sonar, 512, True, True),
    ("sonar-61", models.sonar, 2048, True, False),
]
WITH_DENSE = ("gaussian-32", "logistic-9")
HEADER = """\
| Case | Ours, ms | Peer, ms | Speed-up (quartiles) | Without jit | Over bare cost \
| Compile, s: ours, peer | Memory, MB: ours, peer | log Z: ours, peer |
|---|--:|--:|--:|--:|--:|--:|--:|--:|"""


class Row(NamedTuple):
    """Ratios of the peer's cost to ours."""

    group: str
    speed_up: float
    plain_speed_up: float
    compile_ratio: float
    memory_ratio: float


def cases() -> Iterator[tuple[str, str, Work]]:
    """Yield the name, group and work of each case whose data is at hand."""
    for name, make_model, num_particles, costly, with_ais in PROBLEMS:
        try:
            model = make_model()
        except models.MissingData as error:
            print(f"Skipping {name}: {error}")
            continue
        modes = ["fixed", "adaptive", "waste-free"] + ["ais"] * with_ais
        for mode, move in itertools.product(modes, ["hmc", "mala", "rw"]):
            group = "AIS" if mode == "ais" else f"SMC, {'costly' if costly else 'cheap'}"
            yield (
                f"{name} {num_particles} {mode} {move}",
                group,
                Work(model, num_particles, move, mode),
            )
        if name in WITH_DENSE:
            work = Work(model, num_particles, "hmc", "fixed", dense=True)
            yield f"{name} {num_particles} fixed dense hmc", "Dense metric", work


def measure(name: str, group: str, work: Work, budget: float) -> Row:
    """Print one case's line of the table."""
    keys = list(jax.random.split(jax.random.key(1), 51))
    particles = work.draw(jax.random.key(2))
    our_program, peer_program = ours(work), (tfp_ais if work.mode == "ais" else blackjax_smc)(work)
    our_jitted, our_compile, our_bytes = compile_cold(our_program, keys[0], particles)
    peer_program, peer_compile, peer_bytes = compile_cold(peer_program, keys[0], particles)

    def call(program: Program, round_number: int) -> Any:
        return program(keys[round_number], particles)[1:]

    calls = [partial(call, program) for program in (our_jitted, peer_program, our_program)]
    num_steps = int(calls[2](0)[1])
    floor = bare_evaluations(work)
    jax.block_until_ready(floor(1))
    times, outputs = interleave([*calls, lambda _: floor(num_steps)], budget)
    log_evidences, steps = np.moveaxis(np.array([row[:3] for row in outputs]), -1, 0)
    # Adaptive runs differ by chance in their number of steps, so charge all for the same.
    times[:, :3] *= num_steps / steps
    low, speed_up, high = np.percentile(times[:, 1] / times[:, 0], [25, 50, 75])
    plain = np.median(times[:, 1] / times[:, 2])
    our_ms, peer_ms, _, bare_ms = 1e3 * np.median(times, axis=0)
    our_log_z, peer_log_z, _ = np.median(log_evidences, axis=0)
    print(
        f"| {name} | {our_ms:.2f} | {peer_ms:.2f} | {speed_up:.2f} ({low:.2f}-{high:.2f}) "
        f"| {plain:.2f} | {our_ms / bare_ms:.2f} | {our_compile:.2f}, {peer_compile:.2f} "
        f"| {our_bytes / 1e6:.3g}, {peer_bytes / 1e6:.3g} | {our_log_z:.2f}, {peer_log_z:.2f} |",
        flush=True,
    )
    return Row(group, speed_up, plain, peer_compile / our_compile, peer_bytes / our_bytes)


def summarise(rows: list[Row]) -> None:
    """Print the geometric mean and the worst of each ratio."""
    print(
        "\n| Peer over ours: geometric mean (worst) "
        "| Cases | Time | Without jit | Compile | Memory |"
    )
    print("|---|--:|--:|--:|--:|--:|")
    for prefix in ("SMC", "SMC, cheap", "SMC, costly", "Dense metric", "AIS"):
        ratios = np.array([row[1:] for row in rows if row.group.startswith(prefix)])
        if len(ratios):
            cells = [f"{geometric_mean(column):.2f} ({column.min():.2f})" for column in ratios.T]
            print(f"| {prefix} | {len(ratios)} | {' | '.join(cells)} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="run only cases that match")
    parser.add_argument("--seconds", type=float, default=1.0, help="time to spend on each case")
    options = parser.parse_args()
    print(f"JAX {jax.__version__} on {jax.devices()[0].device_kind}\n\n{HEADER}")
    chosen = (case for case in cases() if re.search(options.pattern, case[0]))
    summarise([measure(*case, options.seconds) for case in chosen])


if __name__ == "__main__":
    main()
