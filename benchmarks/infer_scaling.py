"""Time, memory and error of `infer` on many data sets, much data and many coordinates."""

import argparse
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.stats import norm
from jax.tree_util import Partial

import probjax_ais as pa
from benchmarks import models
from benchmarks.timing import compile_cold, interleave, seconds

KEY, NUM_BARE_GRADIENTS = jax.random.key(0), 15_000


def logprior(x: jax.Array) -> jax.Array:
    return norm.logpdf(x).sum()


def means(num_sets: int, num_rows: int, size: int, noise: float) -> tuple[Any, Any, np.ndarray]:
    """Return a likelihood of normal means and a sampler of them, data sets, and each log Z."""
    rng = np.random.default_rng(0)
    data = rng.normal(rng.normal(size=(num_sets, 1, size)), noise, (num_sets, num_rows, size))
    centres, spread = data.mean(1, keepdims=True), noise / num_rows**0.5
    gains = norm.logpdf(centres, 0, np.hypot(1, spread)) - norm.logpdf(0, 0, spread)
    exact = gains.sum((1, 2)) + norm.logpdf(data, centres, noise).sum((1, 2))
    model = (
        lambda rows, x: norm.logpdf(rows, x, noise).sum(),
        partial(jax.random.normal, shape=(size,)),
    )
    return model, jnp.asarray(data, float), np.asarray(exact)


def show(label: str, compiling: float, running: float, memory: str, fit: Any, exact: Any) -> None:
    print(
        f"| {label} | {compiling:.0f} | {running:.3g} | {memory} | {np.count_nonzero(fit.status)} "
        f"| {np.sqrt(np.nanmean((fit.log_evidence - exact) ** 2)):.2g} "
        f"| {np.nanmean(fit.log_evidence_stderr):.2g} |",
        flush=True,
    )


def many() -> None:
    print("| Call | Compile, s | Run, s | Memory, MB | Not OK | Real error | Reported |")
    (loglikelihood, draw), data, exact = means(1000, 10, 2, 0.1)
    call = partial(pa.map_problems, KEY, logprior, loglikelihood, draw, data)
    (cold, _), (warm, fits) = seconds(call), seconds(call)
    show("`map_problems`", cold - warm, warm, "", fits, exact)

    def fit(key: jax.Array, rows: jax.Array) -> pa.Inference:
        return pa.infer(key, logprior, Partial(loglikelihood, rows), draw).without_plan()

    inputs = jax.random.split(KEY, len(data)), data
    program, compiling, peak = compile_cold(jax.vmap(fit), *inputs)
    running, fits = seconds(program, *inputs)
    show("`jit` of `vmap`", compiling, running, f"{peak / 1e6:.0f}", fits, exact)


def coordinates() -> None:
    (loglikelihood, draw), (rows,), exact = means(1, 1, 4000, 4.0)
    call = partial(pa.infer, KEY, logprior, Partial(loglikelihood, rows), draw)
    (cold, _), (warm, fit) = seconds(call), seconds(call)
    show("4,000 coordinates", cold - warm, warm, "", fit, exact)


def rows() -> None:
    print("| Model | Rows | First call, s | Evaluations | In float64 | Bare gradients, s | Ratio |")
    for num_rows in (100_000, 1_000_000):
        (loglikelihood, draw), (data,), _ = means(1, num_rows, 2, 1.0)
        logistic = models.logistic(num_rows, 10)
        for name, *model in (
            ("2 means", Partial(loglikelihood, data), draw),
            ("Logistic, 10 weights", logistic.loglikelihood, logistic.sample_one),
        ):
            first, fit = seconds(pa.infer, KEY, logprior, *model)
            gradient = partial(jax.jit(jax.value_and_grad(model[0])), model[1](KEY))
            gradient()
            bare = NUM_BARE_GRADIENTS * np.median(interleave([lambda _, f=gradient: f()], 1)[0])
            print(
                f"| {name} | {num_rows:,} | {first:.3g} | {fit.num_evaluations:,.0f} "
                f"| {bool(fit.traits.was_widened)} | {bare:.3g} | {first / bare:.2f} |",
                flush=True,
            )


if __name__ == "__main__":
    studies = {study.__name__: study for study in (many, coordinates, rows)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", nargs="?", choices=studies)
    chosen = parser.parse_args().study
    for name in [chosen] if chosen else studies:
        studies[name]()
