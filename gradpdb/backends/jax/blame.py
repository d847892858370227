"""Decide whether a second run shows a failure, of which kind, and which op is to blame."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...model import Kind
from ...runtime.faults import say_once
from ...runtime.options import Options
from . import guards, libraries
from .calls import CheckedCall, Leaf
from .marks import is_users
from .rerun import Run
from .tape import Returned, Tape, TapeValue
from .walk import Element, find_made, first, is_made, trace

Way = list[Element]
_ANY = Options("nonfinite")
#: What it may take to show, step by step, that the guard has skipped each bad loss of an epoch.
MOST_OPS_FOR_LOGS = 50_000


@dataclass
class BadResult:
    """A result of the call that is a failure, with the way by which its bad element came."""

    kind: Kind
    #: From where it began to the result, or to the loss that spoiled the result.
    way: Way
    leaf: Leaf
    arrived: Element

    @property
    def source(self) -> Element | None:
        """The element from outside the run that it began with, if no op made it."""
        return self.way[0] if self.way[0].value.op is None else None


class UndecidedError(Exception):
    """Only a run that knows the losses and tangents can tell."""


def judge(run: Run, call: CheckedCall, options: Options) -> BadResult | None:
    tape = run.tape
    find_made(tape)
    starts = [
        (leaf, element)
        for leaf in call.results(run.output)
        if hasattr(leaf.array, "dtype")
        for element in bad_elements(run.value_of(leaf.array), options)
    ]
    starts.sort(key=lambda start: (not start[1].is_made, start[1].value.since))
    undecided = False
    excused: list[Way] = []
    logs = guards.Logs(tape)
    ways = ((leaf, way) for leaf, start in starts for way in _ways(run, call, start, logs, excused))
    for leaf, way in ways:
        element = way[-1]
        if guards.is_born_under(options.ignore, way):
            continue
        returned = {each.value: each.role for each in tape.returned}
        roles = {returned.get(each.value) for each in way}
        if (
            leaf.role == "gradient"
            or (is_made(way) and (element.is_nan or leaf.role == "loss"))
            or any(each.is_in_backward_pass for each in way)
            or "tangent" in roles
            or ("loss" in roles and not _on_purpose(way))
        ):
            if leaf.role == "output" and logs.excuses(way):
                excused.append(way)
                continue
            return BadResult(*settle(tape, way, leaf), leaf, element)
        undecided |= any(each.value.op and each.value.op.where.differentiated for each in way)
    if undecided and run.detail == "cached" and call.split is None:
        raise UndecidedError
    return None


def _ways(
    run: Run, call: CheckedCall, start: Element, logs: guards.Logs, excused: list[Way]
) -> Iterator[Way]:
    """The way of an element. One that is put in `excused` is followed by those that it hid."""
    yield trace(start)
    most, followed = len(run.tape.ops) + MOST_OPS_FOR_LOGS, 0
    while excused:
        for other, rest in logs.hidden_by(excused.pop()):
            if len(run.tape.ops) + followed > most:
                say_once(
                    f"{call.name} gave NaN or inf for many steps. apply_if_finite skipped "
                    "the first of them, and the rest were not examined"
                )
                excused.clear()
                return
            followed += len(way := [*trace(other), *rest])
            yield way


def bad_elements(value: TapeValue, options: Options = _ANY) -> Iterator[Element]:
    """One of each sort that counts: made by an op or not, NaN or inf."""
    if (bad := value.bad) is None:
        return
    nan = np.isnan(value.numbers)
    made: Any = value.made if value.has_made else np.False_
    for whose in (made, ~made):
        for is_nan, sort in ((True, nan), (False, ~nan)):
            if options.fails(is_nan, not is_nan) and np.any(among := bad & whose & sort):
                if (op := value.op) and op.skipped and np.count_nonzero(among) > 1:
                    among = op.skipped.earliest(op.outputs.index(value), among)
                yield from filter(None, [first(value, among)])


def picking(way: Way) -> Element | None:
    """Where an index picked this element out: a label that points at a masked class."""
    picks = (e for e in way if e.value.op and e.value.op.name in ("gather", "dynamic_slice"))
    return next(picks, None)


def _on_purpose(way: Way) -> bool:
    """A loss may be a literal inf by design, as a log-density is outside its support."""
    is_written = way[0].value.literal and not is_made(way)
    return is_written and picking(way) is None and reading_padding(way) is None


def reading_padding(way: Way) -> Element | None:
    """Where the user's code first computed with a slot that a solver has left unfilled."""
    places = [(each, each.value.op.place) for each in way if each.value.op]
    marks = [(each, place.mark) for each, place in places if place]
    if not (marks and libraries.allocates_results(marks[0][1])):
        return None
    return next((each for each, mark in marks if is_users(mark.shots[-1])), None)


def settle(tape: Tape, way: Way, leaf: Leaf) -> tuple[Kind, Way]:
    """A gradient is bad anyway when its loss is: then the loss is the one to follow."""
    while (losses := _losses(tape, way)) is not None:
        bad = next(((x, e) for x in losses for e in bad_elements(x.value)), None)
        if bad is None:
            return "backward-nonfinite", way
        loss, element = bad
        earlier = trace(element)
        if loss.role != "loss" or _on_purpose(earlier):
            same = _beginning(earlier) == _beginning(way)
            return "forward-nonfinite" if same else "backward-nonfinite", way
        way = earlier
    unknown = leaf.role == "gradient" and not tape.returned
    return "backward-nonfinite" if unknown else "forward-nonfinite", way


def _beginning(way: Way) -> object:
    op = way[0].value.op
    return op.place if op else way[0].value


def _losses(tape: Tape, way: Way) -> list[Returned] | None:
    """The results of the first function whose derivative is on the way; None if there is none."""
    tangents = {each.value: each for each in tape.returned if each.role == "tangent"}
    is_plain = any(each.is_cotangent or each.value in tangents for each in way)
    for element in way:
        op, tangent = element.value.op, tangents.get(element.value)
        if op and (element.is_cotangent if is_plain else element.is_in_backward_pass):
            time, path = op.time, op.where.path
        elif tangent:
            time, path = tangent.time, tangent.path
        else:
            continue
        earlier = [
            each
            for each in tape.returned
            if each.role != "tangent" and each.time <= time and each.path == path[: len(each.path)]
        ]
        latest = max((each.time for each in earlier), default=None)
        return [each for each in earlier if each.time == latest]
    return None
