"""Does the error bar of `infer` hold? Many seeds on its defaults, where log Z is known."""

import argparse
import re
from collections.abc import Callable, Iterator, Mapping
from functools import partial

import jax
import numpy as np

import probjax_ais as pa
from benchmarks import suite
from benchmarks.models import MissingData, Model
from benchmarks.timing import seconds

HEADER = (
    "| Model | Seeds | Not OK | Coverage | Real / reported error | Real error | Bias "
    "| Evaluations | Seconds |\n|---|--:|--:|--:|--:|--:|--:|--:|--:|"
)


def report(name: str, model: Model, num_seeds: int) -> pa.Inference:
    """Print one line of the table, and return the last result."""
    functions = model.logprior, model.loglikelihood, model.sample_one
    infer = partial(pa.infer, support=model.support, throw=False)
    rows = []
    for seed in range(num_seeds):
        elapsed, result = seconds(infer, jax.random.key(seed), *functions)
        error = float(result.log_evidence) - model.log_evidence
        rows.append(
            [result.status, error, result.log_evidence_stderr, result.num_evaluations, elapsed]
        )
    statuses, errors, stderrs, evaluations, times = np.array(rows, float).T
    is_ok = statuses == pa.Status.OK
    errors, stderrs = errors[is_ok], stderrs[is_ok]
    real, reported = np.sqrt(np.mean(errors**2)), np.sqrt(np.mean(stderrs**2))
    print(
        f"| {name} | {num_seeds} | {np.sum(~is_ok)} | {np.mean(abs(errors) < 1.96 * stderrs):.0%} "
        f"| {real / reported:.2f} | {real:.3f} | {errors.mean():+.3f} "
        f"| {evaluations.mean():,.0f} | {times[1:].mean():.3g} |",
        flush=True,
    )
    return result


def selected(
    targets: Mapping[str, Callable[[], Model]], pattern: str
) -> Iterator[tuple[str, Model]]:
    """Yield the models whose names match, and whose data is at hand."""
    for name, make_model in targets.items():
        try:
            if re.search(pattern, name):
                yield name, make_model()
        except MissingData as error:
            print(f"Skipping {name}: {error}")


def main(targets: Mapping[str, Callable[[], Model]], default_pattern: str = "") -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default=default_pattern, help="selects targets")
    parser.add_argument("--seeds", type=int, default=100)
    options = parser.parse_args()
    print(HEADER)
    for name, model in selected(targets, options.pattern):
        report(name, model, options.seeds)


if __name__ == "__main__":
    main(suite.TARGETS, "^(?!pines)")
