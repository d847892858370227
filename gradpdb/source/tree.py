"""Find the piece of syntax that a frame is running.

The `executing` library does this for live frames, from the file on disk. gradpdb's frames have
ended or come from a dump, and carry the text that the file had when they ran.
"""

import ast
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache

from ..model import Frame, Span

Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef


@dataclass(frozen=True)
class Running:
    """The syntax that a frame is running, with all that encloses it."""

    #: From the module down to the running expression or statement.
    path: tuple[ast.AST, ...]

    @property
    def node(self) -> ast.AST:
        return self.path[-1]

    @property
    def statement(self) -> ast.stmt:
        return next(each for each in reversed(self.path) if isinstance(each, ast.stmt))

    @property
    def scopes(self) -> list[ast.AST]:
        """The definitions around it, innermost first, and last the module."""
        return [each for each in reversed(self.path) if isinstance(each, Definition | ast.Module)]


def parse(source: Sequence[str]) -> ast.Module | None:
    """The tree is shared between callers, who must not change it."""
    return _parse("".join(source))


def running(frame: Frame | None) -> Running | None:
    if frame is None or not 0 < frame.line <= len(frame.source):
        return None
    span = frame.span
    if span is None:  # Python was told to keep no columns: take the line's first character
        text = frame.source[frame.line - 1]
        column = len(text) - len(text.lstrip())
        whole = _running("".join(frame.source), Span(frame.line, frame.line, column, column))
        return whole and Running(whole.path[: whole.path.index(whole.statement) + 1])
    return _running("".join(frame.source), span)


def evaluated(node: ast.AST) -> Iterator[ast.AST]:
    """A node and its parts, without the block under a `for`, a `with` or the like."""
    yield node
    for child in ast.iter_child_nodes(node):
        if not isinstance(child, ast.stmt):
            yield from evaluated(child)


def last_name(expression: ast.expr) -> str | None:
    """`logdet` for both `torch.logdet` and `logdet`."""
    match expression:
        case ast.Attribute(attr=name) | ast.Name(id=name):
            return name
    return None


@lru_cache(maxsize=8)
def _parse(text: str) -> ast.Module | None:
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(text)
    except (SyntaxError, ValueError, RecursionError):
        return None


@lru_cache(maxsize=64)
def _running(text: str, span: Span) -> Running | None:
    tree = _parse(text)
    path = () if tree is None else _path(tree, span)
    return Running(path) if len(path) > 1 else None


def _path(tree: ast.Module, span: Span) -> tuple[ast.AST, ...]:
    path: list[ast.AST] = [tree]
    while inner := next((each for each in _placed(path[-1]) if _covers(each, span)), None):
        path.append(inner)
    return tuple(path)


def _placed(node: ast.AST) -> Iterator[ast.expr | ast.stmt]:
    """The nearest parts of a node that are expressions or statements."""
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.expr | ast.stmt):
            yield child
        else:
            yield from _placed(child)


def _covers(node: ast.expr | ast.stmt, span: Span) -> bool:
    first = node.decorator_list[0] if isinstance(node, Definition) and node.decorator_list else node
    starts_before = (first.lineno, first.col_offset) <= (span.line, span.column)
    end = (node.end_lineno or 0, node.end_col_offset or 0)
    return starts_before and (span.end_line, span.end_column) <= end
