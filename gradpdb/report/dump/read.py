"""Open a dump. All of it is checked here, so that the prompt never meets a broken part."""

import graphlib
import os
import sys
from copy import copy
from typing import Any, cast, get_args

from ...model import (
    Culprit,
    Diagnosis,
    Failure,
    Frame,
    Gradients,
    Kind,
    Level,
    Moment,
    Node,
    Owner,
    Site,
    Span,
    Stack,
    Step,
)
from . import container
from .checks import Record, count, pick, printable, typed
from .container import Damaged, DumpError
from .decode import array_of, decode
from .graph import DumpGraph, Entry

#: Numbers in the file are multiplied out in memory; these bound what a small file can ask for.
_MOST_SOURCE_LINES = 10_000_000
_MOST_STACKED_FRAMES = 1_000_000


def load(path: str | os.PathLike[str]) -> Failure:
    """Raises `DumpError` for a file that is no sound dump, and `OSError` if it cannot be read."""
    try:
        document, tensors = container.unpack(path)
        return _Reader(Record(document, "the dump"), tensors).failure()
    except Damaged as error:
        raise DumpError(f"{os.fspath(path)} is damaged: {error}") from None


class _Reader:
    """Builds frames, sites and the graph from one dump's document."""

    def __init__(self, document: Record, tensors: dict[str, Any]) -> None:
        self._document = document
        self._lines = self._stacked = 0
        sums: dict[str, int] = {}
        arrays = [array_of(each, tensors, sums) for each in document.records("arrays", "an array")]
        self._values = [decode(each, arrays) for each in document.get("values", list)]
        self._namespaces = [
            {printable(name, "a name"): each.pick(name, self._values) for name in each.content}
            for each in document.records("namespaces", "a namespace")
        ]
        self._sources = [self._source(each) for each in document.get("sources", list)]
        self._frames = [self._frame(each) for each in document.records("frames", "a frame")]
        self._nodes: list[Node] = []

    def failure(self) -> Failure:
        document = self._document
        diagnosis = _diagnosis(Record(document.get("diagnosis", dict), "the diagnosis"))
        graph = None
        if document.has("graph"):
            graph = self._graph(Record(document.content["graph"], "the graph"))
        sites = [self._site(each) for each in document.records("sites", "a site")]
        trail = [n if n is None else pick(sites, n, "a step") for n in document.get("trail", list)]
        if len(trail) != len(diagnosis.trail):
            raise Damaged("the trail and its sites differ in length")
        moments = document.records("history", "a moment") if document.has("history") else []
        return Failure(
            diagnosis,
            graph,
            document.maybe_pick("culprit", sites),
            trail,
            document.maybe_pick("node", self._nodes),
            self._stack(document, "call"),
            self._stack(document, "raised"),
            history=tuple(map(_moment, moments)),
        )

    def _source(self, runs: Any) -> list[str]:
        lines: list[str] = []
        for run in typed(runs, list, "a source"):
            if len(typed(run, list, "a run of lines")) != 2:
                raise Damaged("a run of lines is not a pair")
            gap = count(count(run[0], "a line number") - 1 - len(lines), "a line number")
            self._lines = count(self._lines + gap, "the sources' length", _MOST_SOURCE_LINES)
            lines += ["\n"] * gap
            lines += [printable(line, "a line") for line in typed(run[1], list, "a run of lines")]
        return lines

    def _frame(self, record: Record) -> Frame:
        owner = record.text("owner")
        if owner not in get_args(Owner):
            raise Damaged("a frame has an unknown owner")
        span = None
        if record.has("span"):
            if len(numbers := record.get("span", list)) != len(Span._fields):
                raise Damaged("a span is not four numbers")
            span = Span(*(count(number, "a span") for number in numbers))
        return Frame(
            record.text("file"),
            record.count("line"),
            record.text("function"),
            record.count("first_line"),
            cast(Owner, owner),
            span,
            record.maybe_pick("source", self._sources) or (),
            record.pick("locals", self._namespaces),
            record.pick("globals", self._namespaces),
            record.texts("notes"),
        )

    def _stack(self, record: Record, key: str) -> Stack:
        frames = record.picks(key, self._frames)
        self._stacked = count(self._stacked + len(frames), "the stacks' size", _MOST_STACKED_FRAMES)
        return tuple(map(copy, frames))  # in a recursion, equal frames are still different ones

    def _site(self, record: Record) -> Site:
        node = record.maybe_pick("node", self._nodes)
        return Site(self._stack(record, "stack"), node, record.pick("values", self._namespaces))

    def _graph(self, graph: Record) -> DumpGraph:
        records = graph.records("nodes", "a node")
        nodes = self._nodes = [
            _node(n, each, order)
            for n, (each, order) in enumerate(zip(records, _orders(records), strict=True))
        ]
        entries = {number: self._entry(each) for number, each in enumerate(records)}
        _sorted({n: [each.id for each in entry.inputs] for n, entry in entries.items()}, "inputs")
        for node, record in zip(nodes, records, strict=True):
            # The edge of the dump must not pass for the edge of the graph.
            for side, back in (("inputs", "outputs"), ("outputs", "inputs")):
                if more := record.count(f"more_{side}"):
                    rest = Node(len(entries), f"{more} more, not in the dump")
                    entries[rest.id] = Entry()
                    getattr(entries[rest.id], back).append(node)
                    getattr(entries[node.id], side).append(rest)
        return DumpGraph(graph.picks("roots", nodes), entries)

    def _entry(self, record: Record) -> Entry:
        grads = None
        if record.has("grads"):
            sides = [typed(side, list, "gradients") for side in record.get("grads", list)]
            if len(sides) != 2:
                raise Damaged("a node's gradients are not two lists")
            grads = Gradients(
                *(tuple(pick(self._values, n, "a gradient") for n in s) for s in sides)
            )
        size = record.content.get("gradient_size")
        return Entry(
            record.picks("inputs", self._nodes),
            record.picks("outputs", self._nodes),
            record.maybe_pick("parent", self._nodes),
            self._stack(record, "stack"),
            grads,
            None if size is None else _number(size, "a gradient's size"),
            record.pick("saved", self._namespaces),
        )


def _node(number: int, record: Record, order: int) -> Node:
    turns = record.get("iterations", list) if record.has("iterations") else []
    iterations = tuple(count(each, record.label("iterations"), sys.maxsize) for each in turns)
    names = record.text("name"), record.maybe_text("module"), record.maybe_text("leaf")
    return Node(number, *names, order, iterations)


def _orders(nodes: list[Record]) -> list[int]:
    """Early dumps have none. A node's order is then taken to be the least that it can be."""
    parents = [each.maybe_pick("parent", range(len(nodes))) for each in nodes]
    orders = [0] * len(nodes)
    for n in _sorted({n: [] if up is None else [up] for n, up in enumerate(parents)}, "parents"):
        least = 0 if (parent := parents[n]) is None else orders[parent] + 1
        orders[n] = nodes[n].count("order") if nodes[n].has("order") else least
    return orders


def _sorted(edges: dict[int, list[int]], what: str) -> list[int]:
    """Each number after those that it points to."""
    try:
        return list(graphlib.TopologicalSorter(edges).static_order())
    except graphlib.CycleError:
        raise Damaged(f"its nodes' {what} form a cycle") from None


def _number(value: Any, what: str) -> float:
    return float(value if value in ("nan", "inf", "-inf") else typed(value, float, what))


def _moment(record: Record) -> Moment:
    loss = _number(record.content["loss"], "a loss") if record.has("loss") else None
    weights, gradients = (
        {printable(name, "a module"): _number(norm, "a norm") for name, norm in norms.items()}
        for norms in (record.get("weights", dict), record.get("gradients", dict))
    )
    return Moment(count(record.get("number", int), "a call", sys.maxsize), loss, weights, gradients)


def _diagnosis(record: Record) -> Diagnosis:
    kind = record.text("kind")
    if kind not in get_args(Kind):
        raise Damaged(f"the diagnosis has the unknown kind {kind[:40]!r}")
    return Diagnosis(
        record.text("framework"),
        cast(Kind, kind),
        record.text("summary"),
        _culprit(Record(record.content["culprit"], "the culprit"))
        if record.has("culprit")
        else None,
        [
            Step(*_place(each), each.text("op"), each.text("what"))
            for each in record.records("trail", "a step")
        ],
        [Level(each.text("node"), *_place(each)) for each in record.records("levels", "a level")],
        record.maybe_text("hint"),
        [printable(each, "a remark") for each in record.get("remarks", list)],
        samples=[typed(each, int, "a sample") for each in record.get("samples", list)]
        if record.has("samples")
        else None,
        order=record.maybe_count("order"),
        parameters=[printable(each, "a parameter") for each in record.get("parameters", list)]
        if record.has("parameters")
        else None,
    )


def _place(record: Record) -> tuple[str | None, int | None, str | None]:
    return record.maybe_text("file"), record.maybe_count("line"), record.maybe_text("function")


def _culprit(record: Record) -> Culprit:
    position = None
    if record.has("position"):
        position = [typed(each, int, "a position") for each in record.get("position", list)]
    return Culprit(
        record.text("file"),
        record.count("line"),
        record.text("function"),
        record.text("op"),
        record.texts("locals"),
        position,
        record.maybe_text("module"),
    )
