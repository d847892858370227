"""`gradpdb.watch`: check its settings, and join the watcher to the front ends."""

import os
import sys
from functools import partial
from typing import Any

from .. import entry
from ..runtime import backends, reloading
from ..runtime.faults import UnsupportedError, contained, say_once
from ..runtime.options import Check, Options

_REACTIONS = ("raise", "prompt", "skip")


def watch(
    model: Any,
    optimizer: Any,
    on_failure: str,
    save: str | os.PathLike[str] | None,
    check: Check | None,
) -> Any:
    if on_failure not in _REACTIONS:
        choices = ", ".join(map(repr, _REACTIONS))
        raise ValueError(f"on_failure must be one of {choices}, not {on_failure!r}")
    if "torch" not in sys.modules:
        raise TypeError(
            f"watch() takes a torch module or a Trainer, not {type(model).__name__}; "
            "for JAX and autograd use gradpdb.record()"
        )
    checks = None if check is None else Options(check)
    path = None if save is None else _checked(save)
    library = _trainer_library(model)
    if library is not None and optimizer is not None:
        raise TypeError("a Trainer has its own optimizers: write watch(trainer, on_failure=...)")
    try:
        backends.load("torch")
        from ..backends.torch import watch as backend
    except UnsupportedError as error:
        say_once(str(error))
        return model if library else lambda function: function
    if on_failure == "prompt":
        with contained("reading the program's source"):
            reloading.note_sources()
    reactions = backend.Reactions(entry.show, partial(entry.failed_in_scope, prompt=True))
    make_watcher = partial(backend.Watcher, on_failure, path, reactions, checks)
    if library is None:
        return backend.decorator(model, optimizer, make_watcher)
    if library == "transformers":
        from .transformers_trainer import attach
    else:
        from .lightning_trainer import attach
    attach(model, make_watcher())
    return model


def _trainer_library(value: object) -> str | None:
    for cls in type(value).__mro__:
        library = cls.__module__.partition(".")[0]
        if cls.__name__ == "Trainer" and library in (
            "transformers",
            "lightning",
            "pytorch_lightning",
        ):
            return library
    return None


def _checked(save: str | os.PathLike[str]) -> str:
    """Now, and not after nine hours."""
    if not isinstance(save, (str, os.PathLike)):
        raise TypeError(f"save must be the name of a file, not {save!r}")
    path = os.path.abspath(os.path.expanduser(save))
    if os.path.isdir(path):
        raise ValueError(f"cannot save a step to {path}: it is a folder")
    if not os.path.isdir(os.path.dirname(path)):
        raise ValueError(
            f"cannot save a step to {path}: there is no folder {os.path.dirname(path)}"
        )
    return path
