"""Find the literals of a source file that are bound to a secret name."""

import ast
import warnings
from collections.abc import Iterator

from .patterns import MAY_NAME, is_secret_name

#: Their last argument is a credential, even under a plain `key` or `token`.
_LOGINS = {"login", "authenticate", "HTTPBasicAuth"}


def secret_literals(source: str) -> Iterator[ast.Constant]:
    """The string literals of a file that are bound to a secret name."""
    if not MAY_NAME.search(source):
        return
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(source)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return  # the patterns for text still apply
    for node in ast.walk(tree):
        for name, value in _bindings(node):
            if is_secret_name(name):
                yield from _strings(value)


def _bindings(node: ast.AST) -> Iterator[tuple[object, ast.AST | None]]:
    match node:
        case ast.Assign(targets, value):
            for target in targets:
                if isinstance(target, ast.Tuple) and isinstance(value, ast.Tuple):
                    yield from zip(map(_name, target.elts), value.elts, strict=False)
                else:
                    yield _name(target), value
        case ast.AnnAssign(target=target, value=bound) | ast.NamedExpr(target=target, value=bound):
            yield _name(target), bound
        case ast.Dict(keys, items):
            yield from zip(map(_name, keys), items, strict=True)
        case ast.Call(function, args, keywords):
            login = _name(function) in _LOGINS
            for keyword in keywords:
                name: object = keyword.arg
                if name == "default" and args:  # of a command-line option
                    name = _name(args[-1])
                yield "password" if login and name in ("key", "token") else name, keyword.value
            yield from (("password", argument) for argument in args[-1:] if login)


def _name(node: ast.AST | None) -> object:
    match node:
        case ast.Name(name) | ast.Attribute(attr=name):
            return name
        case ast.Constant(value) | ast.Subscript(slice=ast.Constant(value)):
            return value
    return None


def _strings(node: ast.AST | None) -> Iterator[ast.Constant]:
    match node:
        case ast.Constant(str() | bytes() as value) if value:
            yield node
        case ast.Tuple(parts) | ast.List(parts) | ast.BoolOp(values=parts) | ast.Dict(values=parts):
            for part in parts:
                yield from _strings(part)
        case ast.IfExp(body=first, orelse=second) | ast.BinOp(left=first, right=second):
            yield from (*_strings(first), *_strings(second))
        case ast.Call(function, [_, default]) if _name(function) in ("get", "getenv"):
            yield from _strings(default)
