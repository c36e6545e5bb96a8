"""A folder that holds one set of named arrays and a JSON record, replaced atomically by Orbax."""

import json
import os
import re
import shutil
import zlib
from pathlib import Path
from typing import Any

import jax
import numpy as np

FORMAT_VERSION = 1
_PREFIX = "probjax_ais"


class CheckpointError(RuntimeError):
    """A checkpoint or saved result could not be written, is damaged, or is of another problem.

    What was stored before is left as it was.
    """


class Store:
    """The folder `directory`, for records of one `kind`. All processes must use it alike."""

    def __init__(self, directory: str | os.PathLike[str], kind: str) -> None:
        if "://" in str(directory):
            raise ValueError(
                f"{directory} is no folder of this machine. Mount it, and give that path."
            )
        try:
            import orbax.checkpoint
        except ImportError as error:
            raise ImportError("Saving needs Orbax: pip install orbax-checkpoint.") from error
        self._orbax = orbax.checkpoint
        self.directory, self._kind = Path(directory).expanduser().resolve(), kind
        self._checkpointer = self._orbax.Checkpointer(self._orbax.CompositeCheckpointHandler())
        names = [path.name for path in self.directory.glob(f"{_PREFIX}_*")]
        found = (re.fullmatch(rf"{_PREFIX}_(\d+)", name) for name in names)
        self._serial = max((int(match[1]) for match in found if match), default=0)

    @property
    def is_empty(self) -> bool:
        """Whether no write has ever been completed here."""
        return self._serial == 0

    def read_record(self) -> dict[str, Any]:
        """Return what was written beside the arrays."""
        record = self._restore("record", self._orbax.args.JsonRestore())
        if not (isinstance(record, dict) and {"format", "kind", "checksums"} <= record.keys()):
            raise self.refusal("is damaged: its record is incomplete")
        if record["format"] != FORMAT_VERSION:
            raise self.refusal(
                f"has format {record['format']}, and this release reads {FORMAT_VERSION}. Upgrade"
            )
        if record.pop("seal", None) != _seal(record):
            raise self.refusal("is damaged: its record does not match its checksum")
        if record["kind"] != self._kind:
            raise self.refusal(f"was written by {record['kind']}, not by {self._kind}")
        return record

    def read_arrays(self, record: dict[str, Any], shardings: dict[str, Any] | None) -> Any:
        """Return the arrays with these shardings, or for None, as NumPy arrays."""

        def how(name: str) -> Any:
            if shardings is None:
                return self._orbax.RestoreArgs(restore_type=np.ndarray)
            return self._orbax.ArrayRestoreArgs(sharding=shardings[name])

        wanted = {name: how(name) for name in record["checksums"]}
        arrays = self._restore("arrays", self._orbax.args.PyTreeRestore(restore_args=wanted))
        if _checksums(arrays) != record["checksums"]:
            raise self.refusal("is damaged: its arrays do not match their checksums")
        return arrays

    def write(self, arrays: dict[str, Any], record: dict[str, Any]) -> None:
        """Store arrays that are neither empty nor keys. Only then is the last write removed."""
        header = {"format": FORMAT_VERSION, "kind": self._kind, "checksums": _checksums(arrays)}
        record = header | record
        args = self._orbax.args
        items = args.Composite(
            arrays=args.PyTreeSave(arrays), record=args.JsonSave({**record, "seal": _seal(record)})
        )
        try:
            self.directory.mkdir(parents=True, exist_ok=True)
            self._checkpointer.save(self._path(self._serial + 1), args=items)
        except (OSError, ValueError) as error:
            self._tidy()
            raise CheckpointError(
                f"Could not write to {self.directory}; check its free space and permissions. "
                f"What it held is intact. The cause: {str(error)[:400]}"
            ) from error
        self._serial += 1
        self._tidy()

    def refusal(self, reason: str) -> CheckpointError:
        """Return the error that says why the contents cannot be used."""
        return CheckpointError(f"{self._path(self._serial)} {reason}. It was left untouched.")

    def _path(self, serial: int) -> Path:
        return self.directory / f"{_PREFIX}_{serial}"

    def _restore(self, item: str, args: Any) -> Any:
        try:
            items = self._orbax.args.Composite(**{item: args})
            return self._checkpointer.restore(self._path(self._serial), args=items)[item]
        except Exception as error:  # Orbax and its libraries have no common error.
            raise self.refusal(f"is damaged or unreadable ({str(error)[:300]})") from error

    def _tidy(self) -> None:
        """Remove older writes, and any that was cut short."""
        for path in self.directory.glob(f"{_PREFIX}_*") if jax.process_index() == 0 else ():
            match = re.fullmatch(rf"{_PREFIX}_(\d+)(\.orbax-checkpoint-tmp.*)?", path.name)
            if match and (match[2] or int(match[1]) < self._serial):
                shutil.rmtree(path, ignore_errors=True)  # The next write tries again.


def _seal(record: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(record, sort_keys=True).encode())


def _checksums(arrays: dict[str, Any]) -> dict[str, int]:
    """Sum each array's words, which gives one answer however it is sharded."""
    on_host = {name: x for name, x in arrays.items() if not isinstance(x, jax.Array)}
    on_device = {name: x for name, x in arrays.items() if name not in on_host}
    sums = {name: _sum_words(np.asarray(x)) for name, x in on_host.items()}
    sums |= jax.device_get(_sum_all_words(on_device))
    return {name: int(total) for name, total in sums.items()}


def _sum_words(array: Any) -> Any:
    parts = (array.real, array.imag) if array.dtype.kind == "c" else (array,)
    words = (x if x.dtype == bool else x.view(f"uint{8 * x.dtype.itemsize}") for x in parts)
    sums = [x.sum(dtype="uint64" if x.dtype.itemsize == 8 else "uint32") for x in words]
    return sums[0] if len(sums) == 1 else sums[0] ^ sums[1]


_sum_all_words = jax.jit(lambda arrays: jax.tree.map(_sum_words, arrays))
