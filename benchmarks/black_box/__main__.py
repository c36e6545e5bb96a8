"""Calls of a NumPy likelihood, beside nautilus, pocoMC and dynesty; coverage; and two processes."""

import argparse
import time
import warnings

import jax
import numpy as np
from scipy import stats

import probjax_ais as pa
from benchmarks.black_box.held_out import FAMILIES
from benchmarks.black_box.peers import PEERS, Outcome, measure
from benchmarks.black_box.targets import TARGETS, Target
from benchmarks.timing import geometric_mean

# A peer whose log Z is further off than this sets no mark.
_RIGHT = 0.1


def ours(target: Target, size: int, seed: int) -> tuple[float, float]:
    model = pa.interop.from_numpy(target.loglikelihood, target.marginals, vectorized=True)
    result = pa.infer(jax.random.key(seed), *model, num_particles=size, throw=False)
    return result.log_evidence, result.log_evidence_stderr


def describe(name: str, outcomes: list[Outcome]) -> Outcome:
    """Print a row for some of our runs, and return their medians."""
    errors, stderrs, calls, seconds = np.array(outcomes).T
    covered = np.sum(np.abs(errors) < 1.96 * stderrs)
    print(
        f"| {name} | {np.median(calls):,.0f} | {np.median(seconds):.1f} | "
        f"{np.sqrt(np.mean(errors**2)):.3f} | {np.abs(errors).max():.3f} | "
        f"{covered} of {len(calls)} |",
        flush=True,
    )
    return Outcome(*np.median(outcomes, axis=0))


def cheapest(peer: str, target: Target, limit: float) -> Outcome:
    """Try ever larger populations, until one is right or out of time."""
    sampler, sizes = PEERS[peer]
    most = 0
    for size in sizes:
        outcome = measure(sampler, target, size, 0, limit)
        most = max(most, outcome.calls)
        print(f"    {peer} {size}: {outcome}", flush=True)
        if not abs(outcome.error) > _RIGHT:
            break
    return outcome._replace(calls=most)


def calls(names: list[str], seeds: range, peers: list[str], limit: float) -> None:
    """A peer is charged what an error bar of 0.05 would take; if out of time, its most calls."""
    ratios = []
    for name in names:
        target = TARGETS[name]()
        own = describe(name, [measure(ours, target, 512, seed, np.inf) for seed in seeds])
        outcomes = [cheapest(peer, target, limit) for peer in peers]
        marks = [
            x.calls * np.fmax(x.stderr / 0.05, 1) ** 2
            for x in outcomes
            if not abs(x.error) > _RIGHT
        ]
        if marks:
            ratios.append(own.calls / min(marks))
            print(f"    {ratios[-1]:.2f} of the best peer's calls")
    if ratios:
        print(f"Geometric mean {geometric_mean(ratios):.2f}; the goal is 0.5.")


def coverage(names: list[str], seeds: range) -> None:
    """Each seed draws its own target."""
    for name in names:
        targets = (FAMILIES[name](np.random.default_rng(seed)) for seed in seeds)
        describe(
            name, [measure(ours, x, 512, i, np.inf) for i, x in zip(seeds, targets, strict=True)]
        )


def processes() -> None:
    """The likelihood keeps a core busy for 20 ms."""

    def loglikelihood(x: np.ndarray) -> float:
        end = time.process_time() + 0.02
        while time.process_time() < end:
            pass
        return -np.sum((x - 1) ** 2) / 0.5

    seconds = []
    for pool in (None, 2):
        start = time.perf_counter()
        model = pa.interop.from_numpy(loglikelihood, [stats.norm()] * 3, pool=pool)
        pa.infer(jax.random.key(0), *model)
        seconds.append(time.perf_counter() - start)
    print(f"{seconds[0]:.1f} s alone, {seconds[1]:.1f} s in two: {np.divide(*seconds):.2f} times.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "part", choices=["calls", "coverage", "processes"], nargs="?", default="calls"
    )
    parser.add_argument("--only", nargs="*", help="Targets or families, by name.")
    parser.add_argument("--seeds", type=int, nargs=2, default=[100, 110], metavar=("FIRST", "END"))
    parser.add_argument("--peers", nargs="*", default=list(PEERS), choices=list(PEERS))
    parser.add_argument("--limit", type=float, default=240, help="Seconds of a peer's own work.")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    if options.part == "calls":
        calls(options.only or list(TARGETS), range(*options.seeds), options.peers, options.limit)
    elif options.part == "coverage":
        coverage(options.only or list(FAMILIES), range(*options.seeds))
    else:
        processes()
