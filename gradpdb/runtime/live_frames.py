"""Read and write the variables of a running call, run code in its stead, and move it on."""

import ctypes
import dis
import sys
from collections.abc import Iterable, Iterator, Mapping
from inspect import CO_OPTIMIZED
from types import CellType, CodeType, FrameType, FunctionType
from typing import Any

from .. import frames

#: Before 3.13, `f_locals` is a copy that stays on the frame.
_LOCALS_ARE_COPIED = sys.version_info < (3, 13)


def frames_from(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def variables_of(frame: FrameType) -> dict[str, Any] | None:
    """A copy of a function's own variables. None at module level."""
    if not frame.f_code.co_flags & CO_OPTIMIZED:
        return None
    variables = frame.f_locals
    copy = dict(variables)
    _write_through(frame, variables)
    return copy


def assign(frame: FrameType, values: Mapping[str, Any], deleted: Iterable[str] = ()) -> None:
    """Set variables of a running function. Names that it does not have are left out."""
    code, variables = frame.f_code, frame.f_locals
    own = {*code.co_varnames, *code.co_cellvars, *code.co_freevars}
    for name in own & values.keys():
        variables[name] = values[name]
    for name in deleted if _LOCALS_ARE_COPIED else ():
        variables.pop(name, None)
    _write_through(frame, variables)


def _write_through(frame: FrameType, variables: Any) -> None:
    """And empty the copy, which keeps values alive, unless the program holds its `locals()`."""
    if _LOCALS_ARE_COPIED:
        ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(1))
        # The frame's reference, the caller's, ours, and the argument.
        if sys.getrefcount(variables) == 4:
            variables.clear()


class Detached:
    """Runs code from `source.blocks.compile_apart`, with the variables of the call it came from."""

    def __init__(
        self, code: CodeType, namespace: dict[str, Any], variables: dict[str, Any] | None
    ) -> None:
        self.code, self.namespace = code, namespace
        #: Those that each run begins with; None at module level.
        self.variables = variables
        self._cells: dict[str, CellType] = {}

    def __call__(self) -> None:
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

    def results(self) -> dict[str, Any]:
        """A function's variables as the last run left them."""
        cells, self._cells = self._cells, {}
        return {name: cell.cell_contents for name, cell in cells.items() if not _is_empty(cell)}


frames.mark_root(Detached.__call__.__code__)  # above it, the same function stands elsewhere


def _is_empty(cell: CellType) -> bool:
    try:
        cell.cell_contents  # noqa: B018
    except ValueError:
        return True
    return False


def loop_head(code: CodeType, line: int, body: int) -> int | None:
    """The instruction at which a `for` loop on this line takes its next item."""
    heads = [
        each.offset
        for each in dis.get_instructions(code)
        if each.opname == "FOR_ITER"
        and each.positions
        and line <= (each.positions.lineno or 0) < body
    ]
    return max(heads, default=None)  # any before it belong to comprehensions in the header


def jump_to(frame: FrameType, offset: int) -> None:
    """In a trace function's line event: go on at this instruction.

    Python jumps only to the start of a line, and that of a `for` begins the loop anew. So for the
    moment of the jump the code gets a line table in which the instruction starts a line. Python
    then checks the jump as it checks any other, and raises ValueError if it is not safe.
    """
    code = frame.f_code
    own, units = code.co_linetable, len(code.co_code) // 2
    # Each entry covers one instruction, has no columns, and adds 0 or 1 to the line.
    table = b"".join(b"\xe8\x02" if unit == offset // 2 else b"\xe8\x00" for unit in range(units))
    fields = ctypes.c_void_p * (type(code).__basicsize__ // ctypes.sizeof(ctypes.c_void_p))
    memory = fields.from_address(id(code))
    index = list(memory).index(id(own))
    memory[index] = id(table)
    try:
        frame.f_lineno = code.co_firstlineno + 1  # type: ignore[misc]
    finally:
        memory[index] = id(own)
