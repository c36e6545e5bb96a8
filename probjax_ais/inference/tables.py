"""Numbers as plain text."""

import math
from typing import Any


def with_error(value: Any, stderr: Any) -> str:
    """Format a value to the second digit of its standard error."""
    value, stderr = float(value), float(stderr)
    if not math.isfinite(stderr):
        return f"{value:.3f}"
    decimals = min(max(1 - math.floor(math.log10(stderr)), 0), 6) if stderr else 3
    return f"{value:.{decimals}f} +- {stderr:.{decimals}f}"


def format_table(rows: list[list[str]]) -> str:
    """Align the first column to the left, and the others to the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows
    )
