"""Checkpoints that hold a job's whole carry, leaf by leaf under stored names."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from probjax_ais.core import trace
from probjax_ais.core.bar import Style
from probjax_ais.core.pacing import Advance, Saving, pace
from probjax_ais.core.pytrees import PyTree
from probjax_ais.io import leaves
from probjax_ais.io.checkpoints import Checkpoints, Probe

# The leaves of this field have a row for each step, so a higher limit lengthens them.
_GROWING = "trace_"


def pace_with_checkpoints(
    advance: Advance,
    job: PyTree,
    fresh: PyTree,
    style: Style | None,
    checkpoints: Checkpoints,
    probe: Callable[[PyTree], Probe],
    extend: Callable[[PyTree], PyTree] = lambda carry: carry,
) -> PyTree:
    """Like `pace`, from the stored carry if there is one, after `extend` if the limit is higher."""

    def save(carry: PyTree) -> None:
        named = leaves.by_name(carry)
        arrays = {str(index): x for index, x in enumerate(named.values())}
        listed = [{"array": key, **leaves.type_of(x)} for key, x in arrays.items()]
        checkpoints.write({"carry": dict(zip(named, listed, strict=True))}, arrays, probe(carry))

    with checkpoints.opened() as record:
        carry = fresh
        if record is not None:
            carry = _restore(checkpoints, record, fresh)
            checkpoints.check(record, probe(carry))
            carry = extend(carry) if record["limit"] < checkpoints.call.limit else carry
        return pace(advance, job, carry, style, Saving(checkpoints.is_due, save))


def _restore(checkpoints: Checkpoints, record: dict[str, Any], fresh: PyTree) -> PyTree:
    """Return the stored carry, placed like `fresh`."""
    stored, templates = record["carry"], leaves.find(fresh)
    may_grow = record["limit"] < checkpoints.call.limit
    misfits = sorted(stored.keys() - {leaf.name for leaf in templates})
    shardings = {}
    for name, template, is_optional in templates:
        grows, wanted = may_grow and name.startswith(_GROWING), leaves.type_of(template)
        if name not in stored:
            misfits += [] if grows or is_optional else [name]
        elif stored[name]["dtype"] != wanted["dtype"] or (
            stored[name]["shape"][grows:] != wanted["shape"][grows:]
        ):
            misfits.append(name)
        elif isinstance(template, jax.Array) and not grows:
            shardings[stored[name]["array"]] = leaves.words_of(template).sharding
    if misfits:
        raise checkpoints.refusal(f"it differs in the shapes or dtypes of {', '.join(misfits[:5])}")
    arrays = checkpoints.read_arrays(record, shardings)

    def restored(leaf: leaves.Leaf) -> Any:
        words = leaves.words_of(leaf.value)
        array = arrays[stored[leaf.name]["array"]] if leaf.name in stored else trace.blank(words)
        if array.shape != words.shape:
            room = np.zeros((len(words) - len(array), *array.shape[1:]), array.dtype)
            array = np.concatenate([array, room])
        return leaves.like(leaf.value, array)

    return leaves.fill(fresh, map(restored, templates))
