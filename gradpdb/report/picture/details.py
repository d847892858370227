"""What the side panel shows for each box and step, as plain data."""

import json
from collections import Counter
from types import FunctionType, ModuleType
from typing import Any

from ...model import Culprit, Frame, Graph, Node, Site, Stack
from ...runtime.faults import contained
from ..secrets import Cleaner, is_secret_name
from . import words
from .excerpts import Excerpts
from .scene import Box
from .survey import Survey
from .values import Reader

_MOST_FRAMES = 24
_MOST_VALUES = 60
_MOST_CONTENTS = 10

Data = dict[str, Any]


class Details:
    """Entries refer to frames and values by their index in `shared`, where each stands once."""

    def __init__(self, graph: Graph | None, cleaner: Cleaner) -> None:
        self._graph = graph
        self._cleaner = cleaner
        self.sources = Excerpts(cleaner)
        self._reader = Reader()
        self._indexes: dict[str, int] = {}
        self._excerpts: dict[object, int] = {}
        self.entries: list[Data] = []
        self.shared: list[object] = []

    def of_site(self, title: str, about: str, site: Site | None, *, evidence: bool = True) -> int:
        """Add an entry and return its index."""
        entry: Data = {"title": words.one_line(title), "about": words.printable(about)}
        self.entries.append(entry)
        if site is not None:
            with contained("reading values for the picture"):
                entry |= self._stack(site.stack)
                entry["groups"] = self._groups(site, evidence)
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

    def _groups(self, site: Site, evidence: bool) -> list[Any]:
        own = self._values(site.values, {}, evidence)
        grads, saved = [], []
        if self._graph is not None and site.node is not None:
            grads = self._values(_gradients(self._graph, site.node), {}, evidence)
            saved = self._values(self._graph.saved(site.node), {}, evidence)
        own = [row for row in own if row not in grads + saved]
        groups = {"At this op": own, "Gradients": grads, "Saved for backward": saved}
        return [[heading, rows] for heading, rows in groups.items() if rows]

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
            "locals": self._share(self._values(frame.locals, frame.notes, evidence=False)),
            "source": self._source(frame),
        }

    def _source(self, frame: Frame) -> int:
        place = id(frame.source), frame.line, frame.span
        if place not in self._excerpts:
            self._excerpts[place] = self._share(self.sources.excerpt(frame))
        return self._excerpts[place]

    def _values(self, values: dict[str, Any], notes: dict[str, str], evidence: bool) -> list[Any]:
        """Rows of name, value index and note. Modules, functions and such come last."""
        ordered = sorted(values.items(), key=lambda pair: _is_code(pair[1]))
        rows = []
        for name, value in ordered:  # first the named secrets, which may stand under other names
            if is_secret_name(name):
                self._cleaner.value(value, secret=True)
        for name, value in ordered[:_MOST_VALUES]:
            value = self._cleaner.value(value, is_secret_name(name))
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
