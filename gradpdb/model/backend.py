"""What gradpdb needs of a framework."""

from contextlib import ExitStack
from typing import Protocol

from .failure import Failure
from .graph import Graph, Node


class Backend(Protocol):
    """Each package under `gradpdb.backends` is one: these are its module-level functions.

    A backend reports through `gradpdb.session`: `arrived` for a non-finite value, `attach` for
    the framework's own exception.
    """

    def install(self, undo: ExitStack) -> None:
        """Start recording, and put the undoing of each change on `undo`."""

    def explain(self, error: BaseException) -> Failure | None:
        """Diagnose an exception that did not pass through a backward call, if it is ours."""

    def running(self) -> tuple[Graph, Node] | None:
        """The node whose backward is running in this thread."""

    def locate(self, value: object) -> tuple[Graph, Node] | None:
        """The node that made this array, or that this object is."""
