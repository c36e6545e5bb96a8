"""The carry of a format-1 checkpoint of `infer`, which kept only its leaves and their paths."""

from typing import Any

import numpy as np

from probjax_ais.io import leaves
from probjax_ais.io.format_1.names import as_record
from probjax_ais.io.records import Record


class Leaves:
    """The arrays under one path, by the rest of theirs, in order. False if there are none."""

    def __init__(self, named: list[tuple[str, np.ndarray]]) -> None:
        self._named = named

    def __bool__(self) -> bool:
        return bool(self._named)

    def __getitem__(self, name: str) -> Any:
        return dict(self._named)[name]

    def under(self, path: str) -> "Leaves":
        """Return those whose paths begin with `path`."""
        found = ((name, x) for name, x in self._named if f"{name}_".startswith(f"{path}_"))
        return Leaves([(name[len(path) + 1 :], x) for name, x in found])

    def in_order(self) -> list[np.ndarray]:
        """Return the arrays."""
        return [array for _, array in self._named]

    def by_name(self) -> dict[str, np.ndarray]:
        """Return the arrays by their paths."""
        names = leaves.numbered(name for name, _ in self._named)
        return dict(zip(names, self.in_order(), strict=True))

    def record(self, address: str, **nested: Any) -> Record | None:
        """Return an instance of a class: the `nested` fields, and the arrays outside those."""
        paths = tuple(f"{name}_" for name in nested)
        plain = {name: x for name, x in self._named if not f"{name}_".startswith(paths)}
        return as_record(address, plain | nested) if self else None


def proposal(progress: Leaves) -> Record | None:
    """Return the route of a progress."""
    route = progress.under("route")
    source, schedule = route.under("source"), route.under("schedule")
    return route.record(
        "inference.measure.Route",
        source=source.record(
            "inference.bridge.Source",
            fitted=_reference(source.under("fitted")),
            middles=source.by_name().get("middles"),
        ),
        schedule=schedule.record(
            "inference.schedule.Schedule", params=schedule.under("params").by_name()
        ),
    )


def _reference(fitted: Leaves) -> Record | None:
    mixture, marginals = fitted.under("mixture"), fitted.under("marginals")
    parts = mixture.under("parts").record("references.student.Student")
    gaussians = marginals.under("gaussians").record("references.marginals.Gaussians")
    return fitted.record(
        "references.fitted.FittedReference",
        coupling=fitted.under("coupling").record("references.coupling.Coupling"),
        mixture=mixture.record("references.mixture.Mixture", parts=parts),
        marginals=marginals.record("references.marginals.Marginals", gaussians=gaussians),
    )
