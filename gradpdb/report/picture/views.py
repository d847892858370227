"""The graph's part of the page: the overview, the inside of each fold, and the plot."""

from collections import deque
from dataclasses import dataclass

from . import layout, plot
from .details import Details
from .scene import Box, Director, Scene

# Each box inside a fold costs a stack, and a share of a layout.
_MOST_DRAWN = 420
_MOST_LISTED_IN_FULL = 200
_SHORTEST_LIST, _LONGEST_LIST = 3, 40


@dataclass
class View:
    """What the graph's card can show: the whole graph, or the inside of a fold."""

    title: str
    scene: Scene
    drawing: layout.Drawing | None
    #: For each box, the index of its details.
    entries: list[int]

    def folds(self) -> list[tuple[Box, int]]:
        """Each with its entry. Those on the marked path come first, and then the largest."""
        pairs = (
            pair for pair in zip(self.scene.boxes, self.entries, strict=True) if pair[0].is_fold
        )
        return sorted(pairs, key=lambda pair: (not pair[0].on_path, -len(pair[0].members)))


class Picture:
    """Filled in piece by piece: whatever is missing, the diagnosis is still shown."""

    def __init__(self, details: Details) -> None:
        self._details = details
        self.views: list[View] = []
        self.curve: plot.Plot | None = None
        self.nodes = 0
        self.problem = "the graph is not drawn, because of an internal error"

    def draw(self, director: Director) -> None:
        self.nodes = len(director.survey.nodes)
        overview = self._add("", director.overview(), director)
        self._plot(director, overview)
        waiting, room, undrawn = deque(overview.folds()), _MOST_DRAWN, []
        while waiting:
            box, entry = waiting.popleft()
            if 1 < len((inside := director.inside(box)).boxes) <= room:
                room -= len(inside.boxes)
                self._details.entries[entry]["opens"] = len(self.views)
                waiting += self._add(box.title, inside, director).folds()
            else:
                undrawn.append((box, entry))
        self._list(sorted(undrawn, key=lambda pair: not pair[0].on_path), director)

    def _add(self, title: str, scene: Scene, director: Director) -> View:
        try:
            drawing = layout.lay_out(scene)
        except layout.LayoutError as error:
            drawing, self.problem = None, str(error)
        entries = [self._details.of_box(box, director.survey) for box in scene.boxes]
        self.views.append(View(title, scene, drawing, entries))
        return self.views[-1]

    def _list(self, folds: list[tuple[Box, int]], director: Director) -> None:
        """A fold of one op, or one that there is no room to draw, opens as a list of its nodes."""
        room = _MOST_LISTED_IN_FULL
        length = min(max(room // max(len(folds), 1), _SHORTEST_LIST), _LONGEST_LIST)
        for fold, entry in folds:
            scene = director.listing(fold, length)
            nodes = [box.sample for box in scene.boxes]
            room -= len(nodes)
            names = director.iterations.names(nodes) if room >= 0 else [""] * len(nodes)
            entries = []
            for box, name in zip(scene.boxes, names, strict=True):
                box.lines.insert(0, name)
                entries.append(self._details.of_node(box.sample, name, full=room >= 0))
            self._details.entries[entry]["opens"] = len(self.views)
            self.views.append(View(fold.title, scene, None, entries))

    def _plot(self, director: Director, overview: View) -> None:
        curve = plot.plot(director.survey, director.iterations)
        if curve is None:
            return
        boxes = zip(overview.scene.boxes, overview.entries, strict=True)
        holder = {key: entry for box, entry in boxes for key in box.members}
        for column, (node, name) in zip(curve.chart.columns, curve.nodes, strict=True):
            column.entry = self._details.of_node(node, name)
            self._details.entries[column.entry]["box"] = holder[node.id]
        self.curve = curve
