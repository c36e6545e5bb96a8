"""Does memory stay flat while a model is edited? Each edit has a program of its own."""

import re
from pathlib import Path

import jax
import numpy as np
from jax.scipy.stats import norm

import probjax_ais as pa

_NUM_EDITS = 200


def main() -> None:
    print("| Edits | Resident, MB | Mappings |\n|--:|--:|--:|")
    for index in range(_NUM_EDITS + 1):
        y = np.linspace(-1, 1, index + 2)
        loglikelihood = jax.tree_util.Partial(lambda y, x: norm.logpdf(y, x, 30.0), y)
        pa.infer(jax.random.key(index), norm.logpdf, loglikelihood, jax.random.normal)
        if index % 50 == 0:
            process = Path("/proc/self")
            (kilobytes,) = re.findall(r"VmRSS:\s*(\d+)", (process / "status").read_text())
            mappings = (process / "maps").read_text().count("\n")
            print(f"| {index} | {int(kilobytes) // 1024} | {mappings} |", flush=True)


if __name__ == "__main__":
    main()
