"""Learn from recorded steps where a script's training steps are, and notice when one starts."""

import sys
import weakref
from collections.abc import Callable, Iterator
from types import FrameType, FunctionType
from typing import Any

from torch import Tensor, nn

from .... import frames
from ....frames import Snapshot
from ....runtime.faults import contained
from ....source import StepStatements, step_between
from ..backward import deep_graphs
from ..compat import autodiff, dynamo
from ..record import node_stacks


class Loops:
    """The training steps that recorded backward calls have shown, and the models that they use."""

    def __init__(self) -> None:
        #: By the id of their code, which they keep alive.
        self.steps: dict[int, list[StepStatements]] = {}
        self._tried: dict[tuple[Any, int, int], bool] = {}
        self._modules: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
        self._leaves: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()

    def modules(self) -> list[nn.Module]:
        return list(self._modules.values())

    def leaves(self) -> list[Tensor]:
        return list(self._leaves.values())

    def learn(self, roots: Any) -> bool:
        """Before a recorded backward call. True if the statements of its step are known."""
        earliest = None
        for node in _nodes(roots):
            if type(node) is autodiff.AccumulateGrad:
                self._leaves[id(node.variable)] = node.variable
            elif (token := node_stacks.token_of(node)) is not None and token.snapshot is not None:
                self._modules.update((id(each), each) for each in token.snapshot.modules()[:1])
                if earliest is None or token.serial < earliest.serial:
                    earliest = token
        if earliest is None or earliest.snapshot is None:
            return False
        # The innermost call that both began the forward pass and is now calling backward.
        running = list(frames_from(sys._getframe()))
        for each in earliest.snapshot:
            frame = each.call and each.call.frame
            if frame is not None and frame in running:
                key = (frame.f_code, each.line, frame.f_lineno)
                if key not in self._tried:
                    self._tried[key] = self._add(each, frame.f_lineno)
                return self._tried[key]
        return False

    def _add(self, start: Snapshot, last: int) -> bool:
        code, source = start.info.code, start.info.source()
        statements = None if start.info.resumable else step_between(code, source, start.line, last)
        if statements is None:
            return False
        known = self.steps.get(id(code), [])
        apart = [each for each in known if set(each.lines).isdisjoint(statements.lines)]
        if len(apart) < len(known):  # backward calls that share a forward pass, as in a GAN
            lines = [n for each in (statements, *known) if each not in apart for n in each.lines]
            statements = step_between(code, source, min(lines), max(lines))
        if statements is not None:
            self.steps[id(code)] = [*apart, statements]
        return statements is not None


def runner_of(
    statements: StepStatements, namespace: dict[str, Any], own: dict[str, Any] | None
) -> Callable[[], None]:
    """Runs the statements: at module level, or with `own` as a function's variables."""

    def run() -> None:
        if own is None:
            exec(statements.as_module(), namespace)
        else:
            FunctionType(statements.as_function(own), namespace)(**own)

    frames.mark_root(run.__code__)  # above it, the same function is at its backward call
    return run


class Tripwire:
    """A trace function that is set only between a backward call and the start of the next step."""

    def __init__(self, loops: Loops, on_start: Callable[[FrameType, StepStatements], bool]) -> None:
        self._steps, self._on_start = loops.steps, on_start
        steps = self._steps

        def on_call(frame: FrameType, event: str, argument: Any) -> Any:
            return self._follower(None) if id(frame.f_code) in steps else None

        dynamo.hide(on_call)
        self._on_call = on_call

    def is_blocked(self) -> bool:
        """Whether a debugger or a coverage tool has the trace function."""
        return sys.gettrace() not in (None, self._on_call)

    def arm(self) -> None:
        if sys.gettrace() is not None:
            return
        for frame in frames_from(sys._getframe()):
            if id(frame.f_code) in self._steps:
                frame.f_trace = self._follower(frame.f_lineno)
        sys.settrace(self._on_call)

    def disarm(self) -> None:
        if sys.gettrace() is self._on_call:
            sys.settrace(None)
            for frame in frames_from(sys._getframe()):
                if id(frame.f_code) in self._steps:
                    frame.f_trace = None

    def _follower(self, line: int | None) -> Any:
        def on_line(frame: FrameType, event: str, argument: Any) -> None:
            nonlocal line
            if event != "line" or sys.gettrace() is not self._on_call:
                return
            previous, line = line, frame.f_lineno
            for statements in self._steps[id(frame.f_code)]:
                if line in statements.opening and (
                    previous is None or previous not in statements.lines
                ):
                    with contained("watching the start of a step"):
                        if self._on_start(frame, statements):
                            self.disarm()

        dynamo.hide(on_line)
        return on_line


def frames_from(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def _nodes(roots: Any) -> list[Any]:
    nodes = [each.grad_fn for each in roots if getattr(each, "grad_fn", None) is not None]
    seen = set(nodes)
    for node in nodes:
        for earlier, _ in node.next_functions:
            if earlier is not None and earlier not in seen:
                seen.add(earlier)
                nodes.append(earlier)
    deep_graphs.protect(nodes)
    return nodes
