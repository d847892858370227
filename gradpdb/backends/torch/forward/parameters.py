"""Put on the tape the two ways into a parameter that are no op: making one, and setting `.data`.

Both cut the graph when they are given a tensor that has one, as in a hypernetwork.
"""

from contextlib import ExitStack
from typing import Any

from torch import Tensor
from torch.nn import Parameter

from .... import frames
from ....runtime import session
from ....runtime.faults import contained, own_frames_hidden
from ..compat import dispatch
from ..record import node_stacks
from ..record.history import ATTACHED, INTO_PARAMETER, TapeEntry
from ..record.patches import patch_eager
from ..record.recording import recording


def install(undo: ExitStack) -> None:
    make, data = Parameter.__new__, Parameter.data

    def new(cls: Any, *args: Any, **kwargs: Any) -> Any:
        with own_frames_hidden:
            parameter = make(cls, *args, **kwargs)
        _note(parameter, args[0] if args else kwargs.get("data"))
        return parameter

    def set_data(parameter: Parameter, value: Any) -> None:
        with own_frames_hidden:
            data.__set__(parameter, value)  # type: ignore[attr-defined]
        _note(parameter, value)

    patch_eager(undo, Parameter, "__new__", staticmethod(new))
    patch_eager(undo, Parameter, "data", property(data.__get__, set_data))  # type: ignore[attr-defined]


def _note(parameter: Any, value: Any) -> None:
    if session.pauses or not isinstance(value, Tensor):
        return
    with contained("recording a parameter"), dispatch.no_torch_function():
        cuts = value.grad_fn is not None
        inputs = (id(value) | (ATTACHED if value.requires_grad else 0),)
        serial, passes = recording.nodes.count, frames.store.passes
        entry = TapeEntry(INTO_PARAMETER, inputs, (id(parameter),), serial, passes)
        if cuts:
            entry = entry._replace(how="parameter", snapshot=node_stacks.capture(2))
        recording.history.tape.append(entry)
