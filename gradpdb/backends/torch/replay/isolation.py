"""Run some of the program's code once more, and leave the program as it was."""

import io
import logging
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout

import numpy as np
from torch import Tensor

from ..compat import autodiff, memory
from ..record.recording import recording
from ..tensors import is_backed, quiet
from .holders import read_variable, write_variable
from .object_state import ObjectStates, can_save, restore_collection, restore_dict, restore_tensor
from .random_state import RandomStates, global_generators
from .reach import Reach
from .sorts import is_copyable
from .write_journal import WriteJournal

_MOST_COPIED = 4 * 2**30


@contextmanager
def isolated(reach: Reach) -> Iterator[None]:
    """Inside, leaves have no gradient and no hooks, and no tensor belongs to an older graph.

    Nothing is printed, and all that is changed within `reach` is put back at the end.
    """
    with ExitStack() as undo:
        undo.callback(RandomStates(reach.generators + global_generators()).restore)
        undo.callback(ObjectStates(reach).restore)
        with quiet():
            _cut_old_graphs(reach)
            _clear_leaves(undo, reach)
        for log in (recording.history.tape, recording.history.writes, recording.history.losses):
            undo.callback(restore_collection, log, list(log))
        silence(undo)
        undo.enter_context(WriteJournal(undo.enter_context(ExitStack())))
        yield


@contextmanager
def traceless(reach: Reach, weights: Sequence[Tensor], together: bool) -> Iterator[ObjectStates]:
    """Inside, no leaf has a gradient. At the end, all within `reach` is put back, versions too.

    Tensors are copied to host memory beforehand. A `WriteJournal` can change a result's last bits,
    so it is used only where there is too much to copy.
    """
    with ExitStack() as undo:
        undo.callback(RandomStates(reach.generators).restore)
        with quiet():
            reach.leaves += [each for each in weights if each.is_leaf]
            is_copied = _copy_arrays(undo, reach, weights)
            states = ObjectStates(reach)
            undo.callback(states.restore)
            for leaf in reach.leaves:
                leaf.grad = None
        if not (is_copied and reach.is_whole):
            undo.enter_context(WriteJournal(undo.enter_context(ExitStack()), together))
        yield states


def _copy_arrays(undo: ExitStack, reach: Reach, weights: Sequence[Tensor]) -> bool:
    """The smallest first. False if there was no room for all."""
    tensors = {id(each): each for each in (*weights, *(each for _, each in reach.tensors))}
    room = _MOST_COPIED
    for each in sorted(filter(is_copyable, tensors.values()), key=lambda each: each.nbytes):
        if (version := memory.version(each)) >= 0:
            undo.callback(memory.set_version, each, version)
        if is_backed(each) and (room := room - each.nbytes) >= 0:
            undo.callback(restore_tensor, each, each.to("cpu", copy=True))
    for array in sorted(filter(can_save, reach.arrays), key=lambda each: each.nbytes):
        if (room := room - array.nbytes) >= 0:
            undo.callback(np.copyto, array, array.copy())
    return room >= 0


def silence(undo: ExitStack) -> None:
    """Nothing is printed or logged until `undo` closes."""
    undo.enter_context(redirect_stdout(io.StringIO()))
    undo.enter_context(redirect_stderr(io.StringIO()))
    undo.enter_context(warnings.catch_warnings(action="ignore"))
    undo.callback(logging.disable, logging.root.manager.disable)
    logging.disable()


def _cut_old_graphs(reach: Reach) -> None:
    """Put a new leaf in the place of each tensor that has a graph, which backward would enter."""
    leaves: dict[int, Tensor] = {}

    def cut(value: object) -> object:
        if type(value) is tuple and any(cut(each) is not each for each in value):
            return tuple(map(cut, value))
        if type(value) is not Tensor or value.grad_fn is None:
            return value
        return leaves.setdefault(id(value), value.detach().requires_grad_())

    for holder, name in reach.variables:
        value = read_variable(holder, name)
        if (new := cut(value)) is not value:
            write_variable(holder, name, new)
    for table in reach.dicts:
        for key, value in list(table.items()):
            if (new := cut(value)) is not value:
                table[key] = new
    for collection in reach.collections:
        if type(collection) is list:
            collection[:] = map(cut, collection)


def _clear_leaves(undo: ExitStack, reach: Reach) -> None:
    for leaf in reach.leaves:
        if leaf.requires_grad:
            leaf.grad = None
            if hooks := autodiff.hook_table(leaf):
                undo.callback(restore_dict, hooks, dict(hooks))
                hooks.clear()
