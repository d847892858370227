"""Compare two versions of a file: what differs, and which parts belong together."""

import ast
import copy
import re
import tokenize
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from difflib import SequenceMatcher
from types import CodeType
from typing import TypeGuard

from . import blocks
from .blocks import Loop, Scope, blocks_of, lines_of
from .steps import StepStatements, written_by

Function = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
_BLOCKS = ("body", "orelse", "finalbody", "handlers", "cases")
_COMPREHENSION = re.compile(r"<(listcomp|setcomp|dictcomp|genexpr)>\.")


def read_source(file: str) -> list[str]:
    """As Python reads it. Raises OSError, or SyntaxError for bytes that its encoding lacks."""
    try:
        with tokenize.open(file) as opened:
            return opened.readlines()
    except (UnicodeError, SyntaxError) as error:
        raise SyntaxError(str(error), (file, None, None, None)) from None


class Version:
    """One version of a file. Making it raises SyntaxError if it does not compile."""

    def __init__(self, file: str, lines: Sequence[str]) -> None:
        self.file, self.lines = file, lines
        try:
            self.tree = ast.parse("".join(lines), file)
        except ValueError as error:  # a null byte
            raise SyntaxError(str(error), (file, None, None, None)) from None
        blocks.compiled(self.tree, file)
        #: By qualified name.
        self.functions: dict[str, list[Function]] = defaultdict(list)
        self._collect(self.tree, "")

    def _collect(self, parent: ast.AST, prefix: str) -> None:
        for node in ast.iter_child_nodes(parent):
            inner = prefix
            if isinstance(node, ast.ClassDef):
                inner = f"{prefix}{node.name}."
            elif isinstance(node, Function):
                name = prefix + getattr(node, "name", "<lambda>")
                self.functions[name].append(node)
                inner = f"{name}.<locals>."
            self._collect(node, inner)

    def definition(self, code: CodeType) -> Function | None:
        """The one that some code was compiled from, even if it has moved since."""
        found = self.functions.get(name_of(code), [])
        if len(found) > 1:
            found = [each for each in found if first_line(each) == code.co_firstlineno]
        return found[0] if len(found) == 1 else None

    def counterpart(self, old: "Version", code: CodeType) -> Function | None:
        """What the definition of some code has become in this version."""
        before, after = (each.functions.get(name_of(code), []) for each in (old, self))
        if len(before) <= 1 and len(after) == 1:
            return after[0]
        if (node := old.definition(code)) is None:
            return None
        same = [each for each in after if ast.dump(each) == ast.dump(node)]
        if len(before) == len(after):
            return after[before.index(node)]
        return same[0] if same else None

    def compiled(self, kept: dict[Function, Sequence[str]]) -> dict[Function, CodeType]:
        """The code of each function. `kept` names free variables that it must still have."""
        copies: dict[int, object] = {}
        tree = copy.deepcopy(self.tree, copies)
        for node, names in kept.items():
            _mention(copies[id(node)], names)
        codes = defaultdict(list)
        for code in blocks.nested_in(blocks.compiled(tree, self.file)):
            codes[name_of(code), code.co_firstlineno].append(code)
        return {
            node: found[0]
            for name, nodes in self.functions.items()
            for node in nodes
            if len(found := codes[name, first_line(node)]) == 1
        }


def _mention(function: object, names: Sequence[str]) -> None:
    """In code that never runs: the cells of a live closure are fixed, used or not."""
    never = ast.parse(f"None if 1 else ({', '.join(names)},)", mode="eval").body
    assert isinstance(never, ast.IfExp) and isinstance(function, Function)
    for node in ast.walk(never):
        ast.copy_location(node, function)
    if isinstance(function, ast.Lambda):
        never.body, function.body = function.body, never
    else:
        function.body.append(ast.copy_location(ast.Expr(never), function))


def name_of(code: CodeType) -> str:
    return _COMPREHENSION.sub("", code.co_qualname)


def first_line(function: Function) -> int:
    return function.lineno if isinstance(function, ast.Lambda) else lines_of(function).start


def differs(old: Function, new: Function) -> bool:
    """Its own code does. An inner function that it defines outside a loop speaks for itself."""
    if isinstance(old, ast.Lambda) or isinstance(new, ast.Lambda):
        return ast.dump(old) != ast.dump(new)
    return ast.dump(old.args) != ast.dump(new.args) or any(changed_lines(old.body, new.body))


def have_same_decorators(old: ast.AST, new: ast.AST) -> bool:
    before, after = (
        list(map(ast.dump, getattr(each, "decorator_list", ()))) for each in (old, new)
    )
    return before == after


def defaults_of(function: Function) -> dict[str, ast.expr]:
    """By parameter, positional ones first."""
    given = function.args
    positional = [*given.posonlyargs, *given.args]
    pairs = [
        *zip(positional[len(positional) - len(given.defaults) :], given.defaults, strict=True),
        *zip(given.kwonlyargs, given.kw_defaults, strict=True),
    ]
    return {parameter.arg: value for parameter, value in pairs if value is not None}


def _header(statement: ast.stmt) -> str:
    """What tells a statement from its neighbours: all of it but its blocks."""
    if isinstance(statement, Scope):
        return f"{type(statement).__name__} {statement.name}"
    bare = copy.copy(statement)
    vars(bare).update({name: [] for name in _BLOCKS if hasattr(statement, name)})
    return ast.dump(bare)


@dataclass
class Alignment:
    """Which statements of a block's new version stand for which of the old."""

    old: Sequence[ast.stmt]
    new: Sequence[ast.stmt]

    def _runs(self) -> Iterator[tuple[bool, range, range]]:
        old, new = (list(map(_header, each)) for each in (self.old, self.new))
        for tag, a, b, c, d in SequenceMatcher(None, old, new, autojunk=False).get_opcodes():
            if b - a == d - c:
                yield from (
                    (tag == "equal", range(a + n, a + n + 1), range(c + n, c + n + 1))
                    for n in range(b - a)
                )
            else:
                yield False, range(a, b), range(c, d)

    def span(self, index: int) -> range:
        """The new statements in the place of an old one, with any put in just before it."""
        start = 0
        for _, old, new in self._runs():
            if index in old:
                return range(start, new.stop)
            start = new.stop if old else start
        return range(start, len(self.new))

    def pairs(self) -> Iterator[tuple[ast.stmt | None, ast.stmt | None, int]]:
        """Statements with the same header in pairs, all others alone; each with a new line."""
        for is_same, old, new in self._runs():
            if is_same:
                yield self.old[old.start], self.new[new.start], self.new[new.start].lineno
            elif new:
                yield from ((None, self.new[index], self.new[index].lineno) for index in new)
            else:
                near = self.new[min(new.start, len(self.new) - 1)] if self.new else self.old[0]
                yield self.old[old.start], None, near.lineno


def changed_lines(
    old: Sequence[ast.stmt], new: Sequence[ast.stmt], in_loop: bool = False
) -> Iterator[int]:
    """Where the new version differs. Definitions count only in a loop, which makes them anew."""
    for before, after, line in Alignment(old, new).pairs():
        if before is None or after is None:
            yield line
        elif isinstance(before, Scope):
            if in_loop and ast.dump(before) != ast.dump(after):
                yield line
        elif len(inner := list(blocks_of(after))) != len(list(blocks_of(before))):
            yield line
        else:
            for pair in zip(blocks_of(before), inner, strict=True):
                yield from changed_lines(*pair, in_loop or isinstance(after, Loop))


def step_in(version: Version, step: StepStatements) -> StepStatements | None:
    """The statements that those of a step have become. None if they cannot be found."""
    definition: ast.Module | Function | None = version.tree
    if step.code.co_name != "<module>":
        definition = version.definition(step.code)
    if not isinstance(definition, ast.Module | ast.FunctionDef):
        return None
    old, new, around = step.definition.body, definition.body, []
    for depth, statement in enumerate(step.around):
        span = Alignment(old, new).span(old.index(statement))
        same = [new[index] for index in span if type(new[index]) is type(statement)]
        inside = step.around[depth + 1] if depth + 1 < len(step.around) else step.block[0]
        number, old = next(pair for pair in enumerate(blocks_of(statement)) if inside in pair[1])
        if not same or number >= len(inner := list(blocks_of(same[-1]))):
            return None
        new = inner[number]
        around.append(same[-1])
    start, forward, end = map(Alignment(old, new).span, (step.start, step.forward, step.end))
    if start.start >= end.stop:
        return None
    return replace(
        step,
        source=version.lines,
        tree=version.tree,
        definition=definition,
        around=tuple(around),
        block=new,
        start=start.start,
        forward=max(forward.stop - 1, start.start),
        end=end.stop - 1,
    )


def has_other_body(old: Loop, new: Loop) -> bool:
    return any(changed_lines(old.body, new.body, in_loop=True))


def place_for(name: str, shown: StepStatements, line: int, step: StepStatements) -> int | None:
    """Before which of a step's statements to put in a value that was corrected at a line.

    That is after the last one to write to the variable. None if the forward pass does so.
    """
    at = blocks.index_at(shown.block, line)
    stop = step.end if at is None else Alignment(shown.block, step.block).span(at).start
    writers = [n for n in range(step.start, stop) if name in written_by(step.block[n])]
    if writers and writers[-1] >= step.forward:
        return None
    return writers[-1] + 1 - step.start if writers else 0


def only_defines(statement: ast.stmt, is_new: bool) -> bool:
    """Whether to run it harms nothing. A name that is in use gets only a constant."""
    if isinstance(statement, Scope | ast.Import | ast.ImportFrom):
        return True
    if not isinstance(statement, ast.Assign | ast.AnnAssign):
        return False
    parts = list(blocks.in_scope([statement]))
    stores = (each for each in parts if isinstance(getattr(each, "ctx", None), ast.Store))
    makes = (ast.Call, ast.ListComp, ast.DictComp, ast.SetComp, ast.GeneratorExp)
    is_constant = not any(isinstance(each, makes) for each in parts)
    return all(isinstance(each, ast.Name | ast.Tuple) for each in stores) and (
        is_new or is_constant
    )


def is_docstring(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)


def is_main_guard(statement: ast.stmt) -> TypeGuard[ast.If]:
    match statement:
        case ast.If(ast.Compare(ast.Name("__name__"), [ast.Eq()], [ast.Constant("__main__")])):
            return True
    return False
