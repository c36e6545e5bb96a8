"""From format 1's description of a call to something that describes as the call itself does."""

from typing import Any

from probjax_ais.io.format_1.names import CLASSES, as_record
from probjax_ais.io.identity import Described, Opaque
from probjax_ais.io.records import Record

_KIND = " (its kind)"
_WRAPPERS = {
    "FunctionPath": "function",
    "MappedMove": "move",
    "BlackjaxMove": "move",
    "_Tuner": "adaptors",
}
# Their fields count as those of what holds them.
_PARTS = {"Selection", "Mutation", "Patience", "Request"}
# Two classes had each of these names. Only that of diffusion had this field.
_OF_DIFFUSION = {"Ledger": "log_twist", "Mixture": "means"}


def arguments_of(kind: str, settings: dict[str, Any]) -> dict[str, Any]:
    """Return the arguments of a call of the function `kind`, by their public names."""
    arguments = _fields(settings)
    if kind == "infer":
        rejects = arguments.pop("reject_nan") == Described("True")
        arguments["on_nan"] = "reject" if rejects else "raise"
        if (pair := arguments.get("reference", {})) is not None:  # Bare functions left no entry.
            parts = {"logdensity": pair.get("0"), "sample": pair.get("1")}
            arguments["reference"] = Record("reference", parts)
    if kind == "map_problems":
        arguments |= arguments.pop("options", {})
        arguments.pop("throw", None)
    return arguments


def _fields(entries: dict[str, Any]) -> dict[str, Any]:
    """Nest entries by the first name in their paths."""
    groups: dict[str, dict[str, Any]] = {}
    for path, entry in entries.items():
        name = path.removesuffix(_KIND).partition(".")[0]
        groups.setdefault(name, {})[path[len(name) :]] = entry
    fields: dict[str, Any] = {}
    for name, group in groups.items():
        value = _value(group)
        fields |= value if group.get(_KIND) in _PARTS else {name: value}
    return fields


def _value(group: dict[str, Any]) -> Any:
    if "" in group:
        return None if group[""] == "None" else Described(group[""])
    name = group.get(_KIND)
    fields = _fields({path[1:]: entry for path, entry in group.items() if path.startswith(".")})
    if name is None or name in _PARTS:
        return fields
    if name in _WRAPPERS:
        return fields.get(_WRAPPERS[name])
    addresses = [address for address in CLASSES if address.endswith(f".{name}")]
    if name in _OF_DIFFUSION:
        is_diffusion = _OF_DIFFUSION[name] in fields
        addresses = [x for x in addresses if x.startswith("diffusion") == is_diffusion]
    return as_record(addresses[0], fields) if addresses else Opaque(list(fields.values()))
