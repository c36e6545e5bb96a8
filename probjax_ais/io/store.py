"""A folder that holds one set of named arrays and a JSON record, replaced atomically by Orbax."""

import contextlib
import json
import os
import re
import shutil
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

from probjax_ais.io import lock
from probjax_ais.io.codec import Arrays
from probjax_ais.io.errors import CheckpointError
from probjax_ais.io.format_1.repairs import merged

type Directory = str | os.PathLike[str]

FORMAT_VERSION = 2
_WRITE = re.compile(r"probjax_ais_([1-9]\d*)(\.orbax-checkpoint-tmp.*)?")
# A write has both, and a damaged one is still known by either.
_MARKS = "record/metadata", "arrays/_METADATA"
# A Path turns gs://bucket into gs:/bucket. One letter is a drive.
_SCHEME = re.compile(r"(^|[/\\])[A-Za-z][A-Za-z0-9+.-]+:([/\\]|$)")


class Store:
    """The folder `directory`, for records of one `kind`. All processes must use it alike."""

    def __init__(self, directory: Directory, kind: str) -> None:
        if _SCHEME.search(str(directory)) or _SCHEME.search(os.fspath(directory)):
            raise ValueError(
                f"{directory} is a URL, not a local folder. Mount it, and give that path."
            )
        try:
            import filelock  # noqa: F401
            import orbax.checkpoint
        except ImportError as error:
            raise ImportError(
                "Saving needs Orbax and filelock: pip install orbax-checkpoint filelock."
            ) from error
        self._orbax = orbax.checkpoint
        self.directory, self._kind = Path(directory).expanduser().resolve(), kind
        # Orbax merges the parts of its database by a glob, which misreads these characters.
        use_ocdbt = not set("[*?") & set(str(self.directory))
        self._checkpointer = self._orbax.Checkpointer(
            self._orbax.CompositeCheckpointHandler(
                arrays=self._orbax.PyTreeCheckpointHandler(use_ocdbt=use_ocdbt),
                record=self._orbax.JsonCheckpointHandler(),
            )
        )
        self._serial = 0
        self._taken: set[Path] = set()
        self.look_again()

    def look_again(self) -> bool:
        """Find the latest write, and return whether it is another than before."""
        before = self._serial
        self._serial = max((serial for serial, _ in self._writes() if serial), default=0)
        return self._serial != before

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other jobs out, as any that writes must."""
        with lock.locked(self.directory):
            self.look_again()
            # Listed now, while no process of this job is writing.
            self._taken = set(self.directory.iterdir())
            yield

    @property
    def is_empty(self) -> bool:
        """Whether no write has ever been completed here."""
        return self._serial == 0

    def read_record(self) -> dict[str, Any]:
        """Return what was written beside the arrays, in the format that it names."""
        record = self._restore("record", self._orbax.args.JsonRestore())
        if not (isinstance(record, dict) and {"format", "kind", "checksums"} <= record.keys()):
            raise self.refusal("is damaged: its record is incomplete")
        if record["format"] not in range(1, FORMAT_VERSION + 1):
            raise self.refusal(
                f"has format {record['format']}, and this release reads up to {FORMAT_VERSION}. "
                "Upgrade"
            )
        if record.pop("seal", None) != _seal(record):
            raise self.refusal("is damaged: its record does not match its checksum")
        if record["kind"] != self._kind:
            raise self.refusal(f"was written by {record['kind']}, not by {self._kind}")
        return record

    def read_arrays(self, record: dict[str, Any], shardings: Arrays | None = None) -> Arrays:
        """Return the arrays: those named in `shardings` on devices, and the rest in NumPy."""

        def how(name: str) -> Any:
            if name in (shardings or {}):
                return self._orbax.ArrayRestoreArgs(sharding=(shardings or {})[name])
            return self._orbax.RestoreArgs(restore_type=np.ndarray)

        expected = record["checksums"]
        args = self._orbax.args.PyTreeRestore(restore_args={name: how(name) for name in expected})
        arrays = self._restore("arrays", args)
        for name, total in _checksums(arrays).items():
            # Format 1 summed a big-endian array's words as they lay, and noted nothing else of it.
            if total != expected.get(name) and record["format"] == 1:
                array = np.asarray(arrays[name])
                arrays[name] = array.astype(array.dtype.newbyteorder())
                total = int(_sum_words(arrays[name]))
            if total != expected.get(name):
                raise self.refusal("is damaged: its arrays do not match their checksums")
        if arrays.keys() != expected.keys():
            raise self.refusal("is damaged: some of its arrays are missing")
        return arrays

    def write(self, arrays: Arrays, record: dict[str, Any]) -> None:
        """While `locked`, store arrays that are neither empty nor keys, in place of the last."""
        header = {"format": FORMAT_VERSION, "kind": self._kind, "checksums": _checksums(arrays)}
        record = header | record
        args = self._orbax.args
        items = args.Composite(
            arrays=args.PyTreeSave(arrays), record=args.JsonSave({**record, "seal": _seal(record)})
        )
        serial = self._serial + 1
        while self._path(serial) in self._taken:
            serial += 1
        try:
            self._checkpointer.save(self._path(serial), args=items)
            self._serial = serial
        except (OSError, ValueError) as error:
            raise lock.write_failure(self.directory, error) from error
        finally:
            self._tidy()

    def refusal(self, reason: str) -> CheckpointError:
        """Return the error that says why the contents cannot be used."""
        return CheckpointError(f"{self._path(self._serial)} {reason}. It was left untouched.")

    def _path(self, serial: int) -> Path:
        return self.directory / f"probjax_ais_{serial}"

    def _writes(self) -> Iterator[tuple[int, Path]]:
        """Yield what this class has written, with a serial of 0 for what was cut short."""
        for path in self.directory.iterdir() if self.directory.is_dir() else ():
            if match := _WRITE.fullmatch(path.name):
                if match[2]:
                    yield 0, path
                elif any((path / mark).is_file() for mark in _MARKS):
                    yield int(match[1]), path

    def _restore(self, item: str, args: Any) -> Any:
        try:
            with merged(self._path(self._serial)) as readable:
                items = self._orbax.args.Composite(**{item: args})
                return self._checkpointer.restore(readable, args=items)[item]
        except Exception as error:  # Orbax and its libraries have no common error.
            raise self.refusal(f"is damaged or unreadable ({str(error)[:300]})") from error

    def _tidy(self) -> None:
        """Remove older writes, and any that was cut short."""
        for serial, path in list(self._writes()) if jax.process_index() == 0 else ():
            if serial < max(self._serial, 1):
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
