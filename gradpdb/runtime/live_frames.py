"""Read and write the variables of a running call, run code in its stead, and move it on."""

import ctypes
import dis
import sys
import warnings
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from inspect import CO_OPTIMIZED
from types import CellType, CodeType, FrameType, FunctionType
from typing import Any

from .. import frames
from ..frames.code import info_of
from ..source.blocks import nested_in

#: Before 3.13, `f_locals` is a copy that stays on the frame.
_LOCALS_ARE_COPIED = sys.version_info < (3, 13)
_IGNORED = ("ignore", None, RuntimeWarning, None, 0)


def frames_from(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def variables_of(frame: FrameType) -> dict[str, Any] | None:
    """A copy of a function's own variables. None at module level."""
    if not frame.f_code.co_flags & CO_OPTIMIZED:
        return None
    return _exchange(frame, {})


def assign(frame: FrameType, values: Mapping[str, Any]) -> dict[str, Any]:
    """Set variables of a running function. Returns those for which it has no place."""
    code = frame.f_code
    own = {*code.co_varnames, *code.co_cellvars, *code.co_freevars}
    _exchange(frame, {name: values[name] for name in own & values.keys()})
    return {name: value for name, value in values.items() if name not in own}


def _exchange(frame: FrameType, values: Mapping[str, Any]) -> dict[str, Any]:
    """Set these variables, and return a copy of all."""
    variables = frame.f_locals
    variables.update(values)
    copy = dict(variables)
    if _LOCALS_ARE_COPIED:
        ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(1))
        # The frame's copy keeps values alive. It has three references (the frame's, ours and the
        # argument) unless the program holds its `locals()`. They are counted in this very function:
        # how many a call adds depends on whether a compiler has hooked the interpreter.
        if sys.getrefcount(variables) == 3:
            variables.clear()
    return copy


class Detached:
    """Runs code from `source.blocks.compile_apart`, with the variables of the call it came from."""

    def __init__(
        self,
        code: CodeType,
        source: Sequence[str],
        namespace: dict[str, Any],
        variables: dict[str, Any] | None,
    ) -> None:
        self.code, self._source, self.namespace = code, source, namespace
        #: Those that each run begins with; None at module level.
        self.variables = variables
        self._cells: dict[str, CellType] = {}

    def __call__(self) -> None:
        tie_source(self.code, self._source, self.namespace)
        if self.variables is None:
            exec(self.code, self.namespace)
        else:
            FunctionType(self.code, self.namespace, closure=self._fill_cells(self.variables))()

    def _fill_cells(self, variables: dict[str, Any]) -> tuple[CellType, ...]:
        """Inner functions that the call has made must see what the code assigns."""
        prefix = f"{self.code.co_qualname}.<locals>."
        shared: dict[str, CellType] = {}
        for each in variables.values():
            if type(each) is FunctionType and each.__code__.co_qualname.startswith(prefix):
                shared.update(zip(each.__code__.co_freevars, each.__closure__ or (), strict=True))
        self._cells = {name: shared.get(name) or CellType() for name in self.code.co_freevars}
        for name in self._cells.keys() & variables.keys():
            self._cells[name].cell_contents = variables[name]
        return tuple(self._cells.values())

    def set(self, name: str, value: object) -> None:
        """While the code runs."""
        if name in self._cells:
            self._cells[name].cell_contents = value
        else:
            self.namespace[name] = value

    def results(self) -> dict[str, Any]:
        """A function's variables as the last run left them."""
        cells, self._cells = self._cells, {}
        return {name: cell.cell_contents for name, cell in cells.items() if not _is_empty(cell)}


frames.mark_root(Detached.__call__.__code__)  # above it, the same function stands elsewhere


def is_detached(frame: FrameType) -> bool:
    return frame.f_back is not None and frame.f_back.f_code is Detached.__call__.__code__


def tie_source(code: CodeType, source: Sequence[str], namespace: dict[str, Any]) -> None:
    """Say which version of its file some code is from. Code that we compile matches none."""
    for each in (code, *nested_in(code)):
        info_of(each, namespace)._source = source


def _is_empty(cell: CellType) -> bool:
    try:
        cell.cell_contents  # noqa: B018
    except ValueError:
        return True
    return False


@lru_cache(maxsize=16)
def loop_head(code: CodeType, lasti: int) -> int:
    """The instruction at which the innermost `for` around this one takes its next item."""
    head, start = -1, None
    for each in dis.get_instructions(code):
        start = each.offset if start is None else start
        if each.opname == "FOR_ITER" and each.offset < lasti < each.argval:
            head = start
        if each.opname != "EXTENDED_ARG":
            start = None
    return head


def jump_to_line(frame: FrameType, line: int) -> None:
    """In a trace function's line event. Since 3.12 it warns of any variable that is unbound."""
    # Not `catch_warnings`, after which every warning that is shown once would be shown again.
    filters: Any = warnings.filters
    filters.insert(0, _IGNORED)
    try:
        frame.f_lineno = line  # type: ignore[misc]
    finally:
        filters.remove(_IGNORED)


def jump_to(frame: FrameType, offset: int) -> None:
    """In a trace function's line event: go on at this instruction.

    Python jumps only to the start of a line, and that of a `for` begins the loop anew. So for the
    moment of the jump the code gets a line table in which the instruction starts a line. Python
    then checks the jump as it checks any other, and raises ValueError if it is not safe.
    """
    code = frame.f_code
    own, units = code.co_linetable, len(code.co_code) // 2
    # Each entry covers one instruction, has no columns, and adds 0 or 1 to the line.
    table = b"\xe8\x00" * (offset // 2) + b"\xe8\x02" + b"\xe8\x00" * (units - offset // 2 - 1)
    fields = ctypes.c_void_p * (type(code).__basicsize__ // ctypes.sizeof(ctypes.c_void_p))
    memory = fields.from_address(id(code))
    index = list(memory).index(id(own))
    memory[index] = id(table)
    try:
        jump_to_line(frame, code.co_firstlineno + 1)
    finally:
        memory[index] = id(own)
