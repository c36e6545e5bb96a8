"""Answers, same work, time to accuracy and first answers, on whatever device JAX finds.

It needs no data files. Programs are compiled side by side, and timed only when all are ready.
"""

import argparse
import os
import platform
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib.metadata import version
from typing import Any

import jax
import numpy as np

from benchmarks import first_answer, models, suite, tuned_blackjax
from benchmarks.contestants import Work, blackjax_smc, ours
from benchmarks.exact_answers import CHECKS, SLOW_ON_CPU, Answer
from benchmarks.time_to_accuracy import estimate, score, screen, seeded
from benchmarks.timing import geometric_mean, interleave

SAME_WORK_GOAL, ACCURACY_GOAL, WANTED_ERROR = 2, 100, 0.01
_large_logistic = partial(models.logistic, 2048, 32)
# Each has a name, a model and a population. The first is the quick mode's.
PROBLEMS = [
    ("gaussian-32", partial(models.gaussian, 32), 2**12),
    ("gaussian-32", partial(models.gaussian, 32), 2**18),
    ("schools-10", models.eight_schools, 2**20),
    ("logistic-9", models.logistic, 2**12),
    ("logistic-32", _large_logistic, 2**15),
]
SAMPLERS = [("adaptive", "hmc"), ("fixed", "mala"), ("waste-free", "rw")]
# With the populations that the peer may choose from.
TARGETS = [
    ("eight schools", models.eight_schools, (2**16, 2**19)),
    ("many-well", suite.many_well, (2**16, 2**19)),
    ("logistic-9", models.logistic, (2**15, 2**18)),
    ("logistic-32", _large_logistic, (2**13, 2**16)),
]
FIRST_ANSWERS = ["eight schools", "many-well", "funnel"]


def compile_together(jobs: list[tuple[Any, ...]]) -> list[Callable[..., Any]]:
    """Compile each function for the arguments that follow it, all with the same precision."""
    with ThreadPoolExecutor(os.cpu_count()) as pool, jax.default_matmul_precision("highest"):
        futures = [pool.submit(jax.jit(fn).lower(*args).compile) for fn, *args in jobs]
        return [future.result() for future in futures]


def verdict(label: str, gains: list[float], goal: float) -> None:
    """Print the mean of some gains beside their goal."""
    mean = geometric_mean(gains)
    print(f"\n{label}: {mean:.3g} in geometric mean, {min(gains):.3g} at worst.")
    if jax.default_backend() == "gpu":
        print(f"The goal of {goal} is {'met' if mean >= goal else 'missed'}.")


def answers(quick: bool) -> bool:
    """Print how far each sampler is off, and return whether all are right."""

    def attempt(name: str) -> tuple[Answer, str]:
        try:
            answer = CHECKS[name](jax.random.key(0))
        except Exception as error:  # The other rows are still worth having.
            return Answer(np.nan, np.nan), f"FAILED: {error!r}"
        return answer, "right" if answer.is_right else "WRONG"

    names = [name for name in CHECKS if not (quick and name in SLOW_ON_CPU)]
    print("| Sampler | Error in log Z | Allowed | Verdict |\n|---|--:|--:|---|")
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        rows = list(pool.map(attempt, names))
    for name, (answer, word) in zip(names, rows, strict=True):
        print(f"| {name} | {answer.error:+.4f} | {answer.allowed:.4f} | {word} |")
    return all(answer.is_right for answer, _ in rows)


def same_work(quick: bool) -> None:
    """Time the same particles, temperatures and moves in both libraries."""
    cases = [
        (f"{name}, {size:,}, {mode} {move}", Work(make_model(), size, move, mode))
        for name, make_model, size in PROBLEMS[: 1 if quick else None]
        for mode, move in SAMPLERS[: 1 if quick else None]
    ]
    keys = list(jax.random.split(jax.random.key(1), 51))
    starts = [work.draw(jax.random.key(2)) for _, work in cases]
    programs = compile_together(
        [
            (side(work), keys[0], start)
            for (_, work), start in zip(cases, starts, strict=True)
            for side in (ours, blackjax_smc)
        ]
    )

    def call(program: Callable[..., Any], start: Any, round_number: int) -> Any:
        return program(keys[round_number], start)[1:]

    print("| Case | Ours, ms | BlackJAX, ms | Speed-up (quartiles) | log Z: ours, peer |")
    print("|---|--:|--:|--:|--:|")
    gains = []
    for index, ((name, _), start) in enumerate(zip(cases, starts, strict=True)):
        calls = [partial(call, program, start) for program in programs[2 * index : 2 * index + 2]]
        jax.block_until_ready([side(0) for side in calls])
        times, outputs = interleave(calls, 0.5, min_rounds=5)
        log_evidences, steps = np.moveaxis(np.array(outputs), -1, 0)
        times *= steps[0, 0] / steps  # Adaptive runs differ by chance in their number of steps.
        low, gain, high = np.percentile(times[:, 1] / times[:, 0], [25, 50, 75])
        gains.append(gain)
        print(
            "| {} | {:.2f} | {:.2f} ".format(name, *1e3 * np.median(times, axis=0))
            + f"| {gain:.2f} ({low:.2f} to {high:.2f}) "
            + "| {:.2f}, {:.2f} |".format(*np.median(log_evidences, axis=0))
        )
    verdict("Speed-up", gains, SAME_WORK_GOAL)


def time_to_accuracy(quick: bool) -> None:
    """Race `infer`, under `jit` and as a plain call, against the best of a grid of the peer's."""
    key, num_seeds = jax.random.key(0), 2 if quick else 20
    targets = [
        (name, make_model(), tuned_blackjax.wide_grid((512,) if quick else sizes))
        for name, make_model, sizes in TARGETS[: 1 if quick else None]
    ]
    plain_calls = [partial(estimate, model, WANTED_ERROR) for _, model, _ in targets]
    peers = [tuned_blackjax.program(model, x) for _, model, grid in targets for x in grid]
    programs = iter(compile_together([(fn, key) for fn in plain_calls + peers]))
    jitted_calls = [next(programs) for _ in targets]

    print(
        "| Target | Gain | Seconds | Error | Evaluations | Plain call: gain | Seconds | Error "
        "| Peer's seconds | Error | Evaluations | Peer's best setting |"
    )
    print("|---|" + "--:|" * 10 + "---|")
    gains, plain_gains = [], []
    for (name, model, grid), jitted, plain in zip(targets, jitted_calls, plain_calls, strict=True):
        rivals = {setting: next(programs) for setting in grid}
        jax.block_until_ready([side(key) for side in (jitted, plain, *rivals.values())])
        charges = {x: screen(rival, model, WANTED_ERROR, num_seeds) for x, rival in rivals.items()}
        best = min(charges, key=charges.__getitem__)
        sides = [seeded(side) for side in (jitted, plain, rivals[best])]
        us, host, them = score(sides, model, WANTED_ERROR, num_seeds)
        gains.append(them.charged / us.charged)
        plain_gains.append(them.charged / host.charged)
        print(
            f"| {name} | {gains[-1]:.3g} | {us.seconds:.3g} | {us.error:.4f} "
            f"| {us.evaluations:.2g} | {plain_gains[-1]:.3g} | {host.seconds:.3g} "
            f"| {host.error:.4f} | {them.seconds:.3g} | {them.error:.4f} "
            f"| {them.evaluations:.2g} | {best} |"
        )
    verdict("Gain under `jit`", gains, ACCURACY_GOAL)
    verdict("Gain of a plain call", plain_gains, ACCURACY_GOAL)


def first_answers(quick: bool) -> None:
    """Time each side in a new process."""
    print("| Target | `infer`, s | BlackJAX, s | Ratio | Second call, s | Error | Peer's error |")
    print("|---|" + "--:|" * 6)
    ratios = []
    for name in FIRST_ANSWERS[: 1 if quick else None]:
        us, them = first_answer.measure(name, 1)
        ratios.append(us["first"] / them["first"])
        print(
            f"| {name} | {us['first']:.2f} | {them['first']:.2f} | {ratios[-1]:.2f} "
            f"| {us['second']:.2f} | {us['error']:+.3f} | {them['error']:+.3f} |"
        )
    print(f"\nOur time over the peer's: {geometric_mean(ratios):.2f} in geometric mean.")


def main() -> None:
    timings = {part.__name__: part for part in (same_work, time_to_accuracy, first_answers)}
    names = ["answers", *timings]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=names, default=names, help="parts to run")
    parser.add_argument("--quick", action="store_true", help="time one small case of each part")
    options = parser.parse_args()
    # The new processes of the first answers need room on the same device.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    sys.stdout.reconfigure(line_buffering=True)
    print(
        f"{jax.devices()[0].device_kind}, {os.cpu_count()} CPU cores; Python "
        f"{platform.python_version()}, JAX {jax.__version__}, BlackJAX {version('blackjax')}"
    )
    are_right = True
    for name in filter(options.only.__contains__, names):
        print(f"\n## {name.replace('_', ' ').capitalize()}\n")
        start = time.perf_counter()
        if name in timings:
            timings[name](options.quick)
        else:
            are_right = answers(options.quick)
        print(f"\nThis part took {time.perf_counter() - start:.0f} s.")
    if not are_right:
        sys.exit("Some answers are wrong; see the first table.")


if __name__ == "__main__":
    main()
