"""The geometry of a chart of sizes on a log scale, whatever they are the sizes of."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

_MOST_MARKS = 7
_LEAST_TICK_GAP = 26

#: None where nothing was measured.
Sizes = Sequence[float | None]


@dataclass
class Column:
    """One point, or a run of them where there are more points than the chart has room for."""

    x: float
    points: range
    not_finite: bool
    zero: bool
    #: What the chart says when the column is pointed at.
    text: str = ""
    #: The index of the details that choosing it shows.
    entry: int | None = None


class LogChart:
    """A run of points keeps its extremes, so that a single spike shows."""

    #: The page stretches it to the room that there is.
    width = 1000

    def __init__(self, sizes: Sizes, most_columns: int, height: int) -> None:
        self.height = height
        low, high = math.log10(min(drawable(sizes))), math.log10(max(drawable(sizes)))
        step = max(math.ceil((high - low) / (height // _LEAST_TICK_GAP)), 1)
        self._bottom = math.floor(low / step) * step
        self._top = max(math.ceil(high / step) * step, self._bottom + step)
        #: The height and the label of each line of the grid.
        self.ticks = [
            (self._y(e), f"1e{e}" if e else "1") for e in range(self._bottom, self._top + 1, step)
        ]
        points = range(len(sizes))
        each = math.ceil(len(points) / most_columns)
        runs = [points[at : at + each] for at in points[::each]]
        self.column_width = self.width / len(runs)
        self.columns = []
        for number, run in enumerate(runs):
            known = [size for at in run if (size := sizes[at]) is not None]
            x = round((number + 0.5) * self.column_width, 1)
            self.columns.append(Column(x, run, not all(map(math.isfinite, known)), 0 in known))
        #: SVG path data. It has a gap wherever there is no finite size.
        self.line = self._line(sizes)
        #: The place and the label of each mark on the axis below.
        self.marks: list[tuple[float, str]] = []

    def mark(self, labels: Sequence[str]) -> None:
        """Given a label for each column, maybe empty, put a few on the axis."""
        named = [(each.x, label) for each, label in zip(self.columns, labels, strict=True) if label]
        for label, run in groupby(named, lambda pair: pair[1]):
            x = next(run)[0]
            if not self.marks or x - self.marks[-1][0] >= self.width / _MOST_MARKS:
                self.marks.append((x, label))

    def _y(self, exponent: float) -> float:
        return round(self.height * (self._top - exponent) / (self._top - self._bottom), 1)

    def _line(self, sizes: Sizes) -> str:
        def corners(column: Column) -> list[str]:
            good = drawable([sizes[at] for at in column.points])
            ends = (good[0], min(good), max(good), good[-1]) if good else ()
            return [f"{column.x},{self._y(math.log10(size))}" for size in ends]

        pieces = []
        for drawn, run in groupby(map(corners, self.columns), bool):
            if drawn:
                distinct = (corner for corner, _ in groupby(c for each in run for c in each))
                pieces.append(f"M{' '.join(distinct)}h0")
        return "".join(pieces)


def drawable(sizes: Sizes) -> list[float]:
    return [size for size in sizes if size is not None and 0 < size < math.inf]


def worst(sizes: Sizes, points: range) -> int:
    """The point that stands for a run: one that is not finite, or else the largest."""

    def badness(at: int) -> float:
        size = sizes[at]
        return -1 if size is None else math.inf if math.isnan(size) else size

    return max(points, key=badness)
