"""Turn the stages of a bad element into the events of a `Finding`."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from ...model import blamed_frame
from ...model.findings import values as v
from ...model.findings.finding import Event
from . import elements, values
from .blame import Stage
from .graph import View, leaf_name
from .nodes import Recorded

_MASKS = {"where", "maximum", "minimum", "fmax", "fmin", "clip", "nan_to_num"}
_FARTHEST_MASK = 200


def events_of(view: View, stages: list[Stage]) -> dict[Event, Stage]:
    """In order, each with the stage that it came from."""
    events: dict[Event, Stage] = {}
    for stage in stages:
        if stage.run is not None:
            view.include(stage.run)
        events[_event(view, stage)] = stage
        if mask := _masked_by(view, stage):
            events[v.Masked(op=mask.name(), site=view.site(mask))] = stage
    return events


def argument_name(root: Recorded, value: Any, element: int) -> str:
    """`params['w']`, for an element of the argument of `grad`."""
    keys = values.address(value, element)[0]
    names = root.constants
    if type(names) is tuple and (path := values.find(value, element)[0]) and names[path[0]]:
        return f"{names[path[0]]}{keys.partition(']')[2]}"
    return f"{leaf_name(root)}{keys}"


def _event(view: View, stage: Stage) -> v.BadValue:
    node, written = stage.node, stage.node.written()
    value, element = node.result(), stage.element
    if stage.what in (v.Written, v.Found, v.Summed) and stage.source is not None:
        value, element = node.operands()[stage.source.argnum], stage.source.element
    event = stage.what(
        op=written.name(),
        site=view.site(node),
        value=stage.number,
        index=values.address(value, element)[1] if element < values.flat(value).size else (),
        shape=np.shape(values.find(value, element)[1]) if element < values.flat(value).size else (),
        dtype=values.flat(value).dtype.name,
        operands=tuple(_operands_at(stage)),
        formula=None if written is node else node.name(),
        order=1 if written is node else max(node.order, 1),
    )
    match event:
        case v.Made():
            event.from_nothing = _is_empty(node)
        case v.Written() | v.Found():
            event.name = _constant_name(view, node, value)
        case v.Entered():
            event.name = argument_name(node, value, element)
        case v.Summed():
            event.operands = stage.terms
        case v.Derivative():
            event.incoming = _given(stage, node, element)
            if written is not node:
                event.higher, event.formula, event.order = node.name(), None, node.order + 1
        case v.Turned() if stage.run is not None:
            event.in_derivative = True
            event.times_zero = (
                node.name() in ("multiply", "power", "square") and 0 in event.operands
            )
        case v.Turned():
            event.masked_row = _is_masked_row(stage)
    return event


def _operands_at(stage: Stage) -> list[Any]:
    """The op's operands at the bad element, if it works element by element."""
    node = stage.node
    if not node.parents or stage.what in (v.Summed, v.Seeded) or not elements.is_elementwise(node):
        return []
    numbers = [source.number for source in elements.aligned(node, stage.element) or ()]
    return [] if None in numbers else numbers


def _is_empty(node: Recorded) -> bool:
    return any(values.flat(parent.result()).size == 0 for parent in node.parents)


def _constant_name(view: View, node: Recorded, operand: Any) -> str | None:
    """The variable that holds a constant operand, where one does."""
    frame = blamed_frame(view.site(node).stack)
    if frame and frame.code and type(operand) is np.ndarray:
        used = {name: frame.globals.get(name) for name in frame.code.co_names}
        for name, value in {**used, **frame.locals}.items():
            same = type(value) is np.ndarray and value.shape == operand.shape
            if same and value.dtype == operand.dtype and value.tobytes() == operand.tobytes():
                return name
    return None


def _given(stage: Stage, node: Recorded, element: int) -> Any:
    """The gradient that a node was given, at one element."""
    seen = stage.run.gradients.get(node) if stage.run else None
    given = values.flat(values.plain(seen[0])) if seen else ()
    return given[element].item() if element < len(given) else None


def _can_mask(node: Recorded) -> bool:
    if node.name() == "index":
        return values.flat(node.result()).size < values.flat(node.parents[0].result()).size
    return node.name() in _MASKS


def _masked_by(view: View, stage: Stage) -> Recorded | None:
    """The op that kept the bad element out of the loss, if one did."""
    node, element = stage.node, stage.element
    if stage.what is not v.Derivative or isinstance(node.result(), tuple):
        return None
    if _given(stage, node, element) != 0:
        return None
    for _ in range(_FARTHEST_MASK):
        # A derivative formula indexes and selects for its own reasons.
        users = sorted(view.users(node), key=lambda user: user.derived)
        if mask := next((user for user in users if _can_mask(user)), None):
            return None if mask.derived else mask
        if not users:
            return None
        argnum = users[0].argnums[users[0].parents.index(node)]
        node = users[0]
        if not (fed := elements.fed_by(node, argnum, element)).size:
            return None
        element = int(fed[0])
        if _given(stage, node, element) not in (0, None):
            is_mask = node.name() == "multiply" and node.constants and not node.derived
            return node if is_mask else None
    return None


def facts_of(culprit: Stage, birth: Stage) -> Iterator[str]:
    """What the hints want to know of the op on the culprit's line."""
    written = culprit.node.written()
    result = values.flat(written.result())
    if birth.what is v.Written and written.name() == "logsumexp" and _is_masked_row(culprit):
        yield "masked-row"
    if (result == 0).any():
        yield "zero-result"
    if _is_empty(written):
        yield "empty"
    if written.name() in ("std", "var") and values.flat(written.operands()[0]).size == result.size:
        yield "one-sample"
    if _has_repeats(written):
        yield "repeated-values"
    if written is not culprit.node:
        yield "higher-order"


def _is_masked_row(stage: Stage) -> bool:
    """A softmax, written out or as `logsumexp`, whose every score is -inf."""
    if stage.node.name() == "logsumexp":
        return bool(values.number_at(stage.node.result(), stage.element) == -np.inf)
    return stage.node.name() == "subtract" and _operands_at(stage) == [-np.inf, -np.inf]


def _has_repeats(node: Recorded) -> bool:
    position = {"eigh": 0, "eig": 0, "svd": 1}.get(node.name())
    if position is None or not isinstance(result := node.result(), tuple):
        return False
    return bool((np.diff(np.sort(result[position], axis=-1), axis=-1) == 0).any())
