"""What made the running statement stop the program: the tests that led there, and their values."""

import ast
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import pairwise

from ..model import Frame, Span
from .flow import METADATA, assignments_in
from .tree import Definition, Running, last_name, running

#: A variable, then attributes by name and items by a constant key in a tuple of one.
Path = tuple[object, ...]

_EXITS = frozenset({"exit", "_exit", "quit"})
#: Their results do not depend on whether their arguments hold a NaN.
_BLIND = frozenset({"len", "isinstance", "type", "id", "hasattr", "callable"})
_EXAMINING = frozenset({"isnan", "isinf", "isfinite"})
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp)
_MOST_FOLLOWED = 16


@dataclass
class Decision:
    """The tests that a statement's running depends on."""

    #: Those of the tests, and of the statements that computed their flags.
    lines: set[int] = field(default_factory=set)
    #: The values that they read.
    paths: list[Path] = field(default_factory=list)
    #: Those among them that were put to `isnan`, `isinf` or `isfinite`, or that a call refused.
    examined: list[Path] = field(default_factory=list)
    #: The variables that went into those values, and the lines that assigned any of them.
    feeding: list[Path] = field(default_factory=list)
    feeding_lines: set[int] = field(default_factory=set)
    #: Those among them that gather many answers, as a comprehension or an `append` does.
    collecting_lines: set[int] = field(default_factory=set)
    #: Whether one of those adds to an earlier value, as a running total or a list does.
    accumulates: bool = False
    #: The message of an `assert`, which may show values that its test did not read.
    message: Span | None = None


def is_explicit_stop(frame: Frame) -> bool:
    """Whether the frame is at a `raise`, an `assert`, or a call of `sys.exit` or the like."""
    found = running(frame)
    if found is None:
        return False
    match found.node:
        case ast.Call(func=function):
            return last_name(function) in _EXITS
    is_test = isinstance(found.statement, ast.Assert) and found.node is found.statement.test
    return is_test or isinstance(found.node, ast.Raise | ast.Assert)


def decision_behind(frame: Frame, is_flag: Callable[[Path], bool]) -> Decision | None:
    """None if the statement runs unconditionally. Flags are followed to what set them."""
    found = running(frame)
    tests = [] if found is None else _deciding_tests(found, is_explicit_stop(frame))
    if found is None or not tests:
        return None
    decision, assignments = Decision(), list(assignments_in(found.scopes[0]))
    for number, test in enumerate(tests):  # it grows meanwhile
        decision.lines.update(_lines(test))
        paths = [path for path in _paths(test) if path not in decision.paths]
        decision.paths += paths
        for call in ast.walk(test):
            if isinstance(call, ast.Call) and last_name(call.func) in _EXAMINING:
                decision.examined += filter(None, map(_plain_path, call.args))
        for path in filter(is_flag, paths if number < _MOST_FOLLOWED else ()):
            for names, value, statement in assignments:
                if _name_of(path) in names:
                    tests += [value, *_tests_around(_path_to(found.scopes[0], statement))]
    if isinstance(found.statement, ast.Assert) and (text := found.statement.msg) is not None:
        ends = (text.end_lineno or 0, text.col_offset, text.end_col_offset or 0)
        decision.message = Span(text.lineno, *ends)
    return _with_feeding(decision, found)


def arguments_of(frame: Frame) -> Decision:
    """For a call or a subscript that refuses what it is given: its operands decide."""
    found = running(frame)
    if found is None or not isinstance(found.node, ast.Call | ast.Subscript):
        return Decision()
    paths = list(_paths(found.node))
    decision = Decision(paths=paths, examined=paths)
    decision.lines.update(_lines(found.node))
    return _with_feeding(decision, found)


def _with_feeding(decision: Decision, found: Running) -> Decision:
    assignments = list(assignments_in(found.scopes[0]))
    decision.feeding_lines.update(_lines(found.node))
    fed = {_name_of(path) for path in decision.paths}
    while fresh := [each for each in assignments if each[0] & fed]:
        for names, value, statement in fresh:
            assignments.remove((names, value, statement))
            decision.feeding += _paths(value)
            read = set(map(_name_of, _paths(value)))
            decision.feeding_lines.update(_lines(statement))
            if isinstance(statement, ast.Expr) or isinstance(value, _COMPREHENSIONS):
                around = _tests_around(_path_to(found.scopes[0], statement))[:1]
                decision.collecting_lines.update(
                    n for each in (statement, *around) for n in _lines(each)
                )
            decision.accumulates |= bool(names & read) or not isinstance(statement, ast.Assign)
            fed |= read
    return decision


def operands_read(frame: Frame) -> list[Path]:
    """The values that the running call is given, the object of a method included."""
    found = running(frame)
    return list(_paths(found.node)) if found and isinstance(found.node, ast.Call) else []


def is_at_return(frame: Frame) -> bool:
    found = running(frame)
    return found is not None and isinstance(found.statement, ast.Return)


def handlers_around(frame: Frame) -> Iterator[list[Path]]:
    """For each `except` or `suppress` that would end an exception here, the classes that it names.

    Innermost first. A bare `except` names none. A handler that raises again is left out.
    """
    found = running(frame)
    path = found.path if found else ()
    for outer, inner in reversed(list(pairwise(path))):
        if isinstance(outer, Definition | ast.Lambda):
            return
        if isinstance(outer, ast.Try) and inner in outer.body:
            for handler in outer.handlers:
                if not any(isinstance(each, ast.Raise) and not each.exc for each in handler.body):
                    yield [] if handler.type is None else list(_paths(handler.type))
        elif isinstance(outer, ast.With) and inner in outer.body:
            for call in (item.context_expr for item in outer.items):
                if isinstance(call, ast.Call) and last_name(call.func) == "suppress":
                    yield [path for argument in call.args for path in _paths(argument)]


def _deciding_tests(found: Running, is_stop: bool) -> list[ast.AST]:
    statement = found.statement
    if isinstance(statement, ast.Assert):
        return [statement.test]
    tests = _tests_around(found.path)
    if is_stop and isinstance(found.node, ast.Call):  # `sys.exit(0 if ok else 1)`
        tests[:0] = [a for a in found.node.args if not isinstance(a, ast.Constant | ast.JoinedStr)]
    if isinstance(statement, ast.Return) and isinstance(statement.value, ast.IfExp):
        tests.insert(0, statement.value.test)
    parent = found.path[found.path.index(statement) - 1]
    if is_stop and not isinstance(parent, ast.If):
        tests += _last_way_round(parent, statement)
    return tests


def _tests_around(path: tuple[ast.AST, ...]) -> list[ast.AST]:
    """Of the `if` and `while` statements around the path's end, innermost first."""
    tests: list[ast.AST] = []
    for node in reversed(path[:-1]):
        if isinstance(node, Definition):
            break
        if isinstance(node, ast.If | ast.While):
            tests.append(node.test)
    return tests


def _last_way_round(parent: ast.AST, statement: ast.stmt) -> list[ast.AST]:
    """The test of the last `if ...: return` before a statement, which would have avoided it."""
    leaving = [
        node
        for node in ast.walk(parent)
        if isinstance(node, ast.If)
        and node.lineno < statement.lineno
        and isinstance(node.body[-1], ast.Return | ast.Break | ast.Continue)
    ]
    return [max(leaving, key=lambda node: node.lineno).test] if leaving else []


def _path_to(node: ast.AST, target: ast.stmt) -> tuple[ast.AST, ...]:
    if node is target:
        return (node,)
    inner = (_path_to(child, target) for child in ast.iter_child_nodes(node))
    found = next(filter(None, inner), ())
    return (node, *found) if found else ()


def _lines(node: ast.AST) -> range:
    first = getattr(node, "lineno", 0)
    return range(first, getattr(node, "end_lineno", first) + 1)


def _name_of(path: Path) -> str:
    """As `flow` names what is assigned."""
    return f"self.{path[1]}" if path[0] == "self" and len(path) > 1 else str(path[0])


def _paths(node: ast.AST) -> Iterator[Path]:
    """The values whose elements an expression depends on."""
    match node:
        case ast.Attribute(attr=name) if name in METADATA:
            return
        case ast.Compare(ops=[ast.Is() | ast.IsNot()]):
            return
        case ast.Call(func=function, args=args, keywords=keywords):
            name = last_name(function) or ""
            if name not in _BLIND | METADATA and not name.startswith("nan"):
                owner = [function.value] if isinstance(function, ast.Attribute) else []
                for part in (*owner, *args, *(each.value for each in keywords)):
                    yield from _paths(part)
        case _ if (path := _plain_path(node)) is not None:
            yield path
        case _:
            for child in ast.iter_child_nodes(node):
                yield from _paths(child)


def _plain_path(node: ast.AST) -> Path | None:
    match node:
        case ast.Name(id=name):
            return (name,)
        case ast.Attribute(value=owner, attr=name) if name not in METADATA:
            path = _plain_path(owner)
            return path and (*path, name)
        case ast.Subscript(value=owner, slice=ast.Constant(value=key)):
            path = _plain_path(owner)
            return path and (*path, (key,))
    return None
