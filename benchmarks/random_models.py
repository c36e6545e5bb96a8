"""`infer` on its defaults, on models that are drawn at random and have exact answers."""

import argparse
import re
import warnings
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import jax
import numpy as np

import probjax_ais as pa
from benchmarks.families import FAMILIES
from benchmarks.timing import seconds
from probjax_ais.inference import problem


class Run(NamedTuple):
    is_ok: bool
    is_in_reach: bool
    error: float
    stderr: float
    is_float64: bool
    elapsed: float


def runs_of(family: str, options: argparse.Namespace) -> Iterator[Run]:
    for index in options.only or range(options.models):
        drawn = FAMILIES[family](np.random.default_rng([options.draw, index, *family.encode()]))
        model = drawn.model
        for seed in range(options.seeds):
            arguments = jax.random.key(options.seeds * index + seed), *model[:2], model.sample_one
            elapsed, result = seconds(partial(pa.infer, throw=False), *arguments)
            run = Run(
                is_ok=result.status == pa.Status.OK,
                is_in_reach=drawn.rarest_mode >= result.search_reach,
                error=float(result.log_evidence) - model.log_evidence,
                stderr=float(result.log_evidence_stderr),
                is_float64=result.log_evidence.dtype == np.float64,
                elapsed=elapsed,
            )
            if options.verbose:
                print(
                    f"{family} {index}: {pa.Status(int(result.status)).name} {run.error:+.3f} ± "
                    f"{run.stderr:.3f}, {result.log_evidence.dtype}, {elapsed:.1f} s, "
                    f"{result.num_evaluations:.2g} evaluations, rarest {drawn.rarest_mode:.1g}",
                    flush=True,
                )
            yield run


def report(family: str, runs: list[Run]) -> None:
    is_ok, is_in_reach, errors, stderrs, is_float64, elapsed = np.array(runs, float).T
    counts = (is_ok > 0) & (is_in_reach > 0)
    is_wrong = (is_ok > 0) & (np.abs(errors) > np.maximum(5 * stderrs, 0.05))
    coverage = np.mean((np.abs(errors) < 1.96 * stderrs)[counts])
    print(
        f"| {family} | {len(runs)} | {np.sum(is_ok == 0)} | {np.sum(is_wrong & counts)} "
        f"| {coverage:.0%} | {np.sum(is_in_reach == 0)} ({np.sum(is_wrong & ~counts)}) "
        f"| {is_float64.sum():.0f} | {np.median(elapsed):.1f} | {elapsed.max():.1f} |",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="selects families")
    parser.add_argument("--draw", type=int, default=1, help="another gives other models")
    parser.add_argument("--models", type=int, default=15, help="from each family")
    parser.add_argument("--only", type=int, nargs="+", help="the numbers of the models to run")
    parser.add_argument("--seeds", type=int, default=3, help="for each model")
    parser.add_argument("--verbose", action="store_true", help="show every run")
    parser.add_argument("--ascend", action="store_true", help="treat every model as a dear one")
    options = parser.parse_args()
    if options.ascend:
        problem.CHEAP_OPERATIONS = 0
    warnings.simplefilter("ignore")
    print(
        "| Family | Runs | Not OK | Wrong | Coverage | Beyond reach (wrong) | In float64 "
        "| Median, s | Slowest, s |\n|---|" + "--:|" * 8
    )
    for family in filter(re.compile(options.pattern).search, FAMILIES):
        report(family, list(runs_of(family, options)))


if __name__ == "__main__":
    main()
