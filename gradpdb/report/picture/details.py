"""What the side panel shows for each box and step, as plain data."""

import json
from collections import Counter
from itertools import islice
from types import FunctionType, ModuleType
from typing import Any

from ...faults import contained
from ...model import Culprit, Frame, Graph, Node, Site, Stack
from ..secrets import clean_locals, clean_text
from . import words
from .scene import Box
from .survey import Survey
from .values import Reader

_CONTEXT_LINES = 3
_LINE_CHARS = 400
_MOST_FRAMES = 24
_MOST_VALUES = 60
_MOST_CONTENTS = 10

Data = dict[str, Any]


class Details:
    """Entries refer to frames and values by their index in `shared`, where each stands once."""

    def __init__(self, graph: Graph | None) -> None:
        self._graph = graph
        self._reader = Reader()
        self._indexes: dict[str, int] = {}
        self.entries: list[Data] = []
        self.shared: list[object] = []

    def of_site(self, title: str, about: str, site: Site | None, *, evidence: bool = True) -> int:
        """Add an entry and return its index."""
        entry: Data = {"title": words.one_line(title), "about": words.printable(about)}
        self.entries.append(entry)
        if site is not None:
            with contained("reading values for the picture"):
                entry |= self._stack(site.stack)
                entry["groups"] = []
                for heading, values in self._groups(site).items():
                    if values:
                        entry["groups"].append([heading, self._values(values, {}, evidence)])
        return len(self.entries) - 1

    def of_culprit(self, culprit: Culprit) -> int:
        """For a diagnosis without its frames: the locals are text already."""
        frame = Frame(culprit.file, culprit.line, culprit.function)
        rows = [[name, self._share({"text": text}), ""] for name, text in culprit.locals.items()]
        shown = self._frame(frame) | {"locals": self._share(rows)}
        self.entries.append({"title": "Culprit", "about": "", "stack": [self._share(shown)]})
        return len(self.entries) - 1

    def of_box(self, box: Box, survey: Survey) -> int:
        node, graph = box.sample, survey.graph
        facts = [box.tags]
        if box.is_fold:
            total = words.count(len(box.members), "node")
            facts = [f"{total} are folded here. Shown below is one of them: {node.label}"]
        if (size := graph.gradient_size(node)) is not None:
            facts.append(f"gradient size {size:.3g}")
        if parent := graph.parent(node):
            where = words.place(graph.origin(parent))
            facts.append(f"made by the backward of {parent.label} {where}".strip())
        title = box.title if box.is_fold else node.label
        site = Site(graph.stack(node), node)
        index = self.of_site(title, "; ".join(filter(None, facts)), site, evidence=bool(box.roles))
        if box.is_fold:
            self.entries[index]["contents"] = _contents(box, survey)
        return index

    def _groups(self, site: Site) -> dict[str, dict[str, Any]]:
        groups = {"At this op": site.values}
        if self._graph is not None and site.node is not None:
            groups["Gradients"] = _gradients(self._graph, site.node)
            groups["Saved for backward"] = self._graph.saved(site.node)
        return groups

    def _stack(self, stack: Stack) -> Data:
        frames = [frame for frame in stack if frame.owner != "framework"]
        shown = frames[-_MOST_FRAMES:] or stack[-1:]
        return {
            "stack": [self._share(self._frame(frame)) for frame in reversed(shown)],
            "outer": max(len(frames) - _MOST_FRAMES, 0),
        }

    def _frame(self, frame: Frame) -> Data:
        return {
            "where": words.one_line(frame.where),
            "function": words.one_line(frame.function),
            "source": self._share(_excerpt(frame)),
            "locals": self._share(self._values(frame.locals, frame.notes, evidence=False)),
        }

    def _values(self, values: dict[str, Any], notes: dict[str, str], evidence: bool) -> list[Any]:
        """Rows of name, value index and note. Modules, functions and such come last."""
        ordered = sorted(values.items(), key=lambda pair: _is_code(pair[1]))
        rows = []
        for name, value in clean_locals(dict(islice(ordered, _MOST_VALUES))).items():
            described = self._reader.describe(value, evidence=evidence)
            rows.append([words.one_line(name), self._share(described), notes.get(name, "")])
        if len(values) > _MOST_VALUES:
            rows.append(["", self._share({"text": f"{len(values) - _MOST_VALUES:,} more"}), ""])
        return rows

    def _share(self, data: object) -> int:
        index = self._indexes.setdefault(json.dumps(data), len(self.shared))
        if index == len(self.shared):
            self.shared.append(data)
        return index


def _is_code(value: object) -> bool:
    return issubclass(type(value), (type, ModuleType, FunctionType))


def _gradients(graph: Graph, node: Node) -> dict[str, Any]:
    grads = graph.grads(node)
    sides = {"grad_out": grads.grad_out, "grad_in": grads.grad_in} if grads else {}
    return {f"{name}[{at}]": each for name, side in sides.items() for at, each in enumerate(side)}


def _contents(box: Box, survey: Survey) -> list[list[str]]:
    kinds = Counter((survey.nodes[key].name, survey.origin[key]) for key in box.members)
    rows = [
        [f"{times:,} ×", words.one_line(name), words.one_line(words.place(origin))]
        for (name, origin), times in kinds.most_common(_MOST_CONTENTS)
    ]
    if len(kinds) > _MOST_CONTENTS:
        rows.append(["", f"{len(kinds) - _MOST_CONTENTS:,} more", ""])
    return rows


def _excerpt(frame: Frame) -> list[list[Any]]:
    """Rows of line number, whether it is the frame's line, and its text in three parts."""
    if not 0 < frame.line <= len(frame.source):
        return []
    first = max(frame.line - _CONTEXT_LINES, 1)
    lines = [line.rstrip() for line in frame.source[first - 1 : frame.line + _CONTEXT_LINES]]
    indent = min((len(line) - len(line.lstrip()) for line in lines if line), default=0)
    rows = []
    for number, line in enumerate(lines, first):
        cleaned = clean_text(line)
        # The columns of the running sub-expression say nothing about a line that was changed.
        start, end = _running(frame, number, line) if cleaned == line else (0, 0)
        start, end = max(start, indent), max(end, indent)
        cut = cleaned[:_LINE_CHARS] + ("..." if len(cleaned) > _LINE_CHARS else "")
        parts = (cut[indent:start], cut[start:end], cut[end:])
        texts = [words.one_line(part.replace("\t", "    ")) for part in parts]
        rows.append([number, number == frame.line, *texts])
    return rows


def _running(frame: Frame, number: int, line: str) -> tuple[int, int]:
    span = frame.span
    if span is None or not span.line <= number <= span.end_line:
        return 0, 0

    def index(column: int) -> int:
        return len(line.encode(errors="replace")[:column].decode(errors="ignore"))

    start = index(span.column) if number == span.line else len(line) - len(line.lstrip())
    return start, index(span.end_column) if number == span.end_line else len(line)
