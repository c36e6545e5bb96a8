"""Seconds to a given error in log Z: `infer` against the best-tuned BlackJAX."""

import argparse
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

import probjax_ais as pa
from benchmarks import suite, tuned_blackjax
from benchmarks.calibration import selected
from benchmarks.models import Model
from benchmarks.timing import compile_cold, geometric_mean, interleave, seconds

Estimator = Callable[[int], Any]
_NUM_SCREENING_SEEDS = 6
# Here the error of BlackJAX is mostly bias, so the gain is left out of every mean.
_NOMINAL = {"Neal's mixture", "funnel"}


class Score(NamedTuple):
    """Means over seeds, and the seconds that the wanted error would take."""

    seconds: float
    error: float
    evaluations: float
    charged: float


def score(estimators: list[Estimator], model: Model, wanted: float, num_seeds: int) -> list[Score]:
    """Run the estimators in turn. One that stops short is charged for the runs it lacks."""
    times, outputs = interleave(estimators, 0, num_seeds, num_seeds)
    estimates, evaluations = np.moveaxis(np.array(outputs, float), -1, 0)
    errors = np.nan_to_num(np.sqrt(np.mean((estimates - model.log_evidence) ** 2, 0)), nan=np.inf)
    charged = times.mean(0) * np.maximum(errors / wanted, 1) ** 2
    return list(map(Score, times.mean(0), errors, evaluations.mean(0), charged))


def estimate(model: Model, wanted: float, key: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Return the log Z of `infer`, and its number of evaluations."""
    result = pa.infer(key, *model[:2], model.sample_one, tolerance=wanted)
    return result.log_evidence, result.num_evaluations


def seeded(program: Callable[[jax.Array], Any], first_seed: int = 0) -> Estimator:
    """Turn a function of a key into one of a round's number."""
    return lambda seed: program(jax.random.key(first_seed + seed))


def screen(
    program: Callable[[jax.Array], Any], model: Model, wanted: float, num_seeds: int
) -> float:
    """Return a peer's charge on seeds of its own, so that its luck there earns nothing."""
    count = min(_NUM_SCREENING_SEEDS, num_seeds // 2)
    return score([seeded(program, 1000)], model, wanted, count)[0].charged


def race(name: str, model: Model, num_seeds: int) -> tuple[float, float]:
    """Print one line of the table; return our charged seconds and the peer's."""
    wanted = 0.1 if name == "pines" else 0.01
    trials = []
    for setting in tuned_blackjax.grid(name):
        program = tuned_blackjax.program(model, setting)
        compiling, program = seconds(lambda p: p.lower(jax.random.key(0)).compile(), program)
        trials.append((screen(program, model, wanted, num_seeds), setting, program, compiling))
    _, setting, program, their_compiling = min(trials, key=lambda trial: trial[0])

    ours = partial(estimate, model, wanted)
    if name == "pines":  # Only a plain call has an ascent. Its "compilation" is its first call.
        our_compiling = seconds(ours, jax.random.key(0))[0]
    else:
        ours, our_compiling, _ = compile_cold(ours, jax.random.key(0))
    us, them = score([seeded(ours), seeded(program)], model, wanted, num_seeds)
    print(
        f"| {name} | {num_seeds} | {them.charged / us.charged:,.1f} "
        f"| {us.seconds:.3g} | {us.error:.4f} | {us.evaluations:.2g} | {our_compiling:.0f} "
        f"| {them.seconds:.3g} | {them.error:.3f} | {them.evaluations:.2g} | {their_compiling:.1f} "
        f"| {setting} |",
        flush=True,
    )
    return us.charged, them.charged


def plot(results: dict[str, tuple[float, float]], path: Path) -> None:
    """Draw each target's two times on a log scale."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    ours, theirs = np.array(list(results.values())).T
    figure = Figure(figsize=(7, 3.6), layout="constrained")
    axes = figure.subplots()
    axes.hlines(list(results), ours, theirs, color="0.8", zorder=0)
    axes.scatter(ours, list(results), label="infer")
    axes.scatter(theirs, list(results), label="BlackJAX, best of a grid", marker="s")
    for name, (us, them) in results.items():
        gain = f"{them / us:,.0f}x" + ", nominal" * (name in _NOMINAL)
        axes.annotate(gain, (them, name), (7, -3), textcoords="offset points")
    axes.set(
        xscale="log",
        xlabel="Warm seconds to an error of 0.01 in log Z" + " (pines: 0.1)" * ("pines" in results),
    )
    axes.set_xlim(right=60 * theirs.max())
    axes.invert_yaxis()
    figure.legend(loc="outside upper center", ncols=2, frameon=False)
    with rc_context({"svg.fonttype": "none"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="selects targets")
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--pines-seeds", type=int, default=20, help="each takes a minute")
    parser.add_argument("--plot", type=Path, help="an SVG file to write")
    options = parser.parse_args()
    print(
        "| Target | Seeds | Gain | Seconds | Error | Evaluations | Compile, s "
        "| Peer's seconds | Error | Evaluations | Compile, s | Peer's best setting |"
    )
    print("|---|" + "--:|" * 10 + "---|")
    results = {
        name: race(name, model, options.pines_seeds if name == "pines" else options.seeds)
        for name, model in selected(suite.TARGETS, options.pattern)
    }
    real = results.keys() - _NOMINAL
    groups = {
        "all": real,
        "regressions": suite.REGRESSIONS,
        "others": real - suite.REGRESSIONS.keys(),
    }
    for label, names in groups.items():
        if gains := [results[name][1] / results[name][0] for name in names if name in results]:
            print(f"Geometric mean gain, {label}: {geometric_mean(gains):,.0f}")
    if options.plot:
        plot(results, options.plot)


if __name__ == "__main__":
    main()
