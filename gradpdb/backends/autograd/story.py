"""Put the events that led to a non-finite value into words."""

from typing import Any

import numpy as np

from ...frames import Snapshot
from ...model import Stop, blamed_frame, short_path
from . import elements, values
from .blame import Event
from .graph import View, leaf_name
from .nodes import Recorded

_MASKS = {"where", "maximum", "minimum", "fmax", "fmin", "clip", "nan_to_num"}
_FARTHEST_MASK = 200


def word(number: Any) -> str:
    if np.isnan(number):
        return "NaN"
    if isinstance(number, complex):
        return f"{number:.4g}"
    return repr(float(f"{number:.4g}")) if isinstance(number, float) else str(number)


def place(node: Recorded) -> str:
    return line_of(node.written().snapshot)


def line_of(snapshot: Snapshot | None) -> str:
    origin = None if snapshot is None else snapshot.origin()
    return f"{short_path(origin[0])}:{origin[1]}" if origin else "a line that was not recorded"


def title(node: Recorded) -> str:
    """`sqrt at f.py:14`, or `power in the derivative of sqrt at f.py:14`."""
    written = node.written()
    inside = f" in the derivative of {written.name()}" if written is not node else ""
    return f"{node.name()}{inside} at {place(node)}"


def argument(root: Recorded, value: Any, element: int) -> str:
    """`params['w'] at [3]`."""
    keys, at = values.address(value, element)
    names = root.constants
    if type(names) is tuple and (path := values.find(value, element)[0]) and names[path[0]]:
        return f"{names[path[0]]}{keys.partition(']')[2]}{at}"
    return f"{leaf_name(root)}{keys}{at}"


def stops(view: View, events: list[Event]) -> list[Stop]:
    trail = []
    for before, event in zip([None, *events], events, strict=False):
        if event.run is not None:
            view.include(event.run)
        sentence = _sentence(view, event, before)
        trail.append(Stop(event.node.written().name(), sentence, view.site(event.node)))
        if mask := masked_by(view, event):
            what = f"{title(mask)} kept that element out of the loss, so its gradient is 0"
            trail.insert(max(len(trail) - 1, 1), Stop(mask.name(), what, view.site(mask)))
    return trail


def _sentence(view: View, event: Event, before: Event | None) -> str:
    node, bad = event.node, word(event.number)
    source = event.source
    match event.what:
        case "made":
            return f"{title(node)} {_got(event)}, which gave {bad}"
        case "literal":
            return f"{title(node)} took {bad} from {constant_name(view, event)}, written on purpose"
        case "data":
            return f"{title(node)} took {bad} from {constant_name(view, event)}: bad data"
        case "argument":
            name = argument(node, node.result(), event.element)
            return f"{name} was already {bad} when it was passed in at {place(node)}"
        case "turned":
            return f"{title(node)} {_got(event)}, which gave NaN"
        case "derivative" if before is not None:
            given = given_at(event)
            times = "" if given is None else f" from an incoming {word(given)}"
            return f"the derivative of {title(node)} met that value and gave {bad}{times}"
        case "derivative":
            given = given_at(event)
            if given == 0:
                return (
                    f"{title(node)} {_got(event)}; its derivative there is not finite, "
                    f"and times an incoming gradient of 0 it gave {bad}"
                )
            large = given is not None and abs(given) > 1e15
            times = f", from an incoming {word(given)}" if large else ""
            return f"{title(node)} {_got(event)}; its gradient there is {bad}{times}"
        case "passed":
            return f"the derivative of {title(node)} turned that {word(given_at(event))} into NaN"
        case "sum":
            assert source is not None
            others = ", ".join(dict.fromkeys(map(title, event.others[:3]))) or "other elements"
            return (
                f"{title(node)} gave a finite gradient of size {word(source.number)}; "
                f"added to that of {others}, it overflowed to {bad}"
            )
        case "seed":
            return f"the gradient that this backward pass was given already held {bad}"


def operands_at(event: Event) -> list[Any]:
    """The op's operands at the bad element, if it works element by element."""
    node = event.node
    if not node.parents or event.what in ("sum", "seed") or not elements.is_elementwise(node):
        return []
    numbers = [source.number for source in elements.aligned(node, event.element) or ()]
    return [] if None in numbers else numbers


def _got(event: Event) -> str:
    node = event.node
    result = node.result()
    at = "".join(values.address(result, event.element)) if values.flat(result).size else ""
    if numbers := operands_at(event):
        return f"got {' and '.join(map(word, numbers))}{at}"
    if event.what == "turned" and event.source:
        return f"got {word(event.source.number)}"
    if event.what == "derivative" and event.source and values.flat(result).size:
        operand = node.operands()[event.source.argnum]
        if event.source.element < values.flat(operand).size and not isinstance(result, tuple):
            number = values.number_at(operand, event.source.element)
            value = values.number_at(result, event.element)
            if number is not None and value is not None:
                inside = "".join(values.address(operand, event.source.element))
                return f"got {word(number)}{inside} and gave {word(value)}"
    return "got an empty array" if is_empty(node) else "got finite operands"


def is_empty(node: Recorded) -> bool:
    return any(values.flat(parent.result()).size == 0 for parent in node.parents)


def constant_name(view: View, event: Event) -> str:
    """The variable that holds a constant operand, where one does."""
    assert event.source is not None
    operand = event.node.operands()[event.source.argnum]
    keys, at = values.address(operand, event.source.element)
    frame = blamed_frame(view.site(event.node).stack)
    if frame and frame.code and type(operand) is np.ndarray:
        used = {name: frame.globals.get(name) for name in frame.code.co_names}
        for name, value in {**used, **frame.locals}.items():
            same = type(value) is np.ndarray and value.shape == operand.shape
            if same and value.dtype == operand.dtype and value.tobytes() == operand.tobytes():
                return f"{name}{at}"
    return f"a constant{keys}{at}"


def given_at(event: Event) -> Any:
    """The gradient that the node was given, at the bad element."""
    return _given(event, event.node, event.element)


def _given(event: Event, node: Recorded, element: int) -> Any:
    seen = event.run.gradients.get(node) if event.run else None
    given = values.flat(values.plain(seen[0])) if seen else ()
    return given[element].item() if element < len(given) else None


def _can_mask(node: Recorded) -> bool:
    if node.name() == "index":
        return values.flat(node.result()).size < values.flat(node.parents[0].result()).size
    return node.name() in _MASKS


def masked_by(view: View, event: Event) -> Recorded | None:
    """The op that kept the bad element out of the loss, if one did."""
    if event.what != "derivative" or given_at(event) != 0 or isinstance(event.node.result(), tuple):
        return None
    node, element = event.node, event.element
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
        if _given(event, node, element) not in (0, None):
            return (
                node if node.name() == "multiply" and node.constants and not node.derived else None
            )
    return None
