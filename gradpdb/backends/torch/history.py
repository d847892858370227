"""Short logs of what the program did lately. They hold numbers and snapshots, never tensors."""

from collections import deque
from itertools import islice
from typing import Any, Literal, NamedTuple

from ... import frames
from ...frames import Snapshot
from ...model.findings.graphs import HowCut

#: Low bits of a tensor's id on the tape.
ATTACHED, PARAMETER = 1, 2
#: The only "op" that gives a parameter.
INTO_PARAMETER = "Parameter"
_TAPE_PASSES = 8
_WRITE_PASSES = 32


class Entry(NamedTuple):
    """One forward op. The tape holds plain tuples of this shape."""

    op: str
    #: Ids of its tensors, with the bits above, and its Python floats.
    inputs: tuple[Any, ...]
    outputs: tuple[int, ...]
    #: The number of nodes made so far.
    serial: int
    passes: int
    grad_off: bool = False
    #: For an op that cut the graph or brought data in: how, where, and the value.
    how: HowCut | Literal["entry"] | None = None
    snapshot: Snapshot | None = None
    value: Any = None


class Write(NamedTuple):
    """One write in place. The log holds plain tuples of this shape."""

    op: str
    serial: int
    passes: int
    snapshot: Snapshot | None
    #: For each storage's id: the version of the tensor written to, before the write.
    targets: dict[int, int]


class Spoiled(NamedTuple):
    """A forward op whose result was not finite. Checkpointing keeps no tensor to ask."""

    serials: range
    passes: int
    links: list[Any]


tape: deque[tuple[Any, ...]] = deque(maxlen=32_768)
writes: deque[tuple[Any, ...]] = deque(maxlen=32_768)
spoiled: deque[Spoiled] = deque(maxlen=1024)
losses: deque[float] = deque(maxlen=8)
#: The number of nodes made before each of the last backward calls.
calls: deque[int] = deque(maxlen=_WRITE_PASSES)
#: How many backward passes in a row have kept their graph.
kept_graphs = 0
#: Whether any op has given float16, where casting or summing an ordinary gradient can overflow.
saw_half = False
#: The pass before which a bad or huge forward value was last seen.
unusual_at = -2
#: Values and constants beyond this are huge: a few products of such can overflow.
HUGE = 1e3


def end_of_pass() -> None:
    frames.store.end_of_pass()
    now = frames.store.passes
    log: deque[Any]
    for log, field, kept in ((tape, 4, _TAPE_PASSES), (writes, 2, _WRITE_PASSES), (spoiled, 1, 3)):
        try:
            while log[0][field] < now - kept:
                log.popleft()
        except IndexError:
            continue


def note_unusual() -> None:
    global unusual_at
    unusual_at = frames.store.passes


def entries() -> list[Entry]:
    return [Entry(*entry) for entry in list(tape)]


def writes_to(key: int) -> list[Write]:
    return [Write(*write) for write in list(writes) if key in write[4]]


def _lately(serial: int) -> list[Entry]:
    """The last few ops up to the one that made this node, newest first."""
    earlier = (Entry(*entry) for entry in reversed(list(tape)) if entry[3] <= serial)
    return list(islice(earlier, 8))


def small_constants(serial: int, below: float) -> list[float]:
    numbers = (x for entry in _lately(serial) for x in entry.inputs if type(x) is float)
    return [x for x in numbers if 0 < abs(x) < below]


def makers(serial: int, op: str) -> list[str]:
    """The ops that, just before, made this op's operands."""
    entries = _lately(serial)
    if not entries or entries[0].op != op:
        return []
    last, *before = entries
    given = {x & ~(ATTACHED | PARAMETER) for x in last.inputs if type(x) is int}
    return [entry.op for entry in before if given.intersection(entry.outputs)]


def clear() -> None:
    global saw_half, unusual_at
    saw_half, unusual_at = False, -2
    for log in (tape, writes, spoiled, losses, calls):
        log.clear()
