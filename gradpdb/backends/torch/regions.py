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

from ... import frames
from ...model.findings import values as v
from ...runtime import session
from ...runtime.faults import contained, say_once
from ...runtime.patching import patch, when_imported
from . import checks, history, private, taint, tokens
from .checks import Operand
from .forward import recorder
from .holding import hold_tensor
from .links import Anchor, Link
from .replay.calls import Surroundings, keep, tensors_in
from .taint import Part
from .tensors import NAN, extremes, floats, kinds_between, quiet

LABEL = "compiled code"
_KEPT_PASSES = 3
_MOST_KEPT = 4096


class _Pin:
    """On a region's nodes: keeps a function that nothing else does, for as long as its graph."""

    def __init__(self, function: Any) -> None:
        self.function = function


class Region:
    """One call. The nodes that it made refer to it; it refers to no graph."""

    def __init__(self, frame: FrameType, call: private.CompiledCall) -> None:
        function = call.function
        bound = type(function) is MethodType
        self.function: Callable[[], Any] = _weakly(function)
        self.key = id(function.__self__ if bound else function)
        self.name = _name_of(function)
        self.by_inductor = call.by_inductor
        with private.no_torch_function():
            self.call = frames.store.capture(frame)
        self.passes = frames.store.passes
        earlier = latest.get(self.key)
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

    def __init__(self, frame: FrameType, call: private.CompiledCall) -> None:
        self.frame = frame
        self.started = False
        self.region = Region(frame, call)
        with quiet():
            self.given = [(t, private.version(t)) for t in tensors_in((call.args, call.kwargs))]
        self.had_mode = False


#: The last finished call of each compiled function.
latest: dict[int, Region] = {}
_young: deque["weakref.ref[Region]"] = deque()
_open: dict[int, _Open] = {}
#: Patches that dynamo would trace into and guard on: (owner, name, original, replacement).
_outside_only: list[tuple[Any, str, Any, Any]] = []


def install(undo: ExitStack) -> None:
    own = undo.enter_context(ExitStack())  # dynamo may be imported much later
    undo.callback(_clear)
    when_imported(undo, private.DYNAMO, partial(_attach, own))


def patch_outside(undo: ExitStack, owner: Any, name: str, replacement: Any) -> None:
    """A patch that is lifted while a compiled function runs."""
    entry = (owner, name, getattr(owner, name), replacement)
    patch(undo, owner, name, replacement)
    _outside_only.append(entry)
    undo.callback(_outside_only.remove, entry)


def _attach(undo: ExitStack) -> None:
    """Hook what every compiled function calls, so that those made before recording are seen."""
    dynamo = sys.modules[private.DYNAMO]
    hooks = [getattr(dynamo, name, None) for name in private.REGION_HOOKS]
    if None in hooks:
        say_once(f"with torch {torch.__version__}, a fault in compiled code cannot be traced.")
        return
    on_entry: Any = hooks[0]
    on_switch: Any = hooks[1]

    def entering() -> Any:
        if threading.get_ident() not in _open and recorder.active and not session.pauses:
            with contained("entering compiled code"):
                _enter(sys._getframe(1))
        return on_entry()

    def switching(callback: Any) -> Any:
        running = _open.get(threading.get_ident())
        if running is not None and running.frame is sys._getframe(1):
            if running.started:  # dynamo is switched on, and then off
                with contained("leaving compiled code"):
                    _leave(running)
            running.started = True
        return on_switch(callback)

    hook: Any
    for name, hook in zip(private.REGION_HOOKS, (entering, switching), strict=True):
        private.hide_from_dynamo(hook, and_callees=False)
        patch(undo, dynamo, name, hook)


def _enter(frame: FrameType) -> None:
    call = private.compiled_call(frame)
    if call is None or private.is_compiling():
        return
    running = _Open(frame, call)
    _young.append(weakref.ref(running.region))
    _age()
    _step_aside(running)


def _step_aside(running: _Open) -> None:
    thread = threading.get_ident()
    _open[thread], tokens.regions[thread] = running, running.region
    running.had_mode = private.remove_mode(recorder)
    for owner, name, original, replacement in _outside_only:
        if vars(owner).get(name) is replacement:
            setattr(owner, name, original)


def _come_back(running: _Open) -> None:
    thread = threading.get_ident()
    del _open[thread], tokens.regions[thread]
    if running.had_mode:
        private.add_mode(recorder)
    for owner, name, original, replacement in () if _open else _outside_only:
        if vars(owner).get(name) is original:
            setattr(owner, name, replacement)


@contextmanager
def outside() -> Iterator[None]:
    """Record as usual for a while, though this thread may be inside a region."""
    running = _open.get(threading.get_ident())
    if running is not None:
        _come_back(running)
    try:
        yield
    finally:
        if running is not None:
            _step_aside(running)


def _leave(running: _Open) -> None:
    _come_back(running)
    region = running.region
    latest.pop(region.key, None)
    latest[region.key] = region
    if len(latest) > _MOST_KEPT:
        del latest[next(iter(latest))]
    returned, result = private.compiled_result(running.frame)
    if not returned:
        region.raised = id(sys.exception())
    recorder.serial = tokens.serial
    with quiet():
        outputs, pin = list(tensors_in(result)), _Pin(region.function())
        region.pin = weakref.ref(pin)
        for number, output in enumerate(outputs):
            node: Any = output.grad_fn
            token = tokens.token_of(node)
            if token is not None and token.region is region:
                region.exits.setdefault(token.serial, {}).setdefault(output.output_nr, number)
                node.metadata["gradpdb_pin"] = pin
        written = [t for t, version in running.given if private.version(t) != version]
        region.writes |= bool(written)
        _log(region, [tensor for tensor, _ in running.given], outputs)
        for number, output in enumerate(outputs):
            _check(region, number, output)
        for tensor in written:
            _check(region, None, tensor)


def _log(region: Region, given: list[Tensor], outputs: list[Tensor]) -> None:
    """An output with no graph may have been cut from it in there."""
    inputs = [id(each) | (history.ATTACHED if each.requires_grad else 0) for each in given]
    fresh = [each for each in outputs if all(each is not other for other in given)]
    grad_off = not torch.is_grad_enabled()
    entry = (tokens.serial, frames.store.passes, grad_off)
    if attached := [id(each) for each in fresh if each.requires_grad]:
        history.tape.append((LABEL, inputs, attached, *entry))
    if loose := [id(each) for each in fresh if not each.requires_grad]:
        how = "no-grad" if grad_off else "detach"
        history.tape.append((LABEL, inputs, loose, *entry, how, region.call))


def _check(region: Region, number: int | None, value: Tensor) -> None:
    if (tensor := floats(value)) is None:
        return
    deferred = checks.is_deferred(tensor)
    if not deferred and cmath.isfinite(tensor.sum().item()):
        return
    then = partial(_settle, region, number, Operand("result", tensor, deferred))
    if deferred:
        checks.later(extremes(tensor), then)
    else:
        then([each.item() for each in extremes(tensor)])


def _settle(region: Region, number: int | None, result: Operand, ends: list[float]) -> None:
    kinds = kinds_between(*ends)
    if not kinds or (result.record.taint is not None and number is not None):
        return  # with a history, it is a view of something that was given
    snapshot = region.call and region.call.lasting()
    tensor = result.get()
    masks = [None] if tensor is None else taint.split_nans(tensor, ~tensor.isfinite())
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
    if (inside := tokens.regions.get(threading.get_ident())) and private.current_task() == -1:
        inside.backwards += 1
    handles = []
    for node in nodes if _young else ():
        token = tokens.token_of(node)
        if token is not None and token.region and (slots := token.region.exits.get(token.serial)):
            for number in slots.values():
                token.region.seeds.pop(number, None)
            handles.append(node.register_prehook(partial(_keep_seeds, token.region, slots)))
    return handles


def _keep_seeds(region: Region, slots: dict[int, int], grad_out: tuple[Any, ...]) -> None:
    with contained("keeping a gradient"), quiet():
        for slot, number in slots.items():
            if grad_out[slot] is not None:
                region.seeds[number] = hold_tensor(grad_out[slot])


def _age() -> None:
    oldest = frames.store.passes - _KEPT_PASSES
    while _young:
        region = _young[0]()
        if region is not None and region.passes >= oldest and len(_young) <= _MOST_KEPT:
            break
        _young.popleft()
        if region is not None:
            region.forget()


def _clear() -> None:
    for region in filter(None, (each() for each in _young)):
        region.forget()
    for table in (_young, latest, _open, tokens.regions):
        table.clear()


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


private.hide_from_dynamo(_keep_seeds)
