"""Run some of the program's code once more, and leave the program as it was."""

import io
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout

from torch import Tensor

from ..compat import autodiff
from ..record.recording import recording
from ..tensors import quiet
from .object_state import ObjectStates, restore_collection, restore_dict, write_variable
from .random_state import RandomStates, current_gpu, global_generators
from .reach import Reach, read_variable
from .write_journal import WriteJournal


@contextmanager
def isolated(reach: Reach) -> Iterator[None]:
    """Inside, leaves have no gradient and no hooks, and no tensor belongs to an older graph.

    Nothing is printed, and all that is changed within `reach` is put back at the end.
    """
    with ExitStack() as undo:
        undo.callback(RandomStates(reach.generators + global_generators(current_gpu())).restore)
        undo.callback(ObjectStates(reach).restore)
        with quiet():
            _cut_old_graphs(reach)
            _clear_leaves(undo, reach)
        for log in (recording.history.tape, recording.history.writes, recording.history.losses):
            undo.callback(restore_collection, log, list(log))
        undo.enter_context(redirect_stdout(io.StringIO()))
        undo.enter_context(redirect_stderr(io.StringIO()))
        undo.enter_context(warnings.catch_warnings(action="ignore"))
        undo.enter_context(WriteJournal(undo.enter_context(ExitStack())))
        yield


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
