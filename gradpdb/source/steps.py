"""Find the statements of a script that make a training step."""

import ast
import copy
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from types import CodeType

from . import blocks
from .blocks import Loop, Scope, blocks_of, index_at, last_index_at, lines_of
from .tree import parse

_SUSPENDS = (ast.Yield, ast.YieldFrom, ast.Await)
#: Given a statement's lines and the variables that it names: whether it may be run again.
CanRepeat = Callable[[range, set[str]], bool]


@dataclass(eq=False)
class StepStatements:
    """Neighbouring statements of one block: a batch's preparation, a forward pass, and on."""

    code: CodeType
    source: Sequence[str]
    tree: ast.Module
    definition: ast.Module | ast.FunctionDef
    #: The compound statements around the block, outermost first.
    around: tuple[ast.stmt, ...]
    block: list[ast.stmt]
    #: Indices into the block: the first statement, that of the forward pass, and the last.
    start: int
    forward: int
    end: int

    @property
    def statements(self) -> list[ast.stmt]:
        return self.block[self.start : self.end + 1]

    @cached_property
    def lines(self) -> range:
        return range(self.opening.start, self.closing.stop)

    @cached_property
    def opening(self) -> range:
        return lines_of(self.block[self.start])

    @cached_property
    def closing(self) -> range:
        return lines_of(self.block[self.end])

    @property
    def forward_line(self) -> int:
        return self.block[self.forward].lineno

    @cached_property
    def names(self) -> list[str]:
        return sorted(_names_in(self.statements))

    @property
    def loop(self) -> Loop | None:
        """The innermost loop around it, in its own function."""
        return next((each for each in reversed(self.around) if isinstance(each, Loop)), None)

    @cached_property
    def given(self) -> set[str]:
        """The variables that each round is handed: the loop's, or the function's parameters."""
        if isinstance(self.loop, ast.For):
            return blocks.bound_by([self.loop.target])
        return set() if self.loop else set(self.code.co_varnames[: self.code.co_argcount])

    def prefetches(self, is_data: Callable[[str], bool]) -> list[ast.stmt]:
        """Assignments after the forward pass that fetch the next round's batch.

        Such a one binds data that the forward pass uses, and reads nothing that the step computes.
        `is_data` tells whether a variable holds arrays.
        """
        computed = set(filter(is_data, blocks.bound_by(self.statements)))
        used = _names_in(self.block[self.start : self.forward + 1])
        return [
            each
            for each in blocks.in_scope(self.block[self.forward + 1 : self.end + 1])
            if isinstance(each, ast.Assign)
            and not blocks.bound_by([each]).isdisjoint(used & computed)
            and computed.isdisjoint(_names_in([each.value]))
        ]

    @cached_property
    def compiled(self) -> CodeType:
        """Code that runs the statements once, as `blocks.compile_apart` makes it."""
        return blocks.compile_apart(self.code, self.statements, self.first_line)

    @property
    def first_line(self) -> int:
        return lines_of(self.definition).start if isinstance(self.definition, ast.stmt) else 1

    def pausing(self, hook: Callable[[int], object]) -> CodeType:
        """As `compiled`, but before each statement it calls `hook` with that one's number."""
        pairs = ((blocks.hook_call(each, n), each) for n, each in enumerate(self.statements))
        statements = [each for pair in pairs for each in pair]
        return blocks.with_hook(blocks.compile_apart(self.code, statements, self.first_line), hook)

    def shorter(self) -> Iterator[tuple["StepStatements", set[str]]]:
        """With ever less of the preparation. Each comes with the variables that the rest bound."""
        for start in range(self.start + 1, self.forward + 1):
            left_out = self.block[self.start : start]
            yield replace(self, start=start), blocks.bound_by(left_out)

    def announcing(self, hook: Callable[[int], object]) -> CodeType | None:
        """The function's code, with a call of `hook` where the step begins."""
        if self.code not in blocks.nested_in(blocks.compiled(self.tree, self.code.co_filename)):
            return None
        copies: dict[int, object] = {}
        tree = copy.deepcopy(self.tree, copies)
        block = copies[id(self.block)]
        assert isinstance(block, list)
        block.insert(self.start, blocks.hook_call(self.block[self.start]))
        place = (self.code.co_qualname, self.code.co_firstlineno)
        codes = blocks.nested_in(blocks.compiled(tree, self.code.co_filename))
        made = next(each for each in codes if (each.co_qualname, each.co_firstlineno) == place)
        # Its inner functions keep their identity: a step may be in one of them.
        own = {each: each for each in self.code.co_consts if isinstance(each, CodeType)}
        constants = (own.get(c, c) if isinstance(c, CodeType) else c for c in made.co_consts)
        return blocks.with_hook(made.replace(co_consts=tuple(constants)), hook)


def step_between(
    code: CodeType, source: Sequence[str], first: int, last: int, can_repeat: CanRepeat
) -> StepStatements | None:
    """From the line that made a graph's first node to that of its backward call, or its update.

    None if there is no source, or if those statements cannot be run apart from the rest.
    """
    tree = parse(source)
    definition = None if tree is None else blocks.definition_of(code, tree)
    if tree is None or definition is None or first > last:
        return None
    block, around = definition.body, []
    while True:
        start, end = index_at(block, first), last_index_at(block, last)
        if start is None or end is None:
            return None
        inner = blocks_of(block[start]) if start == end else ()
        both = (b for b in inner if None not in (index_at(b, first), index_at(b, last)))
        if (deeper := next(both, None)) is None:
            break
        around.append(block[start])
        block = deeper
    prepared = _with_preparations(block, start, end, can_repeat)
    step = StepStatements(
        code, source, tree, definition, tuple(around), block, prepared, start, end
    )
    return step if _stands_alone(step.statements, source, last) else None


def is_in_inner_loop(step: StepStatements, line: int) -> bool:
    nodes = blocks.in_scope(step.statements)
    return any(isinstance(each, Loop) and line in lines_of(each) for each in nodes)


def _with_preparations(block: list[ast.stmt], start: int, end: int, can_repeat: CanRepeat) -> int:
    """Go back over the statements that prepare the step's data, since a NaN may be born there."""
    for index in range(start - 1, -1, -1):
        statement = block[index]
        nodes = list(ast.walk(statement))
        if any(isinstance(each, (Scope, *_SUSPENDS, ast.Nonlocal, ast.Global)) for each in nodes):
            break
        if not can_repeat(lines_of(statement), _names_in([statement])):
            break
        if not _names_in(block[start : end + 1]).isdisjoint(written_by(statement)):
            start = index
    return start


def written_by(statement: ast.stmt) -> set[str]:
    return set(filter(None, map(_written_name, ast.walk(statement))))


def _written_name(node: ast.AST) -> str | None:
    """The variable behind `x = `, `x[i] = `, `x.a = `, or a method whose result is dropped."""
    if isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
        node = node.value.func
        if not isinstance(node, ast.Attribute):
            return None
    elif not isinstance(getattr(node, "ctx", None), ast.Store):
        return None
    while isinstance(node, (ast.Attribute, ast.Subscript, ast.Call)):
        node = node.func if isinstance(node, ast.Call) else node.value
    return node.id if isinstance(node, ast.Name) else None


def _stands_alone(statements: list[ast.stmt], source: Sequence[str], last: int) -> bool:
    first = statements[0]
    if source[first.lineno - 1].encode()[: first.col_offset].strip():
        return False  # it shares its line, and only lines can be told apart
    return not any(
        isinstance(each, _SUSPENDS) or (isinstance(each, Loop) and last in lines_of(each))
        for each in blocks.in_scope(statements)
    )


def _names_in(statements: Sequence[ast.AST]) -> set[str]:
    nodes = (node for each in statements for node in ast.walk(each))
    return {each.id for each in nodes if isinstance(each, ast.Name)}
