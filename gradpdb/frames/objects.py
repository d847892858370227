"""Hold objects of any other class: weakly, with a copy of their attributes for when they go."""

import gc
import types
from itertools import islice, repeat
from typing import Any

from ..model import Absent, brief
from .held import (
    COPIED_ITEMS,
    DEPTH,
    Held,
    hold_all,
    is_attached,
    large_in,
    register_holder,
    thawed,
    weak,
)


class _Object(Held):
    """An object of any other class: itself while it lives, then a copy of its attributes."""

    __slots__ = ("attributes", "cls", "original")

    def __init__(self, value: Any, depth: int) -> None:
        self.cls = type(value)
        self.original = weak(value)
        self.attributes = None
        found = attributes_of(value, COPIED_ITEMS + 1) if depth < DEPTH - 1 else {}
        if 0 < len(found) <= COPIED_ITEMS:
            self.attributes = dict(
                zip(found, hold_all(found.values(), repeat(None), DEPTH - 1), strict=True)
            )

    def thaw(self) -> Any:
        if (original := self.original and self.original()) is not None:
            return original
        if self.attributes is None:
            return Absent(f"{brief(self.cls)[7:-1]}, not kept")
        attributes = {name: thawed(value) for name, value in self.attributes.items()}
        if not has_finalizer(self.cls):
            try:
                copy: Any = object.__new__(self.cls)
                for name, value in attributes.items():
                    restore(copy, name, value)
                return copy
            except (TypeError, AttributeError):
                pass  # it has a native base, which attributes alone do not rebuild
        return types.SimpleNamespace(**attributes)

    def note(self) -> str | None:
        gone = self.original is not None and self.original() is None
        return "a copy of its attributes when first seen" if gone and self.attributes else None

    def large(self) -> list[Any]:
        return large_in((self.attributes or {}).values())

    @property
    def attached(self) -> bool:  # type: ignore[override]
        return any(map(is_attached, (self.attributes or {}).values()))


def has_finalizer(cls: type) -> bool:
    """A copy of such an object would run the program's code when it is dropped."""
    return any("__del__" in vars(base) for base in cls.__mro__)


def _slots(cls: type) -> dict[str, Any]:
    return {
        name: member
        for base in cls.__mro__
        if "__slots__" in vars(base)
        for name, member in vars(base).items()
        if type(member) is types.MemberDescriptorType
    }


def restore(copy: Any, name: str, value: Any) -> None:
    if member := _slots(type(copy)).get(name):
        member.__set__(copy, value)
    else:
        object.__getattribute__(copy, "__dict__")[name] = value


def attributes_of(value: Any, most: int) -> dict[str, Any]:
    """The first attributes of an object, read without properties or `__getattr__`."""
    found: dict[str, Any] = {}
    for base in type(value).__mro__:
        descriptor = vars(base).get("__dict__")
        if type(descriptor) in (types.GetSetDescriptorType, types.MemberDescriptorType):
            own = descriptor.__get__(value)  # type: ignore[union-attr]
            if issubclass(type(own), dict):  # that of a class is not
                found = dict(islice(dict.items(own), most))
            break
    else:
        for name, member in _slots(type(value)).items():
            try:
                found[name] = member.__get__(value)
            except AttributeError:
                continue
    return found


def _hold_object(value: Any, previous: Any, depth: int) -> Any:
    if type(previous) is _Object and previous.original and previous.original() is value:
        return previous
    if not gc.is_tracked(value) and not type(value).__weakrefoffset__:
        return value  # it refers to nothing: a dtype, a device, a date
    return _Object(value, depth)


def hold_weakly(value: Any, previous: Any, depth: int) -> Any:
    """For long-lived objects, whose attributes are not worth copying."""
    if type(previous) is _Object and previous.original and previous.original() is value:
        return previous
    return _Object(value, DEPTH)


def _hold_function(value: Any, previous: Any, depth: int) -> Any:
    plain = value.__closure__ is None and value.__defaults__ is None
    return value if plain else hold_weakly(value, previous, depth)


register_holder(object, _hold_object)
register_holder(types.FunctionType, _hold_function)
