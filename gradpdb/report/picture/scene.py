"""What is drawn: labelled boxes and the arrows between them, not yet placed."""

from dataclasses import dataclass, field
from heapq import nsmallest
from itertools import takewhile

from ...model import Failure, Graph, Node
from . import walks, words
from .folding import Boxes, fold, pattern, unfold
from .iterations import Iterations
from .survey import Survey

_MOST_ARROWS = 220
_WIDEST = 38


@dataclass(eq=False)
class Box:
    """One node, or several that are folded into one."""

    #: Ids of its nodes, each after its inputs.
    members: list[int]
    #: The member that stands for the rest: the one nearest to the centre of the picture.
    sample: Node
    title: str
    #: The smaller lines under the title.
    lines: list[str]
    roles: list[str]
    on_path: bool

    @property
    def is_fold(self) -> bool:
        return len(self.members) > 1

    @property
    def tags(self) -> str:
        return words.clip(", ".join(self.roles), _WIDEST)


@dataclass(frozen=True)
class Arrow:
    """Between two boxes, by their indexes, in the direction of the forward pass."""

    source: int
    target: int
    on_path: bool
    #: The source's backward made the target.
    birth: bool
    #: It closes a cycle: it leads to the next iteration of a loop.
    returns: bool


@dataclass
class Scene:
    """The boxes and arrows of one drawing."""

    boxes: list[Box] = field(default_factory=list)
    arrows: list[Arrow] = field(default_factory=list)
    #: Arrows that were too many to draw.
    left_out: int = 0
    #: For a list of a fold's nodes, which is not drawn: how many more the fold has.
    unlisted: int | None = None


class Director:
    """Makes the scene of a whole graph, and those of the insides of its folds."""

    def __init__(self, graph: Graph, node: Node | None, failure: Failure | None) -> None:
        self.survey = survey = Survey(graph, node, failure)
        self.iterations = Iterations(survey)
        self._roles = words.roles(failure)
        if node is not None and "culprit" not in self._roles.get(node.id, ()):
            self._roles.setdefault(node.id, []).insert(0, "here")
        self._on_path = {key for link in survey.path for key in link}
        self._rank = {key: rank for rank, key in enumerate(survey.order)}

    def overview(self) -> Scene:
        return self._scene(fold(self.survey), counts_repeats=True)

    def inside(self, box: Box) -> Scene:
        """A repeated body is drawn once. That of a single op is one box again: see `listing`."""
        centres = [box.sample.id, *(key for key in box.members if key in self._on_path)]
        return self._scene(unfold(self.survey, box.members, centres), counts_repeats=False)

    def listing(self, box: Box, most: int) -> Scene:
        """Some single nodes of a fold, those that matter most."""
        chosen = sorted(nsmallest(most, box.members, self._remoteness), key=self._rank.__getitem__)
        return Scene([self._box([key]) for key in chosen], unlisted=len(box.members) - len(chosen))

    def _remoteness(self, key: int) -> tuple[bool, bool, int]:
        distance = abs(self._rank[key] - self._rank[self.survey.anchors[0]])
        return key not in self._on_path, not self.survey.origin[key], distance

    def _scene(self, boxes: Boxes, counts_repeats: bool) -> Scene:
        index = {box: number for number, box in enumerate(boxes.members)}

        def between(links: set[tuple[int, int]]) -> set[tuple[int, int]]:
            ends = ((boxes.box_of.get(a), boxes.box_of.get(b)) for a, b in links)
            return {(a, b) for a, b in ends if a is not None and b is not None and a != b}

        path, births = between(self.survey.path), between(set(self.survey.births))
        flows = {(source, box) for box, sources in boxes.inputs.items() for source in sources}
        loop_of = {b: loop[0] for loop in walks.cycles(boxes.inputs, boxes.outputs) for b in loop}

        def returns(a: int, b: int) -> bool:
            return loop_of.get(a, a) == loop_of.get(b, b) and index[a] > index[b]

        arrows = [
            Arrow(index[a], index[b], (a, b) in path, (a, b) not in flows, returns(a, b))
            for a, b in sorted(flows | births, key=lambda link: (index[link[1]], index[link[0]]))
        ]
        left_out = max(len(arrows) - _MOST_ARROWS, 0)
        if left_out:
            arrows.sort(key=lambda a: (not (a.on_path or a.birth), abs(a.target - a.source)))
        drawn = [self._box(members, counts_repeats) for members in boxes.members.values()]
        return Scene(drawn, arrows[:_MOST_ARROWS], left_out)

    def _box(self, members: list[int], counts_repeats: bool = False) -> Box:
        survey = self.survey
        sample = survey.nodes[min(members, key=self._remoteness)]
        if len(members) > 1:
            title, lines = _fold_label(survey, members, self.iterations if counts_repeats else None)
        elif sample.leaf:
            title, lines = sample.leaf, ["leaf"]
        else:
            title, lines = sample.name, [words.place(survey.origin[sample.id]), sample.module or ""]
        return Box(
            members,
            sample,
            words.clip(title, _WIDEST),
            [words.clip(line, _WIDEST) for line in (*lines, words.part_of(sample.order)) if line],
            self._roles.get(sample.id, []),
            not self._on_path.isdisjoint(members),
        )


class NoGraphError(ValueError):
    """There is no node to draw."""


def direct(graph: Graph | None, node: Node | None, failure: Failure | None) -> Director:
    director = None if graph is None else Director(graph, node, failure)
    if director is None or not director.survey.nodes:
        raise NoGraphError("there is no graph to draw")
    return director


def _fold_label(
    survey: Survey, members: list[int], iterations: Iterations | None
) -> tuple[str, list[str]]:
    nodes = [survey.nodes[key] for key in members]
    ops = [node for node in nodes if not node.leaf]
    total = words.count(len(nodes), "node")
    if not ops:
        name = _shared_path({node.leaf or "" for node in nodes})
        return name or "leaves", [f"{len(nodes):,} leaves"]
    kinds = {(n.name, survey.origin[n.id], pattern(n.module or "")) for n in ops}
    where = _shared_lines({origin for _, origin, _ in kinds if origin})
    module = _shared_path({node.module or "" for node in ops})
    if module and len(kinds) > 1:
        return module, [total, where]
    repeats = iterations.count(ops) if iterations else 1
    if len(kinds) == 1:
        return ops[0].name + f" ×{repeats:,}" * (repeats > 1), [
            total * (repeats < len(nodes)),
            where,
            module,
        ]
    if repeats > 1:
        body = words.count(max(round(len(ops) / repeats), 1), "op")
        return f"{body} ×{repeats:,}", [total, where]
    return total, [where]


def _shared_lines(origins: set[tuple[str, int]]) -> str:
    files = {file for file, _ in origins}
    if len(files) != 1:
        return words.count(len(files), "file") if files else ""
    first, last = min(line for _, line in origins), max(line for _, line in origins)
    return words.place((files.pop(), first)) + (f"–{last}" if last > first else "")


def _shared_path(paths: set[str]) -> str:
    """`h.0.attn` and `h.4.mlp` share `h.0–4`."""

    def shared(parts: set[str]) -> str:
        if len(parts) == 1:
            return parts.pop()
        if all(part.isdecimal() and len(part) < 10 for part in parts):
            numbers = sorted(map(int, parts))
            gapless = numbers[-1] - numbers[0] < len(numbers)
            return f"{numbers[0]}–{numbers[-1]}" if gapless else "*"
        return ""

    columns = zip(*(path.split(".") for path in paths), strict=False)
    return ".".join(takewhile(bool, (shared(set(column)) for column in columns)))
