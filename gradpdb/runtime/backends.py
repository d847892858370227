"""Find the backends, load one when its framework is imported, and know which are recording."""

import functools
import importlib
import pkgutil
import sys
from contextlib import ExitStack
from typing import cast

from .. import frames
from ..model import Backend, BackendPackage, Framework, TrainingRun, ValueHistory, register_array
from . import signals
from .faults import UnsupportedError, contained, say_once
from .patching import when_imported

_PACKAGE = "gradpdb.backends"
_loaded: list[Backend] = []
_installed: dict[str, Backend] = {}


def installed() -> list[Backend]:
    return list(_installed.values())


def any_framework() -> Framework:
    """For a finding that no framework has a part in. One at least must be recording."""
    return installed()[0].FRAMEWORK


def history_of(value: object) -> ValueHistory | None:
    histories = (backend.history_of(value) for backend in installed())
    return next((each for each in histories if each is not None), None)


def training() -> TrainingRun | None:
    """Also while recording is off: watch mode goes on then, and nodes keep what they have."""
    return next(filter(None, (backend.training() for backend in _loaded)), None)


def install_when_imported(undo: ExitStack) -> None:
    """Until `undo` closes, record each framework that is imported, or is later."""
    for name in _packages():
        when_imported(undo, name, functools.partial(_install, undo, name))


def imported() -> list[str]:
    """The frameworks that the program has imported so far."""
    return [name for name, each in _packages().items() if each.MARKER_MODULE in sys.modules]


@functools.cache
def load(framework: str) -> Backend:
    """Teach snapshots and summaries the framework's types. The framework is not changed."""
    importlib.import_module("gradpdb.frames.ndarrays")  # every framework has imported numpy
    backend = cast(Backend, importlib.import_module(f"{_PACKAGE}.{framework}.backend"))
    for directory in backend.DIRECTORIES:
        frames.add_framework(directory)
    for code in backend.MODULE_CALLS:
        frames.mark_module_call(code)
    for cls, reader in backend.ARRAYS.items():
        register_array(cls, reader)
    for cls, holder in backend.HOLDERS.items():
        frames.register_holder(cls, holder)
    _loaded.append(backend)
    return backend


@functools.cache
def _packages() -> dict[str, BackendPackage]:
    found = pkgutil.iter_modules(importlib.import_module(_PACKAGE).__path__)
    names = [each.name for each in found if each.ispkg]
    return {n: cast(BackendPackage, importlib.import_module(f"{_PACKAGE}.{n}")) for n in names}


def _install(lasting: ExitStack, framework: str) -> None:
    if framework not in imported():
        return
    # A backend that fails half way is undone at once.
    with signals.held_back(), contained(f"starting to record {framework}"), ExitStack() as undo:
        try:
            backend = load(framework)
            backend.install(undo)
        except UnsupportedError as error:
            say_once(str(error))
            return
        _installed[framework] = backend
        undo.callback(_installed.pop, framework)
        lasting.enter_context(undo.pop_all())
