"""Which earlier lines of a function fed a new tensor, read from its source.

Numbers that leave torch through `.item()`, `.tolist()` or numpy cannot be followed. But when
`torch.tensor(total)` uses a name that such a line assigned, that is evidence of the same flow.
"""

import ast
import re
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

from ....frames import Snapshot, held_items
from ..holding import HeldTensor

#: Attributes that tell nothing of a tensor's values.
_METADATA = frozenset({"shape", "size", "dtype", "device", "ndim", "dim", "numel", "requires_grad"})
_ADDERS = frozenset({"append", "extend", "insert", "add", "update", "appendleft"})
_Scope = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef


@dataclass
class Origin:
    snapshot: Snapshot
    lines: set[int] = field(default_factory=set)
    #: Ids of the tensors of a graph whose numbers were copied with no op to show for it.
    copied: list[int] = field(default_factory=list)
    #: Ids of the tensors outside any graph whose numbers were used.
    loose: list[int] = field(default_factory=list)

    def includes(self, other: Snapshot) -> bool:
        """Whether that moment was in the same call, in the expression or on one of the lines."""
        own = self.snapshot.info.span(self.snapshot.lasti)
        for each in other:
            if each.call is self.snapshot.call and (span := each.info.span(each.lasti)) and own:
                start, end = (span.line, span.column), (span.end_line, span.end_column)
                inside = (own.line, own.column) <= start and end <= (own.end_line, own.end_column)
                return inside or span.line in self.lines
        return False


def trace(snapshot: Snapshot) -> Origin:
    blamed = snapshot.blamed()
    origin = Origin(blamed or snapshot)
    found = _call_of(blamed)
    if blamed is None or found is None:
        return origin
    call, scope = found
    arguments = [*call.args[:1], *(k.value for k in call.keywords if k.arg == "data")]
    names = {name for argument in arguments for name in _read(argument)}
    copying = set(names)
    variables = dict(zip(blamed.names, blamed.values, strict=True))
    # The flow into a tensor is on the tape: only other values are followed through the source.
    tensors = {name for name, value in variables.items() if type(value) is HeldTensor}
    assignments = list(_assignments(scope))
    while fresh := [each for each in assignments if each[0] & (names - tensors)]:
        for each in fresh:
            _, value, statement = each
            assignments.remove(each)
            origin.lines.update(range(statement.lineno, (statement.end_lineno or 0) + 1))
            names |= set(_read(value))
            if ".tolist()" in ast.unparse(value):
                copying |= set(_read(value))
    held = [each for name in copying for each in held_items(variables.get(name))]
    origin.copied = [each.identity for each in held if type(each) is HeldTensor and each.attached]
    used = [variables[name] for name in names & tensors]
    origin.loose = [each.identity for each in used if not each.attached]
    return origin


@lru_cache(maxsize=4)
def _parse(source: str) -> ast.Module | None:
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(source)
    except (SyntaxError, ValueError, RecursionError):
        return None


def called(snapshot: Snapshot | None) -> str | None:
    """The name of what the blamed line was calling: `logdet` for `torch.logdet(w)`."""
    found = _call_of(snapshot and snapshot.blamed())
    function = found and found[0].func
    return getattr(function, "attr", None) or getattr(function, "id", None)


def assigned(snapshot: Snapshot | None) -> str | None:
    """The variable or attribute that the blamed line assigns to."""
    match = re.match(r"\s*([\w.]+)(\[[^=]*\])?\s*[-+*/]?=[^=]", snapshot.text() if snapshot else "")
    return match[1] if match else None


def _call_of(blamed: Snapshot | None) -> tuple[ast.Call, Any] | None:
    span = blamed and blamed.info.span(blamed.lasti)
    tree = blamed and _parse("".join(blamed.info.source()))
    return _find(tree, tree, tuple(span)) if span and tree else None


def _find(node: Any, scope: Any, span: tuple[int, ...]) -> tuple[ast.Call, Any] | None:
    """The call that ends where the span does, and the function or module around it."""
    for child in ast.iter_child_nodes(node):
        if getattr(child, "lineno", 0) > span[1] or getattr(child, "end_lineno", span[0]) < span[0]:
            continue
        if isinstance(child, ast.Call) and (child.end_lineno, child.end_col_offset) == span[1::2]:
            return child, scope
        if found := _find(child, child if isinstance(child, _Scope) else scope, span):
            return found
    return None


def _read(node: ast.AST) -> Iterator[str]:
    """The names whose values an expression uses; `self.losses` counts as one name."""
    if isinstance(node, ast.Attribute):
        if node.attr in _METADATA:
            return
        if isinstance(node.value, ast.Name) and node.value.id == "self":
            yield f"self.{node.attr}"
            return
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Name) and node.func.id == "len":
        return
    if isinstance(node, ast.Name):
        yield node.id
    for child in ast.iter_child_nodes(node):
        if not (isinstance(node, ast.Call) and child is node.func and isinstance(child, ast.Name)):
            yield from _read(child)


def _assignments(scope: ast.AST) -> Iterator[tuple[set[str], ast.AST, ast.stmt]]:
    """For each statement that puts a value under a name: those names, the value, the statement."""
    for node in ast.iter_child_nodes(scope):
        match node:
            case ast.Assign(targets=targets, value=value):
                yield {name for each in targets for name in _written(each)}, value, node
            case ast.AugAssign(target=target, value=value):
                yield set(_written(target)), value, node
            case ast.AnnAssign(target=target, value=ast.expr() as value):
                yield set(_written(target)), value, node
            case ast.Expr(ast.Call(ast.Attribute(value=target, attr=attr), [*_, value])) if (
                attr in _ADDERS
            ):
                yield set(_written(target)), value, node
            case _ if not isinstance(node, _Scope):
                yield from _assignments(node)


def _written(target: ast.AST) -> Iterator[str]:
    if isinstance(target, ast.Subscript):
        yield from _written(target.value)
    else:
        yield from _read(target)
