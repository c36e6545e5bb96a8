"""Finishing a write that Orbax left in parts, because the folder's path held a `[`."""

import contextlib
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any


@contextlib.contextmanager
def merged(path: Path) -> Iterator[Path]:
    """Give `path`; or if each process's arrays were never merged, a copy in which they are."""
    parts = sorted((path / "arrays").glob("ocdbt.process_*"))
    if not parts or (path / "arrays" / "manifest.ocdbt").exists():
        yield path
        return
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(shutil.copytree(path, Path(folder) / path.name))
        whole = _database(copy / "arrays")
        for part in parts:
            database = _database(copy / "arrays" / part.name)
            for key in database.list().result():
                whole[key] = database[key]
        yield copy


def _database(path: Path) -> Any:
    import tensorstore

    base = {"driver": "file", "path": f"{path}/"}
    return tensorstore.KvStore.open({"driver": "ocdbt", "base": base}).result()
