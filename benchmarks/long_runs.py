"""Long runs: kills at random moments, the cost of saving, many data sets and many updates."""

import argparse
import hashlib
import os
import resource
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.stats import norm
from jax.tree_util import Partial
from scipy import stats

import probjax_ais as pa
from benchmarks import models, suite
from benchmarks.devices import normal, shifted
from benchmarks.timing import seconds

MANY_WELL = suite.many_well()  # Built once, or every call would compile.


def long_run(scale: float, **options: Any) -> pa.Result:
    key, num_steps = jax.random.key(0), int(5300 * scale)
    kernel = pa.smc(normal, shifted, move=pa.hmc(4), num_mcmc_steps=2)
    state = kernel.init(key, jax.random.normal(key, (65_536, 8)))
    options |= {"args": (np.linspace(0, 1, num_steps),), "adaptor": kernel.default_adaptation()}
    return pa.run(
        key, kernel, state, kernel.init_params(state), num_steps, collect="ess", **options
    )


def long_infer(scale: float, **options: Any) -> pa.Inference:
    functions = MANY_WELL.logprior, MANY_WELL.loglikelihood, MANY_WELL.sample_one
    options |= {"tolerance": 8e-5 / scale**0.5, "max_evaluations": 1e10}
    return pa.infer(jax.random.key(0), *functions, **options)


JOBS = {"run": long_run, "infer": long_infer}


def digest(result: Any) -> str:
    return hashlib.sha256(
        b"".join(np.asarray(x).tobytes() for x in jax.tree.leaves(result))
    ).hexdigest()


def kills(name: str, scale: float) -> None:
    """Kill a job 20 times, each a random moment after it has saved, and let it finish."""
    rng = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as root:
        environment = os.environ | {"JAX_COMPILATION_CACHE_DIR": f"{root}/programs"}
        command = [sys.executable, "-m", "benchmarks.long_runs", "work", name, f"--scale={scale}"]
        start = partial(subprocess.Popen, env=environment, stdout=subprocess.PIPE, text=True)
        expected, folder = start(command).communicate()[0], Path(root, "checkpoint")
        command.append(f"--checkpoint={folder}")
        num_kills = num_torn = 0
        for turn in range(20):
            before, worker = set(folder.glob("*[0-9]")), start(command)
            while worker.poll() is None and not set(folder.glob("*[0-9]")) - before:
                time.sleep(0.01)
            time.sleep(rng.uniform(0, 0.6))
            while turn % 2 and worker.poll() is None and not any(folder.glob("*tmp*")):
                time.sleep(0.002)  # Every other kill waits for the next save to begin.
            num_kills += worker.poll() is None
            worker.kill()
            worker.wait()
            num_torn += any(folder.glob("*tmp*"))
        is_same = len(expected) > 60 and start(command).communicate()[0] == expected
    print(f"{name}: {num_kills} kills, {num_torn} during a save; identical: {is_same}")


def overhead(name: str, scale: float) -> None:
    """Time a warm job plain, with a bar and checkpoints, and plain again."""
    job = partial(JOBS[name], scale)
    with tempfile.TemporaryDirectory() as root:
        # Its schedule is part of the program, so `run` is warmed up at its full length.
        warm = job if name == "run" else partial(JOBS[name], scale / 100)
        warm(progress=True, checkpoint=f"{root}/warm")
        plain = seconds(job)
        watched = seconds(partial(job, progress=True, checkpoint=f"{root}/timed"))
        again = seconds(job)
    print(
        f"{name}: plain {plain[0]:.1f} (it may compile) and {again[0]:.1f} s, watched and saved "
        f"{watched[0]:.1f} s; identical: {digest(plain[1]) == digest(watched[1])}"
    )


def readings(data: jax.Array, x: jax.Array) -> jax.Array:
    return jnp.sum(norm.logpdf(data, x), where=data != 0)  # Zero marks what is not yet seen.


def exact_log_evidence(data: np.ndarray) -> np.ndarray:
    """Of normal means, for data of shape (..., rows, coordinates)."""
    law = stats.multivariate_normal(cov=1 + np.eye(data.shape[-2]))
    return law.logpdf(np.swapaxes(data, -1, -2)).sum(axis=-1)


def draw_two(key: jax.Array) -> jax.Array:
    return jax.random.normal(key, (2,))


def simulate(count: int, num_rows: int) -> np.ndarray:
    rng = np.random.default_rng(0)
    return (rng.normal(size=(count, 1, 2)) + rng.normal(size=(count, num_rows, 2))).astype("f4")


def report(results: pa.Inference, data: np.ndarray) -> str:
    errors = np.asarray(results.log_evidence) - exact_log_evidence(data)
    stderrs, is_ok = np.asarray(results.log_evidence_stderr), np.asarray(results.status) == 0
    errors, stderrs = errors[is_ok], stderrs[is_ok]
    return (
        f"{np.sum(~is_ok)} of {len(is_ok)} not OK, "
        f"coverage {np.mean(abs(errors) < 1.96 * stderrs):.1%}, "
        f"error {np.sqrt(np.mean(errors**2)):.3f}, reported {np.sqrt(np.mean(stderrs**2)):.3f}"
    )


def many() -> None:
    data, key = simulate(10_000, 10), jax.random.key(0)
    elapsed, results = seconds(pa.map_problems, key, normal, readings, draw_two, data)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    print(f"{report(results, data)}; {elapsed:.0f} s, compiling included; {peak:.1f} GB resident")


def updates(scale: float) -> None:
    """For each of 100 * scale data sets, fit 5 rows and then append 40, one at a time."""
    data, results, started = simulate(round(100 * scale), 45), [], time.perf_counter()
    for seed, rows in enumerate(data):
        seen = [Partial(readings, rows * (np.arange(45) < n)[:, None]) for n in range(5, 46)]
        keys = jax.random.split(jax.random.key(seed), 41)
        result = pa.infer(keys[0], normal, seen[0], draw_two)
        for key, old, new in zip(keys[1:], seen[:-1], seen[1:], strict=True):
            result = pa.update(key, result, normal, old, new)
        results.append(result)
    stacked = jax.tree.map(lambda *leaves: np.stack(leaves), *results)
    print(f"{report(stacked, data)}; {time.perf_counter() - started:.0f} s in all")


def precision() -> None:
    """A regression whose likelihood is ruined by an accelerator's default matrix products."""
    model = models.sharp_regression()
    result = pa.infer(jax.random.key(0), *model[:2], model.sample_one)
    print(f"{result!r} on {jax.default_backend()}; exact {model.log_evidence:.3f}")


def main() -> None:
    simple = {"many": many, "updates": lambda: updates(options.scale), "precision": precision}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", choices=["kills", "overhead", "work", *simple])
    parser.add_argument("job", nargs="?", choices=JOBS, default="run")
    parser.add_argument("--scale", type=float, default=1.0, help="the job's relative length")
    parser.add_argument("--checkpoint", help="for work: a folder to save in after every stretch")
    options = parser.parse_args()
    if options.study == "work":
        saving = {"checkpoint": options.checkpoint, "checkpoint_seconds": 0}
        print(digest(JOBS[options.job](options.scale, **saving)))
    elif options.study in simple:
        simple[options.study]()
    else:
        (kills if options.study == "kills" else overhead)(options.job, options.scale)


if __name__ == "__main__":
    main()
