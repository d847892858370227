"""Build a `Finding` for each way in which a backward pass can go wrong."""

import math
from dataclasses import replace
from types import FrameType
from typing import Any

import numpy as np

from ... import frames
from ...explain import rules
from ...model import Finding, Kind, Site, Stack, blamed_frame, describe, failed_order
from ...model.findings import graphs as g
from ...model.findings import values as v
from ...model.findings.doubts import Gap, Line, MissingEvidence
from ...model.findings.finding import Event, Remark
from ...model.findings.remarks import NumpyWarned
from ...runtime import session
from ...runtime.escapes import numpy_births
from . import FRAMEWORK, blame, nodes, values
from .blame import Stage
from .events import argument_name, events_of, facts_of
from .graph import View, unboxed
from .nodes import Recorded, ReversePass


def _failing(numbers: np.ndarray) -> np.ndarray:
    """The elements that count as a failure under the current `check`."""
    options = session.options()
    nans = np.isnan(numbers)
    return nans & options.fails(True, False) | np.isinf(numbers) & ~nans & options.fails(
        False, True
    )


def _first_failing(value: Any) -> int | None:
    numbers = values.flat(value)
    return blame.first_of(numbers, np.flatnonzero(_failing(numbers)))


def _call(run: ReversePass | None) -> Stack:
    return () if run is None else unboxed(frames.thaw(run.snapshot))


def bad_loss(run: ReversePass, seed: Any) -> Finding | None:
    """The value that is being differentiated holds NaN or inf."""
    element = blame.bad_output(run, seed, _failing)
    if element is None:
        return None
    stages = blame.follow_value(run.end, element)
    output = run.end.result()
    is_loss = np.size(values.find(output, element)[1]) == 1
    if not is_loss and all(each.what in (v.Written, v.Found) for each in stages):
        return None  # a vector of outputs may hold masks or missing data, and have a sound Jacobian
    view = View(run.end, run)
    value, site = values.number_at(output, element), view.site(run.end)
    arrival = v.Arrival(place="loss" if is_loss else "output", value=value, site=site)
    # Under nested `grad`, the outer function's value may be the inner one's bad gradient.
    inner = [each.run for each in stages if each.run is not None]
    if inner and (stages[0].node.derived or not inner[0].end.bad):
        arrival.place = "inner gradient"
        return _nonfinite("backward-nonfinite", arrival, run, view, stages)
    return _nonfinite("forward-nonfinite", arrival, run, view, stages)


def bad_gradient(run: ReversePass) -> Finding | None:
    """The result of the pass holds NaN or inf."""
    root = run.node
    result = values.plain(run.gradients[root][0])
    element = _first_failing(result)
    if element is None:
        return None
    view = View(run.end, run)
    arrival = v.Arrival(
        place="gradient",
        value=values.number_at(result, element),
        site=view.site(root),
        targets=(v.Target(argument_name(root, result, element), "gradient"),),
    )
    return _nonfinite("backward-nonfinite", arrival, run, view, blame.follow_result(run, element))


def _nonfinite(
    kind: Kind, arrival: v.Arrival, run: ReversePass | None, view: View, stages: list[Stage]
) -> Finding:
    stage_of = events_of(view, stages)
    events, birth = list(stage_of), stages[0]
    remarks: list[Remark] = []
    if birth.what is v.Seeded:
        events[0].site = Site(_call(run))
    elif birth.what in (v.Entered, v.Found):
        if (made := _made_by_numpy(birth)) is not None:
            events.insert(0, made)
        elif numpy_births.births:
            last = numpy_births.births[-1]
            remarks.append(
                NumpyWarned(last.snapshot.origin() if last.snapshot else None, last.message)
            )
    culprit = rules.culprit(events, loss_is_finite=kind == "backward-nonfinite")
    assert culprit is not None  # every birth that this backend knows has a line
    line = stage_of.get(culprit, birth).node.written()
    return Finding(
        framework=FRAMEWORK,
        kind=kind,
        symptom=arrival,
        events=tuple(events),
        culprit=culprit,
        facts=frozenset(facts_of(stage_of[culprit], birth) if culprit in stage_of else ()),
        losses=tuple(nodes.losses),
        graph=view,
        # The failing node is the one whose derivative went wrong, where its line is the culprit's.
        node=view.node(next(each.node for each in stages if each.node.written() is line)),
        order=_order(stages) if kind == "backward-nonfinite" else None,
        call=_call(run),
        remarks=tuple(remarks),
    )


def _order(stages: list[Stage]) -> int | None:
    """Of the first derivative that had the bad value."""
    for stage in stages:
        if stage.run is not None:
            view = View(stage.run.end, stage.run)
            return failed_order(view, view.node(stage.node))
        if stage.node.derived:  # its value is a part of a derivative
            return stage.node.order
    return None


def _made_by_numpy(stage: Stage) -> v.Made | None:
    value, element = stage.node.result(), stage.element
    if stage.source is not None:
        value, element = stage.node.operands()[stage.source.argnum], stage.source.element
    birth = numpy_births.history_of(values.find(value, element)[1])
    if birth is None:
        return None
    made = birth.event(stage.number, values.flat(value).dtype.name)
    assert made.site is not None
    unboxed(made.site.stack)
    return made


class BoxHistory:
    """The `ValueHistory` of a value that autograd is tracing."""

    def __init__(self, node: Recorded, element: int) -> None:
        self._node, self._stages = node, blame.follow_value(node, element)
        self.is_deliberate = all(each.what is v.Written for each in self._stages)
        self.is_made = any(each.what in (v.Made, v.Turned) for each in self._stages)

    def line(self) -> Line:
        snapshot = self._stages[0].node.written().snapshot
        return None if snapshot is None else snapshot.origin()

    def finding(self, arrival: v.Arrival) -> Finding:
        return _nonfinite("forward-nonfinite", arrival, None, View(self._node, None), self._stages)


def unrecorded(result: Any, caller: FrameType) -> Finding | None:
    element = _first_failing(result)
    if element is None:
        return None
    call = unboxed(frames.stack_of_frame(caller))
    return Finding(
        framework=FRAMEWORK,
        kind="backward-nonfinite",
        symptom=v.Arrival(place="gradient", value=values.number_at(result, element)),
        doubt=MissingEvidence(Gap.BEGAN_BEFORE_RECORDING),
        call=call,
    )


def _at(view: View, node: Recorded) -> dict[str, Any]:
    """The fields of an event that happened at a node."""
    return {"op": node.written().name(), "site": view.site(node)}


def filtered(run: ReversePass) -> Finding:
    view = View(run.end, run)
    node, checked = view.node(run.node), g.Checked(**_at(view, run.node))
    return Finding(
        framework=FRAMEWORK,
        kind="filter",
        symptom=g.CheckFired(node_label=node.label),
        events=(checked,),
        culprit=checked,
        graph=view,
        node=node,
        order=failed_order(view, node),
        call=_call(run),
    )


def raised(run: ReversePass, error: Exception) -> Finding:
    """A derivative, or the sum of its result with other gradients, raised an exception."""
    view = View(run.end, run)
    node = view.node(run.node)
    stack = unboxed(frames.stack_of_traceback(error.__traceback__))[1:]
    error_type, message = type(error).__name__, str(error)
    culprit = g.Raised(**_at(view, run.node), error_type=error_type, message=message)
    events = [*_before_error(run, view, error), culprit]
    if (own := blamed_frame(stack)) is not None:
        events.append(replace(culprit, site=Site(stack), function=own.function))
    underflow = isinstance(error, FloatingPointError) and "underflow" in message
    return Finding(
        framework=FRAMEWORK,
        kind="backward-error",
        symptom=g.BackwardRaised(error_type=error_type, node_label=node.label),
        events=tuple(events),
        culprit=culprit,
        facts=frozenset({"underflow"} if underflow else ()),
        graph=view,
        node=node,
        order=failed_order(view, node),
        call=_call(run),
        raised=stack,
    )


def _before_error(run: ReversePass, view: View, error: Exception) -> list[Event]:
    """What was already wrong with the gradient that the failing node was given."""
    node = run.node
    given, result = values.plain(run.gradients[node][0]), node.result()
    if type(given) is np.ndarray and type(result) is np.ndarray and given.shape != result.shape:
        got, wanted = (describe(each.dtype.name, each.shape) for each in (given, result))
        users = view.users(node)[:1]
        return [g.WrongShape(**_at(view, user), gradient=got, operand=wanted) for user in users]
    size = values.norm(given)
    if isinstance(error, FloatingPointError) and run.norms and 0 < size < math.inf:
        start = run.norms[run.end][0]
        if start and not 1e-12 < size / start < 1e12:
            return [g.Drifted(**_at(view, run.end), nodes=len(run.norms), first=start, last=size)]
    return []
