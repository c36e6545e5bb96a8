"""A whole new process of `infer`, imports included, beside one of NUTS on its defaults."""

import argparse
import pickle
import re
import tempfile
from pathlib import Path
from typing import Any

import jax
import numpy as np

from benchmarks.everyday import blind, posteriordb, simulated
from benchmarks.everyday.case import Case
from benchmarks.first_answer import in_new_process
from benchmarks.models import MissingData
from benchmarks.timing import geometric_mean

GROUPS = {
    "posteriordb": posteriordb.CASES,
    "discrete sites": posteriordb.WITH_DISCRETE_SITES,
    "simulated": simulated.CASES,
    "large": simulated.LARGE,
    "blind": blind.CASES,
}
CASES = {name: case for group in GROUPS.values() for name, case in group.items()}


def fit_by_infer(key: jax.Array, case: Case) -> dict[str, Any]:
    import probjax_ais as pa

    model = pa.interop.from_numpyro(case.model, *case.args)
    result = pa.infer(key, *model)
    return {
        "draws": model.constrain(result.particles),
        "evaluations": result.num_evaluations,
        "effective": result.num_effective_draws,
        "log Z": (result.log_evidence, result.log_evidence_stderr),
    }


def fit_by_nuts(key: jax.Array, case: Case) -> dict[str, Any]:
    from numpyro.infer import MCMC, NUTS

    mcmc = MCMC(NUTS(case.model), num_warmup=1000, num_samples=1000, progress_bar=False)
    mcmc.run(key, *case.args, *case.for_nuts, extra_fields=("num_steps",))
    return {"draws": mcmc.get_samples(), "evaluations": mcmc.get_extra_fields()["num_steps"].sum()}


def timed(side: str, name: str, seed: int) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "fit"
        options = "--side", side, "--output", str(path), "--first-seed", str(seed)
        elapsed, _ = in_new_process("-m", __package__, name, *options)
        return pickle.loads(path.read_bytes()) | {"seconds": elapsed}


def worst_mean(case: Case, draws: dict[str, Any], moments: dict[str, Any]) -> float:
    """Return the largest error of any posterior mean, in posterior sds."""
    found = case.quantities(draws)
    gaps = (np.abs(found[x].mean(axis=0) - mean) / sd for x, (mean, sd) in moments.items())
    return max(map(np.nanmax, gaps))


def least_effective(draws: dict[str, Any]) -> float:
    from numpyro.diagnostics import effective_sample_size

    with np.errstate(all="ignore"):  # Constant entries have none.
        return min(np.nanmin(effective_sample_size(x[None])) for x in draws.values())


def race(name: str, seeds: range) -> float:
    """Print one line of the table, and return our time over the peer's."""
    case = CASES[name]()
    ours, peer = zip(
        *([timed(side, name, x) for side in ("infer", "nuts")] for x in seeds), strict=True
    )
    pooled = {x: np.concatenate([fit["draws"][x] for fit in peer]) for x in peer[0]["draws"]}
    moments = case.moments or {x: (draws.mean(0), draws.std(0)) for x, draws in pooled.items()}
    for fit in peer:
        fit["effective"] = least_effective(fit["draws"])

    def medians(field: str) -> list[float]:
        return [np.median([fit[field] for fit in side]) for side in (ours, peer)]

    times, (estimates, stderrs) = medians("seconds"), np.array([x["log Z"] for x in ours]).T
    error = np.std(estimates, ddof=1) if len(seeds) > 1 else np.nan
    if case.log_evidence is not None:
        error = np.sqrt(np.mean((estimates - case.log_evidence) ** 2))
    print(
        "| {} | {:.1f} | {:.1f} | {:.2f} ".format(name, *times, times[0] / times[1])
        + "| {:,.0f} | {:,.0f} ".format(*medians("evaluations"))
        + "| {:.0f} | {:.0f} ".format(*medians("effective"))
        + f"| {error:.3f} | {stderrs.mean():.3f} "
        + f"| {max(worst_mean(case, fit['draws'], moments) for fit in ours):.2f} |",
        flush=True,
    )
    return times[0] / times[1]


def calibrate(name: str, seeds: range) -> None:
    """Print how `infer` alone fares over many seeds, on a model with a known answer."""
    case = CASES[name]()
    if case.moments is None:
        return
    fits = [jax.device_get(fit_by_infer(jax.random.key(seed), case)) for seed in seeds]
    estimates, stderrs = np.array([x["log Z"] for x in fits], float).T
    errors, worst = (
        estimates - case.log_evidence,
        [worst_mean(case, x["draws"], case.moments) for x in fits],
    )
    print(
        f"| {name} | {np.mean(np.abs(errors) < 1.96 * stderrs):.0%} | {errors.mean():+.3f} "
        f"| {np.sqrt(np.mean(errors**2)):.3f} | {max(worst):.2f} "
        f"| {max(x['evaluations'] for x in fits):,.0f} |",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="selects models")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--side", choices=("infer", "nuts"), help="fit one model in this process")
    parser.add_argument("--output", type=Path, help="where that fit goes")
    parser.add_argument("--calibrate", action="store_true", help="run infer alone, in this process")
    options = parser.parse_args()
    if options.side:
        fit = fit_by_infer if options.side == "infer" else fit_by_nuts
        answer = fit(jax.random.key(options.first_seed), CASES[options.pattern]())
        options.output.write_bytes(pickle.dumps(jax.device_get(answer)))
        return

    seeds = range(options.first_seed, options.first_seed + options.seeds)
    if options.calibrate:
        print("| Model | Coverage | Bias | Real error | Worst mean, sd | Most evaluations |")
        for name in filter(re.compile(options.pattern).search, posteriordb.CASES):
            calibrate(name, seeds)
        return
    print(
        "| Model | `infer`, s | NUTS, s | Ratio | Evaluations | NUTS's, after warm-up "
        "| Effective draws | NUTS's | Error of log Z | Error bar | Worst mean, sd |\n"
        "|---|" + "--:|" * 10
    )
    for label, group in GROUPS.items():
        try:
            if ratios := [race(x, seeds) for x in group if re.search(options.pattern, x)]:
                print(f"Geometric mean ratio, {label}: {geometric_mean(ratios):.2f}")
        except MissingData as error:
            print(f"The group {label!r} is skipped. {error}")


if __name__ == "__main__":
    main()
