"""Put one hook on many nodes, without the handle that torch would make for each."""

from collections import deque
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import partial
from itertools import repeat
from operator import delitem, methodcaller
from typing import Any

import torch

from ....runtime.patching import patch

_REGISTER = "_register_hook"


class _Own(partial[None]):
    """A hook of gradpdb's. It is its own key in a node's table of hooks."""


class _Table(dict[Any, Any]):
    """A node's hooks. Torch's handles refer to it weakly, which a plain dict does not allow."""

    __slots__ = ("__weakref__",)


def install(undo: ExitStack) -> None:
    """Every node has this function fill its table. Where none does, hooks get their handles."""
    register = getattr(torch.autograd.Function, _REGISTER, None)
    if register is None:
        return

    def register_hook(table: Any, hook: Any) -> tuple[Any, Any]:
        if type(hook) is not _Own:
            return register(table, hook)  # type: ignore[no-any-return]
        if table is None:
            table = _Table()
        table[hook] = hook
        return table, table

    patch(undo, torch.autograd.Function, _REGISTER, staticmethod(register_hook))


class NodeHooks:
    """One function as a hook on some nodes. Like a handle, it has `remove`."""

    def __init__(self, function: Callable[..., None], nodes: Iterable[Any]) -> None:
        self._hook = _Own(function)
        self._tables = list(map(methodcaller("register_hook", self._hook), nodes))

    def remove(self) -> None:
        tables, self._tables = self._tables, []
        if tables and isinstance(tables[0], dict):
            deque(map(delitem, tables, repeat(self._hook)), maxlen=0)
        else:
            for handle in tables:
                handle.remove()
