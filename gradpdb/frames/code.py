"""What is true of a code object in all its calls: whose it is, its source, its names."""

import dis
import inspect
import linecache
import os
import sysconfig
import warnings
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import islice
from types import CodeType
from typing import Any

from ..model import Frame, Owner, Span

_MOST_KNOWN = 20_000
_STDLIB = os.path.join(sysconfig.get_path("stdlib"), "")
_SCRIPTS = os.path.join(sysconfig.get_path("scripts"), "")
_INSTALLED = (f"{os.sep}site-packages{os.sep}", f"{os.sep}dist-packages{os.sep}")
# The program passes through these on its way to the framework; they are not where it stands.
_INTERCEPTORS = ("__torch_dispatch__", "__torch_function__")
_frameworks = [os.path.join(os.path.dirname(os.path.dirname(__file__)), "")]
_roots: set[CodeType] = set()
_module_calls: set[CodeType] = set()
_sources: dict[str, list[Sequence[str]]] = {}

#: By `id`, since hashing a code object is slow. Each entry keeps its code alive.
known: dict[int, "CodeInfo"] = {}


def add_framework(directory: str) -> None:
    """Frames of the files below this directory are hidden and never blamed."""
    prefix = os.path.join(directory, "")
    if prefix not in _frameworks:
        _frameworks.append(prefix)
        known.clear()


def mark_root(code: CodeType) -> None:
    """Stacks end below a frame of this code: what called it is a launcher, not the program."""
    _roots.add(code)
    known.pop(id(code), None)


def mark_module_call(code: CodeType) -> None:
    """In frames of this framework code, `self` is the network module being called."""
    _module_calls.add(code)
    known.pop(id(code), None)


def pin_source(file: str, lines: Sequence[str]) -> None:
    """Remember a file's text as it is now, in case it is edited while the program runs."""
    versions = _sources.setdefault(file, [])
    if lines and lines not in versions:
        versions.append(lines)
        del versions[1:-8]


def owner_of(file: str) -> Owner:
    if file.startswith(("<frozen ", *_frameworks)):
        return "framework"
    if any(marker in file for marker in _INSTALLED) or file.startswith(_SCRIPTS):
        return "library"
    return "framework" if file.startswith(_STDLIB) else "user"


class CodeInfo:
    """What is known of one code object."""

    __slots__ = (
        "_lines",
        "_source",
        "_spans",
        "code",
        "hidden",
        "is_function",
        "is_module_call",
        "is_root",
        "names",
        "owner",
        "rebound",
        "resumable",
        "volatile",
    )

    def __init__(self, code: CodeType, module_globals: dict[str, Any]) -> None:
        self.code = code
        self.owner = owner_of(code.co_filename)
        if code.co_name in _INTERCEPTORS:
            self.owner = "framework"
        self.hidden = self.owner == "framework"
        self.is_root = code in _roots
        self.is_module_call = code in _module_calls
        self.is_function = bool(code.co_flags & inspect.CO_OPTIMIZED)
        #: A generator's caller may be another one at each resumption.
        self.resumable = bool(
            code.co_flags
            & (inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR)
        )
        #: Whether a function that this frame calls may rebind the frame's names.
        self.volatile = False
        #: At module level: the names that its functions assign to with `global`.
        self.rebound: set[str] = set()
        self.names = frozenset(code.co_varnames + code.co_cellvars + code.co_freevars)
        self._source: Sequence[str] | None = None
        #: By instruction. Finding either means reading the code's table from its start.
        self._lines: dict[int, int] = {}
        self._spans: dict[int, Span | None] = {}
        if self.hidden:
            return
        if not self.is_function:
            self.rebound = rebound = _stored_by_nested(code, "STORE_GLOBAL")
            self.names |= {n for n in (*code.co_names, *rebound) if not n.startswith("__")}
            self.volatile = bool(rebound)
        elif code.co_cellvars:
            self.volatile = not _stored_by_nested(code, "STORE_DEREF").isdisjoint(code.co_cellvars)
        linecache.checkcache(code.co_filename)
        pin_source(code.co_filename, linecache.getlines(code.co_filename, module_globals))

    def span(self, lasti: int) -> Span | None:
        if lasti not in self._spans:
            self._spans[lasti] = span_at(self.code, lasti)
        return self._spans[lasti]

    def line(self, lasti: int) -> int:
        if lasti not in self._lines:
            self._lines[lasti] = line_at(self.code, lasti)
        return self._lines[lasti]

    def source(self) -> Sequence[str]:
        """Of the versions of the file that were seen, the one that this code came from."""
        if self._source is None:
            file = self.code.co_filename
            versions = _sources.get(file) or [linecache.getlines(file)]
            matching = (lines for lines in reversed(versions) if _defines(lines, self.code))
            self._source = next(matching, versions[0]) if len(versions) > 1 else versions[0]
            if self.owner == "user" and _has_moved(self._source, self.code):
                self._source = ()
        return self._source

    def frame(self, lasti: int) -> Frame:
        """The model's frame for this code at an instruction, with no variables yet."""
        code = self.code
        place = (code.co_filename, self.line(lasti), code.co_name, code.co_firstlineno)
        return Frame(*place, self.owner, self.span(lasti), self.source(), code=code, lasti=lasti)


def info_of(code: CodeType, module_globals: dict[str, Any]) -> CodeInfo:
    info = known.get(id(code))
    if info is None:
        if len(known) > _MOST_KNOWN:  # a program that keeps generating code
            known.clear()
            _sources.clear()
        info = known[id(code)] = CodeInfo(code, module_globals)
    return info


def _nested(code: CodeType) -> Iterator[CodeType]:
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield constant
            yield from _nested(constant)


def _stored_by_nested(code: CodeType, opname: str) -> set[str]:
    opcode = dis.opmap[opname]
    return {
        instruction.argval
        for inner in _nested(code)
        if opcode in inner.co_code[::2]
        for instruction in dis.get_instructions(inner)
        if instruction.opcode == opcode and instruction.argval not in inner.co_cellvars
    }


@lru_cache(maxsize=8)
def _compiled(text: str, file: str) -> list[CodeType]:
    """A file's code objects; none if it is not plain Python, as a notebook's cell may not be."""
    try:
        with warnings.catch_warnings(action="ignore"):
            module = compile(text, file, "exec", dont_inherit=True)
    except (SyntaxError, ValueError, RecursionError):
        return []
    return [module, *_nested(module)]


def _defines(lines: Sequence[str], code: CodeType) -> bool:
    return code in _compiled("".join(lines), code.co_filename)


def _has_moved(lines: Sequence[str], code: CodeType) -> bool:
    """Whether the file was edited before it was first read. No source is better than wrong."""
    if code.co_name.startswith("<"):
        return False
    found = _compiled("".join(lines), code.co_filename)
    starts = [each.co_firstlineno for each in found if each.co_name == code.co_name]
    return bool(starts) and code.co_firstlineno not in starts


def span_at(code: CodeType, lasti: int) -> Span | None:
    found = next(islice(code.co_positions(), max(lasti, 0) // 2, None), (None,))
    return None if None in found else Span(*found)  # type: ignore[arg-type]


def line_at(code: CodeType, lasti: int) -> int:
    found = next((line for start, end, line in code.co_lines() if start <= lasti < end), None)
    return found or code.co_firstlineno


def is_own_code(code: CodeType) -> bool:
    return code.co_filename.startswith(_frameworks[0])
