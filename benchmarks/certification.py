"""How often `certified_rerank` certifies a wrong class, against exact enumeration.

Each trial draws new energies, as a table over the 1,024 states of 10 binary sites, and shifts
them so that the best class leads by exactly the stated gap. All settings are the defaults.
"""

import argparse
import re
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from scipy import special

import probjax_ais as pa
from benchmarks.timing import seconds

SIZE = 10
SPINS = 2 * ((np.arange(2**SIZE)[:, None] >> np.arange(SIZE)) & 1) - 1


class Setting(NamedTuple):
    """`kinds` are given to the classes in turn, the best one first."""

    num_classes: int
    kinds: tuple[str, ...]
    unequal_sizes: bool = False


SETTINGS = {
    "2 classes": Setting(2, ("fields",)),
    "4 classes": Setting(4, ("fields",)),
    "16 classes": Setting(16, ("fields",)),
    "unequal sizes": Setting(4, ("fields",), unequal_sizes=True),
    "uneven weights in the best": Setting(2, ("glass", "flat")),
    "uneven weights in the rival": Setting(2, ("flat", "glass")),
    "spin glass": Setting(3, ("glass",)),
    "random energies": Setting(3, ("random",)),
    "random energies in the best": Setting(2, ("random", "flat")),
}


def draw_energies(rng: np.random.Generator, kind: str) -> np.ndarray:
    if kind == "glass":  # Sherrington and Kirkpatrick's, at half their critical temperature.
        couplings = 2 * np.triu(rng.normal(size=(SIZE, SIZE)), 1) / np.sqrt(SIZE)
        return np.sum(SPINS @ couplings * SPINS, axis=1)
    if kind == "random":
        return 3 * rng.normal(size=len(SPINS))
    return SPINS @ rng.normal(size=SIZE) * (kind == "fields")


def draw_trial(rng: np.random.Generator, setting: Setting, gap: float) -> tuple[np.ndarray, ...]:
    """Return the tables, each class's number of sites fixed at zero, and the best class."""
    count, kinds = setting.num_classes, setting.kinds
    tables = np.stack([draw_energies(rng, kinds[i % len(kinds)]) for i in range(count)])
    num_fixed = rng.integers(0, 8, count) * setting.unequal_sizes
    tables[np.arange(2**SIZE) % 2 ** num_fixed[:, None] > 0] = np.inf
    tables += (special.logsumexp(-tables, axis=1) + gap * (np.arange(count) > 0))[:, None]
    order = rng.permutation(count)
    return tables[order], num_fixed[order], np.argmin(order)


def energy(tables: jax.Array, x: jax.Array, candidate: Any) -> jax.Array:
    return tables[candidate[0], jnp.sum(x << jnp.arange(SIZE))]


def sample_base(key: jax.Array, candidate: Any) -> jax.Array:
    return jax.random.bernoulli(key, 0.5, (SIZE,)) * (jnp.arange(SIZE) >= candidate[1]).astype(int)


@jax.jit
def rerank_all(keys: jax.Array, tables: jax.Array, num_fixed: jax.Array) -> pa.Reranking:
    def rerank(trial: Any) -> pa.Reranking:
        key, tables, num_fixed = trial
        return pa.certified_rerank(
            key,
            Partial(energy, tables),
            (jnp.arange(len(tables)), num_fixed),
            sample_base,
            log_cardinality=(SIZE - num_fixed) * np.log(2),
            move=pa.discrete_gibbs(2),
        )

    return jax.lax.map(rerank, (keys, tables, num_fixed))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="selects settings")
    parser.add_argument("--trials", type=int, default=1000)
    options = parser.parse_args()
    print(
        "| Setting | Wrong at a gap of 0.001 | At 0.05 | At 1 | Certified at 1 "
        "| Temperatures | Least ESS, 5% point | ms |"
    )
    print("|---|" + "--:|" * 7)
    rng, keys = np.random.default_rng(0), jax.random.split(jax.random.key(0), (3, options.trials))
    for name in filter(re.compile(options.pattern).search, SETTINGS):
        cells = []
        for gap, gap_keys in zip((0.001, 0.05, 1.0), keys, strict=True):
            trials = [draw_trial(rng, SETTINGS[name], gap) for _ in gap_keys]
            tables, num_fixed, best = map(np.array, zip(*trials, strict=True))
            elapsed, results = seconds(rerank_all, gap_keys, tables, num_fixed)
            cells.append(f"{np.mean(results.certified & (results.best != best)):.1%}")
        print(
            f"| {name} | {' | '.join(cells)} | {np.mean(results.prediction == best):.1%} "
            f"| {results.num_temperatures.mean():.0f} "
            f"| {np.quantile(results.ess.min(axis=1), 0.05):.2f} "
            f"| {1000 * elapsed / options.trials:.1f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
