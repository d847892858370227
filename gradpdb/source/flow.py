"""Which earlier lines of a function fed the first argument of the running call.

Numbers that leave a framework through `.item()`, `.tolist()` or numpy cannot be followed at run
time. But when `torch.tensor(total)` uses a name that such a line assigned, that is evidence of
the same flow.
"""

import ast
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field

from ..model import Frame
from .tree import Definition, running

#: Attributes that tell nothing of a tensor's values.
METADATA = frozenset(
    {
        "shape",
        "size",
        "dtype",
        "device",
        "ndim",
        "dim",
        "numel",
        "requires_grad",
        "layout",
        "is_cuda",
    }
)
_ADDERS = frozenset({"append", "extend", "insert", "add", "update", "appendleft"})


@dataclass
class Flow:
    """What fed an argument."""

    #: The lines of the assignments on the way.
    lines: set[int] = field(default_factory=set)
    #: Every name whose value went into it.
    names: set[str] = field(default_factory=set)
    #: The names whose numbers were copied as they are: directly, or through `.tolist()`.
    copied: set[str] = field(default_factory=set)


def flow_into(
    frame: Frame | None, stop_at: Collection[str] = (), every_operand: bool = False
) -> Flow:
    """Follow assignments backwards from the argument, but not those to the names in `stop_at`.

    With `every_operand`, start from all that the running call or operator reads.
    """
    found = running(frame)
    arguments: list[ast.AST] = []
    if found is None:
        return Flow()
    if every_operand:
        arguments = [found.node]
    elif isinstance(call := found.node, ast.Call):
        arguments = [*call.args[:1], *(each.value for each in call.keywords if each.arg == "data")]
    names = {name for argument in arguments for name in _read(argument)}
    flow = Flow(names=names, copied=set(names))
    assignments = list(assignments_in(found.scopes[0]))
    while fresh := [each for each in assignments if each[0] & names.difference(stop_at)]:
        for each in fresh:
            _, value, statement = each
            assignments.remove(each)
            flow.lines.update(range(statement.lineno, (statement.end_lineno or 0) + 1))
            names.update(_read(value))
            if any(isinstance(p, ast.Attribute) and p.attr == "tolist" for p in ast.walk(value)):
                flow.copied.update(_read(value))
    return flow


def _read(node: ast.AST) -> Iterator[str]:
    """The names whose values an expression uses; `self.losses` counts as one name."""
    if isinstance(node, ast.Attribute):
        if node.attr in METADATA:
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


def assignments_in(scope: ast.AST) -> Iterator[tuple[set[str], ast.AST, ast.stmt]]:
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
            case _ if not isinstance(node, Definition):
                yield from assignments_in(node)


def _written(target: ast.AST) -> Iterator[str]:
    if isinstance(target, ast.Subscript):
        yield from _written(target.value)
    else:
        yield from _read(target)
