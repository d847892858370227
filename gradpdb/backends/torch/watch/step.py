"""One call of a training step."""

import functools
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from types import FrameType
from typing import Any

from torch import Tensor, nn

from .... import frames
from ....model import Stack
from ..replay.reach import Limits, Reach


@dataclass
class TrainingStep:
    """What to call, and what it trains."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    models: Sequence[nn.Module]
    optimizers: Sequence[Any]
    #: Tensors that are trained with no module around them.
    tensors: Sequence[Tensor] = ()
    #: More objects whose attributes the step changes.
    state: Sequence[Any] = ()
    #: More variables that the step uses: each one's namespace and name.
    variables: Sequence[tuple[dict[str, Any], str]] = ()
    #: A trainer's own objects, which a skip leaves as they are.
    machinery: Sequence[Any] = ()
    #: Called before a replay, to change things until it ends.
    around_replay: Callable[[ExitStack], None] | None = None
    #: Called as a replay begins to record, to say where its batch came from.
    mark_batch: Callable[[], None] | None = None

    def run(self) -> Any:
        return self.function(*self.args, **self.kwargs)

    def is_fed(self) -> bool:
        """Whether it is handed its batch, and does not draw one."""
        return bool(self.args or self.kwargs)

    def fetches_ahead(self) -> bool:
        """Whether its code shows that it fetches the following step's batch."""
        return False

    def holds_next_batch(self, holder: object, name: object) -> bool:
        """Whether its code shows that it fetches the following step's batch into this variable."""
        return False

    def own_frame(self) -> FrameType | None:
        """While it runs: its outermost frame that is not the framework's."""
        found, frame = None, sys._getframe().f_back
        while frame is not None and frame.f_code is not _RUN:
            if not _is_framework(frame.f_code.co_filename):
                found = frame
            frame = frame.f_back
        return found

    def own_frames(self, stack: Stack) -> Stack:
        """The part of a stack that is inside the step."""
        starts = [index for index, frame in enumerate(stack) if frame.code is _RUN]
        return stack[starts[-1] :] if starts else stack

    def reach(self, limits: Limits, without: Sequence[object] = ()) -> Reach:
        """A thorough walk from all that it is given."""
        reach = Reach(limits)
        reach.seen.update(map(id, without))
        for holder in {id(holder): holder for holder, _ in self.variables}.values():
            names = [name for each, name in self.variables if each is holder]
            for name, value in reach.note_globals(holder, names):
                reach.add(str(name), value)
        given = (*self.models, *self.args, *self.kwargs.values(), *self.tensors, *self.state)
        reach.add("", (*given, *self.optimizers, self.function))
        return reach


_RUN = TrainingStep.run.__code__


@functools.lru_cache(maxsize=256)
def _is_framework(file: str) -> bool:
    return frames.owner_of(file) == "framework"
