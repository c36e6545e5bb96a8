"""A model with its data, and what is known of its answer."""

from collections.abc import Callable
from typing import Any, NamedTuple


class Case(NamedTuple):
    """A NumPyro model and its arguments.

    Attributes:
        moments: The posterior mean and sd of some quantities, by name.
        quantities: Maps draws of the sites to those quantities, by name.
        for_nuts: More arguments, without which NUTS fails.
    """

    model: Callable[..., None]
    args: tuple[Any, ...]
    log_evidence: float | None = None
    moments: dict[str, tuple[Any, Any]] | None = None
    quantities: Callable[[dict[str, Any]], dict[str, Any]] = dict
    for_nuts: tuple[Any, ...] = ()
