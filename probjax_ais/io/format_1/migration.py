"""Format 1's records as format 2's."""

import json
import re
from collections.abc import Callable
from typing import Any

from probjax_ais.io import codec, identity, leaves
from probjax_ais.io.codec import Arrays
from probjax_ais.io.errors import CheckpointError
from probjax_ais.io.format_1 import infer
from probjax_ais.io.format_1.arguments import arguments_of
from probjax_ais.io.format_1.carry import Leaves
from probjax_ais.io.format_1.names import CLASSES, as_record

_DEFAULT_BUDGET = 1e8
_LEDGER = "evidence_remainder|has_resampled|idle_steps|chain_variances|offender|log_twist|memory"
_RENAMED_LEAVES = {
    "^rows_": "trace_",
    "^results_traits_": "results_model_",
    f"(?<!^trace)_ledger_(?={_LEDGER})": "_bookkeeping_",
}


def migrate_tree(node: Any) -> Any:
    """Give tags to the package's classes in the JSON tree of a saved result."""
    if isinstance(node, list):
        return list(map(migrate_tree, node))
    if not isinstance(node, dict):
        return node
    if "class" not in node:
        return {key: migrate_tree(value) for key, value in node.items()}
    fields = {name: migrate_tree(value) for name, value in node["fields"].items()}
    package, _, address = ".".join(node["class"]).partition(".")
    if package != "probjax_ais":
        return {**node, "fields": fields}
    if address not in CLASSES:
        raise CheckpointError(f"The saved {address} is no result of a public function.")
    return as_record(address, fields)._asdict()


def migrate_checkpoint(
    record: dict[str, Any],
    read_arrays: Callable[[dict[str, Any]], Arrays],
    given: dict[str, Any],
    limit: float,
) -> tuple[dict[str, Any], Arrays | None]:
    """Return a checkpoint's record in format 2, and its arrays unless they stay as they are.

    Format 1 kept only a digest of a float, so the tolerance and the budget are taken from the
    call that resumes: its arguments are `given`, and its limit is `limit`.
    """
    kind, arguments = record["kind"], arguments_of(record["kind"], record["settings"])
    stored = arguments.pop("num_steps" if kind == "run" else "max_evaluations", None)
    known_limit = _known_limit(stored, limit)
    migrated = {
        **record,
        "arguments": identity.describe(arguments),
        "limit": known_limit or 0,
        "trials": {},
    }
    names = {key: key.partition("_")[2] for key in record["types"]}
    if kind != "infer":
        return migrated | {"carry": _carry(names, record["types"])}, None

    arrays = read_arrays(record)
    carry = Leaves([(name, arrays[key]) for key, name in names.items()])
    contents = infer.contents(carry, given["tolerance"], is_replay=arguments["plan"] is not None)
    tree, arrays = codec.encode(contents)
    migrated["densities"] = infer.densities(carry, record["densities"])
    migrated["limit"] = known_limit or float(contents["learned"]["num_evaluations"])
    return migrated | {"tree": tree}, arrays


def _known_limit(stored: identity.Described | None, given: float) -> float | None:
    if stored is None:
        return _DEFAULT_BUDGET
    if isinstance(stored.entry, str):
        return int(stored.entry)
    descriptions = (identity.describe({"limit": value}) for value in (stored, float(given)))
    return None if identity.differences(*descriptions) else given


def _carry(names: dict[str, str], types: dict[str, str]) -> dict[str, Any]:
    def renamed(name: str) -> str:
        for old, new in _RENAMED_LEAVES.items():
            name = re.sub(old, new, name)
        return name

    def entry(key: str) -> dict[str, Any]:
        dtype, bracket, shape = types[key].partition("[")
        return {"array": key, "dtype": dtype, "shape": json.loads(bracket + shape)}

    return dict(zip(leaves.numbered(map(renamed, names.values())), map(entry, names), strict=True))
