"""Read and write a variable, wherever it is held."""

from contextlib import suppress
from types import CellType
from typing import Any

#: The value of a variable that has none.
UNBOUND = object()


class Attributes:
    """The attributes of a class, or the slots of an instance, which no plain dict holds."""

    __slots__ = ("owner",)

    def __init__(self, owner: object) -> None:
        self.owner = owner

    def get(self, name: str, default: object) -> object:
        if isinstance(self.owner, type):
            return vars(self.owner).get(name, default)
        try:
            return object.__getattribute__(self.owner, name)
        except AttributeError:
            return default

    def __setitem__(self, name: str, value: object) -> None:
        self._base().__setattr__(self.owner, name, value)

    def pop(self, name: str, default: object) -> None:
        with suppress(AttributeError):
            self._base().__delattr__(self.owner, name)

    def _base(self) -> Any:
        return type if isinstance(self.owner, type) else object


#: What holds a variable: its cell, or the namespace that it has a name in.
Holder = CellType | dict[Any, Any] | Attributes


def read_variable(holder: Holder, name: str) -> object:
    if isinstance(holder, dict):
        return dict.get(holder, name, UNBOUND)
    if isinstance(holder, Attributes):
        return holder.get(name, UNBOUND)
    try:
        return holder.cell_contents
    except ValueError:
        return UNBOUND


def write_variable(holder: Holder, name: str, value: object) -> None:
    if not isinstance(holder, CellType):
        if value is UNBOUND:
            holder.pop(name, None)
        else:
            holder[name] = value
    elif value is UNBOUND:
        with suppress(ValueError):
            del holder.cell_contents
    else:
        holder.cell_contents = value


def key_of(holder: Holder, name: str) -> tuple[int, str]:
    """The same for two walks that found one variable."""
    if isinstance(holder, CellType):
        return id(holder), ""
    return id(holder.owner if isinstance(holder, Attributes) else holder), name
