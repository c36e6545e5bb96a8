"""The progress bar."""

import sys
import threading
from typing import Any, NamedTuple

import jax

_LABELS = {"ess": "ESS", "acceptance_rate": "acceptance"}


class Style(NamedTuple):
    """What a bar counts, up to how many if that is known, and the seconds before it appears."""

    unit: str
    total: int | None
    delay: float = 0.0


class Bar:
    """A tqdm bar in the first process, unless there is no style."""

    def __init__(self, style: Style | None) -> None:
        self._style = style if jax.process_index() == 0 else None
        self._tqdm: Any = None
        if self._style is not None:
            from tqdm.auto import tqdm

            unit, total, delay = self._style
            self._tqdm = tqdm(unit=f" {unit}", total=total, delay=delay, miniters=0, smoothing=0.5)

    def show(self, position: float, readings: dict[str, Any]) -> None:
        """Move the bar, and put the readings that are numbers beside it."""
        if self._tqdm is not None:
            pairs = ((_LABELS.get(name, name), float(x)) for name, x in readings.items() if x == x)
            self._tqdm.set_postfix_str(", ".join(f"{name} {x:.3g}" for name, x in pairs), False)
            self._tqdm.update(round(float(position)) - self._tqdm.n)

    def __enter__(self) -> "Bar":
        _open.tqdm = self._tqdm
        return self

    def __exit__(self, *error: object) -> None:
        _open.tqdm = None
        if self._tqdm is not None:
            self._tqdm.close()


def tick(count: int) -> None:
    """Move this thread's bar, if it has one, from within a stretch of work."""
    if getattr(_open, "tqdm", None) is not None:
        _open.tqdm.update(count)


_open = threading.local()
_traced_bars: dict[Style | None, Bar] = {}


def show_from_device(
    style: Style | None, is_first: Any, is_open: Any, position: Any, readings: dict[str, Any]
) -> None:
    """Keep the bar of a compiled program, which has no Python frame to hold it."""
    if is_first or style not in _traced_bars:
        _traced_bars[style] = Bar(style)
    _traced_bars[style].show(position, readings)
    if not is_open:
        _traced_bars.pop(style).__exit__()


def is_watched() -> bool:
    """Whether output goes to a terminal or a notebook."""
    return "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
