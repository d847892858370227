"""Changes to other people's modules, each with its undoing."""

import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_INHERITED = object()


def patch(undo: ExitStack, owner: Any, name: str, replacement: Any) -> None:
    """Set an attribute until `undo` closes. A later patch by someone else is left in place."""
    original = vars(owner).get(name, _INHERITED)
    setattr(owner, name, replacement)

    def restore() -> None:
        if vars(owner).get(name) is not replacement:
            return
        if original is _INHERITED:
            delattr(owner, name)
        else:
            setattr(owner, name, original)

    undo.callback(restore)


def for_each_subclass(undo: ExitStack, base: Any, then: Callable[[Any], None]) -> None:
    """Call `then` for every subclass that there is, and for each new one until `undo` closes."""

    def on_new(cls: Any, **settings: Any) -> None:
        super(base, cls).__init_subclass__(**settings)
        then(cls)

    classes = list(base.__subclasses__())
    for cls in classes:  # it grows meanwhile
        classes += [child for child in type.__subclasses__(cls) if child not in classes]
        then(cls)
    patch(undo, base, "__init_subclass__", classmethod(on_new))


def when_imported(undo: ExitStack, name: str, then: Callable[[], None]) -> None:
    """Call `then` now if the module is loaded, or else as soon as its import has finished."""
    if sys.modules.get(name) is not None:
        then()
        return
    watcher = _ImportWatcher(name, then)
    sys.meta_path.insert(0, watcher)
    undo.callback(watcher.retire)


class _ImportWatcher:
    """A finder that finds nothing itself, and calls back once one module has been imported."""

    def __init__(self, name: str, then: Callable[[], None]) -> None:
        self.name = name
        self.then: Callable[[], None] | None = then
        self.searching = False

    def retire(self) -> None:
        self.then = None
        # A new list: another thread's import may be going through the old one.
        sys.meta_path = [finder for finder in sys.meta_path if finder is not self]

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != self.name or self.searching:
            return None
        self.searching = True
        try:
            finders = [finder for finder in sys.meta_path if hasattr(finder, "find_spec")]
            spec = next(filter(None, (f.find_spec(name, path, target) for f in finders)), None)
        finally:
            self.searching = False
        if spec is not None and hasattr(spec.loader, "exec_module"):
            self._follow(spec.loader)
        return spec

    def _follow(self, loader: Any) -> None:
        execute = loader.exec_module
        undo = ExitStack()

        def exec_module(module: ModuleType) -> None:
            if module.__name__ != self.name:  # a zip's loader serves many modules
                execute(module)
                return
            undo.close()
            execute(module)
            if (then := self.then) is not None:
                self.retire()
                then()

        with suppress(AttributeError, TypeError):  # a loader that takes no attributes
            patch(undo, loader, "exec_module", exec_module)
