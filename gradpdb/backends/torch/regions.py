"""Treat each call of a `torch.compile`d function as one op, and keep enough to run it again.

Inside such a region the frames are dynamo's rewritten ones and the ops are fused, so nothing seen
there could be blamed. gradpdb steps aside altogether, and dynamo finds torch as it always is.
"""

import random
import sys
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from types import FrameType, MethodType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ... import frames, session
from ...faults import contained, say_once
from ...model import Absent
from ...patching import patch, when_imported
from . import checks, history, private, taint, tokens
from .checks import Operand
from .forward import recorder
from .holding import HeldTensor, evidence, hold_tensor
from .taint import Link, Part
from .tensors import NAN, extremes, floats, kinds_between, quiet

LABEL = "compiled code"
_KEPT_PASSES = 3
_MOST_KEPT = 4096
_DEEPEST = 4
_DEVICES = ("cpu", "cuda")


class Argument(NamedTuple):
    held: Any
    requires_grad: bool


class Surroundings(NamedTuple):
    """What a call depends on, besides its arguments and its modules."""

    grad: bool
    inference: bool
    autocast: dict[str, torch.dtype]
    torch_random: list[Tensor]
    python_random: Any

    @classmethod
    def now(cls) -> "Surroundings":
        on = filter(torch.is_autocast_enabled, _DEVICES)
        autocast = {device: torch.get_autocast_dtype(device) for device in on}
        modes = torch.is_grad_enabled(), torch.is_inference_mode_enabled()
        return cls(*modes, autocast, random_state(), random.getstate())


def random_state() -> list[Tensor]:
    """The CPU's generator, then the current GPU's."""
    with quiet():
        states = [torch.get_rng_state()]
        if torch.cuda.is_initialized() and not torch.cuda.is_current_stream_capturing():
            states.append(torch.cuda.get_rng_state())
    return states


class Region:
    """One call. The nodes that it made refer to it; it refers to no graph."""

    def __init__(self, call: private.CompiledCall) -> None:
        function = call.function
        bound = type(function) is MethodType
        self.function = weakref.WeakMethod(function) if bound else weakref.ref(function)
        self.key = id(function.__self__ if bound else function)
        self.name = _name_of(function)
        self.by_inductor = call.by_inductor
        self.call = tokens.capture(2)
        self.passes = frames.store.passes
        earlier = latest.get(self.key)
        #: Whether it writes to its arguments. Then they are copied from the next call on.
        self.writes: bool = earlier is not None and earlier.writes
        self.surroundings: Surroundings | None = Surroundings.now()
        with quiet():
            self.arguments = _kept((call.args, call.kwargs), self.writes, _DEEPEST)
        #: Which of its outputs leaves a node, by that node's serial number and the slot.
        self.exits: dict[int, dict[int, int]] = {}
        #: The gradients of its outputs in the last backward pass.
        self.seeds: dict[int, Any] = {}
        #: The backward calls made inside it so far.
        self.backwards = 0
        #: The id of the exception that it ended with.
        self.raised = 0

    def forget(self) -> None:
        self.arguments = self.surroundings = None
        self.seeds.clear()


class _Open:
    """A region that is running."""

    def __init__(self, frame: FrameType, call: private.CompiledCall) -> None:
        self.frame = frame
        self.started = False
        self.region = Region(call)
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
        outputs = list(tensors_in(result))
        for number, output in enumerate(outputs):
            token = tokens.token_of(output.grad_fn)
            if token is not None and token.region is region:
                region.exits.setdefault(token.serial, {}).setdefault(output.output_nr, number)
        written = [t for t, version in running.given if private.version(t) != version]
        region.writes |= bool(written)
        _log(region, [tensor for tensor, _ in running.given], outputs)
        for number, tensor in (*enumerate(outputs), *((None, each) for each in written)):
            _check(region, number, tensor)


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
    if not deferred and (total := tensor.sum().item()) - total == 0:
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
            link = Link("opaque", LABEL, snapshot, kinds or NAN, region=region, output=number)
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


def tensors_in(value: Any, depth: int = _DEEPEST) -> Iterator[Tensor]:
    """Those of an argument list or a result, always in the same order."""
    cls = type(value)
    if issubclass(cls, Tensor):
        yield value
    elif depth:
        members: Any = ()
        if issubclass(cls, (tuple, list)):
            members = (tuple if issubclass(cls, tuple) else list).__iter__(value)
        elif issubclass(cls, dict):
            members = dict.values(value)
        elif hasattr(cls, "__dataclass_fields__") or issubclass(cls, _DISTRIBUTION):
            members = getattr(value, "__dict__", {}).values()
        for member in members:
            yield from tensors_in(member, depth - 1)


_DISTRIBUTION = torch.distributions.Distribution


def _kept(value: Any, copy: bool, depth: int) -> Any:
    cls = type(value)
    if issubclass(cls, Tensor):
        copied = copy and cls is Tensor
        return Argument(evidence(value) if copied else hold_tensor(value), value.requires_grad)
    if depth and cls in (tuple, list):
        return [cls, [_kept(each, copy, depth - 1) for each in value]]
    if depth and issubclass(cls, tuple) and hasattr(cls, "_make"):
        return [cls._make, [_kept(each, copy, depth - 1) for each in value]]
    if depth and cls is dict:
        return {key: _kept(each, copy, depth - 1) for key, each in value.items()}
    return (frames.hold(value),)


class Unrepeatable(Exception):
    """Why a region cannot be run again, as the end of a sentence."""


def arguments_of(region: Region) -> tuple[Callable[..., Any], Any, Any]:
    """The function and its arguments as they were. Tensors come as new leaves."""
    function = region.function()
    if function is None or region.arguments is None:
        raise Unrepeatable("that call is too long ago, and was not kept")
    made: dict[int, Tensor] = {}

    def build(kept: Any) -> Any:
        if type(kept) is Argument:
            if type(kept.held) is not HeldTensor:
                raise Unrepeatable("it was given a sparse, sharded or otherwise special tensor")
            if kept.held.is_stale():
                raise Unrepeatable("one of its arguments has been written to since")
            if (tensor := kept.held.tensor()) is None:
                raise Unrepeatable("one of its arguments was not kept (a larger budget keeps it)")
            return made.setdefault(kept.held.identity, tensor.requires_grad_(kept.requires_grad))
        if type(kept) is list:
            return kept[0](map(build, kept[1]))
        if type(kept) is dict:
            return {key: build(each) for key, each in kept.items()}
        value = frames.thawed(kept[0])
        if type(value) is Absent:
            raise Unrepeatable("one of its arguments was not kept")
        return value

    with quiet():
        args, kwargs = build(region.arguments)
    return function, args, kwargs


def objects_given(region: Region) -> list[Any]:
    """Its arguments that are no tensors, as far as they are still there."""
    found, queue = [], [region.arguments]
    for kept in queue:
        if type(kept) in (list, dict):
            queue += kept[1] if type(kept) is list else kept.values()
        elif type(kept) is tuple:
            found.append(frames.thawed(kept[0]))
    return found


def _name_of(function: Any) -> str:
    owner = function.__self__ if type(function) is MethodType else function
    if isinstance(owner, (torch.nn.Module, torch.optim.Optimizer)):
        return type(owner).__name__
    return str(getattr(function, "__name__", type(function).__name__))


private.hide_from_dynamo(_keep_seeds)
