"""What a graph node holds of gradpdb's: a token, and never a tensor or a frame."""

import traceback
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from torch import Tensor

from ....frames import Snapshot


class OpaqueCall:
    """A call inside which nothing is recorded: all its nodes have the stack of the call."""

    call: Snapshot | None


class Freeing(NamedTuple):
    """The backward call that freed a node."""

    call: Snapshot | None
    #: That of the last node made before it.
    serial: int


class Token(list[str]):
    """A node's creating stack. To anyone else who reads it, it is torch's usual lines of text."""

    __slots__ = ("call", "freed", "is_asked_for", "order", "region", "scale", "serial", "snapshot")

    snapshot: Snapshot | None
    #: Nodes are numbered as they are made, which also orders them among ops and writes.
    serial: int
    #: For a node that a backward pass made: that backward call.
    call: Snapshot | None
    #: As `Node.order` of the model.
    order: int
    #: Whether the program had anomaly mode on itself.
    is_asked_for: bool
    freed: Freeing | None
    #: For the product that `GradScaler.scale` made: the scale.
    scale: Tensor | None
    #: For a node of compiled code: the call that made it.
    region: OpaqueCall | None

    def _fill(self) -> None:
        if self.snapshot is not None and not list.__len__(self):
            rows = [
                (each.info.code.co_filename, each.line, each.info.code.co_name, None)
                for each in self.snapshot
            ]
            self.extend(traceback.format_list(rows[::-1]))

    def __iter__(self) -> Iterator[str]:
        self._fill()
        return list.__iter__(self)

    def __bool__(self) -> bool:
        return True

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return list, (list(self),)

    def __radd__(self, other: list[str]) -> list[str]:
        return other + list(self)


def _filling(name: str) -> Callable[..., Any]:
    """A method of `list` that first makes the text, which few ever ask for."""

    def method(self: Token, *args: Any) -> Any:
        self._fill()
        return getattr(list, name)(self, *args)

    return method


for _name in ("len", "getitem", "contains", "reversed", "repr", "eq", "ne", "add", "mul"):
    setattr(Token, f"__{_name}__", _filling(f"__{_name}__"))
for _name in ("copy", "count", "index"):
    setattr(Token, _name, _filling(_name))
