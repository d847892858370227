"""Give each new graph node a token: its creating stack.

In anomaly mode torch calls `torch.fx.traceback.format_stack` once for every node, in any thread
and from C++ too, and stores the result on the node. gradpdb keeps that mode on, with torch's own
NaN check off, and shows the program the setting that the program itself made.
"""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import takewhile
from operator import attrgetter, methodcaller
from threading import get_ident
from types import CodeType, FrameType
from typing import Any

import torch

from .... import frames
from ....frames import Snapshot
from ....runtime import session
from ....runtime.faults import report_fault
from ....runtime.patching import patch
from ..compat import autodiff, dispatch, dynamo
from .recording import AnomalyMode, RunningPass, recording
from .tokens import Token

_store, _nodes, _has_function_mode = frames.store, recording.nodes, dispatch.has_function_mode
_metadata, _token_in = attrgetter("metadata"), methodcaller("get", "traceback_")
_COMPOSITE_CODE = dispatch.call_composite.__code__


class _ReportingToken(Token):
    """Tells the running pass when the engine reads it, as it does for a node that raised."""

    __slots__ = ()

    def __iter__(self) -> Iterator[str]:
        reader = sys._getframe().f_back
        if recording.passes and (reader is None or reader.f_code is autodiff.ENGINE_CODE):
            # The engine has left its task by now, so other threads' passes look just as current.
            newest_first = recording.passes[::-1]
            own = (each for each in newest_first if each.thread == get_ident())
            having = (each for each in newest_first if each.has_node_of(self))
            running = current_pass() or next(own, None) or next(having, newest_first[0])
            running.engine_reads(self)
            if not recording.user_anomaly_mode.enabled:
                return iter(())
        return super().__iter__()


dynamo.hide(_ReportingToken.__iter__)


def current_pass() -> RunningPass | None:
    """This thread's innermost backward pass; in an accelerator's thread, the newest of any."""
    running = recording.passes[::-1]
    if not running or autodiff.current_task() == -1:
        return None
    if len(running) == 1:
        return running[0]
    thread = get_ident()
    return next((each for each in running if each.thread == thread), running[0])


def new_token(
    snapshot: Snapshot | None, call: Snapshot | None, number: int, order: int = 0
) -> Token:
    token = _ReportingToken()
    token.snapshot = snapshot
    token.call = call
    token.serial = number
    token.order = order
    token.is_asked_for = recording.user_anomaly_mode.enabled
    token.freed = token.scale = token.region = None
    return token


def token_of(node: Any) -> Token | None:
    token = None if node is None else node.metadata.get("traceback_")
    return token if type(token) is _ReportingToken else None


def tokens_of(nodes: list[Any]) -> list[Any]:
    """Each is None, a token, or the text that torch's own anomaly mode left."""
    return list(map(_token_in, map(_metadata, nodes)))


def parent_of(node: Any) -> Any:
    return node.metadata.get("parent_")


@contextmanager
def parent_hidden(node: Any) -> Iterator[None]:
    parent = node.metadata.pop("parent_", None)
    try:
        yield
    finally:
        if parent is not None:
            node.metadata["parent_"] = parent


def order_of(node: Any) -> int:
    token = token_of(node)
    return 0 if token is None else token.order


def has_own_line(token: Token | None) -> bool:
    """False for a node that a derivative formula made: no line ran between the call and it."""
    if token is None or token.snapshot is None:
        return False
    if token.call is None:
        return True
    inner = takewhile(lambda each: each.info.code is not autodiff.ENGINE_CODE, token.snapshot)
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


def instruction_at(frame: FrameType | None) -> tuple[CodeType, int] | None:
    """Of the call that a frame is making. A function mode makes every call at one instruction."""
    if frame is not None and frame.f_code.co_name == "__torch_function__":
        frame = frame.f_back
    return None if frame is None else (frame.f_code, frame.f_lasti)


def capture(depth: int = 1, has_made_node: bool = False) -> Snapshot | None:
    """The stack above the caller, which is a frame of gradpdb's.

    For an op that has just made its node, that node's snapshot serves.
    """
    frame = sys._getframe(depth).f_back
    if not _has_function_mode():
        return _store.capture(frame, not has_made_node)
    with dispatch.no_torch_function():
        return _store.capture(frame, not has_made_node)


def _snapshot_at(frame: FrameType | None) -> Snapshot | None:
    """For a new node. None if the engine has made it, and no line of Python."""
    if frame is None or (code := frame.f_code) is autodiff.ENGINE_CODE:
        return None
    _nodes.last_made_at = code, frame.f_lasti
    caller = frame
    while code is _COMPOSITE_CODE:
        frame = frame.f_back and frame.f_back.f_back  # two frames of gradpdb's
        if frame is None or (code := frame.f_code) is autodiff.ENGINE_CODE:
            return None
    if not _has_function_mode():
        return _store.capture(frame)
    _nodes.last_made_at = instruction_at(caller)
    with dispatch.no_torch_function():
        return _store.capture(frame)


def _token_in_pass(frame: FrameType | None, number: int) -> Token:
    """For a node that is made while some thread is in a backward pass."""
    passes = recording.passes
    if len(passes) == 1 and (frame is None or frame.f_code is autodiff.ENGINE_CODE):
        (only,) = passes  # the usual case: a derivative's node
        return new_token(only.call, only.call, number, only.order)
    snapshot = _snapshot_at(frame)
    if (running := current_pass()) is not None:
        return new_token(snapshot or running.call, running.call, number, running.order)
    if get_ident() in _nodes.shared_snapshots:
        _nodes.shared_snapshots[get_ident()] = snapshot
    return new_token(snapshot, None, number)


def install(undo: ExitStack) -> None:
    original = getattr(*autodiff.FORMAT_STACK)
    nodes, passes, regions = recording.nodes, recording.passes, recording.regions
    whole = nodes.shared_snapshots

    def format_stack() -> list[str]:
        if whole and (snapshot := whole.get(get_ident())) is not None:
            nodes.count += 1
            return new_token(snapshot, None, nodes.count)
        if dispatch.is_preserving_meta():  # torch.compile is tracing, and wants its own answer
            return original()  # type: ignore[no-any-return]
        nodes.count += 1
        if regions and (region := regions.get(get_ident())) is not None:
            token = new_token(region.call, None, nodes.count)
            token.region = region
            return token
        if session.pauses or dispatch.is_tracing():
            return new_token(None, None, nodes.count)
        number, snapshot = nodes.count, None
        try:
            frame = sys._getframe().f_back
            if passes:
                return _token_in_pass(frame, number)
            snapshot = _snapshot_at(frame)
            if whole and get_ident() in whole:
                whole[get_ident()] = snapshot
        except Exception as error:
            report_fault("recording a node", error)
        return new_token(snapshot, None, number)

    dynamo.hide(format_stack)
    patch(undo, *autodiff.FORMAT_STACK, format_stack)
    _keep_anomaly_mode_on(undo)


def _keep_anomaly_mode_on(undo: ExitStack) -> None:
    set_real, is_patched = torch.set_anomaly_enabled, True

    def set_anomaly_enabled(enabled: bool, check_nan: bool = True) -> None:
        set_real(enabled, check_nan)  # so that bad arguments raise as ever
        if is_patched:  # the program may have kept this function, and call it after recording
            recording.user_anomaly_mode = AnomalyMode(enabled, check_nan)
            set_real(True, enabled and check_nan)

    def stop() -> None:
        nonlocal is_patched
        is_patched = False
        set_real(*recording.user_anomaly_mode)

    set_anomaly_enabled(torch.is_anomaly_enabled(), torch.is_anomaly_check_nan_enabled())
    undo.callback(stop)
    patch(undo, torch, "set_anomaly_enabled", set_anomaly_enabled)
    patch(undo, torch, "is_anomaly_enabled", lambda: recording.user_anomaly_mode.enabled)
    patch(
        undo, torch, "is_anomaly_check_nan_enabled", lambda: recording.user_anomaly_mode.checks_nan
    )
