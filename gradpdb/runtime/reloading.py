"""Load edited source files into the running process, without running them again.

Each live function gets its new code, so methods, closures and decorated functions all follow.
"""

import ast
import gc
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import compress
from types import CellType, CodeType, FrameType, FunctionType, GeneratorType
from typing import Any

from .. import frames
from ..model import Stack
from ..model.mending import Edit, Fate
from ..source import blocks, edits
from ..source.edits import Alignment, Function, Version
from .live_frames import frames_from, tie_source
from .splice import is_stand_in

_CONSTRUCTORS = ("__init__", "__new__", "__post_init__")
#: Python 3.12 starts with a few hundred objects frozen. A program that freezes has far more.
_FROZEN_BY_PYTHON = 2000
#: Each file's text as the process has it.
_loaded: dict[str, Sequence[str]] = {}
_reloaded: dict[str, Version] = {}
_modules_seen = 0


def note_sources(stacks: Iterable[Stack] = ()) -> None:
    """Before any edit: read the user's files that are new to us, and those of these frames."""
    global _modules_seen
    for frame in (frame for stack in stacks for frame in stack):
        if frame.source and frame.owner != "framework":
            _loaded.setdefault(frame.file, frame.source)
    files = [each.f_code.co_filename for each in frames_from(sys._getframe())]
    if len(sys.modules) != _modules_seen:
        _modules_seen = len(sys.modules)
        files += [file for file, _ in _namespaces()]
    for file in files:
        if file not in _loaded and file.endswith(".py") and frames.owner_of(file) == "user":
            with suppress(OSError, SyntaxError):
                _loaded[file] = edits.read_source(file)


def version_of(file: str) -> Version | None:
    """None if the file has never been loaded again."""
    return _reloaded.get(file)


def reload() -> list[Edit]:
    """Apply what has changed on disk. If any file has a SyntaxError, nothing is applied."""
    pairs = []
    for file, lines in _loaded.items():
        with suppress(OSError):  # deleted, or being saved: its code stays as it is
            if (now := edits.read_source(file)) != list(lines):
                pairs.append((_reloaded.get(file) or Version(file, lines), Version(file, now)))
    found: list[Edit] = []
    for old, new in pairs:
        frames.pin_source(new.file, new.lines)
        found += sorted(_FileReload(old, new).apply(), key=lambda each: each.line)
        _loaded[new.file], _reloaded[new.file] = new.lines, new
    return list(dict.fromkeys(found))


def _namespaces() -> Iterator[tuple[str, dict[str, Any]]]:
    for module in list(sys.modules.values()):
        with suppress(AttributeError, TypeError):  # not through a lazy module's `__getattr__`
            namespace = object.__getattribute__(module, "__dict__")
            if type(file := namespace.get("__file__")) is str:
                yield file, namespace


def _functions_and_generators() -> list[Any]:
    """All that are alive. The collector does not list those that `gc.freeze` has set aside."""
    is_frozen = gc.get_freeze_count() > _FROZEN_BY_PYTHON
    if is_frozen:
        gc.collect()  # or what is garbage now would be frozen too
        gc.unfreeze()
    found = gc.get_objects()
    if is_frozen:
        gc.freeze()
    ids = {id(FunctionType), id(GeneratorType)}  # hashing a class may run the program's code
    return list(compress(found, map(ids.__contains__, map(id, map(type, found)))))


class _FileReload:
    """The changes to one file."""

    def __init__(self, old: Version, new: Version) -> None:
        self._old, self._new, file = old, new, new.file
        self._functions: list[FunctionType] = []
        self._running: list[FrameType] = list(frames_from(sys._getframe()))
        for each in _functions_and_generators():
            if type(each) is FunctionType and each.__code__.co_filename == file:
                self._functions += [] if is_stand_in(each.__code__) else [each]
            elif type(each) is GeneratorType and each.gi_code.co_filename == file and each.gi_frame:
                self._running.append(each.gi_frame)
        self._running = [each for each in self._running if each.f_code.co_filename == file]
        spaces = [space for name, space in _namespaces() if name == file]
        spaces += [each.f_globals for each in self._running]
        self._spaces = {
            id(each): each for each in spaces or (f.__globals__ for f in self._functions)
        }
        self._targets = {each: new.counterpart(old, each.__code__) for each in self._functions}
        kept: dict[Function, set[str]] = defaultdict(set)
        for function, node in self._targets.items():
            if node is not None and function.__closure__:
                kept[node].update(function.__code__.co_freevars)
        self._codes = new.compiled({node: sorted(names) for node, names in kept.items()})

    def apply(self) -> Iterator[Edit]:
        for namespace in self._spaces.values():
            yield from self._statements(self._old.tree.body, self._new.tree.body, namespace, None)
        for function, node in self._targets.items():
            yield from self._update(function, node)
        for frame in self._running:
            yield from self._still_running(frame.f_code)

    def _edit(self, fate: Fate, name: str, line: int, detail: str = "") -> Edit:
        return Edit(fate, name.replace(".<locals>", ""), self._new.file, line, detail)

    def _update(self, function: FunctionType, node: Function | None) -> Iterator[Edit]:
        name, was = function.__code__.co_qualname, self._old.definition(function.__code__)
        if node is None or (code := self._codes.get(node)) is None:
            after = map(ast.dump, self._new.functions.get(edits.name_of(function.__code__), ()))
            if was is not None and ast.dump(was) not in after:
                yield self._edit(Fate.NOT_FOUND, name, was.lineno)
            return
        if code.co_freevars != function.__code__.co_freevars:
            odd = sorted(set(code.co_freevars) ^ set(function.__code__.co_freevars))
            yield self._edit(Fate.NEW_FREE_VARIABLE, name, node.lineno, ", ".join(odd))
            return
        try:
            _set_defaults(function, was, node)
        except Exception as error:
            yield self._edit(Fate.RAISED, name, node.lineno, _text_of(error))
            return
        tie_source(code, self._new.lines, function.__globals__)
        function.__code__ = code
        if was is not None and not edits.have_same_decorators(was, node):
            yield self._edit(Fate.DECORATORS, name, node.lineno)
        if was is None or edits.differs(was, node):
            fate = Fate.CONSTRUCTOR if code.co_name in _CONSTRUCTORS else Fate.LOADED
            yield self._edit(fate, name, node.lineno)

    def _still_running(self, code: CodeType) -> Iterator[Edit]:
        was, node = self._old.definition(code), self._new.counterpart(self._old, code)
        if isinstance(was, ast.FunctionDef) and isinstance(node, ast.FunctionDef):
            for line in edits.changed_lines(was.body, node.body):
                yield self._edit(Fate.RUNNING, code.co_qualname, line)

    def _statements(
        self, old: list[ast.stmt], new: list[ast.stmt], namespace: dict[str, Any], cls: Any
    ) -> Iterator[Edit]:
        """Those of the module, or of the class `cls`."""
        for before, after, line in Alignment(old, new).pairs():
            if before is None and after is not None:
                yield from self._add(after, blocks.bound_by(old), namespace, cls)
            elif before is None or after is None:
                if not isinstance(before, blocks.Scope | ast.Import | ast.ImportFrom):
                    yield self._edit(Fate.ALREADY_RUN, "", line)
            elif isinstance(before, ast.ClassDef) and isinstance(after, ast.ClassDef):
                inner = (namespace if cls is None else vars(cls)).get(after.name)
                if isinstance(inner, type):
                    yield from self._statements(before.body, after.body, namespace, inner)
                if not edits.have_same_decorators(before, after):
                    yield self._edit(Fate.ALREADY_RUN, "", line)
            elif edits.is_main_guard(before) and edits.is_main_guard(after):
                if namespace.get("__name__") == "__main__":
                    yield from self._statements(before.body, after.body, namespace, cls)
            else:
                for changed in edits.changed_lines([before], [after]):
                    yield self._edit(Fate.ALREADY_RUN, "", changed)

    def _add(
        self, statement: ast.stmt, known: set[str], namespace: dict[str, Any], cls: Any
    ) -> Iterator[Edit]:
        """A statement that is new or changed. Only definitions and constants are run."""
        names, line = blocks.bound_by([statement]), statement.lineno
        label = ", ".join(sorted(names if cls is None else (f"{cls.__name__}.{n}" for n in names)))
        if isinstance(statement, blocks.Scope) and names <= known:
            return  # it has only moved
        if not edits.only_defines(statement, is_new=names.isdisjoint({*known, *namespace})):
            if not edits.is_docstring(statement):
                yield self._edit(Fate.ALREADY_RUN, "", line)
            return
        made = namespace if cls is None else {}
        try:
            if cls is not None and isinstance(statement, ast.FunctionDef):
                made[statement.name] = self._method(statement, namespace, cls)
            else:
                code = blocks.compiled(ast.Module([statement], []), self._new.file)
                tie_source(code, self._new.lines, namespace)
                exec(code, namespace, made)
            for name in () if cls is None else names & made.keys():
                setattr(cls, name, made[name])
        except Exception as error:
            yield self._edit(Fate.RAISED, label, line, _text_of(error))
        else:
            is_field = (
                hasattr(cls, "__dataclass_fields__") and names <= cls.__dataclass_fields__.keys()
            )
            yield self._edit(Fate.CONSTRUCTOR if is_field else Fate.LOADED, label, line)

    def _method(self, node: ast.FunctionDef, namespace: dict[str, Any], cls: type) -> object:
        code = self._codes[node]
        tie_source(code, self._new.lines, namespace)
        cells = tuple(CellType(cls) for _ in code.co_freevars)  # for `super()`
        function: Any = FunctionType(code, namespace, closure=cells)
        _set_defaults(function, None, node)
        for decorator in reversed(node.decorator_list):
            function = _evaluate(decorator, namespace, vars(cls))(function)
        return function


def _set_defaults(function: FunctionType, was: Function | None, node: Function) -> None:
    """One that is written as before keeps its value."""
    before = {} if was is None else edits.defaults_of(was)
    values = dict(zip(before, function.__defaults__ or (), strict=False))
    values |= function.__kwdefaults__ or {}
    defaults = {
        name: values[name]
        if name in values and name in before and ast.dump(before[name]) == ast.dump(written)
        else _evaluate(written, function.__globals__, {})
        for name, written in edits.defaults_of(node).items()
    }
    named = {each.arg for each in node.args.kwonlyargs}
    function.__defaults__ = tuple(v for name, v in defaults.items() if name not in named) or None
    function.__kwdefaults__ = {name: v for name, v in defaults.items() if name in named} or None


def _evaluate(expression: ast.expr, namespace: dict[str, Any], local: Any) -> Any:
    return eval(compile(ast.Expression(expression), "<edit>", "eval"), namespace, dict(local))


def _text_of(error: Exception) -> str:
    return f"{type(error).__name__}: {error}"
