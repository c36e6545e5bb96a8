"""Time, memory and error of `infer` on many data sets, much data and many coordinates."""

import argparse
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.stats import norm
from jax.tree_util import Partial

import probjax_ais as pa
from benchmarks.timing import compile_cold, seconds


def job(num_sets: int, num_rows: int, size: int, noise: float) -> None:
    """Estimate `size` means with a standard normal prior, each from `num_rows` observations."""
    rng = np.random.default_rng(0)
    data = rng.normal(rng.normal(size=(num_sets, 1, size)), noise, (num_sets, num_rows, size))
    exact = norm.logpdf(data.mean(1), 0, (1 + noise**2 / num_rows) ** 0.5).sum(1)

    def loglikelihood(rows: jax.Array, x: jax.Array) -> jax.Array:
        # Row by row, less its value at the sample mean, so that float32 can hold the sum.
        centre = rows.mean(0)
        gains = (x - centre) * (2 * rows - x - centre) / (2 * noise**2)
        return gains.sum() - size * np.log(2 * np.pi * noise**2 / num_rows) / 2

    def fit(key: jax.Array, rows: jax.Array) -> Any:
        model = Partial(loglikelihood, rows), lambda key: jax.random.normal(key, (size,))
        result = pa.infer(key, lambda x: norm.logpdf(x).sum(), *model)
        return result.log_evidence, result.log_evidence_stderr

    inputs = jax.random.split(jax.random.key(0), num_sets), jnp.asarray(data, float)
    if num_sets == 1:
        inputs = inputs[0][0], inputs[1][0]
    program, compiling, peak = compile_cold(jax.vmap(fit) if num_sets > 1 else fit, *inputs)
    elapsed, (estimates, stderrs) = seconds(program, *inputs)
    print(
        f"| {num_sets:,} | {num_rows:,} | {size:,} | {compiling:.0f} | {elapsed:.3g} "
        f"| {peak / 1e6:.0f} | {np.isnan(estimates).sum()} "
        f"| {np.sqrt(np.nanmean((estimates - exact) ** 2)):.2g} | {np.nanmean(stderrs):.2g} |",
        flush=True,
    )


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__).parse_args()
    print(
        "| Data sets | Rows | Coordinates | Compile, s | Run, s | Memory, MB | Not OK "
        "| Real error | Reported |\n" + "|--:" * 9 + "|"
    )
    job(1000, 10, 2, 0.1)
    job(1, 100_000, 2, 1.0)
    job(1, 1, 4000, 4.0)
