"""The variables that tell a reader which moment a frame is at."""

import ast

from ..model import Frame
from .tree import Definition, evaluated, last_name, running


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
    return [name for loop in _loops(frame) for name in _in_order(_names(loop.target))]


def counting_variables(frame: Frame) -> list[str]:
    """Those of `loop_variables` that come from a `range` or an `enumerate`, and so never repeat."""
    return [
        name
        for loop in _loops(frame)
        if _counts(loop.iter)
        for name in _in_order(_names(loop.target))[:1]
    ]


def _counts(iterable: ast.expr) -> bool:
    """Looks through wrappers, as in `tqdm(reversed(range(n)))`."""
    match iterable:
        case ast.Call(func=function, args=[first, *_]):
            return last_name(function) in ("range", "trange", "enumerate") or _counts(first)
    return False


def _loops(frame: Frame) -> list[ast.For | ast.AsyncFor | ast.comprehension]:
    found = running(frame)
    loops: list[ast.For | ast.AsyncFor | ast.comprehension] = []
    for node in found.path if found else ():
        match node:
            case ast.For() | ast.AsyncFor():
                loops.append(node)
            case ast.ListComp() | ast.SetComp() | ast.DictComp() | ast.GeneratorExp():
                loops += node.generators
            case _ if isinstance(node, Definition):
                loops.clear()
    return loops


def while_counters(frame: Frame) -> list[str]:
    """The names that the `while` loops around the running line count up or down."""
    found = running(frame)
    inner = found.path[found.path.index(found.scopes[0]) :] if found else ()
    steps = (each for loop in inner if isinstance(loop, ast.While) for each in loop.body)
    return [
        each.target.id
        for each in steps
        if isinstance(each, ast.AugAssign)
        and isinstance(each.target, ast.Name)
        and isinstance(each.value, ast.Constant)
    ]


def required_parameters(frame: Frame) -> list[str]:
    """Those of the running function that have no default: each call has to choose them."""
    found = running(frame)
    kinds = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
    functions = [each for each in found.path if isinstance(each, kinds)] if found else []
    own = [each for each in functions if getattr(each, "name", "<lambda>") == frame.function]
    if not own:
        return []
    arguments = own[-1].args
    positional = [each.arg for each in (*arguments.posonlyargs, *arguments.args)]
    return positional[: len(positional) - len(arguments.defaults)]


def _names(node: ast.AST) -> list[ast.Name]:
    return [each for each in evaluated(node) if isinstance(each, ast.Name)]


def _in_order(names: list[ast.Name]) -> list[str]:
    return [each.id for each in sorted(names, key=lambda each: (each.lineno, each.col_offset))]
