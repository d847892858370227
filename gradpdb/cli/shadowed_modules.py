"""Keep the program's modules and gradpdb's apart when they share a name, like `code.py`."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.machinery import PathFinder
from types import ModuleType

#: What the prompt and the reports import, directly or not, beside the standard library.
_LIBRARIES = {
    "IPython",
    "fancycompleter",
    "jinja2",
    "markdown_it",
    "markupsafe",
    "mdurl",
    "pdbpp",
    "prompt_toolkit",
    "pygments",
    "rich",
    "safetensors",
    "traitlets",
}


class ShadowedModules:
    """The modules in the program's folder that would shadow those that gradpdb needs."""

    def __init__(self, folder: str | None) -> None:
        self._folder = folder
        self._names = _shadowing(folder) if folder is not None else set()
        self._ours: dict[str, ModuleType] = {}

    def make_way(self) -> None:
        """Unload what only gradpdb has imported, so that the program gets its own."""
        loaded = list(sys.modules)
        # `site` finishes last at start-up: `python` would have loaded all that comes before it.
        if "site" in loaded:
            self._names -= set(loaded[: loaded.index("site")])
        self._ours = self._unload()

    @contextmanager
    def hidden(self) -> Iterator[None]:
        """Inside, those names mean gradpdb's modules. The program's others can be imported."""
        if not self._names or self._folder is None:
            yield
            return
        theirs, path = self._unload(), sys.path
        sys.modules.update(self._ours)
        folder = os.path.realpath(self._folder)
        sys.path = sorted(path, key=lambda entry: os.path.realpath(entry) == folder)
        try:
            yield
        finally:
            sys.path = path
            self._ours = self._unload()
            sys.modules.update(theirs)

    def _unload(self) -> dict[str, ModuleType]:
        names = [name for name in list(sys.modules) if name.partition(".")[0] in self._names]
        return {name: sys.modules.pop(name) for name in names}


def _shadowing(folder: str) -> set[str]:
    wanted = (sys.stdlib_module_names | _LIBRARIES) - set(sys.builtin_module_names)
    try:
        candidates = wanted & {entry.partition(".")[0] for entry in os.listdir(folder or ".")}
    except OSError:  # a zip cannot be listed, but it can be asked
        candidates = wanted
    specs = (PathFinder.find_spec(name, [folder]) for name in candidates)
    return {spec.name for spec in specs if spec and spec.loader and spec.has_location}
