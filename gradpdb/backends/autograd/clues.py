"""What the hints need to know of a culprit."""

from dataclasses import replace
from typing import Any

import numpy as np

from ...model import Clue
from . import nodes, story, values
from .blame import Event
from .graph import View

_BIRTHS = {"data": "data", "literal": "literal", "sum": "sum"}


def clue(view: View, events: list[Event], culprit: Event) -> Clue:
    node, written = culprit.node, culprit.node.written()
    result = values.flat(written.result())
    # A derivative's node has operands of its own; advice is about those of the user's line.
    same_size = result.size == values.flat(node.result()).size
    operands = story.operands_at(replace(culprit, node=written)) if same_size else []
    observed = {
        "masked": any(story.masked_by(view, event) for event in events),
        "masked-row": events[0].what == "literal" and _is_masked_row(culprit),
        "zero-result": bool((result == 0).any()),
        "empty": story.is_empty(written),
        "one-sample": written.name() in ("std", "var") and _one_sample(written, result),
        "repeated-values": _has_repeats(written),
        "higher-order": written is not node,
        _BIRTHS.get(culprit.what, ""): culprit.what in _BIRTHS,
    }
    return Clue(
        op=written.name(),
        derivative=culprit.run is not None or written is not node,
        operands=tuple(map(_real, operands)),
        result=_real(culprit.number),
        dtype=result.dtype.name,
        losses=tuple(nodes.losses),
        facts=frozenset(fact for fact, holds in observed.items() if holds),
    )


def _real(number: Any) -> float:
    return float(abs(number) if isinstance(number, complex) else number)


def _is_masked_row(event: Event) -> bool:
    """A softmax, written out or as `logsumexp`, whose every score is -inf."""
    if event.node.name() == "logsumexp":
        return bool(values.number_at(event.node.result(), event.element) == -np.inf)
    return event.node.name() == "subtract" and story.operands_at(event) == [-np.inf, -np.inf]


def _one_sample(node: nodes.Recorded, result: np.ndarray) -> bool:
    return values.flat(node.operands()[0]).size == result.size


def _has_repeats(node: nodes.Recorded) -> bool:
    position = {"eigh": 0, "eig": 0, "svd": 1}.get(node.name())
    if position is None or not isinstance(result := node.result(), tuple):
        return False
    return bool((np.diff(np.sort(result[position], axis=-1), axis=-1) == 0).any())
