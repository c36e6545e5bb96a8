"""Seconds from the first call to the answer in a new process, beside BlackJAX's adaptive SMC.

Each side's own imports, tracing, compilation and sampling count. There is no compilation cache.
"""

import argparse
import json
import os
import re
import resource
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np

_LEFT_OUT = "pines", "serial numbers, declared"  # The first takes minutes.
_README = Path(__file__).parents[1] / "README.md"
# What the README's example cannot do without: one compiled gradient, and draws of the prior.
_FLOOR = """
draws = jax.jit(jax.vmap(sample_prior))(jax.random.split(jax.random.key(0), 512))
density = lambda p: logprior(p) + loglikelihood(p).sum()
jax.block_until_ready(jax.jit(jax.vmap(jax.value_and_grad(density)))(draws))
"""
_FIT = "fit = pa.infer(key, logprior, loglikelihood, sample_prior)"
_READ = "read = lambda y, p: norm.logpdf(y, p['slope'] * x, p['noise'])"
# Other calls on the README's model: what comes before the clock starts, and what it times.
_CALLS = {
    "`infer`": ("", _FIT),
    "`infer` on an edited model": (
        _FIT,
        _FIT.replace("loglikelihood", "lambda p: loglikelihood(p) / 2"),
    ),
    "`infer` on new data": (_FIT + "; y = y + 0.1", _FIT),
    "`update`, after `infer`": (
        f"{_FIT}; {_READ}",
        "pa.update(key, fit, logprior, loglikelihood, lambda p: read(y + 0.05, p))",
    ),
    "`infer` with `reference=`": (
        "",
        _FIT[:-1] + ", reference=pa.Reference(logprior, sample_prior))",
    ),
    "`from_numpyro` and `infer`": (
        "{numpyro}",
        "pa.infer(key, *pa.interop.from_numpyro(line, x, y))",
    ),
    "`map_problems`, 8 data sets": (
        _READ,
        "pa.map_problems(key, logprior, read, sample_prior, jnp.stack([y] * 8))",
    ),
    "`infer` under `jit`": (
        "",
        "jax.jit(lambda key: pa.infer(key, logprior, loglikelihood, sample_prior))(key)",
    ),
}
_CLOCK = """
import time
key = jax.random.key(0)
{}
start = time.perf_counter()
{}
jax.block_until_ready(jax.live_arrays())
print(time.perf_counter() - start)
"""


def targets() -> dict[str, Any]:
    """Return the continuous suite without pines, then models that no default was tuned to."""
    from benchmarks import held_out, suite

    return {
        name: x for name, x in (suite.TARGETS | held_out.TARGETS).items() if name not in _LEFT_OUT
    }


def answer(side: str, name: str) -> dict[str, float]:
    """Time one side's first and second answers in this process."""
    import jax

    model, key = targets()[name](), jax.block_until_ready(jax.random.key(0))
    start = time.perf_counter()
    if side == "ours":
        import probjax_ais as pa

        def call() -> Any:
            return pa.infer(key, *model[:2], model.sample_one, support=model.support).log_evidence
    else:
        from benchmarks import tuned_blackjax

        program = tuned_blackjax.program(model, tuned_blackjax.Setting(2048, 4, 5, 0.5, False))

        def call() -> Any:
            return program(key)[0]

    error = float(call()) - model.log_evidence
    first = time.perf_counter()
    float(call())
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    return {
        "first": first - start,
        "second": time.perf_counter() - first,
        "error": error,
        "MB": peak,
    }


def in_new_process(*arguments: str) -> tuple[float, str]:
    """Return the seconds that Python takes with these arguments, and what it prints."""
    environment = os.environ | {"JAX_ENABLE_COMPILATION_CACHE": "false"}
    start = time.perf_counter()
    output = subprocess.check_output([sys.executable, *arguments], env=environment, text=True)
    return time.perf_counter() - start, output


def measure(name: str, repeats: int) -> list[dict[str, float]]:
    """Return the medians of our `answer` and of the peer's, each in new processes."""
    rows: dict[str, list[dict[str, float]]] = {"ours": [], "peer": []}
    for side in list(rows) * repeats:
        _, output = in_new_process("-m", __spec__.name, "--side", side, name)
        rows[side].append(json.loads(output))
    return [{x: np.median([row[x] for row in r]) for x in r[0]} for r in rows.values()]


def race(name: str, repeats: int) -> float:
    """Print one line of the table, and return our time over the peer's."""
    ours, peer = measure(name, repeats)
    ratio = ours["first"] / peer["first"]
    print(
        f"| {name} | {ours['first']:.2f} | {peer['first']:.2f} | {ratio:.2f} "
        f"| {ours['second']:.2f} | {ours['MB']:.0f} "
        f"| {ours['error']:+.3f} | {peer['error']:+.3f} |",
        flush=True,
    )
    return ratio


def time_readme(repeats: int) -> None:
    """Time the README's example beside the least that its model needs, then other calls on it."""
    example, numpyro = re.findall(r"```python\n(.*?)```", _README.read_text("utf-8"), re.DOTALL)
    model = example.split("result =")[0]
    floor = model.replace("import probjax_ais as pa", "") + _FLOOR
    times = [[in_new_process("-c", code)[0] for code in (example, floor)] for _ in range(repeats)]
    ours, least = np.median(times, axis=0)
    print(f"\nThe README's example: {ours:.2f} s, which is {ours / least:.2f} times {least:.2f} s.")
    print("\n| First call | Seconds |\n|---|--:|")
    line = numpyro.replace("import arviz", "").split("model =")[0]
    for name, (before, call) in _CALLS.items():
        code = model + _CLOCK.format(before.format(numpyro=line), call)
        elapsed = np.median([float(in_new_process("-c", code)[1]) for _ in range(repeats)])
        print(f"| {name} | {elapsed:.2f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="selects targets")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--side", help="time this side on one target, in this process")
    options = parser.parse_args()
    if options.side:
        print(json.dumps(answer(options.side, options.pattern)))
        return

    from benchmarks import calibration, suite
    from benchmarks.timing import geometric_mean

    print("| Target | `infer` | BlackJAX | Ratio | Second call | Peak, MB | Error | Peer's error |")
    print("|---|" + "--:|" * 7)
    names = [name for name, _ in calibration.selected(targets(), options.pattern)]
    ratios = {name: race(name, options.repeats) for name in names}
    for label, is_tuned in (("the suite", True), ("the others", False)):
        if group := [x for name, x in ratios.items() if (name in suite.TARGETS) == is_tuned]:
            print(f"Geometric mean ratio, {label}: {geometric_mean(group):.2f}")
    time_readme(options.repeats)


if __name__ == "__main__":
    main()
