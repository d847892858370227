"""Keep the text of the program's own modules as they are imported: people edit while a job runs."""

import sys
import tokenize
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from importlib.machinery import PathFinder, SourceFileLoader

from .. import frames


def pin_imports(undo: ExitStack) -> None:
    onlooker = _Onlooker()
    sys.meta_path.insert(0, onlooker)

    @undo.callback
    def leave() -> None:
        # A new list: another thread's import may be going through the old one.
        sys.meta_path = [finder for finder in sys.meta_path if finder is not onlooker]


class _Onlooker:
    """A finder that never finds anything, so that every import goes on as it would."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> None:
        with suppress(Exception):  # whatever is wrong, the import itself will say so
            if path is not None and all(frames.owner_of(each) != "user" for each in path):
                return
            spec = PathFinder.find_spec(name, path)
            loader = spec.loader if spec else None
            if isinstance(loader, SourceFileLoader) and frames.owner_of(loader.path) == "user":
                with tokenize.open(loader.path) as file:
                    frames.pin_source(loader.path, file.readlines())
