"""Set the interpreter up for a script, folder, zip or module exactly as `python` does."""

import builtins
import io
import marshal
import os
import runpy
import sys
from contextlib import suppress
from dataclasses import dataclass
from importlib.machinery import BuiltinImporter, SourceFileLoader, SourcelessFileLoader
from importlib.util import MAGIC_NUMBER, decode_source
from types import ModuleType

from .. import frames
from .arguments import UsageError

_PYC_HEADER = 16


@dataclass(frozen=True)
class Program:
    """What to run, and how `python` would set it up."""

    argv: list[str]
    #: What goes first on `sys.path`, if anything does.
    folder: str | None
    #: A script's path and content. Without them, runpy finds `module`.
    file: str = ""
    content: bytes = b""
    module: str = "__main__"

    @classmethod
    def find(cls, words: list[str], is_module: bool) -> "Program":
        name, safe = words[0], sys.flags.safe_path
        if is_module:
            return cls(["-m", *words[1:]], None if safe else os.getcwd(), module=name)
        if name == "-":
            content = sys.stdin.buffer.read() if sys.stdin else b""
            return cls(words, None if safe else "", "<stdin>", content)
        file = _absolute(name)
        if _is_importable(file):
            return cls(words, file)
        try:
            with io.open_code(file) as script:
                content = script.read()
        except OSError as error:
            raise UsageError(f"cannot open {name}: {error.strerror}") from None
        return cls(words, None if safe else os.path.dirname(os.path.realpath(file)), file, content)

    def run(self) -> None:
        """Run it as `__main__`, and leave it there: pickle and `atexit` look for it afterwards."""
        main = sys.modules["__main__"] = ModuleType("__main__")
        namespace = vars(main)
        namespace["__loader__"] = BuiltinImporter
        if sys.version_info < (3, 14):
            namespace["__annotations__"] = {}
        namespace["__builtins__"] = builtins
        sys.argv[:] = self.argv
        if self.folder is not None:
            sys.path.insert(0, self.folder)

        if not self.file:
            try:
                # What `python -m` itself calls. runpy's public functions undo `__main__`.
                runpy._run_module_as_main(self.module, self.argv[0] == "-m")  # type: ignore[attr-defined]
            except SystemExit as leaving:
                if isinstance(leaving.__context__, runpy._Error):  # type: ignore[attr-defined]
                    raise UsageError(str(leaving.__context__)) from None
                raise
            return

        namespace.update(__file__=self.file, __cached__=None)
        if self.content.startswith(MAGIC_NUMBER):
            namespace["__loader__"] = SourcelessFileLoader("__main__", self.file)
            code = marshal.loads(self.content[_PYC_HEADER:])
        else:
            if self.file != "<stdin>":
                namespace["__loader__"] = SourceFileLoader("__main__", self.file)
            code = compile(self.content, self.file, "exec", dont_inherit=True)
            with suppress(UnicodeError, SyntaxError):  # `compile` lets bad bytes in a comment pass
                frames.pin_source(self.file, io.StringIO(decode_source(self.content)).readlines())
        exec(code, namespace)


frames.mark_root(Program.run.__code__)


def _absolute(name: str) -> str:
    """As the interpreter does it: `./train.py` keeps its dot."""
    if os.path.isabs(name):
        return name
    if os.name == "nt" or name == ".":
        return os.path.abspath(name)
    return os.path.join(os.getcwd(), name)


def _is_importable(path: str) -> bool:
    """Whether it is a folder or a zip, whose `__main__` is to be run."""
    for hook in sys.path_hooks:
        with suppress(ImportError):
            hook(path)
            return True
    return False
