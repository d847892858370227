"""Tell the runtime when a bad tensor leaves torch or stops the program, and give it the history."""

import functools
import math
import sys
from collections import OrderedDict
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from types import FrameType, MethodType
from typing import Any

import numpy as np
from torch import Tensor

from ...model import Finding
from ...model.findings import values as v
from ...model.findings.doubts import Gap, Line, MissingEvidence
from ...runtime import session
from ...runtime.escapes import stops
from ...runtime.escapes.departures import Forgiven, Place, departures, position_now
from ...runtime.faults import contained, hide_own_frames, own_frames_hidden
from ...runtime.patching import patch, when_imported
from . import FRAMEWORK, compiled, origins
from .backward.graph import TorchGraph
from .backward.passes import Pass
from .blame.nonfinite import first_to_tell, of_history
from .compat import dynamo, memory
from .provenance import derived, refusals, round_trips, taint
from .record import node_stacks
from .record.links import Link
from .record.patches import patch_eager
from .record.recording import recording
from .record.storages import Derived
from .record.taints import BadTensor
from .tensors import FLOATS, bad_number, dense, floats, kinds_of, quiet

#: The ways out that are no op, as `Arrival.detail` names them.
_METHODS = {"tolist": "number", "numpy": "numpy", "__repr__": "text", "__reduce_ex__": "file"}


class TensorHistory:
    """A `model.ValueHistory`. It holds a graph only if it is given a node."""

    def __init__(self, links: list[Link], node: Any = None) -> None:
        self._links, self._node = links, node
        self.is_deliberate = bool(links) and all(link.innocent for link in links)
        self.is_made = any(
            link.birth.what not in (v.Written, v.Entered, v.Found, v.Uninitialised)
            or any(each.what is v.Turned for each in link.chain())
            for link in links
        )

    def line(self) -> Line:
        link = first_to_tell(self._links).birth if self._links else None
        return None if link is None or link.snapshot is None else link.snapshot.origin()

    def finding(self, arrival: v.Arrival) -> Finding:
        if not self._links:
            doubt = MissingEvidence(Gap.NO_OP_MADE_IT)
            return Finding(
                framework=FRAMEWORK, kind="forward-nonfinite", symptom=arrival, doubt=doubt
            )
        graph = TorchGraph([] if self._node is None else [self._node])

        def blamed() -> Any:
            with quiet():
                return of_history(graph, self._links, arrival)

        found = origins.trace(compiled.trace_value(blamed)).finding
        return found if self._node is not None else replace(found, graph=None)


def history_of(value: object) -> TensorHistory | None:
    base = getattr(value, "base", None) if type(value) is np.ndarray else None
    if isinstance(base, Tensor):  # `numpy()` shares the memory
        value = base
    if not issubclass(type(value), Tensor):
        return None
    recording.checks.flush()
    with quiet():
        tensor = floats(value)
        if tensor is None or not kinds_of(tensor):
            return None
        return TensorHistory(taint.links_of(tensor), getattr(value, "grad_fn", None))


def finding_of(error: BaseException) -> Finding | None:
    """If an op raised this because of a bad operand."""
    if recording.checks.waiting:
        recording.checks.flush()
    if (link := refusals.link_of(error)) is None:
        return None
    return TensorHistory([link]).finding(stops.arrival_of(error, bad_number(link.kinds)))


def note_inner_gradients(run: Pass) -> None:
    """No op is seen in a backward function, so what `grad` gives it has as good as left torch."""
    for each in run.bad_gradients + run.bad_results:
        if links := [part.link for part in each.parts if not part.link.innocent]:
            departures.note(TensorHistory(links), bad_number(each.kinds), "number")


def note_forgiven(bad: list[BadTensor]) -> None:
    """At the end of a pass in which bad values are no failure. Call it under `quiet`."""
    departures.forgiven = None
    if bad and (module := session.ignored_module()) is not None:
        history = TensorHistory([part.link for part in bad[0].parts])
        departures.forgiven = Forgiven(module, history, bad_number(bad[0].kinds), position_now())


def install(undo: ExitStack) -> None:
    patch(undo, recording, "on_departure", _leaves)
    own = undo.enter_context(ExitStack())  # it may be imported much later
    when_imported(undo, "safetensors.torch", functools.partial(_watch_safetensors, own))
    for name, way in _METHODS.items():
        patch_eager(undo, Tensor, name, _NotingMethod(getattr(Tensor, name), way))


class _NotingMethod:
    """Stands in for a method of `Tensor`, and is equal to it.

    A subclass's `__torch_function__` may look it up in a table that was made before recording.
    """

    def __init__(self, method: Callable[..., Any], way: str) -> None:
        functools.update_wrapper(self, method)
        self._method, self._way = method, way

    def __get__(self, tensor: Tensor | None, owner: type | None = None) -> Any:
        return self if tensor is None else MethodType(self, tensor)

    def __call__(self, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        try:
            if not (_is_internal(sys._getframe(1)) or session.pauses or dynamo.is_compiling()):
                _leaves(tensor, self._way)
            return self._method(tensor, *args, **kwargs)
        except BaseException as error:
            hide_own_frames(error)
            raise

    def __eq__(self, other: object) -> bool:
        return self._method is (other._method if type(other) is _NotingMethod else other)

    def __hash__(self) -> int:
        return hash(self._method)


dynamo.hide(_NotingMethod.__get__)
dynamo.hide(_NotingMethod.__call__)


def _is_internal(caller: FrameType) -> bool:
    """Whether gradpdb is reading the tensor, or torch is as a part of printing it."""
    return str(caller.f_globals.get("__name__")).startswith(("gradpdb.", memory.PRINTING_MODULE))


def _watch_safetensors(undo: ExitStack) -> None:
    """It writes a tensor's memory by its address, which no op and no method shows."""
    module = sys.modules["safetensors.torch"]
    for name in ("save", "save_file"):
        patch(undo, module, name, _noting_saves(getattr(module, name)))


def _noting_saves(save: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(save)
    def noting(tensors: Any, *args: Any, **kwargs: Any) -> Any:
        with own_frames_hidden:
            if recording.active and type(tensors) in (dict, OrderedDict) and not session.pauses:
                for tensor in derived.tensors_among(list(tensors.values())):
                    _leaves(tensor, "file")
            return save(tensors, *args, **kwargs)

    return noting


def _is_finite_answer(value: Tensor, result: object) -> bool:
    """Whether the value is known to be finite itself, though it may tell of one that is not."""
    if type(result) is bool:
        return False  # the program may be about to stop because of it
    return value.dtype not in FLOATS or (type(result) is float and math.isfinite(result))


def _note_when_read(value: Tensor) -> None:
    """Logging a loss must not cost a host read of gradpdb's own."""
    if (tensor := dense(value)) is None:
        return
    record = recording.storages.record_of(tensor.untyped_storage())
    place = Place(position_now(), node_stacks.capture())

    def note(_: list[float]) -> None:
        if record.derived is None:
            departures.note_healthy(place.position)
        else:
            _note_answer(record.derived, place)

    recording.checks.later((), note)


def _note_answer(found: Derived, place: Place | None = None) -> None:
    way = "cast" if found.is_cast else "test"
    departures.note(TensorHistory([found.link]), bad_number(found.link.kinds), way, place)


def _leaves(value: Tensor, way: str, result: object = None) -> None:
    """`result` is what came out, if that is known already."""
    if not (recording.checks.waiting or recording.storages.any_marked() or departures.by_position):
        return
    history = None
    with contained("noting a value that leaves torch"), quiet():
        if way != "integer" and recording.checks.waiting:
            if derived.is_unmarked(value):
                departures.note_healthy()
                return
            if _is_finite_answer(value, result):
                _note_when_read(value)
                return
            recording.checks.flush()  # the program is waiting for the device in any case
        if way == "numpy" and (shared := floats(value)) is not None:
            # The array shares its memory, and no op shows what is written through that.
            recording.storages.record_of(shared.untyped_storage()).checked = False
        if not (links := taint.links_of(value)):
            if way != "integer" and (found := derived.behind(value)) is not None:
                _note_answer(found)
                return
        else:
            history, number = TensorHistory(links), bad_number(first_to_tell(links).kinds)
            guilty, tensor = [link for link in links if not link.innocent], floats(value)
            if guilty and tensor is not None and way != "text":
                round_trips.remember(tensor, guilty)
        if history is None and way != "integer":
            departures.note_healthy()
    if history is not None:
        session.departed(history, number, way)
