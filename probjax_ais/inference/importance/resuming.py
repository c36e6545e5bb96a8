"""Checkpoints of the rounds: their state, and the answers of the round under way."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any

import numpy as np

from probjax_ais.inference.folder import Folder
from probjax_ais.inference.importance.calls import Calls
from probjax_ais.inference.importance.derived import stacked, unstacked
from probjax_ais.inference.importance.state import State
from probjax_ais.io import codec
from probjax_ais.io.checkpoints import Call, Checkpoints, Probe

NUM_PROBES, SUBFOLDER = 2, "importance"


class Saver:
    """The checkpoints of one call of `infer`."""

    def __init__(self, folder: Folder, budget: float) -> None:
        call, path = (
            Call("infer", "max_evaluations", budget, lambda _: folder.arguments),
            folder.path,
        )
        if isinstance(path, str | os.PathLike):  # Anything else is refused below.
            path = os.path.join(path, SUBFOLDER)
        self.checkpoints = Checkpoints(path, folder.seconds, call)

    @contextlib.contextmanager
    def opened(self, calls: Calls) -> Iterator[State]:
        """Hold the folder, and give the state to go on from. `calls` takes up the journal."""
        with self.checkpoints.opened() as record:
            yield State() if record is None else self._restore(record, calls)

    def write(self, state: State, calls: Calls) -> None:
        """Replace what is stored."""
        points = np.frombuffer(b"".join(calls.journal)).reshape(-1, calls.target.size)
        values = np.array([value for value, _ in calls.journal.values()], float)
        journal = points, values, stacked([extra for _, extra in calls.journal.values()])
        if state.batches:
            points, values = state.batches[-1].points, state.batches[-1].loglikelihoods
        probes = np.argsort(-values)[: min(NUM_PROBES, np.isfinite(values).sum())]
        contents = {
            "state": state._replace(derived=tuple(map(stacked, state.derived))),
            "journal": journal,
            "num_evaluations": calls.count,
            "points": points[probes],
        }
        tree, arrays = codec.encode(contents)
        # Orbax takes milliseconds for each array, and the flows have thousands.
        kinds = {name: [x.dtype.name, x.shape] for name, x in arrays.items()}
        words = np.frombuffer(b"".join(x.tobytes() for x in arrays.values()), np.uint8)
        record = {"tree": tree, "packed": list(kinds.items())}
        self.checkpoints.write(record, {"bytes": words}, Probe(values[probes]))

    def _restore(self, record: dict[str, Any], calls: Calls) -> State:
        words, arrays = self.checkpoints.read_arrays(record)["bytes"], {}
        for name, (dtype, shape) in record["packed"]:
            size = np.dtype(dtype).itemsize * int(np.prod(shape))
            arrays[name], words = words[:size].copy().view(dtype).reshape(shape), words[size:]
        contents = codec.decode(record["tree"], arrays)
        if contents["points"].shape[1] != calls.target.size:
            raise self.checkpoints.refusal("it has another number of parameters")
        probes = Calls(calls.target, np.inf)
        self.checkpoints.check(record, Probe(probes.evaluate(contents["points"])[0].loglikelihoods))
        calls.num_probes, calls.count = probes.count, contents["num_evaluations"]
        state, (points, values, derived) = contents["state"], contents["journal"]
        answers = zip(values, unstacked(derived, len(values)), strict=True)
        calls.journal = dict(zip(map(np.ndarray.tobytes, points), answers, strict=True))
        pairs = zip(state.derived, state.finals, strict=True)
        return state._replace(derived=tuple(unstacked(x, len(batch.points)) for x, batch in pairs))
