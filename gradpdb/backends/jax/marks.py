"""Give each op of the second run a `Mark`: its line, and the variables of that moment.

JAX copies an op's `Traceback` object to everything that it derives from the op, so filing the mark
under that object's identity lets a backward op name its forward line.
"""

import sys
import threading
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from types import CodeType, FrameType
from typing import Any, NamedTuple

from ...frames.code import info_of
from ...frames.snapshot import read_locals
from ...runtime.patching import patch
from . import jaxprs, libraries, private
from .notes import freeze, key_of, note_p
from .tape import Mark, Shot, TracedScope

_PLUMBING = {"cache_miss", "reraise_with_filtered_traceback", "wrapper", "wrapped"}


def call_program(function: Callable[[], Any]) -> Any:
    """The frame at which the stacks of a second run end."""
    return function()


_ROOT = call_program.__code__
# By identity: hashing a code object is slow.
_REPLAYING = {id(code) for code in private.REPLAYING}
_DERIVING = set(map(id, private.DERIVING))
_DIFFERENTIATING = set(map(id, private.DIFFERENTIATING))
#: The derivative of one of these is another such, in whose jaxpr each op has its own order.
_DIFFERENTIATED_INSIDE = jaxprs.STEPPED_INTO - {"custom_jvp_call", "custom_vjp_call"}
_NESTING = {id(code): kind for code, kind in private.NESTING.items()}


def _starts_scope(code: CodeType) -> bool:
    return code is _ROOT or private.is_tracing(code)


def _hidden(frame: FrameType) -> bool:
    return info_of(frame.f_code, frame.f_globals).hidden


def is_users(shot: Shot) -> bool:
    return info_of(shot.code, shot.globals).owner == "user"


def _name(codes: list[CodeType], primitive: str, args: Any, params: dict[str, Any]) -> str:
    """What the user called, given the frames between that line and `bind`, innermost first."""
    for code in reversed(codes):
        name = code.co_name
        if name in ("scan", "while_loop", "fori_loop", "map", "odeint") or (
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
        #: By the identity of a traceback: that, its mark, and the order of the derivative.
        self._marks: dict[int, tuple[Any, Mark | None, int]] = {}
        #: Set while our own evaluation binds ops.
        self.evaluating = False

    def of(self, traceback: Any, internal: str = "") -> tuple[Mark | None, int]:
        """The mark of an op, and which derivative of the marked op it is a part of."""
        if traceback is None:
            return None, 0
        if id(traceback) not in self._marks:
            if internal:
                return None, 0  # JAX's own jaxprs are shared, and may carry another caller's line
            self._marks[id(traceback)] = traceback, read_traceback(traceback), 0
        return self._marks[id(traceback)][1:]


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
        any(map(libraries.is_odeint, inside)),
    )


@dataclass
class _Binding:
    """An op that is being bound."""

    primitive: Any
    #: A derivative rule begins by binding the op itself again, for its value.
    has_value: bool = False


class Marker(Marks):
    """Marks ops as they are bound, and with `notes` carries their frames' tracers along."""

    def __init__(self, undo: ExitStack, notes: bool) -> None:
        super().__init__()
        self._notes = notes
        self._scopes: dict[FrameType, TracedScope] = {}
        self._seen: dict[FrameType, _Seen] = {}
        self._noted: set[tuple[int, TracedScope]] = set()
        self._binding: list[_Binding] = []
        self._bind = original = getattr(private.Primitive, private.BIND)
        thread = threading.get_ident()

        def bind(primitive: Any, /, *args: Any, **params: Any) -> Any:
            if self.evaluating or primitive is note_p or threading.get_ident() != thread:
                return original(primitive, *args, **params)
            if primitive.name == "jit":
                # Inlining would give every op the caller's traceback.
                params["inline"] = private.NOT_INLINED
            marked = self._mark(sys._getframe(1), primitive, args, params)
            self._binding.append(_Binding(primitive))
            try:
                if marked is None:
                    return original(primitive, *args, **params)
                traceback = private.Traceback.get_traceback()
                self._marks[id(traceback)] = traceback, *marked
                with private.user_context(traceback):
                    return original(primitive, *args, **params)
            finally:
                self._binding.pop()

        patch(undo, private.Primitive, private.BIND, bind)
        for held in (self._scopes, self._seen):
            undo.callback(held.clear)

    def _mark(
        self, frame: Any, primitive: Any, args: tuple[Any, ...], params: dict[str, Any]
    ) -> tuple[Mark | None, int] | None:
        """None for an op that JAX makes in place of another, whose mark it has already."""
        inside: list[CodeType] = []
        while _hidden(frame):
            code = frame.f_code
            if id(code) in _REPLAYING:
                if any(map(libraries.is_odeint, inside)):
                    return self._in_odeints_rule(primitive)
                return self._derived(primitive) if _DERIVING & set(map(id, inside)) else None
            if _starts_scope(code):  # JAX's own code, maybe one of its derivative rules
                in_rule = any(each.co_name == private.JVP_RULE for each in inside)
                mark = Mark(primitive.name, in_odeint=any(map(libraries.is_odeint, inside)))
                return mark, int(in_rule and primitive.name != "custom_jvp_call")
            inside.append(code)
            frame = frame.f_back
        mark, tracers = self._user_mark(frame, primitive.name, inside)
        mark.name = _name(inside, primitive.name, args, params)
        mark.in_scipy = any(c.co_filename.startswith(private.SCIPY_DIRECTORY) for c in inside)
        operands = [arg for arg in args if isinstance(arg, private.Tracer)]
        if libraries.is_plumbing(mark.shots[-1].code):
            operands.clear()
        mark.operands = tuple(map(key_of, operands))
        for batch, shot in zip(
            (*tracers, operands), (*mark.shots[::-1], mark.shots[-1]), strict=True
        ):
            # A note on a tangent keeps ops alive that a library's rule counts on being pruned.
            if self._notes and (not mark.scope.has_tangents or is_users(shot)):
                self._note(batch, mark.scope)
            batch.clear()
        return mark, 0

    def _derived(self, primitive: Any) -> tuple[Mark | None, int] | None:
        """For an op that the derivative rule of another binds: that one's mark, one order up."""
        outer = self._binding[-1] if self._binding else None
        if outer is None or outer.primitive.name in _DIFFERENTIATED_INSIDE:
            return None
        if primitive is outer.primitive and not outer.has_value:
            outer.has_value = True
            return None
        _, mark, order = self._marks.get(id(private.current_source().traceback), (0, None, 0))
        return mark, order + 1

    def _in_odeints_rule(self, primitive: Any) -> tuple[Mark, int]:
        """It differentiates the user's function itself, and that is what raises the order."""
        mark = self._marks.get(id(private.current_source().traceback), (0, None))[1]
        return replace(mark or Mark(primitive.name), in_odeint=True), 0

    def _user_mark(
        self, frame: Any, primitive: str | None, inside: list[CodeType]
    ) -> tuple[Mark, list[list[Any]]]:
        """`inside` has the code of JAX's frames that this one has called."""
        nesting = self._survey(frame, primitive is not None)
        seen: list[_Seen] = []
        callee = None
        # For each `grad` or the like, how many frames lie inside it.
        derivatives = [0 for code in inside if id(code) in _DIFFERENTIATING]
        while not (_starts_scope(frame.f_code) or id(frame.f_code) in _REPLAYING):
            if not _hidden(frame):
                seen.append(self._snapshot(frame, callee))
                callee = frame
            elif id(frame.f_code) in _DIFFERENTIATING:
                derivatives.append(len(seen))
            frame = frame.f_back
        shots = tuple(each.shot for each in reversed(seen))
        scope = self._scopes.get(frame) or self._open(frame, callee, shots[0])
        mark = Mark(primitive, shots, scope, nesting=nesting)
        mark.derivatives = tuple(len(shots) - each for each in derivatives)
        return mark, [each.tracers for each in seen]

    def _survey(self, frame: Any, frame_is_innermost: bool) -> tuple[str, ...]:
        """The loops and maps of the whole stack. Frames that have left it are let go of."""
        nesting: list[str] = []
        running, called = set(), 0
        while frame.f_code is not _ROOT:
            if kind := _NESTING.get(id(frame.f_code)):
                nesting.append(kind)
            elif frame in self._seen or not _hidden(frame):
                running.add(frame)
                if libraries.is_loop_code(frame.f_code):
                    nesting[called:] = ["loop"] * libraries.counts_steps(frame.f_code)
                called = len(nesting)
            frame = frame.f_back
        if frame_is_innermost:
            for ended in self._seen.keys() - running:
                del self._seen[ended]
        return tuple(reversed(nesting))

    def _open(self, boundary: FrameType, outermost: Any, entry: Shot) -> TracedScope:
        scope = self._scopes[boundary] = TracedScope(entry=entry)
        frame = outermost.f_back
        is_rule = is_cached = is_differentiated = False
        beyond: list[CodeType] = []
        while frame.f_code is not _ROOT and _hidden(frame):
            code = frame.f_code
            is_differentiated |= id(code) in _DIFFERENTIATING
            if code.co_name in private.RULES and not is_differentiated:
                scope.rule = scope.rule or code.co_name[-3:]
            is_cached |= code is private.JIT_TRACING and not is_rule
            # `make_jaxpr` traces as `jit` does, but what it gives is pasted and not called.
            scope.jitted |= is_cached and code is private.CACHE_MISS and not is_rule
            is_rule |= id(code) in _REPLAYING
            if beyond or frame is boundary:
                beyond.append(code)
            frame = frame.f_back
        scope.has_tangents = scope.rule == "jvp" or (is_rule and scope.rule is None)
        running = self.of(private.replayed_traceback(boundary))[0] if is_rule else None
        if running and running.shots:
            scope.caller = running  # a custom rule stands on the line that used it
        elif frame.f_code is not _ROOT:
            scope.caller = self._user_mark(frame, None, beyond)[0]
            if not is_cached and not libraries.is_plumbing(entry.code):
                # JAX may paste this trace into its caller's. Used twice, it would show the
                # second caller with the variables of the first.
                private.cache_key.set_local(object())
        else:
            scope.derivatives = sum(id(code) in _DIFFERENTIATING for code in beyond)
        return scope

    def _snapshot(self, frame: FrameType, callee: FrameType | None) -> _Seen:
        last = self._seen.get(frame)
        if last and callee is not None and last.callee is callee:
            return last  # while its callee runs, a frame stands still
        variables = read_locals(frame, info_of(frame.f_code, frame.f_globals))
        variables = libraries.worth_noting(frame.f_code, variables)
        tracers = last.tracers if last else []
        frozen = {}
        for name, value in variables.items():
            if last and last.variables.get(name, self) is value and type(value) not in (list, dict):
                frozen[name] = last.shot.variables[name]
            else:
                frozen[name] = freeze(value, tracers)
        shot = Shot(frame.f_code, frame.f_lasti, frozen, frame.f_globals)
        seen = self._seen[frame] = _Seen(shot, callee, variables, tracers)
        return seen

    def _note(self, tracers: Iterable[Any], scope: TracedScope) -> None:
        for tracer in tracers:
            if ((key := key_of(tracer)), scope) not in self._noted:
                self._noted.add((key, scope))
                if _in_reach(tracer):
                    self._bind(note_p, tracer, label=key, axes=())


def _in_reach(tracer: Any) -> bool:
    """Whether the running trace can take this tracer without closing over a new one."""
    trace = private.trace_context.trace
    while trace is not None and trace is not tracer._trace:
        if hasattr(trace, "frame"):
            return False  # it belongs to an enclosing scope, which notes it itself
        trace = getattr(trace, "parent_trace", None)
    return trace is not None and not isinstance(tracer, private.JaxprTracer)
