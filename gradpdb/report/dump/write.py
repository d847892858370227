"""Gather what the prompt needs of a failure, the culprit's share first."""

import json
import math
import os
from collections import deque
from collections.abc import Sequence
from types import CodeType
from typing import Any

import numpy as np

from ...model import Failure, Frame, Graph, Moment, Node, Site, Stack, ancestry, blamed_frame
from ...runtime import session
from ...runtime.files import atomic
from ..secrets import Cleaner, is_secret_name
from . import container
from .arrays import Arrays
from .encode import DEEPEST, Encoder, absent

MOST_NODES = 200
_MOST_NEIGHBOURS = 64
_MOST_FRAMES = 500
_MOST_VARIABLES = 1000
_MOST_ITEMS = 400_000
#: Of a file that is larger, or once the sources together are, only the lines near frames are kept.
_MOST_SOURCE_CHARS = 2**20
_ALL_SOURCE_CHARS = 8 * 2**20
_NEAR = 15
#: IPython keeps every earlier cell and result in these.
_HISTORY = ("In", "Out", "exit", "quit", "get_ipython")


def save(failure: Failure, path: str | os.PathLike[str]) -> None:
    """Write the dump whole or not at all. A full disk raises `OSError`."""
    with session.paused(), np.errstate(all="ignore"):
        content = _content(failure)
    with atomic(path) as file:
        file.write(content)


def _content(failure: Failure) -> bytes:
    cleaner = Cleaner()
    for share in (1, 1 / 8, 1 / 64, 0):
        for _ in range(2):  # the second time, it knows the secrets that it met late
            known = len(cleaner.known)
            writer = _Writer(failure, cleaner, share)
            document = writer.document()
            if len(cleaner.known) == known:
                break
        document["arrays"], tensors = writer.arrays.settle(container.MOST_ARRAY_BYTES)
        content = container.pack(document, tensors)
        if container.header_size(content) <= container.MOST_HEADER_BYTES:
            return content
    raise container.DumpError("the diagnosis alone is larger than a dump may be")


class _Table:
    """A list without repeats. Stacks share most of their frames, and frames their values."""

    def __init__(self) -> None:
        self.rows: list[Any] = []
        self._numbers: dict[str, int] = {}

    def add(self, row: Any) -> int:
        number = self._numbers.setdefault(json.dumps(row), len(self.rows))
        if number == len(self.rows):
            self.rows.append(row)
        return number


class _Writer:
    """Builds one dump's document."""

    def __init__(self, failure: Failure, cleaner: Cleaner, share: float) -> None:
        self.arrays = Arrays()
        self._failure, self._cleaner, self._share = failure, cleaner, share
        self._encoder = Encoder(cleaner, self.arrays, int(_MOST_ITEMS * share))
        self._values, self._namespaces, self._frames = _Table(), _Table(), _Table()
        #: Each entry keeps its value alive, so that no `id` is used twice.
        self._seen: dict[tuple[int, bool, int], tuple[Any, int]] = {}
        self._sources = _Sources(cleaner, int(_ALL_SOURCE_CHARS * share))
        self._numbers: dict[int, int] = {}

    def document(self) -> dict[str, Any]:
        failure, graph, encoder = self._failure, self._failure.graph, self._encoder
        sites = list(dict.fromkeys(filter(None, (failure.culprit, *failure.sites))))
        roots = graph.roots()[:_MOST_NEIGHBOURS] if graph else []
        story = [node for node in (*(site.node for site in sites), failure.node) if node]
        nodes = _nearby(graph, story, roots, int(MOST_NODES * self._share)) if graph else []
        self._numbers = {node.id: number for number, node in enumerate(nodes)}

        # Whatever is met first gets room first.
        culprit = failure.culprit
        first = [node for node in (culprit and culprit.node, failure.node) if node]
        kept: dict[int, dict[str, Any]] = {}
        for rank, (some_sites, some_nodes) in enumerate(
            [([culprit] if culprit else [], first), (sites, story)]
        ):
            encoder.rank = 2 * rank
            for site in some_sites:
                self._namespace(site.values)
            for node in some_nodes if graph else ():
                kept[node.id] = kept.get(node.id) or self._kept(node)
            encoder.rank += 1
            for frame in filter(None, (blamed_frame(site.stack) for site in some_sites)):
                self._namespace(frame.locals)
        encoder.rank = 4
        document: dict[str, Any] = {
            "culprit": culprit and sites.index(culprit),
            "trail": [site and sites.index(site) for site in failure.sites],
            "sites": [self._site(site) for site in sites],
            "raised": self._stack(failure.raised),
            "call": self._stack(failure.call),
            "node": self._number(failure.node),
        }
        encoder.rank = 5
        document["graph"] = graph and {
            "roots": [self._number(root) for root in roots],
            "nodes": [self._node(graph, n) | (kept.get(n.id) or self._kept(n)) for n in nodes],
        }
        sources = self._sources.settle()
        frames = [self._sources.checked(frame) for frame in self._frames.rows]
        return {
            "diagnosis": self._cleaner.diagnosis(failure.diagnosis)._to_json(),
            **document,
            "frames": frames,
            "sources": sources,
            "namespaces": self._namespaces.rows,
            "values": self._values.rows,
            "history": list(map(self._moment, failure.history)) if self._share else [],
        }

    def _moment(self, moment: Moment) -> dict[str, Any]:
        row = {"number": moment.number, "loss": _json_number(moment.loss)}
        for key, norms in (("weights", moment.weights), ("gradients", moment.gradients)):
            row[key] = {self._cleaner.text(name): _json_number(x) for name, x in norms.items()}
        return row

    def _number(self, node: Node | None) -> int | None:
        return None if node is None else self._numbers.get(node.id)

    def _value(self, value: Any, name: str = "", depth: int = DEEPEST) -> int:
        key = id(value), is_secret_name(name), depth
        if key not in self._seen:
            self._seen[key] = value, self._values.add(self._encoder.encode(value, *key[1:]))
        return self._seen[key][1]

    def _namespace(self, variables: dict[str, Any], depth: int = DEEPEST) -> int:
        pairs = [(name, value) for name, value in list(variables.items()) if type(name) is str]
        most = max(int(_MOST_VARIABLES * self._share), 20)
        row = {name: self._value(value, name, depth) for name, value in pairs[:most]}
        for name, _ in pairs[most : 2 * most]:
            row[name] = self._values.add(absent("one variable too many for the dump"))
        return self._namespaces.add(row)

    def _stack(self, stack: Stack) -> list[int]:
        blamed = blamed_frame(stack)
        rows = (self._frame(frame, frame is blamed) for frame in stack[-_MOST_FRAMES:])
        return [self._frames.add(row) for row in rows]

    def _frame(self, frame: Frame, blamed: bool) -> dict[str, Any]:
        # A trainer or a test runner further out refers to everything, and is seldom looked into.
        close = blamed or frame.owner == "user"
        return {
            "file": frame.file,
            "line": frame.line,
            "function": frame.function,
            "first_line": frame.first_line,
            "owner": frame.owner,
            "span": frame.span and list(frame.span),
            "source": self._sources.add(frame),
            "locals": self._namespace(frame.locals, DEEPEST if close else 1),
            "globals": self._namespace(_globals(frame) if close else {}),
            "notes": {name: self._cleaner.text(note) for name, note in frame.notes.items()},
        }

    def _site(self, site: Site) -> dict[str, Any]:
        return {
            "stack": self._stack(site.stack),
            "node": self._number(site.node),
            "values": self._namespace(site.values),
        }

    def _kept(self, node: Node) -> dict[str, Any]:
        graph = self._failure.graph
        assert graph is not None
        grads = graph.grads(node)
        return {
            "grads": grads and [[self._value(g) for g in side[:_MOST_VARIABLES]] for side in grads],
            "saved": self._namespace(graph.saved(node)),
        }

    def _node(self, graph: Graph, node: Node) -> dict[str, Any]:
        row = {
            "name": node.name,
            "module": node.module,
            "leaf": node.leaf,
            "order": node.order,
            "iterations": list(node.iterations),
            "parent": self._number(graph.parent(node)),
            "stack": self._stack(graph.stack(node)),
            "gradient_size": _json_number(graph.gradient_size(node)),
        }
        for key, neighbours in (("inputs", graph.inputs(node)), ("outputs", graph.outputs(node))):
            numbers = [self._numbers[each.id] for each in neighbours if each.id in self._numbers]
            row |= {key: numbers, f"more_{key}": len(neighbours) - len(numbers)}
        return row


def _json_number(number: float | None) -> Any:
    """JSON has no NaN or inf, so those are written as text."""
    if number is None:
        return None
    return float(number) if math.isfinite(number) else repr(float(number))


def _nearby(graph: Graph, story: list[Node], roots: list[Node], most: int) -> list[Node]:
    """The nodes of the story and the roots, then the nearest others; each with its ancestors."""
    found: dict[int, Node] = {}
    queue: deque[Node] = deque()

    def visit(node: Node) -> None:
        for each in ancestry(graph, node):
            if each.id in found:
                return
            found[each.id] = each
            queue.append(each)

    for node in (*story, *roots):
        visit(node)
    while queue and len(found) < most:
        node = queue.popleft()
        for neighbours in (graph.inputs(node), graph.outputs(node)):
            for neighbour in neighbours[:_MOST_NEIGHBOURS]:
                if len(found) < most:
                    visit(neighbour)
    return list(found.values())


def _globals(frame: Frame) -> dict[str, Any]:
    """The public variables of the user's modules; of a library's, those that the code mentions."""
    variables = frame.globals
    if frame.code is None:
        return variables
    names = dict.fromkeys(_mentioned(frame.code))
    if frame.owner == "user":
        public = (name for name in list(variables) if type(name) is str and name[:1] != "_")
        names |= dict.fromkeys(name for name in public if name not in _HISTORY)
    return {name: variables[name] for name in names if name in variables and name[:2] != "__"}


def _mentioned(code: CodeType) -> list[str]:
    inner = [each for each in code.co_consts if isinstance(each, CodeType)]
    return [*code.co_names, *(name for each in inner for name in _mentioned(each))]


class _Sources:
    """The files' text as the frames saw it. None is read from disk."""

    def __init__(self, cleaner: Cleaner, room: int) -> None:
        self._cleaner, self._room = cleaner, room
        self._numbers: dict[int, int] = {}
        self._files: list[tuple[Sequence[str], set[int], bool]] = []
        self._cleaned: list[list[str]] = []

    def add(self, frame: Frame) -> int | None:
        lines = frame.source
        if not lines:
            return None
        if id(lines) not in self._numbers:
            self._numbers[id(lines)] = len(self._files)
            size = sum(map(len, lines))
            whole = frame.owner != "framework" and size <= min(_MOST_SOURCE_CHARS, self._room)
            self._room -= size if whole else 0
            self._files.append((lines, set(), whole))
        number = self._numbers[id(lines)]
        self._files[number][1].add(frame.line)
        return number

    def settle(self) -> list[list[Any]]:
        """For each file, runs of lines: `[number of the first, lines]`."""
        return [self._runs(*file) for file in self._files]

    def _runs(self, lines: Sequence[str], used: set[int], whole: bool) -> list[Any]:
        if whole:
            self._cleaned.append(self._cleaner.source(lines))
            return [[1, self._cleaned[-1]]]
        cleaned = [""] * len(lines)
        runs: list[Any] = []
        for line in sorted(used):
            start = max(line - 1 - _NEAR, runs[-1][0] - 1 + len(runs[-1][1]) if runs else 0)
            if window := [each[:2000] for each in lines[start : max(line + _NEAR, 0)]]:
                cleaned[start : start + len(window)] = window = self._cleaner.source(window)
                runs.append([start + 1, window])
        self._cleaned.append(cleaned)
        return runs

    def checked(self, frame: dict[str, Any]) -> dict[str, Any]:
        """Columns say nothing about a line from which a secret was taken."""
        if frame["span"] and (number := frame["source"]) is not None:
            part = slice(frame["span"][0] - 1, frame["span"][1])
            before, after = self._files[number][0][part], self._cleaned[number][part]
            if [line.rstrip() for line in before] != [line.rstrip() for line in after]:
                return frame | {"span": None}
        return frame
