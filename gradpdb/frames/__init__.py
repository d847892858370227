"""Snapshots of stacks and their locals, within a memory budget."""

from . import texts  # noqa: F401 - importing it registers its holders
from .budget import SMALL, Budget, Kept
from .code import (
    add_framework,
    info_of,
    is_own_code,
    line_at,
    mark_module_call,
    mark_root,
    owner_of,
    pin_source,
    span_at,
)
from .containers import held_items
from .held import Held, freed, hold, large_in, register_holder, thawed
from .objects import attributes_of, hold_weakly
from .present import entries_of, format_stack, stack_of_frame, stack_of_traceback, thaw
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
    "attributes_of",
    "entries_of",
    "format_stack",
    "freed",
    "held_items",
    "hold",
    "hold_weakly",
    "info_of",
    "is_own_code",
    "large_in",
    "line_at",
    "mark_module_call",
    "mark_root",
    "owner_of",
    "pin_source",
    "register_holder",
    "span_at",
    "stack_of_frame",
    "stack_of_traceback",
    "store",
    "thaw",
    "thawed",
]
