"""Which iteration of a loop made a node, and how many iterations a fold holds.

Equal ops on one line prove no loop: `a * b * c` makes two, and so does a helper that is called
twice. The evidence is in the stacks, of which only a bounded sample is read.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable
from functools import cached_property
from itertools import groupby
from typing import NamedTuple

from ... import source
from ...model import Frame, Node, Stack, ancestry, brief
from .survey import Survey

#: This many nodes are read from the start of a long run of one op, and as many spread over it.
_SAMPLE = 16
_MOST_KINDS = 3

#: A loop's counter: the depth of its frame or compiled loop, and its name.
_Counter = tuple[int, str]


class _Moment(NamedTuple):
    """When a node was made."""

    #: The expression that each frame was running. Only a loop comes to the same one twice.
    place: Hashable
    #: Outermost first.
    counters: dict[_Counter, int]
    #: Those that are new in each iteration. A loop over a list may meet one number twice.
    counting: dict[_Counter, int]


class Iterations:
    """Reads each node's stack at most once."""

    def __init__(self, survey: Survey) -> None:
        self._survey = survey
        self._moments: dict[int, _Moment] = {}

    def names(self, nodes: list[Node]) -> list[str]:
        """For each node, the counters that tell it from the others: `t = 17`. Maybe empty."""
        counters = [self._moment(node).counters for node in nodes]
        varying = _varying(counters)
        if not varying:
            return [self._run(node) for node in nodes]
        return [
            ", ".join(f"{key[1]} = {each[key]}" for key in varying if key in each)
            for each in counters
        ]

    def count(self, nodes: Iterable[Node]) -> int:
        """The iterations that these nodes come from; 1 if no loop can be shown."""
        kinds: dict[Hashable, list[Node]] = {}
        for node in dict.fromkeys(map(self._written, nodes)):
            kinds.setdefault(self._kind(node), []).append(node)
        by_size = sorted({len(each): each for each in kinds.values() if len(each) > 1}.items())
        if counted := max((self._counted(each) for _, each in by_size[-_MOST_KINDS:]), default=0):
            return counted
        # One call may make several equal nodes, as an LSTM cell does. Its rarest one tells.
        origin = self._survey.graph.origin
        lines = {origin(each[0]) for each in kinds.values() if len(each) > 1} - self._lines_run_once
        rarest = sorted({len(e): e for e in kinds.values() if origin(e[0]) in lines}.items())
        runs = [self._at_one_place(each) for _, each in rarest[:_MOST_KINDS]] or [1]
        # The first or the last iteration may lie partly outside the fold.
        return min(runs) + (min(runs) > 1 and min(runs) + 1 in runs)

    def _counted(self, nodes: list[Node]) -> int:
        """By the outermost counter that varies. 0 if it skips or starts again."""
        counters = [self._moment(node).counting for node in _sample(nodes)]
        for key in _varying(counters)[:1]:
            values = [value for value, _ in groupby(e[key] for e in counters if key in e)]
            span = max(values) - min(values) + 1
            is_whole = len(counters) == len(nodes)
            has_no_gap = span == len(values) if is_whole else span <= len(nodes)
            if has_no_gap and len(set(values)) == len(values) and abs(values[1] - values[0]) == 1:
                return span
        return 0

    def _at_one_place(self, nodes: list[Node]) -> int:
        sample = nodes[: 2 * _SAMPLE]
        places = Counter(self._moment(node).place for node in sample)
        most = max(places.values())
        return most if most == 1 or len(sample) == len(nodes) else len(nodes) // len(places)

    def _run(self, node: Node) -> str:
        """For a loop that has no counter: which of the equal ops of its line this is."""
        alike = self._alike.get(self._kind(node), {})
        return (
            f"run {alike[node.id]:,} of {len(alike):,}"
            if len(alike) > 1 and node.id in alike
            else ""
        )

    @cached_property
    def _alike(self) -> dict[Hashable, dict[int, int]]:
        """The forward nodes of each kind, numbered from 1, each after its inputs."""
        found: dict[Hashable, dict[int, int]] = {}
        for key in self._survey.order:
            node = self._survey.nodes[key]
            if self._survey.origin[key] and not (node.order or node.leaf):
                alike = found.setdefault((node.name, self._survey.origin[key]), {})
                alike[key] = len(alike) + 1
        return found

    @cached_property
    def _lines_run_once(self) -> set[Hashable]:
        singles = (key for alike in self._alike.values() if len(alike) == 1 for key in alike)
        return {None, *(self._survey.origin[key] for key in singles)}

    def _kind(self, node: Node) -> Hashable:
        return node.name, self._survey.origin.get(node.id) or self._survey.graph.origin(node)

    def _written(self, node: Node) -> Node:
        """A derivative's nodes all have the stack of the `grad` call, which tells nothing."""
        *_, oldest = ancestry(self._survey.graph, node) if node.order else (node,)
        return oldest

    def _moment(self, node: Node) -> _Moment:
        node = self._written(node)
        if node.id not in self._moments:
            stack = self._survey.graph.stack(node)
            turns = {(at, "iteration"): each for at, each in enumerate(node.iterations)}
            self._moments[node.id] = _Moment(
                tuple((frame.file, frame.line, frame.span) for frame in stack),
                _integers(stack, loop_names) | turns,
                _integers(stack, source.counting_variables) | turns,
            )
        return self._moments[node.id]


def loop_names(frame: Frame) -> list[str]:
    return [*source.while_counters(frame), *source.loop_variables(frame)]


def _integers(stack: Stack, names: Callable[[Frame], list[str]]) -> dict[_Counter, int]:
    return {
        (depth, name): int(text)
        for depth, frame in enumerate(stack)
        if frame.locals
        for name in names(frame)
        if (text := brief(frame.locals.get(name), 0)).removeprefix("-").isdecimal()
    }


def _sample(nodes: list[Node]) -> list[Node]:
    if len(nodes) <= 2 * _SAMPLE:
        return nodes
    rest = len(nodes) - _SAMPLE
    return nodes[:_SAMPLE] + [
        nodes[_SAMPLE - 1 + rest * n // _SAMPLE] for n in range(1, _SAMPLE + 1)
    ]


def _varying(counters: list[dict[_Counter, int]]) -> list[_Counter]:
    values: dict[_Counter, set[int]] = {}
    for each in counters:
        for key, value in each.items():
            values.setdefault(key, set()).add(value)
    return [key for key, seen in values.items() if len(seen) > 1]
