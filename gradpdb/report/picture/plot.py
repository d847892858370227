"""The size of the gradient along the longest path through the centre, on a log scale."""

import math
from dataclasses import dataclass
from itertools import groupby

from . import walks, words
from .survey import Survey

WIDTH, HEIGHT = 1000, 110
_MOST_COLUMNS = 250
_STEEP_DECADES = 4
_FEWEST_SIZES = 3


@dataclass(frozen=True)
class Column:
    """One node, or a run of them where the path has more nodes than the plot has room."""

    x: float
    #: Heights of its first, lowest, highest and last finite size; empty when it has none.
    ys: list[float]
    not_finite: bool
    zero: bool
    text: str


@dataclass(frozen=True)
class Plot:
    """The chart of gradient sizes, ready for its template."""

    columns: list[Column]
    column_width: float
    #: SVG path data. The line has a gap wherever there is no finite size.
    line: str
    ticks: list[tuple[float, str]]
    centre_x: float | None
    centre: str
    caption: str
    #: Whether the gradient explodes or vanishes.
    steep: bool


def plot(survey: Survey) -> Plot | None:
    """None where too few sizes were measured, or all are within a factor of ten."""
    centre = survey.anchors[0]
    way = walks.longest(centre, survey.outputs)[::-1] + walks.longest(centre, survey.inputs)[1:]
    points = [(key, size) for key in way if (size := survey.size(key)) is not None]
    finite = [size for _, size in points if 0 < size < math.inf]
    if len(finite) < _FEWEST_SIZES:
        return None
    low, high = math.log10(min(finite)), math.log10(max(finite))
    if high - low < 1:
        return None
    step = max(math.ceil((high - low) / 4), 1)
    bottom = math.floor(low / step) * step
    top = max(math.ceil(high / step) * step, bottom + step)

    def height(exponent: float) -> float:
        return round(HEIGHT * (top - exponent) / (top - bottom), 1)

    each = math.ceil(len(points) / _MOST_COLUMNS)
    runs = [points[at : at + each] for at in range(0, len(points), each)]
    width = WIDTH / len(runs)
    columns, centre_x = [], None
    for number, run in enumerate(runs):
        x = round((number + 0.5) * width, 1)
        sizes = [size for _, size in run]
        good = [math.log10(size) for size in sizes if 0 < size < math.inf]
        ys = [height(e) for e in (good[0], min(good), max(good), good[-1])] if good else []
        key, size = max(run, key=lambda point: math.inf if math.isnan(point[1]) else point[1])
        where = words.place(survey.origin[key])
        text = f"{size:.3g} at {survey.nodes[key].label} {where}".strip()
        columns.append(Column(x, ys, not math.isfinite(size), 0 in sizes, text))
        if any(key == centre for key, _ in run):
            centre_x = x
    ticks = [(height(e), f"1e{e}" if e else "1") for e in range(bottom, top + 1, step)]
    caption = f"From {finite[0]:.3g} to {finite[-1]:.3g} over {words.count(len(points), 'node')}"
    if bad := sum(not math.isfinite(size) for _, size in points):
        caption += f"; not finite at {bad:,}"
    if zeros := sum(size == 0 for _, size in points):
        caption += f"; zero at {zeros:,}"
    drift = math.log10(finite[-1]) - math.log10(finite[0])
    steep = max(abs(drift), (high - low) / 2) >= _STEEP_DECADES
    name = words.clip(survey.nodes[centre].label, 60)
    return Plot(columns, round(width, 2), _line(columns), ticks, centre_x, name, caption, steep)


def _line(columns: list[Column]) -> str:
    pieces = []
    for drawn, run in groupby(columns, lambda column: bool(column.ys)):
        if drawn:
            corners = (f"{column.x},{y}" for column in run for y in column.ys)
            pieces.append("M" + " ".join(corner for corner, _ in groupby(corners)) + "h0")
    return "".join(pieces)
