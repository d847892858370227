"""What the side panel shows for each box and step, as plain data."""

import json
from collections import Counter
from collections.abc import Sequence
from types import FunctionType, ModuleType
from typing import Any

from ... import source
from ...explain.words import magnitude
from ...model import Culprit, Frame, Graph, Node, Site, Stack, ancestry
from ...runtime.faults import contained
from ..secrets import Cleaner, is_secret_name
from . import words
from .excerpts import Excerpts
from .iterations import loop_names
from .scene import Box
from .survey import Survey
from .values import Reader

#: Of the innermost frames, and again of the user's own beyond those.
_MOST_FRAMES = 24
_MOST_SOURCE_LINES = 20
_MOST_VALUES = 60
_MOST_CONTENTS = 10

Data = dict[str, Any]


class Details:
    """Entries refer to frames and values by their index in `shared`, where each stands once."""

    def __init__(self, graph: Graph | None, failed: Node | None, cleaner: Cleaner) -> None:
        self._graph, self._failed = graph, failed
        self._cleaner = cleaner
        self.sources = Excerpts(cleaner)
        self._reader = Reader()
        self._indexes: dict[str, int] = {}
        #: By place: the index of the excerpt, and the variables that matter there.
        self._places: dict[object, tuple[int, list[str]]] = {}
        #: The stacks of a graph share most of their values. Each is kept, and so is its id.
        self._described: dict[tuple[int, bool, bool], tuple[object, int]] = {}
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
        if not box.is_fold:
            return self.of_node(box.sample, box.tags, evidence=bool(box.roles))
        total = words.count(len(box.members), "node")
        about = f"{total} are folded here. Shown below is one of them: {box.sample.label}"
        index = self.of_node(box.sample, about)
        self.entries[index] |= {"title": box.title, "contents": _contents(box, survey)}
        return index

    def of_node(self, node: Node, about: str, *, evidence: bool = False, full: bool = True) -> int:
        """Unless it is to be `full`, the entry has neither stack nor values."""
        graph = self._graph
        assert graph is not None
        facts = [about, words.part_of(node.order)]
        if (size := graph.gradient_size(node)) is not None:
            facts.append(f"gradient norm {magnitude(size)}")
        if parent := graph.parent(node):
            where = words.place(graph.origin(parent))
            facts.append(f"made by the backward of {parent.label} {where}".strip())
        site = Site(graph.stack(node), node) if full else None
        index = self.of_site(node.label, "; ".join(filter(None, facts)), site, evidence=evidence)
        if not full:
            self.entries[index]["omitted"] = True
        return index

    def _groups(self, site: Site, evidence: bool) -> list[Any]:
        """Tables of values under their headings. Another node's say whose they are."""
        groups, graph = {}, self._graph
        if graph is not None and site.node is not None:
            groups["Gradients"] = _gradients(graph, site.node)
            groups["Saved for backward"] = graph.saved(site.node)
            if (failed := self._failed) and site.node in list(ancestry(graph, failed))[1:]:
                name = f"{failed.label} {words.place(graph.origin(failed))}".strip()
                heading = f"Values of the node that failed: {name}, {words.part_of(failed.order)}"
                groups[words.one_line(heading)] = _gradients(graph, failed) | graph.saved(failed)
        tables = [(heading, self._values(each, {}, evidence)) for heading, each in groups.items()]
        shown = [row for _, rows in tables for row in rows]
        own = [row for row in self._values(site.values, {}, evidence) if row not in shown]
        return [[heading, rows] for heading, rows in (("At this op", own), *tables) if rows]

    def _stack(self, stack: Stack) -> Data:
        """Innermost first. A run of frames that are left out is given as minus its length."""
        frames = [frame for frame in reversed(stack) if frame.owner != "framework"] or stack[-1:]
        own = [at for at, f in enumerate(frames) if f.owner == "user" and at >= _MOST_FRAMES]
        shown = {*range(_MOST_FRAMES), *own[: _MOST_FRAMES // 2], *own[-_MOST_FRAMES // 2 :]}
        rows: list[int] = []
        for at, frame in enumerate(frames):
            if at in shown:
                rows.append(self._share(self._frame(frame)))
            elif rows[-1] < 0:
                rows[-1] -= 1
            else:
                rows.append(-1)
        return {"stack": rows}

    def _frame(self, frame: Frame) -> Data:
        excerpt, used = self._place(frame)
        rows = self._values(frame.locals, frame.notes, evidence=False, first=used)
        return {
            "where": words.one_line(frame.where),
            "function": words.one_line(frame.function),
            "own": frame.owner == "user",
            "locals": self._share(rows),
            "source": excerpt,
        }

    def _place(self, frame: Frame) -> tuple[int, list[str]]:
        place = id(frame.source), frame.line, frame.span
        if place not in self._places:
            used = [*loop_names(frame), *source.names_on_line(frame, _MOST_SOURCE_LINES)]
            self._places[place] = self._share(self.sources.excerpt(frame)), used
        return self._places[place]

    def _values(
        self,
        values: dict[str, Any],
        notes: dict[str, str],
        evidence: bool,
        first: Sequence[str] = (),
    ) -> list[Any]:
        """Rows of name, value index and note. Modules, functions and such come last."""
        leading = {n: values[n] for n in first if n in values and not _is_code(values[n])}
        rest = sorted(values.items(), key=lambda pair: (_is_code(pair[1]), pair[0] not in first))
        ordered = list((leading | dict(rest)).items())
        for name, value in ordered:  # first the named secrets, which may stand under other names
            if is_secret_name(name):
                self._cleaner.value(value, secret=True)
        rows = []
        for at, (name, value) in enumerate(ordered):
            if at < _MOST_VALUES or name in first:
                described = self._value(value, is_secret_name(name), evidence)
                rows.append([words.one_line(name), described, notes.get(name, "")])
        if more := len(values) - len(rows):
            rows.append(["", self._share({"text": f"{more:,} more"}), ""])
        return rows

    def _value(self, value: object, secret: bool, evidence: bool) -> int:
        key = id(value), secret, evidence
        if key not in self._described:
            cleaned = self._cleaner.value(value, secret)
            index = self._share(self._reader.describe(cleaned, evidence=evidence))
            self._described[key] = value, index
        return self._described[key][1]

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
        [f"{times:,}", words.one_line(name), words.one_line(words.place(origin))]
        for (name, origin), times in kinds.most_common(_MOST_CONTENTS)
    ]
    if len(kinds) > _MOST_CONTENTS:
        rows.append(["", f"{len(kinds) - _MOST_CONTENTS:,} more", ""])
    return rows
