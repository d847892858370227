"""Put on the tape the cut that a reentrant checkpoint makes when no input of it requires grad."""

from contextlib import ExitStack
from itertools import takewhile
from typing import Any

import torch
import torch.utils.checkpoint

from .... import frames
from ....runtime import session
from ....runtime.faults import contained, own_frames_hidden
from ..provenance.derived import tensors_among
from ..record import node_stacks
from ..record.history import ATTACHED, TapeEntry
from ..record.patches import patch_eager
from ..record.recording import recording
from ..tensors import quiet


def install(undo: ExitStack) -> None:
    function = torch.utils.checkpoint.CheckpointFunction
    apply, tape = function.apply, recording.history.tape

    def noting_apply(*args: Any, **kwargs: Any) -> Any:
        last = tape[-1] if tape else None
        with own_frames_hidden:
            results = apply(*args, **kwargs)
        if torch.is_grad_enabled() and not session.pauses:
            with contained("recording a checkpoint"), quiet():
                _note(results, last)
        return results

    patch_eager(undo, function, "apply", staticmethod(noting_apply))


def _note(results: object, last_before: TapeEntry | None) -> None:
    outputs = list(tensors_among([results]))
    if any(each.requires_grad for each in outputs):
        return
    tape = recording.history.tape
    inside = takewhile(lambda entry: entry is not last_before, reversed(list(tape)))
    weights = {x for entry in inside for x in entry.inputs if type(x) is int and x & ATTACHED}
    if weights:
        made = tuple(map(id, outputs))
        entry = TapeEntry(
            "checkpoint", tuple(weights), made, recording.nodes.count, frames.store.passes
        )
        tape.append(entry._replace(how="checkpoint", snapshot=node_stacks.capture()))
