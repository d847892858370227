"""Find the statements of a script that make a training step, and compile them on their own."""

import ast
import copy
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from types import CodeType

from .tree import last_name, parse

_LOOPS = (ast.For, ast.AsyncFor, ast.While)
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_SUSPENDS = (ast.Yield, ast.YieldFrom, ast.Await)
#: A call of such a name takes something from outside, which a second call would not give again.
_TAKES = re.compile(
    r"_*(next|recv|read|pop|input|fetch)\w*|get|get_nowait|step|reset|grad|backward"
)


@dataclass(eq=False)
class StepStatements:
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

    def as_module(self) -> CodeType:
        """Code that runs the statements once, at module level."""
        code = self._compiled(self._once())
        # A module-level frame shows the variables that its code names.
        return code.replace(co_names=tuple(dict.fromkeys(code.co_names + self.code.co_names)))

    def as_function(self, parameters: Collection[str]) -> CodeType:
        """The code of a function that takes these variables and runs the statements once."""
        code = self.code
        local = {*code.co_varnames, *code.co_cellvars, *code.co_freevars}
        shared = [name for name in self.names if name not in local and name not in parameters]
        declared = f"global {', '.join(shared)}" if shared else "pass"
        function = ast.parse(f"def step({', '.join(parameters)}): {declared}").body[0]
        assert isinstance(function, ast.FunctionDef)
        ast.increment_lineno(function, code.co_firstlineno - 1)
        function.body.append(self._once())
        made = next(c for c in self._compiled(function).co_consts if isinstance(c, CodeType))
        return made.replace(co_name=code.co_name, co_qualname=code.co_qualname)

    def _once(self) -> ast.For:
        """The statements in a loop of one turn, for `break` and `continue`. It binds no name."""
        loop = ast.parse("for () in [()]: pass").body[0]
        assert isinstance(loop, ast.For)
        ast.increment_lineno(loop, self.lines.start - 1)
        loop.body = copy.deepcopy(self.statements)
        return loop

    def _compiled(self, statement: ast.stmt) -> CodeType:
        return compile(
            ast.Module([statement], []), self.code.co_filename, "exec", dont_inherit=True
        )


def step_between(
    code: CodeType, source: Sequence[str], first: int, last: int
) -> StepStatements | None:
    """From the line that made a graph's first node to that of its backward call.

    None if there is no source, or if those statements cannot be run apart from the rest.
    """
    tree = parse(source)
    block = None if tree is None else _body_of(code, tree)
    while block is not None and first <= last:
        start, end = _index_at(block, first), _index_at(block, last)
        if start is None or end is None:
            return None
        inner = (each for each in _blocks(block[start]) if start == end)
        both = (b for b in inner if None not in (_index_at(b, first), _index_at(b, last)))
        if (deeper := next(both, None)) is None:
            statements = block[_with_preparations(block, start, end) : end + 1]
            stands_alone = _stands_alone(statements, source, last)
            return StepStatements(code, statements) if stands_alone else None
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
        called = (last_name(each.func) or "" for each in nodes if isinstance(each, ast.Call))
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
    if isinstance(node, ast.Call) and (last_name(node.func) or "").endswith("_"):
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
