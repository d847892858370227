"""Turn the way of a bad element through the tape into the events of a `Finding`."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from ...explain import rules
from ...model import Finding, Site, Stack, blamed_frame
from ...model.findings import values as v
from ...model.findings.finding import Event, LoopIndex
from ...model.findings.remarks import VariablesMissing
from ...runtime.escapes import numpy_births
from . import FRAMEWORK, earlier, libraries
from .arrays import floats
from .blame import BadResult, Way, picking, reading_padding
from .calls import COTANGENT, TANGENT, CheckedCall
from .graph import TapeGraph, name_of
from .marks import is_users, read_traceback
from .names import labelled
from .occasions import Occasion
from .places import callers, derivative_depths, frame_of, primal_element, user_of_rule
from .rerun import Run
from .tape import Equation, Execution, Tape, TapeValue
from .walk import Element, operands, readings, trace

_MOST_FOLLOWED = 50


def graph_of(run: Run, call: CheckedCall) -> TapeGraph:
    inputs = list(call.inputs())
    return TapeGraph(run.tape, call.stack, lambda v: None if v.literal else _name(v, inputs))


def finding_of(result: BadResult, run: Run, call: CheckedCall) -> Finding:
    return _Events(result, run, call).finding()


class _Events:
    """Collects the events of one bad result, from its birth on."""

    def __init__(self, result: BadResult, run: Run, call: CheckedCall) -> None:
        self.result, self.run, self.call, self.stack = result, run, call, call.stack
        self.way = result.way
        self.graph = graph_of(run, call)
        self.backward = result.kind == "backward-nonfinite"
        self.events: list[Event] = []
        #: For the events that ops of this run gave.
        self.occasions: dict[Event, Occasion] = {}
        self.position: tuple[LoopIndex, ...] = ()

    def occasion(self, element: Element) -> Occasion:
        at = self.way.index(element)
        return Occasion(self.graph, element, self.way[at - 1] if at else None)

    def add(self, occasion: Occasion, sort: type[v.BadValue], **fields: Any) -> None:
        self.events.append(occasion.event(sort, **fields))
        self.occasions[self.events[-1]] = occasion

    def finding(self) -> Finding:
        source = self.result.source
        last = self._made_here() if source is None else self._came_in(source)
        self._consequences(last)
        culprit: Event | None = rules.culprit(self.events, loss_is_finite=self.backward)
        assert culprit is not None  # every birth that JAX knows has a line
        facts: frozenset[str] = frozenset()
        order, place = self._order(), None
        if (occasion := self.occasions.get(culprit)) is not None:
            facts = frozenset(occasion.facts())
            self.position = tuple(LoopIndex(*each) for each in occasion.position)
            at = self.events.index(culprit)
            place, in_rule = occasion.place, []
            if self.backward and (user := user_of_rule(place)) is not None:
                place, in_rule = user, [self._in_rule(user, occasion)]
                order = occasion.op.where.order + 1
            self.events[at : at + 1] = [*self._loop(occasion), culprit, *in_rule]
            culprit = in_rule[0] if in_rule else culprit
        arrival, detail = self._arrival(), self.run.detail
        return Finding(
            framework=FRAMEWORK,
            kind=self.result.kind,
            symptom=arrival,
            events=tuple(self.events),
            culprit=culprit,
            facts=facts,
            position=self.position,
            graph=self.graph,
            node=self.graph.node_of(place, order) if place else None,
            order=max(order, self._order_run_again()) if self.backward else None,
            call=() if arrival.place == "result" else self.stack,
            remarks=() if detail == "traced" else (VariablesMissing(detail != "cached"),),
        )

    def _order(self) -> int:
        """Of the first derivative that had the bad value."""
        orders = (each.value.op.where.order for each in self.way if each.value.op)
        return next(filter(None, orders), 1) if self.backward else 1

    def _order_run_again(self) -> int:
        """A higher derivative may fail in an op's first one, as `model.failed_order` explains."""
        ops = (each.value.op for each in self.way)
        failed = next((op for op in ops if op and op.where.order), None)
        if failed is None or not (failed.where.transposed or failed.where.depth):
            return 1
        higher = {op for op in self.run.tape.ops if op.where.order > failed.where.order}
        order, waiting = failed.where.order, [failed] if higher else []
        seen: set[Equation] = set()
        while waiting:
            op = waiting.pop()
            if op in higher and op.place == failed.place:
                order = max(order, op.where.order, _depth(failed))
            makers = {each.op for each in op.inputs if each.op} - seen
            seen |= makers
            waiting += makers
        return order

    def _came_in(self, source: Element) -> Element:
        """The events of a value that no op of this run made. Returns the last one's element."""
        name = self._name_of(source.value)
        origin = earlier.origin_of(source.value.source)
        birth = origin and origin.birth()
        held: dict[str, Any] = {"name": name, "value": source.number, "index": source.index}
        if origin and birth and origin.how == "made":
            made = v.Made(op=birth.op, site=Site(birth.stack), value=source.number, earlier=True)
            made.index, made.operands, self.position = birth.at, birth.operands, birth.position
            made.value = source.number if birth.result is None else birth.result
            made.out_of_range = birth.out_of_range
            self.events.append(made)
            if (use := self._first_use()) is not None:
                self.events.append(v.Used(op=use.name, site=use.site, **held))
            return source
        entrance = Site(birth.stack) if birth else self._entrance(source.value)
        if name is not None and name.startswith((COTANGENT, TANGENT)):
            self.events.append(v.Seeded(op="data", site=entrance, **held))
            return source
        written = (source.value.literal and not name) or (origin and origin.how == "written")
        is_mask = bool(written) or (source.number == -math.inf and not self._mixed())
        misuse = self._misuse(is_mask)
        if is_mask and misuse is not None:
            use = self._first_use()
            self.events.append(v.Written(op="data", site=use.site if use else None, **held))
        else:
            stack = entrance.stack if entrance else ()
            if (made_by_numpy := numpy_births.history_of(source.value.numbers, stack)) is not None:
                self.events.append(made_by_numpy.event(source.number))
            self.events.append(v.Entered(op="data", site=entrance, **held))
        if misuse is None:
            return source
        occasion = self.occasion(misuse)
        if self._in_derivative(misuse):
            self.add(occasion, v.Derivative)
        elif misuse.is_nan and not source.is_nan:
            self.add(occasion, v.Turned, masked_row="softmax" in occasion.name)
        else:
            self.add(occasion, v.Used)
        return misuse

    def _misuse(self, is_mask: bool) -> Element | None:
        """The op to blame for a value that it was given. None when the value itself is wrong."""
        source = self.way[0]
        for element in self.way[1:]:
            if (is_mask or self.backward) and (
                (element.is_nan and not source.is_nan) or self._in_derivative(element)
            ):
                return element
        if not is_mask or len(self.way) == 1:
            return None
        return reading_padding(self.way) or picking(self.way) or self.way[-1]

    def _mixed(self) -> bool:
        """Whether the value went through a matrix product, which no mask does."""
        ops = (each.value.op for each in self.way if not each.is_nan)
        return any(op and op.name in ("dot_general", "conv_general_dilated") for op in ops)

    def _in_derivative(self, element: Element) -> bool:
        op = element.value.op
        if op is None or op.moves or not op.where.differentiated:
            return False
        if any(each.is_cotangent for each in self.way):
            return op.where.transposed
        return self.backward and not op.primal and op.name in ("mul", "div", "dot_general")

    def _made_here(self) -> Element:
        """The events of a value that an op of this run made. Returns the last one's element."""
        forward = primal_element(self.run.tape, self.way[0])
        if (
            self.backward
            and forward
            and forward != self.way[0]
            and forward.is_made
            and len(trace(forward)) == 1
        ):
            self.way = [forward, *self.way]  # the op failed too, which is the plainer story
        occasion = self.occasion(self.way[0])
        element, op = occasion.element, occasion.op
        if op.primal:
            derivative = self.backward and op.where.differentiated and not self._shows_forward(op)
            occasion.operands = [] if derivative else occasion.operands
        else:  # what is lifted out of a loop forgets that it was differentiated
            derivative = op.where.differentiated or self.backward
        if op.name == "add_any":
            terms = tuple(each.number for each in operands(op, element.index))
            self.add(occasion, v.Summed, operands=terms, part=None)
        else:
            self.add(occasion, v.Derivative if derivative else v.Made)
            if self.backward and not derivative and (use := self._first_slope()) is not None:
                self.add(self.occasion(use), v.Derivative)
                return use
        return element

    def _first_slope(self) -> Element | None:
        """Where a derivative first computed with a bad value of the forward pass."""
        computed = ((each, each.value.op) for each in self.way[1:])
        return next((each for each, op in computed if op and not (op.primal or op.moves)), None)

    def _shows_forward(self, op: Equation) -> bool:
        """A custom rule's ops look like forward ops, but their results never reach a variable."""
        if op.where.transposed or (op.where.mark and op.where.mark.shots):
            return True
        ops = (each for each in self.run.tape.ops if each.time >= op.time)
        ops = (each for each in ops if not each.where.transposed)
        outputs = (value for each in ops if each.place == op.place for value in each.outputs)
        return any(value.named and value.has_bad for value in outputs)

    def _in_rule(self, user: Execution, occasion: Occasion) -> v.InRule:
        """A derivative rule is no forward line: the line that used it is."""
        self.graph.batches.setdefault(user, occasion.spot.batch)
        stack = self.graph.stack_at(user, occasion.spot.batch)
        name = name_of(user)
        while stack[-1].code and libraries.wraps_rules(stack[-1].code) and len(stack) > 1:
            stack, name = stack[:-1], libraries.wrapped_name(stack[-1].locals) or name
        return v.InRule(op=name, site=Site(stack, self.graph.node(user)))

    def _loop(self, occasion: Occasion) -> Iterator[v.Iteration]:
        """The iteration of the innermost loop, with its carry."""
        for mark, path in callers(occasion.place):
            turn = next((t for t in reversed(path) if t.mark and t.mark.shots), None)
            if turn and libraries.is_loop_machinery(turn.mark):
                return
            entry = mark.scope.entry
            if turn and turn.mark and turn.kind == "loop" and entry and not mark.scope.jitted:
                if not is_users(entry):
                    return  # a library's carry tells the user nothing
                frame = frame_of(self.run.tape, entry, path, occasion.spot.batch)
                names = entry.code.co_varnames[: entry.code.co_argcount]
                stack = occasion.site.stack
                inside = [f.code for f in stack].index(entry.code) if entry.code else 0
                yield v.Iteration(
                    op=turn.mark.name,
                    site=Site((*stack[:inside], frame)),
                    number=turn.number,
                    loop=Site(stack[:inside]),
                    arguments={name: frame.locals[name] for name in names if name in frame.locals},
                )
                return

    def _consequences(self, start: Element) -> None:
        """From that element on: the mask that did not help, or an inf that turned into NaN."""
        rest = self.way[self.way.index(start) :]
        if self.backward and (masking := _mask(self.run.tape, rest)):
            if isinstance(last := self.events[-1], v.Derivative):
                # JAX computes the slope first, and multiplies it by the mask's zero much later.
                last.value, last.incoming = math.nan, 0.0
            mask = Occasion(self.graph, masking)
            self.events.append(v.Masked(op=mask.name, site=mask.site))
        elif not start.is_nan and (turned := next((e for e in rest if e.is_nan), None)):
            occasion = self.occasion(turned)
            in_derivative = turned.is_cotangent or not occasion.op.primal
            times_zero = occasion.op.name == "mul"
            self.add(
                occasion, v.Turned, in_derivative=in_derivative, times_zero=times_zero, part=None
            )

    def _arrival(self) -> v.Arrival:
        leaf, last = self.result.leaf, self.way[-1]
        arrival = v.Arrival(place="result", value=last.number, site=Site(self.stack))
        arrival.function, arrival.targets = self.call.name, (v.Target(leaf.label, "itself"),)
        losses = {each.value for each in self.run.tape.returned if each.role == "loss"}
        if self.backward or (leaf.role == "gradient" and last.value not in losses):
            arrival.place = "gradient"
        elif any(each.value in losses for each in self.way):
            arrival.place = "loss"
            arrival.targets = () if leaf.role == "loss" else arrival.targets
        return arrival

    def _first_use(self) -> Occasion | None:
        used = next((each for each in self.way[1:] if each.value.op and each.value.op.place), None)
        return self.occasion(used) if used else None

    def _entrance(self, value: TapeValue) -> Site | None:
        """Where data came in that was never seen before."""
        traceback = getattr(value.source, "traceback", None)
        shots = read_traceback(traceback).shots if traceback else ()
        stack = tuple(frame_of(self.run.tape, shot, (), ()) for shot in shots)
        if stack and _line_of(stack) != _line_of(self.stack):
            return Site(stack[-1:])  # the line that built the array
        passed = any(_is(value, leaf) for _, leaf in self.call.inputs())
        use = None if passed else self._first_use()
        return Site(self.stack) if use is None else use.site

    def _name_of(self, value: TapeValue) -> str | None:
        candidates = list(self.call.inputs())
        if not value.literal and (use := self._first_use()) and use.site.stack:
            frame = use.site.stack[-1]
            mentioned = frame.code.co_names if frame.code else ()
            variables = {**{n: frame.globals.get(n) for n in mentioned}, **frame.locals}
            for name, tree in variables.items():
                if type(tree) in (dict, list, tuple):
                    candidates += labelled(name, tree) if len(tree) < 100 else []
                else:
                    candidates.append((name, tree))
        return _name(value, candidates)


def _depth(op: Equation) -> int:
    """`checkpoint` repeats names in a name stack. There the calls on the stack set a limit."""
    calls = len(derivative_depths(op.place)) if op.place else 0
    return min(op.where.depth, calls - op.where.around) if calls else op.where.depth


def _line_of(stack: Stack) -> tuple[str, int] | None:
    frame = blamed_frame(stack)
    return None if frame is None else (frame.file, frame.line)


def _name(value: TapeValue, candidates: list[tuple[str, Any]]) -> str | None:
    same = next((name for name, array in candidates if array is value.source), None)
    return same or next((name for name, array in candidates if _is(value, array)), None)


def _is(value: TapeValue, array: Any) -> bool:
    """By content: JAX copies a numpy array on the way in, and may narrow its dtype."""
    host = floats(array) if getattr(array, "shape", ()) == value.shape else None
    if host is None or floats(value.data) is None or host.dtype.kind != value.numbers.dtype.kind:
        return False
    with np.errstate(all="ignore"):
        return np.array_equal(host.astype(value.numbers.dtype), value.numbers, equal_nan=True)


def _puts_in_zero(selected: Element) -> bool:
    """Whether a select gave a zero of its own, and not a gradient that was zero already."""
    maker = next(readings(selected)).value.op
    while maker and maker.name in ("broadcast_in_dim", "convert_element_type"):
        maker = maker.inputs[0].op
    return maker is None or not maker.where.transposed


def _mask(tape: Tape, way: Way) -> Element | None:
    """The `where` whose zero gradient met the bad value."""
    current = next((each for each in way if each.is_cotangent and each.is_nan), None)
    for _ in range(_MOST_FOLLOWED):
        if current is None or current.value.op is None:
            break
        if current.value.op.name == "select_n" and not current.is_bad and _puts_in_zero(current):
            primal = tape.primal_of(current.value.op)  # the derivative of `abs` selects too
            return current if primal is None or primal.name == "select_n" else None
        current = next((e for e in readings(current) if e.is_cotangent and e.number == 0), None)
    return None
