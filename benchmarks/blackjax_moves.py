"""`check_invariance` on each algorithm of BlackJAX that `from_blackjax` accepts."""

import argparse
import re
from collections.abc import Callable, Iterator
from typing import Any

import blackjax
import jax
import jax.numpy as jnp
import numpy as np

import probjax_ais as pa

DIAGONAL = np.array([0.4, 2.5, 1.0], "f4")
DENSE = np.array([[2.0, 0.7, -0.3], [0.7, 0.6, 0.1], [-0.3, 0.1, 1.0]], "f4")
MEAN = np.array([0.5, -1.0, 0.2], "f4")
METRIC = "inverse_mass_matrix"
# Long steps: at 0.6, even a kernel with no valid correction can pass.
STEP, STEPS = {"step_size": 1.0}, {"step_size": 1.0, "num_integration_steps": 3}


def gumbel(x: jax.Array) -> jax.Array:
    return -jnp.sum(x + jnp.exp(-x))


def draw_gumbel(key: jax.Array) -> jax.Array:
    return jax.random.gumbel(key, MEAN.shape)


def _wide_step(key: jax.Array) -> jax.Array:
    return 2 * jax.random.normal(key, MEAN.shape)


# The argument that takes a metric or a covariance, if there is one, and the other arguments.
SETTINGS: dict[str, tuple[str | None, dict[str, Any]]] = {
    "hmc": (METRIC, STEPS),
    "dhmc": (METRIC, STEP),
    "nuts": (METRIC, STEP | {"max_num_doublings": 3}),
    "rmhmc": ("mass_matrix", STEPS),
    "ghmc": ("momentum_inverse_scale", {"step_size": 0.4, "alpha": 0.1, "delta": 0.1}),
    "mala": (None, STEP),
    "barker": (METRIC, STEP),
    "adjusted_mclmc": (METRIC, STEPS | {"L_proposal_factor": 1.25}),
    "adjusted_mclmc_dynamic": (METRIC, STEP),
    "gist_step_size": (METRIC, {"initial_step_size": 1.0}),
    "gist_trajectory_length": (METRIC, STEP | {"max_num_steps": 16}),
    "elliptical_slice": ("cov", {"mean": MEAN}),
    "mgrad_gaussian": ("covariance", STEP | {"mean": MEAN}),
    "slice_sampling": (None, {}),
    "coordinate_slice": (None, {}),
    "normal_random_walk": ("sigma", {}),
    "additive_step_random_walk": (None, {"random_step": lambda key, x: _wide_step(key)}),
    "rmh": (None, {"proposal_generator": lambda key, x: x + _wide_step(key)}),
    "irmh": (
        None,
        {
            "proposal_distribution": _wide_step,
            "proposal_logdensity_fn": lambda start, end: -jnp.sum(end.position**2) / 8,
        },
    ),
}
ALGORITHMS = {
    name: x for name, x in vars(blackjax).items() if isinstance(x, blackjax.GenerateSamplingAPI)
} | {"normal_random_walk": blackjax.additive_step_random_walk.normal_random_walk}


def make_move(name: str, metric: str, route: str) -> Any:
    algorithm, (argument, parameters) = ALGORITHMS[name], SETTINGS[name]
    if argument is not None:
        diagonal = np.diag(DIAGONAL) if name == "mgrad_gaussian" else DIAGONAL
        parameters = parameters | {argument: jnp.asarray(DENSE if metric == "dense" else diagonal)}
    if route == "wrapped":
        return pa.interop.from_blackjax(lambda target: algorithm(target, **parameters))
    return pa.interop.from_blackjax(algorithm, **parameters)


def cases() -> Iterator[tuple[str, str, str]]:
    for name, (argument, _) in SETTINGS.items():
        for metric in ("diagonal", "dense") if argument else ("none",):
            yield from ((name, metric, route) for route in ("direct", "wrapped"))


def is_refused(algorithm: Callable[..., Any]) -> bool:
    try:
        pa.interop.from_blackjax(algorithm)
    except (TypeError, ValueError) as error:
        return "does not keep its target invariant" in str(error)
    return False


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="selects rows, as 'mhmc dense'")
    parser.add_argument("--chains", type=int, default=200_000)
    options = parser.parse_args()
    covered = [ALGORITHMS[name] for name in SETTINGS]
    others = {name: x for name, x in ALGORITHMS.items() if x not in covered}
    print("Refused:", ", ".join(name for name, x in others.items() if is_refused(x)))
    failures = [f"{name} has no settings" for name, x in others.items() if not is_refused(x)]
    print("| Algorithm | Metric | Route | Largest drift, in standard errors | Limit | Moved |")
    for case in cases():
        if not re.search(options.pattern, " ".join(case)):
            continue
        try:
            move, key = make_move(*case), jax.random.key(0)
            seen = pa.testing.check_invariance(
                key, move, gumbel, draw_gumbel, num_chains=options.chains, num_moves=4
            )
            outcome = f"{seen.largest_drift:.1f} | {seen.limit:.1f} | {seen.moved_share:.0%}"
        except (AssertionError, TypeError, ValueError) as error:
            failures.append(" ".join(case))
            outcome = f"{type(error).__name__}: {error}"
        print(f"| {' | '.join(case)} | {outcome} |", flush=True)
        jax.clear_caches()
    if failures:
        raise SystemExit(f"Failed: {', '.join(failures)}")


if __name__ == "__main__":
    main()
