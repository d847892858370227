"""The loss and the norms over the last backward calls: a slow divergence, or one bad batch?"""

import math
from dataclasses import dataclass

from ...explain.words import magnitude
from ...model import History, Moment
from . import words
from .log_chart import LogChart, drawable, worst

_MOST_COLUMNS = 250
_LANE_HEIGHT = 64


@dataclass(frozen=True)
class HistoryPlot:
    """A chart for each quantity, so that a huge gradient does not flatten the loss."""

    lanes: list[tuple[str, LogChart]]
    caption: str
    axis: str


def plot_history(history: History) -> HistoryPlot | None:
    """None where there is nothing to compare the failing call with."""
    is_signed = any(each.loss is not None and each.loss < 0 for each in history)
    series = {
        "|loss|" if is_signed else "loss": [each.loss and abs(each.loss) for each in history],
        "gradient norm": [each.gradient for each in history],
        "weight norm": [each.weight for each in history],
    }
    lanes = []
    for name, sizes in series.items():
        if len(history) > 1 and drawable(sizes):
            chart = LogChart(sizes, _MOST_COLUMNS, _LANE_HEIGHT)
            for column in chart.columns:
                column.text = _reading(history[worst(sizes, column.points)])
            lanes.append((name, chart))
    if not lanes:
        return None
    _, lowest = lanes[-1]
    lowest.mark([f"{history[column.points[0]].number:,}" for column in lowest.columns])
    first, last = history[0].number, history[-1].number
    axis = "Backward calls" + ", the older ones thinned out" * (last - first >= len(history))
    return HistoryPlot(lanes, f"Backward calls {first:,} to {last:,}", axis)


def _reading(moment: Moment) -> str:
    facts = [] if moment.loss is None else [f"loss {magnitude(moment.loss)}"]
    for name, total, norms in (
        ("gradient norm", moment.gradient, moment.gradients),
        ("weight norm", moment.weight, moment.weights),
    ):
        if total is not None:
            module = list(norms)[worst(list(norms.values()), range(len(norms)))]
            how = "largest" if math.isfinite(total) else "first"
            where = f" ({how} in {words.clip(module, 40)})" if module and len(norms) > 1 else ""
            facts.append(f"{name} {magnitude(total)}{where}")
    return f"Call {moment.number:,}: {', '.join(facts)}"
