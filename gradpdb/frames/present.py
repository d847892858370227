"""Turn snapshots, real frames and tracebacks into the model's stacks."""

from collections.abc import Callable
from functools import cache, partial
from types import FrameType, TracebackType
from typing import Any

from ..model import Frame, Stack
from . import held, marks
from .code import info_of
from .snapshot import Call, Snapshot, read_locals

_COMPREHENSIONS = ("<listcomp>", "<setcomp>", "<dictcomp>", "<genexpr>")


def thaw(snapshot: Snapshot | None) -> Stack:
    """The stack with its variables as they were. Framework frames have none."""
    frames: list[Frame] = []
    modules: dict[int, dict[str, Any]] = {}
    chain = list(snapshot or ())[::-1]
    # What lies outside the user's outermost frame only launched it: pytest, a kernel, a thread.
    start = next((n for n, each in enumerate(chain) if each.info.owner == "user"), 0)
    at_hand = cache(partial(_variables_of, chain))
    for each in chain[start:]:
        frame = each.info.frame(each.lasti)
        if (call := each.call) is not None:
            _fill(frame, each.names, each.values, at_hand)
            frame.live = partial(_live, call)
            key = id(call.globals)
            if not each.info.is_function:
                # A function sees the module's names as they were bound then. A container is left
                # live: the function itself may have changed it since the module's snapshot.
                bound = {n: v for n, v in frame.locals.items() if _rebound(v, call.globals.get(n))}
                modules[key] = {**call.globals, **bound}
            frame.globals = modules.get(key, call.globals)
            if frame.function in _COMPREHENSIONS and frames and _defined_in(frame, frames[-1]):
                frame.locals = {**frames[-1].locals, **frame.locals}
                frame.notes = {**frames[-1].notes, **frame.notes}
        frames.append(frame)
    return tuple(frames)


def stack_of_frame(frame: FrameType | None) -> Stack:
    """A running stack, with the real objects."""
    frames = []
    while frame is not None and not info_of(frame.f_code, frame.f_globals).is_root:
        frames.append(_real(frame, frame.f_lasti))
        frame = frame.f_back
    return tuple(reversed(frames))


def entries_of(traceback: TracebackType | None) -> list[TracebackType]:
    """A traceback's entries, outermost first."""
    entries = []
    while traceback is not None:
        entries.append(traceback)
        traceback = traceback.tb_next
    return entries


def stack_of_traceback(traceback: TracebackType | None) -> Stack:
    return tuple(_real(entry.tb_frame, entry.tb_lasti) for entry in entries_of(traceback))


def format_stack(stack: Stack) -> list[str]:
    """The lines of a traceback, without the framework's frames."""
    lines = []
    for frame in [frame for frame in stack if frame.owner != "framework"][-20:]:
        lines.append(f'  File "{frame.file}", line {frame.line}, in {frame.function}')
        if frame.text:
            lines.append(f"    {frame.text}")
    return lines


def _real(real: FrameType, lasti: int) -> Frame:
    info = info_of(real.f_code, real.f_globals)
    frame = info.frame(lasti)
    if not info.hidden:
        frame.locals = _visible(read_locals(real, info))
        frame.globals = real.f_globals
    return frame


def _variables_of(chain: list[Snapshot]) -> dict[int, Any]:
    """What the calls of a stack, and their modules, still have. By id."""
    found: dict[int, Any] = {}
    for call in filter(None, (each.call for each in chain)):
        real = marks.any_frame(call.identity)
        variables = {**call.globals, **(read_locals(real, call.info) if real else {})}
        found |= {id(value): value for value in variables.values()}
    return found


def _fill(
    frame: Frame, names: tuple[str, ...], values: list[Any], at_hand: Callable[[], dict[int, Any]]
) -> None:
    kept = _visible(dict(zip(names, values, strict=True)))
    for name, value in kept.items():
        if issubclass(type(value), held.Held):
            kept[name] = value.found_among(at_hand)
    frame.locals = {name: held.thawed(value) for name, value in kept.items()}
    frame.notes = {name: note for name, value in kept.items() if (note := held.note_of(value))}


def _visible(variables: dict[str, Any]) -> dict[str, Any]:
    return {n: value for n, value in variables.items() if type(n) is str and n.isidentifier()}


def _live(call: Call) -> Frame | None:
    if (real := marks.any_frame(call.identity)) is not None:
        return _real(real, real.f_lasti)
    if call.lasti < 0:
        return None
    frame = call.info.frame(call.lasti)
    _fill(frame, call.names, call.values, dict)
    frame.globals = call.globals
    return frame


def _rebound(then: Any, now: Any) -> bool:
    return then is not now and type(then) not in (list, dict, set)


def _defined_in(inner: Frame, outer: Frame) -> bool:
    return outer.code is not None and any(c is inner.code for c in outer.code.co_consts)
