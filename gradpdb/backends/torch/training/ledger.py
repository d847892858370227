"""A short, bounded log of the loss and of each parameter's norms. It keeps no parameter alive."""

import math
from collections import deque
from collections.abc import Mapping
from typing import NamedTuple

from ....model import History, Moment

#: This many of the newest rows are kept, and at most as many older ones, evenly spaced.
_ROWS = 24
_MOST_PARAMETERS = 100_000


class Row(NamedTuple):
    """One backward call. Norms are by the id of the parameter."""

    number: int
    loss: float | None
    gradients: Mapping[int, float]
    weights: Mapping[int, float]


class Ledger:
    """The rows, and each parameter's newest gradient."""

    def __init__(self) -> None:
        self.calls = 0
        self._newest: deque[Row] = deque()
        self._older: list[Row] = []
        self._spacing = 1
        #: By the parameter's id: the number of the last call that gave it a non-zero gradient.
        self._fed: dict[int, int] = {}

    def add(
        self, loss: float | None, gradients: Mapping[int, float], weights: Mapping[int, float]
    ) -> None:
        self.calls += 1
        self._newest.append(tuple.__new__(Row, (self.calls, loss, gradients, weights)))
        if len(self._newest) > _ROWS and (old := self._newest.popleft()):
            if len(self._fed) > _MOST_PARAMETERS:
                self._fed.clear()
            if (old.number - 1) % self._spacing == 0:
                self._older.append(old)
                self._fed.update((key, old.number) for key, norm in old.gradients.items() if norm)
            if len(self._older) > _ROWS:
                self._older, self._spacing = self._older[::2], 2 * self._spacing

    def last_reached(self, identity: int) -> Row | None:
        """Of the newest rows, the last in which a parameter had a gradient, even one of zero."""
        return next((row for row in reversed(self._newest) if identity in row.gradients), None)

    def was_fed(self, identity: int) -> bool:
        return identity in self._fed or any(row.gradients.get(identity) for row in self._newest)

    def last(self) -> Row | None:
        return self._newest[-1] if self._newest else None

    def history(self, modules: dict[int, str]) -> History:
        """`modules` has that of each parameter, by id. Any other parameter is left out."""
        rows = [*self._older, *self._newest]
        moments = (
            Moment(
                row.number,
                row.loss,
                _by_module(row.weights, modules),
                _by_module(row.gradients, modules),
            )
            for row in rows
        )
        return tuple(each for each in moments if each.gradients or each.loss is not None)


def _by_module(norms: Mapping[int, float], modules: dict[int, str]) -> dict[str, float]:
    found: dict[str, float] = {}
    for key, name in modules.items():
        if key in norms:
            # `hypot` would hide a NaN behind an inf.
            joined = found.get(name, 0.0), norms[key]
            found[name] = math.nan if any(map(math.isnan, joined)) else math.hypot(*joined)
    return found
