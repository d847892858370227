"""Take snapshots of the running stack cheaply, and let them age."""

import threading
import weakref
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

from ..model import Absent
from . import held, marks
from .code import CodeInfo, info_of, known
from .containers import settle_loans
from .marks import Mark
from .snapshot import Between, Call, Snapshot

#: Snapshots keep their arrays and objects through this many backward passes.
KEPT_PASSES = 3
#: With no backward pass, a generation ends when this many of its snapshots are alive.
GENERATION = 100_000
#: The list of young snapshots is not cleared of the dead until it is this long.
_FIRST_COMPACTION = 1024
#: Frames further out than this are left out of a stack.
DEEPEST = 2000

_AGED = Absent(f"not kept: more than {KEPT_PASSES} backward passes ago")

#: A frame that the last snapshot did not have, with the unlisted frames that called it.
_Fresh = tuple[FrameType, CodeInfo, Between]


class _Thread:
    """The stack of one thread at its last snapshot, outermost first.

    While a frame runs, its callers stand still: their snapshots serve again. Of the framework's
    frames, only those are listed that may be met again: the innermost, and those that call modules.
    """

    def __init__(self) -> None:
        self.frames: list[marks.Identity] = []
        self.snapshots: list[Snapshot] = []
        self.busy = False
        #: What its outermost frame counts as having been called from.
        self.base: Snapshot | None = None
        #: Whether any frame so far had names that its callees can rebind.
        self.volatile = False
        #: Whether any frame so far has stood for itself, with no mark.
        self.has_bare_frames = False

    def __del__(self) -> None:
        # The thread is gone. A frame that a node can reach would keep that node alive for ever.
        for snapshot in self.snapshots:
            if snapshot.call is not None:
                snapshot.call.identity = None

    def cut(self, depth: int) -> None:
        """Forget the frames from `depth` on, which have returned or yielded."""
        for snapshot in self.snapshots[depth:]:
            if (call := snapshot.call) is None:
                continue
            if type(frame := call.identity) is FrameType:
                call.identity = None
                call.read(frame)  # for `live`: the call as it ended
            if call.info.owner != "user":
                call.forget()
        del self.frames[depth:], self.snapshots[depth:]

    def first_outdated(self, before: int) -> int:
        """The outermost of those frames whose names a callee may have rebound, or `before`."""
        for depth, snapshot in enumerate(self.snapshots[:before]):
            if snapshot.info.volatile and snapshot.call and snapshot.call.may_be_outdated():
                return depth
        return before

    def shared(self, frame: FrameType | None) -> tuple[int, FrameType | None, list[_Fresh]]:
        """How many known frames still run below `frame`, the innermost of those, and the new ones,
        innermost first.
        """
        frames, has_bare_frames = self.frames, self.has_bare_frames
        fresh: list[_Fresh] = []
        between: list[tuple[CodeInfo, int, Any]] = []
        is_listed = True
        for _ in range(DEEPEST):
            if frame is None:
                break
            info = known.get(id(frame.f_code)) or info_of(frame.f_code, frame.f_globals)
            if info.is_root:
                break
            if has_bare_frames or frame.f_trace is not None:
                identity = frame.f_trace if type(frame.f_trace) is Mark else frame
                if identity in frames and not info.resumable:
                    return frames.index(identity) + 1, frame, fresh
            if is_listed or not info.hidden:
                between, is_listed = [], info.is_module_call
                fresh.append((frame, info, between))
            elif is_listed := info.is_module_call:
                between.append((info, frame.f_lasti, _module_in(frame)))
            else:
                between.append((info, frame.f_lasti, ()))
            frame = frame.f_back
        return 0, None, fresh


def _module_in(frame: FrameType) -> tuple[object]:
    return (weakref.ref(frame.f_locals["self"]),)


class Store:
    """Takes the snapshots of all threads, and keeps them in generations."""

    def __init__(self) -> None:
        self.budget = held.budget
        #: How many backward passes have ended a generation.
        self.passes = 0
        self._local = threading.local()
        self._young: list[weakref.ref[Any]] = []
        self._old: deque[list[weakref.ref[Any]]] = deque()
        self._compact_at = _FIRST_COMPACTION

    def capture(self, frame: FrameType | None, has_moved: bool = True) -> Snapshot | None:
        """The stack from `frame` outwards, with each frame's variables as they are now.

        Without `has_moved`, the last snapshot serves if it was taken at this very instruction.
        """
        thread = getattr(self._local, "thread", None) or self._new_thread()
        if thread.busy:
            return None  # a finalizer or a signal handler ran inside a capture
        if thread.frames and frame is not None:
            last, top = thread.snapshots[-1], thread.frames[-1]
            is_there = last.lasti == frame.f_lasti and (top is frame.f_trace or top is frame)
            # One call of the framework's often makes several nodes, and the program stands still.
            if is_there and (not has_moved or (last.info.hidden and not last.info.resumable)):
                return last
        thread.busy = True
        try:
            return self._capture(thread, frame)
        finally:
            thread.busy = False

    def pin(self, frame: FrameType | None) -> None:
        """Hold this thread's running frames until they are seen to have ended.

        Then `live` has them as they ended, and a debugger may take their marks for its own use.
        """
        thread = getattr(self._local, "thread", None)
        while thread is not None and frame is not None and not thread.busy:
            if type(mark := frame.f_trace) is Mark and mark in thread.frames:
                depth = thread.frames.index(mark)
                thread.frames[depth], frame.f_trace = frame, None
                thread.has_bare_frames = True
                if (call := thread.snapshots[depth].call) is not None:
                    call.identity = frame
            frame = frame.f_back

    def _capture(self, thread: _Thread, frame: FrameType | None) -> Snapshot | None:
        depth, innermost, fresh = thread.shared(frame)
        frames, snapshots = thread.frames, thread.snapshots
        if depth < len(frames):
            thread.cut(depth)
        outer = thread.base
        if innermost is not None:
            # The innermost shared frame has moved on. Those outside it have not, unless it can
            # rebind their names.
            if thread.volatile:
                self._take_outdated(thread, innermost)
            outer = snapshots[-2] if depth > 1 else outer
            outer = snapshots[-1] = self._take(innermost, snapshots[-1], outer)
        for frame, info, between in reversed(fresh):
            identity = marks.identify(frame)
            if identity is frame:
                thread.has_bare_frames = True
            if info.hidden:
                values = _module_in(frame) if info.is_module_call else ()
                outer = Snapshot(info, frame.f_lasti, outer, None, (), values, between)
            else:
                outer = self._read(frame, Call(frame, info, identity), outer, between)
                thread.volatile |= info.volatile
            frames.append(identity)
            snapshots.append(outer)
        return outer

    def _take_outdated(self, thread: _Thread, frame: Any) -> None:
        """Take the callers of the innermost shared frame again, as far as any has changed."""
        snapshots = thread.snapshots
        start, callers = thread.first_outdated(len(snapshots) - 1), []
        for inner in snapshots[:start:-1]:
            for _ in range(len(inner.between) + 1):
                frame = frame.f_back
            callers.append(frame)
        for depth, frame in enumerate(reversed(callers), start):
            outer = snapshots[depth - 1] if depth else thread.base
            snapshots[depth] = self._take(frame, snapshots[depth], outer)

    def _take(self, frame: FrameType, last: Snapshot, outer: Snapshot | None) -> Snapshot:
        """A new snapshot of a known frame."""
        if last.call is None:
            return Snapshot(last.info, frame.f_lasti, outer, None, (), last.values, last.between)
        return self._read(frame, last.call, outer, last.between)

    def _read(
        self, frame: FrameType, call: Call, outer: Snapshot | None, between: Between
    ) -> Snapshot:
        call.read(frame)
        snapshot = Snapshot(call.info, call.lasti, outer, call, call.names, call.values, between)
        self._young.append(weakref.ref(snapshot))
        if len(self._young) > self._compact_at:
            self._compact()
        return snapshot

    def _compact(self) -> None:
        self._young = [reference for reference in self._young if reference() is not None]
        if len(self._young) > GENERATION:
            self._next_generation()
        self._compact_at = max(_FIRST_COMPACTION, 2 * len(self._young))

    def end_of_pass(self) -> None:
        """A backward pass has used its graph up."""
        self.passes += 1
        self._next_generation()
        self._compact_at = _FIRST_COMPACTION
        settle_loans()
        self.budget.tidy()

    def _next_generation(self) -> None:
        young, self._young = self._young, []
        self._old.append(young)
        while len(self._old) > KEPT_PASSES:
            thread = getattr(self._local, "thread", None)
            # The frames that are still running are shared with snapshots yet to be taken.
            self._young += _age(self._old.popleft(), thread.snapshots if thread else [])

    @contextmanager
    def beneath(self, base: Snapshot | None) -> Iterator[None]:
        """For running a call again: inside, stacks that end at a root go on with `base`."""
        usual, thread = getattr(self._local, "thread", None), self._new_thread()
        thread.base = base
        try:
            yield
        finally:
            thread.cut(0)
            self._local.thread = usual

    def release(self, frame: FrameType | None) -> None:
        """Let go of the snapshots of this thread's frames that are not running below `frame`."""
        thread = getattr(self._local, "thread", None)
        if thread is not None and not thread.busy:
            thread.busy = True
            try:
                thread.cut(thread.shared(frame)[0])
                settle_loans()
            finally:
                thread.busy = False

    def clear(self, keep_locals: bool) -> None:
        """Recording is off: hold nothing. With `keep_locals`, nodes keep what they have."""
        thread = getattr(self._local, "thread", None)
        self._local = threading.local()
        try:
            if thread is not None:
                self._read_running(thread)
                thread.cut(0)
            marks.remove_all()
            settle_loans(everything=not keep_locals)
        finally:
            for generation in () if keep_locals else (*self._old, self._young):
                _age(generation, [])
            self._old.clear()
            self._young, self._compact_at = [], _FIRST_COMPACTION
            self.budget.forget()

    def _read_running(self, thread: _Thread) -> None:
        """Their marks are about to go, and with them the way to their variables."""
        for snapshot in thread.snapshots:
            if snapshot.call is not None and (frame := snapshot.call.frame) is not None:
                snapshot.call.read(frame)

    def _new_thread(self) -> _Thread:
        thread = self._local.thread = _Thread()
        return thread


def _age(generation: list["weakref.ref[Any]"], spared: list[Snapshot]) -> list["weakref.ref[Any]"]:
    """Strip snapshots down to their numbers and strings. Returns those that were spared."""
    left, running = [], {each.call for each in spared}
    for reference in generation:
        snapshot = reference()
        if snapshot is None:
            continue
        if snapshot.call in running and snapshot in spared:
            left.append(reference)
            continue
        snapshot.values = [_AGED if issubclass(type(v), held.Held) else v for v in snapshot.values]
        if snapshot.call not in running:
            snapshot.call.forget()
    return left


store = Store()
