"""Models written in NumPyro, through `infer` to an ArviZ summary, against their exact evidence."""

import argparse
import re
from collections.abc import Callable
from functools import partial
from typing import Any

import arviz
import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
from scipy import integrate, stats

import probjax_ais as pa
from benchmarks.models import MissingData, read_table
from benchmarks.timing import seconds

Case = tuple[Callable[..., None], tuple[Any, ...], float]
EFFECTS = np.array([28.0, 8, -3, 7, -1, 1, 18, 12])
ERRORS = np.array([15.0, 10, 16, 11, 9, 11, 10, 18])


def schools(errors: Any, effects: Any, is_centred: bool) -> None:
    mu = numpyro.sample("mu", dist.Normal(0, 5))
    tau = numpyro.sample("tau", dist.HalfCauchy(5))
    with numpyro.plate("schools", len(errors)):
        if is_centred:
            theta = numpyro.sample("theta", dist.Normal(mu, tau))
        else:
            theta = numpyro.deterministic("theta", mu + tau * numpyro.sample("z", dist.Normal()))
        numpyro.sample("effect", dist.Normal(theta, errors), obs=effects)


def pine(density: Any, strength: Any) -> None:
    precision = numpyro.sample("precision", dist.Gamma(3, 180_000))
    level = numpyro.sample("level", dist.Normal(3000, (0.06 * precision) ** -0.5))
    slope = numpyro.sample("slope", dist.Normal(185, (6 * precision) ** -0.5))
    mean = level + slope * (density - density.mean())
    numpyro.sample("strength", dist.Normal(mean, precision**-0.5), obs=strength)


def die(concentrations: Any, counts: Any) -> None:
    shares = numpyro.sample("shares", dist.Dirichlet(concentrations))
    numpyro.sample("counts", dist.Multinomial(counts.sum(), shares), obs=counts)


def shrunk(readings: Any, is_centred: bool) -> None:
    with numpyro.plate("means", len(readings)):
        scale = numpyro.sample("scale", dist.HalfCauchy(1))
        if is_centred:
            mean = numpyro.sample("mean", dist.Normal(0, scale))
        else:
            mean = scale * numpyro.sample("z", dist.Normal())
        numpyro.sample("reading", dist.Normal(mean, 1), obs=readings)


def radiata(column: int) -> Case:
    table = read_table("radiata_pine.csv", "Williams (1959), Regression Analysis")[1:].astype(float)
    return pine, (table[:, column], table[:, 0]), {1: -310.128286, 2: -301.704602}[column]


def dirichlet(concentration: float) -> Case:
    counts, concentrations = np.array([31, 0, 12, 55, 2, 0]), np.full(6, concentration)
    exact = stats.dirichlet_multinomial.logpmf(counts, concentrations, counts.sum())
    return die, (concentrations, counts), float(exact)


def horseshoe(is_centred: bool) -> Case:
    def joint(scale: float, reading: float) -> float:
        return stats.halfcauchy.pdf(scale) * stats.norm.pdf(reading, 0, np.hypot(1, scale))

    readings = np.array([0.3, -1.1, 0.6, 7.0, -0.2, 1.4, -5.0, 0.1])
    exact = sum(np.log(integrate.quad(joint, 0, np.inf, (y,))[0]) for y in readings)
    return shrunk, (readings, is_centred), exact


CASES: dict[str, Callable[[], Case]] = {
    "eight schools": lambda: (schools, (ERRORS, EFFECTS, False), -31.311347),
    "eight schools, centred": lambda: (schools, (ERRORS, EFFECTS, True), -31.311347),
    "radiata 1": partial(radiata, 1),
    "radiata 2": partial(radiata, 2),
    "Dirichlet(1)": partial(dirichlet, 1.0),
    "Dirichlet(0.1)": partial(dirichlet, 0.1),
    "horseshoe": partial(horseshoe, False),
    "horseshoe, centred": partial(horseshoe, True),
}


def report(name: str, case: Case, num_seeds: int) -> None:
    def fit(seed: int) -> pa.Inference:
        model = pa.interop.from_numpyro(case[0], *case[1])
        return pa.infer(jax.random.key(seed), *model, throw=False)

    cold, first = seconds(fit, 0)
    times, results = zip(*(seconds(fit, seed) for seed in range(num_seeds)), strict=True)
    sound = [result for result in results if result.status == pa.Status.OK]
    errors, stderrs = np.array([(r.log_evidence - case[2], r.log_evidence_stderr) for r in sound]).T
    model = pa.interop.from_numpyro(case[0], *case[1])
    num_rows = len(arviz.summary(pa.interop.to_arviz(first, model)))
    print(
        f"| {name} | {num_seeds - len(sound)} | {np.mean(abs(errors) < 1.96 * stderrs):.0%} | "
        f"{np.sqrt(np.mean(errors**2)):.3f} | {errors.mean():+.3f} | {cold:.1f} | "
        f"{np.median(times):.2g} | {num_rows} |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="selects models by name")
    parser.add_argument("--seeds", type=int, default=40)
    options = parser.parse_args()
    print("| Model | Not OK | Coverage | Real error | Bias | Cold, s | Warm, s | Rows in ArviZ |")
    for name, make in CASES.items():
        if re.search(options.pattern, name):
            try:
                report(name, make(), options.seeds)
            except MissingData as error:
                print(f"{name} is skipped. {error}")


if __name__ == "__main__":
    main()
