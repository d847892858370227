"""Which op fed which, rebuilt from the tape: the flow of values, where autograd's graph ends."""

import bisect
import math
from collections import deque
from typing import NamedTuple

from torch import Tensor

from ....frames import Snapshot
from ....model.findings.graphs import HowCut
from ..record.history import ATTACHED, INTO_PARAMETER, PARAMETER, TapeEntry
from ..record.holding import HeldTensor
from . import source_flow

_ID = ~(ATTACHED | PARAMETER)
#: The tensors after the first of these ops are targets or indices, meant to have no gradient.
_HAVE_TARGETS = ("loss", "cross_entropy", "kl_div", "index", "gather", "masked_fill")
_MOST_SEARCHED = 2000


class Input(NamedTuple):
    """A tensor that an op on the tape was given."""

    identity: int
    attached: bool
    #: The op that made it, if that is on the tape.
    step: "TapeOp | None"


class TapeOp:
    """An entry of the tape, joined to the entries that made its inputs."""

    def __init__(self, number: int, entry: TapeEntry, inputs: list[Input]) -> None:
        self.number = number
        self.op = entry.op
        self.value = entry.value
        self.snapshot: Snapshot | None = entry.snapshot
        self.is_entry = entry.how == "entry"
        #: How it cut the graph, if it did.
        self.how: HowCut | None = None if entry.how == "entry" else entry.how
        self.inputs = [] if self.is_entry else inputs
        self.numbers = [each for each in entry.inputs if type(each) is float]
        #: For a value that left torch: the step at which it came back.
        self.came_back: TapeOp | None = None
        self.grad_off = entry.grad_off


class ValueFlow:
    """The tape as a graph of values."""

    def __init__(self, entries: list[TapeEntry]) -> None:
        self.steps: list[TapeOp] = []
        #: For each id, the steps that gave a tensor of that id, in order.
        self._makers: dict[int, list[TapeOp]] = {}
        for number, entry in enumerate(entries):
            inputs = [self._input(each, number) for each in entry.inputs if type(each) is int]
            self.steps.append(TapeOp(number, entry, inputs))
            for identity in entry.outputs:
                self._makers.setdefault(identity, []).append(self.steps[-1])
        self._items = [step for step in self.steps if step.op == "local_scalar_dense"]
        self._cuts = [step for step in self.steps if step.how is not None]
        self._linked: set[TapeOp] = set()

    def _input(self, tagged: int, before: int) -> Input:
        makers = self._makers.get(tagged & _ID, [])
        if tagged & PARAMETER:  # ids are used again: whatever else gave this one is unrelated
            makers = [step for step in makers if step.op == INTO_PARAMETER]
        count = bisect.bisect_left(makers, before, key=lambda step: step.number)
        return Input(tagged & _ID, bool(tagged & ATTACHED), makers[count - 1] if count else None)

    def cuts_behind(self, ends: list[Tensor]) -> list[tuple[TapeOp, int]]:
        return self.cuts_into([self._input(id(each), len(self.steps)).step for each in ends])

    def cuts_into(self, starts: list[TapeOp | None]) -> list[tuple[TapeOp, int]]:
        """The cuts whose values flow into these, each with how far it is from the main path.

        That grows each time its value is only a label or an index, or passes another cut.
        """
        queue = deque((step, 0) for step in starts if step is not None)
        sides: dict[TapeOp, int] = {}
        while queue:
            step, side = queue.popleft()
            if step in sides:
                continue
            sides[step] = side
            self._link(step)
            has_targets = any(word in step.op for word in _HAVE_TARGETS) and "put" not in step.op
            passes_cut = step.how not in (None, "no-grad")
            for position, each in reversed(list(enumerate(step.inputs))):
                if each.step is not None and ((has_targets and position) or passes_cut):
                    queue.append((each.step, side + 1))
                elif each.step is not None:
                    queue.appendleft((each.step, side))
        return [(step, side) for step, side in sides.items() if step.how is not None]

    def fed_by(self, tensors: list[Tensor]) -> set[TapeOp]:
        """The steps that autograd's graph connects to any of these tensors."""
        identities = {id(each) for each in tensors}
        makers = {self._input(id(t), len(self.steps)).step for t in tensors if not t.is_leaf}
        births = {identity: self._birth(identity) for identity in identities}
        fed: set[TapeOp] = set()
        for step in self.steps:
            for each in step.inputs:
                direct = each.identity in identities and step.number > births[each.identity]
                # A view that is taken under no_grad still says that it requires grad.
                passed = (
                    each.step in fed
                    and each.step is not None
                    and each.step.how in (None, "no-grad")
                )
                if each.attached and (direct or passed or (each.step and each.step in makers)):
                    fed.add(step)
        return fed

    def leaves_behind(self, cut: TapeOp, seen: set[TapeOp]) -> set[int]:
        """The ids of the tensors of the graph behind a cut, by way of steps not yet `seen`."""
        found, waiting = set(), [cut]
        for step in waiting:
            for each in step.inputs if step not in seen else ():
                found.update([each.identity] if each.attached else [])
                if each.attached and each.step and each.step.how in (None, "no-grad"):
                    waiting.append(each.step)
            seen.add(step)
        return found

    def used_among(self, identities: set[int]) -> set[int]:
        """Of these tensors, those that were computed with. Initialising or updating is no use."""
        births = {identity: self._birth(identity) for identity in identities}
        return {
            each.identity
            for step in self.steps
            if not step.grad_off or step.how == "no-grad"
            for each in step.inputs
            if step.number > births.get(each.identity, math.inf)
        }

    def _birth(self, identity: int) -> int:
        """Earlier uses of this id were another tensor's. A write in place is no birth."""
        makers = reversed(self._makers.get(identity, []))
        fresh = (s for s in makers if all(each.identity != identity for each in s.inputs))
        return next((step.number for step in fresh), -1)

    def first_of_block(self, cut: TapeOp, among: set[TapeOp] | None) -> TapeOp:
        """Under `no_grad` each op with a weight is a cut: the first of them is the one to show."""
        queue, seen = [cut], {cut}
        for step in queue if cut.how == "no-grad" else ():
            for each in step.inputs:
                before = each.step
                if before is not None and before not in seen and before.grad_off:
                    seen.add(before)
                    queue.append(before)
        cuts = (s for s in queue if s.how == cut.how and (among is None or s in among))
        return min(cuts, key=lambda step: step.number)

    def _link(self, step: TapeOp) -> None:
        """Join a value that came back into torch to where it had left, given evidence."""
        if step in self._linked or not (step.is_entry or (step.numbers and self._items)):
            return
        self._linked.add(step)
        sources: list[TapeOp] = []
        if step.snapshot is not None and step.how is None:
            origin = source_flow.trace(step.snapshot, every_operand=not step.is_entry)
            cuts = _before(self._cuts, step)
            sources = [cut for cut in cuts if cut.snapshot and origin.includes(cut.snapshot)][-64:]
            if origin.copied and not sources and step.is_entry:
                step.how = "rewrap"
                step.inputs = [self._input(each | ATTACHED, step.number) for each in origin.copied]
                return
            sources += filter(None, (self._input(each, step.number).step for each in origin.loose))
        values = {x for x in (*step.numbers, *_values(step.value)) if _is_telling(x)}
        if values and not any(source.how for source in sources):
            sources += [s for s in _before(self._items, step) if s.value in values][-len(values) :]
        for source in sources:
            source.came_back = step if step.snapshot else None
            step.inputs.append(Input(0, False, source))


def _before(steps: list[TapeOp], step: TapeOp) -> list[TapeOp]:
    count = bisect.bisect_left(steps, step.number, key=lambda each: each.number)
    return steps[max(0, count - _MOST_SEARCHED) : count]


def _values(held: object) -> list[float]:
    tensor = held.tensor() if isinstance(held, HeldTensor) else None
    return tensor.flatten().tolist() if tensor is not None and tensor.is_floating_point() else []


def _is_telling(number: float) -> bool:
    """Round numbers turn up everywhere; any other one, seen twice, is the same one."""
    return math.isfinite(number) and round(number, 3) != number
