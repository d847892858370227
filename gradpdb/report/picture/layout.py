"""Place a scene's boxes and route its arrows, with Graphviz's `dot` in this process.

Graphviz is given numbers only. It never sees a name, and needs no font.
"""

import math
from dataclasses import dataclass
from itertools import pairwise

from ..terminal import cell_len
from . import walks
from .scene import Arrow, Box, Scene

LINE_HEIGHT = 15
_PADDING = 12
_MARGIN = 16
# The advance of one cell of a monospace font, for the title and for the smaller lines.
_TITLE_CELL, _SMALL_CELL = 7.6, 6.7
_POINTS_PER_INCH = 72

Point = tuple[float, float]


class LayoutError(ValueError):
    """The graph cannot be drawn; the message says why."""


@dataclass(frozen=True)
class PlacedBox:
    """A box with its position and size."""

    box: Box
    x: int
    y: int
    width: int
    height: int


@dataclass(frozen=True)
class PlacedArrow:
    """An arrow with its route."""

    arrow: Arrow
    #: SVG path data.
    line: str
    head: str


@dataclass(frozen=True)
class Drawing:
    """A scene that has been laid out."""

    width: int
    height: int
    boxes: list[PlacedBox]
    arrows: list[PlacedArrow]


def lay_out(scene: Scene) -> Drawing:
    try:
        import pygraphviz
    except (ImportError, OSError) as error:
        raise LayoutError(
            f"the graph is not drawn, because pygraphviz cannot be imported ({error}). "
            "Run: pip install 'pygraphviz>=2'"
        ) from error
    sizes = [_size(box) for box in scene.boxes]
    graph = pygraphviz.AGraph(string=_source(scene, sizes))
    try:
        graph.layout("dot")
        width, height = map(float, graph.graph_attr["bb"].split(",")[2:])

        def point(text: str) -> Point:
            x, y = text.split(",")[-2:]
            return round(float(x) + _MARGIN, 1), round(height - float(y) + _MARGIN, 1)

        boxes = []
        for number, (box, (w, h)) in enumerate(zip(scene.boxes, sizes, strict=True)):
            x, y = point(graph.get_node(number).attr["pos"])
            boxes.append(PlacedBox(box, round(x - w / 2), round(y - h / 2), w, h))
        arrows = []
        for number, arrow in enumerate(scene.arrows):
            route = graph.get_edge(*_downwards(arrow), key=str(number)).attr["pos"]
            tip, *curve = map(point, route.split())
            head = _head(curve[0 if route.startswith("s") else -1], tip)
            arrows.append(PlacedArrow(arrow, _curve(curve), head))
    except (ValueError, OSError, AttributeError) as error:
        raise LayoutError(f"the graph is not drawn, because Graphviz failed ({error})") from error
    finally:
        graph.close()
    return Drawing(round(width) + 2 * _MARGIN, round(height) + 2 * _MARGIN, boxes, arrows)


def _size(box: Box) -> tuple[int, int]:
    small = [line for line in (box.tags, *box.lines) if line]
    widths = [cell_len(box.title) * _TITLE_CELL, *(cell_len(s) * _SMALL_CELL for s in small)]
    return math.ceil(max(widths)) + 2 * _PADDING, (len(small) + 1) * LINE_HEIGHT + 13


def _source(scene: Scene, sizes: list[tuple[int, int]]) -> str:
    lines = [
        # The limits bound the time spent on a tangled graph.
        "digraph { nodesep=0.3 ranksep=0.36 nslimit=40 mclimit=0.7",
        'node [shape=box fixedsize=true label=""] edge [arrowsize=0.7]',
    ]
    spine = _spine(scene)
    for number, (width, height) in enumerate(sizes):
        inches = f"width={width / _POINTS_PER_INCH:.3f} height={height / _POINTS_PER_INCH:.3f}"
        lines.append(f"{number} [{inches}]")
    for number, arrow in enumerate(scene.arrows):
        upper, lower = _downwards(arrow)
        weight = 16 if (upper, lower) in spine else 4 if arrow.on_path else 1
        looks = "dir=back" if arrow.returns else f"weight={weight}"
        lines.append(f"{upper} -> {lower} [key={number} {looks}]")
    return "\n".join([*lines, "}"])


def _spine(scene: Scene) -> set[tuple[int, int]]:
    """The longest chain through the culprit, which Graphviz is asked to keep straight."""
    above: dict[int, list[int]] = {number: [] for number in range(len(scene.boxes))}
    below: dict[int, list[int]] = {number: [] for number in above}
    for arrow in scene.arrows:
        if not arrow.returns:
            above[arrow.target].append(arrow.source)
            below[arrow.source].append(arrow.target)
    centre = next(
        (at for at, box in enumerate(scene.boxes) if "culprit" in box.roles), len(above) - 1
    )
    return set(pairwise(walks.longest(centre, above)[::-1] + walks.longest(centre, below)[1:]))


def _downwards(arrow: Arrow) -> tuple[int, int]:
    """Left to itself, Graphviz would cut a loop anywhere, and not where an iteration ends."""
    return (arrow.target, arrow.source) if arrow.returns else (arrow.source, arrow.target)


def _curve(points: list[Point]) -> str:
    start, *rest = (f"{x},{y}" for x, y in points)
    return f"M{start}C{' '.join(rest)}"


def _head(base: Point, tip: Point) -> str:
    (x, y), (tip_x, tip_y) = base, tip
    dx, dy = (tip_y - y) / 2.2, (x - tip_x) / 2.2
    return f"M{x + dx:.1f},{y + dy:.1f}L{tip_x},{tip_y}L{x - dx:.1f},{y - dy:.1f}Z"
