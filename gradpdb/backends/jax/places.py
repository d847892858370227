"""Stand at an op of the tape: its stack with concrete variables, its iteration, shard and batch."""

from collections import deque
from collections.abc import Iterator, Sequence
from itertools import groupby, islice, pairwise, takewhile
from typing import Any, NamedTuple

import jax
import numpy as np

from ...frames.code import info_of
from ...model import Absent, Frame, Stack
from . import libraries, private
from .arrays import is_key, to_host
from .isolation import one_device
from .marks import is_users
from .notes import Slot, thaw
from .tape import Equation, Execution, Index, Mark, Noted, Path, Shot, Tape, TracedScope, Turn
from .walk import ELEMENTWISE, Element, readings

_MOST_READ = 300

#: For each level of `vmap`, outermost first, the index in its batch; None where there is none.
Batch = tuple[int | None, ...]


class Spot(NamedTuple):
    """Where an element lies: in which row of each `vmap`, and at which index there."""

    batch: Batch
    #: The element's index as the user's line sees it, without batch axes where they are known.
    index: Index  # type: ignore[assignment]


class ForwardStep(NamedTuple):
    """The step of a forward solve that stands for the loops of the backward rule's own solve."""

    number: int
    #: The maps and loops around the forward solve. The backward rule is traced outside them.
    nesting: tuple[str, ...]


def spot_of(tape: Tape, element: Element, via: Element | None = None) -> Spot:
    """Follow an element back to operands of the user's call, whose batch axes the notes know."""
    op = element.value.op
    place = op.place if op else None
    if op is None or place is None:
        return Spot((), element.index)
    notes = [noted for key in place.mark.operands for noted in tape.lookup(key, place.path)]
    axes = {noted.value: noted.axes for noted in notes if any(a is not None for a in noted.axes)}
    sums_the_batch = via is None and op.where.transposed and op.name not in ELEMENTWISE
    if not axes or sums_the_batch:
        return Spot((), element.index)
    batch: list[int | None] = [None] * max(map(len, axes.values()))
    index = element.index
    queue = deque(filter(None, [via, element, primal_element(tape, element)]))
    for _ in range(_MOST_READ):
        if not queue or not axes:
            break
        current = queue.popleft()
        if (found := axes.pop(current.value, None)) is not None:
            rest = list(current.index)
            for level, axis in enumerate(found):
                if axis is not None:
                    number = rest.pop(axis)
                    batch[level] = number if batch[level] is None else batch[level]
            if current.index == element.index and current.value.shape == element.value.shape:
                index = tuple(rest)
        elif (maker := current.value.op) and (maker.moves or maker.place == place):
            queue.extend(readings(current))
    if op.name == "gather" and all(number is None for number in batch):
        return _by_result(tape, element)  # only its indices are batched, and those are no floats
    numbers = tuple(number for number in batch if number is not None)
    if index == element.index and index[: len(numbers)] == numbers:
        index = index[len(numbers) :]  # batching rules put new axes first
    return Spot(tuple(batch), index)


def _by_result(tape: Tape, element: Element) -> Spot:
    """From the batch axes that the result had where the program went on to use it."""
    notes = (noted for found in tape.notes.values() for noted in found)
    axes = max((each.axes for each in notes if each.value is element.value), key=len, default=())
    rest = list(element.index)
    batch = tuple(None if axis is None else rest.pop(axis) for axis in axes)
    return Spot(batch, tuple(rest))


def primal_element(tape: Tape, element: Element) -> Element | None:
    """The matching element of the forward op's result, where the two line up."""
    primal = element.value.op and tape.primal_of(element.value.op)
    if primal and primal.name in ELEMENTWISE and primal.outputs[0].shape == element.value.shape:
        return Element(primal.outputs[0], element.index)
    return None


def position_of(
    tape: Tape, op: Equation, batch: Batch, forward: ForwardStep | None
) -> list[tuple[str, int]]:
    """Each iteration, shard and batch element that the op lies in, outermost first."""
    place = op.place
    depth = len(place.path) if place else 0
    rounds = [
        turn
        for at, turn in enumerate(op.where.path)
        if turn.kind == "shard" or (turn.kind == "loop" and at < depth and _is_counted(turn.mark))
    ]
    counts = list(_forward_steps(tape, place, batch)) or _plain_steps(place, rounds)
    nesting = place.mark.nesting if place else ()
    if forward is not None:
        counts, nesting = [*counts, forward.number], (*forward.nesting, "loop")
    steps = (("iteration", step) for step in counts)
    turns: deque[tuple[str, int]] = deque()
    for is_machinery, run in groupby(rounds, lambda turn: libraries.is_loop_machinery(turn.mark)):
        own = (("shard" if turn.kind == "shard" else "iteration", turn.number) for turn in run)
        turns.extend(islice(steps, 1) if is_machinery else own)
    turns.extend(steps)
    maps = deque(("batch element", index) for index in batch)
    ordered: list[tuple[str, int | None]] = []
    for kind in nesting:
        source: deque[Any] = maps if kind == "map" else turns
        if source:
            ordered.append(source.popleft())
    return [(word, number) for word, number in (*ordered, *turns, *maps) if number is not None]


def _is_counted(loop: Mark | None) -> bool:
    return not (loop and (loop.in_odeint or libraries.solves_backwards(loop)))


def _forward_steps(tape: Tape, place: Execution | None, batch: Batch) -> Iterator[int]:
    """The step of each solver that the user's code has called, by the solver's own count.

    Its inner loops, such as that over the stages of one step, are left out. So is a solve that a
    backward rule makes, whose steps are not those of the forward pass.
    """
    is_outermost = True
    for mark, path in reversed(callers(place)):
        if mark.scope.rule == "bwd":
            return
        for shot in mark.shots:
            is_outermost |= is_users(shot)
            if is_outermost and libraries.counts_steps(shot.code):
                is_outermost = False
                step = frame_of(tape, shot, path, batch).locals.get(libraries.STEP)
                if isinstance(step, jax.Array | int):
                    yield int(np.max(step))


def _plain_steps(place: Execution | None, rounds: Sequence[Turn]) -> list[int]:
    """Optimistix traces the user's function before its loop, so no frame there has the count."""
    if any(mark.scope.rule == "bwd" for mark, _ in callers(place)):
        return []
    solver = next((turn for turn in rounds if libraries.is_loop_machinery(turn.mark)), None)
    return [solver.number] if solver and libraries.is_plain_loop(solver.mark) else []


def user_of_rule(place: Execution | None) -> Execution | None:
    """If the op is a derivative rule's own work: the call of the function that has the rule.

    It is not if the rule only differentiates the code that the op is in, or if a library's rule
    calls the user's code.
    """
    found = None
    shots: tuple[Shot, ...] = ()
    for inner, outer in pairwise(callers(place)):
        if inner.mark.derivatives:
            break
        shots = (*inner.mark.shots, *shots)
        if inner.mark.scope.rule:
            author = next((each for each in shots if not libraries.wraps_rules(each.code)), None)
            if author and (is_users(author) or not any(map(is_users, shots))):
                found = outer
    return found


def derivative_depths(place: Execution) -> list[int]:
    """For each `grad` or the like around it, innermost first: how many frames lie outside it."""
    chain = callers(place)
    depths = [0] * chain[-1].mark.scope.derivatives
    outside = 0
    for mark, _ in reversed(chain):
        depths[:0] = [outside + depth for depth in mark.derivatives]
        outside += len(mark.shots)
    return depths


def callers(place: Execution | None) -> list[Execution]:
    """The place, and that of each call that it is inside, innermost first."""
    chain = []
    while place is not None:
        chain.append(place)
        mark, path = place
        # The way here may have led through turns of this very scope, to a jaxpr that it pasted.
        outer = list(takewhile(lambda turn: not _lies_in(turn.mark, mark.scope), path))  # noqa: B023
        turns = (Execution(t.mark, path[:i]) for i, t in reversed(list(enumerate(outer))) if t.mark)
        entered = next((each for each in turns if each.mark.shots), None)
        caller: Mark | None = mark.scope.caller
        if mark.scope.jitted or (entered and caller and entered.mark.scope is caller.scope):
            place = entered
        else:
            place = Execution(caller, path) if caller else None
    return chain


def _lies_in(mark: Mark | None, scope: TracedScope) -> bool:
    while mark is not None and mark.scope is not scope and not mark.scope.jitted:
        mark = mark.scope.caller
    return mark is not None and mark.scope is scope


def stack_of(tape: Tape, place: Execution | None, batch: Batch = ()) -> Stack:
    return tuple(
        frame_of(tape, shot, path, batch)
        for mark, path in reversed(callers(place))
        for shot in mark.shots
    )


def frame_of(tape: Tape, shot: Shot, path: Path, batch: Batch) -> Frame:
    frame = info_of(shot.code, shot.globals).frame(shot.lasti)
    frame.globals = shot.globals

    def fill(slot: Slot) -> Any:
        notes = tape.lookup(slot.key, path)
        if not notes:
            return Absent(f"traced {slot.label}, not computed at this point")
        array, whole = _unbatched(notes[0], batch)
        if whole:
            frame.notes[name] = "for the whole batch, whose axis comes first"
        return array

    for name, frozen in shot.variables.items():
        if name.isidentifier():
            frame.locals[name] = thaw(frozen, fill)
    return frame


def _unbatched(noted: Noted, batch: Sequence[int | None]) -> tuple[Any, bool]:
    data, kept = noted.value.data, 0
    for level, axis in enumerate(noted.axes):
        if axis is None:
            continue
        data = data if is_key(data) else to_host(data)
        index = batch[level] if level < len(batch) else None
        if index is not None and index < data.shape[kept + axis]:
            data = data[(slice(None),) * (kept + axis) + (index,)]
        else:
            order = list(range(data.ndim))
            order.insert(kept, order.pop(kept + axis))
            data, kept = data.transpose(order), kept + 1
    return as_array(data), bool(kept)


def as_array(data: Any) -> Any:
    """A `jax.Array`, as the user's code would have seen it."""
    if type(data) is private.ArrayImpl or is_key(data):
        return data
    host = to_host(data)
    with one_device():
        return host if host.dtype == jax.dtypes.float0 else jax.device_put(host)
