"""Tell whether the program spells out a NaN or an inf, and so means it."""

import ast
import math
from collections.abc import Iterator

from ..model import Frame
from .tree import Definition, Running, evaluated, last_name, running

#: As `math`, numpy, torch and JAX name them.
_CONSTANTS = frozenset({"inf", "nan", "Inf", "NaN", "NAN", "NINF", "PINF", "infty", "Infinity"})
_MOST_ALIASES = 4


def writes_out_nonfinite(frame: Frame | None) -> bool:
    """Whether the running expression holds `float("nan")`, `math.inf`, or a constant set to one."""
    found = running(frame)
    if found is None:
        return False
    is_store = isinstance(getattr(found.node, "ctx", None), ast.Store)
    parts = evaluated(found.statement if is_store else found.node)
    return any(_is_nonfinite(each, found, _MOST_ALIASES) for each in parts)


def spells_nonfinite(text: str) -> bool:
    """Whether `float(text)` is NaN or inf."""
    try:
        return not math.isfinite(float(text))
    except ValueError:
        return False


def _is_nonfinite(node: ast.AST, found: Running, aliases: int) -> bool:
    match node:
        case ast.Constant(value=float(number)):
            return not math.isfinite(number)  # such as 1e999
        case ast.UnaryOp(op=ast.USub() | ast.UAdd(), operand=operand):
            return _is_nonfinite(operand, found, aliases)
        case ast.Call(func=function, args=[ast.Constant(value=str(text))]):
            return (last_name(function) or "").startswith("float") and spells_nonfinite(text)
        case ast.alias(name=name):
            return name in _CONSTANTS
        case ast.Attribute(value=ast.Name(id=owner), attr=name) if name in _CONSTANTS:
            # No binding at all is an import too: in a notebook, an earlier cell made it.
            return all(isinstance(each, ast.alias) for each in _bindings(owner, found))
        case ast.Name(id=name, ctx=ast.Load()) if aliases:
            values = _bindings(name, found)
            return bool(values) and all(_is_nonfinite(v, found, aliases - 1) for v in values)
    return False


def _bindings(name: str, found: Running) -> list[ast.AST]:
    """What is given to a name, in the nearest scope that gives it anything."""
    in_scopes = (list(_given_to(name, scope)) for scope in found.scopes)
    return next(filter(None, in_scopes), [])


def _given_to(name: str, scope: ast.AST) -> Iterator[ast.AST]:
    """The value of a plain assignment, the alias of an import, or else the name being bound."""
    for node in ast.iter_child_nodes(scope):
        match node:
            case ast.Assign([ast.Name(id=bound)], value) if bound == name:
                yield value
            case ast.AnnAssign(ast.Name(id=bound), value=ast.expr() as value) if bound == name:
                yield value
            case ast.Name(id=bound, ctx=ast.Store()) | ast.arg(arg=bound) if bound == name:
                yield node
            case ast.alias() if (node.asname or node.name.partition(".")[0]) == name:
                yield node
            case _ if not isinstance(node, Definition | ast.Lambda):
                yield from _given_to(name, node)
