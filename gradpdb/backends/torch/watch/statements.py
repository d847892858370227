"""Find the statements of an unchanged script that make a training step, and run them again."""

import ast
import copy
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from types import CodeType, FunctionType
from typing import Any

from .... import frames

_LOOPS = (ast.For, ast.AsyncFor, ast.While)
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_SUSPENDS = (ast.Yield, ast.YieldFrom, ast.Await)
#: A call of such a name takes something from outside, which a second call would not give again.
_TAKES = re.compile(
    r"_*(next|recv|read|pop|input|fetch)\w*|get|get_nowait|step|reset|grad|backward"
)


@dataclass(eq=False)
class Region:
    """Neighbouring statements of one block, from the forward pass to a backward call."""

    code: CodeType
    statements: list[ast.stmt]

    @cached_property
    def lines(self) -> range:
        return range(self.statements[0].lineno, _lines(self.statements[-1]).stop)

    @cached_property
    def opening(self) -> range:
        return _lines(self.statements[0])

    @cached_property
    def closing(self) -> range:
        return _lines(self.statements[-1])

    @cached_property
    def names(self) -> list[str]:
        return sorted({each.id for each in _walk(self.statements) if isinstance(each, ast.Name)})

    def runner(self, namespace: dict[str, Any], own: dict[str, Any] | None) -> Callable[[], Any]:
        """Runs the statements: at module level, or with `own` as a function's variables."""

        def run() -> None:
            # The loop is for `break` and `continue`. It binds no name.
            once: Any = ast.parse("for () in [()]: pass").body[0]
            ast.increment_lineno(once, self.lines.start - 1)
            once.body = copy.deepcopy(self.statements)
            if own is None:
                code = self._compiled(once)
                # A module-level frame shows the variables that its code names.
                names = tuple(dict.fromkeys(code.co_names + self.code.co_names))
                exec(code.replace(co_names=names), namespace)
            else:
                FunctionType(self._function(once, own), namespace)(**own)

        frames.mark_root(run.__code__)  # above it, the same function is at its backward call
        return run

    def _function(self, body: ast.stmt, own: dict[str, Any]) -> CodeType:
        code = self.code
        local = {*code.co_varnames, *code.co_cellvars, *code.co_freevars}
        shared = [name for name in self.names if name not in local and name not in own]
        declared = f"global {', '.join(shared)}" if shared else "pass"
        function: Any = ast.parse(f"def step({', '.join(own)}): {declared}").body[0]
        ast.increment_lineno(function, code.co_firstlineno - 1)
        function.body.append(body)
        made = next(c for c in self._compiled(function).co_consts if isinstance(c, CodeType))
        return made.replace(co_name=code.co_name, co_qualname=code.co_qualname)

    def _compiled(self, statement: ast.stmt) -> CodeType:
        return compile(
            ast.Module([statement], []), self.code.co_filename, "exec", dont_inherit=True
        )


def region_of(code: CodeType, source: Sequence[str], first: int, last: int) -> Region | None:
    """From the line that made a graph's first node to that of its backward call.

    None if there is no source, or if those statements cannot be run apart from the rest.
    """
    try:
        block = _body_of(code, ast.parse("".join(source)))
    except (SyntaxError, ValueError):
        return None
    while block is not None and first <= last:
        start, end = _index_at(block, first), _index_at(block, last)
        if start is None or end is None:
            return None
        inner = (each for each in _blocks(block[start]) if start == end)
        both = (b for b in inner if None not in (_index_at(b, first), _index_at(b, last)))
        if (deeper := next(both, None)) is None:
            statements = block[_with_preparations(block, start, end) : end + 1]
            return Region(code, statements) if _stands_alone(statements, source, last) else None
        block = deeper
    return None


def _body_of(code: CodeType, tree: ast.Module) -> list[ast.stmt] | None:
    if code.co_name == "<module>":
        return tree.body
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef) and node.name == code.co_name:
            first = node.decorator_list[0].lineno if node.decorator_list else node.lineno
            if first == code.co_firstlineno:
                return node.body
    return None


def _with_preparations(block: list[ast.stmt], start: int, end: int) -> int:
    """Go back over the statements that prepare the step's data, since a NaN may be born there."""
    for index in range(start - 1, -1, -1):
        statement = block[index]
        nodes = list(ast.walk(statement))
        called = (_name_of(each.func) for each in nodes if isinstance(each, ast.Call))
        if any(
            isinstance(each, (*_SCOPES, *_SUSPENDS, ast.Nonlocal, ast.Global)) for each in nodes
        ):
            break
        if any(map(_TAKES.fullmatch, called)):
            break
        used = {each.id for each in _walk(block[start : end + 1]) if isinstance(each, ast.Name)}
        if not used.isdisjoint(map(_written_name, nodes)):
            start = index
    return start


def _written_name(node: ast.AST) -> str | None:
    """The variable behind `x = `, `x[i] = `, `x.a = ` or `x.mul_()`."""
    if isinstance(node, ast.Call) and _name_of(node.func).endswith("_"):
        node = node.func
    elif not isinstance(getattr(node, "ctx", None), ast.Store):
        return None
    while isinstance(node, (ast.Attribute, ast.Subscript)):
        node = node.value
    return node.id if isinstance(node, ast.Name) else None


def _stands_alone(statements: list[ast.stmt], source: Sequence[str], last: int) -> bool:
    first = statements[0]
    if source[first.lineno - 1].encode()[: first.col_offset].strip():
        return False  # it shares its line, and only lines can be told apart
    return not any(
        isinstance(each, (*_SUSPENDS, ast.Nonlocal))
        or (isinstance(each, _LOOPS) and last in _lines(each))
        for each in _walk(statements)
    )


def _blocks(statement: ast.stmt) -> Iterator[list[ast.stmt]]:
    if not isinstance(statement, _SCOPES):
        parts = [*getattr(statement, "handlers", ()), *getattr(statement, "cases", ())]
        for part in (statement, *parts):
            yield from (getattr(part, name, []) for name in ("body", "orelse", "finalbody"))


def _index_at(block: list[ast.stmt], line: int) -> int | None:
    return next((index for index, each in enumerate(block) if line in _lines(each)), None)


def _lines(statement: ast.stmt) -> range:
    return range(statement.lineno, (statement.end_lineno or statement.lineno) + 1)


def _walk(statements: list[ast.stmt]) -> Iterator[ast.AST]:
    for statement in statements:
        yield from ast.walk(statement)


def _name_of(called: ast.expr) -> str:
    return getattr(called, "attr", None) or getattr(called, "id", "")
