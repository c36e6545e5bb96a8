"""Arguments that the tools around `ais` share."""

from typing import Any

from probjax_ais.tempering.kernel import Sampler


def check_ais(kernel: Any, name: str = "kernel") -> Sampler:
    """Return `kernel`, if its runs are independent."""
    if not isinstance(kernel, Sampler) or kernel.selection.scheme is not None:
        found = "smc, which resamples" if isinstance(kernel, Sampler) else repr(kernel)
        raise TypeError(f"{name} must come from ais, but got {found}.")
    return kernel
