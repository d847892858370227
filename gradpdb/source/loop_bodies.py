"""Compile the edited body of a loop, to be run in place of the one that a running call has."""

import ast
import copy
import dis
from collections.abc import Callable, Iterator, Sequence
from types import CodeType

from ..model.mending import CannotMendError, Refusal
from . import blocks
from .blocks import Loop, blocks_of
from .steps import StepStatements


def compile_body(
    old: StepStatements, new: StepStatements, start: int, leave: Callable[[int], object]
) -> CodeType:
    """The new body of the step's loop, from its statement `start` on.

    It cannot end the running loop or call by itself. So where it has a `break` or a `return`, it
    calls `leave` with the offset of the same statement in the running code.
    """
    assert old.loop is not None and new.loop is not None
    twins = {ast.dump(each): _offset_of(old.code, each) for each in _plain_exits(old.loop.body)}

    def convert(block: list[ast.stmt], is_inner_loop: bool) -> None:
        for index, each in enumerate(block):
            if isinstance(each, ast.Return) or (isinstance(each, ast.Break) and not is_inner_loop):
                if (offset := twins.get(ast.dump(each))) is None:
                    raise CannotMendError(Refusal.LOOP_HAS_NEW_EXIT, each.lineno)
                block[index] = blocks.hook_call(each, offset)
            for inner in blocks_of(each):
                convert(inner, is_inner_loop or (isinstance(each, Loop) and inner is each.body))

    body = copy.deepcopy(new.loop.body[start:])
    for node in blocks.in_scope(body):
        if isinstance(node, ast.Yield | ast.YieldFrom | ast.Await):
            raise CannotMendError(Refusal.LOOP_HAS_NEW_EXIT, node.lineno)
    convert(body, False)
    return blocks.with_hook(blocks.compile_apart(old.code, body, new.first_line), leave)


def _plain_exits(block: Sequence[ast.stmt]) -> Iterator[ast.stmt]:
    """Those under nothing but `if`: Python does not jump into any other block."""
    for each in block:
        if isinstance(each, ast.Return | ast.Break) and each.lineno == each.end_lineno:
            yield each
        elif isinstance(each, ast.If):
            yield from _plain_exits([*each.body, *each.orelse])


def _offset_of(code: CodeType, statement: ast.stmt) -> int | None:
    first = (statement.lineno, statement.col_offset)
    last = (statement.end_lineno or 0, statement.end_col_offset or 0)
    for each in dis.get_instructions(code):
        place = each.positions
        if place and first <= (place.lineno or 0, place.col_offset or 0) < last:
            return each.offset
    return None
