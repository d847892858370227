"""Tell a finding as a `Failure`: the culprit, a few numbered steps, and what to try."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np

from ... import hints
from ...model import Clue, Failure, Site, Stack, Stop, blamed_frame
from . import earlier
from .arrays import floats
from .blame import Finding, Way, picking
from .calls import COTANGENT, TANGENT, Call, labelled
from .graph import TapeGraph, name_of
from .marks import read_traceback
from .places import (
    callers,
    frame_of,
    primal_element,
)
from .rerun import Run
from .scene import Scene, at_index, glimpse, real, shown, sort_of, where_of
from .tape import Op, Value
from .walk import Element, operands, readings, trace

CARRY_ON = "If the program deals with this itself, use --keep-going or gradpdb.ignore()."
_MOST_FOLLOWED = 50


def graph_of(run: Run, call: Call, stack: Stack) -> TapeGraph:
    inputs = list(call.inputs())
    return TapeGraph(run.tape, stack, lambda value: None if value.literal else _name(value, inputs))


def tell(finding: Finding, run: Run, call: Call, stack: Stack) -> Failure:
    return _Story(finding, run, call, stack).failure()


def called_at(stack: Stack) -> str:
    frame = blamed_frame(stack)
    return f" (called at {frame.where})" if frame else ""


class _Story:
    def __init__(self, finding: Finding, run: Run, call: Call, stack: Stack) -> None:
        self.finding, self.run, self.call, self.stack = finding, run, call, stack
        self.way = finding.way
        self.graph = graph_of(run, call, stack)
        self.backward = finding.kind == "backward-nonfinite"
        self.trail: list[Stop] = []
        self.facts: set[str] = set()

    def scene(self, element: Element) -> Scene:
        at = self.way.index(element)
        return Scene(self.graph, element, self.way[at - 1] if at else None)

    def failure(self) -> Failure:
        source = self.finding.source
        if source is None:
            return self._made_here()
        name = self._name_of(source.value)
        origin = earlier.origin_of(source.value.source)
        birth = origin and origin.birth()
        held = f"{name or 'a constant'} held {sort_of(source)}{at_index(source.index)}"
        if origin and birth and origin.how == "made":
            site: Site | None = Site(birth.stack)
            where = where_of(birth.stack)
            what = f"{birth.op} at {where} made {sort_of(source)}"
            if birth.operands:
                got = " and ".join(map(shown, birth.operands)) + at_index(birth.at)
                what = f"{birth.op} at {where} got {got} and gave {shown(birth.result)}"
            self.trail.append(Stop(birth.op, what, site))
            self.trail.append(Stop("", f"so {held} when it was used here", self._first_use()))
            self._consequences(source)
            cause = f"starting earlier in {birth.op}"
            clue = Clue(birth.op, operands=birth.operands, result=birth.result)
            return self._build(cause, site, birth.op, clue, birth.position)
        written = (source.value.literal and not name) or (origin and origin.how == "written")
        is_seed = name is not None and name.startswith((COTANGENT, TANGENT))
        if not is_seed and (blamed := self._misuse(bool(written))):
            first_use = self._first_use()
            if source.value.literal and not name and first_use:
                held = f"{shown(source.number)} is written at {where_of(first_use.stack)}"
            self.trail.append(Stop("", f"{held}, which is harmless by itself", first_use))
            return self._misused(self.scene(blamed))
        site = Site(birth.stack) if birth else self._entrance(source.value)
        self.trail.append(Stop("data", f"{held} before any op of this call touched it", site))
        self._consequences(source)
        clue = Clue("data", result=real(source.number), facts=frozenset({"data"}))
        return self._build(f"starting in bad data: {held}", site, "data", clue)

    def _misuse(self, written: bool) -> Element | None:
        """The op to blame for a value that it was given. None when the value itself is wrong."""
        source = self.way[0]
        is_mask = written or (real(source.number) < 0 and not self._mixed())
        for element in self.way[1:]:
            if (is_mask or self.backward) and (
                (element.is_nan and not source.is_nan) or self._in_derivative(element)
            ):
                return element
        return (picking(self.way) or self.way[-1]) if is_mask and len(self.way) > 1 else None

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

    def _made_here(self) -> Failure:
        forward = primal_element(self.run.tape, self.way[0])
        if (
            self.backward
            and forward
            and forward != self.way[0]
            and forward.is_made
            and len(trace(forward)) == 1
        ):
            self.way = [forward, *self.way]  # the op failed too, which is the plainer story
        scene = self.scene(self.way[0])
        element, op = scene.element, scene.op
        if op.primal:
            derivative = self.backward and op.where.differentiated and not self._shows_forward(op)
            scene.operands = [] if derivative else scene.operands
        else:  # what is lifted out of a loop forgets that it was differentiated
            derivative = op.where.differentiated or self.backward
        bad = shown(element.number)
        if op.name == "add_any":
            parts = " + ".join(shown(each.number) for each in operands(op, element.index))
            self.facts.add("sum")
            what = f"{scene} added its share to a sum of gradients: {parts} gave {bad}"
        elif derivative and scene.got():
            what = f"{scene.got()}; its gradient there is {bad}"
        elif derivative:
            what = f"the gradient of {scene} is {bad}{at_index(scene.spot.index)}"
        elif scene.got():
            what = f"{scene.got()} and gave {bad}"
        else:
            what = f"{scene} gave {bad}{at_index(scene.spot.index)}"
        return self._blame(scene, what, derivative)

    def _shows_forward(self, op: Op) -> bool:
        """A custom rule's ops look like forward ops, but their results never reach a variable."""
        if op.where.transposed or (op.where.mark and op.where.mark.shots):
            return True
        ops = (each for each in self.run.tape.ops[op.time :] if not each.where.transposed)
        outputs = (value for each in ops if each.place == op.place for value in each.outputs)
        return any(value.named and value.bad is not None for value in outputs)

    def _misused(self, scene: Scene) -> Failure:
        element = scene.element
        before = shown(self.way[self.way.index(element) - 1].number)
        derivative = self._in_derivative(element)
        if derivative:
            what = f"the gradient of {scene} uses that {before}, and is {shown(element.number)}"
        elif element.is_nan and not self.way[0].is_nan:
            self.facts.add("masked-row" if "softmax" in scene.name else "literal")
            what = f"{scene.got()} and gave NaN" if scene.got() else f"{scene} turned it into NaN"
        else:
            what = f"{scene} took that {before} into the loss"
        return self._blame(scene, what, derivative)

    def _blame(self, scene: Scene, what: str, derivative: bool) -> Failure:
        self.trail += self._loop(scene)
        step = len(self.trail)
        self.trail.append(scene.stop(what))
        self._consequences(scene.element)
        numbers = [real(each.number) for each in scene.operands]
        numbers += [scene.exponent] if numbers and scene.inner == "integer_pow" else []
        dtype = str(scene.element.value.data.dtype)
        name = scene.name.replace("arc", "a", 1) if scene.name.startswith("arc") else scene.name
        result = real(scene.element.number)
        facts = frozenset({*self.facts, *scene.facts()})
        clue = Clue(name, derivative, tuple(numbers), result, dtype, facts=facts)
        site, op = scene.site, scene.name
        users = [user for rule, user in pairwise(callers(scene.place)) if rule.mark.scope.rule]
        if self.backward and users:  # a rule is no forward line: the line that used it is
            place, derivative = users[-1], True
            self.graph.batches.setdefault(place, scene.spot.batch)
            site = Site(self.graph.stack_at(place, scene.spot.batch), self.graph.node(place))
            op = name_of(place)
            self.trail[step] = scene.stop(f"in the derivative rule of {op}, {what}")
        cause = f"starting in {'the derivative of ' * derivative}{op}"
        if scene.position:
            cause += ", at " + ", ".join(f"{word} {number}" for word, number in scene.position)
        position = [number for _, number in scene.position] or None
        return self._build(cause, site, op, clue, position)

    def _loop(self, scene: Scene) -> Iterator[Stop]:
        """The iteration of the innermost loop, with its carry."""
        for mark, path in callers(scene.place):
            turn = next((t for t in reversed(path) if t.mark and t.mark.shots), None)
            entry = mark.scope.entry
            if turn and turn.mark and turn.kind == "loop" and entry and not mark.scope.jitted:
                frame = frame_of(self.run.tape, entry, path, scene.spot.batch)
                names = entry.code.co_varnames[: entry.code.co_argcount]
                variables = [
                    f"{n} = {glimpse(frame.locals[n])}" for n in names if n in frame.locals
                ]
                loop = turn.mark.name
                stack = scene.site.stack
                inside = [f.code for f in stack].index(entry.code) if entry.code else 0
                what = f"iteration {turn.number} of the {loop} at {where_of(stack[:inside])} began"
                what += f" with {', '.join(variables[:4])}" if variables else ""
                yield Stop(loop, what, Site((*stack[:inside], frame)))
                return

    def _consequences(self, start: Element) -> None:
        """From the culprit on: the mask that did not help, inf turning to NaN, the arrival."""
        rest = self.way[self.way.index(start) :]
        if self.backward and (masking := _mask(rest)):
            self.facts.add("masked")
            mask = Scene(self.graph, masking)
            what = f"{mask} left that element out of the loss, but not out of the gradient: "
            self.trail.append(mask.stop(what + "0 times inf or NaN is NaN"))
        elif not start.is_nan and (turned := next((e for e in rest if e.is_nan), None)):
            scene = self.scene(turned)
            who = f"the gradient of {scene}" if turned.is_cotangent else str(scene)
            what = f"{who} turned that inf into NaN"
            if scene.op.name == "add_any":
                what = f"{scene} added a gradient of the opposite inf, which gave NaN"
            elif scene.op.name == "mul":
                what = f"{who} multiplied that inf by 0.0, which gave NaN"
            self.trail.append(scene.stop(what))
        leaf, arrived = self.finding.leaf, self.finding.arrived
        through = "" if arrived == self.way[-1] else "the loss, and from there "
        what = f"the {sort_of(self.way[-1])} reached {through}{leaf.label}"
        self.trail.append(Stop("", what, Site(self.stack)))

    def _build(
        self, cause: str, site: Site | None, op: str, clue: Clue, position: list[int] | None = None
    ) -> Failure:
        kind, leaf = self.finding.kind, self.finding.leaf
        returned = {each.value for each in self.run.tape.returned if each.role == "loss"}
        if self.backward or (leaf.role == "gradient" and self.way[-1].value not in returned):
            subject = "a gradient"
        elif any(each.value in returned for each in self.way):
            subject = "the loss"
        else:
            subject = f"the result of {self.call.name}"
        summary = f"{subject} became {sort_of(self.way[-1])}, {cause}"
        is_derivative = subject != f"the result of {self.call.name}"
        remarks = [CARRY_ON] if is_derivative else []
        if self.run.detail != "traced":
            missing = "No variables" if self.run.detail == "cached" else "No traced arrays"
            remarks.append(f"{missing} are shown: tracing the function again did not repeat this.")
        return Failure.build(
            "jax",
            kind,
            summary if is_derivative else summary + called_at(self.stack),
            culprit=site,
            op=op,
            position=position,
            trail=self.trail,
            hint=hints.advise("jax", kind, clue),
            remarks=remarks,
            graph=self.graph,
            node=site.node if site else None,
            call=self.stack if is_derivative else (),
        )

    def _first_use(self) -> Site | None:
        used = next((each for each in self.way[1:] if each.value.op and each.value.op.place), None)
        return self.scene(used).site if used else None

    def _entrance(self, value: Value) -> Site | None:
        """Where data came in that was never seen before."""
        traceback = getattr(value.source, "traceback", None)
        shots = read_traceback(traceback).shots if traceback else ()
        stack = tuple(frame_of(self.run.tape, shot, (), ()) for shot in shots)
        if stack and where_of(stack) != where_of(self.stack):
            return Site(stack[-1:])  # the line that built the array
        passed = any(_is(value, leaf) for _, leaf in self.call.inputs())
        return Site(self.stack) if passed else self._first_use()

    def _name_of(self, value: Value) -> str | None:
        candidates = list(self.call.inputs())
        if not value.literal and (site := self._first_use()) and site.stack:
            frame = site.stack[-1]
            mentioned = frame.code.co_names if frame.code else ()
            variables = {**{n: frame.globals.get(n) for n in mentioned}, **frame.locals}
            for name, tree in variables.items():
                if type(tree) in (dict, list, tuple):
                    candidates += labelled(name, tree) if len(tree) < 100 else []
                else:
                    candidates.append((name, tree))
        return _name(value, candidates)


def _name(value: Value, candidates: list[tuple[str, Any]]) -> str | None:
    same = next((name for name, array in candidates if array is value.source), None)
    return same or next((name for name, array in candidates if _is(value, array)), None)


def _is(value: Value, array: Any) -> bool:
    """By content: JAX copies a numpy array on the way in, and may narrow its dtype."""
    host = floats(array) if getattr(array, "shape", ()) == value.shape else None
    if host is None or floats(value.data) is None or host.dtype.kind != value.numbers.dtype.kind:
        return False
    with np.errstate(all="ignore"):
        return np.array_equal(host.astype(value.numbers.dtype), value.numbers, equal_nan=True)


def _mask(way: Way) -> Element | None:
    """The `where` whose zero gradient met the bad value."""
    current = next((each for each in way if each.is_cotangent and each.is_nan), None)
    for _ in range(_MOST_FOLLOWED):
        if current is None or current.value.op is None:
            break
        if current.value.op.name == "select_n" and not current.is_bad:
            return current
        current = next((e for e in readings(current) if e.is_cotangent and e.number == 0), None)
    return None
