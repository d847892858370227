"""Build a `Failure` for each way in which a backward pass can go wrong."""

import math
import traceback
from types import FrameType
from typing import Any

import numpy as np

from ... import frames, hints
from ...model import Clue, Failure, Kind, Site, Stack, Stop, describe
from ...runtime import session
from . import blame, clues, story, untraced, values
from .blame import Event
from .graph import View, unboxed
from .nodes import Pass

FRAMEWORK = "autograd"
_CARRY_ON = "If your loop cleans or skips such values itself, use --keep-going or gradpdb.ignore()."
_VANISHED = (
    "shorten the chain of steps that the gradient passes through, or let it round to zero with "
    'np.seterr(under="ignore").'
)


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


def _call(run: Pass) -> Stack:
    return unboxed(frames.thaw(run.snapshot))


def bad_loss(run: Pass, seed: Any) -> Failure | None:
    """The value that is being differentiated holds NaN or inf."""
    element = blame.bad_output(run, seed, _failing)
    if element is None:
        return None
    events = blame.follow_value(run.end, element)
    output = run.end.result()
    is_loss = np.size(values.find(output, element)[1]) == 1
    if not is_loss and all(e.what in ("literal", "data") for e in events):
        return None  # a vector of outputs may hold masks or missing data, and have a sound Jacobian
    bad = story.word(values.number_at(output, element))
    noun = "the loss" if is_loss else "the output"
    at = "" if is_loss else "".join(values.address(output, element))
    view = View(run.end, run)
    last = Stop(run.end.name(), f"the {bad} reached {noun}{at}", view.site(run.end))
    # Under nested `grad`, the outer function's value may be the inner one's bad gradient.
    inner = [event.run for event in events if event.run is not None]
    if inner and not any(each.end.bad for each in inner):
        return _nonfinite(
            "backward-nonfinite", f"an inner gradient became {bad}", run, view, events, last
        )
    return _nonfinite("forward-nonfinite", f"{noun} is {bad}", run, view, events, last)


def bad_gradient(run: Pass) -> Failure | None:
    """The result of the pass holds NaN or inf."""
    root = run.node
    result = values.plain(run.gradients[root][0])
    element = _first_failing(result)
    if element is None:
        return None
    events = blame.follow_result(run, element)
    bad = story.word(values.number_at(result, element))
    view = View(run.end, run)
    what = f"the {bad} reached the gradient of {story.argument(root, result, element)}"
    last = Stop(root.name(), what, view.site(root))
    return _nonfinite("backward-nonfinite", f"a gradient became {bad}", run, view, events, last)


def _nonfinite(
    kind: Kind, what: str, run: Pass, view: View, events: list[Event], last: Stop
) -> Failure:
    culprit = blame.culprit_of(events)
    node, call = culprit.node, _call(run)
    op = node.written().name()
    trail = [*story.stops(view, events), last]
    site = view.site(node)
    clue = clues.clue(view, events, culprit)
    remarks = [] if session.options().keep_going else [_CARRY_ON]
    match culprit.what:
        case "argument" | "data" if birth := _untraced_origin(culprit):
            site, op = Site(unboxed(frames.thaw(birth.snapshot))), birth.op
            summary = f"{what}, starting in {op}, in code that autograd does not trace"
            where = story.line_of(birth.snapshot)
            trail.insert(0, Stop(op, f"{op} at {where} made it; numpy said: {birth.message}", site))
            clue = Clue(op, result=clue.result, dtype=clue.dtype, losses=clue.losses)
        case "argument":
            summary = f"{what}: the argument of this call already held {story.word(culprit.number)}"
        case "data" | "literal":
            summary = (
                f"{what}: {story.word(culprit.number)} came in with a constant operand of {op}"
            )
        case "seed":
            summary, site = f"{what}: the gradient passed to this call was not finite", Site(call)
        case "sum":
            summary = f"{what}: a sum of finite gradients overflowed, mostly through {op}"
        case _ if culprit.run is not None or node.derived:
            summary = f"{what}, starting in the derivative of {op}"
        case _:
            summary = f"{what}, starting in {op}"
    if culprit.what in ("argument", "data") and site.node and untraced.births:
        birth = untraced.births[-1]
        where = story.line_of(birth.snapshot)
        remarks.insert(0, f"It may come from {where}, where numpy said: {birth.message}.")
    # The failing node is the one whose derivative went wrong, where its line is the culprit's.
    same_line = [each.node for each in events if each.node.written() is node.written()]
    return Failure.build(
        FRAMEWORK,
        kind,
        summary,
        culprit=site,
        op=op,
        trail=trail,
        hint=hints.advise(FRAMEWORK, kind, clue),
        remarks=remarks,
        graph=view,
        node=view.node(same_line[0]),
        call=call,
    )


def _untraced_origin(event: Event) -> untraced.Birth | None:
    value, element = event.node.result(), event.element
    if event.source is not None:
        value, element = event.node.operands()[event.source.argnum], event.source.element
    return untraced.origin_of(values.find(value, element)[1], event.number)


def unrecorded(result: Any, caller: FrameType) -> Failure | None:
    element = _first_failing(result)
    if element is None:
        return None
    summary = (
        f"a gradient became {story.word(values.number_at(result, element))}, but its forward pass "
        "began before recording did, so the line is not known"
    )
    call = unboxed(frames.stack_of_frame(caller))
    return Failure.build(FRAMEWORK, "backward-nonfinite", summary, call=call)


def filtered(run: Pass) -> Failure:
    node, view = run.node, View(run.end, run)
    site, op = view.site(node), node.written().name()
    what = f"your check returned true for the gradients of {story.title(node)}"
    return Failure.build(
        FRAMEWORK,
        "filter",
        f"your check fired on the derivative of {op}",
        culprit=site,
        op=op,
        trail=[Stop(op, what, site)],
        hint=hints.advise(FRAMEWORK, "filter", Clue(op, derivative=True)),
        graph=view,
        node=view.node(node),
        call=_call(run),
    )


def raised(run: Pass, error: Exception) -> Failure:
    """A derivative, or the sum of its result with other gradients, raised an exception."""
    node, view = run.node, View(run.end, run)
    site, op = view.site(node), node.written().name()
    stack = unboxed(frames.stack_of_traceback(error.__traceback__))[1:]
    message = (
        traceback.format_exception_only(type(error), error)[0].strip().partition("\n")[0][:200]
    )
    what = f"the derivative of {story.title(node)} raised {message}"
    trail = [*_before_error(run, view, error), Stop(op, what, site)]
    own = next((frame for frame in reversed(stack) if frame.owner != "framework"), None)
    if own is not None:
        trail.append(Stop(op, f"it was raised at {own.where} in {own.function}", Site(stack)))
    hint = hints.advise(FRAMEWORK, "backward-error", Clue(op, derivative=True))
    if isinstance(error, FloatingPointError) and "underflow" in message:
        hint = _VANISHED
    return Failure.build(
        FRAMEWORK,
        "backward-error",
        f"the derivative of {op} raised {message}",
        culprit=site,
        op=op,
        trail=trail,
        hint=hint,
        graph=view,
        node=view.node(node),
        call=_call(run),
        raised=stack,
    )


def _before_error(run: Pass, view: View, error: Exception) -> list[Stop]:
    """What was already wrong with the gradient that the failing node was given."""
    node = run.node
    given, result = values.plain(run.gradients[node][0]), node.result()
    users = view.users(node)
    if type(given) is np.ndarray and type(result) is np.ndarray and given.shape != result.shape:
        got, wanted = (describe(each.dtype.name, each.shape) for each in (given, result))
        what = f"gave a gradient of {got} for an operand of {wanted}"
        return [
            Stop(user.name(), f"the derivative of {story.title(user)} {what}", view.site(user))
            for user in users[:1]
        ]
    size = values.norm(given)
    if isinstance(error, FloatingPointError) and run.norms and 0 < size < math.inf:
        start = run.norms[run.end][0]
        if start and not 1e-12 < size / start < 1e12:
            what = (
                f"over {len(run.norms)} nodes, the gradient {'shrank' if size < start else 'grew'} "
                f"from {story.word(start)} at {story.place(run.end)} to {story.word(size)}"
            )
            return [Stop(run.end.name(), what, view.site(run.end))]
    return []
