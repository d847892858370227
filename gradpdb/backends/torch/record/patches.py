"""Patches that are lifted while a compiled function runs: dynamo would trace and guard on them."""

from contextlib import ExitStack
from typing import NamedTuple

from ....runtime.patching import patch
from .recording import recording


class _Patch(NamedTuple):
    """One replaced attribute."""

    owner: object
    name: str
    original: object
    replacement: object


class EagerPatches:
    """Those that are in force."""

    def __init__(self) -> None:
        self.patches: list[_Patch] = []

    def lift(self) -> None:
        for owner, name, original, replacement in self.patches:
            if vars(owner).get(name) is replacement:
                setattr(owner, name, original)

    def restore(self) -> None:
        for owner, name, original, replacement in self.patches:
            if vars(owner).get(name) is original:
                setattr(owner, name, replacement)

    def clear(self) -> None:
        self.patches.clear()


def patch_eager(undo: ExitStack, owner: object, name: str, replacement: object) -> None:
    entry = _Patch(owner, name, getattr(owner, name), replacement)
    patch(undo, owner, name, replacement)
    recording.feature(EagerPatches).patches.append(entry)
