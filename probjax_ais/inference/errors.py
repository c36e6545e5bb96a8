"""The error for a likelihood outside JAX that fails."""

import os
from collections.abc import Callable
from typing import Any


class LikelihoodError(RuntimeError):
    """A likelihood of `from_numpy` raised an exception, or killed its worker.

    Attributes:
        parameters: What it was called with. If the culprit is unknown, a list of the suspects.
    """

    def __init__(self, message: str, parameters: Any = None) -> None:
        super().__init__(message)
        self.parameters = parameters
        self.write_checkpoint: Callable[[Any], None] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.args[0], self.parameters)

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Keep every finished call. The same call of `infer` goes on from `checkpoint=folder`."""
        if self.write_checkpoint is None:
            raise ValueError("Only the importance sampling of a plain call of infer can be saved.")
        self.write_checkpoint(folder)
