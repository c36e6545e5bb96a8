"""The checkpoint that a call of `infer` asks for."""

from typing import Any, NamedTuple


class Folder(NamedTuple):
    """Where to save a call, if anywhere; how often; and the arguments by which it is known."""

    path: Any
    seconds: float
    arguments: dict[str, Any]
