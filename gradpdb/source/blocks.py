"""Compile some statements of a function or a module so that they run apart from the rest."""

import ast
import copy
import dis
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from inspect import CO_OPTIMIZED
from types import CodeType
from typing import Any

Loop = ast.For | ast.AsyncFor | ast.While
Scope = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef
_MARKER = "gradpdb's hook"


def compile_apart(code: CodeType, statements: Sequence[ast.stmt], first_line: int) -> CodeType:
    """Code that runs these statements of `code` once.

    For a function's, every variable is a free one: whoever runs it gives the cells.
    """
    # A loop of one turn, for `break` and `continue`. It binds no name, and is on no line of theirs.
    once = ast.parse("for () in [()]: pass").body[0]
    assert isinstance(once, ast.For)
    ast.increment_lineno(once, max(statements[0].lineno - 2, 0))
    once.body = copy.deepcopy(list(statements))
    if not code.co_flags & CO_OPTIMIZED:
        made = compiled(ast.Module([_Detached(code).visit(once)], []), code.co_filename)
        # A module-level frame shows the variables that its code names.
        return made.replace(co_names=tuple(dict.fromkeys(made.co_names + code.co_names)))
    own = [n for n in (*code.co_varnames, *code.co_cellvars, *code.co_freevars) if n.isidentifier()]
    shared = set(_declared_global(code, statements))
    own = list(dict.fromkeys([*own, *sorted(bound_by(statements) - shared), "_"]))
    declared = f"nonlocal {', '.join(own)}" + "".join(f"; global {name}" for name in shared)
    outer = ast.parse(f"def outer({', '.join(own)}):\n def step(): {declared}").body[0]
    assert isinstance(outer, ast.FunctionDef) and isinstance(outer.body[0], ast.FunctionDef)
    for node in ast.walk(outer):
        vars(node).update(lineno=first_line, end_lineno=first_line, col_offset=0, end_col_offset=0)
    outer.body[0].body.append(_Detached(code).visit(once))
    _, made, *_ = nested_in(compiled(ast.Module([outer], []), code.co_filename))
    return _renamed(made, made.co_qualname, code.co_qualname).replace(co_name=code.co_name)


def _declared_global(code: CodeType, statements: Sequence[ast.stmt]) -> Iterator[str]:
    yield from (i.argval for i in dis.get_instructions(code) if i.opname == "STORE_GLOBAL")
    for node in in_scope(statements):
        yield from node.names if isinstance(node, ast.Global) else ()


class _Detached(ast.NodeTransformer):
    """Takes out of statements what holds only in their own function."""

    def __init__(self, code: CodeType) -> None:
        self._code = code

    def visit(self, node: ast.AST) -> Any:
        if isinstance(node, ast.Global | ast.Nonlocal):
            return ast.copy_location(ast.Pass(), node)
        if isinstance(node, ast.AnnAssign):
            node.simple = 0
        match node:
            case ast.Call(ast.Name("super"), []) if "__class__" in self._code.co_freevars:
                node.args = [
                    ast.Name(n, ast.Load()) for n in ("__class__", self._code.co_varnames[0])
                ]
        return node if isinstance(node, Scope) else self.generic_visit(node)


def _renamed(code: CodeType, old: str, new: str) -> CodeType:
    """With the qualified names that it and its inner functions have in their own place."""
    constants = (_renamed(c, old, new) if type(c) is CodeType else c for c in code.co_consts)
    name = new + code.co_qualname.removeprefix(old)
    return code.replace(co_qualname=name, co_consts=tuple(constants))


def hook_call(at: ast.stmt, argument: int = 0) -> ast.stmt:
    """A statement that calls whatever `with_hook` puts into the compiled code."""
    call = ast.Expr(ast.Call(ast.Constant(_MARKER), [ast.Constant(argument)], []))
    for node in ast.walk(call):
        vars(node).update(lineno=at.lineno, end_lineno=at.lineno)
        vars(node).update(col_offset=at.col_offset, end_col_offset=at.col_offset)
    return call


def with_hook(code: CodeType, hook: Callable[[int], object]) -> CodeType:
    return code.replace(co_consts=tuple(hook if c == _MARKER else c for c in code.co_consts))


def compiled(module: ast.Module, file: str) -> CodeType:
    with warnings.catch_warnings(action="ignore"):
        return compile(ast.fix_missing_locations(module), file, "exec", dont_inherit=True)


def nested_in(code: CodeType) -> Iterator[CodeType]:
    """Each function and class that it defines, at any depth, outer ones first."""
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield constant
            yield from nested_in(constant)


def in_scope(nodes: Iterable[ast.AST]) -> Iterator[ast.AST]:
    """These nodes and their parts, but not the insides of functions and classes."""
    for node in nodes:
        yield node
        if not isinstance(node, Scope | ast.Lambda):
            yield from in_scope(ast.iter_child_nodes(node))


def bound_by(statements: Iterable[ast.AST]) -> set[str]:
    names = set()
    for node in in_scope(statements):
        match node:
            case ast.Name(name, ast.Store() | ast.Del()):
                names.add(name)
            case ast.FunctionDef(name) | ast.AsyncFunctionDef(name) | ast.ClassDef(name):
                names.add(name)
            case ast.alias(name, other):
                names.add(other or name.partition(".")[0])
    return names


def blocks_of(statement: ast.stmt) -> Iterator[list[ast.stmt]]:
    """The blocks of a compound statement that run in its own scope."""
    if not isinstance(statement, Scope):
        parts = [*getattr(statement, "handlers", ()), *getattr(statement, "cases", ())]
        for part in (statement, *parts):
            yield from (getattr(part, name, []) for name in ("body", "orelse", "finalbody"))


def index_at(block: Sequence[ast.stmt], line: int) -> int | None:
    return next((index for index, each in enumerate(block) if line in lines_of(each)), None)


def last_index_at(block: Sequence[ast.stmt], line: int) -> int | None:
    """Unlike `index_at` where semicolons put several statements on that line."""
    return max((index for index, each in enumerate(block) if line in lines_of(each)), default=None)


def lines_of(statement: ast.stmt) -> range:
    first = min(each.lineno for each in (statement, *getattr(statement, "decorator_list", ())))
    return range(first, (statement.end_lineno or statement.lineno) + 1)


def definition_of(code: CodeType, tree: ast.Module) -> ast.Module | ast.FunctionDef | None:
    if code.co_name == "<module>":
        return tree
    for node in ast.walk(tree):
        is_named = isinstance(node, ast.FunctionDef) and node.name == code.co_name
        if is_named and lines_of(node).start == code.co_firstlineno:  # type: ignore[arg-type]
            return node  # type: ignore[return-value]
    return None
