"""Give each op of the second run a `Mark`: its line, and the variables of that moment.

JAX copies an op's `Traceback` object to everything that it derives from the op, so filing the mark
under that object's identity lets a backward op name its forward line.
"""

import sys
import threading
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from types import CodeType, FrameType
from typing import Any, NamedTuple

from ...frames.code import info_of
from ...frames.snapshot import read_locals
from ...runtime.patching import patch
from . import private
from .notes import freeze, note_p
from .tape import Mark, Shot, TracedScope

_PLUMBING = {"cache_miss", "reraise_with_filtered_traceback", "wrapper", "wrapped"}


def call_program(function: Callable[[], Any]) -> Any:
    """The frame at which the stacks of a second run end."""
    return function()


_ROOT = call_program.__code__
# By identity: hashing a code object is slow.
_REPLAYING = {id(code) for code in private.REPLAYING}
_NESTING = {id(code): kind for code, kind in private.NESTING.items()}


def _starts_scope(code: CodeType) -> bool:
    return code is _ROOT or private.is_tracing(code)


def _hidden(frame: FrameType) -> bool:
    return info_of(frame.f_code, frame.f_globals).hidden


def _name(codes: list[CodeType], primitive: str, args: Any, params: dict[str, Any]) -> str:
    """What the user called, given the frames between that line and `bind`, innermost first."""
    for code in reversed(codes):
        name = code.co_name
        if name in ("scan", "while_loop", "fori_loop", "map") or (
            code.co_filename.startswith(private.OP_DIRECTORIES)
            and not code.co_filename.endswith("array_methods.py")
            and name not in _PLUMBING
            and name[0] not in "_<"
            and (name.startswith(("take", "put")) or not code.co_filename.endswith("indexing.py"))
        ):
            return name
    if primitive in ("custom_jvp_call", "custom_vjp_call"):
        return str(params.get("subfuns", args)[0].debug_info.func_name)
    return str(params["name"]).lstrip("_") if primitive == "jit" else primitive


class _Seen(NamedTuple):
    """The last snapshot of a frame, and what says whether it still holds."""

    shot: Shot
    callee: FrameType | None
    variables: dict[str, Any]
    tracers: list[Any]


class Marks:
    """Finds the mark of a traceback. A jaxpr traced earlier has lines only."""

    def __init__(self) -> None:
        self._marks: dict[int, tuple[Any, Mark]] = {}
        #: Set while our own evaluation binds ops.
        self.evaluating = False

    def of(self, traceback: Any, internal: str = "") -> Mark | None:
        if traceback is None:
            return None
        if id(traceback) not in self._marks:
            if internal:
                return None  # JAX's own jaxprs are shared, and may carry another caller's line
            self._marks[id(traceback)] = traceback, read_traceback(traceback)
        return self._marks[id(traceback)][1]


def read_traceback(traceback: Any) -> Mark:
    shots, inside = [], []
    for code, lasti in zip(*traceback.raw_frames(), strict=True):
        if _starts_scope(code):
            break
        if not info_of(code, {}).hidden:
            shots.append(Shot(code, lasti, {}, {}))
        elif not shots:
            inside.append(code)
    scipy = any(code.co_filename.startswith(private.SCIPY_DIRECTORY) for code in inside)
    return Mark(
        None,
        tuple(reversed(shots)),
        TracedScope(jitted=True),
        _name(inside, "", (), {}),
        (),
        (),
        scipy,
    )


class Marker(Marks):
    """Marks ops as they are bound, and with `notes` carries their frames' tracers along."""

    def __init__(self, undo: ExitStack, notes: bool) -> None:
        super().__init__()
        self._notes = notes
        self._scopes: dict[FrameType, TracedScope] = {}
        self._seen: dict[FrameType, _Seen] = {}
        #: A slot's key is its tracer's identity, so every tracer has to outlive the trace.
        self._tracers: list[Any] = []
        self._noted: set[tuple[int, TracedScope]] = set()
        self._bind = original = getattr(private.Primitive, private.BIND)
        thread = threading.get_ident()

        def bind(primitive: Any, /, *args: Any, **params: Any) -> Any:
            if self.evaluating or primitive is note_p or threading.get_ident() != thread:
                return original(primitive, *args, **params)
            if primitive.name == "jit":
                # Inlining would give every op the caller's traceback.
                params["inline"] = private.NOT_INLINED
            mark = self._mark(sys._getframe(1), primitive.name, args, params)
            if mark is None:
                return original(primitive, *args, **params)
            traceback = private.Traceback.get_traceback()
            self._marks[id(traceback)] = traceback, mark
            with private.user_context(traceback):
                return original(primitive, *args, **params)

        patch(undo, private.Primitive, private.BIND, bind)
        for held in (self._scopes, self._seen, self._tracers):
            undo.callback(held.clear)

    def _mark(
        self, frame: Any, primitive: str, args: tuple[Any, ...], params: dict[str, Any]
    ) -> Mark | None:
        """None for an op that JAX derives from another, whose mark it has already."""
        inside = []
        while _hidden(frame):
            code = frame.f_code
            if id(code) in _REPLAYING:
                return None
            if _starts_scope(code):
                return Mark(primitive)
            inside.append(code)
            frame = frame.f_back
        mark, tracers = self._user_mark(frame, primitive)
        mark.name = _name(inside, primitive, args, params)
        mark.in_scipy = any(c.co_filename.startswith(private.SCIPY_DIRECTORY) for c in inside)
        operands = [arg for arg in args if isinstance(arg, private.Tracer)]
        mark.operands = tuple(map(id, operands))
        self._tracers += operands
        if self._notes:
            for batch in tracers:
                self._note(batch, mark.scope)
                batch.clear()
            self._note(operands, mark.scope)
        return mark

    def _user_mark(self, frame: Any, primitive: str | None) -> tuple[Mark, list[list[Any]]]:
        nesting = []
        outer = frame
        while outer.f_code is not _ROOT:
            if kind := _NESTING.get(id(outer.f_code)):
                nesting.append(kind)
            outer = outer.f_back
        seen: list[_Seen] = []
        callee = None
        while not (_starts_scope(frame.f_code) or id(frame.f_code) in _REPLAYING):
            if not _hidden(frame):
                seen.append(self._snapshot(frame, callee))
                callee = frame
            frame = frame.f_back
        shots = tuple(each.shot for each in reversed(seen))
        scope = self._scopes.get(frame) or self._open(frame, callee, shots[0])
        mark = Mark(primitive, shots, scope, nesting=tuple(reversed(nesting)))
        return mark, [each.tracers for each in seen]

    def _open(self, boundary: FrameType, outermost: Any, entry: Shot) -> TracedScope:
        scope = self._scopes[boundary] = TracedScope(entry=entry)
        frame = outermost.f_back
        is_rule = False
        while frame.f_code is not _ROOT and _hidden(frame):
            if frame.f_code.co_name in private.RULES:
                scope.rule = scope.rule or frame.f_code.co_name[-3:]
            scope.jitted |= frame.f_code is private.JIT_TRACING and not is_rule
            is_rule |= id(frame.f_code) in _REPLAYING
            frame = frame.f_back
        running = self.of(private.replayed_traceback(boundary)) if is_rule else None
        if running and running.shots:
            scope.caller = running  # a custom rule stands on the line that used it
        elif frame.f_code is not _ROOT:
            scope.caller = self._user_mark(frame, None)[0]
            if not scope.jitted:
                # JAX may paste this trace into its caller's. Used twice, it would show the
                # second caller with the variables of the first.
                private.cache_key.set_local(object())
        return scope

    def _snapshot(self, frame: FrameType, callee: FrameType | None) -> _Seen:
        last = self._seen.get(frame)
        if last and callee is not None and last.callee is callee:
            return last  # while its callee runs, a frame stands still
        variables = read_locals(frame, info_of(frame.f_code, frame.f_globals))
        tracers = last.tracers if last else []
        known = len(tracers)
        frozen = {}
        for name, value in variables.items():
            if last and last.variables.get(name, self) is value and type(value) not in (list, dict):
                frozen[name] = last.shot.variables[name]
            else:
                frozen[name] = freeze(value, tracers)
        self._tracers += tracers[known:]
        shot = Shot(frame.f_code, frame.f_lasti, frozen, frame.f_globals)
        seen = self._seen[frame] = _Seen(shot, callee, variables, tracers)
        return seen

    def _note(self, tracers: Iterable[Any], scope: TracedScope) -> None:
        for tracer in tracers:
            if (id(tracer), scope) not in self._noted:
                self._noted.add((id(tracer), scope))
                if _in_reach(tracer):
                    self._bind(note_p, tracer, label=id(tracer), axes=())


def _in_reach(tracer: Any) -> bool:
    """Whether the running trace can take this tracer without closing over a new one."""
    trace = private.trace_context.trace
    while trace is not None and trace is not tracer._trace:
        if hasattr(trace, "frame"):
            return False  # it belongs to an enclosing scope, which notes it itself
        trace = getattr(trace, "parent_trace", None)
    return trace is not None and not isinstance(tracer, private.JaxprTracer)
