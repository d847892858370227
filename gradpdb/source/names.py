"""The variables that tell a reader which moment a frame is at."""

import ast

from ..model import Frame
from .tree import Definition, evaluated, running


def names_on_line(frame: Frame, most_lines: int) -> list[str]:
    """The variables on the first lines of the running expression, in the order they are written."""
    found = running(frame)
    if found is None:
        return []
    first, last = (frame.span.line, frame.span.end_line) if frame.span else (frame.line,) * 2
    lines = range(first, min(last + 1, first + most_lines))
    return _in_order([each for each in _names(found.statement) if each.lineno in lines])


def loop_variables(frame: Frame) -> list[str]:
    """The targets of the loops and comprehensions around the running line, outermost first."""
    found = running(frame)
    targets: list[ast.expr] = []
    for node in found.path if found else ():
        match node:
            case ast.For(target=target) | ast.AsyncFor(target=target):
                targets.append(target)
            case ast.ListComp() | ast.SetComp() | ast.DictComp() | ast.GeneratorExp():
                targets += [each.target for each in node.generators]
            case _ if isinstance(node, Definition):
                targets.clear()
    return [name for target in targets for name in _in_order(_names(target))]


def _names(node: ast.AST) -> list[ast.Name]:
    return [each for each in evaluated(node) if isinstance(each, ast.Name)]


def _in_order(names: list[ast.Name]) -> list[str]:
    return [each.id for each in sorted(names, key=lambda each: (each.lineno, each.col_offset))]
