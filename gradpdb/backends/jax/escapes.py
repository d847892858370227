"""Tell the runtime when a bad array of eager JAX, or a truth value computed from one, is read."""

import functools
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import numpy as np

from ...model import Finding, Site, blamed_frame
from ...model.findings import values as v
from ...model.findings.doubts import Gap, Line, MissingEvidence
from ...runtime import session
from ...runtime.escapes.departures import departures
from ...runtime.escapes.plain_values import bad_number
from ...runtime.faults import contained, hide_own_frames
from ...runtime.patching import patch
from . import FRAMEWORK, checking, earlier, private

#: The ways out, as `Arrival.detail` names them. On a CPU numpy also reads the memory directly.
_METHODS = {
    **dict.fromkeys(("__bool__", "__float__", "__int__", "item", "tolist"), "number"),
    **dict.fromkeys(("__repr__", "__str__", "__format__"), "text"),
    "__array__": "numpy",
    "__reduce__": "file",
}


class ArrayHistory:
    """A `model.ValueHistory`. JAX's eager ops are followed by array, not by element."""

    def __init__(self, origin: earlier.Origin | None) -> None:
        self._origin = origin
        self.is_deliberate = origin is not None and origin.how == "written"
        self.is_made = origin is not None and origin.how == "made"

    @functools.cached_property
    def _birth(self) -> earlier.EarlierBirth | None:
        return None if self._origin is None else checking.run(self._origin.birth, (), {})  # type: ignore[no-any-return]

    def line(self) -> Line:
        frame = blamed_frame(self._birth.stack) if self._birth else None
        return None if frame is None else (frame.file, frame.line)

    def finding(self, arrival: v.Arrival) -> Finding:
        found = Finding(framework=FRAMEWORK, kind="forward-nonfinite", symptom=arrival)
        if (birth := self._birth) is None:
            return replace(found, doubt=MissingEvidence(Gap.NO_OP_MADE_IT))
        what = v.Made if self.is_made else v.Written if self.is_deliberate else v.Found
        value = arrival.value if birth.result is None else birth.result
        event = what(op=birth.op, site=Site(birth.stack), value=value)
        event.index, event.operands = birth.at, birth.operands
        if isinstance(event, v.Made):
            event.out_of_range = birth.out_of_range
        return replace(found, events=(event,), culprit=event, position=birth.position)


def history_of(value: object) -> ArrayHistory | None:
    while type(value) is np.ndarray and value.base is not None:  # numpy's view of a JAX array
        value = value.base.obj if type(value.base) is memoryview else value.base
    if type(value) is not private.ArrayImpl or checking.run(bad_number, (value,), {}) is None:
        return None
    return ArrayHistory(earlier.origin_of(value))


def install(undo: ExitStack) -> None:
    for name, way in _METHODS.items():
        patch(undo, private.ArrayImpl, name, _noting(getattr(private.ArrayImpl, name), way))


def _noting(method: Callable[..., Any], way: str) -> Callable[..., Any]:
    @functools.wraps(method)
    def noting(array: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            origin = earlier.origin_of(array)
            if (origin or departures.by_position) and not (checking.state.busy or session.pauses):
                _leaves(array, origin, way)
            return method(array, *args, **kwargs)
        except BaseException as error:
            hide_own_frames(error)
            raise

    return noting


def _leaves(array: Any, origin: earlier.Origin | None, way: str) -> None:
    number = None
    with contained("noting a value that leaves JAX"):
        if origin is None:
            departures.note_healthy()
        elif (number := checking.run(bad_number, (array,), {})) is None:
            departures.note(ArrayHistory(origin), origin.value, "test")
    if number is not None:
        session.departed(ArrayHistory(origin), number, way)
