"""Learn from recorded steps where a script's training steps are, and which models they use."""

import sys
import weakref
from collections import deque
from collections.abc import Mapping, Sequence
from functools import partial
from types import CodeType, FrameType
from typing import Any

from torch import Tensor, nn

from ....runtime.live_frames import frames_from, variables_of
from ....runtime.tripwire import Tripwire
from ....source import StepStatements, is_in_inner_loop, step_between
from ..backward import deep_graphs
from ..compat import autodiff
from ..compat.training import parameters_of
from ..record import node_stacks
from ..replay.reach import Limits, Reach
from ..replay.sorts import is_from_library
from .check import kinds_in

_NAMED = Limits(nbytes=-1, depth=sys.maxsize, items=64, thorough=True)


class Loops:
    """The training steps that recorded backward calls have shown. The tripwire gets them."""

    def __init__(self, tripwire: Tripwire, recorded_calls: int) -> None:
        self._tripwire = tripwire
        self._tried: dict[tuple[Any, int, int], bool] = {}
        self._sources: dict[int, Sequence[str]] = {}
        #: The code and the line of the last backward call whose step is known.
        self._last: tuple[CodeType, int] | None = None
        self._modules: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
        #: Those of no module. A weak reference would make `swap_tensors` refuse one.
        self._leaves: dict[int, Tensor] = {}
        #: The ids of the leaves that the last recorded backward calls have reached, one set each.
        self._reached: deque[set[int]] = deque(maxlen=recorded_calls)

    def modules(self) -> list[nn.Module]:
        return list(self._modules.values())

    def leaves(self) -> list[Tensor]:
        """Those that the program still holds."""
        for key in [key for key in self._leaves if sys.getrefcount(self._leaves[key]) <= 2]:
            del self._leaves[key]
        return list(self._leaves.values())

    def drop_abandoned(self, optimizers: "weakref.WeakSet[Any]") -> None:
        """A model that failed earlier may live on with its NaN, while another is being trained."""
        reached = set[int]().union(*self._reached)

        def is_abandoned(weights: list[Tensor]) -> bool:
            is_idle = reached.isdisjoint(map(id, weights))
            return is_idle and any(kinds_in(each.grad) for each in weights if each.is_leaf)

        for module in self.modules():
            if is_abandoned([*module.parameters()]):
                del self._modules[id(module)]
        self._leaves = {id(each): each for each in self.leaves() if not is_abandoned([each])}
        optimizers -= {each for each in optimizers if is_abandoned(parameters_of(each))}

    def forget(self) -> None:
        """The program's code has changed."""
        self._tripwire.forget()
        self._tried.clear()
        self._last = None

    def learn(self, roots: Any) -> bool:
        """Before a recorded backward call. True if the statements of its step are known."""
        earliest, leaves, self._last = None, self.leaves(), None
        self._reached.append(set())
        for node in _nodes(roots):
            if type(node) is autodiff.AccumulateGrad:
                leaves.append(node.variable)
                self._reached[-1].add(id(node.variable))
            elif (token := node_stacks.token_of(node)) is not None and token.snapshot is not None:
                self._modules.update((id(each), each) for each in token.snapshot.modules()[:1])
                if earliest is None or token.serial < earliest.serial:
                    earliest = token
        owned = {id(each) for module in self.modules() for each in module.parameters()}
        self._leaves = {id(each): each for each in leaves if id(each) not in owned}
        if earliest is None or earliest.snapshot is None:
            return False
        # The innermost call that both began the forward pass and is now calling backward.
        running = list(frames_from(sys._getframe()))
        for each in earliest.snapshot:
            frame = each.call and each.call.frame
            if frame is not None and frame in running:
                code = frame.f_code
                if each.info.resumable or self._tripwire.original(code) is not code:
                    return False
                key = (id(code), each.line, frame.f_lineno)
                if key not in self._tried:
                    self._sources[id(code)] = each.info.source()
                    self._tried[key] = self._add(frame, each.line)
                if self._tried[key]:
                    self._last = code, frame.f_lineno
                    self._tripwire.note_way(frame)
                return self._tried[key]
        return False

    def learn_update(self) -> None:
        """Before a recorded update. If it follows in the same round, the step reaches to it."""
        if self._last is None:
            return
        code, line = self._last
        frame = next((each for each in frames_from(sys._getframe()) if each.f_code is code), None)
        if frame is None or (key := (id(code), -line, frame.f_lineno)) in self._tried:
            return
        self._tried[key] = True
        steps = self._tripwire.steps[id(code)]
        step = next(each for each in steps if line in each.lines)
        if frame.f_lineno >= step.lines.stop:
            longer = self._between(frame, step.forward_line, frame.f_lineno)
            if longer is not None and not is_in_inner_loop(longer, line):
                self._add(frame, step.forward_line)

    def _between(self, frame: FrameType, first: int, last: int) -> StepStatements | None:
        code = frame.f_code
        return step_between(
            code, self._sources[id(code)], first, last, partial(self._can_repeat, frame)
        )

    def _add(self, frame: FrameType, first: int) -> bool:
        if (step := self._between(frame, first, frame.f_lineno)) is None:
            return False
        known = self._tripwire.steps.get(id(frame.f_code), [])
        apart = [each for each in known if set(each.lines).isdisjoint(step.lines)]
        if len(apart) < len(known):  # backward calls that share a forward pass, as in a GAN
            joined = [each for each in (step, *known) if each not in apart]
            first = min(each.forward_line for each in joined)
            step = self._between(frame, first, max(each.lines[-1] for each in joined))
        if step is not None:
            self._tripwire.set_steps(frame.f_code, [*apart, step])
        return step is not None

    def _can_repeat(self, frame: FrameType, lines: range, names: set[str]) -> bool:
        """A library's object, such as a simulator, may have state that nothing can put back."""
        for step in self._tripwire.steps.get(id(frame.f_code), ()):
            if step.forward_line <= lines.start < step.lines.stop:
                return False
        variables, reach = {**frame.f_globals, **(variables_of(frame) or {})}, Reach(_NAMED)
        reach.seen.update(self._modules)
        reach.add("", tuple(variables[name] for name in names if name in variables))
        foreign = filter(is_from_library, reach.objects)
        return all(callable(each) or issubclass(type(each), Mapping) for each in foreign)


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
