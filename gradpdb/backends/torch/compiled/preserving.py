"""Run some of the program's code once more, and leave the program as it was."""

import io
import random
import sys
import warnings
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from functools import partial
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .... import frames
from .. import forward, history, ops, private, storages
from ..calls import Unrepeatable, random_state
from ..tensors import quiet

_MOST_OBJECTS = 200_000
#: Of the objects of other people's classes, only these are entered.
_STATEFUL = (
    torch.nn.Module,
    torch.optim.Optimizer,
    torch.optim.lr_scheduler.LRScheduler,
    torch.amp.GradScaler,
)
_ATOMS = (int, float, str, bytes, bool, type(None))


class Reach:
    """What a function can get at: through its arguments, closure, globals and their attributes."""

    def __init__(self, *starts: Any) -> None:
        self.objects: list[Any] = []
        #: The globals that its code names, by module.
        self.names: list[tuple[dict[str, Any], set[str]]] = []
        seen: set[int] = set()
        queue = deque(starts)
        while queue and len(seen) < _MOST_OBJECTS:
            value = queue.popleft()
            if type(value) not in _ATOMS and id(value) not in seen:
                seen.add(id(value))
                self.objects.append(value)
                queue += self._members(value)

    def of(self, cls: Any) -> list[Any]:
        return [each for each in self.objects if issubclass(type(each), cls)]

    def _members(self, value: Any) -> list[Any]:
        cls = type(value)
        if issubclass(cls, (Tensor, ModuleType)):
            return []
        if cls is FunctionType:
            members = [*(value.__closure__ or ()), value.__defaults__]
            if frames.owner_of(value.__code__.co_filename) == "user":
                names = {name for name in _names_in(value.__code__) if not name.startswith("__")}
                self.names.append((value.__globals__, names))
                members += [value.__dict__, *map(value.__globals__.get, names)]
            return members
        if cls is MethodType:
            return [value.__self__, value.__func__]
        if cls is partial:
            return [value.func, value.args, value.keywords]
        if cls is CellType:
            return [value.cell_contents] if _is_filled(value) else []
        if issubclass(cls, type):
            own = _owner_of(value) == "user"
            return [*vars(value).values(), *value.__bases__] if own else []
        members = []
        if issubclass(cls, dict):
            members += dict.values(value)
        elif cls in (list, set, deque) or issubclass(cls, tuple):
            members += value
        if cls.__dictoffset__ and (issubclass(cls, _STATEFUL) or _owner_of(cls) != "framework"):
            members += [object.__getattribute__(value, "__dict__"), cls]
        return members


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if type(constant) is CodeType:
            yield from _names_in(constant)


def _owner_of(cls: type) -> str:
    if cls.__module__ == "__main__" or cls.__name__ in ("SimpleNamespace", "Namespace"):
        return "user"
    file = getattr(sys.modules.get(cls.__module__), "__file__", None)
    return frames.owner_of(file) if file else "framework"


def _is_filled(cell: CellType) -> bool:
    return cell != CellType()


@contextmanager
def preserved(reach: Reach) -> Iterator[None]:
    """Inside, leaves have no gradient and no hooks, and no tensor belongs to an older graph."""
    with ExitStack() as undo:
        _keep_generators(undo, reach)
        with quiet():
            _keep_objects(undo, reach)
        for log in (history.tape, history.writes, history.losses):
            undo.callback(_refill, log, list(log))
        undo.enter_context(redirect_stdout(io.StringIO()))
        undo.enter_context(redirect_stderr(io.StringIO()))
        undo.enter_context(warnings.catch_warnings(action="ignore"))
        undo.enter_context(_Journal(undo.enter_context(ExitStack())))
        yield


def set_random_state(states: list[Tensor]) -> None:
    with quiet():
        for setter, state in zip(
            (torch.set_rng_state, torch.cuda.set_rng_state), states, strict=False
        ):
            setter(state)


def _keep_generators(undo: ExitStack, reach: Reach) -> None:
    undo.callback(set_random_state, random_state())
    undo.callback(random.setstate, random.getstate())
    undo.callback(np.random.set_state, np.random.get_state())
    for each in reach.of((torch.Generator, np.random.RandomState)):
        undo.callback(each.set_state, each.get_state())
    for each in reach.of(np.random.Generator):
        undo.callback(setattr, each.bit_generator, "state", each.bit_generator.state)
    for each in reach.objects:
        if type(each) is random.Random:
            undo.callback(each.setstate, each.getstate())


def _keep_objects(undo: ExitStack, reach: Reach) -> None:
    cut: dict[int, Tensor] = {}

    def loose(value: Any) -> Any:
        if type(value) is tuple and any(loose(each) is not each for each in value):
            return tuple(map(loose, value))
        if type(value) is not Tensor or value.grad_fn is None:
            return value
        return cut.setdefault(id(value), value.detach().requires_grad_())

    for table, names in reach.names:
        old = {name: table[name] for name in names if name in table}
        undo.callback(_rebind, table, names, old)
        table.update({name: loose(value) for name, value in old.items()})
    for each in reach.objects:
        cls = type(each)
        if issubclass(cls, dict) and cls.__module__ in ("builtins", "collections"):
            undo.callback(_refill, each, items := list(each.items()))
            each.update({k: new for k, value in items if (new := loose(value)) is not value})
        elif cls in (list, set, deque):
            undo.callback(_refill, each, list(each))
            if cls is list:
                each[:] = map(loose, each)
        elif cls is CellType and _is_filled(each):
            undo.callback(setattr, each, "cell_contents", each.cell_contents)
            each.cell_contents = loose(each.cell_contents)
        elif issubclass(cls, Tensor) and each.is_leaf and each.requires_grad:
            undo.callback(setattr, each, "grad", each.grad)
            each.grad = None
            if hooks := private.hook_table(each):
                undo.callback(_refill, hooks, list(hooks.items()))
                hooks.clear()


def _rebind(table: dict[str, Any], names: set[str], old: dict[str, Any]) -> None:
    for name in names.difference(old):
        table.pop(name, None)
    table.update(old)


def _refill(container: Any, items: list[Any]) -> None:
    # One that is unchanged is left alone: the program may be iterating over it.
    is_dict = isinstance(container, dict)
    now = [x for pair in container.items() for x in pair] if is_dict else list(container)
    then = [x for pair in items for x in pair] if is_dict else items
    if len(now) != len(then) or any(a is not b for a, b in zip(now, then, strict=True)):
        container.clear()
        if is_dict:
            container.update(dict(items))
        else:
            (container.update if type(container) is set else container.extend)(items)


class _Journal(private.DispatchMode):  # type: ignore[misc]
    """Copies older memory before it is first written to, and lets no collective start."""

    supports_higher_order_operators = True

    def __init__(self, undo: ExitStack) -> None:
        super().__init__()
        self._undo = undo
        #: Storages that are copied already, or that were made inside.
        self._safe: set[storages.Record] = set()
        self._counted: dict[int, Tensor] = {}

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        op, kwargs = ops.table.get(id(func)) or ops.describe(func), kwargs or {}
        if not op.known:
            return func(*args, **kwargs)
        if any(cls.__torch_dispatch__ is not private.NO_DISPATCH for cls in types):
            return NotImplemented
        if op.is_collective:
            raise Unrepeatable("it communicates with other ranks")
        with quiet():
            for tensor in ops.results_of(op, args, kwargs, ()):
                if isinstance(tensor, Tensor) and private.is_dense(tensor):
                    self._copy(tensor)
        result = forward.run(op, args, kwargs)
        fresh = op.is_checked and not op.is_entry and not op.writes
        if fresh and type(result) is Tensor and private.is_dense(result):
            self._safe.add(storages.record_of(result.untyped_storage()))
        return result

    def _copy(self, tensor: Tensor) -> None:
        storage = tensor.untyped_storage()
        record = storages.record_of(storage)
        if record in self._safe and record.key not in self._counted:
            return
        if record not in self._safe:
            self._safe.add(record)
            self._counted[record.key] = tensor
            known = (record.taint, record.written, record.checked)
            self._undo.callback(_put_back, storage, storage.clone(), *known)
        if (version := private.version(tensor)) >= 0:
            self._undo.callback(private.set_version, tensor, version)


def _put_back(storage: Any, copy: Any, taint: Any, written: int, checked: bool) -> None:
    with quiet():
        if storage.nbytes() != copy.nbytes():
            storage.resize_(copy.nbytes())
        storage.copy_(copy)
    record = storages.record_of(storage)
    storages.set_taint(record, taint)
    record.written, record.checked = written, checked
