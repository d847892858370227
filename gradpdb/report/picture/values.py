"""Values as plain data for the page, each bad array with a map of its NaN and inf."""

import math
import re
from typing import Any

import numpy as np

from ...explain.words import elements
from ...model import Value, brief, is_array, summarize
from . import words

_MAP_ROWS, _MAP_COLUMNS = 24, 64
_LISTED_ELEMENTS = 6
# In elements. The locals of a hundred frames may hold a whole data set.
_READING_BUDGET = 100_000_000


class Reader:
    """Describes values, and reads each array once."""

    def __init__(self) -> None:
        self._left = _READING_BUDGET
        self._known: dict[int, tuple[object, dict[str, Any]]] = {}

    def describe(self, value: object, *, evidence: bool = False) -> dict[str, Any]:
        """Evidence is read whatever its size; other arrays only while the budget lasts."""
        label = words.one_line(brief(value))
        if not is_array(value):
            return {"text": label, "alarm": label in ("nan", "inf", "-inf")}
        if id(value) not in self._known:
            size = math.prod(map(int, re.findall(r"\d+", label.rpartition("[")[2])))
            if not evidence:
                if size > self._left:
                    return {"text": label, "facts": "elements not read"}
                self._left -= size
            # The value is kept so that no other takes its id.
            self._known[id(value)] = value, {"text": label, **_inspect(summarize(value))}
        return self._known[id(value)][1]


def _inspect(value: Value | None) -> dict[str, Any]:
    if value is None or value.data is None:
        return {"facts": "elements cannot be read"}
    data, found = value.data, dict[str, Any]()
    if data.size <= _LISTED_ELEMENTS:
        found["facts"] = ", ".join(elements(data.ravel().tolist()))
    elif value.low is not None:
        low, high = elements((value.low, value.high))
        which = "the rest: " if value.nans or value.infs else ""
        found["facts"] = which + (f"all {low}" if value.low == value.high else f"{low} to {high}")
    is_whole = data.shape == value.shape  # of a sparse array, only the stored elements are read
    if not is_whole and found.get("facts"):
        found["facts"] = f"stored elements: {found['facts']}"
    if value.nans or value.infs:
        counts = [f"{n:,} {name}" for n, name in ((value.nans, "NaN"), (value.infs, "inf")) if n]
        found["bad"] = f"{' and '.join(counts)} of {data.size:,}"
        if data.size > 1 and is_whole:
            found["bad"] += f", first at {list(value.first_bad[0])}"
            found["map"] = bad_map(data)
    return found


def bad_map(data: np.ndarray) -> dict[str, Any]:
    """Rows of `.`, `n` (NaN), `+` and `-` (inf). A cell shows the worst of its elements."""
    shape = [length for length in data.shape if length > 1]
    grid = data.reshape(-1, shape[-1])
    rows, columns = grid.shape
    tall, wide = math.ceil(rows / _MAP_ROWS), math.ceil(columns / _MAP_COLUMNS)

    def pooled(mask: np.ndarray) -> np.ndarray:
        across = np.logical_or.reduceat(mask, np.arange(0, columns, wide), axis=1)
        return np.logical_or.reduceat(across, np.arange(0, rows, tall), axis=0)

    infinite = np.isinf(grid)
    below = infinite & np.signbit(grid.real)
    masks = [pooled(np.isnan(grid)), pooled(infinite & ~below), pooled(below)]
    cells = np.select(masks, ["n", "+", "-"], ".")
    axes = [axis for axis, length in enumerate(data.shape) if length > 1]
    caption = [f"across: axis {axes[-1]}"]
    if len(axes) > 1:
        caption.insert(0, f"down: ax{'e' if len(axes) > 2 else 'i'}s {str(axes[:-1])[1:-1]}")
    if tall * wide > 1:
        caption.append(f"a cell is {tall:,} × {wide:,} elements")
    return {"rows": ["".join(row) for row in cells], "caption": "; ".join(caption)}
