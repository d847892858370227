"""Treat each call of a `torch.compile`d function as one op, and keep enough to run it again.

Inside such a region the frames are dynamo's rewritten ones and the ops are fused, so nothing seen
there could be blamed. gradpdb steps aside altogether, and dynamo finds torch as it always is.
"""

import cmath
import sys
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from types import FrameType, MethodType
from typing import Any

import torch
from torch import Tensor

from .... import frames
from ....model.findings import values as v
from ....runtime import session
from ....runtime.faults import contained, say_once
from ....runtime.patching import patch, when_imported
from ..compat import autodiff, devices, dispatch, dynamo, memory
from ..forward.op_mode import recorder
from ..provenance import taint
from ..provenance.reading import Operand
from ..record import node_stacks
from ..record.history import ATTACHED, TapeEntry
from ..record.holding import hold_tensor
from ..record.links import Anchor, Link
from ..record.patches import EagerPatches
from ..record.pending import is_captured
from ..record.recording import recording
from ..record.taints import Part
from ..record.tokens import OpaqueCall
from ..replay.calls import Surroundings, keep, tensors_in
from ..tensors import NAN, bad_mask, extremes, floats, kinds_between, quiet, widened

LABEL = "compiled code"
_KEPT_PASSES = 3
_MOST_KEPT = 4096


class _Pin:
    """On a region's nodes: keeps a function that nothing else does, for as long as its graph."""

    def __init__(self, function: Any) -> None:
        self.function = function


class Region(OpaqueCall):
    """One call. The nodes that it made refer to it; it refers to no graph."""

    def __init__(self, frame: FrameType, call: dynamo.CompiledCall) -> None:
        function = call.function
        bound = type(function) is MethodType
        self.function: Callable[[], Any] = _weakly(function)
        self.key = id(function.__self__ if bound else function)
        self.name = _name_of(function)
        self.by_inductor = call.by_inductor
        with dispatch.no_torch_function():
            self.call = frames.store.capture(frame)
        self.passes = frames.store.passes
        earlier = _regions.latest.get(self.key)
        #: Whether it writes to its arguments. Then they are copied from the next call on.
        self.writes: bool = earlier is not None and earlier.writes
        self.surroundings: Surroundings | None = Surroundings.now()
        with quiet():
            self.arguments = keep((call.args, call.kwargs), self.writes)
        #: Which of its outputs leaves a node, by that node's serial number and the slot.
        self.exits: dict[int, dict[int, int]] = {}
        #: The gradients of its outputs in the last backward pass.
        self.seeds: dict[int, Any] = {}
        #: The backward calls made inside it so far.
        self.backwards = 0
        #: The id of the exception that it ended with.
        self.raised = 0
        self.pin: weakref.ref[_Pin] | None = None

    def identity(self) -> tuple[str, tuple[str, int] | None]:
        """The function's name, and the line that called it."""
        return self.name, None if self.call is None else self.call.origin()

    def forget(self) -> None:
        if self.pin is not None and (pin := self.pin()) is not None:
            pin.function = None
        self.arguments = self.surroundings = None
        self.seeds.clear()


class _Open:
    """A region that is running."""

    def __init__(self, frame: FrameType, call: dynamo.CompiledCall) -> None:
        self.frame = frame
        self.started = False
        self.region = Region(frame, call)
        with quiet():
            self.given = [(t, memory.version(t)) for t in tensors_in((call.args, call.kwargs))]
        self.had_mode = False


class _Regions:
    """The calls of compiled functions that are running, or may yet be run again."""

    def __init__(self) -> None:
        #: The last finished call of each function.
        self.latest: dict[int, Region] = {}
        #: Those that still hold their arguments, oldest first.
        self.young: deque[weakref.ref[Region]] = deque()
        #: By thread.
        self.open: dict[int, _Open] = {}

    def clear(self) -> None:
        for region in filter(None, (each() for each in self.young)):
            region.forget()
        for table in (self.young, self.latest, self.open):
            table.clear()


_regions = recording.feature(_Regions)


def latest_calls() -> list[Region]:
    """The last finished call of each compiled function, oldest first."""
    return list(_regions.latest.values())


def current() -> Region | None:
    """The call that this thread is in."""
    return as_region(recording.regions.get(threading.get_ident()))


def any_seen() -> bool:
    return bool(_regions.latest or recording.regions)


def as_region(call: OpaqueCall | None) -> Region | None:
    return call if isinstance(call, Region) else None


def of_node(node: Any) -> Region | None:
    token = node_stacks.token_of(node)
    return None if token is None else as_region(token.region)


def install(undo: ExitStack) -> None:
    own = undo.enter_context(ExitStack())  # dynamo may be imported much later
    when_imported(undo, dynamo.MODULE, partial(_attach, own))


def _attach(undo: ExitStack) -> None:
    """Hook what every compiled function calls, so that those made before recording are seen."""
    module = sys.modules[dynamo.MODULE]
    hooks = [getattr(module, name, None) for name in dynamo.REGION_HOOKS]
    if None in hooks:
        say_once(f"with torch {torch.__version__}, a fault in compiled code cannot be traced.")
        return
    on_entry: Any = hooks[0]
    on_switch: Any = hooks[1]

    def entering() -> Any:
        if threading.get_ident() not in _regions.open and recording.active and not session.pauses:
            compiler = dynamo.set_compiler(None)  # older versions leave an outer one on
            try:
                with contained("entering compiled code"):
                    _enter(sys._getframe(1))
            finally:
                dynamo.set_compiler(compiler)
        return on_entry()

    def switching(callback: Any) -> Any:
        running = _regions.open.get(threading.get_ident())
        if running is not None and running.frame is sys._getframe(1):
            if running.started:  # dynamo is switched on, and then off
                with contained("leaving compiled code"):
                    dynamo.when_ended(running.frame, partial(_ended, running))
            running.started = True
        return on_switch(callback)

    hook: Any
    for name, hook in zip(dynamo.REGION_HOOKS, (entering, switching), strict=True):
        dynamo.hide(hook, and_callees=False)
        patch(undo, module, name, hook)


def _enter(frame: FrameType) -> None:
    call = dynamo.compiled_call(frame)
    if call is None or dynamo.is_compiling():
        return
    running = _Open(frame, call)
    _regions.young.append(weakref.ref(running.region))
    _age()
    _step_aside(running)


def _step_aside(running: _Open) -> None:
    thread = threading.get_ident()
    _regions.open[thread], recording.regions[thread] = running, running.region
    running.had_mode = dispatch.remove_mode(recorder)
    recording.feature(EagerPatches).lift()


def _come_back(running: _Open) -> None:
    thread = threading.get_ident()
    del _regions.open[thread], recording.regions[thread]
    if running.had_mode:
        dispatch.add_mode(recorder)
    if not _regions.open:
        recording.feature(EagerPatches).restore()


@contextmanager
def outside() -> Iterator[None]:
    """Record as usual for a while, though this thread may be inside a region."""
    running = _regions.open.get(threading.get_ident())
    if running is not None:
        _come_back(running)
    try:
        yield
    finally:
        if running is not None:
            _step_aside(running)


def _ended(running: _Open, returned: bool, result: Any) -> None:
    with contained("leaving compiled code"):
        _leave(running, returned, result)


def _leave(running: _Open, returned: bool, result: Any) -> None:
    _come_back(running)
    region = running.region
    _regions.latest.pop(region.key, None)
    _regions.latest[region.key] = region
    if len(_regions.latest) > _MOST_KEPT:
        del _regions.latest[next(iter(_regions.latest))]
    if not returned:
        region.raised = id(sys.exception())
    recording.nodes.count_at_last_op = recording.nodes.count
    with quiet():
        outputs, pin = list(tensors_in(result)), _Pin(region.function())
        region.pin = weakref.ref(pin)
        for number, output in enumerate(outputs):
            node: Any = output.grad_fn
            token = node_stacks.token_of(node)
            if token is not None and token.region is region:
                region.exits.setdefault(token.serial, {}).setdefault(output.output_nr, number)
                node.metadata["gradpdb_pin"] = pin
        written = [t for t, version in running.given if memory.version(t) != version]
        region.writes |= bool(written)
        _log(region, [tensor for tensor, _ in running.given], outputs)
        for number, output in enumerate(outputs):
            _check(region, number, output)
        for tensor in written:
            _check(region, None, tensor)


def _log(region: Region, given: list[Tensor], outputs: list[Tensor]) -> None:
    """An output with no graph may have been cut from it in there."""
    inputs = tuple(id(each) | (ATTACHED if each.requires_grad else 0) for each in given)
    fresh = [each for each in outputs if all(each is not other for other in given)]
    grad_off = not torch.is_grad_enabled()
    entry = TapeEntry(LABEL, inputs, (), recording.nodes.count, frames.store.passes, grad_off)
    if attached := tuple(id(each) for each in fresh if each.requires_grad):
        recording.history.tape.append(entry._replace(outputs=attached))
    if loose := tuple(id(each) for each in fresh if not each.requires_grad):
        cut = entry._replace(how="no-grad" if grad_off else "detach", snapshot=region.call)
        recording.history.tape.append(cut._replace(outputs=loose))


def _check(region: Region, number: int | None, value: Tensor) -> None:
    if (tensor := floats(value)) is None:
        return
    if recording.checks.is_deferred(tensor):
        if not is_captured(devices.stream_of(tensor)):
            seen = Operand("result", recording.checks.sightings.of(tensor))
            recording.checks.later(extremes(tensor), partial(_settle, region, number, seen))
    elif not cmath.isfinite(widened(tensor).sum().item()):
        ends = [each.item() for each in extremes(tensor)]
        _settle(region, number, Operand("result", tensor), ends)


def _settle(region: Region, number: int | None, result: Operand, ends: list[float]) -> None:
    kinds = kinds_between(*ends)
    if not kinds or (result.record.taint is not None and number is not None):
        return  # with a history, it is a view of something that was given
    snapshot = region.call and region.call.lasting()
    tensor = result.get()
    masks = [None] if tensor is None else taint.split_nans(tensor, bad_mask(tensor))
    parts = []
    for mask in masks:
        if mask is not None or tensor is None:
            link = Link(
                v.Opaque, LABEL, snapshot, kinds or NAN, anchor=Anchor(region=region, output=number)
            )
            parts.append(Part(link.locate(tensor, mask), mask))
    if parts:
        taint.stain(result.record, result.geometry, result.size, parts)


def watch(nodes: list[Any]) -> list[Any]:
    """A backward pass is about to start: keep the gradients that enter regions."""
    _age()
    if (inside := current()) and autodiff.current_task() == -1:
        inside.backwards += 1
    handles = []
    for node in nodes if _regions.young else ():
        token, region = node_stacks.token_of(node), of_node(node)
        if token is not None and region is not None and (slots := region.exits.get(token.serial)):
            for number in slots.values():
                region.seeds.pop(number, None)
            handles.append(node.register_prehook(partial(_keep_seeds, region, slots)))
    return handles


def _keep_seeds(region: Region, slots: dict[int, int], grad_out: tuple[Any, ...]) -> None:
    with contained("keeping a gradient"), quiet():
        for slot, number in slots.items():
            if grad_out[slot] is not None:
                region.seeds[number] = hold_tensor(grad_out[slot])


def _age() -> None:
    oldest = frames.store.passes - _KEPT_PASSES
    while _regions.young:
        region = _regions.young[0]()
        if region is not None and region.passes >= oldest and len(_regions.young) <= _MOST_KEPT:
            break
        _regions.young.popleft()
        if region is not None:
            region.forget()


def _weakly(function: Any) -> Callable[[], Any]:
    try:
        return (
            weakref.WeakMethod(function) if type(function) is MethodType else weakref.ref(function)
        )
    except TypeError:  # a built-in, which holds no model
        return lambda: function


def _name_of(function: Any) -> str:
    owner = function.__self__ if type(function) is MethodType else function
    if isinstance(owner, (torch.nn.Module, torch.optim.Optimizer)):
        return type(owner).__name__
    return str(getattr(function, "__name__", type(function).__name__))


dynamo.hide(_keep_seeds)
