"""Snapshots of stacks and their locals, within a memory budget."""

from .budget import SMALL, Budget, Kept
from .code import add_framework, mark_module_call, mark_root, owner_of, pin_source
from .held import Held, freed, hold, hold_weakly, register_holder, thawed
from .present import format_stack, stack_of_frame, stack_of_traceback, thaw
from .snapshot import Snapshot
from .store import Store, store

__all__ = [
    "SMALL",
    "Budget",
    "Held",
    "Kept",
    "Snapshot",
    "Store",
    "add_framework",
    "format_stack",
    "freed",
    "hold",
    "hold_weakly",
    "mark_module_call",
    "mark_root",
    "owner_of",
    "pin_source",
    "register_holder",
    "stack_of_frame",
    "stack_of_traceback",
    "store",
    "thaw",
    "thawed",
]
