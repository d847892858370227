"""Run what the user types in a frame: with nested scopes that see its locals, and `$` names."""

import dis
import re
import sys
from collections.abc import Callable, Iterator
from types import CodeType, FrameType
from typing import Any

from .places import CommandError

DOLLARS = ("node", "grad_in", "grad_out", "saved")
# pdb 3.12 rewrites `$name` to this before we see the line, so we use the same name.
_HOLDER = "__pdb_convenience_variables"
_STRING_OR_DOLLAR = re.compile(r"""("(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*')|\$([^\W\d]\w*)""")
_MISSING = object()


class Dollars(dict[str, Any]):
    """The `$` variables. Those of the current node are looked up each time they are used."""

    def __init__(self, of_node: Callable[[str], Any]) -> None:
        super().__init__()
        self.of_node = of_node

    def __missing__(self, name: str) -> Any:
        if name not in DOLLARS:
            raise CommandError(f"there is no ${name}; there are ${', $'.join(DOLLARS)}")
        return self.of_node(name)


def without_dollars(source: str) -> str:
    return _STRING_OR_DOLLAR.sub(lambda found: found[1] or f'{_HOLDER}["{found[2]}"]', source)


def hide_quoted_dollars(line: str) -> str:
    """pdb 3.12 rewrites a `$` inside a string too."""
    return _STRING_OR_DOLLAR.sub(
        lambda found: found[0].replace("$", "\0" if found[1] else "$"), line
    )


def merged(frame: Any, variables: Any, dollars: Dollars) -> dict[str, Any]:
    return {**frame.f_globals, **variables, _HOLDER: dollars}


def names_in(code: CodeType) -> Iterator[str]:
    """The variables that the code reads, not the attributes."""
    for instruction in dis.get_instructions(code):
        if instruction.opname in ("LOAD_NAME", "LOAD_GLOBAL"):
            yield instruction.argval
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from names_in(constant)


def run(code: CodeType, frame: Any, variables: Any, dollars: Dollars) -> Any:
    """Evaluate or execute `code`. `variables` are the frame's locals, and get what it assigns."""
    if variables is frame.f_globals and _HOLDER not in names_in(code):
        return eval(code, variables)  # a function defined here keeps the real globals
    # One dict for both: a lambda or a comprehension would not see a separate dict of locals.
    scope = merged(frame, variables, dollars)
    for name, real in (("locals", variables), ("globals", frame.f_globals)):
        if name in code.co_names:
            scope.setdefault(name, lambda real=real: real)
    before = dict(scope)
    try:
        return eval(code, scope)
    finally:
        _write_back(code, before, scope, frame, variables)


def _write_back(
    code: CodeType, before: dict[str, Any], after: dict[str, Any], frame: Any, variables: Any
) -> None:
    declared = {
        instruction.argval
        for instruction in dis.get_instructions(code)
        if instruction.opname in ("STORE_GLOBAL", "DELETE_GLOBAL")
    }
    changes = {}
    for name in (before.keys() | after.keys()) - {"__builtins__"}:
        value = after.get(name, _MISSING)
        if value is before.get(name, _MISSING):
            continue
        if name in declared and name not in variables:
            _assign(frame.f_globals, name, value)
        else:
            changes[name] = value
    # Before 3.13 a real frame's locals are a copy, which the next read overwrites.
    is_copy = bool(changes) and type(frame) is FrameType and sys.version_info < (3, 13)
    if is_copy:
        variables = frame.f_locals
    for name, value in changes.items():
        _assign(variables, name, value)
    if is_copy:
        import ctypes

        deleted = any(value is _MISSING for value in changes.values())
        ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(deleted))


def _assign(variables: Any, name: str, value: Any) -> None:
    if value is not _MISSING:
        variables[name] = value
    elif name in variables:
        del variables[name]
