"""Gather the nodes of a graph of any size into a few dozen boxes, in linear time.

The anchors and their close neighbours stay single. The other nodes are merged by module, then by
op and line, so that the iterations of a loop fall on one another. A loop is then a cycle, and each
cycle becomes one box. What precedes a single node is never merged with what follows it.
"""

import re
from collections.abc import Callable, Hashable, Iterable
from functools import lru_cache
from itertools import chain, islice

from . import walks
from .survey import Survey

_UNFOLDED = 28
_NEIGHBOURS = 7
_MOST_BOXES = 48
_MOST_BOXES_INSIDE = 110
_INDEX = re.compile(r"(?<![^.])\d+(?![^.])")

_Key = Callable[[int], Hashable]


@lru_cache(maxsize=4096)
def pattern(path: str) -> str:
    """`layers.3.attn` and `layers.4.attn` are both `layers.*.attn`."""
    return _INDEX.sub("*", path)


class Boxes:
    """A partition of some nodes, and the links between its parts. A box is named by a member."""

    def __init__(self, survey: Survey, members: list[int], single: set[int], key: _Key) -> None:
        self._survey = survey
        self._single = single
        self.box_of = self._grouped(members, key)
        self._link()

    def merge(self, key: _Key) -> None:
        """Join the boxes that have equal keys, except the nodes that must stay single."""
        into = self._grouped(self.members, key)
        if len(set(into.values())) < len(into):
            self.box_of = {member: into[box] for member, box in self.box_of.items()}
            self._link()

    def _grouped(self, parts: Iterable[int], key: _Key) -> dict[int, int]:
        first: dict[Hashable, int] = {}
        return {p: p if p in self._single else first.setdefault(key(p), p) for p in parts}

    def _link(self) -> None:
        self.members: dict[int, list[int]] = {}
        for member, box in self.box_of.items():
            self.members.setdefault(box, []).append(member)
        self.inputs: dict[int, dict[int, None]] = {box: {} for box in self.members}
        self.outputs: dict[int, dict[int, None]] = {box: {} for box in self.members}
        for member, box in self.box_of.items():
            for operand in self._survey.inputs[member]:
                if (source := self.box_of.get(operand, box)) != box:
                    self.inputs[box][source] = self.outputs[source][box] = None

    def merge_cycles(self, side: _Key) -> None:
        def within_side(links: walks.Links) -> walks.Links:
            free = [box for box in links if box not in self._single]
            return {
                box: [b for b in links[box] if b not in self._single and side(b) == side(box)]
                for box in free
            }

        found = walks.cycles(within_side(self.inputs), within_side(self.outputs))
        loop_of = {box: loop[0] for loop in found for box in loop}
        self.merge(lambda box: loop_of.get(box, box))

    def merge_feeders(self, side: _Key) -> None:
        """A fold takes in what serves it alone: its parameters, its slices of the data."""
        host: dict[int, int] = {}
        for box in walks.postorder(self.members, self.outputs):
            users = {host.get(user, user) for user in self.outputs[box]}
            if len(users) == 1 and box not in self._single:
                (user,) = users
                size, room = len(self.members[box]), len(self.members[user])
                serves = room > 1 and (size > 1 or not self.inputs[box])
                if serves and side(box) == side(user) and not self._is_loop(box):
                    host[box] = user
        self.merge(lambda box: host.get(box, box))

    def _is_loop(self, box: int) -> bool:
        operands = chain.from_iterable(self._survey.inputs[each] for each in self.members[box])
        return any(self.box_of.get(operand) == box for operand in operands)

    def merge_distant(self, centre: list[int], most: int, side: _Key) -> None:
        """The last resort, for a graph that repeats nothing: keep only what is near."""
        if len(self.members) > most:
            starts = [self.box_of[each] for each in centre]
            near = walks.nearest(starts, lambda box: chain(self.inputs[box], self.outputs[box]))
            kept = set(islice(near, most - 8))
            self.merge(lambda box: box if box in kept else (side(box),))


def fold(survey: Survey) -> Boxes:
    """The whole graph."""
    if len(survey.nodes) <= _UNFOLDED:
        return Boxes(survey, survey.order, set(survey.order), _itself)
    roots = survey.roots if len(survey.roots) <= 4 else set()
    single = {*survey.anchors, *roots, *_neighbours(survey)}
    stage = _stages(survey, single)
    closed = _closed_modules(survey)

    def side(box: int) -> Hashable:
        return stage[box], survey.nodes[box].order

    def likeness(box: int) -> Hashable:
        node = survey.nodes[box]
        module = node.leaf.rpartition(".")[0] if node.leaf else node.module
        return side(box), closed.get(module or "") or _op(survey, box)

    boxes = Boxes(survey, survey.order, single, likeness)
    boxes.merge_cycles(side)
    boxes.merge_feeders(side)
    if len(boxes.members) > _MOST_BOXES:
        boxes.merge(lambda box: (side(box), survey.origin[box]))
    boxes.merge_distant(survey.anchors, _MOST_BOXES, side)
    return boxes


def unfold(survey: Survey, members: list[int], centres: list[int]) -> Boxes:
    """The inside of one box, with a repeated body drawn once."""
    few = len(members) <= _UNFOLDED // 2
    boxes = Boxes(survey, members, set(), _itself if few else lambda key: _op(survey, key))
    boxes.merge_distant(centres, _MOST_BOXES_INSIDE, lambda _: None)
    return boxes


def _itself(key: int) -> int:
    return key


def _op(survey: Survey, key: int) -> Hashable:
    node = survey.nodes[key]
    return node.name, survey.origin[key], pattern(node.leaf or node.module or "")


def _neighbours(survey: Survey) -> list[int]:
    def around(key: int) -> list[int]:
        # One user of a weight is no nearer than the thousand others.
        sides = (survey.inputs[key], survey.outputs[key])
        return [each for side in sides if len(side) <= 4 for each in side]

    return list(islice(walks.nearest(survey.anchors[:1], around), _NEIGHBOURS))


def _stages(survey: Survey, single: set[int]) -> dict[int, int]:
    """For each node, the most single nodes that lie on a way from it to a root."""
    stage = dict.fromkeys(survey.order, 0)
    for user in reversed(survey.order):
        before = stage[user] + (user in single)
        for operand in survey.inputs[user]:
            if stage[operand] < before:
                stage[operand] = before
    return stage


def _closed_modules(survey: Survey) -> dict[str, str]:
    """For each module, the pattern of its outermost container that is off the way to the centre."""
    modules = {node.module for node in survey.nodes.values() if node.module}
    ways = {module: _prefixes(module) for module in modules}
    opened = set(_prefixes(survey.nodes[survey.anchors[0]].module or ""))
    # A model's outer shells are opened too: a box that held nearly all of it would say nothing.
    tops = {way[0] for way in ways.values()}
    opened |= {prefix for way in ways.values() for prefix in _above_first_index(way)}
    opened |= tops if len(tops) == 1 else set()
    closed = {
        module: next((prefix for prefix in way if prefix not in opened), None)
        for module, way in ways.items()
    }
    return {module: pattern(prefix) for module, prefix in closed.items() if prefix}


def _prefixes(path: str) -> list[str]:
    parts = path.split(".")
    return [".".join(parts[: length + 1]) for length in range(len(parts))]


def _above_first_index(way: list[str]) -> list[str]:
    return way[: next((at for at, prefix in enumerate(way) if pattern(prefix) != prefix), 0)]
