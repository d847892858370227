"""Give each new graph node a token: its creating stack.

In anomaly mode torch calls `torch.fx.traceback.format_stack` once for every node, in any thread
and from C++ too, and stores the result on the node. gradpdb keeps that mode on, with torch's own
NaN check off, and shows the program the setting that the program itself made.
"""

import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from itertools import takewhile
from threading import get_ident
from types import FrameType
from typing import Any

import torch

from ... import frames
from ...frames import Snapshot
from ...runtime import session
from ...runtime.faults import report_fault
from ...runtime.patching import patch
from . import private

#: How many nodes have been made; a token's serial number orders it among ops and writes.
serial = 0
#: The code and instruction that made the newest node.
latest: Any = None
#: By thread, while an op is watched whole: the one snapshot that all its nodes share.
whole: dict[int, Snapshot | None] = {}
_COMPOSITE_CODE = private.call_composite.__code__
#: The anomaly mode that the program believes in: on, and checking for NaN.
believed = (False, True)
#: The backward passes in progress, in all threads, oldest first.
passes: list[Any] = []
#: By thread, the call of a compiled function that it is in.
regions: dict[int, Any] = {}


def current_pass() -> Any:
    """This thread's innermost backward pass; in an accelerator's thread, the newest of any."""
    running = passes[::-1]
    if not running or private.current_task() == -1:
        return None
    if len(running) == 1:
        return running[0]
    thread = get_ident()
    return next((each for each in running if each.thread == thread), running[0])


class Token(list[str]):
    """To anyone who reads it, the usual lines of text. It never refers to a tensor's graph."""

    __slots__ = ("call", "freed", "region", "scale", "serial", "snapshot")

    snapshot: Snapshot | None
    serial: int
    #: For a node that a backward pass made: that backward call.
    call: Snapshot | None
    #: The backward call that freed this node, and the last serial number before it.
    freed: "tuple[Snapshot | None, int] | None"
    #: For the product that `GradScaler.scale` made: the scale.
    scale: Any
    #: For a node of compiled code: the `regions.Region` that made it.
    region: Any

    def _fill(self) -> None:
        if self.snapshot is not None and not list.__len__(self):
            rows = [
                (each.info.code.co_filename, each.line, each.info.code.co_name, None)
                for each in self.snapshot
            ]
            self.extend(traceback.format_list(rows[::-1]))

    def __iter__(self) -> Iterator[str]:
        # The engine reads the failing node's token to word its warning: that names the node.
        reader = sys._getframe().f_back
        if passes and (reader is None or reader.f_code is private.ENGINE_CODE):
            running = current_pass() or passes[-1]
            running.engine_reads(self)
            if not believed[0]:
                return iter(())
        self._fill()
        return list.__iter__(self)

    def __bool__(self) -> bool:
        return True

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return list, (list(self),)

    def __radd__(self, other: list[str]) -> list[str]:
        return other + list(self)


def _filling(name: str) -> Callable[..., Any]:
    def method(self: Token, *args: Any) -> Any:
        self._fill()
        return getattr(list, name)(self, *args)

    return method


for _name in ("len", "getitem", "contains", "reversed", "repr", "eq", "ne", "add", "mul"):
    setattr(Token, f"__{_name}__", _filling(f"__{_name}__"))
for _name in ("copy", "count", "index"):
    setattr(Token, _name, _filling(_name))


private.hide_from_dynamo(Token.__iter__)


def new_token(snapshot: Snapshot | None, call: Snapshot | None, number: int) -> Token:
    token = Token()
    token.snapshot, token.call, token.serial = snapshot, call, number
    token.freed = token.scale = token.region = None
    return token


def token_of(node: Any) -> Token | None:
    token = None if node is None else node.metadata.get("traceback_")
    return token if type(token) is Token else None


def parent_of(node: Any) -> Any:
    return node.metadata.get("parent_")


def has_own_line(token: Token | None) -> bool:
    """False for a node that a derivative formula made: no line ran between the call and it."""
    if token is None or token.snapshot is None:
        return False
    if token.call is None:
        return True
    inner = takewhile(lambda each: each.info.code is not private.ENGINE_CODE, token.snapshot)
    return token.snapshot is not token.call and any(not each.info.hidden for each in inner)


def written_node(node: Any) -> Any:
    """The node itself if a line of the program made it, or else its nearest such ancestor."""
    while not has_own_line(token_of(node)) and (parent := parent_of(node)) is not None:
        node = parent
    return node


def own_snapshot(node: Any) -> Snapshot | None:
    """The stack to blame for a node."""
    token = token_of(written_node(node))
    return token.snapshot if token is not None and has_own_line(token) else None


def capture(depth: int = 1) -> Snapshot | None:
    """The stack above the caller, which is a frame of gradpdb's."""
    return _capture(sys._getframe(depth).f_back)


def _capture(frame: FrameType | None) -> Snapshot | None:
    if not private.has_function_mode():
        return frames.store.capture(frame)
    with private.no_torch_function():
        return frames.store.capture(frame)


def install(undo: ExitStack) -> None:
    global believed
    original = getattr(*private.FORMAT_STACK)

    def format_stack() -> list[str]:
        global serial, latest
        if whole and (snapshot := whole.get(get_ident())) is not None:
            serial += 1
            return new_token(snapshot, None, serial)
        if private.is_preserving_meta():  # torch.compile is tracing, and wants its own answer
            return original()  # type: ignore[no-any-return]
        if regions and (region := regions.get(get_ident())) is not None:
            serial += 1
            token = new_token(region.call, None, serial)
            token.region = region
            return token
        snapshot = call = None
        try:
            if not session.pauses and not private.is_tracing():
                frame = sys._getframe().f_back
                latest = frame and (frame.f_code, frame.f_lasti)
                while frame is not None and frame.f_code is _COMPOSITE_CODE:
                    frame = frame.f_back and frame.f_back.f_back  # two frames of gradpdb's
                if passes and (running := current_pass()) is not None:
                    call = running.call
                if frame is None or frame.f_code is private.ENGINE_CODE:
                    snapshot = call
                else:
                    snapshot = _capture(frame)
                    if whole and call is None and get_ident() in whole:
                        whole[get_ident()] = snapshot
        except Exception as error:
            report_fault("recording a node", error)
        serial += 1
        return new_token(snapshot, call, serial)

    set_real = torch.set_anomaly_enabled

    def set_anomaly_enabled(enabled: bool, check_nan: bool = True) -> None:
        global believed
        set_real(enabled, check_nan)  # so that bad arguments raise as ever
        if recording:
            believed = (enabled, check_nan)
            set_real(True, enabled and check_nan)

    def stop() -> None:
        recording.clear()
        set_real(*believed)

    recording = [True]
    private.hide_from_dynamo(format_stack)
    patch(undo, *private.FORMAT_STACK, format_stack)
    set_anomaly_enabled(torch.is_anomaly_enabled(), torch.is_anomaly_check_nan_enabled())
    undo.callback(stop)
    patch(undo, torch, "set_anomaly_enabled", set_anomaly_enabled)
    patch(undo, torch, "is_anomaly_enabled", lambda: believed[0])
    patch(undo, torch, "is_anomaly_check_nan_enabled", lambda: believed[1])
