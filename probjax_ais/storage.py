"""`save` and `load`: results on disk, as arrays and a JSON tree. Loading runs no stored code."""

from probjax_ais.core.checks import is_traced
from probjax_ais.core.pytrees import PyTree
from probjax_ais.io import codec, format_1
from probjax_ais.io.errors import CheckpointError
from probjax_ais.io.store import Directory, Store


def save(path: Directory, result: PyTree) -> None:
    """Keep a result in the folder `path`. An earlier one is replaced once this one is complete.

    Args:
        path: A folder, which is made if need be. Other files in it are left alone.
        result: What `infer`, `run` or another function returned; or any nest of dicts, lists,
            tuples, named tuples and dataclasses that holds arrays, numbers and strings.

    Raises:
        CheckpointError: If it cannot be written, or the folder holds a checkpoint or is in use.

    Example:
        >>> import tempfile
        >>> import jax.numpy as jnp
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     save(folder, {"draws": jnp.arange(3)})
        ...     load(folder)
        {'draws': array([0, 1, 2], dtype=int32)}
    """
    if is_traced(result):
        raise TypeError("save writes files, so it cannot be used under jit, vmap or grad.")
    (tree, arrays), store = codec.encode(result), Store(path, "save")
    with store.locked():
        if not store.is_empty:
            store.read_record()
        store.write(arrays, {"tree": tree})


def load(path: Directory) -> PyTree:
    """Return what `save` kept in the folder `path`, with NumPy arrays of the stored dtypes.

    A named tuple or dataclass of your own comes back as such if its module has been imported,
    and otherwise as a dict of its fields.

    Raises:
        FileNotFoundError: If nothing was saved there.
        CheckpointError: If it is damaged, or from a later release.
    """
    store = Store(path, "save")
    if store.is_empty:
        raise FileNotFoundError(f"No result has been saved in {store.directory}.")
    while True:
        try:
            record = store.read_record()
            arrays = store.read_arrays(record)
            break
        except CheckpointError:
            # Reading takes no lock, so a `save` may have replaced what was being read.
            if not store.look_again():
                raise
    tree = format_1.migrate_tree(record["tree"]) if record["format"] == 1 else record["tree"]
    return codec.decode(tree, arrays)
