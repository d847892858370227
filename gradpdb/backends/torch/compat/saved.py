"""Private names for reading what a node has saved, without the program noticing."""

import operator
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any, NamedTuple

import torch

from ....runtime.faults import own_frames_hidden
from ....runtime.patching import patch
from . import messages
from .autodiff import PythonNode
from .lookup import exists

#: Whether a saved tensor can be read past its version check and its unpack hook, as from 2.10 on.
HAS_RAW_DATA = exists("_C._autograd.SavedTensor.data")
_PUSH_HOOKS = "_push_saved_tensors_default_hooks"


class _Peeked(NamedTuple):
    """What a newer torch's `SavedTensor` would show."""

    data: object
    unpack_hook: object = None


class _IsPackedError(Exception):
    """Raised in place of running an unpack hook for gradpdb."""


class _Peeking(threading.local):
    """Whether gradpdb is the one who is reading a saved tensor in this thread."""

    is_on = False


_peeking = _Peeking()


class _UnpackGuard:
    """Recording and watching both enter it, and may leave it in either order."""

    def __init__(self) -> None:
        self._lock, self._undo, self._users = threading.Lock(), ExitStack(), 0

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                _guard_unpack_hooks(self._undo)
            self._users += 1

    def __exit__(self, *details: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._undo.close()


#: Where saved tensors can only be read as the engine does, unpack hooks that are set up in this
#: block do not run for gradpdb's reads.
unpack_guard: AbstractContextManager[None] = nullcontext() if HAS_RAW_DATA else _UnpackGuard()


def install(undo: ExitStack) -> None:
    undo.enter_context(unpack_guard)


def _guard_unpack_hooks(undo: ExitStack) -> None:
    push = getattr(torch._C._autograd, _PUSH_HOOKS)

    def push_guarded(pack: Callable[..., Any], unpack: Callable[..., Any]) -> None:
        def guarded(packed: object) -> Any:
            if _peeking.is_on:
                raise _IsPackedError
            with own_frames_hidden:
                return unpack(packed)

        push(pack, guarded)

    patch(undo, torch._C._autograd, _PUSH_HOOKS, push_guarded)


def _peek(node: Any, name: str) -> Any:
    """`_raw_saved_…` for an older torch. It raises `RuntimeError` for a tensor that is freed."""
    is_python = isinstance(node, PythonNode)
    _peeking.is_on = True
    try:
        found = node.saved_tensors if is_python else getattr(node, f"_saved_{name}")
    except _IsPackedError:
        return _Peeked(True, True)
    except RuntimeError as error:
        if messages.FREED in str(error):
            raise
        return _Peeked(None)  # it has been written to
    finally:
        _peeking.is_on = False
    return list(map(_Peeked, found)) if isinstance(found, tuple) else _Peeked(found)


def _reader_of(name: str) -> Callable[[Any], Any]:
    if HAS_RAW_DATA:
        return operator.attrgetter(f"_raw_saved_{name}.data")
    return lambda node: _peek(node, name).data


#: Each gives an operand of a binary op's node; or None, or what a saved-tensor hook made of it.
saved_self, saved_other = _reader_of("self"), _reader_of("other")


class SavedValues:
    """Reads what a node saved, with no version check and without running unpack hooks."""

    _names: dict[type, tuple[list[str], list[str]]] = {}  # noqa: RUF012

    def __init__(self, node: Any) -> None:
        self.node = node
        names = self._names.get(type(node))
        if names is None:
            listed = dir(type(node))
            tensors = [n[11:] for n in listed if n.startswith("_raw_saved_")]
            others = [n[7:] for n in listed if n.startswith("_saved_") and n[7:] not in tensors]
            names = self._names[type(node)] = (tensors, others)
        self._tensor_names, self._other_names = names

    def _raw(self) -> Iterator[tuple[str, Any]]:
        for name in self._tensor_names:
            try:
                raw = (
                    getattr(self.node, f"_raw_saved_{name}")
                    if HAS_RAW_DATA
                    else _peek(self.node, name)
                )
            except RuntimeError:  # a list of tensors, already freed
                yield name, None
                continue
            if type(raw) in (tuple, list):
                yield from ((f"{name}[{i}]", each) for i, each in enumerate(raw))
            else:
                yield name, raw

    def is_packed(self) -> bool:
        """Whether checkpointing or the user's own hooks hold its tensors."""
        return any(raw is not None and raw.unpack_hook is not None for _, raw in self._raw())

    def is_freed(self) -> bool:
        for name, raw in self._raw():
            if raw is None:
                return True
            if raw.unpack_hook is None and raw.data is None and "[" not in name:
                try:
                    getattr(self.node, f"_saved_{name}")
                except RuntimeError as error:
                    if messages.FREED in str(error):
                        return True
        return False

    def tensors(self) -> dict[str, torch.Tensor | None]:
        """By name; None for one that is freed, packed away or was never needed."""
        found = {}
        for name, raw in self._raw():
            data = None if raw is None else raw.data
            found[name] = data if isinstance(data, torch.Tensor) else None
        return found

    def others(self) -> dict[str, Any]:
        return {name: getattr(self.node, f"_saved_{name}") for name in self._other_names}

    def numbers(self) -> dict[str, Any]:
        """The saved scalar operands, such as an exponent."""
        wanted = [name for name in self._other_names if name in ("other", "exponent", "self")]
        return {name: getattr(self.node, f"_saved_{name}") for name in wanted}


class SavedReader(NamedTuple):
    """A quick way to read the saved tensors of any node of one class.

    For one that a saved-tensor hook has packed, it gives what the hook made of it.
    """

    read: Callable[[Any], tuple[Any, ...]]
    #: Gives the names of what `read` gave. It needs no node, which may have been freed by then.
    named: Callable[[tuple[Any, ...]], dict[str, Any]]


def saved_reader(node: Any) -> SavedReader:
    names = SavedValues(node)._tensor_names
    if isinstance(node, PythonNode) or not HAS_RAW_DATA or _read_any(node)[::2] != tuple(names):
        return SavedReader(_read_any, lambda found: dict(zip(found[::2], found[1::2], strict=True)))
    paths = [f"_raw_saved_{name}.data" for name in names]
    padding = ["__class__"] * (2 - len(paths))  # a getter of fewer than two gives no tuple
    read = operator.attrgetter(*paths, *padding)
    return SavedReader(read, lambda found: dict(zip(names, found, strict=False)))


def _read_any(node: Any) -> tuple[Any, ...]:
    """Names and values by turns, for a node that may have saved a list."""
    pairs = ((name, raw and raw.data) for name, raw in SavedValues(node)._raw())
    return tuple(each for pair in pairs for each in pair)
