"""The size of the gradient along the longest path through the centre."""

import math
from dataclasses import dataclass

from ...explain.words import magnitude
from ...model import Node
from . import walks, words
from .iterations import Iterations
from .log_chart import LogChart, drawable, worst
from .survey import Survey

# Each column costs a stack, and the details that choosing it shows.
_MOST_COLUMNS = 120
_HEIGHT = 110
_STEEP_DECADES = 4
_FEWEST_SIZES = 3


@dataclass(frozen=True)
class Plot:
    """The chart of gradient sizes, ready for its template."""

    chart: LogChart
    #: For each column, the node that stands for it, and that node's iteration.
    nodes: list[tuple[Node, str]]
    centre_x: float | None
    centre: str
    caption: str
    #: Whether the gradient explodes or vanishes.
    steep: bool


def plot(survey: Survey, iterations: Iterations) -> Plot | None:
    """None where too few sizes were measured, or all are within a factor of ten."""
    centre = survey.anchors[0]
    way = walks.longest(centre, survey.outputs)[::-1] + walks.longest(centre, survey.inputs)[1:]
    measured = {key: size for key in way if (size := survey.size(key)) is not None}
    keys, sizes = list(measured), list(measured.values())
    finite = drawable(sizes)
    if len(finite) < _FEWEST_SIZES:
        return None
    decades = math.log10(max(finite)) - math.log10(min(finite))
    if decades < 1:
        return None
    chart = LogChart(sizes, _MOST_COLUMNS, _HEIGHT)
    middle = keys.index(centre) if centre in measured else -1
    chosen = [middle if middle in e.points else worst(sizes, e.points) for e in chart.columns]
    nodes = [survey.nodes[keys[at]] for at in chosen]
    names = iterations.names(nodes)
    for column, at, node, name in zip(chart.columns, chosen, nodes, names, strict=True):
        where = f"{magnitude(sizes[at])} at {node.label} {words.place(survey.origin[node.id])}"
        column.text = ": ".join(filter(None, (name, where.strip())))
    is_loop = 2 * sum(map(bool, names)) > len(names)
    chart.mark(names if is_loop else [f"node {at + 1:,}" for at in chosen])
    centre_x = next((each.x for each in chart.columns if middle in each.points), None)
    drift = math.log10(finite[-1]) - math.log10(finite[0])
    steep = max(abs(drift), decades / 2) >= _STEEP_DECADES
    label = words.clip(survey.nodes[centre].label, 60)
    return Plot(
        chart, list(zip(nodes, names, strict=True)), centre_x, label, _caption(sizes), steep
    )


def _caption(sizes: list[float]) -> str:
    finite = drawable(sizes)
    caption = f"From {magnitude(finite[0])} to {magnitude(finite[-1])}"
    caption += f" over {words.count(len(sizes), 'node')}"
    if bad := sum(not math.isfinite(size) for size in sizes):
        caption += f"; not finite at {bad:,}"
    if zeros := sizes.count(0):
        caption += f"; zero at {zeros:,}"
    return caption
