"""What a model is made of. Walking it costs as much as the check, so the answer is kept."""

import operator
import weakref
from itertools import chain
from typing import Any

from torch import Tensor, nn

from ..compat import training
from ..replay.random_state import GENERATORS
from ..replay.sorts import is_copyable

_OF_ANY_MODULE = frozenset(vars(nn.Module()))


class Layout:
    """The parameters, buffers and attributes of one model."""

    def __init__(self, root_name: str, root: nn.Module) -> None:
        #: Each module's attributes, and its table of buffers: a step may bind those anew.
        self.dicts: list[dict[str, Any]] = []
        self.parameters: list[Tensor] = []
        self.buffers: list[tuple[str, Tensor]] = []
        #: Plain attributes that can hold state: a label, the module's attributes, and the name.
        self.attributes: list[tuple[str, dict[str, Any], str]] = []
        self.ids = {id(root)}
        self._tables: list[dict[str, Any]] = []
        waiting = [(root_name, root)]
        for path, module in waiting:
            own, prefix = vars(module), f"{path}." if path else ""
            children, parameters, buffers = tables = training.module_tables(own)
            # TorchScript has tables of its own.
            self._tables += [each for each in tables if isinstance(each, dict)]
            self.dicts += [own, buffers] if buffers and type(buffers) is dict else [own]
            self.parameters += [each for _, each in self._new(parameters) if each.is_leaf]
            self.buffers += [(prefix + name, each) for name, each in self._new(buffers)]
            self.attributes += [(prefix + name, own, name) for name in _stateful(own)]
            waiting += [(prefix + name, each) for name, each in self._new(children)]
        self.devices = {each.device for each in self.parameters}
        self.copyable = [pair for pair in self.buffers if is_copyable(pair[1])]
        self._members = self._read()

    def _new(self, table: Any) -> list[tuple[str, Any]]:
        found = []
        for name, member in table.items():
            if member is not None and id(member) not in self.ids:
                self.ids.add(id(member))
                found.append((name, member))
        return found

    def _read(self) -> list[Any]:
        return list(chain.from_iterable(map(dict.values, self._tables)))

    def is_current(self) -> bool:
        now = self._read()
        return len(now) == len(self._members) and all(map(operator.is_, now, self._members))


class Layouts:
    """They keep no model alive."""

    def __init__(self) -> None:
        self._known: dict[int, tuple[Any, Layout]] = {}

    def of(self, name: str, root: nn.Module) -> Layout:
        key, known = id(root), self._known
        entry = known.get(key)
        if entry is None or not entry[1].is_current():
            reference = weakref.ref(root, lambda _: known.pop(key, None))
            entry = known[key] = (reference, Layout(name, root))
        return entry[1]

    def forget(self) -> None:
        self._known.clear()


def _stateful(attributes: dict[str, Any]) -> list[str]:
    return [
        name
        for name, value in attributes.items()
        if name not in _OF_ANY_MODULE and isinstance(value, (Tensor, list, dict, *GENERATORS))
    ]
