"""Short logs of what the program did lately. They hold numbers and snapshots, never a graph."""

from collections import deque
from collections.abc import Callable
from contextlib import suppress
from itertools import dropwhile, islice
from typing import Literal, NamedTuple

from .... import frames
from ....frames import Snapshot
from ....model.findings.graphs import HowCut
from .links import Link

#: Set in the low bits of a tensor's id on the tape, which are 0 in every id.
ATTACHED, PARAMETER = 1, 2
#: The only "op" that gives a parameter.
INTO_PARAMETER = "Parameter"
#: Values and constants beyond this are huge: a few products of such can overflow.
HUGE = 1e3
_TAPE_PASSES, _WRITE_PASSES, _SPOILED_PASSES = 8, 32, 3
_LATELY = 8
_MOST_OPTIMIZERS = 64
_JUMP = 5.0


class TapeEntry(NamedTuple):
    """One forward op."""

    op: str
    #: Ids of its tensors, with the bits above, and its Python floats.
    inputs: tuple[int | float, ...]
    outputs: tuple[int, ...]
    #: The number of nodes made so far, and of backward passes.
    serial: int
    passes: int
    grad_off: bool = False
    #: For an op that cut the graph or brought data in: how, where, and the value.
    how: HowCut | Literal["entry"] | None = None
    snapshot: Snapshot | None = None
    value: object = None


class Write(NamedTuple):
    """One write in place."""

    op: str
    serial: int
    passes: int
    snapshot: Snapshot | None
    #: For each storage's id: the version of the tensor written to, before the write.
    targets: dict[int, int]


class Used(NamedTuple):
    """A tensor that an op took or gave, and that its node may have saved."""

    #: The serial numbers that the node may have.
    serials: range
    passes: int
    storage: int
    shape: tuple[int, ...]
    dtype: str
    version: int


class Spoiled(NamedTuple):
    """A forward op whose result was not finite. Checkpointing keeps no tensor to ask."""

    serials: range
    passes: int
    links: list[Link]


class Escape(NamedTuple):
    """A bad number that `.item()` took out of a tensor."""

    link: Link
    passes: int


class History:
    """The logs. Other threads may add to one at any time, so readers work on a copy."""

    def __init__(self) -> None:
        self.tape: deque[TapeEntry] = deque(maxlen=32_768)
        self.writes: deque[Write] = deque(maxlen=32_768)
        #: Only with a torch that will not show a saved tensor once it has been written to.
        self.used: deque[Used] = deque(maxlen=65_536)
        self.spoiled: deque[Spoiled] = deque(maxlen=1024)
        self.losses: deque[float] = deque(maxlen=8)
        #: The number of nodes made before each of the last backward calls.
        self.calls: deque[int] = deque(maxlen=_WRITE_PASSES)
        self.clear()

    def clear(self) -> None:
        for log in (self.tape, self.writes, self.used, self.spoiled, self.losses, self.calls):
            log.clear()
        #: The id of a leaf of the graphs that `losses` came from.
        self.losses_of: int | None = None
        #: By the id of an optimizer's first parameter: the norm of all of them, at each update.
        self.weight_norms: dict[int, deque[float]] = {}
        #: By the id of a parameter: its norm, if that was measured since the last backward call.
        self.weights: dict[int, float] = {}
        #: Whether to note where a number from `item` may have joined a graph that goes on.
        self.follows_items = False
        self.escaped: Escape | None = None
        #: How many backward passes in a row have kept their graph.
        self.kept_graphs = 0
        #: Whether any op has given float16 or less, where even an ordinary gradient can overflow.
        self.saw_half = False
        #: The pass before which a bad or huge forward value was last seen.
        self.unusual_at = -2
        #: The pass before which `item` last took a number out of a graph.
        self.took_item_at = -2

    def end_of_pass(self, has_tensors: Callable[[int], bool]) -> None:
        """`has_tensors` takes the id of a storage."""
        # A write to what has gone with the graph can explain nothing now, and its snapshot would
        # keep the step's activations.
        newest = _take_since(self.writes, frames.store.passes)
        self.writes.extend([each for each in newest if any(map(has_tensors, each.targets))])
        del newest
        frames.store.end_of_pass()
        now = frames.store.passes
        _drop_before(self.tape, now - _TAPE_PASSES)
        _drop_before(self.writes, now - _WRITE_PASSES)
        _drop_before(self.used, now - _TAPE_PASSES)
        _drop_before(self.spoiled, now - _SPOILED_PASSES)

    def note_unusual(self) -> None:
        self.unusual_at = frames.store.passes

    def note_spoiled(self, serials: range, links: list[Link]) -> None:
        if guilty := [link for link in links if not link.innocent]:
            self.spoiled.append(Spoiled(serials, frames.store.passes, guilty))

    def note_loss(self, loss: float, leaf: int | None) -> None:
        if leaf != self.losses_of:  # another model's: the two make no trend
            self.losses.clear()
        self.losses_of = leaf
        self.losses.append(loss)

    def note_weights(self, key: int, norm: float) -> None:
        if len(self.weight_norms) > _MOST_OPTIMIZERS:
            self.weight_norms.clear()
        self.weight_norms.setdefault(key, deque(maxlen=4)).append(norm)

    def weights_jumped(self) -> bool:
        """Whether the last few updates of some optimizer made its weights many times larger."""
        trends = (norms for norms in self.weight_norms.values() if len(norms) > 1)
        return any(norms[-1] > _JUMP * max(norms[0], 1.0) for norms in trends)

    def writes_to(self, key: int) -> list[Write]:
        return [write for write in list(self.writes) if key in write.targets]

    def has_small_constant(self, serial: int, below: float) -> bool:
        """Among the last few ops up to the one that made this node."""
        numbers = (x for entry in self._lately(serial) for x in entry.inputs if type(x) is float)
        return any(0 < abs(number) < below for number in numbers)

    def makers(self, serial: int, op: str) -> list[str]:
        """The ops that, just before, made this op's operands."""
        # By the time a device's checks are read, more ops that made no node may have run.
        later = self._lately(serial)
        entries = list(dropwhile(lambda entry: entry.op != op and entry.serial == serial, later))
        if not entries or entries[0].op != op:
            return []
        last, *before = entries
        given = {x & ~(ATTACHED | PARAMETER) for x in last.inputs if type(x) is int}
        return [entry.op for entry in before if given.intersection(entry.outputs)]

    def _lately(self, serial: int) -> list[TapeEntry]:
        """Newest first."""
        earlier = (entry for entry in reversed(list(self.tape)) if entry.serial <= serial)
        return list(islice(earlier, _LATELY))


def _take_since(log: deque[Write], passes: int) -> list[Write]:
    taken = []
    with suppress(IndexError):
        while log[-1].passes >= passes:
            taken.append(log.pop())
    return taken[::-1]


def _drop_before(
    log: deque[TapeEntry] | deque[Write] | deque[Used] | deque[Spoiled], passes: int
) -> None:
    try:
        while log[0].passes < passes:
            log.popleft()
    except IndexError:
        return
