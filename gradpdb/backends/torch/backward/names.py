"""Names for leaves and modules, found among the variables of the stacks that used them."""

import itertools
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from .... import frames
from ....frames import Snapshot
from ..compat import dispatch

_MOST_ITEMS = 256


class Names:
    """Finds what the program calls a tensor or a module, and remembers it."""

    def __init__(self) -> None:
        #: By id; each entry keeps its object, so that the id stays its own.
        self._known: dict[int, tuple[Any, str]] = {}
        self._module_paths: set[str] = set()
        self._learned: set[Snapshot] = set()

    def find(self, value: Any, snapshots: list[Snapshot | None]) -> str | None:
        for snapshot in snapshots:
            if id(value) not in self._known and snapshot is not None:
                self._learn(snapshot)
        return self._known.setdefault(id(value), (value, ""))[1] or None

    def weights(self, snapshots: list[Snapshot | None]) -> dict[int, str]:
        """The names of all the trainable leaves in sight, by id and in their models' order."""
        for snapshot in filter(None, snapshots):
            self._learn(snapshot)
        with dispatch.no_torch_function():
            return {
                key: name
                for key, (value, name) in self._known.items()
                if name and isinstance(value, Tensor) and value.is_leaf and value.requires_grad
            }

    def owner(self, weight: str) -> str:
        """The path of the module that has the weight of this name; without one, that name."""
        path = weight.rpartition(".")[0]
        return path if path in self._module_paths else weight

    def _learn(self, snapshot: Snapshot) -> None:
        """Outer frames first: `model.encoder` says more than the `self` of some method."""
        if snapshot in self._learned:
            return
        self._learned.add(snapshot)
        named = [pair for each in reversed(list(snapshot)) for pair in _variables(each)]
        modules = [(name, v) for name, v in named if issubclass(type(v), nn.Module)]
        modules.sort(key=lambda pair: (pair[0] == "self", -sum(1 for _ in _members(pair[1]))))
        modules += [(type(module).__name__, module) for module in snapshot.modules()]
        for name, module in modules:
            for path, member in _members(module):
                label = path if name == "self" else f"{name}.{path}".rstrip(".")
                if label:
                    self._known.setdefault(id(member), (member, label))
                    if isinstance(member, nn.Module):
                        self._module_paths.add(label)
        for name, value in named:
            if issubclass(type(value), Tensor):
                self._known.setdefault(id(value), (value, name))


def _members(module: nn.Module) -> Iterator[tuple[str, Any]]:
    yield from nn.Module.named_modules(module)
    yield from nn.Module.named_parameters(module)


def _variables(snapshot: Snapshot) -> Iterator[tuple[str, Any]]:
    """A frame's variables, then what its lists, dicts and `self` hold."""
    if snapshot.call is None:
        return
    values = dict(zip(snapshot.names, map(frames.thawed, snapshot.values), strict=True))
    yield from values.items()
    for name, value in values.items():
        yield from members_of(name, value)


def members_of(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """The items or attributes of a variable, each with an expression for it."""
    pairs: Any = ()
    if type(value) in (list, tuple):
        pairs = ((f"{name}[{i}]", item) for i, item in enumerate(value))
    elif issubclass(type(value), dict):
        items = dict.items(value)
        pairs = ((f"{name}[{k!r}]", item) for k, item in items if type(k) in (str, int))
    elif not issubclass(type(value), (type, Tensor, type(nn))):
        attributes = frames.attributes_of(value, _MOST_ITEMS)
        pairs = ((f"{name}.{key}", item) for key, item in attributes.items())
    yield from itertools.islice(pairs, _MOST_ITEMS)
